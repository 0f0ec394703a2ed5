"""The error values of spreadsheet formulas are missing values."""

import numpy as np
import pandas as pd
import pytest

from sealtune.data.table import Origin, load_table
from sealtune.settings import Settings
from sealtune_objectives.inference.reading import read_rows

FEATURES = {"ratio": "number", "day": "date", "plan": "category"}


def make_frame():
    frame = pd.DataFrame(
        {
            "ratio": np.arange(40) / 8,
            "day": pd.date_range("2024-01-01", periods=40).strftime("%Y-%m-%d"),
            "plan": ["basic", "#1", "#sale!", "plus"] * 10,
            "y": ["no", "yes"] * 20,
        }
    ).astype(object)
    frame.loc[:19, "ratio"] = "#DIV/0!"
    frame.loc[20, "day"] = "#VALUE!"
    frame.loc[21, "plan"] = "#BEZUG!"
    frame.loc[39, "y"] = "#REF!"
    return frame


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame", "categorical"])
def test_errors_are_missing_in_training_and_in_prediction(form):
    frame = make_frame()
    frame.to_csv("rows.csv", index=False)
    frame.to_excel("rows.xlsx", index=False)
    source = {"frame": frame, "categorical": frame.astype({"plan": "category"})}.get(form, f"rows.{form}")
    table, _ = load_table({Origin.MAIN: source}, Settings(target="y"))
    assert (table.unlabeled_count, len(table.classes)) == (1, 2)
    for rows in (table.frame, read_rows(table.build_schema(FEATURES, table.frame), frame)):
        assert rows.isna().sum().to_dict() == {"ratio": 20, "day": 1, "plan": 1}
        assert (rows.ratio[24], rows.day[0]) == (3.0, pd.Timestamp("2024-01-01"))
        assert set(rows.plan.dropna()) == {"basic", "#1", "#sale!", "plus"}


def test_schema_of_an_older_model_keeps_an_error_as_a_level():
    schema = {"columns": [{"name": "plan", "kind": "category", "content": "text"}], "decimal": None, "date_order": None}
    assert read_rows(schema, make_frame()).plan[21] == "#BEZUG!"

"""A cell has the same value on every input path and in every batch, or raises an error that names its column."""

import datetime
import io
import json
from decimal import Decimal
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server

import sealtune
from sealtune import InputError
from sealtune.data.files import open_table
from sealtune.data.roles import RoleOptions, choose_features
from sealtune.data.table import Origin, load_table
from sealtune.settings import Settings
from sealtune_objectives.inference.cells import UnreadableInputError, factorize_levels
from sealtune_objectives.inference.reading import read_rows
from support import QUICK

DAYS = pd.to_datetime(["2024-01-02", "2024-02-01", "2024-03-25", "1975-11-03"])
BIG = 2**60
# Four distinct values of each type.
COLUMNS = {
    "integers": [1, 2, 30, -4],
    "fractions": [0.1, 1.234, 2.5, 1e-7],
    "float32": np.float32([0.1, 1.234, 2.5, 7]),
    "decimals": [Decimal(text) for text in ("0.1", "1.234", "2.5", "7")],
    "commas": ["2,5", "1,234", "7", "1.000,5"],
    "grouped": ["1,234", "12,345.5", "7", "0.5"],
    "percentages": ["5%", "7%", "12.5%", "100%"],
    "money": ["$5.00", "$1,200.50", "($3.25)", "$0.99"],
    "clocks": ["9:30", "09:45", "23:59:59", "0:00"],
    "times": [datetime.time(hour, 20) for hour in (0, 7, 12, 23)],
    "moments": DAYS + pd.to_timedelta([0, 0, 3, 0], "h"),
    "zoned": DAYS.tz_localize("Asia/Tokyo"),
    "offsets": ["2024-01-02T03:00+02:00", "2024-01-02 03:00", "2024-01-02T03:00-05:00", "2024-01-02"],
    "date objects": DAYS.date,
    "months": DAYS.to_period("M"),
    "quarters": pd.period_range("2024Q1", periods=4, freq="Q"),
    "day first": DAYS.strftime("%d/%m/%Y"),
    "month first": DAYS.strftime("%m/%d/%y 1:05 PM"),
    "month names": DAYS.strftime("%d-%b-%y"),
    "durations": pd.to_timedelta(["0D", "3D", "90min", "-36h"]),
    "words": ["Basic", "plus ", "Łódź", "two\n\nlines"],
    "none": ["None", "Basic", "Plus", "Max"],
    "codes": ["007", "012", "7000", "00"],
    "twin codes": ["007", "7", "07", "x"],
    "mixed codes": ["1e3", "TRUE", "2.50", "x"],
    "large ids": [BIG, BIG + 1, BIG + 2, 5],
    "huge ids": [str(10**22 + index) for index in range(4)],
    "given numerals": pd.Categorical(["1.1", "1.10", "2", "2.0"]),
    "given case": pd.Categorical(["a", "A", "?", "b"]),
    "given markers": pd.Categorical(["NA", "EU", "AS", "AF"]),
    "given integers": pd.Categorical([1, 2, 3, 40]),
    "given dates": pd.Categorical(DAYS),
}
# Some formats lose information about these columns.
MAY_BE_REFUSED = {"twin codes", "large ids", "huge ids", "given numerals"}
PYTHON_OBJECTS = {"months", "quarters", "decimals"}


def make_column(name, value_indices):
    """Return the values of `COLUMNS[name]` at `value_indices`, where -1 gives a missing cell."""
    values = pd.Series(COLUMNS[name], dtype="Int64" if name == "large ids" else None)
    return values.reindex(value_indices).reset_index(drop=True)


def dump_json(frame, **options):
    return frame.astype({name: "str" for name in PYTHON_OBJECTS if name in frame}).to_json(date_format="iso", **options)


def write_and_open(name, write):
    write(name)
    return open_table(name, ["other"], None, lambda _: True)


ROUTES = {
    "frame": lambda rows: rows,
    "csv file": lambda rows: write_and_open("new.csv", lambda name: rows.to_csv(name, index=False)),
    "parquet file": lambda rows: write_and_open("new.parquet", rows.to_parquet),
    "json lines": lambda rows: write_and_open(
        "new.jsonl", lambda name: Path(name).write_text(dump_json(rows, orient="records", lines=True))
    ),
    "csv request": lambda rows: pd.read_csv(io.StringIO(rows.to_csv(index=False))),
    "json request": lambda rows: pd.DataFrame(json.loads(dump_json(rows, orient="records"))),
}


def read_training_rows(source, **hints):
    """Return the schema, and the rows as a learner receives them."""
    table, settings = load_table({Origin.MAIN: source}, Settings(target="y", **hints))
    options = RoleOptions.model_validate(settings, from_attributes=True)
    schema = table.build_schema(choose_features(table.frame, options).features, table.frame)
    return schema, read_rows(schema, table.frame)


def read_rows_or_error(schema, rows):
    try:
        return read_rows(schema, rows)
    except UnreadableInputError as error:
        return str(error)


def assert_same_cells(actual, expected, context):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=context)
    else:
        assert actual.astype("str").fillna("").tolist() == expected.astype("str").fillna("").tolist(), context


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("is_category", [False, pytest.param(True, marks=pytest.mark.system)])
def test_every_route_reads_a_cell_as_training_did(name, is_category):
    random = np.random.default_rng(list(COLUMNS).index(name))
    hint = name if is_category else None
    for has_missing in (False, True):
        value_indices = random.permutation(np.arange(-has_missing, 4).repeat(3))
        rows = pd.DataFrame(
            {name: make_column(name, value_indices), "other": value_indices + 1, "y": np.arange(len(value_indices)) % 2}
        )
        schema, expected = read_training_rows(rows, category=hint or ())
        codes_per_value = pd.Series(factorize_levels(expected[name])[0]).groupby(value_indices).nunique()
        assert (codes_per_value == 1).all()
        assert len(set(factorize_levels(expected[name][value_indices >= 0])[0])) == 4
        pd.testing.assert_frame_equal(read_rows(schema, expected), expected)
        for route, convert in ROUTES.items():
            for batch in (rows.index, random.choice(len(rows), 1)):
                context = f"{route}, category: {hint}, picks: {value_indices[batch]}"
                actual = read_rows_or_error(schema, convert(rows.iloc[batch]))
                if isinstance(actual, str):
                    assert name in MAY_BE_REFUSED, f"{context}: {actual}"
                    assert "request" in route, f"{context}: {actual}"
                    assert repr(name) in actual
                else:
                    assert_same_cells(actual[name], expected[name].iloc[batch], context)


def read_cells(train, cells, **hints):
    schema, _ = read_training_rows(pd.DataFrame({"v": train, "y": np.arange(len(train)) % 2}), **hints)
    return read_rows(schema, {"v": cells}).v.tolist()


@pytest.mark.parametrize(
    ("train", "cells", "expected"),
    [
        (["01/13/2024", "02/03/2024"], ["02/11/2024"], [pd.Timestamp("2024-02-11")]),
        (["01/13/2024", "02/03/2024"], ["13/01/2024", "2024Q2"], list(pd.to_datetime(["2024-01-13", "2024-04-01"]))),
        (["13/01/2024", "02/03/2024"], ["1.2.68", "1.2.69"], list(pd.to_datetime(["2068-02-01", "1969-02-01"]))),
        (["1.5", "2"], ["2,5", "1.5"], [2.5, 1.5]),
        (["1,5", "2"], ["1.234", 1.234], [1234, 1.234]),
        (pd.to_timedelta([1, 2], "D"), ["1 day, 0:00:01", "P0DT0H1M0S", "0:30"], [86_401_000, 60_000, 1_800_000]),
    ],
)
def test_cells_parse_to_expected_values(train, cells, expected):
    assert read_cells(train, cells) == expected


@pytest.mark.parametrize(
    ("train", "cells", "hints"),
    [
        (["01/13/2024", "02/03/2024"], ["13/01/2024", "02/11/2024"], {}),
        (["2024-01-13", "2024-02-03"], ["02/11/2024"], {}),
        (["2024-01-13", "2024-02-03"], [1705104000000], {"category": "v"}),
        (["1.5", "2"], ["2,5", "1,234"], {}),
        ([1, 2], ["1,234"], {}),
        (["1.234", "5"], [1.234], {"decimal": ","}),
        (["1.1", "1.10"], [1.1], {"category": "v"}),
        ([BIG, BIG + 1], [float(BIG)], {"category": "v"}),
        (pd.Categorical(["NA", "None"]), [None], {}),
    ],
)
def test_ambiguous_cell_is_rejected(train, cells, hints):
    with pytest.raises(UnreadableInputError, match="column 'v'"):
        read_cells(train, cells, **hints)


def test_a_word_among_numbers_declared_a_category_is_an_unseen_level():
    assert read_cells([1, 2], ["K9", "2.0", 1], category="v") == ["K9", "2", "1"]


def test_no_code_of_a_sealed_row_enters_the_schema():
    table, _ = load_table({Origin.MAIN: pd.DataFrame({"v": ["01", "02", "03"], "y": [0, 1, 0]})}, Settings(target="y"))
    assert table.build_schema({"v": "category"}, table.frame[:2])["columns"][0]["fragile"] == ["01", "02"]


@pytest.mark.system
def test_a_study_and_its_served_model_agree_on_every_route(databases):
    random, names = np.random.default_rng(0), [name for name in COLUMNS if name not in MAY_BE_REFUSED]
    rows = pd.DataFrame(
        {name: make_column(name, random.integers(-(index % 2), 4, 600)) for index, name in enumerate(names)}
    )
    rows["y"] = np.where(rows.percentages.isin(["7%", "100%"]), "1.10", "1.1")
    hints = {
        "target": "y",
        "name": "routes",
        "trials": 1,
        "category": ["percentages", "clocks", "day first", "moments"],
    }
    study = sealtune.tune(rows, **QUICK | hints)
    expected, model = study.predict(rows), mlflow.pyfunc.load_model(study.promote().uri)
    assert (expected.prediction == rows.y).mean() > 0.95
    assert study.test().f1 > 0.9

    def post_request(body, content_type):
        return pd.DataFrame(
            json.loads(
                scoring_server.invocations(body, content_type, model, model.metadata.get_input_schema()).response
            )["predictions"]
        )

    rows = rows[:20]
    rows.to_csv("new.csv", index=False)
    prediction_frames = [
        study.predict("new.csv"),
        model.predict(rows),
        pd.concat([model.predict(rows[index : index + 1]) for index in range(3)]),
        post_request(rows.to_csv(index=False), "text/csv"),
        post_request(f'{{"dataframe_records": {dump_json(rows, orient="records")}}}', "application/json"),
    ]
    for prediction_frame in prediction_frames:
        assert prediction_frame.prediction.tolist() == expected.prediction[: len(prediction_frame)].tolist()
        np.testing.assert_allclose(
            prediction_frame["probability_1.10"], expected["probability_1.10"][: len(prediction_frame)], atol=1e-5
        )


@pytest.mark.system
def test_predict_keeps_empty_rows_and_reads_a_named_index(study):
    rows = pd.read_csv("churn.csv")[:4].astype({"paperless": object})
    rows.iloc[1] = None
    rows.to_csv("new.csv", index=False)
    rows.to_excel("new.xlsx", index=False)
    rows.set_index("plan").to_parquet("new.parquet")
    expected = study.predict(rows).probability_yes.tolist()
    for source in ("new.csv", "new.xlsx", "new.parquet", rows.set_index("plan")):
        assert study.predict(source).probability_yes.tolist() == pytest.approx(expected)
    with pytest.raises(InputError, match="missing columns"):
        study.predict(rows.drop(columns="plan"))

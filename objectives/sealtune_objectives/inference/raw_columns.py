"""The typed feature columns that are passed to a user's fit function."""

from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from .cells import match_levels
from .network import Array
from .schema import Column


class RawColumn(Column):
    levels: NotRequired[list[str]]
    """The level keys of a category column. Absent for free text."""
    spellings: NotRequired[list[str]]
    """The original text of each level in the development rows."""


class RawSchema(TypedDict):
    """A table schema that includes the levels of its category columns."""

    columns: list[RawColumn]


class Fallback(TypedDict):
    """What a model receives instead of a cell that it would reject."""

    value: float | str | None
    """The training rows' median or most frequent level, or None for a missing value. A date is in ISO format."""
    levels: NotRequired[list[str]]
    """The levels that are kept, for a category column. In other columns only missing values are replaced."""


class InputFormat(TypedDict, total=False):
    """How the inputs are passed to the model that a fit function returned."""

    columns: list[str]
    """The columns that it was fitted on, in that order. Default: all."""
    takes_matrix: bool
    """Whether it was fitted on the result of `convert_to_matrix`."""
    fallbacks: dict[str, Fallback]


def apply_fallbacks(frame: pd.DataFrame, fallbacks: dict[str, Fallback]) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for name, fallback in fallbacks.items():
        cells = frame[name]
        is_accepted = cells.isin(fallback["levels"]) if "levels" in fallback else cells.notna()
        if not is_accepted.all():
            value = pd.Timestamp(fallback["value"]) if cells.dtype.kind == "M" else fallback["value"]
            frame[name] = cells.where(is_accepted, value)
    return frame


def build_feature_frame(schema: RawSchema, typed: pd.DataFrame) -> pd.DataFrame:
    """Return the feature columns. An unseen category level becomes missing, and missing text becomes empty."""
    columns = {}
    for column in schema["columns"]:
        name, cells = column["name"], typed[column["name"]]
        if "levels" in column:
            columns[name] = pd.Categorical.from_codes(match_levels(cells, column["levels"]), column["spellings"])
        elif column["kind"] == "category":
            columns[name] = cells.astype("str").fillna("").array
        else:
            columns[name] = cells.array
    return pd.DataFrame(columns, index=pd.RangeIndex(len(typed)))


def convert_to_matrix(frame: pd.DataFrame | Array) -> Array:
    """Convert `frame` to a float32 matrix, dropping text columns.

    A date becomes days since 1970, and a category becomes its code, or -1 if missing.
    """
    if not isinstance(frame, pd.DataFrame):
        return np.asarray(frame, np.float32).reshape(len(frame), -1)
    columns = []
    for _, cells in frame.items():
        if cells.dtype == "category":
            columns.append(cells.cat.codes)
        elif cells.dtype.kind == "M":
            columns.append((cells - pd.Timestamp(0)) / pd.Timedelta(days=1))
        elif cells.dtype != "str":
            columns.append(cells)
    return np.array(columns, np.float32).reshape(len(columns), len(frame)).T.copy()

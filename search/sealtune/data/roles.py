"""Assign roles to columns: which are features, which are free text, and which leak the target."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from sealtune.data.columns import get_column_kind
from sealtune.errors import InputError
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.cells import convert_to_floats, factorize_levels
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import ColumnKind, TableSchema
from sealtune_objectives.scoring.metrics import Ranking

_MIN_ROWS_TO_INFER = 20
_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|index|key|uid|unnamed: \d+)$|^id[^a-z])|[a-z](Id|ID)$")
_MIN_LEAK_F1 = 0.95
_MAX_LEAK_CHECK_ROWS = 20_000
_MAX_PHRASE_LEVELS = 50
_FREE_TEXT = "free text"


class RoleOptions(BaseModel):
    """The settings that assign roles to columns."""

    model_config = ConfigDict(frozen=True)

    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    category: tuple[str, ...] = ()
    id: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    keeps_text: bool = False
    """Whether free-text columns are features, as they are for a user's own model."""


@dataclass(frozen=True)
class ColumnRoles:
    features: dict[str, ColumnKind]
    """The kind of each named feature. Array input has none."""
    excluded: dict[str, str]
    """The reason why each other column is not a feature."""
    model_inputs: frozenset[str]
    """The columns that reach the model: the features, or the columns that represent an array's elements."""


def is_counter(column: pd.Series) -> bool:
    """Return whether `column` contains unique integers with few gaps, optionally prefixed as in `row_17`."""
    head = column.iloc[:1000]
    if len(column) < _MIN_ROWS_TO_INFER or get_column_kind(column) == "date" or not head.is_unique:
        return False
    return _are_dense_integers(head, len(column)) and _are_dense_integers(column, len(column))


def _are_dense_integers(column: pd.Series, n_rows: int) -> bool:
    if get_column_kind(column) == "category":
        column = pd.to_numeric(column.str.replace(r"^\D+", "", regex=True), errors="coerce")
    values = convert_to_floats(column)
    with np.errstate(invalid="ignore"):
        return bool((values % 1 == 0).all() and np.ptp(values) < 2 * n_rows and column.is_unique)


def find_content_columns(frame: pd.DataFrame, id_column: str | None) -> list[str]:
    """Return the columns that can identify a row by content. Counters cannot, because every table has a row 17."""
    content = [name for name in frame if name != id_column and not is_counter(frame[name])]
    return content or list(frame.columns)


def choose_features(frame: pd.DataFrame, options: RoleOptions, row_shape: tuple[int, ...] | None = None) -> ColumnRoles:
    """Decide which columns of `frame` reach the model. `row_shape` is that of the `Table`, set for array input."""
    if row_shape:
        return ColumnRoles({}, {}, frozenset(frame.columns[: math.prod(row_shape)]))
    kinds: dict[str, ColumnKind] = {}
    excluded = {}
    for name in frame:
        kind = "category" if name in options.category else get_column_kind(frame[name])
        reason = _get_exclusion_reason(frame[name], options)
        if reason:
            excluded[name] = reason
        else:
            kinds[name] = kind
    if not kinds:
        reasons = format_list([f"{name}: {reason}" for name, reason in excluded.items()])
        raise InputError(f"No column is left as a feature ({reasons}). List the columns to use in `keep`.")
    return ColumnRoles(kinds, excluded, frozenset(kinds))


def find_text_columns(frame: pd.DataFrame, schema: TableSchema) -> frozenset[str]:
    """Return the category columns that a fit function receives as `str` instead of as categoricals.

    `frame` is the output of `read_rows(schema, development)`. They are the free-text columns, and those with many
    levels that are mostly phrases or mostly unique. A categorical would turn their unseen values into NaN.
    """
    names = [column["name"] for column in schema["columns"] if column["kind"] == "category"]
    return frozenset(name for name in names if _has_open_vocabulary(frame[name]))


def _has_open_vocabulary(column: pd.Series) -> bool:
    codes, first_rows = np.unique(factorize_levels(column)[0], return_index=True)
    levels = column.iloc[first_rows[codes >= 0]].astype("str")
    if len(levels) <= _MAX_PHRASE_LEVELS:
        return _infer_exclusion_reason(column) == _FREE_TEXT
    return _are_mostly_phrases(levels) or _are_mostly_unique(len(levels), len(column))


def _are_mostly_phrases(values: pd.Series) -> bool:
    return bool(values.str.contains(" ").mean() > 0.5)


def _are_mostly_unique(distinct_count: int, row_count: int) -> bool:
    return distinct_count > row_count / 2


def get_declared_role(name: str, options: RoleOptions) -> str | None:
    return {options.id: "`id`", options.group: "`group`", options.time: "`time`", options.weight: "`weight`"}.get(name)


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def _get_exclusion_reason(column: pd.Series, options: RoleOptions) -> str | None:
    name = str(column.name)
    if name in options.drop:
        return "`drop`"
    if name in options.keep or name in options.category:
        return None
    reason = get_declared_role(name, options) or _infer_exclusion_reason(column)
    return None if reason == _FREE_TEXT and options.keeps_text else reason


def _infer_exclusion_reason(column: pd.Series) -> str | None:
    non_null = column.dropna()
    if non_null.empty:
        return "empty"
    if len(non_null) == len(column) and (non_null == non_null.iloc[0]).all():
        return "constant"
    if is_counter(column):
        return "row counter"
    if len(non_null) < _MIN_ROWS_TO_INFER:
        return None
    if get_column_kind(column) == "category":
        level_count = non_null.nunique()
        if level_count > _MIN_ROWS_TO_INFER and _are_mostly_unique(level_count, len(non_null)):
            return _FREE_TEXT if _are_mostly_phrases(non_null) else "identifier"
    is_numeric_id = get_column_kind(column) == "number" and has_id_name(str(column.name))
    if (
        is_numeric_id
        and (convert_to_floats(non_null) % 1 == 0).all()
        and _are_mostly_unique(non_null.nunique(), len(non_null))
    ):
        return "identifier"
    return None


def find_target_leaks(frame: pd.DataFrame, labels: Array, n_classes: int) -> dict[str, float]:
    """Return the columns on which a single-column rule reaches an F1 of at least `_MIN_LEAK_F1`, with that F1."""
    stride = len(frame) // _MAX_LEAK_CHECK_ROWS + 1
    frame, labels = frame.iloc[::stride], labels[::stride]
    targets = [labels == positive for positive in ([1] if n_classes == 2 else range(n_classes))]
    f1_by_column = {
        name: float(np.mean([_compute_best_f1(frame[name], target) for target in targets])) for name in frame
    }
    return {name: f1 for name, f1 in f1_by_column.items() if f1 >= _MIN_LEAK_F1}


def _compute_best_f1(column: pd.Series, is_positive: Array) -> float:
    if get_column_kind(column) == "category" or column.nunique() <= 100:
        codes = factorize_levels(column)[0] + 1
        # Use leave-one-out target rates, because a rare level would otherwise predict its own label.
        others = np.bincount(codes)[codes] - 1
        other_positives = np.bincount(codes, is_positive)[codes] - is_positive
        scores = [(other_positives / np.maximum(others, 1)).round(1)]
    else:
        ranks = column.rank(na_option="top").to_numpy(float)
        scores = [ranks, -ranks, column.isna().to_numpy(float)]
    return max(float(Ranking.from_scores(score, is_positive).f1.max()) for score in scores)

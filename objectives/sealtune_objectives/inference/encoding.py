"""Encoding of typed rows as network features: standardized numbers first, then all other features in column order."""

from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from .cells import convert_to_floats, match_levels
from .network import Array
from .schema import ColumnKind

_RAMP_HEIGHT = 0.35
_LINEAR_RANGE = 4.0


class Scale(TypedDict):
    """The fitted encoding of one numeric series."""

    fill: float
    centre: float
    spread: float
    flag_missing: bool
    knots: list[float]
    """The edges of the piecewise-linear ramps."""
    ramp_means: list[float]


class EncodedColumn(TypedDict):
    name: str
    kind: ColumnKind
    scales: NotRequired[dict[str, Scale]]
    """A number has the key `"value"`. A date also has a key for each of its parts that is not constant."""
    levels: NotRequired[list[str]]
    """The levels that are one-hot encoded."""
    rare_levels: NotRequired[dict[str, list[list[float]]]]
    """The target encoding of each other level, `[target encoding index, output]`."""


class Encoding(TypedDict):
    """The feature columns, with the statistics that were fitted on them."""

    columns: list[EncodedColumn]
    whitening: NotRequired[list[list[float]]]
    """A matrix that decorrelates the standardized numbers."""


def encode_rows(encoding: Encoding, rows: pd.DataFrame, target_encoding_index: int = 0) -> Array:
    return next(iter_encoded_rows(encoding, rows, [target_encoding_index]))


def iter_encoded_rows(
    encoding: Encoding, rows: pd.DataFrame, target_encoding_indices: Sequence[int]
) -> Iterator[Array]:
    """Yield finite float32 features `[row, feature]` for each target encoding. All items share one buffer."""
    # The buffer is `[feature, row]`, so that each feature is contiguous.
    numbers = []
    others: list[Array] = []
    target_encoded = []
    for column in encoding["columns"]:
        if column["kind"] == "category":
            level_indices = match_levels(rows[column["name"]], [*column["levels"], *column.get("rare_levels", ())])
            others.append(level_indices == np.arange(len(column["levels"]))[:, None])  # an unseen level is all zeros
            if "rare_levels" in column:
                table = _build_target_encoding_table(column)
                target_encoded.append((sum(map(len, others)), table, level_indices))
                others.append(np.zeros((table.shape[1], len(rows)), bool))
            continue
        for part, values in iter_numeric_parts(column, rows[column["name"]]):
            if scale := column["scales"].get(part):
                numbers.append(standardize_values(scale, values))
                others += _compute_extra_features(scale, values)
    standardized = np.array(numbers, np.float32).reshape(len(numbers), len(rows))
    if "whitening" in encoding:
        standardized = compress_tails(np.array(encoding["whitening"], np.float32) @ standardized)
    inputs = np.concatenate([standardized, *others], dtype=np.float32)
    for target_encoding_index in target_encoding_indices:
        for offset, table, level_indices in target_encoded:
            values = table[target_encoding_index][:, level_indices]
            start = len(standardized) + offset
            inputs[start : start + len(values)] = values
        yield inputs.T


def iter_numeric_parts(column: EncodedColumn, cells: pd.Series) -> Iterator[tuple[str, Array]]:
    """Yield `(part name, values)`: one series for a number column, and four for a date column."""
    if column["kind"] == "number":
        yield "value", convert_to_floats(cells)
        return
    dates = cells.to_numpy("datetime64[us]")
    days = (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D")
    yield "value", days
    yield "weekday", (days + 3) // 1 % 7  # day 0 was a Thursday
    yield "hour", days % 1 * 24
    yield "day_of_year", (dates - dates.astype("datetime64[Y]")) / np.timedelta64(1, "D") // 1


def standardize_values(scale: Scale, values: Array) -> Array:
    with np.errstate(over="ignore"):
        return compress_tails((np.where(np.isnan(values), scale["fill"], values) - scale["centre"]) / scale["spread"])


def compress_tails(values: Array) -> Array:
    """Compress values beyond `_LINEAR_RANGE` logarithmically, in place, and return them as float32.

    Values within the range are unchanged, which preserves sums and differences of columns.
    """
    is_tail = ~(np.abs(values) <= _LINEAR_RANGE)
    if is_tail.any():
        tail = np.nan_to_num(values[is_tail]).clip(-1e4, 1e4)
        values[is_tail] = np.sign(tail) * (_LINEAR_RANGE + np.log1p(np.maximum(np.abs(tail) - _LINEAR_RANGE, 0)))
    return values.astype(np.float32, copy=False)


def compute_ramps(knots: Array, values: Array) -> Array:
    """Return the piecewise-linear encoding `[ramp, row]`. Each ramp rises from 0 to 1 between two adjacent knots."""
    ramps: Array = (values.clip(knots[0], knots[-1]) - knots[:-1, None]) / np.diff(knots)[:, None]
    return ramps.clip(0, 1, out=ramps)


def _compute_extra_features(scale: Scale, values: Array) -> list[Array]:
    """Return the missing-value indicator and the centered ramps, each only if `scale` has it."""
    is_missing = np.isnan(values)
    inputs = [is_missing[None]] if scale["flag_missing"] else []
    if scale["knots"]:
        ramps = compute_ramps(np.array(scale["knots"]), np.where(is_missing, scale["fill"], values))
        ramps -= np.array(scale["ramp_means"])[:, None]
        inputs.append(np.multiply(ramps, _RAMP_HEIGHT, dtype=np.float32))
    return inputs


def _build_target_encoding_table(column: EncodedColumn) -> Array:
    """Return `[target encoding index, output, level]`. One-hot levels, and the last index for unseen ones, are 0."""
    by_level = np.array(list(column["rare_levels"].values()), np.float32)
    by_level = by_level.reshape(len(by_level), -1, by_level.shape[-1])
    return np.pad(by_level.transpose(1, 2, 0), ((0, 0), (0, 0), (len(column["levels"]), 1)))

"""Fitting of the feature encoding on development rows. docs/recipe.md measures the effect of each part."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sealtune_objectives.datasets.encoded_problem import TargetEncodings, compute_quantile_knots, write_features
from sealtune_objectives.datasets.stored_rows import ArrayInputs, StoredRows
from sealtune_objectives.inference.cells import MISSING_LEVEL, factorize_levels
from sealtune_objectives.inference.encoding import (
    EncodedColumn,
    Encoding,
    Scale,
    compute_ramps,
    encode_rows,
    iter_numeric_parts,
)
from sealtune_objectives.inference.model import Preprocessor
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import Scaling, count_row_elements, iter_chunks, scale_tensors
from sealtune_objectives.learner import Preprocessing
from sealtune_objectives.problem import Fold, LearnerError, Problem, TableInputs

_MAX_SAMPLED_ROWS = 50_000
_WINSORIZED_FRACTION = 0.005
_MIN_RAMPS, _MAX_RAMPS, _MIN_VALUES_FOR_RAMPS = 4, 12, 16
# Ramp counts over all columns: the count that adds little training time, and the hard limit.
_TARGET_TOTAL_RAMPS, _MAX_TOTAL_RAMPS = 96, 1024
_MAX_LEVELS, _MIN_ROWS_PER_LEVEL, _MIN_RARE_LEVELS, _PRIOR_ROW_COUNT = 48, 3, 10, 10
_INNER_FOLD_COUNT = 5
_MAX_ROW_ELEMENTS = 10_000
_MAX_CELLS_PER_CHUNK = 1_000_000


@dataclass(frozen=True)
class EncodedTable:
    encoding: Encoding
    features: Array
    target_encodings: TargetEncodings | None = None


def prepare_encoded_table(inputs: TableInputs, problem: Problem, directory: Path, with_ramps: bool) -> Preprocessing:
    """Fit the encoding, and write the encoded rows to `directory`."""
    encoded = encode_table(inputs, problem, with_ramps)
    write_features(directory, encoded.features, encoded.target_encodings)
    return Preprocessing("table", inputs.schema, Preprocessor("encoded_table", encoded.encoding))


def prepare_encoded_array(inputs: ArrayInputs, directory: Path) -> Preprocessing:
    """Standardize an array for the built-in network, and write it to `directory` with one column per element."""
    schema = inputs.rows.schema
    if not inputs.is_standardized or count_row_elements(schema) > _MAX_ROW_ELEMENTS:
        raise LearnerError(
            f"The built-in network takes a table, or one array with up to {_MAX_ROW_ELEMENTS:,} elements per row, "
            f"which it standardizes. For these inputs, pass your own `network` or `fit`."
        )
    parts = inputs.rows.take(np.arange(len(inputs.rows)))
    scaling = inputs.fitted_config or fit_scaling(inputs.rows)
    features = scale_tensors(scaling, parts)["0"].reshape(len(inputs.rows), -1)
    write_features(directory, np.ascontiguousarray(features), None)
    return Preprocessing("tensors", schema, Preprocessor("tensors", scaling))


def encode_table(inputs: TableInputs, problem: Problem, with_ramps: bool = True) -> EncodedTable:
    """Fit an encoding and apply it. With `inputs.fitted_config`, only the target encodings are fitted."""
    frame, schema, folds = inputs.frame, inputs.schema, problem.folds
    encoding: Encoding = copy.deepcopy(inputs.fitted_config)
    if encoding is None:
        columns = [EncodedColumn(name=column["name"], kind=column["kind"]) for column in schema["columns"]]
        # Categories come last, so that the target encodings can be indexed from the end of the features.
        encoding = Encoding(columns=sorted(columns, key=lambda column: column["kind"] == "category"))
        _fit_numbers(encoding, frame.iloc[:: len(frame) // _MAX_SAMPLED_ROWS + 1], with_ramps)
    categories = [column for column in encoding["columns"] if column["kind"] == "category"]
    encodings = [_fit_levels(column, frame[column["name"]], problem) for column in categories]

    width, chunk_size = encode_rows(encoding, frame[:1]).shape[1], _MAX_CELLS_PER_CHUNK // len(schema["columns"]) + 1
    features = np.empty((len(frame), width), np.float32)
    for start in range(0, len(frame), chunk_size):
        features[start : start + chunk_size] = encode_rows(encoding, frame[start : start + chunk_size])
    is_target_encoded = [
        flag
        for column, values in zip(categories, encodings, strict=True)
        for flag in [False] * len(column["levels"]) + [True] * values.shape[2]
    ]
    if not any(is_target_encoded):
        return EncodedTable(encoding, features)
    by_fold = TargetEncodings(
        np.flatnonzero(is_target_encoded) + width - len(is_target_encoded), np.concatenate(encodings, axis=2)
    )
    if folds[0].is_in_sample:  # a refit's validation rows must be encoded as in prediction
        return EncodedTable(encoding, features, by_fold)
    features[:, by_fold.columns] = 0  # `encode_rows` wrote fold 0's values, which leak its training labels
    for fold, values in zip(folds, by_fold.values, strict=True):
        features[np.ix_(fold.validation, by_fold.columns)] = values[fold.validation]
    return EncodedTable(encoding, features, by_fold)


def fit_scaling(rows: StoredRows) -> Scaling:
    """Fit the mean and the standard deviation of each element of a row, ignoring NaN and infinite values."""
    indices = np.arange(0, len(rows), len(rows) // _MAX_SAMPLED_ROWS + 1)

    def iter_finite_values() -> Iterator[np.ma.MaskedArray]:
        for chunk in iter_chunks(rows.schema, indices):
            yield np.ma.masked_invalid(rows.take(chunk)["0"].reshape(len(chunk), -1).astype(np.float64))

    counts = np.maximum(sum(values.count(axis=0) for values in iter_finite_values()), 1)
    center = sum(values.filled(0).sum(axis=0) for values in iter_finite_values()) / counts
    variance = sum(np.square((values - center).filled(0)).sum(axis=0) for values in iter_finite_values()) / counts
    return Scaling(centre=center.tolist(), spread=np.sqrt(np.where(variance > 0, variance, 1)).tolist())


def _fit_numbers(encoding: Encoding, frame: pd.DataFrame, with_ramps: bool) -> None:
    series = [
        (column, part, values)
        for column in encoding["columns"]
        if column["kind"] != "category"
        for part, values in iter_numeric_parts(column, frame[column["name"]])
        if part == "value" or pd.Series(values).nunique() > 1
    ]
    needs_ramps = [with_ramps and pd.Series(values).nunique() > _MIN_VALUES_FOR_RAMPS for _, _, values in series]
    n_ramped_series = max(sum(needs_ramps), 1)
    n_ramps = min(
        max(_TARGET_TOTAL_RAMPS // n_ramped_series, _MIN_RAMPS), _MAX_RAMPS, _MAX_TOTAL_RAMPS // n_ramped_series
    )
    for (column, part, values), has_ramps in zip(series, needs_ramps, strict=True):
        column.setdefault("scales", {})[part] = _fit_scale(values, n_ramps if has_ramps else 0)


def _fit_scale(values: Array, n_ramps: int) -> Scale:
    finite = values[np.isfinite(values)].clip(-1e150, 1e150) if np.isfinite(values).any() else np.zeros(1)
    # Without winsorizing, one outlier would inflate the standard deviation and scale all other values to near 0.
    winsorized = finite.clip(*np.quantile(finite, [_WINSORIZED_FRACTION, 1 - _WINSORIZED_FRACTION], method="nearest"))
    winsorized = winsorized if np.ptp(winsorized) > 0 else finite
    fill = float(np.median(finite))
    knots = compute_quantile_knots(winsorized, n_ramps + 1)
    has_ramps = len(knots) > 2
    filled = np.where(np.isnan(values), fill, values)
    return Scale(
        fill=fill,
        centre=float(winsorized.mean()),
        spread=float(winsorized.std()) if np.ptp(winsorized) > 0 else 1.0,
        flag_missing=bool(np.isnan(values).any()),
        knots=knots.tolist() if has_ramps else [],
        ramp_means=compute_ramps(knots, filled).mean(axis=1).tolist() if has_ramps else [],
    )


def _fit_levels(column: EncodedColumn, cells: pd.Series, problem: Problem) -> Array:
    """Select the levels to one-hot encode. Return the target encodings of the others, `[fold, row, output]`.

    A fold's target encodings use only its training labels, and never those of the row's own cluster. If the folds
    shared them, a network that identifies a level from other columns could infer its validation labels from them.
    """
    codes, keys = factorize_levels(cells)
    keys, codes = [MISSING_LEVEL, *keys], codes + 1
    labels, clusters, folds = problem.labels, problem.clusters, problem.folds
    if "levels" in column:
        rare = [code for code, key in enumerate(keys) if key in column.get("rare_levels", ())]
    else:
        counts = np.bincount(codes, minlength=len(keys))
        by_count = sorted(np.flatnonzero(counts).tolist(), key=lambda code: (-counts[code], keys[code]))
        common = [code for code in by_count[:_MAX_LEVELS] if counts[code] >= _MIN_ROWS_PER_LEVEL] or by_count[:1]
        column["levels"], rare = [keys[code] for code in common], by_count[len(common) :]
    if len(rare) < _MIN_RARE_LEVELS:
        return np.zeros((len(folds), len(cells), 0), np.float32)
    n_classes, is_rare = problem.n_classes, np.isin(np.arange(len(keys)), rare)

    def compute_log_lift(rows: Array) -> Array:
        weights = None
        if problem.weights is not None and problem.weights[rows].any():
            weights = problem.weights[rows] / problem.weights[rows].mean()
        pair_codes = codes[rows] * n_classes + labels[rows]
        class_counts = np.bincount(pair_codes, weights, len(keys) * n_classes).reshape(-1, n_classes)
        prior = (class_counts.sum(axis=0) + 1) / (len(rows) + n_classes)
        smoothed = (class_counts + _PRIOR_ROW_COUNT * prior) / (class_counts.sum(1, keepdims=True) + _PRIOR_ROW_COUNT)
        lift = np.log(smoothed / prior)
        lift[~is_rare] = 0
        return np.asarray(lift[:, 1:] - lift[:, :1] if n_classes == 2 else lift).round(4)

    by_level = np.stack([compute_log_lift(fold.train) for fold in folds], axis=1)
    column["rare_levels"] = {keys[code]: by_level[code].tolist() for code in rare}
    by_fold = np.zeros((len(folds), len(cells), by_level.shape[2]), np.float32)
    for fold, values in zip(folds, by_fold, strict=True):
        part = clusters[fold.train] % _INNER_FOLD_COUNT
        inner = [Fold(fold.train[part != index], fold.train[part == index]) for index in range(_INNER_FOLD_COUNT)]
        for split in (fold, *inner):
            values[split.validation] = compute_log_lift(split.train)[codes[split.validation]]
    return by_fold

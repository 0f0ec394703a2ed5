"""Encoded training rows, in files that the workers of one machine share by memory mapping."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sealtune_objectives.atomic_write import open_atomic
from sealtune_objectives.inference.network import Array
from sealtune_objectives.problem import Problem, TrainingConfig

_FEATURE_FILE, _TARGET_COLUMN_FILE, _TARGET_VALUE_FILE = "features.npy", "rate_columns.npy", "rates.npy"
_WEIGHT_CLIPPING_ITERATIONS = 8


@dataclass(frozen=True)
class TargetEncodings:
    """The target-encoded features of each fold, computed without that fold's validation labels."""

    columns: Array
    values: Array
    """`[fold, row, column]`. They replace `columns` of the features during training."""


@dataclass(frozen=True)
class EncodedProblem(Problem):
    features: Array
    target_encodings: TargetEncodings | None
    config: TrainingConfig

    @classmethod
    def open(cls, directory: Path, problem: Problem, config: TrainingConfig) -> "EncodedProblem":
        def open_memmap(name: str) -> Array:
            return np.asarray(np.load(directory / name, mmap_mode="c"))  # torch requires a writable array

        target_encodings = None
        if (directory / _TARGET_VALUE_FILE).exists():
            target_encodings = TargetEncodings(open_memmap(_TARGET_COLUMN_FILE), open_memmap(_TARGET_VALUE_FILE))
        return cls(
            **vars(problem), features=open_memmap(_FEATURE_FILE), target_encodings=target_encodings, config=config
        )

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.n_training_rows / self.config.batch_size)


def compute_class_weights(problem: Problem, weight: float) -> Array:
    """Return the loss weight of each class.

    With two classes, the positive class has `weight`. With more, weights fall from `weight` for the rarest class to 1
    for the most frequent.
    """
    if problem.n_classes == 2:
        return np.array([1.0, weight])
    rarity = -np.log(np.bincount(problem.labels, minlength=problem.n_classes))
    return np.asarray(weight ** ((rarity - rarity.min()) / max(np.ptp(rarity), 1e-9)))


def compute_logit_correction(problem: Problem, weight: float) -> Array:
    """Return the bias that training with class weight `weight` adds to each output. Prediction subtracts it."""
    return np.log(compute_class_weights(problem, weight))[-problem.n_outputs :].astype(np.float32)


def write_features(directory: Path, features: Array, target_encodings: TargetEncodings | None) -> None:
    arrays = {_FEATURE_FILE: features}
    if target_encodings:
        arrays |= {_TARGET_COLUMN_FILE: target_encodings.columns, _TARGET_VALUE_FILE: target_encodings.values}
    for name, array in arrays.items():
        with open_atomic(directory / name) as file:
            np.save(file, array)


def compute_quantile_knots(values: Array, max_knots: int) -> Array:
    """Return knots at `max_knots` evenly spaced quantiles, or all distinct values if there are at most that many.

    A value that spans several quantiles, as zero often does, gets two knots: itself and the next distinct value, which
    gives a steep ramp between them. The remaining knots are distributed over the other values.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= max_knots:
        return np.asarray(distinct)
    weights = counts.astype(np.float64)
    for _ in range(_WEIGHT_CLIPPING_ITERATIONS):
        weights = np.minimum(weights, 2 * weights.sum() / max_knots)
    indices = np.searchsorted(weights.cumsum(), np.linspace(0, weights.sum(), max_knots)).clip(max=len(distinct) - 1)
    indices, repeats = np.unique(indices, return_counts=True)
    next_indices = (indices[repeats > 1] + 1).clip(max=len(distinct) - 1)
    return np.asarray(distinct[np.union1d(indices, next_indices)])

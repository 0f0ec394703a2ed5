"""The metrics of a set of predictions, overall and per slice."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from sealtune_objectives.formatting import format_number, get_f1_name
from sealtune_objectives.inference.network import Array
from sealtune_objectives.scoring.metrics import (
    compute_metrics,
    confusion_matrix,
    count_positives,
    f1_score,
    find_undefined_metrics,
)
from sealtune_objectives.scoring.uncertainty import Difference, compute_f1_difference, compute_f1_interval

if TYPE_CHECKING:
    import pandas as pd

_MAX_SLICES = 20


class Metrics(BaseModel):
    """The metrics of a set of rows. With more than two classes, `positives` counts the rarest class."""

    f1: float
    f1_interval: tuple[float, float]
    precision: float
    recall: float
    roc_auc: float
    average_precision: float
    rows: int
    positives: int
    confusion: list[list[int]]
    """Row counts, indexed by `[actual][predicted]`."""

    @property
    def f1_name(self) -> str:
        return get_f1_name(len(self.confusion))

    def headline(self) -> str:
        """Return the F1, its interval and the count of positives as one line of text."""
        low, high = self.f1_interval
        count_label = "positives" if len(self.confusion) == 2 else "of the rarest class"
        return f"{self.f1_name} {self.f1:.3f} (95% interval {low:.3f} to {high:.3f}; {self.positives:,} {count_label})"


class SliceMetrics(BaseModel):
    """The fields of `Metrics` for one slice. A metric is None if the slice's rows leave it undefined."""

    f1: float | None
    f1_interval: tuple[float, float] | None
    precision: float | None
    recall: float | None
    roc_auc: float | None
    average_precision: float | None
    rows: int
    positives: int
    confusion: list[list[int]]

    @classmethod
    def from_metrics(cls, metrics: Metrics) -> "SliceMetrics":
        undefined_names = find_undefined_metrics(np.array(metrics.confusion))
        return cls.model_validate(metrics.model_dump() | dict.fromkeys(undefined_names))

    def headline(self) -> str:
        if self.f1 is None:
            return "F1 undefined (no actual or predicted positives)"
        return Metrics.model_construct(**dict(self)).headline()


@dataclass(frozen=True)
class Predictions:
    labels: Array
    logits: Array
    predicted: Array
    clusters: Array

    @property
    def n_classes(self) -> int:
        return int(self.logits.shape[1])

    @property
    def log_odds(self) -> Array:
        """The log odds of the positive class. Defined for two classes only."""
        return np.asarray(self.logits[:, 1] - self.logits[:, 0])

    @property
    def confusion(self) -> Array:
        return confusion_matrix(self.labels, self.predicted, self.n_classes)

    @property
    def f1(self) -> float:
        return f1_score(self.confusion)

    @property
    def f1_interval(self) -> tuple[float, float]:
        return compute_f1_interval(self.labels, self.predicted, self.n_classes, self.clusters)

    def compute_gain(self, other: "Predictions", best_of: int = 1) -> Difference:
        """Return the paired F1 difference. `best_of` is the number of models from which this one was selected."""
        return compute_f1_difference(
            self.labels, self.predicted, other.predicted, self.n_classes, self.clusters, best_of
        )

    def compute_metrics(self) -> Metrics:
        return Metrics(
            **compute_metrics(self.labels, self.logits, self.predicted),
            f1_interval=self.f1_interval,
            rows=len(self.labels),
            positives=count_positives(self.labels, self.n_classes),
            confusion=self.confusion.tolist(),
        )

    def compute_slice_metrics(self, column: "pd.Series") -> dict[str, SliceMetrics]:
        """Return metrics for the most frequent levels of `column`, or by quartile if it has many numbers or dates."""
        if column.dtype != "str" and column.nunique() > _MAX_SLICES:
            column = _bin_by_quartile(column)
        levels = column.value_counts().head(_MAX_SLICES).sort_index().index
        masks = {str(level): (column == level).fillna(False).to_numpy(bool) for level in levels}
        masks |= {"(missing)": column.isna().to_numpy(), "(other)": (column.notna() & ~column.isin(levels)).to_numpy()}
        slices = {name: self.take(np.flatnonzero(mask)) for name, mask in masks.items() if mask.any()}
        return {name: SliceMetrics.from_metrics(part.compute_metrics()) for name, part in slices.items()}

    def take(self, rows: Array) -> "Predictions":
        return Predictions(self.labels[rows], self.logits[rows], self.predicted[rows], self.clusters[rows])


def _bin_by_quartile(column: "pd.Series") -> "pd.Series":
    """Return the quartile of each value, as categories named by the quartile's minimum and maximum."""
    import pandas as pd

    clipped = column
    if column.dtype.kind == "f":  # `qcut` fails on infinities
        finite_values = column[column.abs() < np.inf]
        clipped = column.clip(finite_values.min(), finite_values.max())
    quartile = pd.qcut(clipped, 4, duplicates="drop").cat.remove_unused_categories()
    bounds = column.groupby(quartile).agg(["min", "max"])
    is_number = pd.api.types.is_numeric_dtype(column)
    for digits in range(3, 18):
        formatted = bounds.map(format_number, digits=digits) if is_number else bounds.astype(str)
        names = formatted["min"] + " to " + formatted["max"]
        if names.is_unique:
            break
    return quartile.cat.rename_categories(names.tolist())

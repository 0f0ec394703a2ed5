"""Early stopping on validation loss. Stopping on F1 would favor the longest patience, because F1 is noisy."""

import math
from collections.abc import Callable

import numpy as np

from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import FoldModel, FoldResult, Job

MIN_DELTA = 1e-4
CURVE_NAMES = ("train_loss", "val_loss", "val_f1")


class RunningJob:
    """The curves and the early-stopping state of one network in training."""

    def __init__(self, job: Job, max_epochs: int) -> None:
        self.job = job
        self._max_epochs = max_epochs
        self.history: list[list[float]] = []
        self._best_epoch = 0
        self._best_loss = math.inf

    def record_epoch(self, metrics: list[float]) -> bool:
        """Record one value for each of `CURVE_NAMES`, and return whether this is the best epoch so far."""
        loss = metrics[CURVE_NAMES.index("val_loss")]
        is_best = self.job.epoch_count is not None or loss < self._best_loss - MIN_DELTA
        if is_best:
            self._best_epoch = len(self.history)
            self._best_loss = loss
        self.history.append(metrics)
        return is_best

    def get_result(self, export_best: Callable[[], tuple[FoldModel, Array]]) -> FoldResult | None:
        """Return None while training continues. `export_best` returns the best model and its validation logits."""
        epoch_count = len(self.history)
        has_diverged = not all(map(math.isfinite, self.history[-1]))
        has_stalled = epoch_count - 1 - self._best_epoch >= self.job.params["patience"]
        if not (has_diverged or has_stalled or epoch_count >= (self.job.epoch_count or self._max_epochs)):
            return None
        curves = dict(zip(CURVE_NAMES, np.array(self.history).T, strict=True))
        if has_diverged:
            return FoldResult(self.job, curves, failure=f"The loss was no longer finite in epoch {epoch_count}.")
        model, logits = export_best()
        return FoldResult(self.job, curves, model, logits, self._best_epoch)

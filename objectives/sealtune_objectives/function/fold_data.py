"""The `train` and `validation` arguments of a fit function: their rows, reports and checkpoint directory."""

import json
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from sealtune_objectives.channel import Channel, active_channel
from sealtune_objectives.datasets.stored_rows import RowsDataset
from sealtune_objectives.datasets.tensor_inputs import CollatedRows, TensorInputs
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.raw_columns import convert_to_matrix
from sealtune_objectives.inference.tensors import iter_chunks, unflatten_inputs
from sealtune_objectives.learner import Curves, EpochReport, Job

_MAX_EXAMPLE_ROWS = 32


class FitStopped(BaseException):
    """Ends a fit function early. Like `KeyboardInterrupt`, it passes through the user's `except Exception`."""


class FitContext:
    """Sends a job's reports to the driver. If the function keeps checkpoints, the reports are kept beside them."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._directory = directory = Path(job.checkpoint_directory or Path(tempfile.gettempdir(), uuid.uuid4().hex))
        self._channel = active_channel.get() or Channel()
        self._checkpoint_directory = directory / "fit"
        self._journal_path = directory / "reports.jsonl"
        self._unsaved_reports: list[tuple[dict[str, float], float | None]] = []
        self._is_checkpointed = False
        self.uses_mlflow = False
        self._curves: dict[str, list[tuple[float, float]]] = defaultdict(list)
        """The `(epoch, value)` pairs of each metric."""

    @property
    def curves(self) -> Curves:
        return {name: np.array([value for _, value in curve]) for name, curve in self._curves.items()}

    def start_fit(self) -> None:
        """Restore the reports of an interrupted call, unless it left no checkpoint and so starts at epoch 0 again."""
        if self._journal_path.exists() and any(self._checkpoint_directory.glob("*")):
            for line in self._journal_path.read_text().splitlines():
                with suppress(json.JSONDecodeError):  # the process was killed during the write
                    self._extend_curves(*json.loads(line))
        elif self._journal_path.exists():
            self._journal_path.unlink()
        self._stop_if_cancelled()

    def record_report(self, metrics: dict[str, float], epoch: float | None) -> None:
        self._unsaved_reports.append((metrics, epoch))
        self._save_reports()
        self._extend_curves(metrics, epoch)
        self._stop_if_cancelled()

    def record_mlflow_use(self) -> None:
        self.uses_mlflow = True

    def open_checkpoint_directory(self) -> Path:
        self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
        self._is_checkpointed = True
        self._save_reports()
        return self._checkpoint_directory

    def close(self) -> None:
        """Remove the job's directory if it is temporary, or if the trial was cancelled.

        The driver removes a cancelled trial's directory too, but the fit function may have written to it since.
        """
        if self.job.checkpoint_directory is None or self.job.trial in self._channel.cancelled_trials:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _extend_curves(self, metrics: dict[str, float], epoch: float | None) -> None:
        metrics_by_index: dict[int, dict[str, float]] = defaultdict(dict)
        for name, value in metrics.items():
            curve = self._curves[name]
            next_epoch = curve[-1][0] + 1 if curve else 0
            while epoch is not None and curve and curve[-1][0] >= epoch:
                curve.pop()
            metrics_by_index[len(curve)][name] = value
            curve.append((next_epoch if epoch is None else epoch, value))
        for index, values in metrics_by_index.items():
            self._channel.add_event(EpochReport(self.job, index, values))

    def _save_reports(self) -> None:
        if self._is_checkpointed and self._unsaved_reports:
            # The driver removes the directory of a pruned trial, whose function may still be running.
            with suppress(FileNotFoundError), self._journal_path.open("a") as journal:
                journal.writelines(f"\n{json.dumps(report)}" for report in self._unsaved_reports)
            self._unsaved_reports.clear()

    def _stop_if_cancelled(self) -> None:
        if self.job.trial in self._channel.cancelled_trials:
            raise FitStopped


@dataclass
class FoldData:
    """The training or the validation rows of one fold."""

    inputs: Any
    """A DataFrame of the feature columns with the user's index, the arrays, or a Dataset of `(inputs, label)`."""
    labels: Array
    """Class indices in `range(n_classes)`. With two classes, class 1 is the positive class."""
    weights: Array | None
    """The values of the `weight` column, or None without one."""
    seed: int
    device: str
    _context: "FitContext | None" = field(repr=False)
    """None in a pickled copy, such as one that a callback of the returned model holds. The annotation is a
    string, so that such a copy does not include the class."""
    _metric_prefix: str = field(repr=False)
    was_matrix_accessed: bool = False

    @property
    def matrix(self) -> Array:
        """The inputs as a float32 matrix. A model that is fitted on it receives the same format for prediction."""
        self.was_matrix_accessed = True
        return convert_to_matrix(self.inputs)

    @property
    def checkpoint_directory(self) -> Path:
        """A directory for this fold of this trial alone. It survives a kill, and is removed when the fold ends."""
        if self._context is None:
            raise RuntimeError("A pickled `train` has no `checkpoint_directory`. Read it in the fit function.")
        return self._context.open_checkpoint_directory()

    def report(self, *, epoch: float | None = None, **values: float) -> None:
        """Append one epoch to the curves, and end the fit function if its trial has been pruned.

        `validation.report(loss=...)` is logged as `epoch/val_loss`. With `epoch`, the values replace those of that
        epoch and later ones, which a function repeats if it resumes from an older checkpoint.
        """
        metrics = {f"{self._metric_prefix}_{name}": float(value) for name, value in values.items()}
        if self._context:
            self._context.record_report(metrics, None if epoch is None else float(epoch))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FoldData":
        """Return this object, so that a cloned estimator's callback still reports to the trial."""
        return self


class InputSource(Protocol):
    """A study's development rows."""

    @property
    def collated(self) -> CollatedRows | None:
        return None

    def get_fit_inputs(self, indices: Array, labels: Array, is_training: bool) -> Any: ...

    def iter_predict_inputs(self, indices: Array) -> Iterator[Any]:
        """Yield the inputs of the rows at `indices`, in chunks."""

    def load_example(self, indices: Array) -> Any:
        """Return the inputs of at least two of the rows at `indices`, as one batch."""
        return next(self.iter_predict_inputs(indices[[0, 0]] if self.collated else indices[:_MAX_EXAMPLE_ROWS]))

    def argsort_rows(self, indices: Array) -> Array:
        """Return the order of `indices` in which `iter_predict_inputs` yields the fewest chunks."""
        return self.collated.argsort_shapes(indices) if self.collated else np.arange(len(indices))


@dataclass(frozen=True)
class TableSource(InputSource):
    frame: pd.DataFrame
    """Its index is that of the user's data. Prediction does not pass it on, since new rows need not have it."""

    def get_fit_inputs(self, indices: Array, labels: Array, is_training: bool) -> Any:
        return self.frame.take(indices)

    def iter_predict_inputs(self, indices: Array) -> Iterator[Any]:
        yield self.frame.take(indices).reset_index(drop=True)


@dataclass(frozen=True)
class TensorSource(InputSource):
    tensors: TensorInputs

    @property
    def collated(self) -> CollatedRows | None:
        return self.tensors.collated

    def get_fit_inputs(self, indices: Array, labels: Array, is_training: bool) -> Any:
        schema = self.tensors.schema
        rows = self.tensors.training if is_training else self.tensors.validation
        if schema["from_dataset"]:
            return RowsDataset(schema, rows, indices, labels)
        return unflatten_inputs(schema["structure"], rows.take(indices))

    def iter_predict_inputs(self, indices: Array) -> Iterator[Any]:
        schema, collated = self.tensors.schema, self.tensors.collated
        batches = (
            collated.iter_batches(indices)
            if collated
            else map(self.tensors.validation.take, iter_chunks(schema, indices))
        )
        return (unflatten_inputs(schema["structure"], parts) for parts in batches)

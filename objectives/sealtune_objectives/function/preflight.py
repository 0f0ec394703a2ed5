"""The preflight check of a fit function: one model is fitted, stored, loaded and compared, as after the search.

A function that may run for long is stopped early, and the first fold of the search is checked instead.
"""

import os
import sys
import time
import traceback
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import pandas as pd

from sealtune_objectives.function.adapters import build_unseen_rows
from sealtune_objectives.function.fitting import FoldFitter, check_reported_f1
from sealtune_objectives.function.fold_data import FitContext, FitStopped, FoldData, TableSource
from sealtune_objectives.inference.network import Array, softmax
from sealtune_objectives.inference.raw_columns import InputFormat, convert_to_matrix
from sealtune_objectives.learner import EpochReport, FoldModel, FoldResult, Job
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Fold, LearnerError, Problem
from sealtune_objectives.serialization.fitted_models import PICKLE_HINT, SerializationError
from sealtune_objectives.serialization.loading_check import LoadingError, open_loading_runner, predict_with_stored_model
from sealtune_objectives.serialization.user_code import check_not_shared, is_module
from sealtune_objectives.training.sequential import SequentialTrainer, seed_libraries
from sealtune_objectives.worker import find_usable_gpu

_MAX_ROWS_PER_CLASS = 10_000
_MAX_COMPARED_ROWS = 200
_PROBABILITY_TOLERANCE = 1e-4
_MAX_FIT_SECONDS = 2
_MAX_RECORDED_ROWS = 256
_MIN_DISTINCT_VALUES = 5  # fewer could equal another column's by chance, for example after scaling or rounding


@dataclass(frozen=True)
class PreflightResult:
    error_message: str | None = None
    is_pending: bool = False
    """Whether the fit was stopped early, so that the first fold of the search must be checked."""
    uses_mlflow: bool = True
    """False only if a whole fit made no call to MLflow."""
    can_use_gpu: bool = False
    is_slow: bool = False
    """Whether the fit took too long to be repeated."""

    def raise_if_failed(self) -> None:
        if self.error_message:
            raise LearnerError(f"The fit function cannot be used: {self.error_message}")


class CheckingTrainer(SequentialTrainer):
    """Applies the preflight check to the first fold of the search, and raises `LearnerError` if it fails."""

    def __init__(self, fitter: FoldFitter, driver_pid: int, plan: ExecutionPlan, seed: int) -> None:
        super().__init__(self._train_fold, plan)
        self._fitter = fitter
        self._uses_new_process = os.getpid() != driver_pid
        self._check = PreflightResult()

    def advance(
        self, jobs: Iterable[Job], epochs: int, cancelled: Collection[int] = ()
    ) -> list[EpochReport | FoldResult]:
        events = super().advance(jobs, epochs, cancelled)
        self._check.raise_if_failed()
        return events

    def _train_fold(self, job: Job) -> Iterator[FoldResult]:
        fitter, device = self._fitter, self.plan.device
        if job.trial == job.fold == 0:
            with closing(FitContext(job)) as context:
                self._check, result = _check_fold(
                    fitter, context, fitter.problem.folds[0], device, self._uses_new_process
                )
            yield result or FoldResult(job, failure="The trial was cancelled.")
        else:
            yield from fitter.train_fold(job, device)


class _PreflightContext(FitContext):
    """Stops a function that keeps checkpoints, or that still reports after `_MAX_FIT_SECONDS`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.keeps_checkpoints = False

    def start_fit(self) -> None:
        super().start_fit()
        self._deadline = time.monotonic() + _MAX_FIT_SECONDS

    def record_report(self, metrics: dict[str, float], epoch: float | None) -> None:
        if time.monotonic() > self._deadline:
            raise FitStopped
        super().record_report(metrics, epoch)

    def open_checkpoint_directory(self) -> Path:
        self.keeps_checkpoints = True
        raise FitStopped


def run_preflight_check(fitter: FoldFitter, job: Job, device: str, driver_pid: int) -> PreflightResult:
    """Check the fit function on `device`, which is the user's setting.

    With `device="auto"` it must work on the CPU, and the study may use a GPU only if it works there too. The model is
    loaded in a new process, unless training runs in the driver's own.
    """
    uses_new_process = os.getpid() != driver_pid
    result = _check_on_device(fitter, job, {"auto": "cpu", "cuda": "cuda:0"}.get(device, device), uses_new_process)
    checks_gpu = device == "auto" and result.can_use_gpu and not result.is_pending
    if checks_gpu and (gpu := find_usable_gpu(device)):
        return replace(result, can_use_gpu=_check_on_device(fitter, job, gpu, uses_new_process).can_use_gpu)
    return result


def _check_on_device(fitter: FoldFitter, job: Job, device: str, uses_new_process: bool) -> PreflightResult:
    problem = fitter.problem
    fold = Fold(_limit_rows(problem, problem.folds[0].train), _limit_rows(problem, problem.folds[0].validation))
    context = _PreflightContext(job)
    check, _ = _check_fold(fitter, context, fold, device, uses_new_process)
    return replace(check, can_use_gpu=True) if context.keeps_checkpoints else check  # it has built no model yet


def _check_fold(
    fitter: FoldFitter, context: FitContext, fold: Fold, device: str, uses_new_process: bool
) -> tuple[PreflightResult, FoldResult | None]:
    """Train and check one model. Its `FoldResult` is None if the check failed, or if the fit was stopped."""
    job, source = context.job, fitter.source
    try:
        function = fitter.load_functions()["fit"]  # imports its libraries, which must be neither timed nor profiled
        start_time = time.monotonic()
        with record_fit_inputs(is_enabled=isinstance(source, TableSource)) as fit_inputs:
            output = fitter.call_fit_function(function, context, fold, device)
        is_slow = time.monotonic() - start_time > _MAX_FIT_SECONDS
        check_not_shared(output.fitted)
        model = fitter.adapt_model(output, fold)
        logits = fitter.compute_logits(model, fold.validation)
        check_reported_f1(output.curves, fitter.problem.labels[fold.validation], logits)
        batches = [next(source.iter_predict_inputs(fold.validation[:count])) for count in (_MAX_COMPARED_ROWS, 1)]
        expected = [logits, logits]
        if isinstance(source, TableSource):
            check_column_order(fit_inputs.get(id(output.fitted)), model.input_format, source.frame)
            batches.append(build_unseen_rows(source.frame.take(fold.train)))
            expected.append(model.compute_logits(batches[-1]))
        elif source.collated:
            for batch in source.iter_predict_inputs(source.collated.items.find_extreme_items()):
                batches.append(batch)
                expected.append(model.compute_logits(batch))
        seed_libraries(job.seed + 1)  # loading must not depend on the state of a generator
        stored = fitter.serialize_model(model)
        _check_loaded_model(fitter, stored, batches, expected, uses_new_process)
    except FitStopped as stop:
        variables = (value for frame, _ in traceback.walk_tb(stop.__traceback__) for value in frame.f_locals.values())
        return PreflightResult(is_pending=True, can_use_gpu=any(map(is_module, variables)), is_slow=True), None
    except LearnerError as error:
        return PreflightResult(str(error)), None
    except SerializationError as error:
        return PreflightResult(f"{error}."), None
    except Exception as error:
        return PreflightResult(f"with params {dict(job.params)} it raised\n{_format_user_traceback(error)}"), None
    check = PreflightResult(uses_mlflow=context.uses_mlflow, can_use_gpu=is_module(output.fitted), is_slow=is_slow)
    return check, FoldResult(job, output.curves, stored, logits)


def _check_loaded_model(
    fitter: FoldFitter, model: FoldModel, batches: list[Any], expected: list[Array], uses_new_process: bool
) -> None:
    """Raise `SerializationError` unless the stored model gives each of `batches` the first logits of `expected`."""
    collated = fitter.source.collated
    hint = "" if model.kind.startswith("pickle") else f". If only pickle can store its state, {PICKLE_HINT}"
    try:
        with open_loading_runner(uses_new_process) as run:
            actual = predict_with_stored_model(run, model, batches, collated.bind_first_item() if collated else None)
    except LoadingError as error:
        raise SerializationError(
            f"its model fails after serialization ({error}). It must load and predict on a CPU, without reading your "
            f"files or importing your modules inside a function{hint}"
        ) from None
    for actual_logits, expected_logits in zip(actual, expected, strict=True):
        row_count = len(actual_logits)
        difference = np.abs(softmax(actual_logits) - softmax(expected_logits[:row_count])).max()
        if not difference <= _PROBABILITY_TOLERANCE:
            raise SerializationError(
                f"its model gives different probabilities after serialization, in a batch of size {row_count} (maximum "
                f"difference {difference:.2g}, tolerance {_PROBABILITY_TOLERANCE}). Predictions must be deterministic "
                f"and independent of other rows{hint}"
            )


def _limit_rows(problem: Problem, indices: Array) -> Array:
    labels = problem.labels[indices]
    selected = [indices[labels == label][:_MAX_ROWS_PER_CLASS] for label in range(problem.n_classes)]
    return np.sort(np.concatenate(selected))


def _format_user_traceback(error: Exception) -> str:
    """Format the traceback of `error`, without the leading frames of this package."""
    frames = error.__traceback__
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).strip()


@contextmanager
def record_fit_inputs(is_enabled: bool) -> Iterator[dict[int, Array | None]]:
    """Yield a mapping from `id(model)` to the first rows that each live model's `fit` or `forward` has received.

    It stays empty if the thread already has a profiler. Recording slows Python code, so it ends at the first `report`.
    """
    records: dict[int, Array | None] = {}

    def record_call(frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code is FoldData.report.__code__:
            sys.setprofile(None)
        if event != "call" or code.co_name not in ("fit", "forward") or code.co_argcount < 2:
            return
        model, inputs = (frame.f_locals.get(name) for name in code.co_varnames[:2])
        if id(model) not in records:
            with suppress(TypeError):  # it cannot be weakly referenced
                weakref.finalize(model, records.pop, id(model))
                records[id(model)] = _copy_first_rows(inputs)

    if not is_enabled or sys.getprofile() is not None:
        yield records
        return
    sys.setprofile(record_call)
    try:
        yield records
    finally:
        sys.setprofile(None)


def check_column_order(rows: Array | None, input_format: InputFormat, frame: pd.DataFrame) -> None:
    """Raise `SerializationError` if a column of the recorded `rows` holds the values of another column of `frame`."""
    if rows is None or "columns" in input_format:
        return
    matrix = convert_to_matrix(frame)
    if rows.shape[1] != matrix.shape[1]:
        return
    names = [name for name, cells in frame.items() if cells.dtype != "str"]
    for index, column in enumerate(rows.T):
        values = np.unique(column[np.isfinite(column)])
        if len(values) < _MIN_DISTINCT_VALUES or np.isin(values, matrix[:, index]).all():
            continue
        for other_index in np.flatnonzero((matrix == values[len(values) // 2]).any(axis=0)):
            if np.isin(values, matrix[:, other_index]).all():
                raise SerializationError(
                    f"its model was fitted on an array whose column {index} is {names[other_index]!r}, but prediction "
                    f"would pass {names[index]!r} there. Keep the order of `train.inputs`, fit on a DataFrame, or "
                    f"select the columns inside the returned model"
                )


def _copy_first_rows(inputs: Any) -> Array | None:
    """Return the first rows of `inputs` as a float32 matrix, or None if it is not a table or a matrix of numbers."""
    try:
        if inputs.ndim != 2:
            return None
        rows = inputs[:_MAX_RECORDED_ROWS]
        return convert_to_matrix(rows.detach().cpu().float().numpy() if hasattr(rows, "detach") else rows).copy()
    except Exception:  # an exception would propagate into the user's code
        return None

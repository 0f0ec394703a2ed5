"""Training and scoring of one fold with a fit function."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sealtune_objectives.function.adapters import adapt_model, add_fallbacks, as_classifier, find_input_format
from sealtune_objectives.function.fold_data import FitContext, FitStopped, FoldData, InputSource, TableSource
from sealtune_objectives.function.user_logging import call_in_run, discard_logs
from sealtune_objectives.inference.members import LogitFunction, adapt_inputs
from sealtune_objectives.inference.network import Array, predict_classes
from sealtune_objectives.inference.raw_columns import InputFormat
from sealtune_objectives.learner import Curves, FoldModel, FoldResult, Job, LoadFunctions, Params, Trainer
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Fold, Problem
from sealtune_objectives.scoring.decision import tune_offsets
from sealtune_objectives.scoring.metrics import compute_class_f1, confusion_matrix, count_positives, f1_score
from sealtune_objectives.scoring.uncertainty import estimate_half_width
from sealtune_objectives.serialization.fitted_models import SerializationError, StorageFormat, serialize_model
from sealtune_objectives.serialization.user_code import is_module
from sealtune_objectives.training.sequential import SequentialTrainer, seed_libraries

_MAX_F1_SHORTFALL = 0.2
_F1_AVERAGE_TOLERANCE = 0.03
"""The function may report the macro, weighted or micro average instead of the positive class's F1."""


@dataclass(frozen=True)
class FitOutput:
    """What one call of the fit function returned and reported."""

    fitted: Any
    curves: Curves
    was_matrix_accessed: bool


@dataclass(frozen=True)
class FittedModel:
    """A fitted model in memory, with the conversion of its inputs that is stored with it."""

    fitted: Any
    """A classifier or a `LogitNetwork`."""
    input_format: InputFormat
    compute_logits: LogitFunction
    example: Any
    """The inputs of a few training rows."""


@dataclass(frozen=True)
class FoldFitter:
    load_functions: LoadFunctions
    problem: Problem
    source: InputSource
    allow_pickle: bool
    stores_models: bool

    def start_trainer(self, plan: ExecutionPlan, seed: int) -> Trainer:
        return SequentialTrainer(lambda job: self.train_fold(job, plan.device), plan)

    def train_fold(self, job: Job, device: str) -> Iterator[FoldResult]:
        fold = self.problem.folds[job.fold]
        result = FoldResult(job, failure="The trial was cancelled.")
        with suppress(FitStopped), closing(FitContext(job)) as context:
            output = self.call_fit_function(self.load_functions()["fit"], context, fold, device)
            model = self.adapt_model(output, fold)
            logits = self.compute_logits(model, fold.validation)
            check_reported_f1(output.curves, self.problem.labels[fold.validation], logits)
            result = FoldResult(job, output.curves, self.serialize_model(model) if self.stores_models else None, logits)
        yield result

    def call_fit_function(
        self, function: Callable[..., Any], context: FitContext, fold: Fold, device: str
    ) -> FitOutput:
        job = context.job
        context.start_fit()
        if fold.is_in_sample:
            function = forbid_validation_inputs(function)
        partitions = {}
        for prefix, indices in (("train", fold.train), ("val", fold.validation)):
            labels = self.problem.labels[indices]
            inputs = self.source.get_fit_inputs(indices, labels, is_training=prefix == "train")
            weights = None if self.problem.weights is None else self.problem.weights[indices]
            partitions[prefix] = FoldData(inputs, labels, weights, job.seed % 2**31, device, context, prefix)
        if self.stores_models:  # a baseline may run in the user's process, and must not reseed it
            seed_libraries(job.seed)
        call = partial(function, dict(job.params), partitions["train"], partitions["val"])
        if job.run:
            fitted = call_in_run(job.run, call)
        else:
            with discard_logs(context.record_mlflow_use) if self.stores_models else nullcontext():
                fitted = call()
        fitted = as_classifier(fitted)
        return FitOutput(fitted, context.curves, partitions["train"].was_matrix_accessed)

    def adapt_model(self, output: FitOutput, fold: Fold) -> FittedModel:
        example = self.source.load_example(fold.train)
        adapted = adapt_model(output.fitted, example)
        fitted, model, input_format = adapted.fitted, adapted.compute_logits, InputFormat()
        if not is_module(fitted):
            input_format = find_input_format(fitted, model, example, output.was_matrix_accessed)
        if self.stores_models and isinstance(self.source, TableSource):
            input_format = add_fallbacks(model, input_format, next(self.source.iter_predict_inputs(fold.train)))
        return FittedModel(fitted, input_format, adapt_inputs(model, input_format), example)

    def compute_logits(self, model: FittedModel, indices: Array) -> Array:
        order = self.source.argsort_rows(indices)
        logits = np.concatenate(list(map(model.compute_logits, self.source.iter_predict_inputs(indices[order]))))
        expected = (len(indices), self.problem.n_classes)
        if logits.shape != expected:
            raise SerializationError(f"its model returned scores of shape {logits.shape}, expected {expected}")
        if not np.isfinite(logits).all():
            raise SerializationError("its model returned NaN or infinite scores")
        return logits[np.argsort(order)]

    def serialize_model(self, model: FittedModel) -> FoldModel:
        storage: StorageFormat = "pickle" if self.allow_pickle else "native"
        if storage == "native" and self.source.collated and is_module(model.fitted):  # a graph would fix its shapes
            storage = "checked_pickle"
        serialized = serialize_model(model.fitted, model.example, model.compute_logits, storage)
        serialized.parameters.options.update(model.input_format)
        return serialized


def check_reported_f1(curves: Curves, labels: Array, logits: Array) -> None:
    """Raise `SerializationError` if the model's best F1 is far below the last one that its function reported."""
    if not len(curves.get("val_f1", ())):
        return
    reported, class_count = curves["val_f1"][-1], logits.shape[1]
    confusion, best_confusion = (
        confusion_matrix(labels, predict_classes(logits, offsets), class_count)
        for offsets in (np.zeros(class_count), tune_offsets(logits, labels))
    )
    actual = max(f1_score(confusion), f1_score(best_confusion))
    noise = estimate_half_width(max(count_positives(labels, class_count), 1), actual)
    if not actual + max(noise, _MAX_F1_SHORTFALL) < reported <= 1:
        return
    class_f1, class_counts = compute_class_f1(confusion), confusion.sum(axis=1)
    other_averages = class_f1.mean(), class_f1 @ class_counts / len(labels), confusion.trace() / len(labels)
    if not np.isclose(other_averages, reported, rtol=0, atol=_F1_AVERAGE_TOLERANCE).any():
        raise SerializationError(
            f"it reported a validation F1 of {reported:.3f}, but the model that it returned scores {actual:.3f} on "
            f"the same rows. The likely cause is a step that is not part of that model, such as scaling the inputs. "
            f"Move it into the model"
        )


class HoldoutRequiredError(Exception):
    """The fit function read the validation inputs, so it must be called again with a fold that holds them out."""


class _InputsAccessed(BaseException):
    """Signals a read of `validation.inputs`. A fit function's `except Exception` does not catch it."""


class _InSampleFoldData(FoldData):
    def __getattribute__(self, name: str) -> Any:
        if name == "inputs":
            raise _InputsAccessed
        return super().__getattribute__(name)


def forbid_validation_inputs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a fit function that raises `HoldoutRequiredError` as soon as `function` reads `validation.inputs`."""

    def fit(params: Params, train: FoldData, validation: FoldData) -> Any:
        try:
            return function(params, train, _InSampleFoldData(**vars(validation)))
        except _InputsAccessed:
            raise HoldoutRequiredError from None

    return fit

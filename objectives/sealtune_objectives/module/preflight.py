"""The preflight check of a user's network. A variant is the network for one set of params."""

import hashlib
import math
import traceback
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from sealtune_objectives.inference.model import flatten_weights, unflatten_weights
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.program import compute_module_logits
from sealtune_objectives.inference.tensors import NamedArrays
from sealtune_objectives.learner import FoldModel, Job, Params, Runner
from sealtune_objectives.module.export import build_for_export, export_network
from sealtune_objectives.module.recipe import (
    Loss,
    check_schedule_length,
    get_optimizer_settings,
    prefers_correct_logits,
)
from sealtune_objectives.module.task import NetworkReport, Task
from sealtune_objectives.module.training import FoldTraining
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.serialization.graph import FlatInputs
from sealtune_objectives.serialization.loading_check import LoadingError, open_loading_runner, predict_with_stored_model
from sealtune_objectives.serialization.user_code import check_not_shared, is_user_module
from sealtune_objectives.training.sequential import preserve_random_state

# It differs from the seed of the export, so that random state outside the stored weights changes the outputs.
_TRAINING_SEED = 1
_FULL_PRECISION_TOLERANCE, _LOW_PRECISION_TOLERANCE = 2e-4, 0.02

Steps = list[tuple[Task, ExecutionPlan]]
"""Tasks with one small fold. The first trains on the CPU, and the last as the search does."""
_NOISE_SCALES = (1, 10) * 24
# Logits have either sign in about half of the samples, so this many samples of one sign are no coincidence.
_MIN_FINITE_SAMPLES = 20


class _PreflightError(Exception):
    """A check failed. The message completes a sentence whose subject is `_VariantCheck.current_step`."""


def check_network(
    uses_new_process: bool,
    steps: Steps,
    variants: list[Params],
    searched_values: Mapping[str, Collection[Any]],
    checks_schedule: bool,
) -> NetworkReport | str:
    """Train, export, store and load one variant of each behavior. Return an error message on failure."""
    checks: dict[str, _VariantCheck] = {}

    def get_check(params: Params) -> _VariantCheck:
        if repr(params) not in checks:
            checks[repr(params)] = _VariantCheck(steps, params)
        return checks[repr(params)]

    def has_effect(name: str, values: Collection[Any]) -> bool:
        """Return whether `values` of hyperparameter `name` change the behavior of any distinct variant."""
        bases = [check.params for check in distinct.values() if name in check.params]
        try:
            behaviors = ({get_check({**base, name: value}).behavior for value in values} for base in bases)
            return not bases or any(len(each) > 1 for each in behaviors)
        except LearnerError:  # the search may never try this combination
            return True

    try:
        with preserve_random_state(), open_loading_runner(uses_new_process, "torch.export") as run:
            distinct = {check.behavior: check for check in map(get_check, variants)}
            for check in distinct.values() if checks_schedule else ():
                check.check_schedule()
            parameter_counts = [check.check_stored_network(run) for check in distinct.values()]
            ignored_names = tuple(name for name, values in searched_values.items() if not has_effect(name, values))
    except LearnerError as error:
        return str(error)
    return NetworkReport(max(parameter_counts), ignored_names, steps[0][0].builder.n_outputs)


class _VariantCheck:
    def __init__(self, steps: Steps, params: Params) -> None:
        """Take one training step on the CPU."""
        self.params = params
        self._steps = steps
        self._builder = steps[0][0].builder
        self._call = self.current_step = self._builder.describe(params)
        self._outputs: list[float] = []
        self._row_shape: tuple[int, ...] = ()
        """The shape of the outputs for one row."""
        with self._translate_errors():
            state = self._train(*steps[0]).state
        # The optimizer's settings count as well as the outputs, because a warm-up can make the first step a no-op.
        description = repr((state.network, get_optimizer_settings(state.optimizer), self._outputs))
        self.behavior = hashlib.sha256(description.encode()).hexdigest()

    def check_schedule(self) -> None:
        task, plan = self._steps[0]
        if "scheduler" in self._builder.function_names:
            with self._translate_errors(), warnings.catch_warnings(action="ignore"):  # the optimizer takes no step
                job = Job(0, 0, self.params, _TRAINING_SEED)
                check_schedule_length(FoldTraining(task, plan, job).state.scheduler, task.count_scheduler_steps(job))

    def check_stored_network(self, run: Runner) -> int:
        """Train one step as the search does, and store and load the result. Return the number of parameters."""
        task, plan = self._steps[-1]
        with self._translate_errors():
            training = self._train(task, plan)
            (_, trained), logits = training.export_best()
            parameters = list(training.state.network.parameters())
            has_low_precision = plan.device != "cpu" or any(parameter.element_size() < 4 for parameter in parameters)
            tolerance = _LOW_PRECISION_TOLERANCE if has_low_precision else _FULL_PRECISION_TOLERANCE
            examples = self._steps[0][0].load_examples()
            self._check_rows_are_independent(training.state.network, examples, plan.device, tolerance)

            self.current_step = f"exporting the result of {self._call}{'' if task.collated else ' with torch.export'}"
            network = build_for_export(task, self.params)
            kind, structure, _ = export_network(task, network, trained.tensors)
            self.current_step = f"the result of {self._call}"
            if bound := describe_bounded_outputs(network, list(examples.values())):
                raise _PreflightError(
                    f"has outputs that are {bound}, expected logits. Remove its final activation, such as a sigmoid or "
                    f"a softmax, which the loss and the predictor apply themselves"
                )
            self.current_step = f"storing and loading the result of {self._call}"
            content = safetensors.numpy.save(flatten_weights([trained.tensors]))
            stored = replace(structure, tensors=unflatten_weights(safetensors.numpy.load(content))[0])
            _check_loaded_logits(run, task, FoldModel(kind, stored), logits, tolerance)
        return sum(parameter.numel() for parameter in parameters)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except LearnerError:
            raise
        except _PreflightError as error:
            raise LearnerError(f"{self.current_step} {error}.") from None
        except Exception as error:
            raise LearnerError(f"{self.current_step} raised {_format_exception(error)}") from None

    def _train(self, task: Task, plan: ExecutionPlan) -> FoldTraining:
        batch_size = task.get_batch_size(self.params)

        def check_module(module: Any) -> None:
            if not isinstance(module, nn.Module):
                raise _PreflightError(f"returned {type(module).__name__}, expected an nn.Module")
            check_not_shared(module)
            shapes = " and ".join(str((batch_size, *shape)) for shape in self._builder.shapes.values())
            self.current_step = f"training the result of {self._call} on {plan.device} on a batch of shape {shapes}"

        self.current_step = self._call
        if plan.device != "cpu":  # pinned memory would open a context on the first GPU
            torch.cuda.set_device(plan.device)
        training = FoldTraining(task, plan, Job(0, 0, self.params, _TRAINING_SEED), None, check_module)
        with training.state.network.register_forward_hook(self._check_outputs):
            training.start_epoch()
            training.update_weights()
            training.step_scheduler()
            self.current_step = f"evaluating the result of {self._call} after a training step"
            if task.collated:
                self.current_step += ", on rows that are collated one at a time and include the shortest and longest,"
            training.set_optimizer_mode("eval")
            losses = training.validate()[:2].tolist()
        if not np.isfinite(losses).all():
            raise _PreflightError(
                f"gave a training loss of {losses[0]:.3g} and a validation loss of {losses[1]:.3g}. Check for NaN or "
                f"infinite inputs, which `standardise=True` replaces in a single array"
            )
        if plan.device == "cpu" and training.state.loss:
            _check_loss(training.state.loss, self._row_shape)
        training.save_best_weights()
        return training

    def _check_outputs(self, network: nn.Module, inputs: tuple[torch.Tensor, ...], outputs: Any) -> None:
        row_count, output_count = len(inputs[0]), self._builder.n_outputs
        expected: list[tuple[int, ...]] = [(row_count, output_count)]
        if output_count == 1:
            expected += [(row_count, 2), (row_count,)]
        shape = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
        if network.training and "loss" in self._builder.function_names and not isinstance(outputs, torch.Tensor):
            return  # the user's loss may take auxiliary outputs
        if shape not in expected:
            raise _PreflightError(f"returned {shape}, expected logits of shape {' or '.join(map(str, expected[:2]))}")
        if network.training and not outputs.requires_grad:
            raise _PreflightError("returned outputs that depend on no trainable parameter")
        if network.training and "loss" in self._builder.function_names:
            self.current_step += f", where `loss` gets outputs of shape {shape} and int64 class indices,"
        self._row_shape = tuple(outputs.shape[1:])
        self._outputs += outputs.flatten().tolist()

    def _check_rows_are_independent(
        self, network: FlatInputs, examples: NamedArrays, device: str, tolerance: float
    ) -> None:
        in_batch = compute_module_logits(network, examples.values(), device)[:1]
        alone = compute_module_logits(network, (array[:1] for array in examples.values()), device)
        if not _are_close(alone, in_batch, tolerance):
            raise _PreflightError(
                "returned outputs that are random or depend on other rows of the batch. Use nn.Dropout, and "
                "batch_first=True in recurrent layers"
            )


def _check_loss(loss: Loss, row_shape: tuple[int, ...]) -> None:
    if prefers_correct_logits(loss, row_shape) is False:
        raise LearnerError(
            f"`loss` is not lower for correct logits than for wrong ones, with outputs of shape {(4, *row_shape)} and "
            f"labels of shape (4,). Check its sign, and reshape the outputs so that they do not broadcast against the "
            f"labels."
        )


def _check_loaded_logits(run: Runner, task: Task, model: FoldModel, expected: Array, tolerance: float) -> None:
    """Compare the stored model's logits for the validation rows, and for one row alone, with `expected`."""
    batches = list(task.iter_model_inputs(task.problem.folds[0].validation))
    collate_item = task.collated.bind_first_item() if task.collated else None
    single_row = {name: array[:1] for name, array in batches[0].items()}
    try:
        *logits, single_logits = predict_with_stored_model(run, model, [*batches, single_row], collate_item)
    except LoadingError as error:
        raise _PreflightError(f"without your code raised {error}") from None
    for actual in (np.concatenate(logits), single_logits):
        if not _are_close(actual, expected[: len(actual)], tolerance):
            raise _PreflightError(
                f"changed its logits by up to {np.abs(actual - expected[: len(actual)]).max():.2g}. Keep all state "
                f"that is random or learned in parameters and buffers (`register_buffer`)"
            )


def _format_exception(error: Exception) -> str:
    """Return the type and the message of `error`, followed by its traceback from the first frame of the user's code."""
    frames = error.__traceback__
    while frames and not is_user_module(frames.tb_frame.f_globals.get("__name__")):
        frames = frames.tb_next
    summary = "".join(traceback.format_exception_only(error)).strip()
    if frames is None:
        return summary
    return f"{summary}\nTraceback (most recent call last):\n{''.join(traceback.format_tb(frames)).rstrip()}"


def _are_close(actual: Array, expected: Array, tolerance: float) -> bool:
    """Compare logits. Rounding errors grow with the largest logit, so the tolerance does too."""
    return bool(np.abs(actual - expected).max() <= tolerance * max(np.abs(expected).max(), 1))


def describe_bounded_outputs(network: nn.Module, examples: Sequence[Array]) -> str | None:
    """Return the bound that the outputs of `network` obey for any weights, or None if they can be logits.

    `network` must be on the CPU in evaluation mode. A log-softmax passes, because log-probabilities are logits.
    """
    low, high, sample_count, is_single_output = math.inf, -math.inf, 0, False
    with closing(_iter_perturbed_outputs(network, examples)) as samples:
        for outputs in samples:
            low, high = min(low, outputs.min().item()), max(high, outputs.max().item())
            sample_count += 1
            is_single_output = outputs.numel() == len(outputs)
            if (low < 0 < high) if is_single_output else (low < 0 or high > 1):
                return None
    if sample_count < _MIN_FINITE_SAMPLES:
        return None
    return "always in [0, 1]" if low >= 0 and high <= 1 else "never negative" if low >= 0 else "never positive"


def _iter_perturbed_outputs(network: nn.Module, examples: Sequence[Array]) -> Generator[Tensor, None, None]:
    """Yield the finite outputs for random perturbations of the trainable parameters, and then restore those."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    originals = [parameter.data for parameter in parameters]
    generator = torch.Generator().manual_seed(0)
    try:
        for scale in _NOISE_SCALES:
            for parameter, original in zip(parameters, originals, strict=True):
                noise = torch.randn(original.shape, generator=generator, dtype=original.dtype)
                parameter.data = original + noise * scale / math.sqrt(math.prod(original.shape[1:]))
            outputs = torch.tensor(math.nan)
            with torch.no_grad(), suppress(Exception):  # random weights may violate a layer's constraints
                outputs = network(*map(torch.tensor, examples))
            if outputs.isfinite().all():
                yield outputs
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original

"""The preflight check and the export of a user's network.

Failures are returned as messages, because a worker process reports only the text of an exception.
"""

import hashlib
import traceback
from collections.abc import Collection
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.program import compute_module_logits, load_program
from sealtune_objectives.inference.tensors import NamedArrays
from sealtune_objectives.inference.weights import flatten_weights, unflatten_weights
from sealtune_objectives.learner import Job, Params
from sealtune_objectives.module.builder import Builder
from sealtune_objectives.module.recipe import (
    compute_probe_losses,
    get_optimizer_settings,
    iter_log_magnitudes,
    prefers_correct_logits,
)
from sealtune_objectives.module.task import ExportedNetwork, PreflightResult, Task
from sealtune_objectives.module.training import FoldTraining
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.serialization.graph import (
    FlatInputs,
    export_module,
    get_state,
    remove_weights,
    serialize_program,
)
from sealtune_objectives.serialization.user_code import check_not_shared, is_user_module
from sealtune_objectives.training.originals import dump_original
from sealtune_objectives.training.output_range import describe_bounded_outputs
from sealtune_objectives.training.sequential import preserve_random_state, seed_libraries

# The seeds differ, as they do in a study, so that random state outside the stored weights changes the outputs.
_EXPORT_SEED, _TRAINING_SEED = 0, 1
_FULL_PRECISION_TOLERANCE, _LOW_PRECISION_TOLERANCE = 2e-4, 0.02


class _PreflightError(Exception):
    """A check failed. The message completes a sentence whose subject is `_VariantCheck.current_step`."""


def export_network(
    builder: Builder, params: Params, examples: NamedArrays, stored_names: Collection[str]
) -> ExportedNetwork:
    """Build the network for `params`, and export its graph without the tensors in `stored_names`."""
    with preserve_random_state():
        return _export_graph(_build_for_export(builder, params), examples, stored_names)


def check_variant(
    steps: list[tuple[Task, ExecutionPlan]], params: Params, examples: NamedArrays, known: Collection[str] | None
) -> tuple[str, PreflightResult | None] | str:
    """Train the network for one step of each of `steps`, and export it. Return an error message on failure.

    Return a digest of the behavior in the first step, and a result with that step's outputs and the last one's weights.
    The result is None, and the other steps and the export are skipped, if the digest is in `known` or `known` is None.
    """
    check = _VariantCheck(steps[0][0].builder, params)
    try:
        with preserve_random_state():
            return check.run(steps, examples, known)
    except LearnerError as error:
        return str(error)
    except _PreflightError as error:
        return f"{check.current_step} {error}."
    except Exception as error:
        return f"{check.current_step} raised {_format_exception(error)}"


def check_stored_network(result: PreflightResult, inputs: list[NamedArrays]) -> str | None:
    """Store and load the network in `result`. Return an error message unless it reproduces its logits for `inputs`."""
    try:
        stored = safetensors.numpy.save(flatten_weights([result.weights]))
        program = load_program(result.exported.program, unflatten_weights(safetensors.numpy.load(stored))[0])
        all_logits = np.concatenate([program(batch.values()) for batch in inputs])
        for actual in (all_logits, program(array[:1] for array in inputs[0].values())):
            expected = result.logits[: len(actual)]
            if not _are_close(actual, expected, result.tolerance):
                return (
                    f"changed its logits by up to {np.abs(actual - expected).max():.2g}. Keep all state that is random "
                    f"or learned in parameters and buffers (`register_buffer`)."
                )
    except Exception as error:
        return f"without your code raised {_format_exception(error)}"
    return None


class _VariantCheck:
    def __init__(self, builder: Builder, params: Params) -> None:
        self._builder = builder
        self._params = params
        self._call = builder.describe(params)
        self._outputs: list[list[float]] = []
        self._row_shape: tuple[int, ...] = ()
        """The shape of the outputs for one row."""
        self.current_step = self._call

    def run(
        self, steps: list[tuple[Task, ExecutionPlan]], examples: NamedArrays, known: Collection[str] | None
    ) -> tuple[str, PreflightResult | None]:
        behavior = ""
        for task, plan in steps:
            training = self._train(task, plan)
            model, logits = training.export_best()
            self._outputs[-1] += logits.ravel().tolist()
            if not behavior:
                self._outputs[0] += _describe_recipe(training)
                behavior = _compute_behavior_digest(training, self._outputs[0])
            if known is None or behavior in known:
                return behavior, None
        parameters = list(training.network.parameters())
        has_low_precision = plan.device != "cpu" or any(parameter.element_size() < 4 for parameter in parameters)
        tolerance = _LOW_PRECISION_TOLERANCE if has_low_precision else _FULL_PRECISION_TOLERANCE
        self._check_rows_are_independent(training.network, examples, plan.device, tolerance)

        self.current_step = f"exporting the result of {self._call} with torch.export"
        weights = model.parameters.tensors
        network = _build_for_export(self._builder, self._params)
        exported = _export_graph(network, examples, weights)
        self.current_step = f"the result of {self._call}"
        if bound := describe_bounded_outputs(network, list(examples.values())):
            raise _PreflightError(
                f"has outputs that are {bound}, expected logits. Remove its final activation, such as a sigmoid or a "
                f"softmax, which the loss and the predictor apply themselves"
            )
        parameter_count = sum(parameter.numel() for parameter in parameters)
        return behavior, PreflightResult(exported, weights, logits, tolerance, parameter_count, self._outputs[0])

    def _train(self, task: Task, plan: ExecutionPlan) -> FoldTraining:
        batch_size = task.config.batch_size

        def check_module(module: Any) -> None:
            if not isinstance(module, nn.Module):
                raise _PreflightError(f"returned {type(module).__name__}, expected an nn.Module")
            check_not_shared(module)
            shapes = " and ".join(str((batch_size, *shape)) for shape in self._builder.shapes.values())
            self.current_step = f"training the result of {self._call} on {plan.device} on a batch of shape {shapes}"

        self.current_step = self._call
        self._outputs.append([])
        training = FoldTraining(task, plan, Job(0, 0, self._params, _TRAINING_SEED), None, check_module)
        with training.network.register_forward_hook(self._check_outputs):
            training.start_epoch(0)
            training.update_weights()
            training.step_scheduler()
            self.current_step = f"evaluating the result of {self._call} after a training step"
            if task.collated:
                self.current_step += ", on rows that are collated one at a time and include the shortest and longest,"
            losses = training.validate()[:2].tolist()
        if not np.isfinite(losses).all():
            raise _PreflightError(
                f"gave a training loss of {losses[0]:.3g} and a validation loss of {losses[1]:.3g}. Check for NaN or "
                f"infinite inputs, which `standardise=True` replaces in a single array, and for float16 weights"
            )
        if plan.device == "cpu" and "loss" in self._builder.function_names:
            _check_loss(training, self._row_shape)
        training.save_best_state()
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
        self._outputs[-1] += outputs.flatten().tolist()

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


def _check_loss(training: FoldTraining, row_shape: tuple[int, ...]) -> None:
    if prefers_correct_logits(training.get_user_objects()["loss"], row_shape) is False:
        raise LearnerError(
            f"`loss` is not lower for correct logits than for wrong ones, with outputs of shape {(4, *row_shape)} and "
            f"labels of shape (4,). Check its sign, and reshape the outputs so that they do not broadcast against the "
            f"labels."
        )


def _describe_recipe(training: FoldTraining) -> list[float]:
    """Return numbers that identify the user's loss, optimizer and scheduler.

    The outputs after one step do not: Adam's first step depends only on the gradient's sign, and ignores momentum.
    """
    builder = training.task.builder
    parts: list[Any] = []
    if "loss" in builder.function_names:
        parts.append(compute_probe_losses(training.get_user_objects()["loss"], builder.n_outputs))
    if "optimizer" in builder.function_names:
        parts.append(get_optimizer_settings(training.optimizer))
    if training.scheduler:
        parts.append(training.scheduler.state_dict())
    return list(iter_log_magnitudes(parts))


def _compute_behavior_digest(training: FoldTraining, outputs: list[float]) -> str:
    """The optimizer's settings count as well as the outputs, because a warm-up can make the first step a no-op."""
    description = repr((training.network, get_optimizer_settings(training.optimizer), outputs))
    return hashlib.sha256(description.encode()).hexdigest()


def _build_for_export(builder: Builder, params: Params) -> FlatInputs:
    function = builder.load_functions()["network"]
    seed_libraries(_EXPORT_SEED)
    network = FlatInputs(builder.build(function, params), builder.structure, builder.shapes)
    network.variable_axes = builder.variable_axes
    return network


def _export_graph(network: FlatInputs, examples: NamedArrays, stored_names: Collection[str]) -> ExportedNetwork:
    program = export_module(network, examples.values())
    operations = [(str(node.target), str(node.args), str(node.kwargs)) for node in program.graph.nodes]
    shapes = {name: tuple(np.shape(tensor)) for name, tensor in network.state_dict().items()}
    requires_grad = [parameter.requires_grad for parameter in network.parameters()]
    remove_weights(program, stored_names)
    original = dump_original(
        network.module, {name: tensor for name, tensor in get_state(network).items() if name in stored_names}
    )
    return ExportedNetwork(serialize_program(program), repr((operations, shapes, requires_grad)), original)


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

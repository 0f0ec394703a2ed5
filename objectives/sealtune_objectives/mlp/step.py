"""The training step of all slots. One definition serves eager and compiled execution, on CPU and CUDA.

The step updates its tensors in place and never synchronizes with the host. Its optimizer is Muon for the hidden weight
matrices, and Adam with per-tensor step sizes for the rest. On a GPU, Inductor fuses it and a CUDA graph replays it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from sealtune_objectives.mlp.inputs import Batch, DeviceBasis, build_network_inputs
from sealtune_objectives.mlp.network import (
    ROW_AXIS,
    Dropout,
    Layer,
    Network,
    Norm,
    Tensors,
    backward,
    forward,
    get_hidden_matrices,
    get_vector_shapes,
    pack_parameters,
    unpack_parameters,
)
from sealtune_objectives.training.curves import cross_entropy, map_tensors
from sealtune_objectives.user_errors import get_first_line

BETA1, BETA2, EPSILON = 0.9, 0.99, 1e-8
MUON_RATE = 0.4  # multiplied by the learning rate and the square root of the matrix's larger dimension
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 2
_MIN_NORM = 1e-18  # its square does not underflow float32
_MAX_CHEAP_GRAM_SIZE = 128
LABEL_SMOOTHING = 0.02


class OptimizerSettings(NamedTuple):
    """The optimizer's hyperparameters, each of shape `[slot, 1, 1]`."""

    learning_rate: Tensor
    embedding_rate: Tensor
    l2: Tensor
    decoupled_decay: Tensor
    sparsity: Tensor
    gate_penalty: Tensor


class Moments(NamedTuple):
    first: Tensors
    second: Tensor
    """Second moments, `[slot, 1, tensor]`: one per segment of `"vectors"`, then one for the embedding.

    Per-element second moments would amplify the updates of inputs with small gradients, which would then fit noise.
    """
    steps: Tensor


class ParameterRoles(NamedTuple):
    """Constant masks and flags that select the optimizer's treatment of each parameter."""

    segment_masks: Tensor
    """The segment of each element of `"vectors"`, one-hot, `[segment, element]`."""
    is_head: Tensor
    is_gate: Tensor
    transposed: tuple[bool, ...]
    """For each hidden matrix, whether its transpose is cheaper to orthogonalize."""

    @classmethod
    def from_parameters(cls, parameters: Tensors, n_outputs: int) -> "ParameterRoles":
        shapes = get_vector_shapes(parameters, n_outputs)
        sizes = torch.tensor(list(map(math.prod, shapes.values())))
        segment_masks = torch.eye(len(shapes)).repeat_interleave(sizes, dim=1)
        is_head = segment_masks[[name.endswith(".weight") for name in shapes]].sum(0)
        is_gate = segment_masks[[name.endswith(".gate") for name in shapes]].sum(0)
        matrices = get_hidden_matrices(parameters)
        transposed = tuple(matrix.shape[1] > max(matrix.shape[2], _MAX_CHEAP_GRAM_SIZE) for matrix in matrices)
        device = matrices[0].device
        return cls(segment_masks.to(device), is_head.to(device), is_gate.to(device), transposed)


def update_parameters(
    parameters: Tensors,
    grads: Tensors,
    moments: Moments,
    settings: OptimizerSettings,
    roles: ParameterRoles,
    compute_dtype: torch.dtype,
) -> None:
    """Apply one optimizer step to `parameters` and `moments` in place. Overwrites `grads`."""
    moments.steps.add_(1)
    decay_factor = 1 - settings.learning_rate * settings.decoupled_decay
    for layer, transposed in enumerate(roles.transposed):
        name = f"{layer}.weight"
        grad = grads[name].addcmul_(parameters[name], settings.l2)
        nesterov = grad.lerp_(moments.first[name].lerp_(grad, 1 - BETA1), BETA1).to(compute_dtype)
        direction = orthogonalize_matrices(nesterov.mT).mT if transposed else orthogonalize_matrices(nesterov)
        max_dimension = settings.learning_rate.new_full((1,), torch.sym_max(*grad.shape[1:]))
        step_size = settings.learning_rate * max_dimension.sqrt_()
        parameters[name].mul_(decay_factor).addcmul_(direction.to(grad.dtype), step_size, value=-MUON_RATE)

    # Soft thresholding makes the first layer's weights sparse.
    first_layer, threshold = parameters["0.weight"], settings.learning_rate * settings.sparsity
    first_layer -= first_layer.minimum(threshold).clamp_min_(-threshold)
    _apply_adam(parameters, grads, moments, settings, roles)


def _apply_adam(
    parameters: Tensors, grads: Tensors, moments: Moments, settings: OptimizerSettings, roles: ParameterRoles
) -> None:
    vectors, mix = parameters["vectors"][:, None], parameters["embedding.mix"]
    vector_grad = grads["vectors"][:, None].addcmul_(vectors, settings.l2 * roles.is_head)
    vector_grad.addcmul_(vectors.sign(), settings.gate_penalty * roles.is_gate)
    mix_grad = grads["embedding.mix"].to(mix.dtype, memory_format=torch.contiguous_format)
    vector_momentum = moments.first["vectors"][:, None].lerp_(vector_grad, 1 - BETA1)
    mix_momentum = moments.first["embedding.mix"].lerp_(mix_grad, 1 - BETA1)

    segment_squares = (vector_grad * vector_grad * roles.segment_masks).sum(2) / roles.segment_masks.sum(1)
    mix_square = (mix_grad * mix_grad).flatten(1).mean(1, keepdim=True)
    moments.second.lerp_(torch.cat([segment_squares, mix_square], dim=1)[:, None], 1 - BETA2)
    deviation = (moments.second / (1 - BETA2**moments.steps)).sqrt_().add_(EPSILON)
    step_sizes = (settings.learning_rate / (1 - BETA1**moments.steps) / deviation).mT

    vectors.addcmul_(vectors, settings.learning_rate * settings.decoupled_decay * roles.is_head, value=-1)
    vectors.addcmul_(vector_momentum, (step_sizes[:, :-1] * roles.segment_masks).sum(1, keepdim=True), value=-1)
    mix.addcmul_(mix_momentum, (step_sizes[:, -1:] * settings.embedding_rate)[..., None], value=-1)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices` with their larger singular values moved toward 1 by Newton-Schulz iterations."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for step in range(_NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(matrices, matrices.mT)
        if step == 0:  # the Gram matrix's norm bounds the largest singular value tightly, which saves an iteration
            scale = (gram * gram).sum((1, 2), keepdim=True).add_(_MIN_NORM**2).rsqrt_()
            gram *= scale
            matrices = matrices * scale.sqrt()
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class State(NamedTuple):
    """The tensors that a step updates."""

    parameters: Tensors
    moments: Moments
    average: Network
    """The exponential moving average of the network, which is what gets validated and exported."""
    loss_sum: Tensor


class Hyperparameters(NamedTuple):
    """The values that each slot's job determines."""

    dropout: Tensor
    optimizer_settings: OptimizerSettings
    class_weights: Tensor
    """Loss weights, `[slot, class]`."""
    base_rates: Tensor
    """The class frequencies in the fold's training rows, `[slot, output, 1]`."""


class Constants(NamedTuple):
    basis: DeviceBasis
    roles: ParameterRoles
    averaging_rate: Tensor
    compute_dtype: torch.dtype
    """The dtype of matrix products and activations, which may be bfloat16."""


def collect_tensors(value: Any) -> list[Tensor]:
    """Return the tensors of `value`, in the order in which `map_tensors` visits them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def train_step(
    state: State, hyperparameters: Hyperparameters, norms: list[Norm], constants: Constants, batch: Batch
) -> None:
    n_outputs = hyperparameters.base_rates.shape[1]
    parameters = unpack_parameters(state.parameters, n_outputs)
    inputs = build_network_inputs(batch.rows, constants.basis, constants.compute_dtype)
    noise = batch.noise.split_with_sizes([statistics.shape[1] for statistics in state.average.statistics])
    logits, layers = forward(parameters, norms, inputs, Dropout(hyperparameters.dropout, noise))

    labels, row_weights = build_targets(batch.labels, hyperparameters.class_weights, batch.weights)
    row_weights /= logits.shape[2]
    losses, logit_grad = cross_entropy(logits, labels)
    state.loss_sum.add_((losses * row_weights).sum(2))
    # Smooth labels toward the base rates. Smoothing toward a uniform distribution would outweigh a rare class.
    logit_grad.lerp_(_compute_probabilities(logits) - hyperparameters.base_rates, LABEL_SMOOTHING)
    grads = pack_parameters(
        backward(parameters, norms, inputs, layers, logit_grad * row_weights), state.parameters, n_outputs
    )

    update_parameters(
        state.parameters,
        grads,
        state.moments,
        hyperparameters.optimizer_settings,
        constants.roles,
        constants.compute_dtype,
    )
    _update_average(state, constants.averaging_rate, norms, layers[:-1])


def build_targets(labels: Tensor, class_weights: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return floating-point labels and row weights, both `[slot, 1, row]`, for `labels` of shape `[group, row]`."""
    labels = labels.expand(class_weights.shape[0], -1)
    row_weights = class_weights.gather(1, labels)
    if weights is not None:
        row_weights *= weights
    return labels[:, None].to(class_weights.dtype), row_weights[:, None]


def _compute_probabilities(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)


def _update_average(state: State, rate: Tensor, norms: list[Norm], hidden_layers: list[Layer]) -> None:
    weight = rate / (1 - (1 - rate) ** state.moments.steps)
    for name, parameter in state.parameters.items():
        state.average.parameters[name].lerp_(parameter, weight.view(-1, *[1] * (parameter.ndim - 1)))
    for average, layer in zip(state.average.statistics, hidden_layers, strict=True):
        for norm, batch_statistics in zip(norms, layer.norms, strict=True):
            if norm.axis == ROW_AXIS:
                statistics = torch.cat([batch_statistics.mean, batch_statistics.variance], dim=2).to(average.dtype)
                average[norm.slots].lerp_(statistics, weight[norm.slots])


GPU_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    # Recomputing an activation is cheaper than writing it out and reading it back.
    "realize_reads_threshold": 20,
    "realize_opcount_threshold": 200,
    "realize_acc_reads_threshold": 40,
    "deterministic": True,  # otherwise the settings of a reduction, and so its rounding, are chosen by timing
    "force_pointwise_cat": True,  # one launch, and not one for each part
}


class CompilationError(Exception):
    """Triton or a compiler is missing or does not work, or the cache cannot be written."""


def trace_step(call: partial[None]) -> GraphModule:
    """Trace a call that has only keyword arguments. The graph takes its tensors, and all else becomes constant."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def call_with_tensors(*tensors: Tensor) -> tuple[()]:
        remaining = iter(tensors)
        call.func(**map_tensors(lambda _: next(remaining), call.keywords))
        return ()

    return make_fx(call_with_tensors, tracing_mode="fake")(*collect_tensors(call.keywords))


def compile_for_gpu(call: partial[None]) -> Callable[[], object]:
    """Compile `call` with Inductor. The result stays bound to the call's tensors, which only change in place."""
    from torch._dynamo.exc import ShortenTraceback  # the base class of backend failures, including a missing Triton
    from torch._inductor import compile as compile_graph

    tensors = collect_tensors(call.keywords)
    try:
        compiled: Any = compile_graph(trace_step(call), list(tensors), options=GPU_OPTIONS)
        compiled(*tensors)
    except (ShortenTraceback, OSError) as error:
        raise CompilationError(get_first_line(error) or type(error).__name__) from error
    return partial(compiled, *tensors)


def capture_cuda_graph(step: Callable[[], object], rewind: Callable[[], object]) -> Callable[[], object]:
    """Capture `step` on the current device. `rewind` resets the batch index, since an epoch may have one batch."""
    # cuBLAS must be initialized before the capture, and not on the default stream.
    warmup_stream = torch.cuda.Stream()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        for _ in range(3):
            rewind()
            step()
    torch.cuda.current_stream().wait_stream(warmup_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay

"""The network of all slots: its parameters, its forward and backward passes, and its export for inference.

It has feature embeddings, input gates, hidden layers and a linear head. The backward pass is handwritten and in-place,
because a CPU step takes several times as long with autograd.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sealtune_objectives.inference.network import NORM_EPSILON, Array, Weights
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.inputs import Inputs

Tensors = dict[str, Tensor]
"""Tensors by name, each of shape `[slot, ...]`."""
_LINEAR_INIT_BOUND = 0.5
NORM_GAIN = 0.4
"""Scales normalized activations to about the initial size of unnormalized ones, so one learning rate suits both."""
UNIT_AXIS, ROW_AXIS = 1, 2
AXES = {"batch": ROW_AXIS, "layer": UNIT_AXIS}


def get_hidden_matrices(parameters: Tensors) -> list[Tensor]:
    return [tensor for name, tensor in parameters.items() if name.endswith(".weight")]


def get_vector_shapes(parameters: Tensors, n_outputs: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the segments of `"vectors"`, in order.

    The small parameters share that flat tensor, so that the optimizer updates them in few operations. Their shapes are
    derived from the other tensors, whose sizes are symbolic in a compiled step.
    """
    _, n_embedded, embedding_size, _ = parameters["embedding.mix"].shape
    widths = [matrix.shape[1] for matrix in get_hidden_matrices(parameters)]
    shapes: dict[str, tuple[int, ...]] = {f"{len(widths)}.weight": (n_outputs, widths[-1])}
    shapes |= {f"{layer}.bias": (width, 1) for layer, width in enumerate([*widths, n_outputs])}
    shapes["embedding.bias"] = (embedding_size, n_embedded, 1)
    shapes["embedding.gate"] = (1, n_embedded)
    shapes["passthrough.gate"] = (1, parameters["0.weight"].shape[2] - n_embedded * embedding_size)
    return shapes


def unpack_parameters(parameters: Tensors, n_outputs: int) -> Tensors:
    """Return `parameters` with `"vectors"` replaced by named views of its segments."""
    shapes, tensors = get_vector_shapes(parameters, n_outputs), dict(parameters)
    views = tensors.pop("vectors").split_with_sizes(list(map(math.prod, shapes.values())), dim=1)
    return tensors | {name: view.unflatten(1, shape) for (name, shape), view in zip(shapes.items(), views, strict=True)}


def pack_parameters(tensors: Tensors, template: Tensors, n_outputs: int) -> Tensors:
    """Concatenate the small `tensors` into `"vectors"`, in the layout of `template`. Inverts `unpack_parameters`."""
    vectors = torch.cat([tensors[name].flatten(1) for name in get_vector_shapes(template, n_outputs)], dim=1)
    return {name: tensors[name] for name in template if name != "vectors"} | {"vectors": vectors}


def initialize_parameters(basis: Basis, hidden: tuple[int, ...], base_rates: Array, seed: int) -> Tensors:
    """Return the initial parameters of one slot. Layers are initialized like `nn.Linear`, and embeddings are linear."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(bound: float, *shape: int) -> Tensor:
        return torch.empty(1, *shape).uniform_(-bound, bound, generator=generator)

    n_embedded, n_functions = basis.scale.shape
    mix = torch.zeros(1, n_embedded, basis.embedding_size, n_functions)
    mix[..., 0] = sample_uniform(_LINEAR_INIT_BOUND, n_embedded, basis.embedding_size)
    tensors = {
        "embedding.mix": mix,
        "embedding.bias": sample_uniform(1, n_embedded, basis.embedding_size, 1).transpose(1, 2),
        "embedding.gate": torch.ones(1, 1, n_embedded),
        "passthrough.gate": torch.ones(1, 1, len(basis.passthrough)),
    }
    for layer, (n_in, n_out) in enumerate(pairwise((basis.n_inputs, *hidden, len(base_rates)))):
        tensors[f"{layer}.weight"] = sample_uniform(1 / math.sqrt(n_in), n_out, n_in)
        tensors[f"{layer}.bias"] = sample_uniform(1 / math.sqrt(n_in), n_out, 1)
    odds = base_rates / (1 - base_rates) if len(base_rates) == 1 else base_rates * len(base_rates)
    tensors[f"{len(hidden)}.bias"][0, :, 0] = torch.from_numpy(np.log(odds))

    unflattened = {
        name: tensors[name] for name in ("embedding.mix", *(f"{layer}.weight" for layer in range(len(hidden))))
    }
    return pack_parameters(tensors, unflattened, len(base_rates))


class Norm(NamedTuple):
    axis: int
    """The axis along which the mean and variance are computed."""
    slots: slice = slice(None)
    in_use: Tensor | None = None
    """A mask `[slot, 1, 1]`, for a step that must run the same operations on all slots. None selects all of `slots`."""

    def mask_unused(self, values: Tensor, fill_value: float) -> Tensor:
        return values if self.in_use is None else values.where(self.in_use, fill_value)

    def mean(self, values: Tensor) -> Tensor:
        # `Tensor.mean` would copy bfloat16 values to float32 first.
        return self.mask_unused(values.sum(self.axis, keepdim=True).div_(values.shape[self.axis]), 0.0)


class NormStatistics(NamedTuple):
    mean: Tensor
    variance: Tensor
    scale: Tensor


def normalize_forward(values: Tensor, norm: Norm, statistics: Tensor | None) -> NormStatistics:
    """Normalize `values` in place, and return the statistics used.

    Batch norm reads its mean and variance from `statistics`, `[slot, unit, 2]`, unless that is None.
    """
    selected = values[norm.slots]
    if statistics is not None and norm.axis == ROW_AXIS:
        mean, variance = statistics[norm.slots].to(values.dtype).chunk(2, dim=2)
        selected -= norm.mask_unused(mean, 0.0)
    else:
        mean = norm.mean(selected)
        selected -= mean
        variance = norm.mean(selected * selected)
    scale = norm.mask_unused((variance + NORM_EPSILON).rsqrt_().mul_(NORM_GAIN), 1.0)
    selected *= scale
    return NormStatistics(mean, variance, scale)


def normalize_backward(grad: Tensor, normalized: Tensor, norm: Norm, scale: Tensor) -> None:
    """Convert `grad`, in place, from the gradient of the `normalized` output to the gradient of the input."""
    selected, normalized = grad[norm.slots], normalized[norm.slots]
    mean, projection = norm.mean(selected), norm.mean(selected * normalized)
    selected.addcmul_(normalized, projection, value=-1 / NORM_GAIN**2).sub_(mean).mul_(scale)


class Network(NamedTuple):
    parameters: Tensors
    statistics: list[Tensor]
    """Batch norm's mean and variance for each hidden layer, `[slot, unit, 2]`."""


class Dropout(NamedTuple):
    rate: Tensor
    noise: tuple[Tensor, ...]
    """Uniform noise `[unit, row]` for each hidden layer, shared by all slots."""


class Layer(NamedTuple):
    """The tensors of one layer that are saved for the backward pass."""

    inputs: Tensor
    input_scale: Tensor | float
    """The input gates in the first layer, otherwise the inverted-dropout factor.

    It is applied to the weights, which is cheaper than scaling the inputs.
    """
    scaled_weight: Tensor
    pre_bias: Tensor
    norms: list[NormStatistics]


def forward(
    parameters: Tensors,
    norms: list[Norm],
    inputs: Inputs,
    dropout: Dropout | None = None,
    statistics: list[Tensor] | None = None,
) -> tuple[Tensor, list[Layer]]:
    """Return the logits `[slot, output, row]` and each layer's saved tensors.

    Pass `dropout` for training, or each hidden layer's batch norm `statistics` for validation. Activations have the
    dtype of `inputs`, which may be bfloat16.
    """
    head_index = sum(name.endswith(".weight") for name in parameters) - 1
    values = _embed_forward(parameters, inputs)
    dropout_scale = (1 - dropout.rate).reciprocal_() if dropout else 1.0
    layers = []
    for layer in range(head_index + 1):
        input_scale = get_gates(parameters) if layer == 0 else dropout_scale
        weight = (parameters[f"{layer}.weight"] * input_scale).to(values.dtype)
        product = torch.bmm(weight, values)
        moments = statistics[layer] if statistics and layer < head_index else None
        normalized = [normalize_forward(product, norm, moments) for norm in norms if layer < head_index]
        layers.append(Layer(values, input_scale, weight, product, normalized))
        if layer < head_index:
            values = (product + parameters[f"{layer}.bias"].to(product.dtype)).relu_()
            if dropout:
                values *= _compute_keep_mask(dropout.noise[layer], dropout.rate, like=values)
    return product + parameters[f"{head_index}.bias"], layers


def backward(parameters: Tensors, norms: list[Norm], inputs: Inputs, layers: list[Layer], grad: Tensor) -> Tensors:
    """Return the gradient of every parameter, given the gradient `grad` of the logits."""
    grads = {}
    grad = grad.to(inputs.passthrough.dtype)
    for index, layer in reversed(list(enumerate(layers))):
        grads[f"{index}.bias"] = grad.sum(2)
        for norm, normalized in zip(norms, layer.norms, strict=False):  # the head has no normalization
            normalize_backward(grad, layer.pre_bias, norm, normalized.scale)
        weight_grad = torch.bmm(grad, layer.inputs.mT).to(parameters[f"{index}.weight"].dtype)
        grads[f"{index}.weight"] = weight_grad * layer.input_scale
        if index > 0:
            # One mask covers both ReLU and dropout.
            grad = _mask_gradient(torch.bmm(layer.scaled_weight.mT, grad), layer.inputs)

    n_passthrough, embedding_size = inputs.passthrough.shape[1], parameters["embedding.mix"].shape[2]
    gate_grads = (weight_grad * parameters["0.weight"]).sum(1)
    grads["passthrough.gate"] = gate_grads[:, -n_passthrough:]
    grads["embedding.gate"] = gate_grads[:, :-n_passthrough].unflatten(1, (embedding_size, -1)).sum(1)
    embedding_grad = torch.bmm(layer.scaled_weight[:, :, :-n_passthrough].mT, grad)
    return grads | _embed_backward(parameters, inputs, layer.inputs, embedding_grad)


def get_gates(parameters: Tensors) -> Tensor:
    """Return the gate of each first-layer input, `[slot, 1, input]`. All dimensions of an embedding share one gate."""
    embedding_size = parameters["embedding.mix"].shape[2]
    return torch.cat([parameters["embedding.gate"]] * embedding_size + [parameters["passthrough.gate"]], dim=2)


def _compute_keep_mask(noise: Tensor, rate: Tensor, like: Tensor) -> Tensor:
    # Write the mask as floats: a comparison with a boolean output is five times slower.
    return torch.ge(noise, rate.to(noise.dtype), out=torch.empty_like(like))


def _embed_forward(parameters: Tensors, inputs: Inputs) -> Tensor:
    """Return the first layer's inputs, `[slot, input, row]`: embeddings by dimension, then passthrough features."""
    n_slots, n_embedded, embedding_size, n_functions = parameters["embedding.mix"].shape
    _, n_groups, _, n_rows = inputs.functions.shape
    dtype = inputs.functions.dtype
    mix = parameters["embedding.mix"].transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
    embeddings = torch.bmm(mix.reshape(n_embedded * n_groups, -1, n_functions), inputs.functions.flatten(end_dim=1))
    embeddings = embeddings.view(n_embedded, n_slots, embedding_size, n_rows).permute(1, 2, 0, 3).contiguous()
    embeddings += parameters["embedding.bias"].to(dtype)
    # Half of the embedding passes through a ReLU, so it can be zero over part of a feature's range, like a tree split.
    # The other half stays linear, so sums of features can be represented exactly.
    rectified, linear = embeddings.flatten(1, 2).chunk(2, dim=1)
    return torch.cat([rectified.relu(), linear, inputs.passthrough.expand(n_slots, -1, -1)], dim=1)


def _embed_backward(parameters: Tensors, inputs: Inputs, values: Tensor, grad: Tensor) -> Tensors:
    n_slots, n_embedded, embedding_size, n_functions = parameters["embedding.mix"].shape
    _, n_groups, _, n_rows = inputs.functions.shape
    rectified, linear = grad.unflatten(1, (embedding_size, n_embedded)).chunk(2, dim=1)
    rectified = _mask_gradient(rectified, values[:, : embedding_size // 2 * n_embedded].view(rectified.shape))
    grad = torch.cat([rectified.permute(2, 0, 1, 3), linear.permute(2, 0, 1, 3)], dim=2)
    mix_grad = torch.bmm(grad.reshape(n_embedded * n_groups, -1, n_rows), inputs.functions.flatten(end_dim=1).mT)
    return {
        "embedding.mix": mix_grad.view(n_embedded, n_slots, embedding_size, n_functions).transpose(0, 1),
        "embedding.bias": grad.sum(3).permute(1, 2, 0),
    }


def _mask_gradient(grad: Tensor, values: Tensor) -> Tensor:
    """Return `grad * (values > 0)`, computed in one pass."""
    masked: Tensor = torch.ops.aten.threshold_backward.default(grad, values, 0)
    return masked


def export_weights(network: Network, basis: Basis, n_outputs: int, norm: str) -> Weights:
    """Return the inference weights of `network`, with gates, centering and batch norm folded into the layers.

    `network` must have exactly one slot and be on the CPU.
    """
    parameters, statistics = network
    tensors = unpack_parameters(parameters, n_outputs)
    tensors["0.weight"] = tensors["0.weight"] * get_gates(tensors)
    arrays = {name: tensor[0].numpy() for name, tensor in tensors.items()}
    head_index = len(statistics)
    weights = basis.tabulate_embedding(arrays["embedding.mix"], arrays["embedding.bias"].swapaxes(0, 1))
    for layer in range(head_index + 1):
        weight, bias = arrays[f"{layer}.weight"], arrays[f"{layer}.bias"][:, 0]
        offset = np.zeros_like(bias)  # the bias before normalization
        if layer == 0:
            passthrough_weight = weight[:, -len(basis.passthrough) :]
            passthrough_weight *= basis.passthrough_scale
            offset = -passthrough_weight @ basis.passthrough_center
        if layer < head_index and norm == "batch":
            mean, variance = statistics[layer][0].numpy().T
            scale = NORM_GAIN / np.sqrt(variance + NORM_EPSILON)
            weight = weight * scale[:, None]
            offset = (offset - mean) * scale
        if layer < head_index and norm == "layer":
            weights[f"{layer}.gain"] = np.full_like(bias, NORM_GAIN)
            weights[f"{layer}.shift"] = bias
        else:
            offset = offset + bias
        weights[f"{layer}.weight"] = weight
        weights[f"{layer}.bias"] = offset
    return {name: array.copy() for name, array in weights.items()}

"""The forward and backward passes of all slots: feature embeddings, input gates, hidden layers and a linear head.

The backward pass is handwritten and in-place, because a CPU step takes several times as long with autograd.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sealtune_objectives.mlp.inputs import Inputs
from sealtune_objectives.mlp.layout import Tensors
from sealtune_objectives.mlp.norms import Norm, NormStatistics, normalize_backward, normalize_forward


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

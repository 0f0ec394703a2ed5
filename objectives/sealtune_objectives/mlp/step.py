"""The training step of all slots. One definition serves eager and compiled execution, on CPU and CUDA.

The step updates its tensors in place and never synchronizes with the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sealtune_objectives.mlp.inputs import Batch, DeviceBasis, build_network_inputs
from sealtune_objectives.mlp.layout import Tensors, pack_parameters, unpack_parameters
from sealtune_objectives.mlp.network import Dropout, Layer, backward, forward
from sealtune_objectives.mlp.norms import ROW_AXIS, Norm
from sealtune_objectives.mlp.optimizer import Moments, OptimizerSettings, ParameterRoles, update_parameters
from sealtune_objectives.training.curves import cross_entropy

LABEL_SMOOTHING = 0.02


class Network(NamedTuple):
    parameters: Tensors
    statistics: list[Tensor]
    """Batch norm's mean and variance for each hidden layer, `[slot, unit, 2]`."""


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


def train_step(
    state: State, hyperparameters: Hyperparameters, norms: list[Norm], constants: Constants, batch: Batch
) -> None:
    n_outputs = hyperparameters.base_rates.shape[1]
    parameters = unpack_parameters(state.parameters, n_outputs)
    inputs = build_network_inputs(batch.rows, constants.basis, constants.compute_dtype)
    noise = batch.noise.split_with_sizes([statistics.shape[1] for statistics in state.average.statistics])
    logits, layers = forward(parameters, norms, inputs, Dropout(hyperparameters.dropout, noise))

    labels, row_weights = build_targets(batch.labels, hyperparameters.class_weights)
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


def build_targets(labels: Tensor, class_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return floating-point labels and row weights, both `[slot, 1, row]`, for `labels` of shape `[group, row]`."""
    labels = labels.expand(class_weights.shape[0], -1)
    return labels[:, None].to(class_weights.dtype), class_weights.gather(1, labels)[:, None]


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

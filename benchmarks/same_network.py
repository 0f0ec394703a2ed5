"""sealtune's network and training procedure, implemented efficiently for one network at a time with autograd.

The basis functions of all rows are precomputed, Adam is fused, and one call updates the moving average of the weights.
"""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softshrink

from plain_training import Holdout, TrainingState
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.inputs import DeviceBasis, Rows, build_network_inputs
from sealtune_objectives.mlp.learner import MlpLearner
from sealtune_objectives.mlp.network import NORM_GAIN
from sealtune_objectives.mlp.step import BETA1, BETA2, MUON_RATE, orthogonalize_matrices


class SameNetwork:
    """Holds the inputs of the learner's first fold, and builds networks that train on them."""

    def __init__(self, learner: MlpLearner, device: str = "cpu") -> None:
        problem, self._basis = learner._encoded, learner._basis
        self._hidden, self._steps_per_epoch = problem.config.hidden, problem.steps_per_epoch
        features, labels = (torch.tensor(array, device=device) for array in (problem.features, problem.labels))
        basis = DeviceBasis.from_basis(self._basis, torch.device(device))
        basis_values, passthrough = build_network_inputs(Rows(features[None], None), basis, torch.float32)
        inputs = torch.cat([basis_values.flatten(end_dim=2), passthrough[0]]).T
        train, validation = problem.folds[0].train, problem.folds[0].validation
        self.holdout = Holdout(inputs[train], labels[train].float(), inputs[validation], labels[validation].float())

    def make_training_state(self, params: dict[str, Any]) -> TrainingState:
        model = Network(self._basis, self._hidden, params).to(self.holdout.train_x.device)
        model.head.bias.data[0] = self.holdout.train_y.mean().logit()
        optimizer = Optimizer(model, params, averaged_steps=3 * self._steps_per_epoch)
        return TrainingState(model, optimizer, optimizer.average)


class Network(nn.Module):
    def __init__(self, basis: Basis, hidden: tuple[int, ...], params: dict[str, Any]) -> None:
        super().__init__()
        (n_features, n_functions), embedding_size = basis.scale.shape, basis.embedding_size
        self.mix = nn.Parameter(torch.zeros(n_features, n_functions, embedding_size))
        self.mix.data[:, 0].uniform_(-0.5, 0.5)
        self.offset = nn.Parameter(torch.empty(n_features, 1, embedding_size).uniform_(-1, 1))
        self.gates = nn.Parameter(torch.ones(n_features + len(basis.passthrough)))
        # ReLU applies to the first half of each embedding.
        self.register_buffer("floor", torch.tensor([0.0, -torch.inf]).repeat_interleave(embedding_size // 2))
        norms = {
            "batch": lambda width: nn.BatchNorm1d(width, affine=False),
            "layer": lambda width: nn.LayerNorm(width, elementwise_affine=False),
            "none": nn.Identity,
        }
        self.layers = nn.ModuleList(nn.Linear(*widths) for widths in pairwise((basis.n_inputs, *hidden)))
        self.norms = nn.ModuleList(map(norms[params["norm"]], hidden))
        self.gain = 1 if params["norm"] == "none" else NORM_GAIN
        self.dropout, self.head = nn.Dropout(params["dropout"]), nn.Linear(hidden[-1], 1)

    def forward(self, rows: Tensor) -> Tensor:
        n_features, n_functions, embedding_size = self.mix.shape
        basis_values, passthrough = rows.tensor_split([n_features * n_functions], dim=1)
        embedded = torch.baddbmm(self.offset, basis_values.unflatten(1, (n_features, -1)).transpose(0, 1), self.mix)
        values = torch.cat([embedded.clamp_min(self.floor).transpose(0, 1).flatten(1), passthrough], dim=1)
        gates = torch.cat([self.gates[:n_features].repeat_interleave(embedding_size), self.gates[n_features:]])
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            weight = layer.weight * gates if index == 0 else layer.weight
            values = self.dropout(torch.add(layer.bias, norm(values @ weight.T), alpha=self.gain).relu_())
        return self.head(values)


class Optimizer:
    def __init__(self, model: Network, params: dict[str, Any], averaged_steps: int) -> None:
        self._model, self._params, self._averaged_steps, self._steps = model, params, averaged_steps, 0
        self._matrices = [layer.weight for layer in model.layers]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        groups = [
            {"params": [model.mix], "lr": params["learning_rate"] * params["embedding_rate"]},
            {"params": [model.head.weight], "weight_decay": params["weight_decay"]},
            {"params": [model.offset, model.gates, model.head.bias, *(layer.bias for layer in model.layers)]},
        ]
        self._adam = torch.optim.Adam(groups, params["learning_rate"], (BETA1, BETA2), fused=True)
        self.average = copy.deepcopy(model)
        self._averaged, self._trained = (
            [tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point() and name != "floor"]
            for network in (self.average, model)
        )

    def zero_grad(self) -> None:
        self._model.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        params, learning_rate = self._params, self._params["learning_rate"]
        self._model.gates.grad.add_(self._model.gates.sign(), alpha=params["gate_penalty"])
        self._adam.step()
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            grad = matrix.grad.add_(matrix, alpha=params["weight_decay"])
            nesterov = grad.lerp_(momentum.lerp_(grad, 1 - BETA1), BETA1)
            matrix.sub_(
                orthogonalize_matrices(nesterov[None])[0], alpha=learning_rate * MUON_RATE * max(matrix.shape) ** 0.5
            )
        self._matrices[0].copy_(softshrink(self._matrices[0], learning_rate * params["sparsity"]))

        self._steps += 1
        update_weight = 1 / self._averaged_steps
        torch._foreach_lerp_(self._averaged, self._trained, update_weight / (1 - (1 - update_weight) ** self._steps))

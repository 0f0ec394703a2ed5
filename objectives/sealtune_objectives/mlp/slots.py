"""All tensors of `BatchedNetworks` that have a slot axis."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from sealtune_objectives.datasets.encoded_problem import EncodedProblem, compute_class_weights
from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import Job
from sealtune_objectives.mlp.layout import Tensors, get_vector_shapes
from sealtune_objectives.mlp.norms import AXES, Norm
from sealtune_objectives.mlp.optimizer import Moments, OptimizerSettings
from sealtune_objectives.mlp.step import Hyperparameters, Network, State


class ValidationSnapshot(NamedTuple):
    network: Network
    logit_scale: Tensor
    logits: Tensor
    """Validation logits multiplied by `logit_scale`, `[slot, output, row]`."""


class Slots(NamedTuple):
    state: State
    hyperparameters: Hyperparameters
    fold: Tensor
    uses_norm: dict[str, Tensor]
    logit_scale: Tensor
    logits: Tensor
    best: ValidationSnapshot

    @classmethod
    def allocate(cls, n_slots: int, problem: EncodedProblem, parameters: Tensors, device: torch.device) -> "Slots":
        """Allocate zeroed tensors for `n_slots` slots. Only the shapes of `parameters` are used."""

        def allocate_zeros(*shape: int) -> Tensor:
            return torch.zeros(n_slots, *shape, device=device)

        def allocate_parameters() -> Tensors:
            return {name: allocate_zeros(*tensor.shape[1:]) for name, tensor in parameters.items()}

        n_adam_tensors = len(get_vector_shapes(parameters, problem.n_outputs)) + 1
        moments = Moments(allocate_parameters(), second=allocate_zeros(1, n_adam_tensors), steps=allocate_zeros(1, 1))
        average = Network(allocate_parameters(), [allocate_zeros(width, 2) for width in problem.config.hidden])
        state = State(allocate_parameters(), moments, average, loss_sum=allocate_zeros(1))
        hyperparameters = Hyperparameters(
            dropout=allocate_zeros(1, 1),
            optimizer_settings=OptimizerSettings(*(allocate_zeros(1, 1) for _ in OptimizerSettings._fields)),
            class_weights=allocate_zeros(problem.n_classes),
            base_rates=allocate_zeros(problem.n_outputs, 1),
        )
        uses_norm = {name: allocate_zeros(1, 1).bool() for name in AXES}
        logits = allocate_zeros(problem.n_outputs, max(len(fold.validation) for fold in problem.folds))
        best = tree_map(torch.clone, ValidationSnapshot(average, allocate_zeros(), logits))
        return cls(state, hyperparameters, allocate_zeros().long(), uses_norm, allocate_zeros(), logits, best)

    @property
    def masked_norms(self) -> list[Norm]:
        return [Norm(AXES[name], in_use=in_use) for name, in_use in self.uses_norm.items()]

    def get_slice(self, start: int, stop: int) -> "Slots":
        """Return a view of the slots in `range(start, stop)`."""
        view: Slots = tree_map(lambda tensor: tensor[start:stop], self)
        return view

    def move_to_front(self, slots: list[int]) -> None:
        moves = [(target, source) for target, source in enumerate(slots) if target != source]
        if moves:
            targets, sources = torch.tensor(moves).T
            for tensor in tree_leaves(self):
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def load(self, slot: int, job: Job, problem: EncodedProblem, parameters: Tensors, base_rates: Array) -> None:
        """Initialize `slot` for `job`, resetting the training state of the previous job."""
        for tensor in tree_leaves(self.state):
            tensor[slot] = 0
        for name, tensor in parameters.items():
            self.state.parameters[name][slot] = tensor[0]
        params, hyperparameters = job.params, self.hyperparameters
        decay_name = "l2" if problem.config.decay_form == "l2" else "decoupled_decay"
        settings = {**params, "l2": 0, "decoupled_decay": 0} | {decay_name: params["weight_decay"]}
        for name, tensor in hyperparameters.optimizer_settings._asdict().items():
            tensor[slot] = settings[name]
        for name, tensor in self.uses_norm.items():
            tensor[slot] = params["norm"] == name
        self.fold[slot] = job.fold
        hyperparameters.dropout[slot] = params["dropout"]
        hyperparameters.class_weights[slot] = torch.from_numpy(compute_class_weights(problem, params["class_weight"]))
        hyperparameters.base_rates[slot, :, 0] = torch.from_numpy(base_rates)

    def save_best_state(self, slots: list[int]) -> None:
        index = torch.tensor(slots, dtype=torch.int64, device=self.fold.device)
        latest = ValidationSnapshot(self.state.average, self.logit_scale, self.logits)
        for best, tensor in zip(tree_leaves(self.best), tree_leaves(latest), strict=True):
            best.index_copy_(0, index, tensor.index_select(0, index))

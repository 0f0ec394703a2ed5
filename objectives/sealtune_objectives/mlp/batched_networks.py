"""Trains many networks as one batched model, in which each occupies a slot. The data stays on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sealtune_objectives.datasets.encoded_problem import EncodedProblem, compute_class_weights, compute_logit_correction
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import Array, compute_mlp_logits
from sealtune_objectives.learner import FoldModel, Job
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.inputs import Batches, DeviceBasis, DeviceTable, Epoch, build_network_inputs
from sealtune_objectives.mlp.network import (
    AXES,
    Network,
    Norm,
    Tensors,
    export_weights,
    forward,
    get_vector_shapes,
    initialize_parameters,
    unpack_parameters,
)
from sealtune_objectives.mlp.step import (
    Constants,
    Hyperparameters,
    Moments,
    OptimizerSettings,
    ParameterRoles,
    State,
    build_targets,
    capture_cuda_graph,
    collect_tensors,
    compile_for_gpu,
    train_step,
)
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.training.curves import compute_validation_metrics, cross_entropy, map_tensors

_AVERAGED_EPOCHS = 3
_LOGIT_SCALES = (0.6, 0.68, 0.76, 0.84, 0.92, 1.0, 1.08)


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
        best = map_tensors(torch.clone, ValidationSnapshot(average, allocate_zeros(), logits))
        return cls(state, hyperparameters, allocate_zeros().long(), uses_norm, allocate_zeros(), logits, best)

    @property
    def masked_norms(self) -> list[Norm]:
        return [Norm(AXES[name], in_use=in_use) for name, in_use in self.uses_norm.items()]

    def get_slice(self, start: int, stop: int) -> "Slots":
        """Return a view of the slots in `range(start, stop)`."""
        view: Slots = map_tensors(lambda tensor: tensor[start:stop], self)
        return view

    def move_to_front(self, slots: list[int]) -> None:
        moves = [(target, source) for target, source in enumerate(slots) if target != source]
        if moves:
            targets, sources = torch.tensor(moves).T
            for tensor in collect_tensors(self):
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def load(self, slot: int, job: Job, problem: EncodedProblem, parameters: Tensors, base_rates: Array) -> None:
        """Initialize `slot` for `job`, resetting the training state of the previous job."""
        for tensor in collect_tensors(self.state):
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
        for best, tensor in zip(collect_tensors(self.best), collect_tensors(latest), strict=True):
            best.index_copy_(0, index, tensor.index_select(0, index))


class BatchedNetworks:
    """Trains all slots one epoch at a time, including empty ones unless `compact_slots` has excluded them."""

    def __init__(self, problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> None:
        self.problem = problem
        self.plan = plan
        self._basis = basis
        self._base_rates = _compute_base_rates(problem)
        device = torch.device(plan.device)
        compute_dtype = torch.bfloat16 if plan.bfloat16 else torch.get_default_dtype()
        # A GPU validates in full precision, so that the host need not score each finished network again.
        self._validation_dtype = compute_dtype if device.type == "cpu" else torch.get_default_dtype()
        self._logit_scales = torch.tensor(_LOGIT_SCALES, device=device)
        self.batches = Batches(problem, device, compute_dtype, seed)

        self._all_slots = Slots.allocate(plan.slots, problem, self.initialize_parameters(Job(0, 0, {}, 0)), device)
        self._constants = Constants(
            DeviceBasis.from_basis(basis, device),
            ParameterRoles.from_parameters(self._all_slots.state.parameters, problem.n_outputs),
            torch.tensor(1 / (_AVERAGED_EPOCHS * problem.steps_per_epoch), device=device),
            compute_dtype,
        )
        self._table = DeviceTable.from_problem(problem, device)
        if device.type == "cpu":
            self._table = self._table.precompute_functions(self._constants.basis, compute_dtype)

        self.slots = self._all_slots
        """The slots that are trained."""
        self._norms = self.slots.masked_norms
        self._has_one_fold = len(problem.folds) == 1
        self.step: Callable[[], object] = self.bind_step(self.slots)
        if plan.compiled:
            self.step = compile_for_gpu(self.bind_step(self.slots))
        if device.type == "cuda":
            self.step = capture_cuda_graph(self.step, rewind=self.batches.epoch.step.zero_)

    def initialize_parameters(self, job: Job) -> Tensors:
        return initialize_parameters(self._basis, self.problem.config.hidden, self._base_rates[job.fold], job.seed)

    def load(self, slot: int, job: Job) -> None:
        self._all_slots.load(slot, job, self.problem, self.initialize_parameters(job), self._base_rates[job.fold])

    def compact_slots(self, slots: list[int], jobs: Sequence[Job]) -> None:
        """Move `slots` to the lowest indices and train only those. `jobs` are their jobs, sorted by norm. CPU only."""
        self._all_slots.move_to_front(slots)
        self.slots = self._all_slots.get_slice(0, len(slots))
        slot_indices = {name: [index for index, job in enumerate(jobs) if job.params["norm"] == name] for name in AXES}
        self._norms = [
            Norm(AXES[name], slice(indices[0], indices[-1] + 1)) for name, indices in slot_indices.items() if indices
        ]
        self._has_one_fold = len({job.fold for job in jobs}) == 1
        self.step = self.bind_step(self.slots, self._norms)

    def bind_step(self, slots: Slots, norms: list[Norm] | None = None) -> partial[None]:
        """Return the eager step, which also selects its batch. Without `norms`, it is valid for any jobs in `slots`."""
        return partial(
            _train_next_batch,
            epoch=self.batches.epoch,
            table=self._table,
            folds=self._get_group_folds(slots),
            state=slots.state,
            hyperparameters=slots.hyperparameters,
            norms=slots.masked_norms if norms is None else norms,
            constants=self._constants,
        )

    @torch.inference_mode()
    def train_epoch(self) -> Tensor:
        """Train and validate. Returns `[slot, CURVE_NAMES]`, still on the device."""
        loss_sum = self.slots.state.loss_sum.zero_()
        self.batches.shuffle()
        for _ in range(self.problem.steps_per_epoch):
            self.step()
        return torch.cat([loss_sum / self.problem.steps_per_epoch, self.validate()], dim=1)

    def validate(self) -> Tensor:
        """Return the validation loss and F1 of each slot, at the logit scale with the lowest loss.

        Without the scaling, overconfidence would trigger early stopping while the ranking still improves.
        """
        slots, batches = self.slots, self.batches
        parameters = unpack_parameters(slots.state.average.parameters, self.problem.n_outputs)
        folds = self._get_group_folds(slots)
        rows = batches.validation_rows.index_select(0, folds)
        chunks = []
        for chunk in rows.split(batches.validation_chunk, dim=1):
            inputs = build_network_inputs(self._table.gather_rows(chunk), self._constants.basis, self._validation_dtype)
            chunks.append(forward(parameters, self._norms, inputs, statistics=slots.state.average.statistics)[0])
        logits = torch.cat(chunks, dim=2)

        weights = self._table.gather_weights(rows, folds)
        labels, row_weights = build_targets(self._table.labels.take(rows), slots.hyperparameters.class_weights, weights)
        validation_mask = batches.validation_mask.index_select(0, slots.fold)[:, None]
        masked_weights = row_weights * validation_mask
        losses = [(cross_entropy(logits * scale, labels)[0] * masked_weights).sum((1, 2)) for scale in _LOGIT_SCALES]
        slots.logit_scale.copy_(self._logit_scales[torch.stack(losses).argmin(0)])
        torch.mul(logits, slots.logit_scale[:, None, None], out=slots.logits)
        return compute_validation_metrics(slots.logits, labels, row_weights, validation_mask)

    def export_best(self, slot: int, job: Job) -> tuple[FoldModel, Array]:
        """Return the slot's best model and its validation logits, both corrected for the class weights."""
        problem, head = self.problem, len(self.problem.config.hidden)
        best = map_tensors(lambda tensor: tensor[slot : slot + 1].cpu(), self.slots.best)
        weights = export_weights(best.network, self._basis, problem.n_outputs, job.params["norm"])
        correction = compute_logit_correction(problem, job.params["class_weight"])
        weights[f"{head}.weight"] *= best.logit_scale.item()
        weights[f"{head}.bias"] *= best.logit_scale.item()
        weights[f"{head}.bias"] -= correction
        model = FoldModel("mlp", Parameters(weights))
        rows = problem.folds[job.fold].validation
        if self._validation_dtype == torch.bfloat16:  # too imprecise to match the exported float32 model
            return model, compute_mlp_logits(weights, problem.features[rows])
        logits = np.zeros((len(rows), problem.n_classes), np.float32)
        logits[:, -problem.n_outputs :] = best.logits[0, :, : len(rows)].numpy().T - correction
        return model, logits

    def _get_group_folds(self, slots: Slots) -> Tensor:
        """Return the fold of each group of slots that shares a batch."""
        return slots.fold[:1] if self._has_one_fold else slots.fold


def _train_next_batch(
    epoch: Epoch,
    table: DeviceTable,
    folds: Tensor,
    state: State,
    hyperparameters: Hyperparameters,
    norms: list[Norm],
    constants: Constants,
) -> None:
    train_step(state, hyperparameters, norms, constants, epoch.get_next_batch(table, folds))


def _compute_base_rates(problem: EncodedProblem) -> Array:
    """Return the smoothed class frequencies of each fold's training rows, as `[fold, output]`."""
    counts = np.zeros((len(problem.folds), problem.n_classes))
    for index, fold in enumerate(problem.folds):
        weights = problem.compute_loss_weights(index)
        train_weights = None if weights is None else weights[fold.train]
        counts[index] = np.bincount(problem.labels[fold.train], train_weights, problem.n_classes)
    rates: Array = (counts + 1) / (counts + 1).sum(axis=1, keepdims=True)
    return rates[:, -problem.n_outputs :]

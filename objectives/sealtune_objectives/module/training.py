"""The training loop for a user's `nn.Module`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sealtune_objectives.datasets.encoded_problem import compute_class_weights, compute_logit_correction
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import LOGIT_CORRECTION, Array, apply_logit_correction
from sealtune_objectives.inference.tensors import as_array, flatten_inputs, unflatten_inputs
from sealtune_objectives.learner import FROZEN_NAMES_KEY, EpochReport, FoldModel, FoldResult, Job, Trainer
from sealtune_objectives.module import recipe
from sealtune_objectives.module.batches import Batch, FoldBatches, ResidentBatches, ResidentRows
from sealtune_objectives.module.task import Task
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.serialization.graph import FlatInputs, get_state, list_frozen_names, set_state
from sealtune_objectives.training.checkpoints import Checkpointer
from sealtune_objectives.training.curves import compute_validation_f1, map_tensors
from sealtune_objectives.training.early_stopping import CURVE_NAMES, RunningJob
from sealtune_objectives.training.sequential import SequentialTrainer, seed_libraries

_STEPS_PER_TURN = 32  # a stream queues a limited number of launches, and then blocks the host


def start_eager_trainer(task: Task, plan: ExecutionPlan) -> Trainer:
    rows = ResidentRows(task, plan.device) if plan.has_resident_rows else None

    def train(job: Job) -> Iterator[EpochReport | FoldResult]:
        yield from filter(None, train_fold(FoldTraining(task, plan, job, rows)))

    return SequentialTrainer(train, plan)


def train_fold(training: "FoldTraining") -> Iterator[EpochReport | FoldResult | None]:
    """Train a job from its checkpoint, if it has one. Yield a report after each epoch, and then the result.

    Yield None wherever another job can use the host while the device works.
    """
    job, state = training.job, training.state
    running = RunningJob(job, training.task.config.max_epochs)
    for epoch, metrics in enumerate(state.history):
        running.record_epoch(metrics)
        if job.reports_epochs:  # the pruner may not have received the last ones before the checkpoint
            yield EpochReport(job, epoch, dict(zip(CURVE_NAMES, metrics, strict=True)))

    while True:
        epoch = len(state.history)
        training.start_epoch()
        while state.step < training.batches.steps_per_epoch:
            if training.checkpointer.is_due:
                training.checkpointer.save(state)
            training.update_weights()
            training.step_scheduler()
            state.step += 1
            if state.step % _STEPS_PER_TURN == 0:
                yield None
        state.step = 0

        training.set_optimizer_mode("eval")
        device_metrics = training.validate()
        yield None
        metrics = device_metrics.tolist()
        state.history.append(metrics)
        report = EpochReport(job, epoch, dict(zip(CURVE_NAMES, metrics, strict=True)))
        if running.record_epoch(metrics):
            training.save_best_weights()
        yield report
        if result := running.get_result(training.export_best):
            yield result
            return
        training.step_epoch_scheduler(report.metrics)


@dataclass
class FoldState:
    """The mutable state of one fold in training. Checkpoints refer to this class by name, so do not rename it."""

    network: FlatInputs
    optimizer: torch.optim.Optimizer
    scheduler: Any
    loss: recipe.Loss | None
    augment: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    frozen_layers: list[nn.Module]
    loss_sum: Tensor
    """The sum of the training losses of the current epoch."""
    step: int = 0
    """The index of the next batch of the current epoch."""
    history: list[list[float]] = field(default_factory=list)
    """Each finished epoch's value of each of `CURVE_NAMES`."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def move_to(self, device: str, initial_groups: list[dict[str, Any]]) -> None:
        """Adapt a state that was saved on another device, or with the optimizer flags of CUDA graphs."""
        for group, initial in zip(self.optimizer.param_groups, initial_groups, strict=False):
            group.update({name: initial[name] for name in initial.keys() & {"capturable", "fused", "foreach"}})
        if self.loss_sum.device != torch.device(device):
            for part in (self.network, self.loss, self.augment):
                if isinstance(part, nn.Module):
                    part.to(device)
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # moves its state to the parameters' device
            self.loss_sum = self.loss_sum.to(device)


class FoldTraining:
    """The steps of training one job. Its state comes from the job's checkpoint, if there is one."""

    def __init__(
        self,
        task: Task,
        plan: ExecutionPlan,
        job: Job,
        rows: ResidentRows | None = None,
        check_module: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """`check_module` receives the result of the user's `build` function before anything uses it."""
        self.task = task
        self.plan = plan
        self.job = job
        self.batches = ResidentBatches(task, job, rows) if rows else FoldBatches(task, job, plan.device)
        self.checkpointer = Checkpointer(job.checkpoint_directory, plan.device)
        initial_state = self._create_state(check_module)
        initial_groups = [dict(group) for group in initial_state.optimizer.param_groups]
        self.state: FoldState = self.checkpointer.restore(initial_state)
        self.state.move_to(plan.device, initial_groups)
        self._parameters = list(self.state.network.parameters())
        class_weights = compute_class_weights(task.problem, job.params["class_weight"])
        self._loss = self.state.loss or recipe.make_default_loss(
            torch.tensor(class_weights, device=plan.device).float(), is_per_row=task.problem.weights is not None
        )

    def _create_state(self, check_module: Callable[[Any], None]) -> FoldState:
        task, params, device = self.task, self.job.params, self.plan.device
        functions = task.builder.load_functions()
        seed_libraries(self.job.seed)
        module = task.builder.build(functions["network"], params)
        check_module(module)
        recipe.widen_trainable_weights(module)
        frozen_layers = _list_frozen_layers(module)
        network = FlatInputs(module, task.builder.structure, task.builder.shapes).to(device)
        with torch.no_grad():  # initializes lazy layers, because the optimizer needs each parameter's shape
            network.eval()(*self.batches.load_example_batch().inputs)

        loss = recipe.prepare_user_loss(functions["loss"], device) if "loss" in functions else None
        make_optimizer = functions.get("optimizer", recipe.make_default_optimizer)
        optimizer = recipe.call_factory("optimizer(module, params)", make_optimizer, module, dict(params))
        recipe.check_optimizer(optimizer, module)
        scheduler = None
        if "scheduler" in functions:
            total_steps = task.count_scheduler_steps(self.job)
            scheduler = recipe.call_factory(
                "scheduler(optimizer, total_steps)", functions["scheduler"], optimizer, total_steps
            )
            recipe.check_scheduler(scheduler)
        return FoldState(
            network=network,
            optimizer=optimizer,
            scheduler=scheduler,
            loss=loss,
            augment=functions.get("augment"),
            collate_fn=functions.get("collate_fn"),
            frozen_layers=frozen_layers,
            loss_sum=torch.zeros((), device=device),
        )

    def start_epoch(self) -> None:
        state = self.state
        self.batches.start_epoch(len(state.history), state.step)
        state.network.train()
        for layer in state.frozen_layers:
            layer.training = False
        self.set_optimizer_mode("train")
        if state.step == 0:
            state.loss_sum.zero_()

    def set_optimizer_mode(self, mode: Literal["train", "eval"]) -> None:
        """Call the optimizer's own method, if it has one. A schedule-free optimizer then exchanges the weights."""
        if method := getattr(self.state.optimizer, mode, None):
            method()

    def update_weights(self) -> None:
        batch = self.batches.load_next_batch(self.state.collate_fn)
        loss = self._compute_loss(self._compute_outputs(self._augment_inputs(batch.inputs)), batch)
        loss.backward()
        if self.task.loop.grad_clip:
            nn.utils.clip_grad_norm_(self._parameters, self.task.loop.grad_clip)
        self.state.optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        self.state.loss_sum += loss.detach().reshape(())

    def step_scheduler(self) -> None:
        """Step a scheduler that is stepped after each batch."""
        scheduler = self.state.scheduler
        if scheduler and not (self.task.loop.steps_scheduler_by_epoch or isinstance(scheduler, ReduceLROnPlateau)):
            scheduler.step()

    def step_epoch_scheduler(self, metrics: Mapping[str, float]) -> None:
        scheduler = self.state.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(metrics["val_f1" if scheduler.mode == "max" else "val_loss"])
        elif scheduler and self.task.loop.steps_scheduler_by_epoch:
            scheduler.step()

    @torch.no_grad()
    def validate(self) -> Tensor:
        """Return the epoch's value of each of `CURVE_NAMES`, on the device."""
        self.state.network.eval()
        logits, labels, losses = [], [], []
        for batch in self.batches.iter_validation_batches():
            outputs = self._compute_outputs(batch.inputs)
            losses.append(self._compute_loss(outputs, batch).reshape(()).float() * len(outputs))
            logits.append(_convert_to_logits(outputs))
            labels.append(batch.labels)
        all_labels = torch.cat(labels)[None, None]
        f1 = compute_validation_f1(torch.cat(logits).T[None], all_labels, torch.ones_like(all_labels))
        validation_loss = torch.stack(losses).sum() / all_labels.numel()
        return torch.stack([self.state.loss_sum / self.batches.steps_per_epoch, validation_loss, f1.squeeze()])

    def save_best_weights(self) -> None:
        self.state.best_weights = {
            name: tensor.detach().clone() for name, tensor in get_state(self.state.network).items()
        }

    @torch.no_grad()
    def export_best(self) -> tuple[FoldModel, Array]:
        """Return the best weights, and their validation logits in full precision, as the stored model computes them."""
        set_state(self.state.network, self.state.best_weights)
        self.state.network.eval()
        batches = self.batches.iter_validation_batches()
        logits = torch.cat([_convert_to_logits(self.state.network(*batch.inputs)) for batch in batches]).cpu().numpy()
        logits = self.batches.restore_validation_order(logits)
        if logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        correction = compute_logit_correction(self.task.problem, self.job.params["class_weight"])
        weights = {name: as_array(tensor) for name, tensor in self.state.best_weights.items()} | {
            LOGIT_CORRECTION: correction
        }
        parameters = Parameters(weights, options={FROZEN_NAMES_KEY: list_frozen_names(self.state.network)})
        return FoldModel("torch_export", parameters), apply_logit_correction(logits, correction)

    def _augment_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.state.augment is None:
            return inputs
        builder = self.task.builder
        structured = unflatten_inputs(builder.structure, dict(zip(builder.shapes, inputs, strict=True)))
        augmented = flatten_inputs(self.state.augment(structured))
        return [augmented[name] for name in builder.shapes]

    def _compute_loss(self, outputs: Any, batch: Batch) -> Tensor:
        loss = self._loss(outputs, batch.labels)
        return loss if batch.weights is None else recipe.average_losses(loss, batch.weights)

    def _compute_outputs(self, inputs: list[Tensor]) -> Any:
        """Run the forward pass. The loss gets float32 outputs, because some losses raise under autocast."""
        if not self.plan.bfloat16:
            return self.state.network(*inputs)
        with torch.autocast(torch.device(self.plan.device).type, torch.bfloat16, cache_enabled=False):
            outputs = self.state.network(*inputs)
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, outputs)


def _convert_to_logits(outputs: Tensor) -> Tensor:
    """Return float32 logits `[row, output]`. Two outputs become their difference, which is the logit of class 1."""
    logits = outputs.float().reshape(len(outputs), -1)
    return logits[:, 1:] - logits[:, :1] if logits.shape[1] == 2 else logits


def _list_frozen_layers(module: nn.Module, is_parent_training: bool = False) -> list[nn.Module]:
    """Return the layers that `build` put in evaluation mode on purpose, and that stay in it during training.

    These are submodules whose parameters are all frozen, and single layers whose parent is in training mode. Evaluation
    mode alone does not count, because `from_pretrained` returns a trainable model in it.
    """
    parameters, children = list(module.parameters()), list(module.children())
    is_trainable = any(parameter.requires_grad for parameter in parameters)
    is_frozen = bool(parameters) and not is_trainable
    if not module.training and (is_frozen or (is_parent_training and not (children and is_trainable))):
        return [layer for layer in module.modules() if not layer.training]
    return [layer for child in children for layer in _list_frozen_layers(child, module.training)]

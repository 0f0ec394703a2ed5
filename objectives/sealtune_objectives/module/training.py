"""The training loop for a user's `nn.Module`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sealtune_objectives.datasets.encoded_problem import compute_class_weights, compute_logit_correction
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.program import LOGIT_CORRECTION, apply_logit_correction
from sealtune_objectives.inference.tensors import as_array, flatten_inputs, unflatten_inputs
from sealtune_objectives.learner import EpochReport, FoldModel, FoldResult, Job, Trainer
from sealtune_objectives.module import recipe
from sealtune_objectives.module.batches import FoldBatches
from sealtune_objectives.module.checkpoints import Checkpointer
from sealtune_objectives.module.dropout import pool_dropout_masks
from sealtune_objectives.module.resident_batches import ResidentBatches, ResidentRows
from sealtune_objectives.module.task import Task
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.serialization.graph import FlatInputs, get_state
from sealtune_objectives.training.curves import compute_validation_f1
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
    job = training.job
    running = RunningJob(job, training.task.config.max_epochs)
    checkpointer = Checkpointer(job.checkpoint_directory, training.plan.device)
    first_step = 0
    if checkpoint := checkpointer.restore():
        training.load_state_dict(checkpoint)
        first_step = checkpoint["step"]
        for epoch, metrics in enumerate(checkpoint["history"]):
            running.record_epoch(metrics)
            if job.reports_epochs:  # the pruner may not have received the last ones
                yield EpochReport(job, epoch, dict(zip(CURVE_NAMES, metrics, strict=True)))

    while True:
        epoch = len(running.history)
        training.start_epoch(epoch, first_step)
        for step in range(first_step, training.batches.steps_per_epoch):
            if checkpointer.is_due:
                checkpointer.save(training.state_dict() | {"step": step, "history": running.history})
            training.update_weights()
            training.step_scheduler()
            if (step + 1) % _STEPS_PER_TURN == 0:
                yield None
        first_step = 0

        device_metrics = training.validate()
        yield None
        metrics = device_metrics.tolist()
        report = EpochReport(job, epoch, dict(zip(CURVE_NAMES, metrics, strict=True)))
        if running.record_epoch(metrics):
            training.save_best_state()
        if isinstance(training.scheduler, ReduceLROnPlateau):
            training.scheduler.step(report.metrics["val_loss"])
        yield report
        if result := running.get_result(training.export_best):
            yield result
            return


class FoldTraining:
    """The network, the optimizer and the scheduler of one job."""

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
        functions = task.builder.load_functions()
        self._augment = functions.get("augment")
        self.batches = (
            ResidentBatches(task, job, rows)
            if rows
            else FoldBatches(task, job, plan.device, functions.get("collate_fn"))
        )

        seed_libraries(job.seed)
        module = task.builder.build(functions["network"], job.params)
        check_module(module)
        self._frozen_layers = _list_frozen_layers(module)
        if plan.device == "cpu":
            pool_dropout_masks(module)
        self.network = FlatInputs(module, task.builder.structure, task.builder.shapes).to(plan.device)
        with torch.no_grad():  # initializes lazy layers, because the optimizer needs each parameter's shape
            self.network.eval()(*self.batches.load_example_batch().inputs)

        if "loss" in functions:
            self._compute_loss = recipe.prepare_user_loss(functions["loss"], plan.device)
        else:
            weights = compute_class_weights(task.problem, job.params["class_weight"])
            self._compute_loss = recipe.make_default_loss(torch.tensor(weights, device=plan.device).float())
        make_optimizer = functions.get("optimizer", recipe.make_default_optimizer)
        self.optimizer = recipe.call_factory("optimizer(module, params)", make_optimizer, module, dict(job.params))
        recipe.check_optimizer(self.optimizer, module)
        self.scheduler = None
        if "scheduler" in functions:
            total_steps = task.config.max_epochs * self.batches.steps_per_epoch
            self.scheduler = recipe.call_factory(
                "scheduler(optimizer, total_steps)", functions["scheduler"], self.optimizer, total_steps
            )
            recipe.check_scheduler(self.scheduler)

        self._parameters = list(module.parameters())
        self._loss_sum = torch.zeros((), device=plan.device)
        self._best_state: dict[str, Tensor] = {}

    def start_epoch(self, epoch: int, first_step: int = 0) -> None:
        self.batches.start_epoch(epoch, first_step)
        self.network.train()
        for layer in self._frozen_layers:
            layer.training = False
        if first_step == 0:
            self._loss_sum.zero_()

    def update_weights(self) -> None:
        inputs, labels = self.batches.load_next_batch()
        inputs = self._augment_inputs(inputs)
        with self._autocast():
            loss = self._compute_loss(self.network(*inputs), labels)
        loss.backward()
        if self.task.grad_clip:
            nn.utils.clip_grad_norm_(self._parameters, self.task.grad_clip)
        self.optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        self._loss_sum += loss.detach().reshape(())

    def step_scheduler(self) -> None:
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):  # which steps once per epoch
            self.scheduler.step()

    @torch.no_grad()
    def validate(self) -> Tensor:
        """Return the epoch's value of each of `CURVE_NAMES`, on the device."""
        self.network.eval()
        logits, labels, losses = [], [], []
        for batch in self.batches.iter_validation_batches():
            with self._autocast():
                outputs = self.network(*batch.inputs)
                losses.append(self._compute_loss(outputs, batch.labels).reshape(()).float() * len(outputs))
            logits.append(_convert_to_logits(outputs))
            labels.append(batch.labels)
        all_labels = torch.cat(labels)[None, None]
        f1 = compute_validation_f1(torch.cat(logits).T[None], all_labels, torch.ones_like(all_labels))
        validation_loss = torch.stack(losses).sum() / all_labels.numel()
        return torch.stack([self._loss_sum / self.batches.steps_per_epoch, validation_loss, f1.squeeze()])

    def save_best_state(self) -> None:
        self._best_state = {name: tensor.detach().clone() for name, tensor in get_state(self.network).items()}

    @torch.no_grad()
    def export_best(self) -> tuple[FoldModel, Array]:
        """Return the best weights, and their validation logits in full precision, as the stored model computes them."""
        set_state(self.network, self._best_state)
        self.network.eval()
        batches = self.batches.iter_validation_batches()
        logits = torch.cat([_convert_to_logits(self.network(*batch.inputs)) for batch in batches]).cpu().numpy()
        logits = self.batches.restore_validation_order(logits)
        if logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        correction = compute_logit_correction(self.task.problem, self.job.params["class_weight"])
        weights = {name: as_array(tensor) for name, tensor in self._best_state.items()} | {LOGIT_CORRECTION: correction}
        return FoldModel("torch_export", Parameters(weights)), apply_logit_correction(logits, correction)

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
        buffers = dict(self.network.named_buffers())  # a module's `state_dict` omits non-persistent ones
        return state | {"buffers": buffers, "best_state": self._best_state, "loss_sum": self._loss_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._get_stateful_parts().items():
            part.load_state_dict(state[name])
        set_state(self.network, state["buffers"])
        self._best_state = state["best_state"]
        self._loss_sum.copy_(state["loss_sum"])

    def get_user_objects(self) -> dict[str, Any]:
        """Return the objects of the user's recipe, by the names of their settings."""
        return {
            "network": self.network,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "loss": self._compute_loss,
            "augment": self._augment,
        }

    def _get_stateful_parts(self) -> dict[str, Any]:
        return {name: part for name, part in self.get_user_objects().items() if hasattr(part, "state_dict")}

    def _augment_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._augment is None:
            return inputs
        builder = self.task.builder
        structured = unflatten_inputs(builder.structure, dict(zip(builder.shapes, inputs, strict=True)))
        augmented = flatten_inputs(self._augment(structured))
        return [augmented[name] for name in builder.shapes]

    def _autocast(self) -> AbstractContextManager[Any]:
        if not self.plan.bfloat16:
            return nullcontext()
        return torch.autocast(torch.device(self.plan.device).type, torch.bfloat16, cache_enabled=False)


def _convert_to_logits(outputs: Tensor) -> Tensor:
    """Return float32 logits `[row, output]`. Two outputs become their difference, which is the logit of class 1."""
    logits = outputs.float().reshape(len(outputs), -1)
    return logits[:, 1:] - logits[:, :1] if logits.shape[1] == 2 else logits


@torch.no_grad()
def set_state(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load parameters and buffers by the names that `get_state` gives them."""
    state = get_state(module)
    for name, tensor in tensors.items():
        if isinstance(state[name], nn.Parameter):
            state[name].copy_(tensor)
        else:  # a buffer may be an expanded view, which cannot be written in place
            state[name].data = tensor.to(state[name].device, state[name].dtype)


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

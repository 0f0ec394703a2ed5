"""Checks before the search that concurrent graph replay gives the results of eager training."""

import io
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sealtune_objectives.learner import FoldResult, Job, Params, Trainer
from sealtune_objectives.module.batches import ResidentRows
from sealtune_objectives.module.concurrent import WARMUP_CALL_COUNT, ConcurrentTrainer, CudaSlot, GraphError
from sealtune_objectives.module.task import Task
from sealtune_objectives.module.training import FoldTraining
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Fold
from sealtune_objectives.serialization.user_code import CopyingPickler
from sealtune_objectives.user_errors import describe_error
from sealtune_objectives.worker import configure_torch

_SLOT_COUNT, _STEPS_PER_EPOCH, _EPOCH_COUNT = 3, 3, WARMUP_CALL_COUNT + 2
_TOLERANCE = 1e-5
_LOSS_NAMES = ("train_loss", "val_loss")


def check_graphs(task: Task, plan: ExecutionPlan, variants: list[Params]) -> int | str:
    """Return the GPU memory that one job needs, in bytes, or the reason why graphs cannot be used.

    A failed capture can leave CUDA unusable, so this must run in a process that trains nothing afterwards.
    """
    configure_torch(plan.device)
    fold = task.problem.folds[0]
    row_count = _STEPS_PER_EPOCH * max(map(task.get_batch_size, variants))
    short_task = task.with_small_fold(Fold(fold.train[:row_count], fold.validation))
    short_task = replace(short_task, config=replace(task.config, max_epochs=max(task.config.max_epochs, _EPOCH_COUNT)))
    # There are more jobs than slots, so that a slot is also reused.
    all_params = [variants[index % len(variants)] for index in range(max(len(variants), _SLOT_COUNT + 1))]
    jobs = [Job(index, 0, params, seed=index, epoch_count=_EPOCH_COUNT) for index, params in enumerate(all_params)]
    try:
        rows = ResidentRows(short_task, plan.device)
        for job in jobs[: len(variants)]:
            _check_host_state(FoldTraining(short_task, plan, job, rows))
        expected = _train_jobs(ConcurrentTrainer(short_task, plan), jobs)
        reserved_bytes = torch.cuda.memory_reserved()
        actual = _train_jobs(ConcurrentTrainer(short_task, replace(plan, slots=_SLOT_COUNT, cuda_graphs=True)), jobs)
        for actual_result, expected_result in zip(actual, expected, strict=True):
            _check_same_result(actual_result, expected_result)
    except GraphError as error:
        return str(error)
    except Exception as error:
        return f"capturing a step raised {describe_error(error)}"
    return max((torch.cuda.max_memory_reserved() - reserved_bytes) // _SLOT_COUNT, 1)


def _train_jobs(trainer: Trainer, jobs: list[Job]) -> list[FoldResult]:
    events = trainer.advance(jobs, epochs=len(jobs) * (_EPOCH_COUNT + 1))
    return sorted((event for event in events if isinstance(event, FoldResult)), key=lambda result: result.job.trial)


def _check_same_result(actual: FoldResult, expected: FoldResult) -> None:
    if failure := actual.failure or expected.failure:
        raise GraphError(f"a test job failed ({failure})")
    pairs = [(actual.logits, expected.logits), *((actual.curves[name], expected.curves[name]) for name in _LOSS_NAMES)]
    if not all(np.allclose(*pair, rtol=_TOLERANCE, atol=_TOLERANCE) for pair in pairs):
        difference = max(np.abs(first - second).max() for first, second in pairs)
        raise GraphError(f"replayed steps differ from eager ones by up to {difference:.2g} (tolerance {_TOLERANCE})")


def _check_host_state(training: FoldTraining) -> None:
    """Raise `GraphError` if a step changes anything in Python, which a replay would not do.

    This finds what a comparison of a few steps cannot, such as a counter that selects a branch much later.
    """
    CudaSlot.prepare_optimizer(training.state.optimizer)
    training.start_epoch()
    for _ in range(WARMUP_CALL_COUNT):
        training.update_weights()
    pickler = _HostStatePickler(training.plan.device)
    before = pickler.dump_state(training)
    training.update_weights()
    for name, content in pickler.dump_state(training).items():
        if content != before[name]:
            raise GraphError(f"a training step changes the Python state of {name}")


class _HostStatePickler(CopyingPickler):
    """Pickles tensors on the training device by identity, and everything else by value."""

    def __init__(self, device: str) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._device_type = torch.device(device).type
        self._tensors: list[torch.Tensor] = []  # keeps their ids from being reused

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and value.device.type == self._device_type:
            self._tensors.append(value)
            return id(value)
        return None

    def dump_state(self, training: FoldTraining) -> dict[str, bytes]:
        cpu_state = torch.get_rng_state().numpy() if self._device_type != "cpu" else None
        parts = {f"`{name}`": getattr(training.state, name) for name in ("network", "optimizer", "loss", "augment")}
        parts["a random generator on the CPU"] = random.getstate(), np.random.get_state(), cpu_state  # noqa: NPY002
        contents = {}
        for name, part in parts.items():
            self._stream.seek(0)
            self._stream.truncate()
            self.clear_memo()
            self.dump(part)
            contents[name] = self._stream.getvalue()
        return contents

"""Trains many small networks on one GPU at once: each job replays its step as a CUDA graph on its own stream."""

import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sealtune_objectives.learner import EpochReport, FoldResult, Job
from sealtune_objectives.module.batches import ResidentRows
from sealtune_objectives.module.recipe import get_optimizer_settings
from sealtune_objectives.module.task import Task
from sealtune_objectives.module.training import FoldTraining, train_fold
from sealtune_objectives.planning import ExecutionPlan

WARMUP_CALL_COUNT = 2
"""The eager calls before a capture. They create the optimizer's state and the libraries' workspaces."""


class GraphError(Exception):
    """A replayed step would differ from an eager one."""


class CudaSlot:
    """A stream and a generator state, which one job uses at a time, and that job's memory pool.

    Graphs that shared a generator state would race on its offset.
    """

    def __init__(self, device: str) -> None:
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # which uploads the rows
        self._generator = torch.cuda.default_generators[self._stream.device_index]
        self._generator_state = self._generator.clone_state()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        previous_state = self._generator.graphsafe_get_state()
        self._generator.graphsafe_set_state(self._generator_state)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._generator.graphsafe_set_state(previous_state)

    @staticmethod
    def prepare_optimizer(optimizer: torch.optim.Optimizer) -> None:
        """Select the implementation that keeps its step count and reads its learning rate on the device."""
        for group in optimizer.param_groups:
            if "capturable" in group:
                group["capturable"] = True
            elif "fused" in group:
                group.update(fused=True, foreach=False)
        if optimizer.state:  # a restored step count may be on the CPU
            optimizer.load_state_dict(optimizer.state_dict())

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Run `function` as a new graph. Return its outputs, and a function that recomputes them in place."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        gc.disable()  # a finalizer that calls CUDA would invalidate the capture
        try:
            graph.capture_begin(self._pool)  # `torch.cuda.graph` would also synchronize all other slots
            outputs = function()
            graph.capture_end()
        finally:
            gc.enable()
        graph.replay()
        return outputs, graph.replay

    def release_graphs(self) -> None:
        """Destroy the previous job's graphs. This frees the cuBLAS workspace, so it must precede the first step."""
        self._stream.synchronize()
        while self._graphs:
            self._graphs.pop().reset()
        self._pool = torch.cuda.graph_pool_handle()  # torch cannot reuse a pool whose graphs have all been reset


class ConcurrentTrainer:
    """Interleaves jobs on one GPU, each in its own `CudaSlot`.

    An exception in any job ends `advance`. The driver then repeats the unfinished jobs without graphs.
    """

    def __init__(self, task: Task, plan: ExecutionPlan) -> None:
        self.plan = plan
        self._task = task
        self._rows = ResidentRows(task, plan.device)
        self._slots = [CudaSlot(plan.device) for _ in range(plan.slots)]
        self._queued_jobs: deque[Job] = deque()
        self._running: dict[CudaSlot, tuple[Job, Iterator[EpochReport | FoldResult | None]]] = {}

    def advance(
        self, jobs: Iterable[Job], epochs: int, cancelled: Collection[int] = ()
    ) -> list[EpochReport | FoldResult]:
        self._queued_jobs = deque(job for job in (*self._queued_jobs, *jobs) if job.trial not in cancelled)
        self._running = {slot: entry for slot, entry in self._running.items() if entry[0].trial not in cancelled}
        events: list[EpochReport | FoldResult] = []
        while (self._running or self._queued_jobs) and len(events) < epochs * max(len(self._running), 1):
            for slot in self._slots:
                with slot.activate():
                    events += self._advance_slot(slot)
        return events

    def _advance_slot(self, slot: CudaSlot) -> Iterator[EpochReport | FoldResult]:
        """Run the slot's job until it has launched work that the device can do while the other slots are served."""
        if slot not in self._running:
            if not self._queued_jobs:
                return
            job = self._queued_jobs.popleft()
            self._running[slot] = job, train_fold(GraphTraining(self._task, self.plan, job, self._rows, slot))
        for event in self._running[slot][1]:
            if event is None:
                return
            yield event
        del self._running[slot]


class GraphTraining(FoldTraining):
    """Replays the weight update and the validation pass. The scheduler still runs on the host.

    Without `plan.cuda_graphs` it launches the same kernels eagerly, which is the reference of `check_graphs`.
    """

    def __init__(self, task: Task, plan: ExecutionPlan, job: Job, rows: ResidentRows, slot: CudaSlot) -> None:
        slot.release_graphs()
        super().__init__(task, plan, job, rows)
        slot.prepare_optimizer(self.state.optimizer)
        wrap = partial(_Replayer, slot) if plan.cuda_graphs else lambda function: function
        self._replay_update = wrap(self._update_with_device_rates)
        self._replay_validation = wrap(super().validate)
        self._settings = self._get_constant_settings()
        # A float would be frozen into the graph, so a scheduler's learning rates are passed as tensors.
        groups = self.state.optimizer.param_groups if self.state.scheduler else []
        self._device_rates = [torch.zeros((), device=plan.device) for _ in groups]

    def update_weights(self) -> None:
        if self.state.scheduler:
            if self._get_constant_settings() != self._settings:
                raise GraphError("the scheduler changes more than the learning rate, such as the momentum")
            for rate, group in zip(self._device_rates, self.state.optimizer.param_groups, strict=True):
                rate.fill_(group["lr"])
        self._replay_update()

    def validate(self) -> Tensor:
        metrics: Tensor = self._replay_validation()
        return metrics

    def _update_with_device_rates(self) -> None:
        groups = self.state.optimizer.param_groups
        host_rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, self._device_rates, strict=False):
            group["lr"] = rate
        super().update_weights()
        for group, host_rate in zip(groups, host_rates, strict=True):
            group["lr"] = host_rate

    def _get_constant_settings(self) -> list[dict[str, Any]]:
        return [settings | {"lr": None} for settings in get_optimizer_settings(self.state.optimizer)]


class _Replayer:
    """Calls `function` eagerly `WARMUP_CALL_COUNT` times, then captures it, and from then on replays it."""

    def __init__(self, slot: CudaSlot, function: Callable[[], Any]) -> None:
        self._slot = slot
        self._function = function
        self._call_count = 0

    def __call__(self) -> Any:
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            return self._function()
        if self._call_count == WARMUP_CALL_COUNT + 1:
            self._outputs, self._replay = self._slot.capture(self._function)
        else:
            self._replay()
        return self._outputs

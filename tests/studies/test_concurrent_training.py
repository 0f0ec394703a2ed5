"""Concurrent CUDA graphs. Without a GPU, a slot that records and replays torch's operations stands in for a graph."""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from network_support import Case
from sealtune_objectives.learner import FoldResult, Job, run_in_process
from sealtune_objectives.module import concurrent, graph_check
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = DeviceInfo("cuda:0", has_bfloat16=True, can_compile=True, memory_bytes=8 << 30)


class OperationRecorder(TorchDispatchMode):
    """Like a CUDA graph, it freezes tensors' addresses and Python's values, and rejects reads by the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view:
            self.calls.append((function, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.calls:
            for output, value in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                if output is not None and output is not value:
                    output.data.copy_(value)


class RecordingSlot:
    def __init__(self, device):
        self._random_state = torch.get_rng_state()

    @contextmanager
    def activate(self):
        torch.set_rng_state(self._random_state)
        yield
        self._random_state = torch.get_rng_state()

    @staticmethod
    def prepare_optimizer(optimizer):
        for group in optimizer.param_groups:
            group["fused"] = True

    def capture(self, function):
        with OperationRecorder() as recorder:
            return function(), recorder.replay

    def release_graphs(self):
        pass


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def plan(request, monkeypatch):
    if request.param == "cpu":
        for module in (concurrent, graph_check):
            monkeypatch.setattr(module, "CudaSlot", RecordingSlot)
    monkeypatch.setattr(graph_check, "configure_torch", lambda _: None)
    return ExecutionPlan(request.param, slots=1, has_resident_rows=True)


class Network(nn.Sequential):
    def __init__(self, input_shape, n_outputs, dropout, norm):
        super().__init__(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, n_outputs))


RECIPE = {
    "loss": nn.CrossEntropyLoss(label_smoothing=0.1),
    "optimizer": lambda module, params: torch.optim.AdamW(module.parameters(), 2**-4, fused=True),
    # A graph reads the learning rate as float32, in which powers of two are exact.
    "scheduler": lambda optimizer, total_steps: lr_scheduler.StepLR(optimizer, 4, gamma=0.5),
    "augment": lambda inputs: inputs + 0.1 * torch.randn_like(inputs),
    "grad_clip": 1.0,
}


def train_jobs(case, plan, jobs, cancelled=()):
    trainer = case.learner.make_trainer_factory()(plan, 0)
    events = [*trainer.advance(jobs, 1), *trainer.advance([], 1000, cancelled)]
    return {event.job.trial: event for event in events if isinstance(event, FoldResult)}


@pytest.mark.parametrize("recipe", [{}, RECIPE], ids=["default", "custom"])
def test_concurrent_jobs_equal_eager_jobs_on_batches_from_the_host(plan, recipe):
    case = Case(Network, max_epochs=5, **recipe)
    jobs = [Job(trial, 0, case.params | {"dropout": trial / 10}, seed=trial) for trial in range(5)]
    expected = train_jobs(case, replace(plan, has_resident_rows=False), jobs)
    actual = train_jobs(case, replace(plan, slots=2, cuda_graphs=True), jobs, cancelled={1})
    assert sorted(actual) == [0, 2, 3, 4]
    for trial, result in actual.items():
        np.testing.assert_allclose(result.logits, expected[trial].logits, atol=1e-6)
        np.testing.assert_allclose(result.curves["val_loss"], expected[trial].curves["val_loss"], atol=1e-6)


class LateBranchNetwork(Network):
    step_count = 0

    def forward(self, rows):
        self.step_count += 1
        return super().forward(rows if self.step_count < 1000 else rows * 2)


class HostReadNetwork(Network):
    def forward(self, rows):
        return super().forward(rows / rows.max().item())


def make_counting_augment():
    counter = [0]

    def augment(inputs):
        counter[0] += 1
        return inputs * (counter[0] < 1000)

    return augment


def check_graphs(plan, network=Network, **recipe):
    case = Case(network, **recipe)
    return graph_check.check_graphs(case.learner._task, plan, [case.params])


def test_check_accepts_a_recipe_that_a_graph_can_replay(plan):
    assert isinstance(check_graphs(plan, **RECIPE | {"scheduler": lr_scheduler.CosineAnnealingLR}), int)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"augment": lambda inputs: inputs * random.uniform(0.999, 1)}, "state of a random generator"),
        ({"augment": make_counting_augment()}, "state of `augment`"),
        ({"network": LateBranchNetwork}, "state of `network`"),
        ({"scheduler": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps)}, "the momentum"),
        ({"augment": lambda inputs: inputs * random.SystemRandom().uniform(0.5, 1)}, "differ from eager ones"),
    ],
    ids=["random", "closure", "counter", "momentum", "entropy"],
)
def test_check_names_what_a_replay_would_freeze(plan, options, reason):
    assert reason in check_graphs(plan, **options)


def test_check_reports_a_failed_capture(plan):
    if plan.device != "cpu":
        pytest.skip("a failed capture would break this process's CUDA context")
    assert "capturing a step raised RuntimeError" in check_graphs(plan, HostReadNetwork)


@pytest.mark.parametrize(
    ("check_result", "expected"),
    [(1 << 20, (30, True, 1)), (1 << 30, (4, True, 1)), ("it branches", (1, False, 4))],
)
def test_slot_count_follows_from_the_measured_memory(check_result, expected, monkeypatch):
    learner = Case(Network).learner
    learner.workers_per_gpu = 4
    learner._options = replace(
        learner._options, choose_device=lambda _: GPU, start_process=lambda: nullcontext(run_in_process)
    )
    monkeypatch.setattr(graph_check, "check_graphs", lambda *_: check_result)
    learner._check_graphs()
    plan = learner.plan_execution(GPU, job_count=100, max_concurrent_jobs=60)
    assert (plan.slots, plan.cuda_graphs, learner.workers_per_gpu) == expected
    assert plan.fallback_reason == (None if plan.cuda_graphs else "CUDA graphs cannot be used: it branches")

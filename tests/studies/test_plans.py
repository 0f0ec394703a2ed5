"""Execution plans of whole studies, with a fake GPU worker that trains on the CPU in this process."""

from concurrent.futures import Future

import pytest

import sealtune
from fake_gpu import FakeGpuWorker
from sealtune.execution.cluster import WorkerFailedError, WorkerLostError
from sealtune_objectives.mlp.learner import MlpLearner
from sealtune_objectives.planning import ExecutionPlan
from support import QUICK, make_customer_frame


@pytest.fixture
def worker(monkeypatch, databases):
    worker = FakeGpuWorker()
    monkeypatch.setattr("sealtune.execution.local_cluster.WorkerProcess", lambda: worker)
    return worker


@pytest.mark.system
def test_jobs_are_balanced_when_one_worker_has_capacity_for_all(worker, monkeypatch):
    second = FakeGpuWorker()
    monkeypatch.setattr("sealtune.execution.local_cluster.WorkerProcess", iter([worker, second]).__next__)
    monkeypatch.setattr("sealtune.tuning.dispatcher._WorkerState.capacity", 100)
    sealtune.tune(make_customer_frame(), name="s", **QUICK | {"workers": 2})
    assert (worker.job_count, second.job_count) == (4, 4)


@pytest.mark.system
def test_pruning_is_disabled_when_all_folds_fit_on_the_gpu(worker):
    settings = QUICK | {"workers": 1, "device": "cuda", "trials": 12, "prune": True}
    study = sealtune.tune(make_customer_frame(), name="s", **settings)
    assert list(study.trials.state) == ["COMPLETE"] * 12
    assert worker.sequential_epochs <= QUICK["max_epochs"] + 3  # the dispatcher queues three rounds


@pytest.mark.system
def test_failed_gpu_check_raises_only_if_the_gpu_was_requested(worker, monkeypatch, capsys):
    worker.fallback_reason = "cuda:0 cannot be used: its loss differs"
    with pytest.raises(sealtune.InputError, match=r"its loss differs\. Choose another `device`"):
        sealtune.tune(make_customer_frame(), name="s", **QUICK | {"workers": 1, "device": "cuda"})

    monkeypatch.setattr("sealtune_objectives.planning._MIN_SECONDS_PER_GPU_WORKER", 1e-9)
    assert len(sealtune.tune(make_customer_frame(), name="s", **QUICK | {"workers": 1, "device": "auto"}).trials) == 4
    assert capsys.readouterr().err.count("on cpu and uncompiled, because cuda:0 cannot be used: its loss differs") == 1


@pytest.mark.parametrize("error", [WorkerLostError(), WorkerFailedError("RuntimeError: capture failed")])
@pytest.mark.system
def test_failure_of_concurrent_graphs_during_the_search_falls_back_to_eager_training(
    error, worker, monkeypatch, capsys
):
    class FailingWorker(FakeGpuWorker):
        def load(self, trainer_factory, plan, seed):
            self.plan = plan
            return plan if plan.cuda_graphs else super().load(trainer_factory, plan, seed)

        def call(self, method, *arguments):
            if method != "advance" or not self.plan.cuda_graphs:
                return super().call(method, *arguments)
            future = Future()
            future.set_exception(error)
            return future

    monkeypatch.setattr("sealtune.execution.local_cluster.WorkerProcess", FailingWorker)
    monkeypatch.setattr(MlpLearner, "plan_execution", lambda *_: ExecutionPlan("cuda:0", slots=4, cuda_graphs=True))
    study = sealtune.tune(make_customer_frame(), name="s", **QUICK | {"workers": 1, "device": "cuda"})
    assert list(study.trials.state) == ["COMPLETE"] * 4
    assert capsys.readouterr().err.count(f"CUDA graphs cannot be used: {str(error).splitlines()[-1][:23]}") == 1

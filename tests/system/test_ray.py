"""A real two-node Ray cluster on loopback."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import sealtune
from support import (
    QUICK_FLAGS,
    assert_stores_agree,
    make_customer_frame,
    run_cli,
    start_cli,
    wait_for_cli,
    wait_for_trials,
)

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second binds to loopback
RAY_FLAGS = [*QUICK_FLAGS[: QUICK_FLAGS.index("--workers")], "--device", "cpu"]  # `workers=0` excludes `ray`
pytestmark = pytest.mark.system
cluster_utils = pytest.importorskip("ray.cluster_utils")
MEMORY_EXHAUSTING_FIT = """
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

CALLS = Path(__file__).with_name("calls.txt")


def fit(params, train, validation):
    with CALLS.open("a") as calls:
        calls.write("x")
    if len(CALLS.read_text()) == 4:  # in the middle of the search
        held = []
        for _ in range(50):
            held.append(np.ones(100_000_000, np.uint8))
            time.sleep(0.1)
        raise AssertionError("Ray did not kill this worker")
    return LogisticRegression(C=params["C"]).fit(train.matrix, train.labels)
"""


def test_killed_node_loses_no_trial(databases):
    node = {"num_cpus": 1, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        make_customer_frame().to_csv("s.csv", index=False)
        process = start_cli("tune", "s.csv", *RAY_FLAGS, "--trials", 40, "--refit", "--ray", cluster.address)
        wait_for_trials("s", 3)
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        assert any("ray::Worker" in " ".join(child.cmdline()) for child in raylet.children(recursive=True))
        for target in (*raylet.children(recursive=True), raylet):
            target.kill()
        assert process.poll() is None
        completed = wait_for_cli(process)
    finally:
        cluster.shutdown()
    assert completed.returncode == 0, completed.stderr
    assert "2 workers" in completed.stderr
    assert set(sealtune.Study("s").trials.state) == {"COMPLETE"}
    assert_stores_agree("s", 40)
    summary = sealtune.Study("s").summary()
    assert summary["members"][0]["refit"]["training_row_count"] == summary["rows"]["development"]


def test_unavailable_resources_raise(databases):
    """The cluster declares one GPU, which does not physically exist."""
    node = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    make_customer_frame().to_csv("s.csv", index=False)
    tune = ("tune", "s.csv", *RAY_FLAGS, "--trials", 2, "--ray", cluster.address)
    try:
        assert "has 1 CPUs, but 3 workers" in run_cli(*tune, "--workers", 3, expect=2).stderr
        assert "torch sees no CUDA device" in run_cli(*tune, "--device", "cuda", expect=2).stderr
        reserve_gpu_code = f"""
import ray
from sealtune.execution import ray_cluster
ray_cluster._NOTICE_DELAY_SECONDS, ray_cluster._PLACEMENT_TIMEOUT_SECONDS = 1, 2
ray.init({cluster.address!r})
ray.get(ray.util.placement_group([{{"GPU": 1}}]).ready())
"""
        busy = run_cli(*tune, "--device", "auto", code=reserve_gpu_code, expect=1).stderr
        assert "Waiting for a free GPU" in busy
        assert "No GPU of the Ray cluster became available" in busy
        assert not sealtune.studies()
        run_cli(
            "tune",
            "s.csv",
            "--target",
            "churned",
            "--fit",
            "trees",
            "--trials",
            2,
            "--ray",
            cluster.address,
            "--device",
            "cpu",
        )
    finally:
        cluster.shutdown()
    assert_stores_agree("s", 2)


@contextmanager
def run_memory_limited_cluster(memory_fraction, monkeypatch):
    """Yield a cluster whose memory monitor kills its own workers above `memory_fraction` of system memory."""
    monkeypatch.setenv("RAY_memory_usage_threshold", str(memory_fraction))
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "100")
    node = {"num_cpus": 1, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        yield cluster
    finally:
        cluster.shutdown()


def test_worker_killed_by_the_memory_monitor_loses_no_trial(databases, workspace, monkeypatch):
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    total, used = get_system_memory(), get_used_memory()  # of the container, if there is one
    if total - used < 8e9:
        pytest.skip("needs 8 GB of free memory, to stay far from exhausting it")
    monkeypatch.setenv("PYTHONPATH", str(workspace), prepend=os.pathsep)
    Path("allocate.py").write_text(MEMORY_EXHAUSTING_FIT)
    Path("space.toml").write_text("space.C = { low = 0.1, high = 10.0 }")
    make_customer_frame()[["usage", "calls", "churned"]].to_csv("s.csv", index=False)
    flags = ("--target", "churned", "--fit", "allocate:fit", "--config", "space.toml", "--folds", 2, "--no-prune")
    with run_memory_limited_cluster((used + 3e9) / total, monkeypatch) as cluster:
        run_cli("tune", "s.csv", *flags, "--no-baselines", "--trials", 4, "--ray", cluster.address)
    assert len(Path("calls.txt").read_text()) > 4
    assert set(sealtune.Study("s").trials.state) == {"COMPLETE"}
    assert_stores_agree("s", 4)


def test_repeated_memory_kills_raise(databases, monkeypatch):
    make_customer_frame().to_csv("s.csv", index=False)
    with run_memory_limited_cluster(0.0001, monkeypatch) as cluster:
        completed = run_cli("tune", "s.csv", *RAY_FLAGS, "--ray", cluster.address, expect=1)
    assert "ran out of memory" in completed.stderr


def test_actor_on_another_node_gets_augmented_batches_from_the_driver(databases, monkeypatch):
    import torch

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # the actor imports this module

    class UnpicklableDataset:
        def __init__(self, noise):
            self.noise, self.inputs = noise, torch.randn(300, 2, generator=torch.Generator().manual_seed(0))

        def __len__(self):
            return len(self.inputs)

        def __getitem__(self, index):
            return self.inputs[index] + self.noise * torch.randn(2), int(self.inputs[index, 0] > 0.5)

        def __reduce__(self):
            raise AssertionError("The Dataset holds test rows, and must stay with the driver.")

    node = {"object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    head = node | {"num_cpus": 0, "include_dashboard": False}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(**node, num_cpus=1)
        study = sealtune.tune(
            UnpicklableDataset(noise=0.1),
            eval_dataset=UnpicklableDataset(noise=0),
            network=lambda *_: torch.nn.Linear(2, 1),
            space={"norm": "none", "learning_rate": 0.1},
            trials=1,
            folds=1,
            max_epochs=10,
            loader_workers=1,
            ray=cluster.address,
        )
    finally:
        cluster.shutdown()
    assert study.test().f1 > 0.8

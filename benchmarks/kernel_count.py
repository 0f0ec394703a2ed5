"""Count what limits the built-in network on a GPU, without one: a step's kernels, and a study's sequential epochs."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch._inductor
from torch._inductor.scheduler import NopKernelSchedulerNode

import sealtune
from direct import make_table_learner
from harness import create_sandbox, run_parts
from sealtune_objectives.mlp.step import GPU_OPTIONS, collect_tensors, trace_step
from sealtune_objectives.planning import ExecutionPlan


def report_kernels(nodes: list[Any]) -> None:
    print(f"{sum(not isinstance(node, NopKernelSchedulerNode) for node in nodes)} kernels and matrix products")
    raise SystemExit  # the next stage would need Triton


def count_kernels(data: Path) -> None:
    """Inductor fuses alike on any device."""
    frame = pd.read_csv(data / "tables" / "online_shoppers.csv")
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("sealtune_objectives.mlp.inputs._MAX_TABULATED_BYTES", 0),  # as on a GPU
    ):
        start_trainer = make_table_learner(frame, "Revenue", 5, Path(directory)).make_trainer_factory()
        networks = start_trainer(ExecutionPlan("cpu", 60, bfloat16=True), 0)._networks
        step = networks.bind_step(networks.slots)
        options = {"cpu_backend": "triton", "fx_graph_cache": False, "_post_fusion_custom_pass": report_kernels}
        torch._inductor.compile(trace_step(step), collect_tensors(step.keywords), options=GPU_OPTIONS | options)


def count_sequential_epochs(data: Path) -> None:
    sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))
    from fake_gpu import FakeGpuWorker

    worker, path = FakeGpuWorker(), data.absolute() / "tables" / "online_shoppers.csv"
    with (
        create_sandbox() as sandbox,
        contextlib.chdir(sandbox.directory),
        mock.patch.dict(os.environ, sandbox.build_environment(), clear=True),
        mock.patch("sealtune.execution.local_cluster.WorkerProcess", return_value=worker),
    ):
        sealtune.tune(path, target="Revenue", device="cuda", baselines=False, quiet=True)
    print(f"{worker.sequential_epochs} sequential epochs for {worker.job_count} networks (target: at most 64)")


if __name__ == "__main__":
    run_parts(__doc__, {"epochs": count_sequential_epochs, "kernels": count_kernels})

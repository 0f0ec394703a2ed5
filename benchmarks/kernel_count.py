"""Count the kernels of the built-in network's compiled step. Inductor fuses alike on any device."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch._inductor
from torch._inductor.scheduler import NopKernelSchedulerNode

from direct import make_table_learner
from harness import run_parts
from sealtune_objectives.mlp.step import GPU_OPTIONS, collect_tensors, trace_step
from sealtune_objectives.planning import ExecutionPlan


def report_kernels(nodes: list[Any]) -> None:
    print(f"{sum(not isinstance(node, NopKernelSchedulerNode) for node in nodes)} kernels and matrix products")
    raise SystemExit  # the next stage would need Triton


def count_kernels(data: Path) -> None:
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


if __name__ == "__main__":
    run_parts(__doc__, {"kernels": count_kernels})

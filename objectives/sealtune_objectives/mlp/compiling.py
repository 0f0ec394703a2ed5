"""Speeds up the step on a GPU: Inductor fuses its kernels, and a CUDA graph replays them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from sealtune_objectives.mlp.step import collect_tensors
from sealtune_objectives.training.curves import map_tensors
from sealtune_objectives.user_errors import get_first_line

GPU_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    # Recomputing an activation is cheaper than writing it out and reading it back.
    "realize_reads_threshold": 20,
    "realize_opcount_threshold": 200,
    "realize_acc_reads_threshold": 40,
    "deterministic": True,  # otherwise the settings of a reduction, and so its rounding, are chosen by timing
    "force_pointwise_cat": True,  # one launch, and not one for each part
}


class CompilationError(Exception):
    """Triton or a compiler is missing or does not work, or the cache cannot be written."""


def trace_step(call: partial[None]) -> GraphModule:
    """Trace a call that has only keyword arguments. The graph takes its tensors, and all else becomes constant."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def call_with_tensors(*tensors: Tensor) -> tuple[()]:
        remaining = iter(tensors)
        call.func(**map_tensors(lambda _: next(remaining), call.keywords))
        return ()

    return make_fx(call_with_tensors, tracing_mode="fake")(*collect_tensors(call.keywords))


def compile_for_gpu(call: partial[None]) -> Callable[[], object]:
    """Compile `call` with Inductor. The result stays bound to the call's tensors, which only change in place."""
    from torch._dynamo.exc import ShortenTraceback  # the base class of backend failures, including a missing Triton
    from torch._inductor import compile as compile_graph

    tensors = collect_tensors(call.keywords)
    try:
        compiled: Any = compile_graph(trace_step(call), list(tensors), options=GPU_OPTIONS)
        compiled(*tensors)
    except (ShortenTraceback, OSError) as error:
        raise CompilationError(get_first_line(error) or type(error).__name__) from error
    return partial(compiled, *tensors)


def capture_cuda_graph(step: Callable[[], object], rewind: Callable[[], object]) -> Callable[[], object]:
    """Capture `step` on the current device. `rewind` resets the batch index, since an epoch may have one batch."""
    # cuBLAS must be initialized before the capture, and not on the default stream.
    warmup_stream = torch.cuda.Stream()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        for _ in range(3):
            rewind()
            step()
    torch.cuda.current_stream().wait_stream(warmup_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay

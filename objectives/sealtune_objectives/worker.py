"""The code of a worker, which is a local process or a Ray actor.

The driver imports this module too, so torch is imported only inside functions.
"""

import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from sealtune_objectives.channel import Channel, active_channel
from sealtune_objectives.learner import EpochReport, FoldResult, Job, Trainer, TrainerFactory
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.user_errors import get_first_line, is_raised_in_user_code, serialize_exception

WORKER_ENVIRONMENT = {
    # One thread per worker: small matrix products gain nothing from more, and reductions stay deterministic.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc returns each large activation to the OS, and page-faults it in again in the next step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "TORCHINDUCTOR_COMPILE_THREADS": "2",  # each worker has its own pool
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # hardware queues; with the default of 8, streams wait for each other
}
_MIN_FREE_GPU_BYTES = 1 << 30


class Worker:
    _trainer: Trainer

    def __init__(self) -> None:
        self.channel = Channel()

    def list_devices(self, setting: str = "auto") -> list[DeviceInfo]:
        """Return the CPU, followed by each GPU that the `device` setting allows. Probing one opens a context."""
        import torch

        cpu = DeviceInfo("cpu", bool(torch.cpu.get_capabilities().get("avx512_bf16")), can_compile=False)
        return [cpu, *iter_gpus(setting)]

    def preload_imports(self, has_optimizer: bool = True) -> None:
        """Import torch, and with `has_optimizer` also `torch._dynamo`, which is slow and which its optimizers need."""
        importlib.import_module("torch._dynamo" if has_optimizer else "torch")

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def load(self, make_trainer: TrainerFactory, plan: ExecutionPlan, seed: int) -> ExecutionPlan:
        """Create the trainer, and return its plan, which may be a fallback from `plan`."""
        configure_torch(plan.device)
        self._trainer = make_trainer(plan, seed)
        return self._trainer.plan

    def advance(self, jobs: list[Job], epochs: int, cancelled: Collection[int]) -> list[EpochReport | FoldResult]:
        """Train one round, one epoch at a time, so that the channel has each report before the next epoch starts."""
        token = active_channel.set(self.channel)
        try:
            for epoch in range(epochs):
                for event in self._trainer.advance(jobs if epoch == 0 else [], 1, cancelled):
                    self.channel.add_event(event)
        finally:
            active_channel.reset(token)
        return self.channel.end_round()

    # Other threads call the next two methods during a round.
    def wait_for_reports(self) -> list[EpochReport]:
        return self.channel.wait_for_reports()

    def cancel_trials(self, trials: set[int]) -> None:
        self.channel.cancelled_trials.update(trials)


def configure_torch(device: str) -> None:
    import torch

    torch.set_flush_denormal(True)  # weight decay makes unused weights denormal, which slows arithmetic
    if device != "cpu":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True


def iter_gpus(setting: str) -> Iterator[DeviceInfo]:
    """Probe and yield each GPU that the `device` setting allows."""
    import torch

    gpu_count = torch.cuda.device_count() if setting != "cpu" and torch.cuda.is_available() else 0
    gpus = (f"cuda:{index}" for index in range(gpu_count))
    return (probe_gpu(gpu) for gpu in gpus if setting in ("auto", "cuda", gpu))


def find_usable_gpu(setting: str) -> str | None:
    """Return the first GPU that works. Probing opens a context, so the GPUs after it are not probed."""
    return next((gpu.device for gpu in iter_gpus(setting) if not gpu.error_message), None)


def probe_gpu(device: str) -> DeviceInfo:
    """Run a kernel on `device`, because torch also lists unsupported GPUs and GPUs that are out of memory."""
    import torch

    try:
        torch.ones(2, device=device).sum().item()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        has_bfloat16 = torch.cuda.get_device_properties(device).major >= 8
    except (RuntimeError, AssertionError) as error:
        return DeviceInfo(device, False, False, error_message=get_first_line(error))
    error_message = f"only {free_bytes >> 20} MB of its memory are free" if free_bytes < _MIN_FREE_GPU_BYTES else None
    # Triton support is not probed: if it is missing, compilation fails and reports the reason.
    return DeviceInfo(device, has_bfloat16, can_compile=True, memory_bytes=free_bytes, error_message=error_message)


def serve_requests() -> None:
    """Read the driver's requests from stdin, and write the responses to stdout in the same order.

    A request is pickled bytes, and a response is a pair. Between them travel sets of cancelled trials, and lists of
    reports.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # a job scheduler signals every process
        signal.signal(signal_number, signal.SIG_IGN)  # the driver terminates its workers
    gc.set_threshold(200_000)  # makes importing torch a third faster
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect the output of user code to stderr
    requests = queue.SimpleQueue[bytes]()
    worker = Worker()
    write_lock = threading.Lock()

    def write_message(message: bytes) -> None:
        with write_lock, suppress(BrokenPipeError):
            responses.write(message)
            responses.flush()

    def read_requests() -> None:
        try:
            while True:
                message = pickle.load(sys.stdin.buffer)
                if isinstance(message, set):
                    worker.cancel_trials(message)
                else:
                    requests.put(message)
        finally:
            os._exit(0)  # the driver has exited, so stop even in the middle of an epoch

    def forward_reports() -> None:
        while True:
            write_message(pickle.dumps(worker.wait_for_reports()))

    for target in (read_requests, forward_reports):
        threading.Thread(target=target, daemon=True).start()
    while True:
        try:
            method, arguments = pickle.loads(requests.get())
            response = pickle.dumps((getattr(worker, method)(*arguments), None))
        except Exception as error:
            is_user_error = isinstance(error, LearnerError) or is_raised_in_user_code(error)
            user_error = serialize_exception(error) if is_user_error else None
            response = pickle.dumps((None, (f"{type(error).__name__}: {error}", traceback.format_exc(), user_error)))
        write_message(response)


if __name__ == "__main__":
    serve_requests()

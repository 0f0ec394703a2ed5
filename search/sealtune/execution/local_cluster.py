"""Workers on this machine: child processes, or the calling thread, where a debugger can stop in the user's code."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import joblib

from sealtune.errors import InputError
from sealtune.execution.cluster import Cluster, WorkerHandle
from sealtune.execution.process import WorkerProcess
from sealtune_objectives.channel import ReportListener
from sealtune_objectives.learner import TrainerFactory
from sealtune_objectives.planning import (
    DeviceInfo,
    WorkloadEstimate,
    choose_cpu_worker_count,
    choose_devices,
    choose_gpu_worker_count,
)
from sealtune_objectives.training.sequential import preserve_random_state
from sealtune_objectives.worker import Worker


class LocalCluster:
    def __init__(self, device: str, worker_count: int | None, has_user_network: bool = False) -> None:
        """`worker_count` None follows from the workload, and 0 trains in the calling process."""
        self.device = device
        self._worker_count = 1 if worker_count == 0 else worker_count
        # Started immediately, so that it imports torch while the driver reads the data.
        self._workers: list[WorkerHandle] = [InProcessWorker() if worker_count == 0 else WorkerProcess()]
        self._devices = self._workers[0].call("list_devices", device)
        if (self._worker_count or joblib.cpu_count()) > 1:
            # The second worker imports torch after the first, so that the driver keeps a core of its own.
            second_worker = WorkerProcess()
            self._workers.append(second_worker)
            self._devices.add_done_callback(lambda _: second_worker.call("preload_imports", has_user_network))
        if has_user_network:
            self._workers[0].call("preload_imports")
        self._idle_workers = self._workers[::-1]

    def check_device(self) -> None:
        if self.device.startswith("cuda"):
            self._find_requested_devices()

    def get_probe_worker(self) -> WorkerHandle:
        return self._workers[0]

    def allocate_devices(self, workload: WorkloadEstimate, log_info: Callable[[str], None]) -> list[DeviceInfo]:
        core_count = joblib.cpu_count()
        if self.device == "auto":
            devices, messages = choose_devices(self._devices.result(), workload, core_count)
            for message in messages:
                log_info(message)
        else:
            devices = self._find_requested_devices()
        if devices[0].device == "cpu":
            default_count = choose_cpu_worker_count(workload.seconds, workload.width, core_count)
        else:
            default_count = choose_gpu_worker_count(workload, devices, core_count)
        worker_count = min(self._worker_count or default_count, workload.width)
        return [devices[index % len(devices)] for index in range(worker_count)]

    def start_worker(self) -> WorkerHandle:
        return self._idle_workers.pop() if self._idle_workers else self.restart_worker()

    def restart_worker(self) -> WorkerHandle:
        self._workers.append(WorkerProcess())
        return self._workers[-1]

    def share_trainer_factory(self, factory: TrainerFactory) -> Any:
        return factory  # its large arrays are memory-mapped, and are pickled as file names

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _find_requested_devices(self) -> list[DeviceInfo]:
        devices: list[DeviceInfo] = self._devices.result()
        cpu, *requested = devices
        if self.device == "cpu":
            return [cpu]
        if not requested:
            raise InputError(
                f"`device={self.device!r}` was requested, but torch sees no such CUDA device. Set `device='cpu'` or "
                f"`device='auto'`."
            )
        for gpu in requested:
            if gpu.error_message:
                raise InputError(f"{gpu.device} cannot be used: {gpu.error_message}. Choose another `device`.")
        return requested


class InProcessWorker:
    """Trains with one thread, as a worker process does. `close` restores the global state that training changes."""

    is_in_process = True

    def __init__(self) -> None:
        import torch

        self._worker = Worker()
        self._cleanup = cleanup = ExitStack()
        cleanup.enter_context(preserve_random_state())
        if torch.cuda.is_initialized():
            cleanup.callback(torch.cuda.set_device, torch.cuda.current_device())
        cleanup.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        flushes_denormals = bool(torch.tensor(1e-40, dtype=torch.float32, device="cpu") * 2 == 0)  # there is no getter
        cleanup.callback(torch.set_flush_denormal, flushes_denormals)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future = _DeferredFuture(partial(getattr(self._worker, method), *arguments))
        if method != "advance":  # otherwise a finished fold would not be stored until the queued rounds had run
            future.result()
        return future

    def set_report_listener(self, listener: ReportListener) -> None:
        self._worker.channel.listener = listener

    def cancel_trials(self, trials: set[int]) -> None:
        self._worker.cancel_trials(trials)

    def close(self) -> None:
        self._cleanup.close()


class _DeferredFuture(Future[Any]):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self._function = function

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._function())
        return super().result()


def open_cluster(device: str, worker_count: int | None, ray_address: str | None, has_user_network: bool) -> Cluster:
    if ray_address is None:
        return LocalCluster(device, worker_count, has_user_network)
    try:
        from sealtune.execution.ray_cluster import RayCluster
    except ModuleNotFoundError:
        raise InputError("`ray` requires the Ray package. Install sealtune with its ray extra.") from None
    return RayCluster(ray_address, device, worker_count)

"""Workers on this machine."""

from collections.abc import Callable
from typing import Any

import joblib

from sealtune.errors import InputError
from sealtune.execution.cluster import WorkerHandle
from sealtune.execution.in_process import InProcessWorker
from sealtune.execution.process import WorkerProcess
from sealtune_objectives.learner import TrainerFactory
from sealtune_objectives.planning import (
    DeviceInfo,
    WorkloadEstimate,
    choose_cpu_worker_count,
    choose_devices,
    choose_gpu_worker_count,
)


class LocalCluster:
    def __init__(self, device: str, worker_count: int | None, has_user_network: bool = False) -> None:
        """`worker_count` None follows from the workload, and 0 trains in the calling process."""
        self.device = device
        self._worker_count = 1 if worker_count == 0 else worker_count
        # Started immediately, so that it imports torch while the driver reads the data.
        self._workers: list[WorkerHandle] = [InProcessWorker() if worker_count == 0 else WorkerProcess()]
        self._devices = self._workers[0].call("list_devices")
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
        if self._idle_workers:
            return self._idle_workers.pop()
        self._workers.append(WorkerProcess())
        return self._workers[-1]

    def restart_worker(self) -> WorkerHandle:
        return self.start_worker()

    def share_trainer_factory(self, factory: TrainerFactory) -> Any:
        return factory  # its large arrays are memory-mapped, and are pickled as file names

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _find_requested_devices(self) -> list[DeviceInfo]:
        cpu, *gpus = self._devices.result()
        if self.device == "cpu":
            return [cpu]
        requested = [gpu for gpu in gpus if self.device in ("cuda", gpu.device)]
        if not requested:
            available = ", ".join(gpu.device for gpu in gpus) or "no CUDA device"
            raise InputError(
                f"`device={self.device!r}` was requested, but torch sees {available}. Set `device='cpu'` or "
                f"`device='auto'`."
            )
        for gpu in requested:
            if gpu.error_message:
                raise InputError(f"{gpu.device} cannot be used: {gpu.error_message}. Choose another `device`.")
        return requested

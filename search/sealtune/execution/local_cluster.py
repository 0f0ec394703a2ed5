"""Workers on this machine: child processes, or the calling thread, where a debugger can stop in the user's code."""

import io
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import joblib

from sealtune.errors import InputError
from sealtune.execution.cluster import Cluster, WorkerFailedError, WorkerHandle, WorkerLostError
from sealtune_objectives.channel import ReportListener
from sealtune_objectives.learner import TrainerFactory
from sealtune_objectives.planning import (
    DeviceInfo,
    WorkloadEstimate,
    choose_cpu_worker_count,
    choose_devices,
    choose_gpu_worker_count,
)
from sealtune_objectives.serialization.user_code import is_importable, reduce_mapped_array
from sealtune_objectives.training.sequential import preserve_random_state
from sealtune_objectives.user_errors import WorkerTraceback
from sealtune_objectives.worker import WORKER_ENVIRONMENT, Worker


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


class WorkerProcess:
    """A worker in a child process.

    A process pool does not fit: the standard library's pools re-import the user's script, and loky restarts a worker
    whose memory grows, which would discard the networks that it is training.
    """

    is_in_process = False

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sealtune_objectives.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | WORKER_ENVIRONMENT
            | {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)},
            start_new_session=True,  # only the driver receives Ctrl-C
        )
        self._pending_futures: deque[Future[Any]] = deque()
        self._lock = threading.RLock()
        self._is_lost = False
        self._listener: ReportListener = lambda _: None
        threading.Thread(target=self._read_responses, daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        request = serialize_request((method, arguments))
        future = Future[Any]()
        with self._lock:
            if self._is_lost:
                future.set_exception(WorkerLostError())
                return future
            self._pending_futures.append(future)
            self._send_message(request)
        return future

    def set_report_listener(self, listener: ReportListener) -> None:
        self._listener = listener

    def cancel_trials(self, trials: set[int]) -> None:
        self._send_message(trials)

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def _send_message(self, message: bytes | set[int]) -> None:
        assert self._process.stdin
        # `_read_responses` detects an exit and fails the pending futures. A closed pipe raises `ValueError`.
        with self._lock, suppress(BrokenPipeError, ValueError):
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _read_responses(self) -> None:
        assert self._process.stdout
        with suppress(EOFError, pickle.UnpicklingError), self._process.stdout as responses:
            while True:
                message = pickle.load(responses)
                if isinstance(message, list):
                    self._listener(message)
                    continue
                result, failure = message
                future = self._pending_futures.popleft()
                if failure:
                    future.set_exception(_recreate_exception(*failure))
                else:
                    future.set_result(result)
        with self._lock:
            self._is_lost = True
            for future in self._pending_futures:
                future.set_exception(WorkerLostError())


def _recreate_exception(message: str, traceback_text: str, user_error: bytes | None) -> Exception:
    """Return the exception of the user's code if there is one that can be unpickled, or else a `WorkerFailedError`."""
    error: Exception = WorkerFailedError(message)
    if user_error:
        with suppress(Exception):
            error = pickle.loads(user_error)()
    error.__cause__ = WorkerTraceback(f"\n{traceback_text}")
    return error


def serialize_request(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            _pickle_by_value_if_unimportable(value.__module__)
        return reduce_mapped_array(value) or super().reducer_override(value)


@cache
def _pickle_by_value_if_unimportable(name: str) -> None:
    """Pickle module `name` by value if it was loaded from a path, as by a test runner, and cannot be imported."""
    module = sys.modules.get(name)
    if getattr(module, "__file__", None) and name != "__main__" and not is_importable(name):
        cloudpickle.register_pickle_by_value(module)

"""The interface to workers, wherever they run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from sealtune.errors import SealtuneError
from sealtune_objectives.channel import ReportListener
from sealtune_objectives.learner import Runner, TrainerFactory
from sealtune_objectives.planning import DeviceInfo, WorkloadEstimate


class WorkerLostError(SealtuneError):
    def __init__(self) -> None:
        super().__init__("A worker process exited, usually because it ran out of memory. Run the same command again.")


class WorkerFailedError(SealtuneError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"A worker raised an exception. Completed trials are saved.\n{cause}")


class WorkerHandle(Protocol):
    is_in_process: bool
    """Whether it trains in the caller's thread. It then runs `advance` only when the result is requested."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of `Worker`. Calls run in order, so they can be queued. Fails with `WorkerLostError`."""

    def set_report_listener(self, listener: ReportListener) -> None:
        """Pass reports to `listener`, in any thread, while their round is in progress. The round returns them too."""

    def cancel_trials(self, trials: set[int]) -> None:
        """Stop the fit functions of `trials` at their next report, ahead of the queued calls."""

    def close(self) -> None: ...


class Cluster(Protocol):
    device: str
    """The user's `device` setting."""

    def check_device(self) -> None:
        """Raise `InputError` if `device` is not available."""

    def get_probe_worker(self) -> WorkerHandle:
        """Return a worker for the checks that run before the search."""

    def allocate_devices(self, workload: WorkloadEstimate, log_info: Callable[[str], None]) -> list[DeviceInfo]:
        """Return one device for each worker to start, and log the reason for each GPU that is not used."""

    def start_worker(self) -> WorkerHandle: ...

    def restart_worker(self) -> WorkerHandle | None:
        """Return a replacement for a worker that exited, or None if the cluster has no capacity for one."""

    def share_trainer_factory(self, factory: TrainerFactory) -> Any:
        """Return the value to pass to `Worker.load` as `factory`."""

    def close(self) -> None: ...


def make_runner(worker: WorkerHandle) -> Runner:
    return lambda function, *arguments: worker.call("run", function, *arguments).result()

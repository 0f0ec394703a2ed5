"""Workers as Ray actors. They are sent development rows and jobs, and nothing else."""

import copy
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sealtune.errors import InputError, SealtuneError
from sealtune.execution.cluster import WorkerHandle, WorkerLostError
from sealtune_objectives.channel import ReportListener
from sealtune_objectives.learner import TrainerFactory
from sealtune_objectives.planning import DeviceInfo, WorkloadEstimate
from sealtune_objectives.user_errors import WorkerTraceback
from sealtune_objectives.worker import WORKER_ENVIRONMENT, Worker

_USAGE_STATS_VARIABLE = "RAY_USAGE_STATS_ENABLED"
_CHANNEL_GROUP = "channel"  # its threads serve calls while the default group trains
_NOTICE_DELAY_SECONDS = 10
_PLACEMENT_TIMEOUT_SECONDS = 30


class RayCluster:
    def __init__(self, address: str, device: str, worker_count: int | None) -> None:
        self.device = device
        self._worker_count = worker_count
        self._connection = ExitStack() if ray.is_initialized() else _connect(address)
        has_gpus = ray.cluster_resources().get("GPU", 0) >= 1
        self._resource = "GPU" if has_gpus and device != "cpu" else "CPU"
        self._capacity = int(ray.cluster_resources().get(self._resource, 0))
        self._actors: list[_Actor] = []
        self._idle_actors: list[_Actor] = []

    def check_device(self) -> None:
        device = self.device
        worker_count = self._worker_count or 1
        if device.startswith("cuda") and (self._resource, device) != ("GPU", "cuda"):
            raise InputError(
                f"With `ray`, `device` must be 'auto', 'cpu', or 'cuda' if the cluster has GPUs, got {device!r}."
            )
        if worker_count > self._capacity:
            raise InputError(
                f"The Ray cluster has {self._capacity} {self._resource}s, but {worker_count} workers need one each. "
                f"Reduce `workers`, or add nodes."
            )
        self._probe_device()

    def get_probe_worker(self) -> WorkerHandle:
        if not self._idle_actors:
            self._idle_actors = self._start_actors(1)
        if not self._idle_actors:
            raise SealtuneError(
                f"No {self._resource} of the Ray cluster became available within {_PLACEMENT_TIMEOUT_SECONDS} seconds. "
                f"Run the same command again when one is."
            )
        return self._idle_actors[0]

    def allocate_devices(self, workload: WorkloadEstimate, log_info: Callable[[str], None]) -> list[DeviceInfo]:
        device = self._probe_device()
        available_count = 1 + int(ray.available_resources().get(self._resource, 0))  # the probe worker holds one
        worker_count = min(self._worker_count or min(available_count, self._capacity), workload.width)
        self._idle_actors += self._start_actors(worker_count - len(self._idle_actors))
        return [device] * len(self._idle_actors)

    def start_worker(self) -> WorkerHandle:
        return self._idle_actors.pop()

    def restart_worker(self) -> WorkerHandle | None:
        return next(iter(self._start_actors(1)), None)

    def share_trainer_factory(self, factory: TrainerFactory) -> Any:
        return ray.put(factory)  # the object store holds one copy per node

    def close(self) -> None:
        while self._actors:
            self._actors.pop().close()
        self._connection.close()

    def _probe_device(self) -> DeviceInfo:
        cpu, *gpus = self.get_probe_worker().call("list_devices", self.device).result()
        if self._resource == "GPU" and not gpus and self.device == "cuda":
            raise InputError("`device='cuda'` was requested, but torch sees no CUDA device on the Ray GPU nodes.")
        device: DeviceInfo = gpus[0] if gpus and self._resource == "GPU" else cpu
        return device

    def _start_actors(self, count: int) -> list["_Actor"]:
        """Start `count` actors, and return those scheduled before the timeout. Ray would leave the rest pending."""
        actors = [_Actor(self._resource) for _ in range(count)]
        self._actors += actors
        futures = [actor.call("run", int) for actor in actors]  # completes once the actor is running
        if wait(futures, _NOTICE_DELAY_SECONDS).not_done:
            print(f"Waiting for a free {self._resource} on the Ray cluster.", file=sys.stderr, flush=True)
            wait(futures, _PLACEMENT_TIMEOUT_SECONDS - _NOTICE_DELAY_SECONDS)
        running = [actor for actor, future in zip(actors, futures, strict=True) if future.done()]
        for actor in set(actors) - set(running):
            actor.close()
        return running


def relay_to_driver(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function that actors can call on any node, and that runs `function` on the node of the driver."""
    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote_function: Any = ray.remote(lambda argument: function(argument))
    task = remote_function.options(num_cpus=0, scheduling_strategy=strategy)
    return lambda argument: copy.deepcopy(ray.get(task.remote(argument)))  # Ray's own arrays are read-only


def _connect(address: str) -> ExitStack:
    """Connect to Ray. Closing the result disconnects, and restores the log level and the environment."""
    with ExitStack() as stack:
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        if _USAGE_STATS_VARIABLE not in os.environ:
            os.environ[_USAGE_STATS_VARIABLE] = "0"
            stack.callback(os.environ.pop, _USAGE_STATS_VARIABLE, None)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot connect to a Ray cluster at {address}: {error}") from None
        stack.callback(ray.shutdown)
        return stack.pop_all()


class _Actor:
    is_in_process = False

    def __init__(self, resource: str) -> None:
        resources = {"num_cpus": 0, "num_gpus": 1} if resource == "GPU" else {"num_cpus": 1}
        options: dict[str, Any] = {"concurrency_groups": {_CHANNEL_GROUP: 2}}  # Missing from Ray's typed overloads.
        actor_class = ray.remote(**options)(Worker)
        self._actor: Any = actor_class.options(**resources, runtime_env={"env_vars": WORKER_ENVIRONMENT}).remote()
        self._is_closed = False

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call `method`, translating Ray's exceptions to those of a local worker."""
        future = Future[Any]()

        def forward_result(remote: Future[Any]) -> None:
            error = remote.exception()
            if isinstance(error, ray.exceptions.RayTaskError):
                error.cause.__cause__ = WorkerTraceback(f"\n{error.traceback_str}")
                future.set_exception(error.cause)
            elif error:  # the node failed, or Ray's memory monitor killed the actor
                future.set_exception(WorkerLostError())
            else:
                future.set_result(remote.result())

        getattr(self._actor, method).remote(*arguments).future().add_done_callback(forward_result)
        return future

    def set_report_listener(self, listener: ReportListener) -> None:
        wait_for_reports = self._actor.wait_for_reports.options(concurrency_group=_CHANNEL_GROUP)

        def forward_reports(remote: Future[Any]) -> None:
            if not self._is_closed and not remote.exception():  # a pending round detects the loss of the actor
                listener(remote.result())
                wait_for_reports.remote().future().add_done_callback(forward_reports)

        wait_for_reports.remote().future().add_done_callback(forward_reports)

    def cancel_trials(self, trials: set[int]) -> None:
        self._actor.cancel_trials.options(concurrency_group=_CHANNEL_GROUP).remote(trials)

    def close(self) -> None:
        self._is_closed = True
        ray.kill(self._actor)

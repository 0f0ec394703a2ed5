"""The choice of devices and worker counts for a study.

A plan depends only on the hardware and the size of the workload, never on a timing or the state of a cache, so the same
command always computes the same numbers.
"""

import math
from dataclasses import dataclass, replace

_MIN_SECONDS_PER_CPU_WORKER = 2
# CUDA initialization takes seconds, and another GPU helps only if each has minutes of single-core work.
_MIN_SECONDS_PER_GPU_WORKER, _SECONDS_PER_EXTRA_GPU = 10, 600
_BYTES_PER_GPU_WORKER = 4 << 30
_TARGET_ROUND_SECONDS, _MAX_EPOCHS_PER_ROUND = 0.05, 4


@dataclass(frozen=True)
class DeviceInfo:
    """The device of one worker: a CPU core, or a GPU with `memory_bytes` of free memory."""

    device: str
    has_bfloat16: bool
    can_compile: bool
    memory_bytes: int = 0
    error_message: str | None = None
    """The reason why the device is unusable, or None if it is usable."""


@dataclass(frozen=True)
class ExecutionPlan:
    """The execution settings of one worker."""

    device: str
    slots: int
    """The number of jobs that train concurrently."""
    compiled: bool = False
    bfloat16: bool = False
    epochs_per_round: int = 1
    """The number of epochs trained per request from the driver."""
    fallback_reason: str | None = None
    """The reason why the worker fell back to a slower plan, or None if it did not."""
    trains_whole_jobs: bool = False
    """Whether a round lasts a whole job, because the job's code cannot pause between epochs."""
    logs_to_mlflow: bool = False
    """Whether each job needs the run of its trial."""
    has_resident_rows: bool = False
    """Whether a user's network reads its rows from the memory of `device`."""
    cuda_graphs: bool = False
    """Whether a user's network trains in `slots` concurrent CUDA graphs."""

    def without_graphs(self, cause: str) -> "ExecutionPlan":
        return replace(self, slots=1, cuda_graphs=False, fallback_reason=f"CUDA graphs cannot be used: {cause}")


@dataclass(frozen=True)
class WorkloadEstimate:
    seconds: float
    """The estimated training time on one CPU core."""
    width: int
    """The maximum number of jobs that the search can run concurrently."""
    workers_per_gpu: int
    """The number of workers that saturate one GPU, or 0 if the model cannot use a GPU."""


def choose_devices(
    devices: list[DeviceInfo], workload: WorkloadEstimate, cores: int
) -> tuple[list[DeviceInfo], list[str]]:
    """Return the devices to use for `workload`, and notices that explain why any GPU is skipped.

    `devices` lists the CPU first, followed by the GPUs.
    """
    cpu, *gpus = devices
    notices = [f"Skipping {gpu.device}: {gpu.error_message}." for gpu in gpus if gpu.error_message]
    usable = [gpu for gpu in gpus if not gpu.error_message]
    if not workload.workers_per_gpu:
        n_gpus, reason = 0, "this model trains on the CPU"
    elif workload.seconds / min(cores, workload.width) < _MIN_SECONDS_PER_GPU_WORKER:
        n_gpus, reason = 0, "the workload is too small to benefit from a GPU"
    else:
        n_gpus, reason = math.ceil(workload.seconds / _SECONDS_PER_EXTRA_GPU), "the workload is too small for more GPUs"
    if unused := ", ".join(gpu.device for gpu in usable[n_gpus:]):
        notices.append(f"Skipping {unused}: {reason}. Set `device='cuda'` to use every GPU.")
    return usable[:n_gpus] or [cpu], notices


def choose_cpu_worker_count(seconds: float, width: int, cores: int) -> int:
    """Return the worker count for `seconds` of single-core work with at most `width` concurrent jobs."""
    return max(1, min(cores, width, int(seconds / _MIN_SECONDS_PER_CPU_WORKER)))


def choose_gpu_worker_count(workload: WorkloadEstimate, gpus: list[DeviceInfo], cores: int) -> int:
    """Return the total worker count for `gpus`.

    Workers that share a GPU each need a CPU core, GPU memory, and enough work to amortize CUDA initialization.
    """
    memory_limit = min(gpu.memory_bytes for gpu in gpus) // _BYTES_PER_GPU_WORKER
    workload_limit = int(workload.seconds / _MIN_SECONDS_PER_GPU_WORKER) // len(gpus)
    return len(gpus) * max(1, min(workload.workers_per_gpu, cores // len(gpus), memory_limit, workload_limit))


def choose_epochs_per_round(epoch_seconds: float) -> int:
    """Return an epoch count that amortizes the request overhead without leaving free slots idle for long."""
    return min(max(round(_TARGET_ROUND_SECONDS / epoch_seconds), 1), _MAX_EPOCHS_PER_ROUND)

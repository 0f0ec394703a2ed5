from dataclasses import replace

import numpy as np
import pytest

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.learner import plan_execution
from sealtune_objectives.planning import (
    DeviceInfo,
    WorkloadEstimate,
    choose_cpu_worker_count,
    choose_devices,
    choose_epochs_per_round,
    choose_gpu_worker_count,
)
from sealtune_objectives.problem import Fold, TrainingConfig
from sealtune_objectives.worker import probe_gpu

CPU = DeviceInfo("cpu", has_bfloat16=True, can_compile=True)


def make_problem(n_rows):
    rows = np.arange(n_rows)
    folds = tuple(Fold(rows[rows % 5 != fold_index], rows[rows % 5 == fold_index]) for fold_index in range(5))
    features = np.random.default_rng(0).random((n_rows, 10), "f4")
    problem = EncodedProblem(rows % 2, 2, rows, folds, features, None, TrainingConfig((128, 128), 256, 150))
    return problem, Basis.fit(problem)


@pytest.mark.parametrize(("seconds", "width", "cores", "expected"), [(1, 50, 8, 1), (900, 50, 8, 8), (900, 3, 8, 3)])
def test_cpu_worker_count_is_limited_by_workload_concurrency_and_cores(seconds, width, cores, expected):
    assert choose_cpu_worker_count(seconds, width, cores) == expected


@pytest.mark.parametrize(
    ("seconds", "cores", "workers_per_gpu", "gpu_count"),
    [(40, 16, 1, 0), (40, 2, 1, 1), (2000, 16, 1, 4), (2000, 2, 0, 0)],
)
def test_gpu_count_grows_with_the_workload(seconds, cores, workers_per_gpu, gpu_count):
    gpus = [DeviceInfo(f"cuda:{index}", True, True, 80 << 30) for index in range(8)]
    chosen, (notice,) = choose_devices([CPU, *gpus], WorkloadEstimate(seconds, 50, workers_per_gpu), cores)
    assert chosen == (gpus[:gpu_count] or [CPU])
    assert notice.startswith(f"Skipping cuda:{gpu_count}, ")


def test_unusable_gpu_is_skipped_with_its_error_message():
    missing_gpu = probe_gpu("cuda:99")
    assert missing_gpu.error_message
    assert choose_devices([CPU, missing_gpu], WorkloadEstimate(2000, 50, 1), 2) == (
        [CPU],
        [f"Skipping cuda:99: {missing_gpu.error_message}."],
    )


def test_no_notice_without_a_gpu():
    assert choose_devices([CPU], WorkloadEstimate(2000, 50, 1), 2) == ([CPU], [])


def test_only_short_epochs_share_a_round():
    assert choose_epochs_per_round(1e-4) > choose_epochs_per_round(10) == 1


def test_only_a_long_gpu_study_with_a_compiler_is_compiled():
    def is_compiled(device, row_count, job_count):
        return plan_execution(*make_problem(row_count), device, job_count, 50).compiled

    gpu = DeviceInfo("cuda:0", has_bfloat16=True, can_compile=True, memory_bytes=80 << 30)
    assert is_compiled(gpu, 100_000, 1000)
    assert not is_compiled(gpu, 300, 80)
    assert not is_compiled(replace(gpu, can_compile=False), 100_000, 1000)
    assert not is_compiled(CPU, 100_000, 1000)


@pytest.mark.parametrize(
    ("seconds", "workers_per_gpu", "cores", "gigabytes", "expected"),
    [(900, 4, 16, 80, 8), (900, 1, 16, 80, 2), (900, 4, 4, 80, 4), (900, 4, 16, 6, 2), (45, 4, 16, 80, 4)],
)
def test_gpu_worker_count_is_limited_by_cores_memory_and_workload(seconds, workers_per_gpu, cores, gigabytes, expected):
    gpus = [DeviceInfo(f"cuda:{index}", True, True, gigabytes << 30) for index in range(2)]
    assert choose_gpu_worker_count(WorkloadEstimate(seconds, 50, workers_per_gpu), gpus, cores) == expected


def test_bfloat16_requires_hardware_support():
    assert not plan_execution(*make_problem(10_000), DeviceInfo("cpu", False, True), 80, 50).bfloat16


def test_slot_count_is_limited_by_concurrency_and_gpu_memory():
    def get_slot_count(memory_bytes, width):
        return plan_execution(*make_problem(10_000), DeviceInfo("cuda:0", True, True, memory_bytes), 200, width).slots

    assert plan_execution(*make_problem(10_000), CPU, 80, 2).slots == 2
    assert get_slot_count(80 << 30, width=50) == 50
    assert 1 == get_slot_count(1 << 20, width=50) < get_slot_count(1 << 29, width=50) < 50

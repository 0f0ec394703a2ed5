"""Compares batched training on a GPU and on all CPU cores with a hand-tuned loop of the same network on the GPU.

    python benchmarks/gpu.py [adult.csv --target income]

Without a file it generates a small table and one of a million rows. Each trial is five networks of random params,
trained to early stopping. The sampler and MLflow are not part of the measurement.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd

from direct import DEFAULT_SPACE, make_table_learner
from plain_training import train_network
from same_network import SameNetwork
from sealtune_objectives.learner import Job, TrainerFactory
from sealtune_objectives.mlp.learner import MlpLearner
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.worker import WORKER_ENVIRONMENT, Worker

N_FOLDS = 5
CONCURRENT_TRIALS = {24: 12, 200: 50}
"""The number of concurrent trials, by the total number of trials."""


class TimeLimitError(Exception):
    pass


def generate_table(n_rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    numbers = random.normal(size=(n_rows, 20))
    risk = 2 * numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + random.logistic(size=n_rows)
    return pd.DataFrame(numbers).add_prefix("x").assign(y=risk > 3)


def sample_params(trial_count: int) -> list[dict[str, Any]]:
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    return [DEFAULT_SPACE.defaults | study.ask(DEFAULT_SPACE.distributions).params for _ in range(trial_count)]


def measure_hand_tuned_speed(network: SameNetwork, batch_size: int, jobs: list[Job], seconds: float) -> float:
    """Return epochs per second, excluding the first epoch, which also loads kernels."""
    ends = []

    def on_epoch(*_: object) -> None:
        ends.append(time.perf_counter())
        if ends[-1] - ends[0] > seconds:
            raise TimeLimitError

    with suppress(TimeLimitError):
        for job in jobs:
            train_network(
                network.make_training_state(dict(job.params)),
                network.holdout,
                batch_size,
                job.params["patience"],
                True,
                on_epoch,
            )
    return (len(ends) - 1) / (ends[-1] - ends[0])


def measure_worker_speed(
    factory: TrainerFactory, requested_plan: ExecutionPlan, jobs: list[Job], seconds: float
) -> tuple[float, float]:
    """Return epochs per second, and the start-up time in seconds."""
    started, worker = time.perf_counter(), Worker()
    plan = worker.load(factory, requested_plan, 0)
    if plan.fallback_reason:
        print(f"Running as {plan}", file=sys.stderr)
    loaded = time.perf_counter()
    new_jobs, unfinished, epochs = jobs, len(jobs), 0
    while unfinished and time.perf_counter() - loaded < seconds:
        epochs += min(unfinished, plan.slots)
        unfinished -= len(worker.advance(new_jobs, 1, ()))
        new_jobs = []
    return epochs / (time.perf_counter() - loaded), loaded - started


def measure_batched_speed(
    learner: MlpLearner, devices: list[DeviceInfo], jobs: list[Job], seconds: float
) -> tuple[float, float]:
    """Return the total speed of one worker process per device, and the longest start-up time."""
    count, width = len(devices), N_FOLDS * CONCURRENT_TRIALS[len(jobs) // N_FOLDS]
    plan = learner.plan_execution(devices[0], len(jobs) / count, -(-width // count))
    worker_arguments = [(learner.make_trainer_factory(), plan, jobs[index::count], seconds) for index in range(count)]
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(measure_worker_speed, *arguments) for arguments in worker_arguments]
    speeds, starts = zip(*(future.result() for future in futures), strict=True)
    return sum(speeds), max(starts)


def print_comparison(name: str, learner: MlpLearner, cpu: DeviceInfo, gpu: DeviceInfo, seconds: float) -> None:
    network, batch_size = (
        SameNetwork(learner, gpu.device),
        learner.run_preflight_check(Worker().run).config["batch_size"],
    )
    for n_trials in CONCURRENT_TRIALS:
        trials = sample_params(n_trials)
        jobs = [Job(trial, fold, params, fold) for trial, params in enumerate(trials) for fold in range(N_FOLDS)]
        baseline_speed = measure_hand_tuned_speed(network, batch_size, jobs, seconds)
        cpu_speed, _ = measure_batched_speed(learner, [cpu] * len(os.sched_getaffinity(0)), jobs, seconds)
        gpu_speed, startup_seconds = measure_batched_speed(learner, [gpu], jobs, seconds)
        speeds = f"{baseline_speed:.1f} | {cpu_speed:.1f} | {gpu_speed:.1f}"
        print(
            f"| {name} | {n_trials} | {speeds} | {gpu_speed / baseline_speed:.1f} | {startup_seconds:.0f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--target", default="y")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit per measurement")
    args = parser.parse_args()
    os.environ |= WORKER_ENVIRONMENT
    devices = {device.device: device for device in Worker().list_devices()}
    if args.device not in devices:
        parser.error(f"there is no device {args.device}; torch sees {', '.join(devices)}")
    if args.data:
        tables = {args.data: pd.read_csv(args.data)}
    else:
        tables = {f"{n_rows:,} rows": generate_table(n_rows) for n_rows in (10_000, 1_000_000)}
    print("| Epochs per second | Trials | Hand-tuned, GPU | All cores | GPU | Ratio | Seconds to start |")
    print("|---" * 7 + "|")
    for name, frame in tables.items():
        with tempfile.TemporaryDirectory() as directory:
            learner = make_table_learner(frame, args.target, N_FOLDS, Path(directory))
            print_comparison(name, learner, devices["cpu"], devices[args.device], args.seconds)


if __name__ == "__main__":
    main()

"""Compare the throughput of complete studies with that of loops without sealtune on the same cores."""

import os
import sys
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, Measurement, create_sandbox, print_heading, print_row, run_parts
from sealtune_objectives.worker import WORKER_ENVIRONMENT

SHOPPERS = ("online_shoppers.csv", "Revenue")
# The tutorial loop is slow, and its throughput barely depends on the number of trials.
TUTORIAL_TRIAL_DIVISOR = 40


class Workload:
    def __init__(
        self, data_directory: Path, table: tuple[str, str], trials: int, network: str, batch_size: int
    ) -> None:
        self.title, self._trials = f"{Path(table[0]).stem}, {network} at {batch_size}, {trials} trials", trials
        network_flag = "--network" if ":" in network else "--hidden"
        path, target = data_directory / "tables" / table[0], table[1]
        self._flags = (path, "--target", target, network_flag, network, "--batch-size", batch_size)
        self._tutorial_trials = trials if trials <= 10 else max(trials // TUTORIAL_TRIAL_DIVISOR, 2)

    def run_baseline(self, style: str) -> Measurement:
        is_tutorial = style == "tutorial"
        tuned_environment = {
            name: value for name, value in WORKER_ENVIRONMENT.items() if name.startswith(("MALLOC", "OMP"))
        }
        trials = self._tutorial_trials if is_tutorial else self._trials
        with create_sandbox() as sandbox:
            command = (sys.executable, BENCHMARK_DIRECTORY / "baseline.py", style, *self._flags, "--trials", trials)
            return sandbox.measure_process(*command, **({} if is_tutorial else tuned_environment))

    def run_study(self, *flags: object) -> Measurement:
        with create_sandbox() as sandbox:
            common_flags = ("--trials", self._trials, "--folds", 1, "--no-prune", "--no-baselines", "--device", "cpu")
            return sandbox.run_sealtune("tune", *self._flags, *common_flags, *flags)

    def compare_throughput(self) -> None:
        """Print one row per implementation. Each ratio is sealtune's throughput divided by that of the row."""
        styles = ["tutorial", "hand-tuned"] + ([] if "--network" in self._flags else ["same-network"])
        runs = {style: self.run_baseline(style) for style in styles}
        study = runs["sealtune"] = self.run_study()
        print_heading(self.title, "Seconds", "Epochs per second", "Epoch ratio", "Trial ratio")
        for name, run in runs.items():
            seconds = run.seconds * (self._trials / self._tutorial_trials if name == "tutorial" else 1)
            ratios = study.epochs_per_second / run.epochs_per_second, seconds / study.seconds
            print_row(name, f"{seconds:.0f}", *(f"{value:.1f}" for value in (run.epochs_per_second, *ratios)))


def benchmark_workers(data_directory: Path) -> None:
    workload = Workload(data_directory, SHOPPERS, 200, "96,64", 256)
    cores, throughputs = os.sched_getaffinity(0), {1: 0.0, 2: 0.0}
    for workers in (2, 1, 1, 2):  # this order cancels a linear drift in machine speed
        os.sched_setaffinity(0, sorted(cores)[:workers])
        throughputs[workers] += workload.run_study("--workers", workers).epochs_per_second / 2
    os.sched_setaffinity(0, cores)
    one_worker, two_workers = throughputs.values()
    print(f"\nEpochs per second: {one_worker:.0f} with one worker on one core, {two_workers:.0f} with two workers.")
    print(f"Speedup: {two_workers / one_worker:.2f}")


if __name__ == "__main__":
    parts = {
        "small": lambda root: Workload(root, SHOPPERS, 200, "64,64", 128).compare_throughput(),
        "default": lambda root: Workload(root, SHOPPERS, 200, "96,64", 256).compare_throughput(),
        "large": lambda root: Workload(root, ("adult.csv", "income"), 40, "256,256", 256).compare_throughput(),
        "short": lambda root: Workload(root, ("credit_g.csv", "class"), 10, "128,128", 128).compare_throughput(),
        "own": lambda root: Workload(root, SHOPPERS, 40, "networks:build_network", 256).compare_throughput(),
        "workers": benchmark_workers,
    }
    run_parts(__doc__, parts)

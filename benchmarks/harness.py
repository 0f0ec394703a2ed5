"""Run processes in a temporary workspace with a temporary ledger, and print Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import psutil

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
SEALTUNE_COMMAND = (sys.executable, "-m", "sealtune")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    output: dict[str, Any]
    peak_bytes: int

    @property
    def epochs_per_second(self) -> float:
        return float(self.output["epochs_trained"] / self.seconds)


@dataclass(frozen=True)
class Sandbox:
    directory: Path

    def build_environment(self, **extra: str) -> dict[str, str]:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "SEALTUNE_"))}
        isolated = {"SEALTUNE_LEDGER": str(self.directory / "ledger"), "MLFLOW_DISABLE_TELEMETRY": "true"}
        paths = os.pathsep.join(filter(None, (str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH"))))
        return inherited | isolated | {"PYTHONPATH": paths} | extra

    def start_process(self, *command: object, **environment: str) -> "subprocess.Popen[str]":
        with (self.directory / "stderr.log").open("w") as log:
            return subprocess.Popen(
                list(map(str, command)),
                cwd=self.directory,
                env=self.build_environment(**environment),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def measure_process(self, *command: object, track_memory: bool = False, **environment: str) -> Measurement:
        started, peak_bytes = time.perf_counter(), 0
        process = self.start_process(*command, **environment)
        while track_memory and process.poll() is None:
            peak_bytes = max(peak_bytes, get_memory_bytes(process.pid))
            time.sleep(0.25)
        stdout, _ = process.communicate()
        seconds = time.perf_counter() - started
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{(self.directory / 'stderr.log').read_text()}")
        return Measurement(seconds, json.loads(stdout) if stdout.startswith("{") else {}, peak_bytes)

    def run_sealtune(self, *arguments: object, track_memory: bool = False, **environment: str) -> Measurement:
        return self.measure_process(*SEALTUNE_COMMAND, *arguments, "--json", track_memory=track_memory, **environment)

    def load_trials(self, study: str) -> list[optuna.trial.FrozenTrial]:
        storage = f"sqlite:///{self.directory}/.sealtune/optuna.db"
        return optuna.load_study(study_name=study, storage=storage).trials


@contextmanager
def create_sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as directory:
        yield Sandbox(Path(directory))


def get_memory_bytes(pid: int) -> int:
    """Return the memory of process `pid` and its descendants, counting shared pages once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def run_parts(description: str | None, parts: dict[str, Callable[[Path], None]]) -> None:
    """Parse the data directory and the part names from the command line, and run those `parts` (by default all)."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds tables/ (see docs/benchmarks.md)")
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    args = parser.parse_args()
    if not (args.data / "tables").is_dir():
        parser.error(f"{args.data} has no tables/ directory. docs/benchmarks.md lists the files.")
    for name in args.parts or parts:
        parts[name](args.data.absolute())

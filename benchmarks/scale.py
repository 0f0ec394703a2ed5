"""Measure time and memory as generated tables and studies grow."""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from harness import BENCHMARK_DIRECTORY, create_sandbox, print_heading, print_row, run_parts


def generate_table(n_rows: int) -> pd.DataFrame:
    """Return 40 float, 5 count and 5 category columns, with about 5% positives."""
    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(size=n_rows) for i in range(40)}
    columns |= {f"n{i}": random.poisson(3, n_rows) for i in range(5)}
    columns |= {f"c{i}": pd.array(list("abcdef"), "str").take(random.integers(6, size=n_rows)) for i in range(5)}
    risk = 2 * columns["x0"] + columns["x1"] * columns["x2"] + random.logistic(size=n_rows)
    return pd.DataFrame(columns | {"y": risk > 4.7}, copy=False)


def measure_guard(n_rows: int) -> None:
    """Seal a table, then match it again after changing a column. Run this in a separate process."""
    from sealtune.data.table import Origin, load_table
    from sealtune.guard.ledger import Ledger
    from sealtune.guard.sealing import seal_table
    from sealtune.settings import Settings

    process, peak, seconds = psutil.Process(), [0], []

    def track_peak_memory() -> None:
        while True:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.01)

    idle, frame = process.memory_info().rss, generate_table(n_rows)
    threading.Thread(target=track_peak_memory, daemon=True).start()
    for study in ("first", "second"):
        started = time.perf_counter()
        table, settings = load_table({Origin.MAIN: frame}, Settings(target="y"))
        with seal_table(table, settings, Ledger(), Path(study)):
            pass
        seconds.append(time.perf_counter() - started)
        frame = frame.assign(x0=frame.x0 * 2)
    print(json.dumps({"seconds": seconds, "memory": (peak[0] - idle) / frame.memory_usage(deep=True).sum()}))


def benchmark_guard(_: Path) -> None:
    print_heading("Rows of 50 columns", "First split", "Checked and split again", "Peak memory, table included")
    for n_rows in (250_000, 1_000_000):
        with create_sandbox() as sandbox:
            result = sandbox.measure_process(
                sys.executable,
                "-c",
                f"import scale; scale.measure_guard({n_rows})",
                PYTHONPATH=str(BENCHMARK_DIRECTORY),
            ).output
        print_row(f"{n_rows:,}", *(f"{value:.1f} s" for value in result["seconds"]), f"{result['memory']:.1f} tables")


def benchmark_rows(_: Path) -> None:
    print_heading("Rows", "Whole study", "Seconds per epoch", "Encoded table", "Peak memory", "Allowed")
    for n_rows in (100_000, 1_000_000):
        with create_sandbox() as sandbox:
            generate_table(n_rows).to_parquet(sandbox.directory / "rows.parquet")
            flags = ("--target", "y", "--folds", 1, "--batch-size", 1024, "--trials", 4, "--max-epochs", 6)
            study = sandbox.run_sealtune("tune", "rows.parquet", *flags, track_memory=True)
            encoded = next(sandbox.directory.glob("**/features.npy")).stat().st_size
            duration = sandbox.load_trials("rows")[0].duration
            assert duration
            seconds_per_epoch = duration.total_seconds() / 6
        sizes = (f"{size / 1e9:.2f} GB" for size in (encoded, study.peak_bytes, 4 * encoded + 1.5e9))
        print_row(f"{n_rows:,}", f"{study.seconds:.0f} s", seconds_per_epoch, *sizes)


def benchmark_trials(data_directory: Path) -> None:
    print_heading("Trials", "Peak memory")
    for count in (100, 500, 1500):
        with create_sandbox() as sandbox:
            flags = ("--target", "class", "--folds", 1, "--workers", 1, "--trials", count)
            study = sandbox.run_sealtune("tune", data_directory / "tables" / "credit_g.csv", *flags, track_memory=True)
        print_row(count, f"{study.peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    run_parts(__doc__, {"guard": benchmark_guard, "rows": benchmark_rows, "trials": benchmark_trials})

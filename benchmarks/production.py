"""Time row weights and the final fit, on a small and a large table."""

from pathlib import Path

import numpy as np
import pandas as pd

from harness import create_sandbox, print_heading, print_row, run_parts

TABLES = {"credit_g": "class", "adult": "income"}


def time_table(data: Path, name: str, target: str) -> None:
    frame = pd.read_csv(data / "tables" / f"{name}.csv")
    with create_sandbox() as sandbox:
        # Equal weights take the weighted code path, but do not change the number of epochs.
        frame.assign(amount=np.ones(len(frame))).to_parquet(sandbox.directory / "rows.parquet")
        tune = ("tune", "rows.parquet", "--target", target, "--trials", 8, "--no-baselines", "--device", "cpu")
        sandbox.run_sealtune(*tune, "--name", "warm-up", "--drop", "amount", "--max-epochs", 1)
        seconds = {"--drop": 0.0, "--weight": 0.0}
        for index, flag in enumerate(("--drop", "--weight", "--weight", "--drop")):
            seconds[flag] += sandbox.run_sealtune(*tune, "--name", f"study-{index}", flag, "amount").seconds / 2
        sandbox.run_sealtune("test", "study-1")
        final_seconds = sandbox.run_sealtune("finalize", "study-1").seconds
    print_row(f"{name}, {len(frame):,} rows", *seconds.values(), seconds["--weight"] / seconds["--drop"], final_seconds)


def time_tables(data: Path) -> None:
    print_heading("Seconds", "tune", "tune --weight", "Ratio (target 1.05)", "finalize")
    for name, target in TABLES.items():
        time_table(data, name, target)


if __name__ == "__main__":
    run_parts(__doc__, {"tables": time_tables})

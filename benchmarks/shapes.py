"""Measure the time and memory of complete studies on long, wide and many-class tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from harness import create_sandbox, print_heading, print_row, run_parts


def generate_table(n_rows: int, n_columns: int, n_classes: int) -> pd.DataFrame:
    """Generate a table whose first ten columns determine the class. The other columns are noise."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal((n_rows, n_columns), np.float32)
    effects = random.normal(size=(10, n_classes))
    effects *= 9 / np.linalg.norm(effects, axis=0)  # so that no class is rare
    scores = (np.abs(numbers[:, :10]) - 0.8) @ effects + random.gumbel(size=(n_rows, n_classes))
    return pd.DataFrame(numbers).add_prefix("x").assign(y=[f"class {label}" for label in scores.argmax(axis=1)])


def measure_study(title: str, frame: pd.DataFrame, target: str, *flags: object) -> None:
    with create_sandbox() as sandbox:
        frame.to_parquet(sandbox.directory / "rows.parquet")
        measurement = sandbox.run_sealtune("tune", "rows.parquet", "--target", target, *flags, track_memory=True)
    trees_f1 = measurement.output["baselines"]["trees"]["val_f1"]
    print_row(
        title,
        f"{measurement.seconds:.0f}",
        f"{measurement.peak_bytes / 1e9:.2f}",
        measurement.output["val_f1"],
        trees_f1,
    )


if __name__ == "__main__":
    print_heading("Table", "Seconds", "Peak GB", "Validation F1", "Trees baseline F1")
    parts = {
        "adult": lambda data_directory: measure_study(
            "adult", pd.read_csv(Path(data_directory) / "tables" / "adult.csv"), "income"
        ),
        "long": lambda _: measure_study(
            "1,000,000 rows, 20 columns, 4 trials", generate_table(10**6, 20, 2), "y", "--trials", 4
        ),
        "wide": lambda _: measure_study(
            "4,000 rows, 2,000 columns, 4 trials", generate_table(4000, 2000, 2), "y", "--trials", 4
        ),
        "classes": lambda _: measure_study(
            "30,000 rows, 100 classes, 4 trials", generate_table(30_000, 20, 100), "y", "--trials", 4
        ),
    }
    run_parts(__doc__, parts)

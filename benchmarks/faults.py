"""Send SIGKILL to `tune` at 50 seeded points, rerun the same command, and check the stored trials."""

import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from harness import SEALTUNE_COMMAND, create_sandbox, run_parts

KILL_COUNT, TRIAL_COUNT = 50, 20
OPTUNA_TRIALS_QUERY = "SELECT number, state, value FROM trials LEFT JOIN trial_values USING (trial_id) ORDER BY number"
MLFLOW_TRIALS_QUERY = """
SELECT CAST(tags.value AS INTEGER), CASE status WHEN 'FINISHED' THEN state.value ELSE status END, latest_metrics.value
FROM runs JOIN tags ON tags.run_uuid = runs.run_uuid AND tags.key = 'sealtune.trial'
JOIN tags AS state ON state.run_uuid = runs.run_uuid AND state.key = 'optuna.state'
LEFT JOIN latest_metrics ON latest_metrics.run_uuid = runs.run_uuid AND latest_metrics.key = 'val_f1' ORDER BY 1
"""
RUN_COUNTS_QUERY = """
SELECT tags.value, count(*), sum(status = 'RUNNING')
FROM runs LEFT JOIN tags ON tags.run_uuid = runs.run_uuid AND tags.key = 'sealtune.kind' GROUP BY 1 ORDER BY 1
"""


def run_query(database: Path, sql: str) -> list[tuple[object, ...]]:
    if not database.exists():
        return []
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql).fetchall()


def benchmark_kills(data_directory: Path) -> None:
    flags = f"--target class --trials {TRIAL_COUNT} --hidden 16 --workers 1 --folds 2 --max-epochs 40"
    command = ("tune", data_directory / "tables" / "credit_g.csv", *flags.split())
    with create_sandbox() as sandbox:
        duration = sandbox.run_sealtune(*command).seconds
    # A kill point is (trials to wait for, delay in seconds). With delays alone, nearly all would occur during startup.
    generator = random.Random(0)
    kill_points = [(0, generator.uniform(0.05, 1.2) * duration) for _ in range(KILL_COUNT // 2)]
    kill_points += [(generator.randrange(1, TRIAL_COUNT), generator.uniform(0, 0.05)) for _ in range(KILL_COUNT // 2)]
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(partial(kill_and_resume, command), kill_points))
    recovered_count = sum(is_consistent for is_consistent, _ in outcomes)
    mid_search_count = sum(0 < stored_count < TRIAL_COUNT for _, stored_count in outcomes)
    print(f"{recovered_count} of {KILL_COUNT} killed studies recovered; {mid_search_count} were killed mid-search.")
    if recovered_count < KILL_COUNT:
        raise SystemExit(1)


def kill_and_resume(command: tuple[object, ...], kill_point: tuple[int, float]) -> tuple[bool, int]:
    """Return whether all checks pass after resuming, and the number of trials stored before the kill."""
    min_trial_count, delay = kill_point
    with create_sandbox() as sandbox:
        optuna_file, mlflow_file = sandbox.directory / ".sealtune" / "optuna.db", sandbox.directory / "mlflow.db"
        process = sandbox.start_process(*SEALTUNE_COMMAND, *command)
        while len(list(sandbox.directory.glob(".sealtune/studies/*/trials/*.safetensors"))) < min_trial_count:
            time.sleep(0.01)
        time.sleep(delay)
        process.kill()
        process.communicate()
        trials_before = run_query(optuna_file, OPTUNA_TRIALS_QUERY)
        sandbox.run_sealtune(*command)
        trials_after = run_query(optuna_file, OPTUNA_TRIALS_QUERY)
        run_counts = run_query(mlflow_file, RUN_COUNTS_QUERY)
        expected_run_counts = [("baseline", 2, 0), ("study", 1, 0), ("trial", TRIAL_COUNT, 0)]
        checks = {
            "finished trials are kept": trials_after[: len(trials_before)] == trials_before,
            "the trial count is correct": len(trials_after) == TRIAL_COUNT,
            "Optuna and MLflow agree": run_query(mlflow_file, MLFLOW_TRIALS_QUERY) == trials_after,
            "no run is missing, duplicated or RUNNING": run_counts == expected_run_counts,
        }
    if failed_checks := [name for name, passed in checks.items() if not passed]:
        print(
            f"Killed {delay:.2f} s after {min_trial_count} trials, failed checks: {'; '.join(failed_checks)}",
            flush=True,
        )
    return not failed_checks, len(trials_before)


if __name__ == "__main__":
    run_parts(__doc__, {"kills": benchmark_kills})

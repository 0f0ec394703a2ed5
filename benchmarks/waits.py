"""Measure the latency of commands, prediction, serving and tracking."""

import json
import statistics
import sys
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

import pandas as pd

from harness import SEALTUNE_COMMAND, Sandbox, create_sandbox, get_memory_bytes, print_heading, print_row, run_parts
from sealtune.storage.workspace import Workspace, to_sqlite_uri
from sealtune.tracking.ui import run_local_server, stop_server, wait_until_ready

PORT = 5957
BATCH_PREDICTION_PROGRAM = """
import json, time, mlflow, pandas
model, rows = mlflow.pyfunc.load_model("models:/shop@champion"), pandas.read_parquet("million.parquet")
started = time.perf_counter()
model.predict(rows)
print(json.dumps({"rate": len(rows) / (time.perf_counter() - started)}))
"""


def print_seconds(title: str, value: float) -> None:
    print_row(title, f"{value:.2f} s")


def benchmark_commands(data_directory: Path) -> None:
    table = data_directory / "tables" / "online_shoppers.csv"
    with create_sandbox() as sandbox:
        print_seconds("`--help`", min(sandbox.measure_process(*SEALTUNE_COMMAND, "--help").seconds for _ in range(3)))
        started = time.time()
        sandbox.run_sealtune("tune", table, "--target", "Revenue", "--name", "shop")
        first_trial_start = sandbox.load_trials("shop")[0].datetime_start
        assert first_trial_start
        print_seconds("`tune` until its first trial trains", first_trial_start.timestamp() - started)
        for command in ("status", "report", "test", "promote"):
            print_seconds(f"`{command}`", sandbox.run_sealtune(command, "shop").seconds)
        rows = pd.read_csv(table).drop(columns="Revenue")
        large_frame = rows.sample(1_000_000, replace=True, random_state=0)
        large_frame.to_parquet(sandbox.directory / "million.parquet", index=False)
        for size, frame in (("1 row", rows[:1]), ("1,000,000 rows", large_frame)):
            frame.to_csv(sandbox.directory / "new.csv", index=False)
            for model in ("shop", "models:/shop@champion"):
                print_seconds(
                    f"`predict {model}`, {size} of CSV",
                    sandbox.run_sealtune("predict", model, "new.csv", "--output", "out.csv").seconds,
                )
        batch = sandbox.measure_process(sys.executable, "-c", BATCH_PREDICTION_PROGRAM, track_memory=True)
        summary = f"{batch.output['rate']:,.0f} rows/s, {batch.peak_bytes / 1e6:.0f} MB"
        print_row("The loaded model on 1,000,000 rows (five folds)", summary)
        measure_serving(sandbox, rows)
        measure_ui_startup(sandbox)


def benchmark_baselines(data_directory: Path) -> None:
    for table, target in (("online_shoppers", "Revenue"), ("mlc_churn", "churn")):
        total_seconds = {"--baselines": 0.0, "--no-baselines": 0.0}
        for flag in (*total_seconds, *reversed(total_seconds)):  # this order cancels a linear drift in machine speed
            with create_sandbox() as sandbox:
                total_seconds[flag] += sandbox.run_sealtune(
                    "tune", data_directory / "tables" / f"{table}.csv", "--target", target, flag
                ).seconds
        overhead = total_seconds["--baselines"] / total_seconds["--no-baselines"] - 1
        print_row(f"Baseline overhead in a default study of {table}", f"{overhead:.0%}")


def measure_serving(sandbox: Sandbox, rows: pd.DataFrame) -> None:
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    server = sandbox.start_process(
        "mlflow", "models", "serve", "-m", "models:/shop@champion", "--env-manager", "local", "-p", PORT, PATH=path
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def time_request(row_count: int) -> float:
        body = json.dumps(
            {"dataframe_split": json.loads(rows[:row_count].to_json(orient="split", index=False))}
        ).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{PORT}/invocations", body, {"Content-Type": "application/json"}
        )
        started = time.perf_counter()
        opener.open(request).read()
        return time.perf_counter() - started

    try:
        while "Uvicorn running" not in (sandbox.directory / "stderr.log").read_text() and server.poll() is None:
            time.sleep(0.2)
        print_row(
            "Served, 1 row (median of 200)", f"{1000 * statistics.median(time_request(1) for _ in range(200)):.1f} ms"
        )
        print_row(
            "Served, 10,000 rows per request",
            f"{10_000 / statistics.median(time_request(10_000) for _ in range(5)):,.0f} rows/s",
        )
    finally:
        stop_server(server)


def measure_ui_startup(sandbox: Sandbox) -> None:
    started, process = time.perf_counter(), sandbox.start_process(*SEALTUNE_COMMAND, "ui", "shop", "--json")
    assert process.stdout
    process.stdout.readline()
    summary = f"{time.perf_counter() - started:.1f} s, {get_memory_bytes(process.pid) / 1e6:.0f} MB"
    print_row("`ui` until ready", summary)
    stop_server(process)


def measure_driver_throughput(
    sandbox: Sandbox, data_directory: Path, store: str, totals: tuple[int, ...], **environment: str
) -> None:
    """Print the trials per second, using networks so small that the driver is the bottleneck."""
    small_network_flags = ("--folds", 1, "--hidden", 4, "--max-epochs", 25, "--batch-size", 640, "--workers", 1)
    tune = (
        "tune",
        data_directory / "tables" / "credit_g.csv",
        "--target",
        "class",
        "--name",
        "many",
        *small_network_flags,
        "--trials",
    )
    sandbox.run_sealtune(*tune, 1, **environment)
    startup_seconds = sandbox.run_sealtune(*tune, 2, **environment).seconds
    for previous_total, total in pairwise((2, *totals)):
        rate = (total - previous_total) / (sandbox.run_sealtune(*tune, total, **environment).seconds - startup_seconds)
        print_row(f"Trials per second logged to {store}, {previous_total} to {total}", f"{rate:.0f}")


def benchmark_tracking_server(data_directory: Path) -> None:
    with create_sandbox() as sandbox, create_sandbox() as remote:
        store = to_sqlite_uri(remote.directory / "mlflow.db")
        with run_local_server(Workspace(remote.directory), store, None) as (address, server):
            wait_until_ready(address, server)
            measure_driver_throughput(sandbox, data_directory, "a server", (500,), MLFLOW_TRACKING_URI=address)


def benchmark_many_trials(data_directory: Path) -> None:
    with create_sandbox() as sandbox:
        measure_driver_throughput(sandbox, data_directory, "the workspace", (500, 2000))
        print_seconds("`status` on 2,000 trials", sandbox.run_sealtune("status", "many").seconds)
        print_seconds("`report` on 2,000 trials", sandbox.run_sealtune("report", "many").seconds)


if __name__ == "__main__":
    print_heading("Operation", "Measured")
    run_parts(
        __doc__,
        {
            "commands": benchmark_commands,
            "baselines": benchmark_baselines,
            "many": benchmark_many_trials,
            "server": benchmark_tracking_server,
        },
    )

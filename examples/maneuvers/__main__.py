"""Train on synthetic maneuvers, then test once on the real ones of the later 40% of each history."""

import argparse
import contextlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import sealtune
from maneuvers import jump_rule
from maneuvers.events import Detection, compute_event_metrics, detect_maneuvers
from maneuvers.histories import History, read_histories
from maneuvers.injection import extract_quiet_blocks, inject_maneuvers, measure_jumps, simulate_histories
from maneuvers.windows import build_windows

INJECTIONS_PER_BLOCK = 8


def build_synthetic_rows(earlier: list[History], rng: np.random.Generator) -> tuple[pd.DataFrame, list[History]]:
    """Return the training windows and the histories with injected maneuvers.

    Each window lies within one block, and blocks are the split's groups, so no two partitions share any noise.
    """
    tables, injected = [], []
    for history in earlier:
        jumps = measure_jumps(history)
        for block_index, block in enumerate(extract_quiet_blocks(history) if len(jumps) else []):
            block_name = f"{history.satellite}/{block_index}"
            for copy_index in range(INJECTIONS_PER_BLOCK):
                injected.append(inject_maneuvers(replace(block, satellite=f"{block_name}/{copy_index}"), jumps, rng))
                tables.append(build_windows(injected[-1]).assign(block=block_name))
    return pd.concat(tables), injected


def build_real_rows(histories: list[History]) -> pd.DataFrame:
    """Return the windows of `histories`. Each satellite is one group, and so one cluster of the test's interval."""
    tables = [build_windows(history).assign(block=history.satellite) for history in histories]
    return pd.concat(tables, ignore_index=True)


def plot_detections(history: History, detections: list[Detection], path: Path) -> None:
    start = history.elements.index[-1] - 510
    visible = history.slice_days(start, start + 500)
    figure = Figure((10, 3.2), layout="tight")
    axis, level = figure.subplots(), visible.elements["axis"] - visible.elements["axis"].median()
    axis.plot(pd.to_datetime(level.index, unit="D"), level, ".", markersize=3, color="#2563a8", label="element sets")
    burns = pd.to_datetime(visible.maneuvers["day"], unit="D")
    axis.vlines(burns, 0, 1, transform=axis.get_xaxis_transform(), color="#9aa3ad", linewidth=1, label="true maneuver")
    days = pd.to_datetime([detection.day for detection in detections if start <= detection.day < start + 500], unit="D")
    axis.plot(days, [0.96] * len(days), "v", transform=axis.get_xaxis_transform(), color="#d9661f", label="detected")
    axis.set(title=history.satellite, ylabel="semi-major axis, m from its median")
    axis.set_ylim(*1.6 * level.quantile([0.05, 0.95]))  # an orbit change would dominate the scale
    axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tle", type=Path, help="the directory of histories; without it they are simulated")
    parser.add_argument("--earlier", action="store_true", help="score the earlier part, and leave the test sealed")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--plot", type=Path, help="draw one history with its detections into this file")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    if args.tle is None:
        print("No TLE directory was given, so these histories are simulated and say nothing about real satellites.")
    elif not (args.tle / "maneuvers.csv").is_file() or not any(args.tle.glob("*.tle")):
        parser.error(f"{args.tle} must contain .tle files and maneuvers.csv; see docs/maneuvers.md")
    histories = read_histories(args.tle) if args.tle else simulate_histories(rng)
    earlier, later = (list(part) for part in zip(*(history.split_by_time() for history in histories), strict=True))
    training, injected = build_synthetic_rows(earlier, rng)
    evaluated = earlier if args.earlier else later
    history_by_name = {history.satellite: history for history in (*injected, *evaluated)}
    detections: dict[str, list[Detection]] = {}

    def compute_operator_metrics(rows: pd.DataFrame) -> dict[str, float]:
        detections.clear()
        detections.update({str(name): detect_maneuvers(part) for name, part in rows.groupby("satellite")})
        return compute_event_metrics((history_by_name[name], detected) for name, detected in detections.items())

    with tempfile.TemporaryDirectory() as workspace, contextlib.chdir(workspace):
        os.environ["SEALTUNE_LEDGER"] = str(Path(workspace) / "ledger")
        for name in ("MLFLOW_TRACKING_URI", "SEALTUNE_STORAGE"):
            os.environ.pop(name, None)
        study = sealtune.tune(
            training,
            target="maneuver",
            name="maneuvers",
            test_data=build_real_rows(later),
            group="block",
            stratify="orbit",
            drop=["satellite", "day"],
            metrics=[compute_operator_metrics],
            slices=["orbit"],
            trials=args.trials,
        )
        print(study)
        if args.earlier:
            metrics = compute_operator_metrics((rows := build_real_rows(earlier)).join(study.predict(rows)))
        else:
            result = study.test()
            print(f"Test, day by day: {result.headline()}")
            metrics = result.metrics | {"window_f1": result.f1}

    thresholds = jump_rule.tune_thresholds(earlier)
    rule_metrics = compute_event_metrics(
        (history, jump_rule.detect_jumps(history, thresholds[history.orbit])) for history in evaluated
    )
    print(pd.DataFrame({"sealtune": metrics, "jump rule": rule_metrics}).round(3).to_string(na_rep=""))
    if args.plot:
        busiest = max(evaluated, key=lambda history: len(history.maneuvers))
        plot_detections(busiest, detections[busiest.satellite], args.plot)
    metadata = {"data": "real" if args.tle else "simulated", "part": "earlier" if args.earlier else "later"}
    print(json.dumps(metadata | metrics | {"jump_rule_event_f1": rule_metrics["event_f1"]}))


if __name__ == "__main__":
    main()

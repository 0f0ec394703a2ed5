"""Compare default studies with gradient boosting on the quality suite. Requires the `bench` extra.

If BENCHMARK_RESULTS names a file, the quality parts append each finished case to it, and skip the cases that it holds.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, f1_score

import sealtune
from harness import create_sandbox, print_heading, print_row, run_parts
from peers import fit_default_catboost, tune_lightgbm
from sealtune.candidates.candidate import build_ensemble_selection, load_candidate
from sealtune.candidates.extra_models import complete_candidate, get_refit_settings
from sealtune.storage.selection import Selection
from sealtune.tuning.progress import Reporter
from sealtune_objectives.inference.network import Array, predict_classes, softmax
from sealtune_objectives.inference.predictor import Predictor
from suite import DEVELOPMENT_SEEDS, HELD_OUT_TABLES, MULTICLASS_TABLES, REPORTED_SEEDS, Case, iter_cases

PEERS = {"CatBoost": fit_default_catboost, "LightGBM": tune_lightgbm}


def compute_scores(model_name: str, labels: Array, logits: Array, offsets: Array) -> dict[str, float]:
    """Return F1 and average precision, macro-averaged if there are more than two classes."""
    scored_classes = [1] if logits.shape[1] == 2 else list(range(logits.shape[1]))
    f1 = f1_score(labels, predict_classes(logits, offsets), labels=scored_classes, average="macro")
    precisions = [average_precision_score(labels == label, softmax(logits)[:, label]) for label in scored_classes]
    return {f"{model_name} F1": float(f1), f"{model_name} AP": float(np.mean(precisions))}


def score_study(case: Case, flags: tuple[str, ...] = ()) -> dict[str, float]:
    with create_sandbox() as sandbox:
        case.train.to_csv(sandbox.directory / "train.csv", index=False)
        case.test.to_csv(sandbox.directory / "test.csv", index=False)
        flags += ("--positive", case.positive) if case.positive else ()
        measurement = sandbox.run_sealtune(
            "tune", "train.csv", "--test-data", "test.csv", "--target", case.target, *flags
        )
        scores = {
            "val F1": measurement.output["val_f1"],
            "seconds": measurement.seconds,
            "epochs": measurement.output["epochs_trained"],
        }
        labels = case.split_features_and_labels(case.test)[1].to_numpy()
        with chdir(sandbox.directory):
            store = sealtune.Study("train").store
            selections = {"sealtune": Selection(), "trial 0": Selection(trial=0)}
            for model_name, selection in (selections | {"ensemble": build_ensemble_selection(store)}).items():
                candidate = load_candidate(store, selection)
                complete_candidate(store, candidate, Reporter(quiet=True), get_refit_settings(store))
                model = candidate.model
                classes = [label["text"] for label in model.schema.classes]
                order = [0, 1] if case.positive else [classes.index(name) for name in case.classes]
                logits = Predictor(model).predict_logits(case.test)[:, order]
                scores |= compute_scores(model_name, labels, logits, np.array(model.decision_rule.offsets)[order])
    return scores


def score_peer(name: str, case: Case) -> dict[str, float]:
    started = time.perf_counter()
    logits, offsets = PEERS[name](case)
    scores = compute_scores(name, case.split_features_and_labels(case.test)[1].to_numpy(), logits, offsets)
    return scores | {f"{name} seconds": time.perf_counter() - started}


def score_study_and_peer(name: str, case: Case) -> dict[str, float]:
    return score_study(case) | score_peer(name, case)


def pin_to_core(cores: Any) -> None:
    os.sched_setaffinity(0, [cores.get()])


def score_cases(
    score_case: Callable[[Case], dict[str, float]], cases: Iterable[Case], results_path: str | None = None
) -> pd.DataFrame:
    """Run `score_case` on each case that `results_path` lacks, pinned to a core so that wall time equals CPU time."""
    cases, context = sorted(cases, key=lambda case: case.seed), multiprocessing.get_context("spawn")
    cores = context.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with (
        Path(results_path or os.devnull).open("a+", buffering=1) as results_file,
        context.Pool(len(os.sched_getaffinity(0)), pin_to_core, (cores,)) as pool,
    ):
        results_file.seek(0)
        rows = {(name, seed): row for name, seed, row in map(json.loads, results_file)}
        missing = [case for case in cases if (case.name, case.seed) not in rows]
        for case, row in zip(missing, pool.imap(score_case, missing), strict=True):
            print(case.name, case.seed, {name: round(value, 4) for name, value in row.items()}, file=sys.stderr)
            print(json.dumps([case.name, case.seed, row]), file=results_file)
            rows[case.name, case.seed] = row
    keys = [(case.name, case.seed) for case in cases]
    return pd.DataFrame([rows[key] for key in keys], pd.MultiIndex.from_tuples(keys, names=["set", "seed"]))


def print_table(table: pd.DataFrame) -> None:
    print_heading("Table", *table)
    for name, row in table.iterrows():
        print_row(name, *(f"{value:.1f}" if "seconds" in column else f"{value:.3f}" for column, value in row.items()))


def benchmark_quality(data_directory: Path, seeds: tuple[int, ...] = REPORTED_SEEDS) -> None:
    cases = iter_cases(data_directory, seeds)
    results = score_cases(partial(score_study_and_peer, "CatBoost"), cases, os.environ.get("BENCHMARK_RESULTS"))
    recorded = pd.read_csv(data_directory / "suite_peers.csv").set_index(["peer", "set", "seed"])
    for key, name in (("optuna_lightgbm", "LightGBM"), ("catboost", "recorded CatBoost")):
        columns = {"f1": f"{name} F1", "average_precision": f"{name} AP"}
        results = results.join(recorded.loc[key][list(columns)].rename(columns=columns))
    results = results.dropna(axis="columns")  # the peers were recorded on the reported seeds only

    table = results.groupby("set").mean()
    table["behind the best peer"] = table.filter(regex="(CatBoost|LightGBM) F1").max(axis=1) - table["sealtune F1"]
    is_held_out = table.index.isin(HELD_OUT_TABLES)
    means = {"mean": table.mean(), "developed on": table[~is_held_out].mean(), "held out": table[is_held_out].mean()}
    table = pd.concat([table, pd.DataFrame(means).T])
    for columns in ("F1|behind", "AP", "seconds"):
        print_table(table.filter(regex=columns))

    for model_name in ("sealtune", "ensemble"):
        print_heading(f"{model_name} minus", "Mean", "Standard error over splits")
        for column in results.filter(regex=f"^(?!{model_name}).*(F1|AP)$"):
            differences = (results[f"{model_name} {column[-2:]}"] - results[column]).groupby("set")
            error = np.sqrt((differences.sem() ** 2).sum(skipna=False)) / len(differences)
            print_row(column, f"{differences.mean().mean():+.4f}", f"{error:.4f}")


def benchmark_multiclass(data_directory: Path, seeds: tuple[int, ...] = REPORTED_SEEDS) -> None:
    results = score_cases(
        partial(score_study_and_peer, "CatBoost"), iter_cases(data_directory, seeds, MULTICLASS_TABLES)
    )
    print_table(results.groupby("set").mean().filter(regex="F1|AP"))


def benchmark_pruning(data_directory: Path) -> None:
    suite = list(iter_cases(data_directory, DEVELOPMENT_SEEDS[:1]))
    results = {
        name: score_cases(partial(score_study, flags=flags), suite).mean()
        for name, flags in (("pruned", ()), ("--no-prune", ("--no-prune",)))
    }
    print_table(pd.DataFrame(results).T)


def benchmark_runtime(data_directory: Path) -> None:
    """Time sealtune and tuned LightGBM on one core in the same run, since recorded timings are not comparable."""
    results = score_cases(
        partial(score_study_and_peer, "LightGBM"), iter_cases(data_directory, REPORTED_SEEDS[:1])
    ).droplevel("seed")
    results = pd.concat([results, results.mean().to_frame("mean").T])
    results["time ratio"] = results["seconds"] / results["LightGBM seconds"]
    print_table(results.filter(regex="sealtune F1|LightGBM F1|seconds|ratio"))


if __name__ == "__main__":
    parts = {
        "quality": benchmark_quality,
        "six-seeds": partial(benchmark_quality, seeds=tuple(range(6))),
        "race": benchmark_runtime,
        "classes": benchmark_multiclass,
        "pruning": benchmark_pruning,
        "development": partial(benchmark_quality, seeds=DEVELOPMENT_SEEDS),
    }
    run_parts(__doc__, parts)

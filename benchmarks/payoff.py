"""Measure what regularization and its search add for a user's network. docs/benchmarks.md describes the data.

Each model is scored through `predict` on a holdout that sealtune never receives, so no sealed test is spent.
"""

import argparse
import contextlib
import json
import os
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from sklearn.metrics import f1_score
from torch import nn

import sealtune
from harness import create_sandbox, print_heading, print_row
from payoff_tasks import TASKS, Rows, Task

FOLD_COUNT = 3
_UNREGULARIZED_EPOCHS, _BATCH_SIZE, _LEARNING_RATE = 60, 128, 2e-3
# `weight_decay` must be positive, and this value has no effect in float32.
_EARLY_STOPPING_SPACE = {"dropout": 0.0, "weight_decay": 1e-30, "norm": "none"}
COLUMNS = {
    "unregularized": "No regularization",
    "early_stopping": "Early stopping only",
    "trial_0": "Trial 0",
    "winner": "Best trial",
    "random": "Random search",
}


def fit_unregularized(network: Any, params: dict[str, Any], train: Any, validation: Any) -> nn.Module:
    """Train for a fixed number of epochs and keep the last weights. `network=` would restore the best epoch's."""
    inputs, labels = torch.tensor(train.inputs), torch.tensor(train.labels).float()
    module: nn.Module = network(inputs.shape[1:], 1, 0.0, "none")
    optimizer = torch.optim.Adam(module.parameters(), _LEARNING_RATE, fused=True)
    for _ in range(_UNREGULARIZED_EPOCHS):
        for batch in torch.randperm(len(labels)).split(_BATCH_SIZE):
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(module(inputs[batch])[:, 0], labels[batch])
            loss.backward()
            optimizer.step()
    return module


def measure_task(task: Task, rows: Rows, seed: int) -> dict[str, Any]:
    """Return the holdout F1 of each of `COLUMNS`. All studies of one call have the same rows and folds."""
    study_rows, holdout = rows.split_holdout(task.study_row_count, seed)
    data = tuple(part for part in (study_rows.inputs, study_rows.labels, study_rows.groups) if part is not None)
    tune = partial(
        sealtune.tune, data, folds=FOLD_COUNT, seed=seed, device="cpu", workers=0, baselines=False, quiet=True
    )

    def score_study(study: sealtune.Study) -> float:
        return float(f1_score(holdout.labels, study.predict(holdout.inputs)["prediction"].to_numpy(bool)))

    default_study = tune(name="default", network=task.network)
    result = {"winner": score_study(default_study), "winner_params": default_study.params}
    default_study.select(trial=0)
    return result | {
        "trial_0": score_study(default_study),
        "random": score_study(tune(name="random", network=task.network, sampler="random")),
        "early_stopping": score_study(
            tune(name="early_stopping", network=task.network, space=_EARLY_STOPPING_SPACE, trials=1)
        ),
        "unregularized": score_study(tune(name="unregularized", fit=partial(fit_unregularized, task.network))),
        "study_positive_count": int(study_rows.labels.sum()),
        "holdout_row_count": len(holdout.labels),
    }


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def format_difference(differences: "pd.Series[float]") -> str:
    """Return the mean and its standard error: over the seeds of one task, or over the means of several tasks."""
    task_means = differences.groupby(level="task").mean()
    values = task_means if len(task_means) > 1 else differences
    return f"{values.mean():+.3f}" + (f" ± {values.sem():.3f}" if len(values) > 1 else "")


def print_results(results: list[dict[str, Any]]) -> None:
    scores = pd.DataFrame(results).set_index(["task", "seed"])[list(COLUMNS)]
    parts = {name: scores.loc[[name]] for name in TASKS if name in scores.index} | {"Mean": scores}
    print_heading("Holdout F1", "Seeds", *COLUMNS.values())
    for name, part in parts.items():
        means = part.groupby(level="task").mean().mean()
        print_row(name, len(part.index.unique("seed")), *(f"{mean:.3f}" for mean in means))
    others = [key for key in COLUMNS if key != "winner"]
    print_heading("The best trial minus", *(COLUMNS[key] for key in others))
    for name, part in parts.items():
        print_row(name, *(format_difference(part["winner"] - part[key]) for key in others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the tasks' files")
    parser.add_argument("results", type=Path, help="a JSON Lines file; the tasks and seeds that it holds are skipped")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3])
    args = parser.parse_args()
    torch.set_num_threads(1)
    try:
        rows_by_task = {name: TASKS[name].load_rows(args.data) for name in args.tasks}
    except FileNotFoundError as error:
        parser.error(f"{error.filename} does not exist. docs/benchmarks.md lists the files; `--tasks` selects tasks.")
    for seed in args.seeds:
        for name, rows in rows_by_task.items():
            if any((result["task"], result["seed"]) == (name, seed) for result in read_results(args.results)):
                continue
            start_seconds = time.process_time()
            with (
                create_sandbox() as sandbox,
                contextlib.chdir(sandbox.directory),
                mock.patch.dict(os.environ, sandbox.build_environment(), clear=True),
            ):
                result = {"task": name, "seed": seed} | measure_task(TASKS[name], rows, seed)
            with args.results.open("a") as file:
                print(json.dumps(result | {"cpu_seconds": round(time.process_time() - start_seconds)}), file=file)
    print_results(read_results(args.results))


if __name__ == "__main__":
    main()

"""Measure what regularization and its search add for a user's network. docs/benchmarks.md describes the data.

Each model is scored through `predict` on a holdout that sealtune never receives, so no sealed test is spent.
"""

import argparse
import contextlib
import json
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

import sealtune
from harness import create_sandbox, print_heading, print_row
from payoff_tasks import TASKS, Rows, Task
from sealtune_objectives.module.training import FoldTraining

FOLD_COUNT = 3
_UNREGULARIZED_EPOCHS, _BATCH_SIZE, _LEARNING_RATE = 60, 128, 2e-3
# `weight_decay` must be positive, and this value has no effect in float32.
_EARLY_STOPPING_SPACE = {"dropout": 0.0, "weight_decay": 1e-30, "norm": "none"}
_LEARNING_RATE_SPACE = {"learning_rate": {"low": 6e-4, "high": 2e-2, "log": True}}
COLUMNS = {
    "unregularized": "No regularization",
    "early_stopping": "Early stopping only",
    "trial_0": "Trial 0",
    "winner": "Best trial",
    "random": "Random search",
    "learning_rate": "Learning rate searched",
    "rescaled": "Rescaled stopping",
}
DEFAULT_VARIANTS = ["unregularized", "early_stopping", "random"]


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


def fit_slope_and_intercept(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coefficients of a logistic regression on `logits`, by Newton's method, and its log loss."""
    design, labels = torch.stack([logits, torch.ones_like(logits)], dim=1).double(), labels.double()
    coefficients, penalty = torch.zeros(2, dtype=torch.float64), 1e-3
    for _ in range(12):
        probabilities = torch.sigmoid(design @ coefficients)
        gradient = design.T @ (probabilities - labels) + penalty * coefficients
        hessian = (design.T * probabilities * (1 - probabilities)) @ design + penalty * torch.eye(2)
        coefficients = coefficients - torch.linalg.solve(hessian, gradient)
    return coefficients, nn.functional.binary_cross_entropy_with_logits(design @ coefficients, labels)


@contextlib.contextmanager
def patch_rescaled_stopping() -> Iterator[None]:
    """Stop on the validation loss after a fitted slope and intercept, and fold those into the output layer."""
    validate, save_best_weights = FoldTraining.validate, FoldTraining.save_best_weights

    @torch.no_grad()
    def validate_rescaled(training: Any) -> Any:
        metrics, batches = validate(training), list(training.batches.iter_validation_batches())
        logits = torch.cat([training.state.network(*batch.inputs)[:, 0] for batch in batches])
        coefficients, loss = fit_slope_and_intercept(logits, torch.cat([batch.labels for batch in batches]))
        training.rescaling = (1.0, 0.0)
        if coefficients[0] > 0:
            metrics[1], training.rescaling = loss, coefficients.tolist()
        return metrics

    def save_rescaled_weights(training: Any) -> None:
        save_best_weights(training)
        weights, (slope, intercept) = training.state.best_weights, training.rescaling
        (layer,) = (name.removesuffix("bias") for name in weights if weights[name].shape == (1,))
        weights[layer + "weight"] = weights[layer + "weight"] * slope
        weights[layer + "bias"] = weights[layer + "bias"] * slope + intercept

    with mock.patch.multiple(FoldTraining, validate=validate_rescaled, save_best_weights=save_rescaled_weights):
        yield


def measure_task(task: Task, rows: Rows, seed: int, variants: list[str]) -> dict[str, Any]:
    """Return the holdout F1 of the default study and of `variants`. All studies have the same rows and folds."""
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
    result["trial_0"] = score_study(default_study)
    variant_settings = {
        "unregularized": {"fit": partial(fit_unregularized, task.network)},
        "early_stopping": {"network": task.network, "space": _EARLY_STOPPING_SPACE, "trials": 1},
        "random": {"network": task.network, "sampler": "random"},
        "learning_rate": {"network": task.network, "space": _LEARNING_RATE_SPACE},
        "rescaled": {"network": task.network},
    }
    for name in variants:
        with patch_rescaled_stopping() if name == "rescaled" else contextlib.nullcontext():
            result[name] = score_study(tune(name=name, **variant_settings[name]))
    return result | {"study_positive_count": int(study_rows.labels.sum()), "holdout_row_count": len(holdout.labels)}


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def format_difference(differences: "pd.Series[float]") -> str:
    """Return the mean and its standard error: over the seeds of one task, or over the means of several tasks."""
    task_means = differences.groupby(level="task").mean()
    values = task_means if len(task_means) > 1 else differences
    return f"{values.mean():+.3f}" + (f" ± {values.sem():.3f}" if len(values) > 1 else "")


def print_results(results: list[dict[str, Any]]) -> None:
    scores = pd.DataFrame(results).set_index(["task", "seed"]).filter(list(COLUMNS))
    parts = {name: scores.loc[[name]] for name in TASKS if name in scores.index} | {"Mean": scores}
    print_heading("Holdout F1", "Seeds", *(COLUMNS[key] for key in scores))
    for name, part in parts.items():
        means = part.groupby(level="task").mean().mean()
        print_row(name, len(part.index.unique("seed")), *(f"{mean:.3f}" for mean in means))
    others = [key for key in scores if key != "winner"]
    print_heading("The best trial minus", *(COLUMNS[key] for key in others))
    for name, part in parts.items():
        print_row(name, *(format_difference(part["winner"] - part[key]) for key in others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the tasks' files")
    parser.add_argument("results", type=Path, help="a JSON Lines file; the tasks and seeds that it holds are skipped")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3])
    variants = [key for key in COLUMNS if key not in ("trial_0", "winner")]
    parser.add_argument("--variants", nargs="+", choices=variants, default=DEFAULT_VARIANTS)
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
                result = {"task": name, "seed": seed} | measure_task(TASKS[name], rows, seed, args.variants)
            with args.results.open("a") as file:
                print(json.dumps(result | {"cpu_seconds": round(time.process_time() - start_seconds)}), file=file)
    print_results(read_results(args.results))


if __name__ == "__main__":
    main()

"""Compare the refit with the fold models on time splits, and check that the folds' threshold suits it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import sealtune
from harness import create_sandbox, print_heading, print_row, run_parts
from sealtune.candidates.candidate import load_candidate
from sealtune_objectives.inference.model import Model
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.scoring.decision import tune_offsets
from sealtune_objectives.scoring.metrics import confusion_matrix, f1_score
from suite import REPORTED_SEEDS, Case, iter_cases

LEARNERS: dict[str, dict[str, Any]] = {"built-in network": {}, "trees": {"fit": "trees"}}


def score_model(model: Model, rows: pd.DataFrame, labels: Array) -> dict[str, float]:
    """Return F1 at the model's threshold and at one tuned on `rows`, and the calibration slope, which should be 1."""
    logits = Predictor(model).predict_logits(rows)
    logits -= logits[:, :1].copy()
    offsets = {"F1": np.array(model.decision_rule.offsets), "F1, threshold tuned on test": tune_offsets(logits, labels)}
    scores = {
        name: f1_score(confusion_matrix(labels, (logits + offset).argmax(axis=1), 2))
        for name, offset in offsets.items()
    }
    return scores | {"calibration slope": LogisticRegression(C=1e6).fit(logits[:, 1:], labels).coef_.item()}


def iter_chronological_cases(data_directory: Path) -> Iterator[Case]:
    """Yield the tables whose rows are in time order, with the last fifth as the test rows."""
    occupancy = pd.read_csv(data_directory / "tables" / "occupancy.csv").sort_values("date").drop(columns="date")
    bank_marketing = pd.read_csv(data_directory / "tables" / "bank_marketing.csv", sep=";")
    for name, frame, target, positive in (
        ("occupancy", occupancy, "Occupancy", "1"),
        ("bank_marketing", bank_marketing, "y", "yes"),
    ):
        boundary = len(frame) * 4 // 5
        yield Case(name, 0, target, positive, frame[:boundary], frame[boundary:])


def score_cases(cases: Iterable[Case], settings: dict[str, Any]) -> pd.DataFrame:
    """Score the fold models and the refit of trial 0, with each row's position as `time`."""
    scores = {}
    for case in cases:
        train = case.train.assign(position=np.arange(len(case.train)))
        test = case.test.assign(position=len(train) + np.arange(len(case.test)))
        with (
            create_sandbox() as sandbox,
            chdir(sandbox.directory),
            mock.patch.dict(os.environ, sandbox.build_environment(), clear=True),
        ):
            data_settings = {"test_data": test, "target": case.target, "positive": case.positive, "time": "position"}
            study = sealtune.tune(train, trials=1, workers=0, baselines=False, quiet=True, **data_settings, **settings)
            candidate, labels = load_candidate(study.store), case.split_features_and_labels(case.test)[1].to_numpy()
            scores["fold models", case.name] = score_model(candidate.fold_model, case.test, labels)
            scores["refit", case.name] = score_model(candidate.model, case.test, labels)
    return pd.DataFrame(scores).T


def benchmark_shuffled(data_directory: Path) -> None:
    """The suite's rows are shuffled, so nothing drifts, and any loss comes from the refit itself."""
    for learner_name, settings in LEARNERS.items():
        results = score_cases(iter_cases(data_directory, REPORTED_SEEDS[:1]), settings)
        print_heading(learner_name, "Fold models", "Refit", "Standard error of the difference")
        for column in results:
            folds, refit = results.loc["fold models"][column], results.loc["refit"][column]
            print_row(column, f"{folds.mean():.3f}", f"{refit.mean():.3f}", f"{(refit - folds).sem():.3f}")


def benchmark_chronological(data_directory: Path) -> None:
    for learner_name, settings in LEARNERS.items():
        results = score_cases(iter_chronological_cases(data_directory), settings)
        print_heading(learner_name, *results)
        for (model_name, table_name), row in results.iterrows():
            print_row(f"{table_name}, {model_name}", *(f"{value:.3f}" for value in row))


if __name__ == "__main__":
    run_parts(__doc__, {"shuffled": benchmark_shuffled, "chronological": benchmark_chronological})

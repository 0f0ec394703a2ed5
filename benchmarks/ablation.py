"""Measure the effect of each training component: train trial 0 in five folds with that component disabled."""

import multiprocessing
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, f1_score, log_loss
from sklearn.model_selection import StratifiedKFold

from direct import DEFAULT_SPACE, prepare_learner
from harness import create_sandbox, print_heading, print_row, run_parts
from sealtune_objectives.inference.encoding import iter_encoded_rows
from sealtune_objectives.inference.network import compute_mlp_logits, predict_classes, softmax
from sealtune_objectives.learner import Job
from sealtune_objectives.problem import Fold
from sealtune_objectives.scoring.out_of_fold import OutOfFoldPredictions
from sealtune_objectives.worker import WORKER_ENVIRONMENT, Worker
from suite import DEVELOPMENT_SEEDS, HELD_OUT_TABLES, Case, iter_cases

Overrides = dict[str, Any]
"""Each key is a hyperparameter of trial 0, or the dotted path of a constant in `sealtune_objectives`."""
REFERENCE = "Trial 0"
SUITE_VARIANTS: dict[str, Overrides] = {
    REFERENCE: {},
    "Frozen embeddings": {"embedding_rate": 0},
    "Ramps without rescaling": {"mlp.basis._RAMP_POWER": 0, "mlp.basis._FEATURE_POWER": 0},
    "No gate penalty or sparsity": {"gate_penalty": 0, "sparsity": 0},
    "Averaging over a quarter of an epoch": {"mlp.batched_networks._AVERAGED_EPOCHS": 0.25},
}
GENERATED_VARIANTS: dict[str, Overrides] = {
    REFERENCE: {},
    "No clipping of outliers": {"datasets.encoding._WINSORIZED_FRACTION": 0},
    "No target encoding": {"datasets.encoding._MIN_RARE_LEVELS": 10**9},
}


def generate_case(seed: int) -> Case:
    """Generate a table with heavy tails, a few extreme outliers, and a categorical column of 3,000 levels."""
    random = np.random.default_rng(seed)
    numbers, shop = random.normal(size=(20_000, 6)), random.zipf(1.1, 20_000) % 3000
    risk = 2 * numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + 1.5 * random.normal(size=3000)[shop]
    numbers[:, 2] = np.exp(3 * numbers[:, 2])
    numbers[:, :2] = np.where(random.random((20_000, 2)) < 0.001, 1e9, numbers[:, :2])
    frame = pd.DataFrame(numbers).add_prefix("x")
    frame = frame.assign(shop=[f"s{index}" for index in shop], y=risk + random.logistic(size=20_000) > 4)
    return Case("generated", seed, "y", "True", frame[:14_000], frame[14_000:])


def score_variant(case: Case, overrides: Overrides) -> dict[str, float]:
    (frame, labels), (test, test_labels) = (
        case.split_features_and_labels(case.train),
        case.split_features_and_labels(case.test),
    )
    folds = [Fold(*rows) for rows in StratifiedKFold(5, shuffle=True, random_state=0).split(frame, labels)]
    with create_sandbox() as sandbox, ExitStack() as patches:
        for name in (name for name in overrides if "." in name):
            patches.enter_context(patch(f"sealtune_objectives.{name}", overrides[name]))
        learner, preprocessing = prepare_learner(frame, labels.to_numpy(), folds, sandbox.directory)
        worker = Worker()
        plan = learner.plan_execution(worker.list_devices()[0], job_count=1000, max_concurrent_jobs=5)
        worker.load(learner.make_trainer_factory(), plan, seed=0)
        jobs = [Job(0, fold, DEFAULT_SPACE.defaults | overrides, seed=fold) for fold in range(5)]
        results = sorted(worker.advance(jobs, 1000, ()), key=lambda result: result.job.fold)
    pooled = OutOfFoldPredictions.from_folds(learner.problem, results)
    fold_logits = []
    for result, inputs in zip(
        results, iter_encoded_rows(preprocessing.preprocessor.config, test, range(5)), strict=True
    ):
        assert result.model, result.failure
        fold_logits.append(compute_mlp_logits(result.model.parameters.tensors, inputs))
    logits = np.mean(fold_logits, axis=0)
    return {
        "Validation log loss": log_loss(labels.iloc[pooled.rows], softmax(pooled.logits)),
        "Test log loss": log_loss(test_labels, softmax(logits)),
        "Test average precision": average_precision_score(test_labels, logits[:, 1]),
        "Test F1": f1_score(test_labels, predict_classes(logits, pooled.offsets)),
    }


def run_ablation(cases: list[Case], variants: dict[str, Overrides]) -> None:
    """Print trial 0's mean scores, then each variant's mean difference from them with its standard error."""
    os.environ |= WORKER_ENVIRONMENT
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        for variant, overrides in variants.items():
            scores = pd.DataFrame(pool.starmap(score_variant, [(case, overrides) for case in cases], chunksize=1))
            if variant == REFERENCE:
                reference_scores = scores
                print_heading("Variant", *reference_scores)
                print_row(variant, *(f"{mean:.4f}" for mean in reference_scores.mean()))
            else:
                print_row(
                    variant,
                    *(
                        f"{difference.mean():+.4f} ± {difference.sem():.4f}"
                        for _, difference in (scores - reference_scores).items()
                    ),
                )


def benchmark_suite(data_directory: Path) -> None:
    run_ablation(
        [case for case in iter_cases(data_directory, DEVELOPMENT_SEEDS) if case.name not in HELD_OUT_TABLES],
        SUITE_VARIANTS,
    )


if __name__ == "__main__":
    parts = {
        "suite": benchmark_suite,
        "generated": lambda _: run_ablation([generate_case(0), generate_case(1)], GENERATED_VARIANTS),
    }
    run_parts(__doc__, parts)

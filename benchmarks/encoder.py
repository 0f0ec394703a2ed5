"""Compare a default study on a frozen encoder with the alternatives. docs/benchmarks.md has the method."""

import contextlib
import multiprocessing
import os
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import mlflow
import numpy as np
import optuna
import torch
from mlflow.entities import Metric, Param
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import sealtune
import sealtune.tuning.encoder
from harness import create_sandbox, print_heading, print_row, run_parts
from payoff_tasks import TASKS  # also puts examples/ on the path
from plain_training import Holdout, build_mlp, make_adam_state, train_network

ROW_COUNT, TRIAL_COUNT, FOLD_COUNT, TIMED_EPOCH_COUNT = 1500, 24, 5, 3
CORE_COUNT = len(os.sched_getaffinity(0))


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


@torch.inference_mode()
def encode_by_hand(encoder: nn.Module, rows: list[Any], collate: Callable[..., Any]) -> np.ndarray:
    order = np.argsort([len(row) for row in rows], kind="stable")
    batches = (collate([(rows[index], 0) for index in batch])[0] for batch in np.split(order, range(32, len(rows), 32)))
    return torch.cat([encoder(batch) for batch in batches]).numpy()[np.argsort(order)]


def create_baseline_client() -> mlflow.MlflowClient:
    return mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/baseline.db")  # MLflow caches a store by its URI


def search_by_hand(features: np.ndarray, labels: np.ndarray, experiment: str, seed: int) -> int:
    """Run one core's share of a hand-tuned study with a median pruner, and return the number of epochs."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    client, epochs = create_baseline_client(), list[Metric]()
    inputs, targets = torch.tensor(StandardScaler().fit_transform(features)), torch.tensor(labels).float()
    folds = list(StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0).split(features, labels))

    def run_trial(trial: optuna.Trial) -> float:
        dropout, decay = trial.suggest_float("dropout", 0, 0.5), trial.suggest_float("decay", 1e-5, 0.1, log=True)
        norm = trial.suggest_categorical("norm", ["batch", "layer", "none"])
        patience, scores, first_epoch = trial.suggest_int("patience", 10, 20), list[float](), len(epochs)

        def record_epoch(epoch: int, curves: dict[str, float]) -> None:
            epochs.append(Metric(f"fold_{len(scores)}/val_loss", curves["val_loss"], 0, epoch))

        for train, validation in folds:
            state = make_adam_state(build_mlp([inputs.shape[1], 96, 64], dropout, norm), decay, fused=True)
            holdout = Holdout(inputs[train], targets[train], inputs[validation], targets[validation])
            scores.append(train_network(state, holdout, 128, patience, True, record_epoch))
            trial.report(statistics.mean(scores), len(scores))
            if is_pruned := trial.should_prune():
                break
        run_id = client.create_run(experiment).info.run_id
        client.log_batch(run_id, epochs[first_epoch:], [Param(key, str(value)) for key, value in trial.params.items()])
        client.set_terminated(run_id)
        if is_pruned:
            raise optuna.TrialPruned
        return statistics.mean(scores)

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(run_trial, TRIAL_COUNT // CORE_COUNT)
    return len(epochs)


def run_hand_tuned_study(features: np.ndarray, labels: np.ndarray) -> int:
    experiment = create_baseline_client().create_experiment("baseline")
    with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:
        return sum(pool.map(partial(search_by_hand, features, labels, experiment), range(CORE_COUNT)))


def time_backbone_epoch(items: list[Any], encoder: nn.Module, feature_count: int, settings: dict[str, Any]) -> float:
    """Return the median seconds of an epoch of one worker, with the frozen encoder inside `network`."""

    def build_network(input_shape: Any, n_outputs: int, dropout: float, norm: str) -> nn.Module:
        return nn.Sequential(encoder.requires_grad_(False), build_mlp([feature_count, 96, 64], dropout, norm))

    def make_scheduler(optimizer: torch.optim.Optimizer, total_steps: int) -> Any:
        def record_time(epoch: int) -> float:
            Path(f"epoch-{epoch}").write_text(str(time.time()))
            return 1.0

        return torch.optim.lr_scheduler.LambdaLR(optimizer, record_time)

    recipe = {
        "network": build_network,
        "scheduler": make_scheduler,
        "scheduler_interval": "epoch",
        "space": {"norm": "none"},
    }
    sealtune.tune(items, name="inside", trials=1, folds=1, max_epochs=TIMED_EPOCH_COUNT, **recipe, **settings)
    times = [float(Path(f"epoch-{epoch}").read_text()) for epoch in range(TIMED_EPOCH_COUNT)]
    return statistics.median(end - start for start, end in pairwise(times))


def fit_tuned_linear(features: np.ndarray, labels: np.ndarray) -> Any:
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    search = GridSearchCV(pipeline, {"logisticregression__C": np.logspace(-4, 0, 9)}, scoring="neg_log_loss")
    return TunedThresholdClassifierCV(search.fit(features, labels).best_estimator_, scoring="f1").fit(features, labels)


def compare_studies(name: str, items: list[Any], encoder: nn.Module, collate_fn: Any = None) -> None:
    order = np.random.default_rng(0).permutation(len(items))
    items, holdout = ([items[index] for index in part] for part in (order[:ROW_COUNT], order[ROW_COUNT:3000]))
    collate = collate_fn or torch.utils.data.default_collate
    settings = {"collate_fn": collate_fn, "device": "cpu", "quiet": True}
    encoding_seconds, encode_rows = [], sealtune.tuning.encoder._encode_rows

    def encode_timed(*arguments: Any) -> Any:
        features, seconds = time_call(partial(encode_rows, *arguments))
        encoding_seconds.append(seconds)
        return features

    with mock.patch.object(sealtune.tuning.encoder, "_encode_rows", encode_timed):
        study, study_seconds = time_call(lambda: sealtune.tune(items, name="frozen", encoder=encoder, **settings))
    rows, labels = zip(*(items[index] for index in study.validation_predictions.index), strict=True)
    torch.set_num_threads(CORE_COUNT)
    features, manual_encoding_seconds = time_call(lambda: encode_by_hand(encoder.eval(), list(rows), collate))
    epoch_count, manual_seconds = time_call(lambda: run_hand_tuned_study(features, np.array(labels)))
    manual_seconds += manual_encoding_seconds
    epoch_seconds = time_backbone_epoch(items, encoder, features.shape[1], settings)
    inside_seconds = epoch_count * epoch_seconds / CORE_COUNT

    holdout_rows, holdout_labels = map(list, zip(*holdout, strict=True))
    model = mlflow.pyfunc.load_model(study.promote().uri)
    one_row = holdout_rows[:1] if collate_fn else holdout_rows[0][None]
    calls = partial(model.predict, one_row), partial(encode_by_hand, encoder, holdout_rows[:1], collate)
    served_ms, encoder_ms = (1000 * statistics.median(timeit.repeat(call, number=1, repeat=100)) for call in calls)
    holdout_features = encode_by_hand(encoder, holdout_rows, collate)
    f1 = f1_score(holdout_labels, study.predict(holdout_rows if collate_fn else np.stack(holdout_rows))["prediction"])
    linear_f1 = f1_score(holdout_labels, fit_tuned_linear(features, np.array(labels)).predict(holdout_features))

    print_heading(name, "sealtune", "Reference", "Ratio", "Target")
    for title, own, reference, target in (
        ("Seconds, against the encoder inside `network` (extrapolated)", study_seconds, inside_seconds, "≤ 0.02"),
        ("Seconds, against a hand-tuned study", study_seconds, manual_seconds, "≤ 0.5"),
        ("Seconds of encoding", encoding_seconds[0], manual_encoding_seconds, "≤ 1.11"),
        ("Milliseconds for one row, against the encoder", served_ms, encoder_ms, "≤ 1.3"),
        ("Holdout F1, against a tuned logistic regression", f1, linear_f1, "≥ 1"),
    ):
        print_row(title, f"{own:.4g}", f"{reference:.4g}", f"{own / reference:.3g}", target)


def run_text_part(data: Path) -> None:
    import text_encoder

    items = text_encoder.read_items(data / "hutto_ICWSM_2014" / "tweets_GroundTruth.txt")
    compare_studies("Tweets, MiniLM", items, text_encoder.SentenceEncoder(), text_encoder.collate)


def run_image_part(data: Path) -> None:
    import image_encoder

    rows = TASKS["shirts"].load_rows(data)
    items = list(zip(rows.inputs[:, 0], rows.labels.astype(int), strict=True))
    compare_studies("Shirts, ResNet-18", items, image_encoder.ImageEncoder())


def run_in_sandbox(part: Callable[[Path], None], data: Path) -> None:
    with (
        create_sandbox() as sandbox,
        contextlib.chdir(sandbox.directory),
        mock.patch.dict(os.environ, sandbox.build_environment(), clear=True),
    ):
        part(data)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    run_parts(
        __doc__, {"text": partial(run_in_sandbox, run_text_part), "image": partial(run_in_sandbox, run_image_part)}
    )

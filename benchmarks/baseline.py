"""Run an Optuna + PyTorch + MLflow study without sealtune, and print `{"epochs_trained": n}`.

tutorial: a plain MLP, DataLoader, default Adam, one log call per epoch, Optuna on SQLite, one process.
hand-tuned: a plain MLP, tensor slices, fused Adam, one log call per trial, Optuna in memory, one single-threaded
process per core (forked after the imports), denormals flushed, and SQLite in WAL mode.
same-network: as hand-tuned, with sealtune's network, training procedure and search space.
"""

import argparse
import json
import multiprocessing
import os
import sqlite3
import time
from pathlib import Path
from typing import Any

import mlflow
import optuna
import pandas as pd
import torch
import torch._dynamo  # the optimizer needs it; importing it before the fork pays the cost once
from mlflow.entities import Metric, Param
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import networks
from direct import DEFAULT_SPACE, make_table_learner
from plain_training import NORMS, Holdout, TrainingState, build_mlp, make_adam_state, train_network
from same_network import SameNetwork

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("style", choices=["tutorial", "hand-tuned", "same-network"])
parser.add_argument("data")
parser.add_argument("--target", required=True)
parser.add_argument("--trials", type=int, required=True)
parser.add_argument("--hidden", default="")
parser.add_argument("--network", default="")
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
hand_tuned = args.style != "tutorial"
optuna.logging.set_verbosity(optuna.logging.ERROR)
frame, hidden = pd.read_csv(args.data), tuple(map(int, filter(None, args.hidden.split(","))))
if args.style == "same-network":
    learner = make_table_learner(frame, args.target, 1, Path(), args.batch_size, hidden)
    same_network = SameNetwork(learner)
    holdout, defaults, space = same_network.holdout, DEFAULT_SPACE.defaults, DEFAULT_SPACE.distributions
else:
    holdout, defaults = Holdout.from_frame(frame, args.target), {}
    space = {
        "dropout": FloatDistribution(0, 0.5),
        "weight_decay": FloatDistribution(1e-5, 1e-3, log=True),
        "norm": CategoricalDistribution([*NORMS, "none"]),
        "patience": IntDistribution(10, 20),
    }
client = mlflow.MlflowClient("sqlite:///mlflow.db")
experiment = client.create_experiment("baseline")
remaining_trials = multiprocessing.Value("i", args.trials)


def make_training_state(params: dict[str, Any]) -> TrainingState:
    if args.style == "same-network":
        return same_network.make_training_state(params)
    input_size = holdout.train_x.shape[1]
    if args.network:
        model = getattr(networks, args.network.partition(":")[2])((input_size,), 1, params["dropout"], params["norm"])
    else:
        model = build_mlp([input_size, *hidden], params["dropout"], params["norm"])
    return make_adam_state(model, params["weight_decay"], fused=hand_tuned)


def run_trial(trial: optuna.Trial) -> float:
    params = defaults | trial.params
    run_id, epoch_metrics = client.create_run(experiment).info.run_id, list[Metric]()

    def on_epoch(epoch: int, curves: dict[str, float]) -> None:
        epoch_metrics.extend(
            Metric(f"epoch/{name}", value, int(time.time() * 1000), epoch) for name, value in curves.items()
        )
        if not hand_tuned:
            client.log_batch(run_id, epoch_metrics[-len(curves) :])

    f1 = train_network(make_training_state(params), holdout, args.batch_size, params["patience"], hand_tuned, on_epoch)
    trial.set_user_attr("epochs", epoch_metrics[-1].step + 1)
    final_metrics = [*(epoch_metrics if hand_tuned else []), Metric("val_f1", f1, int(time.time() * 1000), 0)]
    client.log_batch(run_id, final_metrics, [Param(name, str(value)) for name, value in params.items()])
    client.set_terminated(run_id)
    return f1


def run_search(seed: int) -> int:
    torch.manual_seed(seed)
    if hand_tuned:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
    storage = None if hand_tuned else "sqlite:///optuna.db"
    study = optuna.create_study(storage=storage, direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    while True:
        with remaining_trials.get_lock():
            remaining_trials.value -= 1
            if remaining_trials.value < 0:
                return sum(trial.user_attrs["epochs"] for trial in study.trials)
        trial = study.ask(space)
        study.tell(trial, run_trial(trial))


if hand_tuned:
    client._tracking_client.store.engine.dispose()  # connections must not cross a fork
    with sqlite3.connect("mlflow.db") as database:
        database.execute("PRAGMA journal_mode=WAL")
    database.close()
    core_count = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(core_count) as pool:
        epochs = sum(pool.map(run_search, range(core_count), chunksize=1))
else:
    epochs = run_search(0)
print(json.dumps({"epochs_trained": epochs}))

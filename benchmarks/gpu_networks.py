"""Compares studies of users' networks on a GPU with a hand-tuned loop, and takes each through to a prediction on a CPU.

    python benchmarks/gpu_networks.py [mlp cnn lstm transformer resnet fit]

A study's speed is its epochs divided by the time from its first trial's start to its last trial's end.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sealtune
from harness import print_heading, print_row
from plain_training import Holdout, build_mlp, make_adam_state, train_network

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from sequence_networks import Cnn, Lstm

BATCH_SIZE, PATIENCE = 256, 12
WINDOW_SHAPE, IMAGE_SHAPE = (30, 6), (3, 64, 64)


def build_flat_mlp(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    return nn.Sequential(nn.Flatten(), build_mlp([int(np.prod(input_shape)), 256, 256], dropout, norm))


class Transformer(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__()
        self.embedding = nn.Linear(input_shape[1], 32)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True), 2)
        self.head = nn.Linear(32, n_outputs)

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(windows)).amax(dim=1))


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        convolutions = [nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2)]
        super().__init__(convolutions[0], nn.BatchNorm2d(width), nn.ReLU(), convolutions[1], nn.BatchNorm2d(width))

    def forward(self, images: Tensor) -> Tensor:
        return (images + super().forward(images)).relu()


def build_resnet(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    layers: list[nn.Module] = []
    for n_in, width in ((input_shape[0], 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(n_in, width, 3, stride=2, padding=1), ResidualBlock(width), ResidualBlock(width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, n_outputs))


NETWORKS = {"mlp": build_flat_mlp, "cnn": Cnn, "lstm": Lstm, "transformer": Transformer, "resnet": build_resnet}


def generate_rows(row_count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return noise, in which each positive row has one raised element."""
    rng = np.random.default_rng(0)
    inputs, labels = rng.standard_normal((row_count, *shape), np.float32), rng.random(row_count) < 0.15
    inputs[np.arange(row_count), rng.integers(shape[0], size=row_count), 0] += 3 * labels.reshape(
        -1, *[1] * len(shape[2:])
    )
    return inputs, labels


def fit_by_hand(params: dict[str, Any], train: Any, validation: Any) -> nn.Module:
    parts = train.inputs, train.labels, validation.inputs, validation.labels
    holdout = Holdout(*(torch.tensor(part, dtype=torch.float32, device=train.device) for part in parts))
    module = Cnn(WINDOW_SHAPE, 1, params["dropout"], "batch").to(train.device)
    train_network(
        make_adam_state(module, 3e-4, fused=True), holdout, BATCH_SIZE, PATIENCE, True, lambda *_: train.report(loss=0)
    )
    return module


def measure_hand_tuned_speed(build: Any, inputs: np.ndarray, labels: np.ndarray, device: str) -> float:
    """Return epochs per second on as many rows as a fold has, excluding the first epoch, which also loads kernels."""
    train, validation = slice(int(0.64 * len(labels))), slice(int(0.64 * len(labels)), int(0.8 * len(labels)))
    parts = inputs[train], labels[train], inputs[validation], labels[validation]
    holdout = Holdout(*(torch.tensor(part, dtype=torch.float32, device=device) for part in parts))
    state = make_adam_state(build(inputs.shape[1:], 1, 0.15, "batch").to(device), 3e-4, fused=True)
    ends: list[float] = []
    with torch.autocast("cuda", torch.bfloat16, enabled=build is build_resnet and device != "cpu", cache_enabled=False):
        train_network(state, holdout, BATCH_SIZE, PATIENCE, True, lambda *_: ends.append(time.perf_counter()))
    return (len(ends) - 1) / (ends[-1] - ends[0])


def measure_study_speed(study: sealtune.Study) -> float:
    trials = study.store.trials.list_trials()
    duration = max(trial.datetime_complete for trial in trials) - min(trial.datetime_start for trial in trials)
    return study.trials.epochs_trained.sum() / duration.total_seconds()


def check_prediction_on_cpu(study: sealtune.Study, inputs: np.ndarray) -> float:
    """Promote `study`, and return how much its probabilities differ in a process that sees no GPU."""
    np.save("inputs.npy", inputs)
    call = f"sealtune.predict({study.promote(replace=True).uri!r}, numpy.load('inputs.npy'))"
    code = f"import numpy, sealtune; numpy.save('outputs.npy', {call}.iloc[:, -1])"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    return float(np.abs(np.load("outputs.npy") - study.predict(inputs).iloc[:, -1]).max())


def print_comparison(name: str, device: str, row_count: int, trials: int) -> None:
    build = NETWORKS.get(name, Cnn)
    is_large = build is build_resnet
    inputs, labels = generate_rows(row_count, IMAGE_SHAPE if is_large else WINDOW_SHAPE)
    baseline_speed = measure_hand_tuned_speed(build, inputs, labels, device)
    if name == "fit":
        settings = {"fit": fit_by_hand, "space": {"dropout": (0.0, 0.5)}}
    else:
        settings = {"network": build, "batch_size": BATCH_SIZE, "cuda_graphs": True, "space": {"norm": "batch"}}
    trials = 2 if is_large or name == "fit" else trials
    started = time.perf_counter()
    study = sealtune.tune((inputs, labels), name=name, device=device, trials=trials, folds=5, prune=False, **settings)
    seconds, speed = time.perf_counter() - started, measure_study_speed(study)
    difference = check_prediction_on_cpu(study, inputs[:100])
    print_row(name, baseline_speed, speed, speed / baseline_speed, seconds, study.val_f1, study.test().f1, difference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*NETWORKS, "fit"])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--trials", type=int, default=24)
    args = parser.parse_args()
    speed_titles = "Hand-tuned epochs per second", "sealtune", "Ratio", "Seconds"
    print_heading("Network", *speed_titles, "Validation F1", "Test F1", "Difference on a CPU")
    for name in args.names:
        with tempfile.TemporaryDirectory() as workspace, contextlib.chdir(workspace):
            os.environ["SEALTUNE_LEDGER"] = str(Path(workspace, "ledger"))
            print_comparison(name, args.device, args.rows, args.trials)


if __name__ == "__main__":
    main()

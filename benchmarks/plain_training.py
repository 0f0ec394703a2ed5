"""The single-network PyTorch training loops that sealtune is compared with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from sealtune_objectives.training.early_stopping import MIN_DELTA

NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}
MAX_EPOCHS = 150
LEARNING_RATE = 2e-3


@dataclass(frozen=True)
class Holdout:
    train_x: Tensor
    train_y: Tensor
    val_x: Tensor
    val_y: Tensor

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, target: str) -> "Holdout":
        """Split `frame`, with one-hot encoded and standardized inputs and no embedding."""
        labels = encode_minority_class(frame[target]).astype(np.float32)
        inputs = pd.get_dummies(frame.drop(columns=target)).to_numpy(np.float32)
        train, validation = np.split(sample_development_indices(len(frame)), [int(0.64 * len(frame))])
        inputs = (inputs - inputs[train].mean(axis=0)) / (inputs[train].std(axis=0) + 1e-6)
        parts = inputs[train], labels[train], inputs[validation], labels[validation]
        return cls(*(torch.from_numpy(part) for part in parts))


def encode_minority_class(labels: pd.Series) -> np.ndarray:
    return (labels == labels.value_counts().idxmin()).to_numpy(np.int64)


def sample_development_indices(n_rows: int) -> np.ndarray:
    """Return a random 80% of the row indices, which is the size of sealtune's development partition."""
    return np.random.default_rng(0).permutation(n_rows)[: int(0.8 * n_rows)]


def build_mlp(widths: Iterable[int], dropout: float, norm: str) -> nn.Module:
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(widths):
        normalization = [NORMS[norm](n_out)] if norm in NORMS else []
        layers += [nn.Linear(n_in, n_out), *normalization, nn.ReLU(inplace=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(n_out, 1))


class TrainingState(NamedTuple):
    model: nn.Module
    optimizer: Any
    validation_model: nn.Module
    """This is either `model` or a moving average of its weights."""


def make_adam_state(model: nn.Module, weight_decay: float, fused: bool) -> TrainingState:
    groups = [
        {"params": [matrix for matrix in model.parameters() if matrix.ndim > 1], "weight_decay": weight_decay},
        {"params": [vector for vector in model.parameters() if vector.ndim == 1]},
    ]
    return TrainingState(model, torch.optim.Adam(groups, LEARNING_RATE, fused=fused or None), model)


def train_network(
    state: TrainingState,
    holdout: Holdout,
    batch_size: int,
    patience: int,
    hand_tuned: bool,
    on_epoch: Callable[[int, dict[str, float]], None],
) -> float:
    """Train with early stopping, restore the best epoch's weights to `validation_model`, and return its F1."""
    model, optimizer, validation_model = state
    loader = DataLoader(TensorDataset(holdout.train_x, holdout.train_y), batch_size, shuffle=True)
    best_loss, best_epoch = float("inf"), 0
    for epoch in range(MAX_EPOCHS):
        model.train()
        batches: Iterable[tuple[Tensor, Tensor]] = loader
        if hand_tuned:
            order = torch.randperm(len(holdout.train_y), device=holdout.train_y.device)
            batches = zip(
                holdout.train_x[order].split(batch_size), holdout.train_y[order].split(batch_size), strict=True
            )
        losses = []
        for inputs, labels in batches:
            if len(labels) > 1:
                optimizer.zero_grad()
                loss = binary_cross_entropy_with_logits(model(inputs)[:, 0], labels)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        validation_model.eval()
        with torch.inference_mode():
            logits = validation_model(holdout.val_x)[:, 0]
            f1 = 2 * ((logits > 0) * holdout.val_y).sum() / ((logits > 0).sum() + holdout.val_y.sum())
            metrics = [torch.stack(losses).mean(), binary_cross_entropy_with_logits(logits, holdout.val_y), f1]
        train_loss, val_loss, val_f1 = torch.stack(metrics).tolist()
        curves = {"train_loss": train_loss, "val_loss": val_loss, "val_f1": val_f1, "gap": val_loss - train_loss}
        on_epoch(epoch, curves)
        if val_loss < best_loss - MIN_DELTA:
            best_loss, best_epoch = val_loss, epoch
            best_f1, best_weights = (
                val_f1,
                {name: value.clone() for name, value in validation_model.state_dict().items()},
            )
        elif epoch - best_epoch >= patience:
            break
    validation_model.load_state_dict(best_weights)
    return float(best_f1)

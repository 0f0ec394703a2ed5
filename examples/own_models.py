"""Three fit functions, each with a search space: `tune(frame, target=…, fit=fit_boosting, space=BOOSTING)`."""

import copy
from typing import Any

from optuna.distributions import FloatDistribution, IntDistribution

BOOSTING = {"num_leaves": IntDistribution(4, 64, log=True), "learning_rate": FloatDistribution(0.03, 0.2, log=True)}
WORDS = {"C": FloatDistribution(0.1, 100, log=True)}
FOCAL = {"gamma": FloatDistribution(0, 3), "width": {"choices": [32, 64]}}


def fit_boosting(params: dict[str, Any], train: Any, validation: Any) -> Any:
    """Fit LightGBM with early stopping. It accepts categorical columns directly."""
    import lightgbm

    history: dict[str, Any] = {}
    booster = lightgbm.train(
        params | {"objective": "binary", "seed": train.seed, "verbose": -1},
        lightgbm.Dataset(train.inputs, train.labels),
        num_boost_round=1000,
        valid_sets=[lightgbm.Dataset(validation.inputs, validation.labels)],
        callbacks=[lightgbm.early_stopping(30, verbose=False), lightgbm.record_evaluation(history)],
    )
    for loss in history["valid_0"]["binary_logloss"]:
        validation.report(loss=loss)
    return booster


def fit_words(params: dict[str, Any], train: Any, validation: Any) -> Any:
    """Fit a logistic regression on the TF-IDF features of every text column."""
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    vectorizer = make_column_transformer(*((TfidfVectorizer(), name) for name in train.inputs.select_dtypes("str")))
    return make_pipeline(vectorizer, LogisticRegression(C=params["C"])).fit(train.inputs, train.labels)


def fit_focal(params: dict[str, Any], train: Any, validation: Any) -> Any:
    """Fit a network in a custom PyTorch loop, with a focal loss and a one-cycle schedule."""
    import torch
    from torch import nn

    class Standardize(nn.Module):
        """Standardizes the inputs inside the network, so that the statistics are exported with it."""

        def __init__(self, rows: torch.Tensor) -> None:
            super().__init__()
            self.mean = nn.Buffer(rows.nanmean(0))
            self.std = nn.Buffer((rows - self.mean).square().nanmean(0).sqrt() + 1e-6)

        def forward(self, rows: torch.Tensor) -> torch.Tensor:
            return ((rows - self.mean) / self.std).nan_to_num()

    def focal_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        losses = nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels, reduction="none")
        return ((1 - torch.exp(-losses)).clamp(min=1e-6) ** params["gamma"] * losses).mean()

    inputs, labels = torch.tensor(train.matrix), torch.tensor(train.labels).float()
    val_inputs, val_labels = torch.tensor(validation.matrix), torch.tensor(validation.labels).float()
    width, epochs, batch_size = params["width"], 15, 64
    network = nn.Sequential(Standardize(inputs), nn.Linear(inputs.shape[1], width), nn.ReLU(), nn.Linear(width, 1))
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * len(labels.split(batch_size)))
    best_loss, best_network = torch.inf, network
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(batch_size):
            optimizer.zero_grad()
            focal_loss(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            loss = focal_loss(network(val_inputs), val_labels).item()
        validation.report(loss=loss)
        if loss < best_loss:
            best_loss, best_network = loss, copy.deepcopy(network)
    return best_network

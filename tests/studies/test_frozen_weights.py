"""Frozen weights are stored once for each study, and once in each logged model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import sealtune
from network_support import make_rows

pytestmark = pytest.mark.usefixtures("databases")
WIDTH = 1000
FROZEN_BYTES = 4 * WIDTH * WIDTH


def build_network(input_shape, n_outputs, dropout, norm):
    backbone = nn.Sequential(nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in backbone.parameters():
        parameter.normal_(std=0.03, generator=generator)
    return nn.Sequential(backbone, nn.Dropout(dropout), nn.Linear(WIDTH, n_outputs))


def fit(params, train, validation):
    return build_network((8,), 1, params["dropout"], "none")


def count_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "learner",
    [{"network": build_network, "max_epochs": 2}, {"fit": fit}],
    ids=["network", "fit"],
)
@pytest.mark.system
def test_frozen_weights_are_stored_once(learner):
    rows, initial_bytes = make_rows(), count_bytes("mlruns")
    settings = {"trials": 3, "folds": 2, "prune": False, "workers": 0, "random_split": True}
    study = sealtune.tune(rows, name="s", space={"dropout": (0.0, 0.5)}, **learner, **settings)
    assert FROZEN_BYTES < count_bytes(".sealtune/studies/s") < 1.5 * FROZEN_BYTES
    assert FROZEN_BYTES < count_bytes("mlruns") - initial_bytes < 1.7 * FROZEN_BYTES
    uri = study.promote(replace=True).uri
    np.testing.assert_array_equal(sealtune.predict(uri, rows[0]), study.predict(rows[0]))
    for module in sealtune.load_models(uri):
        assert torch.equal(module[0][1].weight, build_network((8,), 1, 0, "none")[0][1].weight)

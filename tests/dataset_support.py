"""Generated sequences, and the settings of a short study on a Dataset."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from sealtune.data.arrays import DatasetSource
from sealtune.settings import Settings
from sealtune.tuning.inputs import load_sources

SETTINGS = {"name": "s", "trials": 1, "folds": 1, "max_epochs": 6, "batch_size": 32, "workers": 0, "quiet": True}
SPACE = {"norm": "none", "learning_rate": 0.03, "dropout": 0.0, "weight_decay": 1e-6}


def make_sequences(count, seed=0, lengths=(3, 12)):
    """Return `(tokens, label)` items that are positive if they contain token 7."""
    rng = np.random.default_rng(seed)
    items = []
    for _ in range(count):
        tokens, label = rng.integers(8, 40, rng.integers(*lengths)), int(rng.random() < 0.3)
        tokens[rng.integers(len(tokens))] = 7 if label else 6
        items.append((torch.tensor(tokens), label))
    return items


def pad_with_lengths(items):
    sequences, labels = zip(*sorted(items, key=lambda item: -len(item[0])), strict=True)
    return (pad_sequence(sequences, batch_first=True), torch.tensor(list(map(len, sequences)))), torch.tensor(labels)


def load_dataset(data, collate_fn=None, eval_dataset=None, test_data=None, **settings):
    settings = Settings(target="label", network="mine:build", collate_fn=collate_fn and "mine:collate", **settings)
    return load_sources([DatasetSource(data, eval_dataset, collate_fn), None, test_data], settings)[0]

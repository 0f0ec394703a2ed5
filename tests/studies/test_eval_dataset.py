"""Datasets with random transforms: `eval_dataset`, and the loader processes that read them."""

import multiprocessing
import os
import random
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import sealtune
from dataset_support import SETTINGS, SPACE, load_dataset, make_sequences, pad_with_lengths
from sealtune.settings import Settings
from sealtune.splits.hashing import Digests
from sealtune.tuning.inputs import start_loaders
from sealtune_objectives.datasets import loaders
from sealtune_objectives.datasets.stored_rows import StoredRows
from sealtune_objectives.learner import Job
from sealtune_objectives.module.batches import FoldBatches
from sealtune_objectives.module.task import Builder, Task
from sealtune_objectives.problem import Fold, Problem, TrainingConfig


class NoisyDataset:
    """Cannot be pickled, so a test fails if it is sent to a worker."""

    def __init__(self, inputs, labels, noise, log_path=None):
        self.inputs, self.labels, self.noise, self.log_path = inputs, labels, noise, log_path
        self.lock = threading.Lock()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.log_path:
            with self.log_path.open("a") as log:
                print(os.getpid(), index, file=log)
        noise = torch.randn(4) + random.gauss() + np.random.normal()  # noqa: NPY002
        return self.inputs[index] + self.noise * noise, self.labels[index]


def make_noisy_datasets(count=200, noise=1.0, log_path=None):
    labels = torch.tensor(np.random.default_rng(0).random(count) < 0.3).long()
    inputs = torch.tensor(np.random.default_rng(1).normal(0, 0.001, (count, 4))).float() + labels[:, None]
    return NoisyDataset(inputs, labels, noise, log_path), TensorDataset(inputs, labels)


def test_items_of_one_shape_have_the_same_digest_with_and_without_collate_fn():
    _, dataset = make_noisy_datasets(40)
    assert Digests.from_table(load_dataset(dataset)) == Digests.from_table(load_dataset(dataset, default_collate))


def test_random_items_and_other_rows_are_refused():
    noisy, clean = make_noisy_datasets(60)
    flipped = clean.tensors[1].clone()
    flipped[41] = 1 - flipped[41]
    for arguments, message in [
        ({}, "differ between two reads.*`eval_dataset`"),
        ({"eval_dataset": noisy}, "items of `eval_dataset` differ"),
        ({"eval_dataset": clean, "test_data": noisy}, "items of `test_data` differ"),
        ({"eval_dataset": TensorDataset(*clean[:50])}, "has 50 items, and the Dataset 60"),
        ({"eval_dataset": TensorDataset(clean.tensors[0], flipped)}, "Item 41 has the label"),
        ({"eval_dataset": clean.tensors}, "must both be Datasets"),
    ]:
        with pytest.raises(sealtune.InputError, match=message):
            load_dataset(noisy, **arguments)
    assert Digests.from_table(load_dataset(noisy, eval_dataset=clean)) == Digests.from_table(load_dataset(clean))


def test_augmentation_depends_only_on_seed_epoch_and_step():
    noisy, clean = make_noisy_datasets(40)

    def load_batches(workers, loader_workers, epoch=0, first_step=0):
        table = load_dataset(noisy, eval_dataset=clean, loader_workers=loader_workers)
        problem = Problem(table.labels, 2, np.arange(40), (Fold(np.arange(32), np.arange(32, 40)),))
        config = TrainingConfig(hidden=(), batch_size=8, max_epochs=2, decay_form="decoupled")
        with ExitStack() as cleanup:
            rows = start_loaders(table.augmented, Settings(target="label", workers=workers), cleanup)
            task = Task(problem, Builder(dict, "tensor", {"0": (4,)}, 2), config, [rows], table.tensors)
            batches = FoldBatches(task, Job(0, 0, {}, 5), "cpu")
            batches.start_epoch(epoch, first_step)
            return torch.stack([batches.load_next_batch().inputs[0] for _ in range(first_step, 4)])

    state = torch.get_rng_state()
    expected = load_batches(0, 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(load_batches(1, 0), expected)
    assert torch.equal(load_batches(1, 2, first_step=2), expected[2:])
    assert len(torch.cat([expected, load_batches(0, 0, epoch=1)]).unique()) == 2 * expected.numel()
    assert not multiprocessing.active_children()


def test_loaders_have_private_file_offsets_and_report_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "_MIN_SECONDS_PER_CALL", 0)
    monkeypatch.setattr(loaders, "_MIN_SECONDS_PER_PASS", 0)
    (tmp_path / "data").write_bytes(bytes(range(20)))
    with (tmp_path / "data").open("rb", buffering=0) as file:

        def read_byte(offset):
            file.seek(offset)
            return os.getpid(), file.read(1)[0]

        pids, values = zip(*loaders.map_in_loaders(read_byte, range(20), 2), strict=True)
        assert (values, file.tell()) == (tuple(range(20)), 1)
        assert os.getpid() not in pids[1:]
    with closing(loaders.LoaderPool(lambda code: os._exit(code) if code else 1 / code, 1)) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.call(0)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="loader process exited"):
                pool.call(1)


@pytest.mark.parametrize("collate_fn", [None, pad_with_lengths])
def test_loader_processes_hash_and_store_the_same_rows(collate_fn, tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "_MIN_SECONDS_PER_CALL", 0)
    monkeypatch.setattr(loaders, "_MIN_SECONDS_PER_PASS", 0)
    monkeypatch.setattr("sealtune_objectives.inference.tensors._MAX_ITEMS_PER_CHUNK", 13)
    items = make_sequences(60, lengths=(3, 12) if collate_fn else (5, 6))
    table = load_dataset(items, collate_fn, loader_workers=2)
    assert Digests.from_table(table) == Digests.from_table(load_dataset(items, collate_fn, loader_workers=0))
    StoredRows.write(tmp_path, table.tensors)
    stored = StoredRows(tmp_path).take(np.arange(60))["0"]
    assert [row.tolist() for row in stored] == [tokens.tolist() for tokens, _ in items]


def test_loaders_exit_when_the_driver_is_killed():
    script = "from sealtune_objectives.datasets.loaders import *; p = LoaderPool(str, 2); os.kill(os.getpid(), 9)"
    # The loaders inherit stdout, so it is closed only once they have exited.
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (completed.returncode, completed.stderr) == (-9, b"")


@pytest.mark.system
def test_loaders_read_only_training_rows_and_the_test_scores_clean_rows(databases, tmp_path):
    noisy, clean = make_noisy_datasets(400, log_path=tmp_path / "reads")
    settings = SETTINGS | {"network": lambda *_: nn.Linear(4, 1), "space": SPACE, "workers": 1}
    study = sealtune.tune(noisy, eval_dataset=clean, loader_workers=2, **settings)
    pids, indices = np.loadtxt(tmp_path / "reads", int).T
    rows = study.store.rows
    assert set(indices[pids != os.getpid()]) == set(rows.positions[rows.folds[0].train])
    assert not multiprocessing.active_children()
    with pytest.raises(sealtune.InputError, match="`eval_dataset` was removed"):
        sealtune.tune(clean, **settings | {"workers": 0})
    assert study.test().f1 > 0.95


def test_sealed_split_offers_the_development_rows_without_augmentation(databases):
    noisy, clean = make_noisy_datasets()
    split = sealtune.seal(noisy, eval_dataset=clean)
    assert split.development.dataset.dataset is noisy
    assert split.eval_development.dataset is clean
    assert split.eval_development.indices == split.development.indices

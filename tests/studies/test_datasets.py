"""`collate_fn`, `eval_dataset` and loader processes."""

import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import sealtune
from sealtune.data.arrays import DatasetSource
from sealtune.data.collate import store_collate_fn
from sealtune.settings import Settings
from sealtune.splits.hashing import Digests
from sealtune.tuning.inputs import load_sources, start_loaders
from sealtune_objectives.datasets import loaders
from sealtune_objectives.datasets.stored_rows import StoredRows, list_items
from sealtune_objectives.inference.collation import Collator, split_batch
from sealtune_objectives.inference.members import load_member
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.learner import Job
from sealtune_objectives.module.batches import FoldBatches
from sealtune_objectives.module.task import Builder, Task
from sealtune_objectives.problem import Fold, Problem, TrainingConfig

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


def pad_tokens(items):
    return pad_sequence([tokens for tokens, _ in items], batch_first=True), torch.tensor([label for _, label in items])


def pad_with_mask(items):
    padded, labels = pad_tokens(items)
    return {"tokens": padded, "is_padding": padded == 0, "labels": labels.float()}


def truncate_and_pad_to_multiple(items):
    padded, labels = pad_tokens([(tokens[:64], label) for tokens, label in items])
    padded = nn.functional.pad(padded, (0, -padded.shape[1] % 8))
    return padded, (padded != 0).float(), [min(len(tokens), 64) for tokens, _ in items], labels


def tokenize_texts(items):
    return pad_tokens([(torch.tensor(list(map(int, text.split()))), label) for text, label in items])


def convert_to_texts(items):
    return [(" ".join(map(str, tokens.tolist())), label) for tokens, label in items]


def mix_items(items):
    padded, labels = pad_tokens(items)
    order, weight = torch.randperm(len(items)), random.random()
    return weight * padded + (1 - weight) * padded[order], weight * labels + (1 - weight) * labels[order]


class PackedLstm(nn.Module):
    def __init__(self, input_shape, n_outputs, dropout, norm):
        super().__init__()
        assert input_shape == ((None,), ())
        self.embed, self.lstm = nn.Embedding(40, 8), nn.LSTM(8, 8, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, n_outputs)

    def forward(self, tokens, lengths):
        _, (state, _) = self.lstm(pack_padded_sequence(self.embed(tokens), lengths.cpu(), batch_first=True))
        return self.head(torch.cat([state[0], state[1]], dim=1))


class UnmaskedPooling(nn.Module):
    """Padding changes its output."""

    def __init__(self, *_):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8), nn.Linear(16, 1)

    def forward(self, tokens):
        states = self.embed(tokens)
        return self.head(torch.cat([states.mean(1), states.amax(1)], dim=1))


def train_pooling(dataset, collate_fn):
    module = UnmaskedPooling()
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(6):
        for tokens, labels in DataLoader(dataset, 32, shuffle=True, collate_fn=collate_fn):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(module(tokens)[:, 0], labels.float()).backward()
            optimizer.step()
    return module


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


def load_dataset(data, collate_fn=None, eval_dataset=None, test_data=None, **settings):
    settings = Settings(target="label", network="mine:build", collate_fn=collate_fn and "mine:collate", **settings)
    return load_sources([DatasetSource(data, eval_dataset, collate_fn), None, test_data], settings)[0]


def make_collator(items, collate_fn, directory, allows_data=False):
    rows = load_dataset(items, collate_fn).tensors
    StoredRows.write(directory, rows)
    return Collator(
        json.loads(json.dumps(rows.schema)), store_collate_fn(collate_fn, StoredRows(directory), allows_data, directory)
    )


@pytest.mark.parametrize("collate_fn", [pad_tokens, pad_with_lengths, pad_with_mask, truncate_and_pad_to_multiple])
def test_stored_collate_fn_takes_unseen_lengths_and_passes_a_collated_batch_through(collate_fn, tmp_path):
    collator = make_collator(make_sequences(60, lengths=(5, 6)), collate_fn, tmp_path)
    items = [make_sequences(1, lengths=(length, length + 1))[0] for length in (100, 17, 8, 1)]
    expected = [{name: array[0] for name, array in split_batch(collate_fn([item]), 1)[1].items()} for item in items]
    for rows in [items, [tokens.tolist() for tokens, _ in items], pd.DataFrame({"x": [item[0] for item in items]})]:
        np.testing.assert_equal(list(collator.iter_rows(rows)), expected)
    batch = split_batch(collate_fn(items), len(items))[1]
    np.testing.assert_equal(list(collator.iter_rows(batch)), list_items(batch))


TEXTS = convert_to_texts(make_sequences(300))
WORDS = [(text.replace(" ", "_"), label) for text, label in TEXTS]


def make_capturing_collate_fn(captured):
    def collate(items):
        assert captured is not None
        return tokenize_texts([(text.replace("_", " "), label) for text, label in items])

    return collate


@pytest.mark.parametrize(
    "captured",
    [
        TEXTS,
        dict(TEXTS),
        dict(WORDS),
        dict(enumerate(text for text, _ in TEXTS)),
        {"nested": [pd.DataFrame(TEXTS)]},
        np.zeros((300, 2)),
        SimpleNamespace(rows=TensorDataset(torch.zeros(300))),
    ],
    ids=["list", "dict", "single words", "by index", "frame", "array", "Dataset"],
)
def test_collate_fn_that_refers_to_rows_is_refused_unless_pickle_is_set(captured, tmp_path):
    with pytest.raises(sealtune.InputError, match=r"cannot be stored with the model.* of 300 entries.*`pickle=True`"):
        make_collator(WORDS, make_capturing_collate_fn(captured), tmp_path)
    assert list(make_collator(WORDS, make_capturing_collate_fn(captured), tmp_path, True).iter_rows(["7"]))


def test_collate_fn_may_refer_to_a_vocabulary_and_a_slice_omits_its_base(tmp_path):
    vocabulary, base = {f"word{index}": index for index in range(5000)}, torch.arange(1000.0) + 0.123
    collator = make_collator(TEXTS, make_capturing_collate_fn([vocabulary, list(vocabulary), base[:2]]), tmp_path)
    assert next(collator.iter_rows(["7 9"]))["0"].tolist() == [7, 9]
    assert base[500:504].numpy().tobytes() not in pickle.dumps(collator)


def test_pickle_of_another_python_version_names_both_versions():
    with pytest.raises(ValueError, match=r"pickled under Python 3\.2, which Python 3\.\d+ cannot run"):
        load_member("pickled_module", Parameters(payload=b"", options={"python": "3.2"}))


class PatchNetwork(nn.Module):
    """Its `forward` branches on the length, and truncates."""

    def __init__(self, *_):
        super().__init__()
        self.embed, self.patch, self.head = nn.Embedding(40, 8), nn.Conv1d(8, 8, 4, stride=4), nn.Linear(8, 1)

    def forward(self, tokens):
        if tokens.shape[1] % 4:
            tokens = nn.functional.pad(tokens, (0, -tokens.shape[1] % 4))
        return self.head(self.patch(self.embed(tokens[:, :32]).transpose(1, 2)).amax(dim=2))


@pytest.mark.system
@pytest.mark.parametrize("learner", [{"network": PatchNetwork, "max_epochs": 1}, {"fit": lambda *_: PatchNetwork()}])
def test_stored_model_equals_its_module_on_lengths_that_no_training_row_has(learner, databases):
    items = make_sequences(200, lengths=(8, 9))
    study = sealtune.tune(items, collate_fn=pad_tokens, trials=1, folds=1, workers=0, **learner)
    rows, (module,) = [[9] * length + [7] for length in (2, 25, 60)], study.load_models()
    expected = [module(torch.tensor([row])).sigmoid().item() for row in rows]
    np.testing.assert_allclose(study.predict(rows)["probability_1"], expected, atol=1e-6)


class SequenceDataset(list):
    def collate(self, items):
        return pad_tokens(items)


@pytest.mark.parametrize(
    ("collate_fn", "message"),
    [
        (None, "one shape, or tune with a `collate_fn`"),
        (mix_items, "different batches for the same items, as with mixup"),
        (lambda items: (pad_tokens(items)[0].T, pad_tokens(items)[1]), "batch_first=True"),
        (lambda items: (*pad_tokens(items), [len(tokens) for tokens, _ in items]), "as its last value"),
        (lambda items: (pad_tokens(items)[0], 1 - pad_tokens(items)[1]), r"labels \[0\] it returned \[1\]"),
        (lambda items: pad_tokens(items)[0], r"must return \(inputs, labels\)"),
        (lambda items: (pack_padded_sequence(*pad_with_lengths(items)[0], True), [0]), "PackedSequence"),
        (SequenceDataset(make_sequences(2)).collate, "method of a Dataset"),
    ],
)
def test_unusable_collate_fn_is_refused_with_the_cause(collate_fn, message):
    with pytest.raises(sealtune.InputError, match=message):
        load_dataset(make_sequences(60), collate_fn)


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
def test_packed_lstm_is_tuned_tested_and_served_on_unseen_lengths(databases):
    items, settings = make_sequences(600), SETTINGS | {"network": PackedLstm, "space": SPACE}
    study = sealtune.tune(items, collate_fn=pad_with_lengths, **settings | {"workers": 1})
    assert sealtune.Study("s").test().f1 > 0.9
    new_items = make_sequences(30, seed=1, lengths=(1, 30))
    new_items.sort(key=lambda item: -len(item[0]))
    predictions = sealtune.predict(study.promote().uri, new_items)
    pd.testing.assert_frame_equal(study.predict(pad_with_lengths(new_items)[0]), predictions)
    (module,) = study.load_models()
    logits = module(*pad_with_lengths(new_items)[0])[:, 0].detach()
    np.testing.assert_allclose(predictions["probability_1"], logits.sigmoid(), atol=1e-4)

    from mlflow.pyfunc import load_model, scoring_server

    from sealtune.tracking.models import download_model
    from sealtune.tracking.store import Tracking

    tracking = Tracking.from_environment(study.store.workspace)
    (logged,) = tracking.client.search_logged_models([tracking.client.get_experiment_by_name("s").experiment_id])
    with download_model(tracking, logged.model_id) as directory:
        model = load_model(str(directory))
    records = [{"tokens": tokens.tolist()} for tokens, _ in new_items]
    for key in ("inputs", "dataframe_records"):
        response = scoring_server.invocations(json.dumps({key: records}), "application/json", model, None)
        served = pd.DataFrame(json.loads(response.response)["predictions"])
        np.testing.assert_allclose(served["probability_1"], predictions["probability_1"], atol=1e-6)
    with pytest.raises(sealtune.RefusedError):
        sealtune.seal(items[::-1][:500], collate_fn=pad_tokens, name="t").test(train_pooling(items, pad_tokens))


@pytest.mark.system
def test_pickled_tokenizer_and_unmasked_network_predict_each_row_alone(databases):
    items = convert_to_texts(make_sequences(500))
    study = sealtune.tune(items, collate_fn=tokenize_texts, network=UnmaskedPooling, space=SPACE, **SETTINGS)
    assert study.test().f1 > 0.9
    texts = ["7 9", "9 " * 50, "6 8 9"]
    alone = pd.concat([study.predict([text]) for text in texts], ignore_index=True)
    pd.testing.assert_frame_equal(study.predict(texts), alone)


@pytest.mark.system
def test_fit_function_and_sealed_split_take_items_of_different_lengths(databases):
    def fit(params, train, validation):
        return train_pooling(train.inputs, pad_tokens)

    class RepeatedTokens(list):
        def __getitem__(self, index):
            tokens, label = super().__getitem__(index)
            return tokens.repeat(random.randint(1, 3)), label

    items = make_sequences(500)
    settings = {"collate_fn": pad_tokens, "fit": fit, "folds": 1, "workers": 0, "loader_workers": 1}
    study = sealtune.tune(RepeatedTokens(items), eval_dataset=items, **settings)
    assert study.test().f1 > 0.9
    assert study.predict([[7] * 40, [6]])["prediction"].tolist() == [1, 0]
    split = sealtune.seal(make_sequences(500, seed=1), collate_fn=pad_tokens)
    assert split.test(train_pooling(split.development, pad_tokens)).f1 > 0.9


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

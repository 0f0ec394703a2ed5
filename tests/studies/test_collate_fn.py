"""Datasets whose items go through a `collate_fn`."""

import json
import pickle
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import sealtune
from dataset_support import SETTINGS, SPACE, load_dataset, make_sequences, pad_with_lengths
from sealtune.data.collate import store_collate_fn
from sealtune_objectives.datasets import tensor_inputs
from sealtune_objectives.datasets.stored_rows import StoredRows, list_items
from sealtune_objectives.inference.collation import Collator, split_batch
from sealtune_objectives.inference.members import load_member
from sealtune_objectives.inference.model import Parameters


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


@pytest.mark.parametrize(("max_cache_bytes", "call_counts"), [(1 << 20, [0]), (10_000, range(1, 60)), (0, [60])])
def test_cached_rows_equal_collated_ones_after_a_batch_is_modified(max_cache_bytes, call_counts, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_inputs, "_MAX_CACHE_BYTES", max_cache_bytes)
    collator = make_collator(make_sequences(60), pad_with_lengths, tmp_path)
    rows, indices = tensor_inputs.CollatedRows(collator, StoredRows(tmp_path)), np.random.default_rng(0).permutation(60)
    expected = [collator.collate_row(item) for item in list_items(rows.items.take(indices))]
    for batch in rows.iter_batches(np.arange(60)):
        batch["0"][:] = 0
    with mock.patch.object(collator, "collate_row", wraps=collator.collate_row) as collate_row:
        np.testing.assert_equal([row for batch in rows.iter_batches(indices) for row in list_items(batch)], expected)
    assert collate_row.call_count in call_counts


TEXTS = convert_to_texts(make_sequences(300))
WORDS = [(text.replace(" ", "_"), label) for text, label in TEXTS]


def make_capturing_collate_fn(captured):
    def collate_items(items):
        assert captured is not None
        return tokenize_texts([(text.replace("_", " "), label) for text, label in items])

    return collate_items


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
    def collate_items(self, items):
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
        (SequenceDataset(make_sequences(2)).collate_items, "method of a Dataset"),
    ],
)
def test_unusable_collate_fn_is_refused_with_the_cause(collate_fn, message):
    with pytest.raises(sealtune.InputError, match=message):
        load_dataset(make_sequences(60), collate_fn)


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

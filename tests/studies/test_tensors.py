"""Arrays of any size, token ids, and Datasets."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import sealtune
from sealtune.data.arrays import load_arrays
from sealtune.data.table import Origin
from sealtune.settings import Settings
from sealtune.splits.hashing import Digests
from sealtune.tuning.inputs import load_sources
from sealtune_objectives.datasets import stored_rows
from sealtune_objectives.datasets.encoding import fit_scaling
from sealtune_objectives.datasets.stored_rows import StoredRows
from sealtune_objectives.inference.tensors import TensorRows, scale_tensors
from support import make_customer_frame

SETTINGS = {"name": "s", "trials": 1, "folds": 1, "max_epochs": 8, "batch_size": 32, "workers": 0}
FIXED_SPACE = {"norm": "none", "learning_rate": 0.02}


def make_tokens_and_numbers(n, seed):
    """Return rows that are positive if they contain token 7 and their first number is above 0."""
    rng = np.random.default_rng(seed)
    tokens, numbers = rng.integers(12, size=(n, 6)), rng.normal(size=(n, 3)).astype("f4")
    return torch.tensor(tokens), torch.tensor(numbers), torch.tensor((tokens == 7).any(axis=1) & (numbers[:, 0] > 0))


class FunctionDataset:
    def __init__(self, make_item, n):
        self.make_item, self.n = make_item, n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.make_item(index)


def load_tensor_table(data, **settings):
    return load_arrays({Origin.MAIN: data}, Settings(target="label", **settings))[0]


@pytest.mark.system
def test_dict_inputs_and_custom_hyperparameter_are_tuned_tested_and_promoted(databases):
    class TwoInputNetwork(nn.Module):
        def __init__(self, input_shape, n_outputs, dropout, norm, width):
            super().__init__()
            assert input_shape == {"tokens": (6,), "numbers": (3,)}
            self.embed, self.head = nn.Embedding(12, width), nn.Linear(width + 3, n_outputs)

        def forward(self, tokens, numbers):
            return self.head(torch.cat([self.embed(tokens).amax(1), numbers], dim=1))

    def make_items(tokens, numbers, labels):
        return [({"tokens": row[0], "numbers": row[1]}, row[2]) for row in zip(tokens, numbers, labels, strict=True)]

    tokens, numbers, labels = make_tokens_and_numbers(800, 0)
    dataset = FunctionDataset(make_items(tokens, numbers, labels).__getitem__, 800)
    study = sealtune.tune(
        dataset, network=TwoInputNetwork, space=FIXED_SPACE | {"width": {"choices": [8, 16]}}, **SETTINGS
    )
    assert study.params["width"] == 8
    assert sealtune.Study("s").test().f1 > 0.8
    tokens, numbers, labels = make_tokens_and_numbers(100, 1)
    predictions = sealtune.predict(
        study.promote().uri, FunctionDataset(make_items(tokens, numbers, labels).__getitem__, 100)
    )
    assert (predictions.prediction == labels.numpy()).mean() > 0.9
    json_inputs = {"numbers": numbers.tolist(), "tokens": tokens.double().numpy()}
    pd.testing.assert_frame_equal(study.predict(json_inputs), predictions)
    with pytest.raises(sealtune.InputError, match="type int64"):
        study.predict({"numbers": numbers, "tokens": tokens + 0.5})


@pytest.mark.system
def test_memmapped_images_are_augmented_only_in_training_and_matched_after_shuffling(databases, tmp_path):
    rng = np.random.default_rng(0)
    images, labels = (
        np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (400, 3, 64, 64)),
        rng.random(400) < 0.3,
    )
    images[:] = rng.integers(200, size=images.shape) + 40 * labels[:, None, None, None] * np.eye(3)[0, :, None, None]

    def build_network(input_shape, n_outputs, dropout, norm):
        class AugmentationCheck(nn.Linear):
            def forward(self, batch):
                if not torch.compiler.is_exporting():
                    assert bool(batch[:, 2].any()) != self.training
                return super().forward(batch.mean((2, 3)))

        return AugmentationCheck(input_shape[0], n_outputs)

    settings = SETTINGS | {
        "network": build_network,
        "space": FIXED_SPACE,
        "standardise": True,
        "augment": lambda batch: batch * torch.tensor([1, 1, 0])[:, None, None],
    }
    assert sealtune.tune((images, labels), **settings | {"workers": 1}).test().f1 > 0.9
    order = rng.permutation(400)[:350]
    shuffled_study = sealtune.tune((images[order], labels[order]), **settings | {"name": "t"})
    assert not shuffled_study.summary()["test_available"]
    with pytest.raises(sealtune.InputError, match="pass your own `network`"):
        sealtune.tune((images, labels), name="u", workers=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FunctionDataset(lambda index: (torch.zeros(1 + index % 2), index % 2), 50), "Pad or crop"),
        (FunctionDataset(lambda index: torch.ones(3) * index, 50), r"not \(inputs, label\)"),
        (FunctionDataset(lambda index: ("some text", index % 2), 50), "must be numbers"),
        ([{"x": [1.0, 2.0], "text": "word", "label": index % 2} for index in range(50)], "numbers.* for 'text'"),
        (torch.utils.data.ChainDataset([]), "IterableDataset.*map-style"),
        ((torch.utils.data.ChainDataset([]), np.zeros(50)), "IterableDataset.*map-style"),
        ((np.zeros((50, 3)), np.zeros(49)), r"50 rows of inputs, but labels"),
        (((np.zeros((50, 3)), np.zeros((40, 3))), np.zeros(50)), "one entry for each row"),
    ],
)
def test_invalid_tensors_raise_a_specific_error(data, message):
    with pytest.raises(sealtune.InputError, match=message):
        load_tensor_table(data)


@pytest.mark.parametrize("max_resident_elements", [0, 10**8])
def test_stored_rows_keep_their_values_and_dtypes(max_resident_elements, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_rows, "_MAX_RESIDENT_ELEMENTS", max_resident_elements)
    tokens, numbers, labels = make_tokens_and_numbers(60, 0)
    indices = np.arange(60)[::-2]
    StoredRows.write(tmp_path, load_tensor_table(TensorDataset(tokens, numbers, labels)).tensors.subset(indices))
    reloaded = TensorRows(StoredRows(tmp_path).load_model_input(np.array([3, 1]))).take(np.arange(2))
    for actual, expected in zip(reloaded.values(), (tokens, numbers), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy()[indices[[3, 1]]], strict=True)


@pytest.mark.parametrize(
    ("settings", "is_standardized"),
    [
        ({}, True),
        ({"standardise": False}, False),
        ({"network": "mine:build"}, False),
        ({"fit": "mine:fit"}, False),
        ({"network": "mine:build", "standardise": True}, True),
    ],
)
def test_only_the_builtin_network_standardizes_by_default(settings, is_standardized):
    tokens, _, labels = make_tokens_and_numbers(60, 0)
    table, resolved = load_arrays({Origin.MAIN: (tokens, labels)}, Settings(target="label", **settings))
    assert resolved.standardise is is_standardized
    expected = tokens.numpy().astype("float32" if is_standardized else "int64")
    np.testing.assert_array_equal(table.tensors.take(np.arange(60))["0"], expected, strict=True)


def test_hashes_of_large_rows_do_not_depend_on_the_learner():
    data = np.random.default_rng(0).integers(256, size=(40, 3, 64, 64), dtype="u1"), np.arange(40) % 2
    builtin, own = load_tensor_table(data), load_tensor_table(data, network="mine:build")
    assert "content_a" in own.frame
    assert Digests.from_table(builtin) == Digests.from_table(own)


def test_each_feature_is_scaled_separately(tmp_path, monkeypatch):
    monkeypatch.setattr("sealtune_objectives.inference.tensors._MAX_ELEMENTS_PER_CHUNK", 500)
    scales = 10.0 ** np.arange(6).reshape(3, 2)
    windows = np.random.default_rng(0).uniform(1, 2, size=(200, 3, 2)) * scales
    windows[:, 0, 0], windows[7, 1, 1] = 0.1, np.nan
    StoredRows.write(tmp_path, load_tensor_table((windows, np.arange(200) % 2)).tensors)
    rows = StoredRows(tmp_path)
    features = scale_tensors(fit_scaling(rows), rows.take(np.arange(200)))["0"].reshape(200, 6)
    np.testing.assert_allclose(features.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(features.std(axis=0), [0, 1, 1, 1, 1, 1], atol=0.01)


def test_stored_standardise_setting_matters_only_for_a_single_array():
    _, numbers, labels = make_tokens_and_numbers(60, 0)

    def describe_changes(data, target="label", **settings):
        requested = load_sources([data, None, None], Settings(target=target, network="mine:build", **settings))[1]
        return requested.describe_changes_from(requested.model_copy(update={"standardise": True}))

    assert describe_changes(make_customer_frame(), "churned") == []
    assert describe_changes(TensorDataset(numbers, labels)) == []
    assert describe_changes((numbers, labels)) == ["standardise was True and is now False"]
    assert describe_changes((numbers, labels), standardise=True) == []
    with pytest.raises(sealtune.InputError, match=r"`standardise=True` requires .* a single array"):
        describe_changes(TensorDataset(numbers, labels), standardise=True)
    with pytest.raises(sealtune.InputError, match="no effect on a table"):
        sealtune.tune(make_customer_frame(), target="churned", standardise=False)


class TabularDataset(FunctionDataset):
    """Has a `shape` and returns dicts of lists, as a Hugging Face Dataset does."""

    shape = (60, 2)


@pytest.mark.parametrize(
    "make_data",
    [
        lambda numbers, labels: list(zip(numbers, labels, strict=True)),
        lambda numbers, labels: tuple(zip(numbers, labels, strict=True)),
        lambda numbers, labels: list(map(list, zip(numbers.tolist(), labels.tolist(), strict=True))),
        lambda numbers, labels: TabularDataset(lambda row: {"x": numbers[row].tolist(), "label": labels[row]}, 60),
        lambda numbers, labels: (numbers.tolist(), labels),
        lambda numbers, labels: (numbers.bfloat16(), labels),
    ],
)
def test_sequences_of_items_and_bfloat16_tensors_keep_their_values(make_data):
    numbers, labels = torch.arange(180.0).reshape(60, 3), torch.arange(60) % 2
    table, _ = load_sources([make_data(numbers, labels), None, None], Settings(target="label", network="mine:build"))
    (actual,) = table.tensors.take(np.arange(60)).values()
    np.testing.assert_array_equal(actual, numbers)
    assert [table.classes[index]["value"] for index in table.labels] == labels.tolist()


def test_labels_are_separated_from_inputs_in_every_item_format():
    numbers, extra, labels = torch.randn(60, 3), torch.randn(60, 1), torch.arange(60) % 2
    for data, shapes in [
        ((TensorDataset(numbers, extra), labels), [[3], [1]]),
        ((TensorDataset(numbers, labels[:, None]), labels[:, None]), [[3]]),
        (TensorDataset(numbers, extra, labels), [[3], [1]]),
        (FunctionDataset(lambda index: {"x": numbers[index], "labels": labels[index]}, 60), [[3]]),
    ]:
        table = load_tensor_table(data)
        assert [part["shape"] for part in table.tensors.schema["parts"]] == shapes
        assert [table.classes[index]["value"] for index in table.labels] == labels.tolist()
    assert list(TensorRows(TensorDataset(numbers, extra), n_inputs=2).take(np.arange(2))) == ["0", "1"]

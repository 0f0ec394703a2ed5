"""Studies on a frozen encoder."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import sealtune
from support import run_cli

pytestmark = pytest.mark.usefixtures("databases")
SETTINGS = {"trials": 1, "folds": 2, "workers": 0, "baselines": False}
HEAD = {"hidden": [16], "max_epochs": 20, "batch_size": 64}
LOG = Path("encoded_rows.log")


class ImageEncoder(nn.Module):
    """Appends the size of each batch to `LOG`. It raises at the first batch after `interrupt` has been created."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))
        self.dropout = nn.Dropout(0.5)

    def forward(self, images):
        if Path("interrupt").exists() and count_encoded_rows() > 300:
            raise KeyboardInterrupt
        with LOG.open("a") as log:
            print(len(images), file=log)
        return self.dropout(self.scale * images.mean(1))


def count_encoded_rows():
    return sum(map(int, LOG.read_text().split())) if LOG.exists() else 0


def make_images(count=500):
    images = np.random.default_rng(0).normal(size=(count, 3, 5)).astype("float32")
    return images, images.mean(1)[:, 0] > 0.4


def fit_linear(params, train, validation):
    return LogisticRegression().fit(train.inputs, train.labels)


def build_network(input_shape, n_outputs, dropout, norm):
    return nn.Linear(input_shape[0], n_outputs)


@pytest.mark.parametrize(
    "head",
    [
        HEAD | {"baselines": True},
        {"fit": fit_linear},
        {"network": build_network, "space": {"learning_rate": 0.1}, "max_epochs": 10},
    ],
    ids=["built-in", "fit", "network"],
)
@pytest.mark.system
def test_encoder_runs_once_for_each_row_and_once_for_each_request(head):
    images, labels = make_images()
    study = sealtune.tune((images, labels), encoder=ImageEncoder(), **SETTINGS | head)
    assert 400 <= count_encoded_rows() < 500  # the checks run it on a few rows more
    LOG.unlink()
    assert study.test().f1 > 0.75
    assert 100 <= count_encoded_rows() < 150
    if head.get("baselines"):
        assert max(baseline["val_f1"] for baseline in study.summary()["baselines"].values()) > 0.85
        study.select(ensemble=True)
    uri = study.promote().uri
    LOG.unlink()
    assert (sealtune.predict(uri, images)["prediction"] == labels).mean() > 0.9
    assert count_encoded_rows() == len(images)


@pytest.mark.system
def test_interrupted_encoding_continues():
    settings = SETTINGS | {"name": "s", "encoder": ImageEncoder, "fit": fit_linear}
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        sealtune.tune(make_images(), **settings)
    Path("interrupt").unlink()
    LOG.unlink()
    assert sealtune.tune(make_images(), **settings).summary()["val_f1"] > 0.85
    assert 400 - 256 <= count_encoded_rows() < 256


@pytest.mark.system
def test_other_encoder_stops_the_resume_and_shares_the_one_test():
    settings = SETTINGS | {"fit": fit_linear}
    sealtune.tune(make_images(), name="first", encoder=ImageEncoder(), **settings).test()
    with pytest.raises(sealtune.InputError, match="encoder"):
        sealtune.tune(make_images(), name="first", encoder=ImageEncoder(2.0), **settings)
    with pytest.raises(sealtune.RefusedError):
        sealtune.tune(make_images(), name="second", encoder=nn.Flatten(), **settings).test()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": nn.Identity()}, r"\[row, feature\], got shape \(4, 3, 5\)"),
        ({"encoder": Apply(lambda images: images.flatten(1).log())}, "not finite"),
        ({"encoder": Apply(lambda images: (images - images.mean(0)).flatten(1))}, "alone in its batch"),
        ({"encoder": nn.Flatten(), "network": build_network, "augment": torch.neg}, "excludes `augment`"),
        ({"encoder": lambda: 3}, "nn.Module"),
    ],
)
def test_unusable_encoder_is_refused_before_the_search(settings, message):
    with pytest.raises(sealtune.InputError, match=message):
        sealtune.tune(make_images(), **SETTINGS, **settings)


def test_augmented_dataset_is_refused():
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image + torch.randn(()), label

    with pytest.raises(sealtune.InputError, match="augmented Dataset"):
        sealtune.tune(Noisy(*map(torch.tensor, make_images())), encoder=nn.Flatten(), **SETTINGS)


class LetterCounts(nn.Module):
    def forward(self, letters):
        return nn.functional.one_hot(letters, 128)[:, :, 97:123].sum(1).float()


def collate_letters(items):
    texts, labels = zip(*items, strict=True)
    letters = [torch.tensor(list(text.encode())) for text in texts]
    return pad_sequence(letters, batch_first=True), torch.tensor(labels)


@pytest.mark.system
def test_command_line_takes_a_column_of_text():
    generator = np.random.default_rng(0)
    texts = [
        " ".join(generator.choice(list("abcdefghijklmnopqrstuvwxyz"), generator.integers(4, 12))) for _ in range(600)
    ]
    pd.DataFrame({"text": texts, "label": ["z" in text for text in texts]}).to_csv("texts.csv", index=False)
    Path("letters.py").write_text(
        "import torch\nfrom torch import nn\nfrom torch.nn.utils.rnn import pad_sequence\n"
        + "".join(map(inspect.getsource, [LetterCounts, collate_letters]))
    )
    code = ["--encoder", "letters:LetterCounts", "--collate-fn", "letters:collate_letters"]
    run_cli("tune", "texts.csv", "--target", "label", "--trials", 1, "--workers", 0, *code)
    Path("letters.py").unlink()
    study = sealtune.Study("texts")
    assert study.test().f1 > 0.9
    predictions = sealtune.predict(study.promote().uri, pd.DataFrame({"text": ["abz", "abcdefghijklmnopqrst"]}))
    assert list(predictions["prediction"]) == [True, False]

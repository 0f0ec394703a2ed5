"""The tasks of payoff.py: real data with few positive rows, and a network that is large enough to memorize them."""

import gzip
import re
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor, nn

sys.path.append(str(Path(__file__).absolute().parents[1] / "examples"))

_WIDTH = 64
_VOCABULARY_SIZE, _MAX_TOKENS = 4096, 32
_SHIRT, _COAT = 6, 4
_IMAGE_COUNT = 10_000


@dataclass(frozen=True)
class Rows:
    inputs: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None

    def select_rows(self, mask: np.ndarray) -> "Rows":
        return Rows(self.inputs[mask], self.labels[mask], None if self.groups is None else self.groups[mask])

    def split_holdout(self, study_row_count: int, seed: int) -> tuple["Rows", "Rows"]:
        """Return about `study_row_count` random rows, and all other rows. No group has rows in both."""
        groups = np.arange(len(self.labels)) if self.groups is None else pd.factorize(self.groups)[0]
        ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
        is_in_study = ranks < np.sort(ranks)[study_row_count]
        return self.select_rows(is_in_study), self.select_rows(~is_in_study)


def load_images(data: Path, positive_class: int) -> Rows:
    def read_idx(name: str, header_bytes: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((data / "fashion-mnist" / name).read_bytes()), np.uint8, -1, header_bytes)

    images = read_idx("t10k-images-idx3-ubyte.gz", 16).reshape(_IMAGE_COUNT, 1, 28, 28)
    return Rows(images.astype(np.float32) / 255, read_idx("t10k-labels-idx1-ubyte.gz", 8) == positive_class)


def load_texts(data: Path, name: str) -> Rows:
    """Return hashed tokens, padded with 0. A text is positive if its mean rating, from -4 to 4, is at most -1.5."""
    lines = (data / "hutto_ICWSM_2014" / f"{name}_GroundTruth.txt").read_text(encoding="latin-1").strip().split("\n")
    texts = pd.DataFrame([line.split("\t", 2) for line in lines], columns=["id", "rating", "text"])
    tokens = np.zeros((len(texts), _MAX_TOKENS), np.int64)
    for index, text in enumerate(texts["text"]):
        words = re.findall(r"[\w']+|[^\w\s]+", text.lower())[:_MAX_TOKENS]
        tokens[index, : len(words)] = [1 + zlib.crc32(word.encode()) % (_VOCABULARY_SIZE - 1) for word in words]
    documents = texts["id"].str.split("_").str[0]  # the id of a review's sentence is `<review>_<sentence>`
    groups = None if documents.is_unique else documents.to_numpy(int)
    rows = Rows(tokens, texts["rating"].to_numpy(float) <= -1.5, groups)
    return rows.select_rows(~pd.DataFrame(tokens).duplicated().to_numpy())


def load_maneuvers(data: Path) -> Rows:
    """Return the windows of the earlier part of each history, in groups of days whose windows overlap no others."""
    from maneuvers.histories import read_histories
    from maneuvers.windows import LOOK_AHEAD, LOOK_BACK, build_windows

    windows = pd.concat([build_windows(history.split_by_time()[0]) for history in read_histories(data / "tle")])
    period_indices = windows["day"] // (LOOK_BACK + LOOK_AHEAD + 1)
    groups = windows.groupby(["satellite", period_indices.to_numpy()]).ngroup().to_numpy()
    inputs = windows.drop(columns=["satellite", "day", "orbit", "maneuver"]).to_numpy(np.float32)
    return Rows(inputs, windows["maneuver"].to_numpy(), groups).select_rows(period_indices.to_numpy() % 2 == 0)


def load_splice(data: Path) -> Rows:
    table = pd.read_csv(data / "tables" / "splice.csv")
    bases = table.drop(columns="class").to_numpy()
    one_hot = np.stack([bases == base for base in "ACGT"], axis=1)
    return Rows(one_hot.astype(np.float32), (table["class"] == "EI").to_numpy())


def build_norm(norm: str, channel_count: int, batch_norm: Callable[[int], nn.Module] = nn.BatchNorm1d) -> nn.Module:
    return {"batch": batch_norm(channel_count), "layer": nn.GroupNorm(1, channel_count), "none": nn.Identity()}[norm]


def build_hidden_layer(input_size: int, dropout: float, norm: str) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, _WIDTH), build_norm(norm, _WIDTH), nn.ReLU(), nn.Dropout(dropout))


def build_mlp(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        build_hidden_layer(int(np.prod(input_shape)), dropout, norm),
        build_hidden_layer(_WIDTH, dropout, norm),
        nn.Linear(_WIDTH, n_outputs),
    )


def build_image_cnn(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 8, 4, stride=3),
        build_norm(norm, 8, nn.BatchNorm2d),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(dropout),
        build_hidden_layer(16 * 4 * 4, dropout, norm),
        nn.Linear(_WIDTH, n_outputs),
    )


def build_sequence_cnn(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(input_shape[0], 16, 6, stride=3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(dropout),
        build_hidden_layer(16 * (input_shape[1] // 3 - 1), dropout, norm),
        nn.Linear(_WIDTH, n_outputs),
    )


class BagOfEmbeddings(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY_SIZE, 16)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.head = nn.Sequential(
            nn.Dropout(dropout), build_hidden_layer(16, dropout, norm), nn.Linear(_WIDTH, n_outputs)
        )

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens > 0).unsqueeze(2).float()
        return self.head((self.encode_tokens(tokens) * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1))


class RecurrentNetwork(BagOfEmbeddings):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__(input_shape, n_outputs, dropout, norm)
        self.gru = nn.GRU(16, 16, batch_first=True)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        return self.gru(self.embedding(tokens))[0]


class Transformer(BagOfEmbeddings):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__(input_shape, n_outputs, dropout, norm)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        return self.layer(self.embedding(tokens), src_key_padding_mask=tokens == 0)


@dataclass(frozen=True)
class Task:
    load_rows: Callable[[Path], Rows]
    network: Callable[..., nn.Module]
    study_row_count: int = 1500
    """The rows that sealtune receives, of which it seals a fifth."""


TASKS = {
    "shirts": Task(partial(load_images, positive_class=_SHIRT), build_image_cnn),
    "tweets": Task(partial(load_texts, name="tweets"), BagOfEmbeddings),
    "maneuvers": Task(load_maneuvers, build_mlp, 2000),
    "splice": Task(load_splice, build_sequence_cnn, 1000),
    "coats": Task(partial(load_images, positive_class=_COAT), build_mlp),
    "reviews": Task(partial(load_texts, name="amazonReviewSnippets"), BagOfEmbeddings),
    "tweets_gru": Task(partial(load_texts, name="tweets"), RecurrentNetwork),
    "tweets_transformer": Task(partial(load_texts, name="tweets"), Transformer),
}

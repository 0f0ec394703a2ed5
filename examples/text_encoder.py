"""Tune a head on a frozen text encoder, to find the clearly negative sentences. The promoted model takes raw text.

    python text_encoder.py tweets_GroundTruth.txt

Each line of the file has an id, a sentiment rating from -4 to 4 and a text, separated by tabs. Such files, rated by
people for Hutto and Gilbert (2014), are in the source distribution of `vaderSentiment`. The script requires
`pip install transformers`, and writes to the current directory.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import sealtune

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_NEGATIVE_RATING = -1.5
TOKENIZER = AutoTokenizer.from_pretrained(PRETRAINED)


def read_items(path: Path) -> list[tuple[str, int]]:
    rows = [line.split("\t", 2) for line in path.read_text(encoding="utf-8").splitlines()]
    return [(text, int(float(rating) < _MAX_NEGATIVE_RATING)) for _, rating, text in rows]


def collate(items: list[tuple[str, int]]) -> tuple[Tensor, Tensor]:
    texts, labels = zip(*items, strict=True)
    return TOKENIZER(list(texts), padding=True, truncation=True, return_tensors="pt")["input_ids"], torch.tensor(labels)


class SentenceEncoder(nn.Module):
    """Averages the token states of a pretrained transformer."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        states = self.transformer(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)


if __name__ == "__main__":
    study = sealtune.tune(read_items(Path(sys.argv[1])), name="negative", encoder=SentenceEncoder, collate_fn=collate)
    print(f"Test {study.test().headline()}")
    sentences = ["I hate this awful service.", "What a wonderful day! " * 30]
    print(sealtune.predict(study.promote().uri, sentences))

"""Fine-tune a pretrained text encoder on sentences of different lengths, to find the clearly negative ones.

    python text_encoder.py tweets_GroundTruth.txt

Each line of the file has an id, a sentiment rating from -4 to 4 and a text, separated by tabs. Such files, rated by
people for Hutto and Gilbert (2014), are in the source distribution of `vaderSentiment`. The script requires
`pip install transformers`, and writes to the current directory.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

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


class Classifier(nn.Module):
    """A pretrained encoder with a new head. Only the head and the last `tuned_layers` encoder layers are trained."""

    def __init__(self, input_shape: tuple, n_outputs: int, dropout: float, norm: str, tuned_layers: int) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False).requires_grad_(False)
        self.encoder.encoder.layer[-tuned_layers:].requires_grad_(True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.encoder.config.hidden_size, n_outputs))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True))


RECIPE = {
    "network": Classifier,
    "collate_fn": collate,
    "optimizer": lambda module, params: torch.optim.AdamW(
        module.parameters(), 5e-4, weight_decay=params["weight_decay"]
    ),
    "scheduler": lambda optimizer, total_steps: get_linear_schedule_with_warmup(
        optimizer, total_steps // 10, total_steps
    ),
    "space": {"norm": "layer", "weight_decay": (1e-3, 0.3), "tuned_layers": (1, 2)},
    "batch_size": 32,
}

if __name__ == "__main__":
    study = sealtune.tune(read_items(Path(sys.argv[1])), name="negative", trials=2, folds=1, max_epochs=2, **RECIPE)
    print(f"Test {study.test().headline()}")
    sentences = ["I hate this awful service.", "What a wonderful day! " * 30]
    print(sealtune.predict(study.promote().uri, sentences))

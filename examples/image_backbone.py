"""Fine-tune a pretrained ResNet, with augmentation and a cosine schedule, to find the eights among handwritten digits.

The images come with scikit-learn (Alpaydin and Kaynak, UCI). The script requires `pip install transformers`, and writes
to the current directory.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers import AutoModel

import sealtune

IMAGE_SIZE = 32


class Digits(torch.utils.data.Dataset):
    def __init__(self, is_augmented: bool) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32)
        self.labels = digits.target == 8
        self.is_augmented = is_augmented

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = nn.functional.interpolate(self.images[index, None, None], IMAGE_SIZE, mode="bilinear")[0]
        if self.is_augmented:
            image = image.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(1, 2)) + 0.1 * torch.randn_like(image)
        return image.expand(3, -1, -1), int(self.labels[index])


class Classifier(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained("microsoft/resnet-18")
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(512, n_outputs))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).pooler_output)


def make_optimizer(module: Classifier, params: dict) -> torch.optim.Optimizer:
    groups = [{"params": module.backbone.parameters(), "lr": 3e-4}, {"params": module.head.parameters(), "lr": 3e-3}]
    return torch.optim.AdamW(groups, weight_decay=params["weight_decay"], fused=True)


RECIPE = {
    "network": Classifier,
    "loss": nn.CrossEntropyLoss(label_smoothing=0.05),
    "optimizer": make_optimizer,
    "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR,
    "grad_clip": 1.0,
    "space": {"norm": "batch", "weight_decay": (1e-3, 0.3)},
    "batch_size": 64,
}

if __name__ == "__main__":
    images = Digits(is_augmented=False)
    study = sealtune.tune(
        Digits(is_augmented=True), eval_dataset=images, name="eights", trials=2, folds=1, max_epochs=2, **RECIPE
    )
    print(f"Test {study.test().headline()}")
    uri = study.promote().uri
    print(sealtune.predict(uri, torch.stack([images[index][0] for index in (7, 8)])))
    print(type(sealtune.load_models(uri)[0]))

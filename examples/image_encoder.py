"""Tune a head on a frozen ResNet, to find the eights among handwritten digits. The promoted model takes images.

The images come with scikit-learn (Alpaydin and Kaynak, UCI). The script requires `pip install transformers`, and writes
to the current directory.
"""

from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers import AutoModel

import sealtune

IMAGE_SIZE = 64


class ImageEncoder(nn.Module):
    """Takes gray images `[row, height, width]` with values from 0 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained("microsoft/resnet-18")

    def forward(self, images: Tensor) -> Tensor:
        resized = nn.functional.interpolate(images[:, None], IMAGE_SIZE, mode="bilinear")
        return self.backbone((resized.expand(-1, 3, -1, -1) - 0.45) / 0.225).pooler_output.flatten(1)


if __name__ == "__main__":
    digits = load_digits()
    images, is_eight = (digits.images / 16).astype("float32"), (digits.target == 8).astype(int)
    study = sealtune.tune((images, is_eight), name="eights", encoder=ImageEncoder)
    print(f"Test {study.test().headline()}")
    print(sealtune.predict(study.promote().uri, images[7:9]))

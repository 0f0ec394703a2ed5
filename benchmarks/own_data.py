"""Compare a study with a hand-written loop, on one core, on a 4 GB Dataset that is read from disk."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from harness import create_sandbox, print_heading, print_row, run_parts

IMAGE_SHAPE, N_IMAGES, EPOCHS, BATCH_SIZE = (3, 64, 64), 82_000, 2, 64
IMAGE_BYTES = 4 * int(np.prod(IMAGE_SHAPE))


class ImageDataset(Dataset):
    """Reads one image at a time from a single file. Every tenth is positive and has a brighter first channel."""

    def __len__(self) -> int:
        return N_IMAGES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = np.fromfile("images", np.float32, IMAGE_BYTES // 4, offset=index * IMAGE_BYTES)
        return torch.from_numpy(pixels.reshape(IMAGE_SHAPE)), int(index % 10 == 0)


def write_images(path: Path) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(N_IMAGES // 1000):
            images = random.random((1000, *IMAGE_SHAPE), np.float32)
            images[::10, 0] += 0.05
            images.tofile(file)


def build_network(input_shape: tuple[int, ...], n_outputs: int, dropout: float, norm: str) -> nn.Module:
    convolutions = nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()
    return nn.Sequential(
        *convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(32, n_outputs)
    )


def run_manual_loop() -> None:
    """Train and validate on the same numbers of rows as a study with `folds=1`."""
    torch.set_num_threads(1)
    order = np.random.default_rng(0).permutation(N_IMAGES).tolist()
    train, validation = order[: int(0.64 * N_IMAGES)], order[int(0.64 * N_IMAGES) : int(0.8 * N_IMAGES)]
    network = build_network(IMAGE_SHAPE, 1, 0.15, "none")
    optimizer = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
    started = time.perf_counter()
    for _ in range(EPOCHS):
        network.train()
        for images, labels in DataLoader(Subset(ImageDataset(), train), BATCH_SIZE, shuffle=True):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(network(images)[:, 0], labels.float()).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            for images, _ in DataLoader(Subset(ImageDataset(), validation), BATCH_SIZE):
                network(images)
    print(json.dumps({"training": time.perf_counter() - started}))


def run_study() -> None:
    import sealtune

    settings = {"trials": 1, "folds": 1, "max_epochs": EPOCHS, "batch_size": BATCH_SIZE, "workers": 1}
    study = sealtune.tune(ImageDataset(), network=build_network, space={"norm": "none"}, **settings)
    print(json.dumps({"training": study.store.trials.list_trials()[0].duration.total_seconds()}))


def benchmark_dataset(_: Path) -> None:
    print_heading(
        f"{N_IMAGES * IMAGE_BYTES / 1e9:.1f} GB of images", "Seconds per epoch", "Whole process", "Peak memory"
    )
    with create_sandbox() as sandbox:
        write_images(sandbox.directory / "images")
        for name, function in (("Hand-written loop", "run_manual_loop"), ("sealtune", "run_study")):
            run = sandbox.measure_process(
                sys.executable, "-c", f"import own_data; own_data.{function}()", track_memory=True
            )
            print_row(name, run.output["training"] / EPOCHS, f"{run.seconds:.0f} s", f"{run.peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    run_parts(__doc__, {"dataset": benchmark_dataset})

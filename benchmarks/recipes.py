"""Compare an epoch of the fine-tuning example with an epoch of a hand-written loop, on one core.

Both sides train and validate on the same numbers of rows, and their first epoch is not counted.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

import sealtune
from harness import print_heading, print_row, run_parts

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import image_backbone

EPOCH_COUNT = 4


def run_manual_loop(recipe: dict[str, Any], dataset: Any, eval_dataset: Any) -> None:
    order = torch.randperm(len(dataset)).tolist()
    train, validation = order[: int(0.64 * len(order))], order[int(0.64 * len(order)) : int(0.8 * len(order))]
    options = {"batch_size": recipe["batch_size"], "collate_fn": recipe.get("collate_fn")}
    train_loader = DataLoader(Subset(dataset, train), shuffle=True, **options)
    module = recipe["network"](None, 2, 0.15, "none")
    optimizer = recipe["optimizer"](module, {"weight_decay": 0.01})
    scheduler = recipe["scheduler"](optimizer, EPOCH_COUNT * len(train_loader))
    loss = recipe.get("loss", torch.nn.CrossEntropyLoss())
    for _ in range(EPOCH_COUNT):
        module.train()
        for inputs, labels in train_loader:
            optimizer.zero_grad()
            loss(module(inputs), labels).backward()
            if "grad_clip" in recipe:
                torch.nn.utils.clip_grad_norm_(module.parameters(), recipe["grad_clip"])
            optimizer.step()
            scheduler.step()
        module.eval()
        with torch.no_grad():
            for inputs, labels in DataLoader(Subset(eval_dataset, validation), **options):
                loss(module(inputs), labels)


def time_epochs(recipe: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `recipe` with a scheduler that appends the time of each epoch's last step to `path`."""

    def make_scheduler(optimizer: torch.optim.Optimizer, total_steps: int) -> Any:
        step_count = 0

        def record_step(*_: object) -> None:
            nonlocal step_count
            step_count += 1
            if step_count % (total_steps // EPOCH_COUNT) == 0:
                with path.open("a") as file:
                    print(time.time(), file=file)

        optimizer.register_step_post_hook(record_step)
        return recipe["scheduler"](optimizer, total_steps)

    return recipe | {"scheduler": make_scheduler}


def compare_epochs(name: str, recipe: dict[str, Any], dataset: Any, eval_dataset: Any = None) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as workspace, contextlib.chdir(workspace):
        os.environ["SEALTUNE_LEDGER"] = str(Path(workspace, "ledger"))
        paths = Path(workspace, "manual"), Path(workspace, "study")
        run_manual_loop(time_epochs(recipe, paths[0]), dataset, eval_dataset or dataset)
        settings = time_epochs(recipe, paths[1]) | {"max_epochs": EPOCH_COUNT}
        sealtune.tune(dataset, eval_dataset=eval_dataset, trials=1, folds=1, device="cpu", quiet=True, **settings)
        times = (map(float, path.read_text().split()) for path in paths)
        manual, study = (statistics.median(end - start for start, end in pairwise(each)) for each in times)
    print_row(name, manual, study, study / manual)


if __name__ == "__main__":
    print_heading("Seconds per epoch", "Hand-written loop", "sealtune", "Ratio")
    parts = {
        "image": lambda _: compare_epochs(
            "ResNet-18", image_backbone.RECIPE, image_backbone.Digits(True), image_backbone.Digits(False)
        ),
    }
    run_parts(__doc__, parts)

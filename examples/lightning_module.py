"""Tune the regularizers of a LightningModule on handwritten digits, with live curves and checkpoints.

Stop the script at any moment and run it again: it continues from the last epoch. It requires `pip install lightning`,
and writes to the current directory.
"""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import sealtune


class DigitClassifier(lightning.LightningModule):
    def __init__(self, dropout: float, weight_decay: float, norm: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        normalize = {"batch": nn.BatchNorm2d(32), "layer": nn.GroupNorm(1, 32), "none": nn.Identity()}[norm]
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 3), normalize, nn.ReLU(), nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * 6 * 6, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images / 16)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.compute_loss(batch, "train_loss")

    def validation_step(self, batch: list[Tensor]) -> Tensor:
        return self.compute_loss(batch, "val_loss")

    def compute_loss(self, batch: list[Tensor], name: str) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log(name, loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3, weight_decay=self.hparams.weight_decay)


def create_loader(rows: Any, shuffle: bool) -> DataLoader:
    return DataLoader(TensorDataset(torch.tensor(rows.inputs), torch.tensor(rows.labels)), 64, shuffle)


def fit(params: dict[str, Any], train: Any, validation: Any) -> DigitClassifier:
    def report_epoch(trainer: lightning.Trainer, _: Any) -> None:
        train.report(epoch=trainer.current_epoch, loss=trainer.callback_metrics["train_loss"])
        validation.report(epoch=trainer.current_epoch, loss=trainer.callback_metrics["val_loss"])

    directory = train.checkpoint_directory
    save_best = ModelCheckpoint(directory, "best", monitor="val_loss", enable_version_counter=False)
    save_last = ModelCheckpoint(directory, "last", enable_version_counter=False)
    stop_early = EarlyStopping("val_loss", patience=params["patience"])
    is_gpu = train.device != "cpu"
    trainer = lightning.Trainer(
        accelerator="gpu" if is_gpu else "cpu",
        devices=[torch.device(train.device).index] if is_gpu else 1,
        max_epochs=20,
        callbacks=[LambdaCallback(on_train_epoch_end=report_epoch), stop_early, save_best, save_last],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = DigitClassifier(params["dropout"], params["weight_decay"], params["norm"])
    last_path = directory / "last.ckpt"
    loaders = create_loader(train, shuffle=True), create_loader(validation, shuffle=False)
    trainer.fit(module, *loaders, ckpt_path=last_path if last_path.exists() else None)
    return DigitClassifier.load_from_checkpoint(save_best.best_model_path)


if __name__ == "__main__":
    digits = load_digits()
    images = digits.images[:, None].astype("float32")
    study = sealtune.tune(
        (images, digits.target), fit=fit, space=sealtune.REGULARIZATION_SPACE, name="digits", trials=3, folds=1
    )
    print(f"Test {study.test().headline()}")
    print(sealtune.predict(study.promote().uri, images[:3]).prediction)

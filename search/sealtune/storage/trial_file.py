"""The file that holds one trial's curves, out-of-fold logits and fold models."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from sealtune.storage import upgrades
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.weights import flatten_weights, unflatten_weights
from sealtune_objectives.learner import Curves, FoldModel, FoldResult, Job


@dataclass(frozen=True)
class TrialOutputs:
    """A trial's arrays. `logits` and `offsets` are empty unless the trial is complete."""

    curves: Curves
    logits: Array = field(default_factory=lambda: np.empty(0))
    offsets: Array = field(default_factory=lambda: np.empty(0))


def write_trial_file(path: Path, outputs: TrialOutputs, fold_models: list[FoldModel], **metadata: str) -> None:
    tensors = {"logits": outputs.logits, "offsets": outputs.offsets}
    tensors |= {f"curves/{name}": curve for name, curve in outputs.curves.items()}
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    weights = flatten_weights([model.parameters.tensors for model in fold_models])
    tensors |= {f"tensors/{name}": array for name, array in weights.items()}
    for index, model in enumerate(fold_models):
        tensors[f"payloads/{index}"] = np.frombuffer(model.parameters.payload, np.uint8)
    descriptions = [{"kind": model.kind, "options": model.parameters.options} for model in fold_models]
    write_atomic(path, safetensors.numpy.save(tensors, {"format": "3", "models": json.dumps(descriptions), **metadata}))


def read_outputs(path: Path) -> TrialOutputs:
    with safetensors.safe_open(path, "numpy") as file:
        curves = _read_group(file, "curves/") if file.metadata() else upgrades.read_curves(file)
        return TrialOutputs(curves, file.get_tensor("logits"), file.get_tensor("offsets"))


def read_fold_models(path: Path) -> list[FoldModel]:
    with safetensors.safe_open(path, "numpy") as file:
        if not file.metadata():
            return upgrades.read_fold_models(path)
        tensors = unflatten_weights(_read_group(file, "tensors/"))
        models = []
        for index, description in enumerate(json.loads(file.metadata()["models"])):
            payload = file.get_tensor(f"payloads/{index}").tobytes()
            parameters = Parameters(tensors.get(index, {}), payload, description["options"])
            models.append(FoldModel(description["kind"], parameters))
        return models


def write_fold_result(path: Path, result: FoldResult) -> None:
    models = [result.model] if result.model else []
    write_trial_file(path, TrialOutputs(result.curves, result.logits), models, best_epoch=json.dumps(result.best_epoch))


def read_fold_result(path: Path, job: Job) -> FoldResult:
    with safetensors.safe_open(path, "numpy") as file:
        best_epoch = json.loads(file.metadata()["best_epoch"])
    outputs = read_outputs(path)
    return FoldResult(job, outputs.curves, next(iter(read_fold_models(path)), None), outputs.logits, best_epoch)


def _read_group(file: "safetensors.safe_open", prefix: str) -> dict[str, Array]:
    names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
    return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

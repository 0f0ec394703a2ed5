"""The files of trained models: those of a trial, of the finished folds of an unfinished trial, and of a refit."""

import hashlib
import json
import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from sealtune.storage import upgrades
from sealtune_objectives.atomic_write import open_atomic, write_atomic
from sealtune_objectives.inference.model import Parameters, Preprocessor, flatten_weights, unflatten_weights
from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import FROZEN_NAMES_KEY, Curves, FoldModel, FoldResult, Job, Params

_FROZEN_DIRECTORY = "frozen_weights"
_loaded_frozen_tensors = WeakValueDictionary[str, Array]()


@dataclass(frozen=True)
class TrialOutputs:
    """A trial's arrays. `logits` and `offsets` are empty unless the trial is complete."""

    curves: Curves
    logits: Array = field(default_factory=lambda: np.empty(0))
    offsets: Array = field(default_factory=lambda: np.empty(0))


def write_trial_file(
    path: Path, outputs: TrialOutputs, fold_models: list[FoldModel], study_directory: Path, **metadata: str
) -> None:
    """Write `outputs` and `fold_models` to one safetensors file.

    Frozen tensors are stored in `study_directory` under their digests, so that all folds and trials share them.
    """
    tensors = {"logits": outputs.logits, "offsets": outputs.offsets}
    tensors |= {f"curves/{name}": curve for name, curve in outputs.curves.items()}
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    descriptions, own_weights = [], []
    for index, (kind, parameters) in enumerate(fold_models):
        weights = dict(parameters.tensors)
        frozen_names = parameters.options.get(FROZEN_NAMES_KEY, ())
        digests = {name: _write_frozen_tensor(study_directory, weights.pop(name)) for name in frozen_names}
        descriptions.append({"kind": kind, "options": parameters.options, "frozen_digests": digests})
        own_weights.append(weights)
        tensors[f"payloads/{index}"] = np.frombuffer(parameters.payload, np.uint8)
    tensors |= {f"tensors/{name}": array for name, array in flatten_weights(own_weights).items()}
    write_atomic(path, safetensors.numpy.save(tensors, {"format": "4", "models": json.dumps(descriptions), **metadata}))


def _write_frozen_tensor(study_directory: Path, array: Array) -> str:
    array = np.asarray(array, order="C")
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(array.data)
    if not (path := study_directory / _FROZEN_DIRECTORY / f"{digest.hexdigest()}.npy").exists():
        with open_atomic(path) as file:
            np.save(file, array)
    return path.stem


def _read_frozen_tensor(study_directory: Path, digest: str) -> Array:
    """Return the same array to every model that is in memory, so that `Model.to_files` stores it once."""
    if (array := _loaded_frozen_tensors.get(digest)) is None:
        array = _loaded_frozen_tensors[digest] = np.load(study_directory / _FROZEN_DIRECTORY / f"{digest}.npy")
    return array


def read_outputs(path: Path) -> TrialOutputs:
    with safetensors.safe_open(path, "numpy") as file:
        curves = _read_group(file, "curves/") if file.metadata() else upgrades.read_curves(file)
        return TrialOutputs(curves, file.get_tensor("logits"), file.get_tensor("offsets"))


def read_fold_models(path: Path, study_directory: Path) -> list[FoldModel]:
    with safetensors.safe_open(path, "numpy") as file:
        if not file.metadata():
            return upgrades.read_fold_models(path)
        tensors = unflatten_weights(_read_group(file, "tensors/"))
        models = []
        for index, description in enumerate(json.loads(file.metadata()["models"])):
            payload = file.get_tensor(f"payloads/{index}").tobytes()
            digests = description.get("frozen_digests", {})
            frozen = {name: _read_frozen_tensor(study_directory, digest) for name, digest in digests.items()}
            parameters = Parameters(tensors.get(index, {}) | frozen, payload, description["options"])
            models.append(FoldModel(description["kind"], parameters))
        return models


def _read_group(file: "safetensors.safe_open", prefix: str) -> dict[str, Array]:
    names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
    return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


class CheckpointStore:
    """The checkpoints and finished folds of running trials. It is thread-safe."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._removed_numbers: set[int] = set()

    def get_directory(self, number: int, params: Params, fold_index: int) -> str:
        """Return a path that depends on `params`, because a kill just after `ask` frees the trial's number."""
        digest = hashlib.sha256(json.dumps(params, sort_keys=True).encode()).hexdigest()[:8]
        return str(self._root / f"{number}-{digest}" / f"fold-{fold_index}")

    def save_result(self, result: FoldResult) -> None:
        """Replace the fold's checkpoint directory with its result. If the write fails, the directory is kept."""
        job = result.job
        with self._lock, suppress(OSError):
            if job.checkpoint_directory and job.trial not in self._removed_numbers:
                outputs, models = TrialOutputs(result.curves, result.logits), [result.model] if result.model else []
                best_epoch = json.dumps(result.best_epoch)
                write_trial_file(_get_result_path(job), outputs, models, self._root.parent, best_epoch=best_epoch)
                shutil.rmtree(job.checkpoint_directory, ignore_errors=True)

    def load_result(self, job: Job) -> FoldResult | None:
        if not (path := _get_result_path(job)).exists():
            return None
        with safetensors.safe_open(path, "numpy") as file:
            best_epoch = json.loads(file.metadata()["best_epoch"])
        outputs, models = read_outputs(path), read_fold_models(path, self._root.parent)
        return FoldResult(job, outputs.curves, next(iter(models), None), outputs.logits, best_epoch)

    def remove_trial(self, number: int) -> None:
        with self._lock:
            self._removed_numbers.add(number)
            for directory in self._root.glob(f"{number}-*"):
                shutil.rmtree(directory, ignore_errors=True)

    def remove_others(self, kept_numbers: Collection[int]) -> None:
        for directory in self._root.glob("[0-9]*-*"):
            if (number := int(directory.name.partition("-")[0])) not in kept_numbers:
                self.remove_trial(number)
        with suppress(OSError):  # it does not exist, or is not empty
            self._root.rmdir()


def _get_result_path(job: Job) -> Path:
    return Path(f"{job.checkpoint_directory}.safetensors")


class RefitRecord(BaseModel):
    training_row_count: int
    epoch_count: int | None
    """None for a fit function, which runs its own training loop."""
    reference_indices: list[int]
    """The development rows whose logits are stored, so that the loaded model can be checked against them."""


class ExtraModelRecord(BaseModel):
    preprocessor: Preprocessor
    refit: RefitRecord | None = None
    """None for one model per fold, whose stored logits are out of fold."""


class ExtraModelStore:
    """Stores refits, final fits and the trees of an ensemble by key.

    Each entry has a trial file and a JSON record. The record is written last, so it marks a complete entry.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def __contains__(self, key: str) -> bool:
        return (self.directory / f"{key}.json").exists()

    def add_models(self, key: str, record: ExtraModelRecord, outputs: TrialOutputs, models: list[FoldModel]) -> None:
        write_trial_file(self.directory / f"{key}.safetensors", outputs, models, self.directory.parent)
        write_atomic(self.directory / f"{key}.json", record.model_dump_json().encode())

    def load_record(self, key: str) -> ExtraModelRecord:
        return ExtraModelRecord.model_validate_json((self.directory / f"{key}.json").read_bytes())

    def load_outputs(self, key: str) -> TrialOutputs:
        return read_outputs(self.directory / f"{key}.safetensors")

    def load_models(self, key: str) -> list[FoldModel]:
        return read_fold_models(self.directory / f"{key}.safetensors", self.directory.parent)

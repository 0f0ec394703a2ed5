"""A study's directory: its manifest, development rows, preprocessing, selection and claim."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from filelock import Timeout

from sealtune.errors import InputError, SealtuneError, StudyBusyError
from sealtune.settings import suggest_close_match
from sealtune.storage import upgrades
from sealtune.storage.claims import CLAIM_FILE_NAME, Claim
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.io import read_row_labels, write_frame, write_row_labels
from sealtune.storage.manifest import Manifest
from sealtune.storage.selection import Selection
from sealtune.storage.trial_file import ExtraModelStore, TrialOutputs, read_outputs, write_trial_file
from sealtune.storage.trials import TrialStore
from sealtune.storage.workspace import Workspace, to_directory_name
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.inference.model import DecisionRule, Preprocessor
from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import Preprocessing
from sealtune_objectives.problem import RAW_DIRECTORY, TENSOR_DIRECTORY, Fold, Problem
from sealtune_objectives.scoring.predictions import Predictions

if TYPE_CHECKING:
    import pandas as pd

    from sealtune_objectives.datasets.stored_rows import IndexedRows

_MANIFEST_FILE = "manifest.json"
_PREPROCESSING_FILE = "preprocessing.json"


@dataclass(frozen=True)
class DevelopmentRows:
    labels: Array
    clusters: Array
    row_ids: Array
    folds: tuple[Fold, ...]
    positions: Array
    """Each row's position in the study's whole table."""
    weights: Array | None = None

    @cached_property
    def validation_indices(self) -> Array:
        """The development row of each out-of-fold prediction."""
        return np.concatenate([fold.validation for fold in self.folds])

    @cached_property
    def validation_folds(self) -> Array:
        """The fold of each out-of-fold prediction."""
        return np.repeat(np.arange(len(self.folds)), [len(fold.validation) for fold in self.folds])

    def build_predictions(self, out_of_fold_logits: Array, decision_rule: DecisionRule) -> Predictions:
        indices = self.validation_indices
        predicted = decision_rule.predict_classes(out_of_fold_logits)
        return Predictions(self.labels[indices], out_of_fold_logits, predicted, self.clusters[indices])


class StudyStore:
    """A study's directory. The manifest is written last, so a directory without one is not a study."""

    def __init__(self, workspace: Workspace, name: str, functions: FunctionRegistry | None = None) -> None:
        self.workspace = workspace
        self.name = name
        self.path = workspace.studies / to_directory_name(name)
        self.functions = functions or FunctionRegistry(workspace)
        self.extra_models = ExtraModelStore(self.path / "extra_models")
        self.augmented_rows: IndexedRows | None = None
        """The user's Dataset, with all rows, if `tune` has passed it. Like `functions`, it is not stored."""

    @classmethod
    def list_all(cls, workspace: Workspace) -> list["StudyStore"]:
        manifests = sorted(workspace.studies.glob(f"*/{_MANIFEST_FILE}"))
        return [cls(workspace, _read_manifest(path).settings.name) for path in manifests]

    @classmethod
    def open_existing(cls, workspace: Workspace, name: str) -> "StudyStore":
        if (store := cls(workspace, name)).exists():
            return store
        names = [other.name for other in cls.list_all(workspace)]
        hint = suggest_close_match(name, names) or " `sealtune status` lists the studies of the current directory."
        raise InputError(f"There is no study {name!r} in {workspace.root}.{hint}")

    def exists(self) -> bool:
        return (self.path / _MANIFEST_FILE).exists()

    @contextmanager
    def lock_tuning(self) -> Iterator[None]:
        """Hold the lock for adding trials, or raise `StudyBusyError` if another process holds it."""
        try:
            lock = self.workspace.get_lock_file(f"tune-{self.path.name}").acquire(timeout=0.5)
        except Timeout:
            raise StudyBusyError(
                f"Another process is tuning study {self.name!r}. A study has one driver, for reproducibility. Wait "
                f"for that process or stop it. To use more hardware for one study, set `workers` or `ray`."
            ) from None
        with lock:
            yield

    @contextmanager
    def lock_exclusive(self) -> Iterator[None]:
        """Lock the study for a short operation. Waits for other such operations, but raises during a search."""
        with self.workspace.lock(f"step-{self.path.name}", f"study {self.name!r}"), self.lock_tuning():
            yield

    @cached_property
    def manifest(self) -> Manifest:
        return _read_manifest(self.path / _MANIFEST_FILE)

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomic(self.path / _MANIFEST_FILE, manifest.model_dump_json(indent=1).encode())
        self.manifest = manifest

    @cached_property
    def trials(self) -> TrialStore:
        return self.open_trials(self.manifest.id)

    def open_trials(self, study_id: str) -> TrialStore:
        return TrialStore(self.workspace, self.name, study_id, self.path / "trials")

    def write_development_rows(self, frame: "pd.DataFrame", rows: DevelopmentRows, row_labels: "pd.Index") -> None:
        arrays = {"labels": rows.labels, "units": rows.clusters, "row_ids": rows.row_ids, "positions": rows.positions}
        if rows.weights is not None:
            arrays["weights"] = rows.weights
        for index, fold in enumerate(rows.folds):
            arrays |= {f"train.{index}": fold.train, f"validation.{index}": fold.validation}
        write_atomic(self.path / "rows.safetensors", safetensors.numpy.save(arrays))
        write_frame(frame, self.path / "development.parquet")
        write_row_labels(row_labels, self.path)

    @cached_property
    def rows(self) -> DevelopmentRows:
        arrays = upgrades.upgrade_rows(safetensors.numpy.load_file(self.path / "rows.safetensors"))
        folds = tuple(
            Fold(arrays[f"train.{index}"], arrays[f"validation.{index}"]) for index in range(self.manifest.n_folds)
        )
        return DevelopmentRows(
            arrays["labels"], arrays["units"], arrays["row_ids"], folds, arrays["positions"], arrays.get("weights")
        )

    def load_development_frame(self, columns: list[str] | None = None) -> "pd.DataFrame":
        """Return the development rows, indexed by their positions in the study's whole table."""
        import pandas as pd

        return pd.read_parquet(self.path / "development.parquet", columns=columns).set_axis(self.rows.positions)

    def load_row_labels(self) -> "pd.Index | None":
        return read_row_labels(self.path)

    def list_development_columns(self) -> list[str]:
        import pyarrow.parquet

        return list(pyarrow.parquet.read_schema(self.path / "development.parquet").names)

    @property
    def has_tensors(self) -> bool:
        return not (self.manifest.features or upgrades.has_array_columns(self.manifest.format))

    @property
    def tensor_directory(self) -> Path:
        """Where the development rows are stored as the user passed them. The learner may read an encoder's outputs."""
        return self.path / (RAW_DIRECTORY if self.manifest.settings.encoder else TENSOR_DIRECTORY)

    def to_model_input(self, frame: "pd.DataFrame") -> Any:
        """Convert rows of `load_development_frame` to the form in which the user passed them."""
        if self.has_tensors:
            order = np.argsort(self.rows.positions)
            return self.load_model_input(order[np.searchsorted(self.rows.positions, frame.index, sorter=order)])
        return frame if self.manifest.features else upgrades.read_array_columns(frame, self.manifest.input_shape)

    def load_model_input(self, positions: Array) -> Any:
        """Return the development rows at `positions` in the form that the model accepts."""
        from sealtune_objectives.datasets.stored_rows import StoredRows

        if self.has_tensors:
            return StoredRows(self.tensor_directory).load_model_input(positions)
        return self.to_model_input(self.load_development_frame().iloc[positions])

    def load_baselines(self) -> dict[str, TrialOutputs]:
        """Return the outputs of each fitted baseline, by name."""
        return {path.stem: read_outputs(path) for path in sorted(self.path.glob("baselines/*.safetensors"))}

    def write_baseline(self, name: str, arrays: TrialOutputs) -> None:
        write_trial_file(self.path / "baselines" / f"{name}.safetensors", arrays, [], self.path)

    @cached_property
    def problem(self) -> Problem:
        rows = self.rows
        return Problem(rows.labels, len(self.manifest.classes), rows.clusters, rows.folds, weights=rows.weights)

    def load_preprocessing(self) -> Preprocessing:
        manifest = self.manifest
        if not (self.path / _PREPROCESSING_FILE).exists():
            return upgrades.read_preprocessing(
                self.path, manifest.format, manifest.n_folds, bool(manifest.settings.fit)
            )
        stored = json.loads((self.path / _PREPROCESSING_FILE).read_bytes())
        return Preprocessing(**stored | {"preprocessor": Preprocessor(**stored["preprocessor"])})

    def write_preprocessing(self, preprocessing: Preprocessing) -> None:
        write_atomic(self.path / _PREPROCESSING_FILE, json.dumps(preprocessing, default=vars).encode())

    def remove_checkpoints(self) -> None:
        """Remove the progress of every unfinished trial and refit."""
        for directory in (self.path / "checkpoints", *self.extra_models.directory.glob("*-checkpoints")):
            shutil.rmtree(directory, ignore_errors=True)

    def load_selection(self) -> Selection:
        path = self.path / "selection.json"
        if not path.exists():
            return Selection()
        return Selection.model_validate(upgrades.upgrade_selection(json.loads(path.read_bytes())))

    def write_selection(self, selection: Selection) -> None:
        write_atomic(self.path / "selection.json", selection.model_dump_json().encode())

    def load_claim(self) -> Claim | None:
        """Return the claim on this study's test rows, by any study. This copy survives the loss of the ledger."""
        path = self.path / CLAIM_FILE_NAME
        return Claim.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_claim(self, claim: Claim) -> None:
        write_atomic(self.path / CLAIM_FILE_NAME, claim.model_dump_json(indent=1).encode())


def _read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.model_validate(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise SealtuneError(f"{path} is damaged, or from a newer sealtune. Restore it, or upgrade.") from None

"""Uploads, downloads and loads the pickles of `load_models`.

They are artifacts of the study's run, so serving never reads them.
"""

import hashlib
import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow.artifacts

from sealtune.errors import InputError, SealtuneError
from sealtune.tracking.runs import StudyRuns
from sealtune.tracking.store import Tracking
from sealtune_objectives.inference.members import load_pickle
from sealtune_objectives.inference.model import Member, Model
from sealtune_objectives.inference.network import LOGIT_CORRECTION
from sealtune_objectives.serialization.pickled_models import PICKLE_DIRECTORY, get_pickle_path, load_model
from sealtune_objectives.serialization.user_code import is_module

_PICKLES_TAG = "sealtune.originals"


def load_user_models(model: Model, directory: Path) -> list[Any]:
    """Return one object for each member of `model`. `directory` is the one that `get_pickle_path` takes."""
    if any(member.kind == "mlp" for member in model.members):
        raise InputError(
            "`load_models` returns the models of `network` or `fit`. The built-in network is stored as NumPy arrays, "
            "which `predict` runs."
        )
    try:
        return [_load_member(member, directory) for member in model.members]
    except Exception as error:
        raise SealtuneError(f"Your model cannot be loaded as its own class: {error}. `predict` still works.") from error


def _load_member(member: Member, directory: Path) -> Any:
    parameters = member.parameters
    if member.kind == "skops":
        import skops.io

        return skops.io.loads(parameters.payload, trusted=parameters.options["trusted_types"])
    if member.kind == "pickle":
        return load_pickle(parameters)
    path = get_pickle_path(directory, parameters.payload)
    if not path.exists():
        raise ValueError("it was tuned by a version before 0.3.0, which did not store the class")
    weights: dict[str, Any] = dict(parameters.tensors)
    is_fitted = LOGIT_CORRECTION not in weights  # a fit function's trained weights are inside its payload
    if is_fitted and member.kind == "pickled_module":
        weights = load_pickle(parameters).state_dict() | weights
    elif is_fitted and member.kind == "torch_export":
        import torch

        weights = torch.export.load(io.BytesIO(parameters.payload)).state_dict | weights
    model = load_model(path.read_bytes(), weights)
    return model.eval() if is_module(model) else model


def upload_pickled_models(runs: StudyRuns, model: Model, model_id: str) -> None:
    """Upload the pickles of `model`, and record their run and their digest in a tag of its logged model."""
    client, paths = runs.tracking.client, _list_paths(model, runs.study.path)
    if not paths or client.get_run(runs.parent_id).info.lifecycle_stage != "active":
        return
    with runs.tracking.translate_artifact_errors():
        for path in paths:
            client.log_artifact(runs.parent_id, str(path), PICKLE_DIRECTORY)
    client.set_logged_model_tags(model_id, {_PICKLES_TAG: json.dumps([runs.parent_id, _compute_digest(paths)])})


@contextmanager
def download_pickled_models(tracking: Tracking, model: Model, model_id: str) -> Iterator[Path]:
    """Yield a temporary directory with the pickles of the logged model, if it has any."""
    tag = tracking.client.get_logged_model(model_id).tags.get(_PICKLES_TAG)
    with tempfile.TemporaryDirectory() as temp_directory:
        if tag:
            run_id, digest = json.loads(tag)
            mlflow.artifacts.download_artifacts(None, run_id, PICKLE_DIRECTORY, temp_directory, tracking.uri)
            if _compute_digest(_list_paths(model, Path(temp_directory))) != digest:
                raise SealtuneError(f"The artifacts `{PICKLE_DIRECTORY}` of run {run_id} changed after the upload.")
        yield Path(temp_directory)


def _list_paths(model: Model, directory: Path) -> list[Path]:
    paths = {get_pickle_path(directory, member.parameters.payload) for member in model.members}
    return sorted(filter(Path.exists, paths))


def _compute_digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()

"""Stores the pickles for `load_models` with the study's run, so that the logged model itself needs no pickle."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow.artifacts

from sealtune.errors import SealtuneError
from sealtune.tracking.runs import StudyRuns
from sealtune.tracking.store import Tracking
from sealtune_objectives.inference.model import Model
from sealtune_objectives.serialization.pickled_models import PICKLE_DIRECTORY, get_pickle_path

_ORIGINALS_TAG = "sealtune.originals"


def upload_originals(runs: StudyRuns, model: Model, model_id: str) -> None:
    """Upload the originals of `model`, and record their run and their digest in a tag of its logged model."""
    client, paths = runs.tracking.client, _list_paths(model, runs.study.path)
    if not paths or client.get_run(runs.parent_id).info.lifecycle_stage != "active":
        return
    with runs.tracking.translate_artifact_errors():
        for path in paths:
            client.log_artifact(runs.parent_id, str(path), PICKLE_DIRECTORY)
    client.set_logged_model_tags(model_id, {_ORIGINALS_TAG: json.dumps([runs.parent_id, _compute_digest(paths)])})


@contextmanager
def download_originals(tracking: Tracking, model: Model, model_id: str) -> Iterator[Path]:
    """Yield a temporary directory with the originals of the logged model, if it has any."""
    tag = tracking.client.get_logged_model(model_id).tags.get(_ORIGINALS_TAG)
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

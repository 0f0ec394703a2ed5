"""Logs a model as an MLflow pyfunc, and loads it back."""

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.models
import mlflow.pyfunc
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException

from sealtune.storage.upgrades import load_model_files
from sealtune.tracking.internals import delete_artifacts
from sealtune.tracking.pickled_models import upload_pickled_models
from sealtune.tracking.prediction_code import ENTRY_FILE, translate_loading_errors
from sealtune.tracking.runs import STUDY_TAG, TEST_TAG, StudyRuns
from sealtune.tracking.signature import build_input_example, build_signature
from sealtune.tracking.store import Tracking, fetch_all_pages
from sealtune.tracking.trial_runs import format_params, to_milliseconds
from sealtune_objectives.inference.model import CODE_DIRECTORY, Model
from sealtune_objectives.inference.predictor import read_files

DIGEST_TAG = "sealtune.model_digest"
PREDICTOR_DIRECTORY = Path("artifacts", "predictor")
_PARSES_INPUT = "sealtune_parses_input"  # as in `model_entry.py`, which cannot be imported without side effects


def log_model(
    runs: StudyRuns, name: str, params: dict[str, Any], model: Model, metrics: dict[str, float], run_id: str | None
) -> LoggedModel:
    """Return the logged model with the digest of `model`. If it is missing or incomplete, log it under `run_id`."""
    client = runs.tracking.client
    matches = client.search_logged_models([runs.experiment_id], f"tags.`{DIGEST_TAG}` = '{model.digest}'")
    if not matches:
        tags = {DIGEST_TAG: model.digest, STUDY_TAG: runs.study.manifest.id}
        model_name = name.replace(" ", "-").replace(".", "_")  # MLflow rejects a period
        matches = [client.create_logged_model(runs.experiment_id, model_name, run_id, tags, format_params(params))]
    logged: LoggedModel = matches[0]
    is_ready = str(logged.status) == "READY"
    if is_ready and client.list_logged_model_artifacts(logged.model_id):
        return logged
    with tempfile.TemporaryDirectory() as temp_directory:
        description = mlflow.models.Model(run_id=run_id, model_id=logged.model_id)
        directory = _save_pyfunc(model, Path(temp_directory), description)
        with runs.tracking.translate_artifact_errors():
            client.log_model_artifacts(logged.model_id, str(directory))
    upload_pickled_models(runs, model, logged.model_id)
    if run_id and not is_ready:
        outputs = client.get_run(run_id).outputs.model_outputs  # an attempt that was killed may have linked it
        if logged.model_id not in [output.model_id for output in outputs]:
            client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        log_model_metrics(runs, logged, {f"model_{key}": value for key, value in metrics.items()})
    client.finalize_logged_model(logged.model_id, "READY")
    return logged


def delete_superseded_models(runs: StudyRuns, kept_digests: set[str]) -> None:
    """Delete the study's logged models that are neither tested, registered nor in `kept_digests`."""
    tracking, client = runs.tracking, runs.tracking.client
    study_filter = f"tags.`{STUDY_TAG}` = '{runs.study.manifest.id}'"
    for model in fetch_all_pages(client.search_logged_models, [runs.experiment_id], study_filter):
        is_kept = model.tags.get(DIGEST_TAG) in kept_digests or TEST_TAG in model.tags
        if is_kept or find_registered_versions(tracking, model):
            continue
        try:  # the record is deleted first, so that a kill leaves no READY model with missing files
            client.delete_logged_model(model.model_id)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":  # a user who may edit an experiment may not delete from it
                raise
        else:
            with tracking.translate_artifact_errors():
                delete_artifacts(model.artifact_location, tracking.uri)


def log_model_metrics(runs: StudyRuns, model: LoggedModel, metrics: dict[str, float]) -> None:
    """Log metrics that MLflow shows on both the model and its source run, unless that run is deleted."""
    client = runs.tracking.client
    dataset = runs.build_dataset_input().dataset
    if model.source_run_id and client.get_run(model.source_run_id).info.lifecycle_stage == "active":
        metadata = {"model_id": model.model_id, "dataset_name": dataset.name, "dataset_digest": dataset.digest}
        points = [Metric(name, value, to_milliseconds(None), 0, **metadata) for name, value in metrics.items()]
        client.log_batch(model.source_run_id, points, synchronous=True)


def find_registered_versions(tracking: Tracking, model: LoggedModel) -> list[Any]:
    """Return the versions registered from `model` or its source run, by `promote` or manually."""
    filters = [f"source_path LIKE '%{model.model_id}%'"]  # matches its URI and its artifact location
    if model.source_run_id:
        filters.append(f"run_id = '{model.source_run_id}'")
    versions = [
        entry
        for filter_string in filters
        for entry in fetch_all_pages(tracking.client.search_model_versions, filter_string)
    ]
    return list({(entry.name, entry.version): entry for entry in versions}.values())


def tag_model_versions(tracking: Tracking, model: LoggedModel) -> None:
    """List the model's versions in a tag. Without it, MLflow's UI shows the model as "Not registered"."""
    versions = [
        {"name": entry.name, "version": int(entry.version)}
        for entry in find_registered_versions(tracking, model)
        if entry.source == f"models:/{model.model_id}"
    ]
    tracking.client.set_logged_model_tags(model.model_id, {"mlflow.modelVersions": json.dumps(versions)})


@contextmanager
def download_model(tracking: Tracking, model_id: str) -> Iterator[Path]:
    """Yield a temporary directory that holds the logged model."""
    location = tracking.client.get_logged_model(model_id).artifact_location
    with tempfile.TemporaryDirectory() as temp_directory:
        yield Path(mlflow.artifacts.download_artifacts(location, dst_path=temp_directory, tracking_uri=tracking.uri))


def read_model(directory: Path) -> Model:
    """Read a downloaded model as a value, without running the code that was logged with it."""
    files = read_files(directory / PREDICTOR_DIRECTORY)
    if (directory / ENTRY_FILE).exists():  # MLflow runs this copy, so it is the one that the digest must cover
        files[f"{CODE_DIRECTORY}/{ENTRY_FILE}"] = (directory / ENTRY_FILE).read_bytes()
    return load_model_files(files)


def load_pyfunc(directory: Path) -> Any:
    """Load a downloaded model as a user would. It runs the code that was logged with it."""
    with translate_loading_errors():
        return mlflow.pyfunc.load_model(str(directory), suppress_warnings=True)


def get_library_versions(model: Model) -> dict[str, str]:
    """Return the versions that the model needs, without local parts such as `+cpu`, which no index serves."""
    return {name: version(name).partition("+")[0] for name in ["mlflow", *model.packages]}


def _save_pyfunc(model: Model, temp_directory: Path, description: mlflow.models.Model) -> Path:
    predictor_directory, output_directory = temp_directory / PREDICTOR_DIRECTORY.name, temp_directory / "model"
    (predictor_directory / CODE_DIRECTORY).mkdir(parents=True)
    for name, content in model.to_files().items():
        (predictor_directory / name).write_bytes(content)
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(output_directory),
            python_model=str(predictor_directory / CODE_DIRECTORY / ENTRY_FILE),
            artifacts={"predictor": str(predictor_directory)},
            mlflow_model=description,
            pip_requirements=[f"{name}=={number}" for name, number in get_library_versions(model).items()],
            signature=build_signature(model.schema),
            input_example=build_input_example(model.schema),
            metadata={_PARSES_INPUT: True},
        )
    return output_directory

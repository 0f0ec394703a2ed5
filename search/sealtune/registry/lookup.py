"""Resolves a study name or a model URI to a model."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
from threadpoolctl import threadpool_limits

from sealtune.candidates.candidate import load_candidate
from sealtune.candidates.reproduction import get_verified_model
from sealtune.errors import InputError, SealtuneError
from sealtune.storage.study_store import StudyStore
from sealtune.storage.workspace import Workspace
from sealtune.tracking.pickled_models import load_user_models
from sealtune.tracking.prediction_code import load_predictor
from sealtune.tracking.store import Tracking
from sealtune_objectives.inference.model import Model, Schema

_MAX_THREADS = 4  # each holds the features of one chunk
_blas_limit_lock = threading.Lock()
"""Serializes changes of the BLAS thread limit, which is global to the process."""


def resolve_model(workspace: Workspace, reference: str) -> tuple[Schema, Callable[[Any], Any]]:
    """Return a model's schema and its predict function.

    `reference` is a study's name, `models:/NAME@ALIAS` or `models:/NAME/VERSION`. A registered model runs the code
    that was logged with it.
    """
    if not reference.startswith("models:/"):
        return resolve_study_model(StudyStore.open_existing(workspace, reference))
    from sealtune.tracking.models import load_pyfunc

    with _download_version(Tracking.from_environment(workspace), reference) as (model, _, directory):
        return model.schema, get_parallel_predict(load_pyfunc(directory).unwrap_python_model().predictor, model)


def resolve_study_model(study: StudyStore) -> tuple[Schema, Callable[[Any], Any]]:
    """Return the schema and the predict function of the study's candidate, after its reproduction check."""
    model = get_verified_model(study, load_candidate(study))
    return model.schema, get_parallel_predict(load_predictor(model), model)


def load_registered_pickled_models(workspace: Workspace, uri: str) -> list[Any]:
    from sealtune.tracking.pickled_models import download_pickled_models

    tracking = Tracking.from_environment(workspace)
    with (
        _download_version(tracking, uri) as (model, model_id, _),
        download_pickled_models(tracking, model, model_id) as directory,
    ):
        return load_user_models(model, directory)


@contextmanager
def _download_version(tracking: Tracking, reference: str) -> Iterator[tuple[Model, str, Path]]:
    """Yield a registered model with a verified digest, the id of its logged model, and the directory of its files."""
    from sealtune.registry.registered_model import RegisteredModel
    from sealtune.tracking.models import DIGEST_TAG, download_model, read_model

    if not (match := re.fullmatch(r"models:/([^/@]+)(?:@(.+)|/(\d+))", reference)):
        raise InputError(f"{reference!r} is neither models:/NAME@champion nor models:/NAME/VERSION.")
    name, alias, number = match.groups()
    with tracking.translate_errors():
        registered = RegisteredModel(tracking, name)
        aliases = registered.get_aliases()
        if alias and alias not in aliases:
            raise InputError(f"Model {name!r} has no alias {alias!r}. It has: {', '.join(aliases) or 'none'}.")
        version = registered.get_version(aliases[alias] if alias else int(number))
        if DIGEST_TAG not in version.tags:
            raise InputError(f"{reference} was not promoted by sealtune. Load it with mlflow.pyfunc.load_model.")
        model_id = version.source.removeprefix("models:/")
        with download_model(tracking, model_id) as directory:
            model = read_model(directory)
            if model.digest != version.tags[DIGEST_TAG]:
                raise SealtuneError(
                    f"The files of {reference} have changed since it was promoted (digest {model.digest[:12]}, "
                    f"expected {version.tags[DIGEST_TAG][:12]}). Restore them, or use another version."
                )
            yield model, model_id, directory


def get_parallel_predict(predictor: Any, model: Model) -> Callable[[Any], Any]:
    """Return `predictor.predict`, with threads if `model` is the built-in network. Others may not be thread-safe."""
    if model.schema.input_kind == "table" and all(member.kind == "mlp" for member in model.members):
        predictor.map_chunks = _map_in_threads
    predict: Callable[[Any], Any] = predictor.predict
    return predict


def _map_in_threads(function: Callable[[Any], Any], chunks: Iterable[Any]) -> list[Any]:
    chunks = list(chunks)
    if len(chunks) < 2:
        return list(map(function, chunks))
    # BLAS's own threads gain nothing on these small products, and spin on the cores that the others need.
    with (
        _blas_limit_lock,
        threadpool_limits(1, "blas"),
        ThreadPoolExecutor(min(joblib.cpu_count(), _MAX_THREADS)) as executor,
    ):
        return list(executor.map(function, chunks))

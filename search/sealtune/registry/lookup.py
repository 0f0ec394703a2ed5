"""Resolves a study name or a model URI to a model."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sealtune.candidates.candidate import load_candidate
from sealtune.candidates.originals import load_user_models
from sealtune.candidates.parallel_prediction import get_parallel_predict
from sealtune.candidates.reproduction import get_verified_model
from sealtune.errors import InputError, SealtuneError
from sealtune.storage.study_store import StudyStore
from sealtune.storage.workspace import Workspace
from sealtune.tracking.prediction_code import load_predictor
from sealtune.tracking.store import Tracking
from sealtune_objectives.inference.model import Model, Schema


def resolve_model(workspace: Workspace, reference: str) -> tuple[Schema, Callable[[Any], Any]]:
    """Return a model's schema and its predict function.

    `reference` is a study's name, `models:/NAME@ALIAS` or `models:/NAME/VERSION`. A registered model runs the code
    that was logged with it.
    """
    if not reference.startswith("models:/"):
        return resolve_study_model(StudyStore.open_existing(workspace, reference))
    from sealtune.tracking.models import load_pyfunc

    with _download_version(Tracking(workspace), reference) as (model, _, directory):
        return model.schema, get_parallel_predict(load_pyfunc(directory).unwrap_python_model().predictor, model)


def resolve_study_model(study: StudyStore) -> tuple[Schema, Callable[[Any], Any]]:
    """Return the schema and the predict function of the study's candidate, after its reproduction check."""
    model = get_verified_model(study, load_candidate(study))
    return model.schema, get_parallel_predict(load_predictor(model), model)


def load_registered_originals(workspace: Workspace, uri: str) -> list[Any]:
    from sealtune.tracking.originals import download_originals

    tracking = Tracking(workspace)
    with (
        _download_version(tracking, uri) as (model, model_id, _),
        download_originals(tracking, model, model_id) as directory,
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

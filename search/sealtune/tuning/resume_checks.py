"""Loads the learner of a stored study, and checks that its recipe and the user's code are those of earlier trials."""

import hashlib
import importlib
import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

from sealtune.errors import InputError
from sealtune.execution.cluster import Cluster, WorkerLostError, make_runner
from sealtune.settings import Settings, describe_changes
from sealtune.storage import upgrades
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.encoder import compute_encoder_fingerprint
from sealtune.tuning.learners import make_learner, resolve_user_functions, translate_learner_errors
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.datasets.loaders import AugmentedRows
from sealtune_objectives.formatting import format_list
from sealtune_objectives.learner import Learner, Preflight
from sealtune_objectives.serialization.fingerprint import compute_fingerprint

CODE_DIGEST_KEY = "fit_code"
"""In a recipe. It lets `compare` show that two studies ran different code."""
_FILE_NAME, _FORMAT = "code.json", 2
_MAX_LISTED_PATHS = 5


class CodeChangedError(InputError):
    """The user's code differs from the code that the study was tuned with."""


def record_code(study: StudyStore, settings: Settings) -> None:
    """Store the fingerprint of the user's code, if the study has any."""
    digests = compute_fingerprint(resolve_user_functions(settings, study.functions))
    if settings.encoder:
        digests |= compute_encoder_fingerprint(settings, study.functions)
    if digests:
        _write_fingerprint(study, digests)


def get_code_digest(study: StudyStore) -> str | None:
    """Return one digest of the stored fingerprint, or None if the study runs no code of the user's."""
    path = study.path / _FILE_NAME
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.exists() else None


def run_preflight_check(learner: Learner, cluster: Cluster) -> Preflight:
    """Run the learner's preflight check in a worker.

    If the worker exits, a new one checks only the params of trial 0. Other params may exhaust the memory, and the
    search then fails those trials.
    """

    def run_and_import_mlflow(function: Callable[..., Any], *arguments: Any) -> Any:
        future = cluster.get_probe_worker().call("run", function, *arguments)
        if not future.done():  # the driver is idle, and later the import would compete with the search
            importlib.import_module("mlflow")
        return future.result()

    with translate_learner_errors():
        try:
            return learner.run_preflight_check(run_and_import_mlflow)
        except WorkerLostError:
            if (worker := cluster.restart_worker()) is None:
                raise
            with closing(worker):
                return learner.run_preflight_check(make_runner(worker), is_minimal=True)


def load_checked_learner(
    study: StudyStore,
    settings: Settings,
    augmented_rows: AugmentedRows | None,
    cluster: Cluster,
    warn: Callable[[str], None],
    checks_encoder: bool = True,
) -> Learner:
    """Return the study's learner, or raise `InputError` if its recipe or the user's code has changed.

    Training uses the stored encoder, so `checks_encoder` is only needed where the user has passed one.
    """
    accept_code = _check_code(study, settings, warn, checks_encoder)
    learner = make_learner(
        settings, study.problem, study.path, study.load_preprocessing(), study.functions, augmented_rows, cluster
    )
    _check_recipe(study, run_preflight_check(learner, cluster).config)
    accept_code()
    return learner


def _check_recipe(study: StudyStore, recipe: dict[str, Any]) -> None:
    stored = {name: value for name, value in study.manifest.recipe.items() if name != CODE_DIGEST_KEY}
    raise_if_changed(study, describe_changes(*json.loads(json.dumps([stored, recipe]))))


def raise_if_changed(study: StudyStore, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"Study {study.name!r} exists, and cannot be resumed with other data or settings: {'; '.join(changes)}. "
            f"Undo the change, or use another `name`."
        )


def _check_code(
    study: StudyStore, settings: Settings, warn: Callable[[str], None], checks_encoder: bool
) -> Callable[[], None]:
    """Raise `InputError` if the user's code differs from the stored fingerprint, unless `allow_code_change` is set.

    Return a function that accepts the present code, to be called once that code has passed the preflight check.
    """
    functions = resolve_user_functions(settings, study.functions)
    if not (functions or settings.encoder):
        return lambda: None
    path, actual = study.path / _FILE_NAME, compute_fingerprint(functions)
    record = json.loads(path.read_bytes()) if path.exists() else {"format": 0}
    expected: Any = record.get("digests")
    if record["format"] < _FORMAT:
        expected, unknown_paths = upgrades.upgrade_code_record(record, study.manifest.recipe, functions, actual)
        if unknown_paths:
            warn(
                f"This study is from an older sealtune, so a change to {_format_paths(unknown_paths)} is not detected."
            )
    stored_encoder = {key: value for key, value in expected.items() if key.startswith(("encoder", "collate_fn"))}
    if settings.encoder:
        actual |= compute_encoder_fingerprint(settings, study.functions) if checks_encoder else stored_encoder
    # An item is added or removed by an edit of the one that reaches it, which is then the one to name.
    changed_paths = [key for key in actual if expected.get(key, actual[key]) != actual[key]]
    changed_paths = changed_paths or sorted(actual.keys() ^ expected.keys())
    if changed_paths and not settings.allow_code_change:
        raise CodeChangedError(
            f"Study {study.name!r} was tuned with other code: your code changed in {_format_paths(changed_paths)}. "
            f"Undo the change, use another `name`, or set `allow_code_change=True` if new and earlier trials remain "
            f"comparable."
        )

    def accept_code() -> None:
        if changed_paths:  # unfinished trials start again, so that each trial has one version of the code
            warn(f"Continuing although your code changed in {_format_paths(changed_paths)}.")
            study.remove_checkpoints()
            if settings.encoder and not stored_encoder.items() <= actual.items():
                warn("The study keeps the `encoder` and the `collate_fn` that it was created with.")
        if changed_paths or record["format"] < _FORMAT:
            _write_fingerprint(study, actual)

    return accept_code


def _write_fingerprint(study: StudyStore, digests: dict[str, str]) -> None:
    write_atomic(study.path / _FILE_NAME, json.dumps({"format": _FORMAT, "digests": digests}, sort_keys=True).encode())


def _format_paths(paths: list[str]) -> str:
    return format_list(dict.fromkeys(path.removesuffix(" (value)") for path in paths), _MAX_LISTED_PATHS)

"""Keeps trials of edited code out of a stored study, unless the user allows them."""

import hashlib
import json
from collections.abc import Callable

from sealtune.errors import InputError
from sealtune.settings import Settings
from sealtune.storage import upgrades
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.learners import resolve_user_functions
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.serialization.fingerprint import compute_fingerprint

_FILE_NAME, _FORMAT = "code.json", 2
_MAX_LISTED_PATHS = 5


class CodeChangedError(InputError):
    """The user's code differs from the code that the study was tuned with."""


def record_code(study: StudyStore, settings: Settings) -> None:
    """Store the fingerprint of the user's code, if the study has any."""
    if functions := resolve_user_functions(settings, study.functions):
        _write_fingerprint(study, compute_fingerprint(functions))


def get_code_digest(study: StudyStore) -> str | None:
    """Return one digest of the stored fingerprint, or None if the study runs no code of the user's."""
    path = study.path / _FILE_NAME
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.exists() else None


def check_code(study: StudyStore, settings: Settings, warn: Callable[[str], None]) -> Callable[[], None]:
    """Raise `InputError` if the user's code differs from the stored fingerprint, unless `allow_code_change` is set.

    Return a function that accepts the present code, to be called once that code has passed the preflight check.
    """
    if not (functions := resolve_user_functions(settings, study.functions)):
        return lambda: None
    path, actual = study.path / _FILE_NAME, compute_fingerprint(functions)
    record = json.loads(path.read_bytes()) if path.exists() else {"format": 0}
    expected = record.get("digests")
    if record["format"] < _FORMAT:
        expected, unknown_paths = upgrades.upgrade_code_record(record, study.manifest.recipe, functions, actual)
        if unknown_paths:
            warn(
                f"This study is from an older sealtune, so a change to {_format_paths(unknown_paths)} is not detected."
            )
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
        if changed_paths or record["format"] < _FORMAT:
            _write_fingerprint(study, actual)

    return accept_code


def _write_fingerprint(study: StudyStore, digests: dict[str, str]) -> None:
    write_atomic(study.path / _FILE_NAME, json.dumps({"format": _FORMAT, "digests": digests}, sort_keys=True).encode())


def _format_paths(paths: list[str]) -> str:
    names = list(dict.fromkeys(path.removesuffix(" (value)") for path in paths))
    more = f" and {len(names) - _MAX_LISTED_PATHS} more" if len(names) > _MAX_LISTED_PATHS else ""
    return ", ".join(f"'{name}'" for name in names[:_MAX_LISTED_PATHS]) + more

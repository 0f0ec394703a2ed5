"""Checks that a stored study is resumed with the data and the settings that it was created with."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sealtune.data.arrays import TensorTable
from sealtune.data.table import Table
from sealtune.errors import InputError, RefusedError
from sealtune.guard.scoring import check_custom_metrics
from sealtune.guard.status import get_test_status
from sealtune.settings import TEST_REPORT_SETTINGS, Settings, describe_changes
from sealtune.splits.hashing import Digests
from sealtune.storage import upgrades
from sealtune.storage.claims import RETEST_HINT
from sealtune.storage.manifest import Manifest
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.default_spaces import build_search_space
from sealtune.tuning.resume_checks import raise_if_changed
from sealtune.tuning.search_space import FunctionSpace

_MAX_REPORTED_COLUMNS = 5
_MAX_REPLAYED_TRIALS = 200


def check_unchanged(study: StudyStore, table: Table, settings: Settings) -> None:
    manifest = study.manifest
    changes = settings.describe_changes_from(manifest.settings)
    if not changes:
        row_count = study.problem.n_training_rows
        stored, requested = (
            build_search_space(each, row_count, study.functions) for each in (manifest.settings, settings)
        )
        changes += describe_changes(stored.describe(), requested.describe(), "space.", to_text=str)
        if not changes and isinstance(requested, FunctionSpace):
            trials = [trial for trial in study.trials.list_saved_trials() if trial.params]
            changes += requested.describe_changes(trials[-_MAX_REPLAYED_TRIALS:])
    if not changes:  # some settings change the digest too
        digests = Digests.from_table(table)
        if digests.table != manifest.data_digest:
            changes.append(f"the data changed ({_describe_data_changes(manifest, table.n_main, digests.columns)})")
    if any(getattr(settings, flag) and not getattr(manifest.settings, flag) for flag in ("fresh_test", "resplit")):
        changes.append("its test rows were chosen when it was created")
    raise_if_changed(study, changes)


def check_accepts_trials(study: StudyStore, settings: Settings) -> None:
    manifest = study.manifest
    if manifest.guard_only:
        raise InputError(f"{study.name!r} is a split that `sealtune.seal` created. Use another `name`.")
    requests_more_trials = not study.trials.has_reached(settings.trials)
    claim = get_test_status(study).own
    if claim and (requests_more_trials or settings.describe_changes_from(manifest.settings)):
        raise RefusedError(f"Study {study.name!r} is closed to more trials: {claim.describe()}\n{RETEST_HINT}", claim)
    if requests_more_trials:
        upgrades.check_trainable(manifest.format, study.name)


def check_same_order(study: StudyStore, table: Table) -> None:
    """Raise `InputError` if the rows of `table` were reordered, because the stored partitions are positions."""
    stored = study.load_development_frame()
    actual = table.frame.iloc[study.rows.positions][list(stored)]
    if not np.array_equal(*(pd.util.hash_pandas_object(frame, index=False) for frame in (stored, actual))):
        raise InputError(
            f"{study.name!r} was created from these rows in another order. Restore the order, or use another "
            f"`name`: the same rows stay sealed."
        )


def check_same_eval_dataset(study: StudyStore, table: Table, stored_schema: Mapping[str, Any]) -> None:
    has_eval_dataset = isinstance(table, TensorTable) and table.augmented is not None
    if has_eval_dataset != stored_schema.get("has_eval_dataset", False):
        raise_if_changed(study, [f"`eval_dataset` was {'added' if has_eval_dataset else 'removed'}"])
    if has_eval_dataset:  # training reads the user's Dataset by position
        check_same_order(study, table)


def update_report_settings(study: StudyStore, settings: Settings, provided: Collection[str]) -> None:
    """Store `metrics` and `slices` if they are in `provided`. They affect no trial, so may change until the test."""
    manifest = study.manifest
    updates = {name: getattr(settings, name) for name in TEST_REPORT_SETTINGS if name in provided}
    updated = manifest.settings.model_copy(update=updates)
    if claim := get_test_status(study).own:
        if updated != manifest.settings:
            raise RefusedError(f"`metrics` and `slices` can no longer change: {claim.describe()}", claim)
        return
    if "metrics" in updates:
        check_custom_metrics(
            updated, study.functions, study.load_development_frame(), study.rows.labels, manifest.classes
        )
    if updated != manifest.settings:
        study.write_manifest(manifest.model_copy(update={"settings": updated}))


def _describe_data_changes(manifest: Manifest, main_rows: int, after: dict[str, str]) -> str:
    if main_rows != manifest.main_rows:
        return f"the main table had {manifest.main_rows:,} rows and has {main_rows:,}"
    before = manifest.column_digests
    changes = [f"column {name!r} is gone" for name in before if name not in after]
    changes += [f"column {name!r} is new" for name in after if before and name not in before]
    changes += [f"column {name!r} has other values" for name in before if name in after and before[name] != after[name]]
    return ", ".join(changes[:_MAX_REPORTED_COLUMNS]) or "its rows have other labels or values"

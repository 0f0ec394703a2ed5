"""Creates a study's directory: seals the table, prepares the learner and writes the manifest."""

import shutil
import subprocess
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from sealtune.data.table import Table
from sealtune.guard.ledger import Ledger
from sealtune.guard.scoring import check_custom_metrics
from sealtune.guard.sealing import SealResult, SplitConflictError, seal_table
from sealtune.lifecycle.digests import Digests
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit
from sealtune.storage.development_rows import DevelopmentRows
from sealtune.storage.manifest import Manifest
from sealtune.storage.study_store import StudyStore
from sealtune.tracking.store import get_external_uri, redact_secrets

Prepare = Callable[[DevelopmentSplit], dict[str, Any]]
"""Prepares the learner, runs its preflight check, and returns the value of `Manifest.recipe`."""


def create_study(study: StudyStore, table: Table, settings: Settings, source: str, prepare: Prepare | None) -> None:
    """Create `study`, removing its directory on failure. If `prepare` is None, create a split without a learner."""
    shutil.rmtree(study.path, ignore_errors=True)  # files of a killed attempt
    try:
        with seal_table(table, settings, Ledger(), study.path) as sealed:
            development = sealed.development
            check_custom_metrics(settings, study.functions, development.frame, development.labels, table.classes)
            recipe = prepare(development) if prepare else None
            _write_rows(study, table, sealed)
        manifest = _build_manifest(study, table, settings, source, sealed, recipe)
        study.open_trials(manifest.id)  # raises if a shared Optuna storage already has this name
        study.write_manifest(manifest)
    except SplitConflictError:
        create_study(study, table, settings, source, prepare)
    except BaseException:
        shutil.rmtree(study.path, ignore_errors=True)
        raise


def sync_shared_claims(study: StudyStore) -> None:
    """Copy other users' claims from MLflow to the ledger before splitting. Does not create an MLflow store."""
    if study.exists() or get_external_uri(study.workspace) or study.workspace.mlflow_database.exists():
        from sealtune.guard.shared_claims import SharedClaims
        from sealtune.tracking.runs import open_tracking

        tracking = open_tracking(study)
        ledger = Ledger()
        with tracking.translate_errors():
            tracking.check_not_deleted(study.name)
            with ledger.lock():
                SharedClaims(tracking, ledger).copy_to_ledger()


def _write_rows(study: StudyStore, table: Table, sealed: SealResult) -> None:
    development = sealed.development
    rows = DevelopmentRows(
        development.labels, development.clusters, sealed.row_ids, tuple(development.folds), development.positions
    )
    study.write_development_rows(development.frame, rows, table.index[development.positions])


def _build_manifest(
    study: StudyStore, table: Table, settings: Settings, source: str, sealed: SealResult, recipe: dict[str, Any] | None
) -> Manifest:
    development = sealed.development
    server = get_external_uri(study.workspace)
    digests = Digests.from_table(table)
    return Manifest(
        id=uuid.uuid4().hex,
        created=datetime.now(UTC),
        settings=settings,
        space_version=settings.space_version,
        server=redact_secrets(server) if server else None,
        git_commit=_get_git_commit(study.workspace.root),
        source=source,
        data_digest=digests.table,
        column_digests=digests.columns,
        classes=table.classes,
        features=development.features,
        input_shape=table.row_shape or (),
        input_storage="tensor_files" if table.row_shape else "table",
        guard_only=recipe is None,
        recipe=recipe or {},
        n_folds=len(development.folds),
        split=sealed.split_name,
        split_kind=sealed.kind,
        main_rows=table.n_main,
        development_counts=np.bincount(development.labels, minlength=len(table.classes)).tolist(),
        test_counts=sealed.test_counts,
        later_look=sealed.later_look,
        spent_by=sealed.spent_by,
        notices=development.notices,
        warnings=development.warnings,
    )


def _get_git_commit(directory: Path) -> str | None:
    with suppress(OSError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout.strip() or None
    return None

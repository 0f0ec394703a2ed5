"""Creates a study's directory: seals the table, prepares the learner, writes the manifest and prints the split."""

import shutil
import subprocess
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from sealtune.data.labels import describe_counts
from sealtune.data.table import Table
from sealtune.guard.ledger import Ledger
from sealtune.guard.scoring import check_custom_metrics
from sealtune.guard.sealing import SealResult, SplitConflictError, seal_table
from sealtune.guard.status import get_test_status
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit
from sealtune.splits.hashing import Digests
from sealtune.storage.claims import RETEST_HINT
from sealtune.storage.manifest import Manifest
from sealtune.storage.study_store import DevelopmentRows, StudyStore
from sealtune.tracking.store import get_external_uri, redact_secrets
from sealtune.tuning.progress import Reporter
from sealtune_objectives.inference.schema import Label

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
        development.labels,
        development.clusters,
        sealed.row_ids,
        tuple(development.folds),
        development.positions,
        development.weights,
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


def print_split_summary(study: StudyStore, reporter: Reporter) -> None:
    manifest = study.manifest
    positive = f", positive label {manifest.class_names[1]!r}" if len(manifest.classes) == 2 else ", macro F1"
    reporter.log_info(
        f"Study {study.name!r}: target {manifest.settings.target!r}{positive}, {manifest.split_kind} split."
    )
    folds = f"in {manifest.n_folds} folds" if manifest.n_folds > 1 else "with one validation holdout"
    reporter.log_info(f"{_format_partition('development', manifest.development_counts, manifest.classes)} {folds}")
    reporter.log_info(_format_partition("test", manifest.test_counts, manifest.classes))
    for notice in manifest.notices:
        reporter.log_info(notice)
    for warning in manifest.warnings:
        reporter.warn(warning)
    if manifest.later_look:
        reporter.warn("These test rows were once development rows, so their score will be a later look at used data.")
    if spent_by := get_test_status(study).spent_by:
        advice = "" if manifest.spent_by else f"\n{RETEST_HINT}"  # `manifest.warnings` already has the hint
        reporter.warn(f"This study cannot be tested: its test rows are spent. {spent_by.describe()}{advice}")


def _format_partition(name: str, counts: list[int], classes: list[Label]) -> str:
    return f"  {name:<12}{sum(counts):>9,} rows ({describe_counts(counts, classes)})"

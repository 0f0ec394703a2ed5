"""Implements `tune`: creates or resumes a study, runs the search, and publishes the result."""

import math
import shlex
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from sealtune.candidates.candidate import load_candidate, sort_trials
from sealtune.candidates.extra_models import apply_refit_default, complete_candidate, update_refit_setting
from sealtune.candidates.sources import build_model
from sealtune.data.arrays import TensorTable
from sealtune.data.table import Table
from sealtune.errors import InputError, SealtuneError, TrackingError
from sealtune.execution.cluster import Cluster
from sealtune.guard.status import get_test_status
from sealtune.lifecycle.create import create_study, print_split_summary, sync_shared_claims
from sealtune.lifecycle.resume import (
    check_accepts_trials,
    check_same_eval_dataset,
    check_unchanged,
    update_report_settings,
)
from sealtune.review.summary import Summary
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit
from sealtune.storage import upgrades
from sealtune.storage.study_store import StudyStore
from sealtune.tracking.store import get_external_uri, redact_secrets
from sealtune.tracking.trial_runs import Publisher
from sealtune.tuning.baselines import BaselineThread
from sealtune.tuning.encoder import get_cache_directory
from sealtune.tuning.inputs import (
    build_table_inputs,
    get_augmented_rows,
    load_study_sources,
    prepare_learner,
    start_loaders,
)
from sealtune.tuning.optimizer import build_search_options
from sealtune.tuning.progress import Reporter
from sealtune.tuning.resume_checks import (
    CODE_DIGEST_KEY,
    get_code_digest,
    load_checked_learner,
    record_code,
    run_preflight_check,
)
from sealtune.tuning.search import run_search
from sealtune_objectives.datasets.stored_rows import ArrayInputs, Inputs, StoredRows
from sealtune_objectives.function.builtin import BUILTIN_FIT_FUNCTIONS
from sealtune_objectives.learner import Learner
from sealtune_objectives.problem import TENSOR_DIRECTORY, LearnerError
from sealtune_objectives.user_errors import get_first_line

if TYPE_CHECKING:
    from sealtune.tracking.runs import StudyRuns


def run_study(
    study: StudyStore, sources: list[Any], source_name: str, settings: Settings, cluster: Cluster, reporter: Reporter
) -> None:
    """Create or resume `study`, run its remaining trials, and publish the result to MLflow.

    `sources` holds the main, validation and test data, each None if not provided.
    """
    deadline = time.monotonic() + (math.inf if settings.timeout is None else settings.timeout)
    provided_names = set(settings.model_fields_set)
    table, settings = load_study_sources(study, sources, settings)
    sync_shared_claims(study)
    with handle_sigterm(), study.lock_tuning(), ExitStack() as cleanup:
        if is_resumed := study.exists():
            settings = settings.with_space_version(study.manifest.space_version)
            learner = _resume_study(study, table, settings, cluster, reporter, cleanup)
            update_report_settings(study, settings, provided_names)
        else:
            learner = _create_study(
                study, table, apply_refit_default(settings), source_name, cluster, reporter, cleanup
            )
        update_refit_setting(study, settings.refit)
        study.augmented_rows = table.augmented if isinstance(table, TensorTable) else None
        print_split_summary(study, reporter)
        baselines = _start_baselines(study, table) if settings.baselines else None
        del table  # it holds the test rows, and may be large
        stored_trials = study.trials.list_trials()
        if is_resumed and len(stored_trials) < settings.trials:
            reporter.log_info(f"Resuming with {len(stored_trials)} of {settings.trials} trials done.")
        # The publisher's thread must not read the environment, which is redirected while a fit function runs.
        external_uri, has_live_curves = get_external_uri(study.workspace), bool(settings.network or settings.fit)
        open_runs = partial(_open_runs, study, external_uri)
        publisher = Publisher(open_runs, stored_trials, bool(external_uri), has_live_curves)
        try:
            with closing(cluster):
                if learner and len(stored_trials) < settings.trials and not get_test_status(study).own:
                    options = build_search_options(settings, learner.problem, study.functions)
                    options = replace(options, code_digest=get_code_digest(study))
                    run = run_search(learner, options, study.trials, cluster, deadline, reporter, publisher)
                    if sort_trials(study.trials.list_trials()):
                        # Export the model while a worker is alive: importing torch's exporter takes seconds.
                        candidate = load_candidate(study)
                        build_model(study, candidate.sources, candidate.decision_rule, False, learner, run)
            study.trials.remove_stale_checkpoints()
            for message in baselines.join(deadline) if baselines else ():
                reporter.warn(message)
            if sort_trials(study.trials.list_trials()):
                complete_candidate(study, load_candidate(study), reporter, settings, learner)
        except BaseException as error:
            if baselines:
                baselines.cancel()
            if not isinstance(error, LearnerError):
                publisher.abort("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            _handle_failed_check(study, publisher, is_resumed)
            raise InputError(str(error)) from None
        _publish_result(study, publisher, reporter)


def _create_study(
    study: StudyStore,
    table: Table,
    settings: Settings,
    source_name: str,
    cluster: Cluster,
    reporter: Reporter,
    cleanup: ExitStack,
) -> Learner:
    learner: Learner | None = None

    def prepare_training(development: DevelopmentSplit) -> dict[str, Any]:
        nonlocal learner
        cluster.check_device()
        record_code(study, settings)
        rows = start_loaders(get_augmented_rows(table, development.positions), settings, cleanup)
        learner, preprocessing = prepare_learner(
            development, table, settings, study.path, study.functions, cluster, rows, reporter
        )
        space = build_search_options(settings, learner.problem, study.functions).space  # raises before the study exists
        study.write_preprocessing(preprocessing)
        preflight = run_preflight_check(learner, cluster)
        searched_values = space.get_searched_values(study.path)  # a grid searches only what the user named
        for name in filter(searched_values.__contains__, preflight.ignored_names):
            reporter.warn(
                f"`{name}` has no effect on your model, so searching it wastes trials. Apply it in your code, or give "
                f"it a single value in `space`."
            )
        code_digest = get_code_digest(study)
        return preflight.config | ({CODE_DIGEST_KEY: code_digest} if code_digest else {})

    create_study(study, table, settings, source_name, prepare_training)
    shutil.rmtree(get_cache_directory(study.path), ignore_errors=True)
    assert learner is not None
    return learner


def _resume_study(
    study: StudyStore, table: Table, settings: Settings, cluster: Cluster, reporter: Reporter, cleanup: ExitStack
) -> Learner | None:
    """Check that nothing has changed, and return the learner, or None if the study cannot take more trials."""
    check_accepts_trials(study, settings)
    check_unchanged(study, table, settings)
    cluster.check_device()
    if not upgrades.is_trainable(study.manifest.format):
        return None
    check_same_eval_dataset(study, table, study.load_preprocessing().input_schema)
    rows = start_loaders(get_augmented_rows(table, study.rows.positions), settings, cleanup)
    return load_checked_learner(study, settings, rows, cluster, reporter.warn)


def _handle_failed_check(study: StudyStore, publisher: "Publisher[StudyRuns]", is_resumed: bool) -> None:
    """Delete a new study whose first fold failed the preflight check, so that the corrected code can reuse its name."""
    from sealtune.lifecycle.delete import delete_study

    if is_resumed:
        publisher.abort("FAILED")
    else:
        publisher.close()
        with suppress(TrackingError):
            delete_study(study)


def _start_baselines(study: StudyStore, table: Table) -> BaselineThread | None:
    features, fitted = study.manifest.features, study.load_baselines()
    missing_names = [name for name in BUILTIN_FIT_FUNCTIONS if name not in fitted]
    inputs: Inputs
    if missing_names and study.manifest.settings.encoder:
        inputs = ArrayInputs(StoredRows(study.path / TENSOR_DIRECTORY), is_standardized=False)
    elif missing_names and features:
        inputs = build_table_inputs(table, features, study.load_development_frame())
    else:
        return None
    return BaselineThread(missing_names, inputs, study.problem, study.path, study.write_baseline)


def _open_runs(study: StudyStore, external_uri: str | None) -> "StudyRuns":
    from sealtune.review.publishing import open_runs  # imports MLflow, so this runs in the publisher's thread
    from sealtune.tracking.runs import open_tracking_at

    return open_runs(open_tracking_at(study, external_uri), study)


def _publish_result(study: StudyStore, publisher: "Publisher[StudyRuns]", reporter: Reporter) -> None:
    runs = publisher.close()
    if runs is None:
        cause = redact_secrets(get_first_line(publisher.error or "it does not respond"))[:200]
        reporter.warn(
            f"MLflow does not have every trial yet ({cause}). Nothing is lost: the same command again, or `sealtune ui "
            f"{shlex.quote(study.name)}`, sends the rest."
        )
    from sealtune.review.publishing import publish_study

    try:
        summary = Summary(study)
    except SealtuneError:
        if runs:
            runs.set_status("FAILED")
        raise
    if not summary.beats_floor:
        reporter.warn(summary.format_floor_warning())
    if runs:
        try:
            with runs.tracking.translate_errors():
                publish_study(runs, summary)
        except TrackingError as error:
            reporter.warn(f"MLflow does not show everything yet. {error}")


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """On SIGTERM, unwind the block and then let the signal end the process. A handler of the user's is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminated = False

    def raise_exit(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_terminated
        if not is_terminated:  # a job scheduler may signal the process and then its group
            is_terminated = True
            raise SystemExit(128 + signal_number)

    signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)

"""Trains the members that the search does not produce: refits, final fits, and an ensemble's trees."""

import shutil
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from sealtune.candidates.candidate import Candidate
from sealtune.candidates.sources import TREES, Source, get_trial_params
from sealtune.candidates.training_rows import TrainingRows
from sealtune.errors import InputError, RefusedError, SealtuneError
from sealtune.execution.cluster import Cluster, make_runner
from sealtune.execution.local_cluster import open_cluster
from sealtune.guard.status import get_test_status
from sealtune.settings import Settings
from sealtune.splits.partitions import build_stratified_folds
from sealtune.storage import upgrades
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trial_file import ExtraModelRecord, RefitRecord, TrialOutputs
from sealtune.storage.trials import CODE_DIGEST_ATTR, TrialMetrics
from sealtune.tuning.inputs import start_loaders
from sealtune.tuning.learners import (
    compute_refit_epoch_count,
    make_baseline,
    make_learner,
    prepare_inputs,
    translate_learner_errors,
)
from sealtune.tuning.progress import Reporter
from sealtune.tuning.resume_checks import CodeChangedError, get_code_digest, load_checked_learner
from sealtune_objectives.datasets.loaders import AugmentedRows
from sealtune_objectives.function.fitting import HoldoutRequiredError
from sealtune_objectives.inference.model import Preprocessor
from sealtune_objectives.learner import FoldModel, FoldResult, Job, Learner, Params, TrialModels
from sealtune_objectives.planning import WorkloadEstimate
from sealtune_objectives.problem import Fold, Problem, TableInputs
from sealtune_objectives.scoring.out_of_fold import OutOfFoldPredictions

_HOLDOUT_PARTS, _MIN_HOLDOUT_FRACTION = 10, 0.09
_MAX_REFERENCE_ROWS = 500


def apply_refit_default(settings: Settings) -> Settings:
    """Return the settings of a new study. With `time`, no fold trains on the latest rows, so it refits by default."""
    return settings.model_copy(update={"refit": True}) if settings.time and settings.refit is None else settings


def update_refit_setting(study: StudyStore, refit: bool | None) -> None:
    """Store `refit` unless it is None. It may change until the test."""
    manifest = study.manifest
    if refit is not None and refit != bool(manifest.settings.refit):
        if claim := get_test_status(study).own:
            raise RefusedError(f"`refit` can no longer change: {claim.describe()}", claim)
        upgrades.check_trainable(manifest.format, study.name)
        settings = manifest.settings.model_copy(update={"refit": refit})
        study.write_manifest(manifest.model_copy(update={"settings": settings}))


def get_refit_settings(study: StudyStore, allow_code_change: bool = False) -> Settings:
    """Return the settings for training after `tune` has returned, when its Ray cluster may be gone."""
    settings = study.manifest.settings.model_copy(update={"allow_code_change": allow_code_change})
    return settings.model_copy(update={"ray": None, "device": "auto"}) if settings.ray else settings


def complete_candidate(
    study: StudyStore,
    candidate: Candidate,
    reporter: Reporter,
    settings: Settings,
    learner: Learner | None = None,
) -> None:
    """Train the models that `candidate` lacks, and store its selection. The caller holds the study's lock.

    `settings` select the hardware. `tune` passes its `learner`, which has passed the preflight check.
    """
    _train_missing_models(study, candidate, reporter, settings, learner)
    if candidate.selection != study.load_selection():
        candidate.model  # noqa: B018 - raises before the selection is stored if the model cannot be built
        study.write_selection(candidate.selection)


def _train_missing_models(
    study: StudyStore, candidate: Candidate, reporter: Reporter, settings: Settings, learner: Learner | None
) -> None:
    needs_trees = candidate.selection.has_trees and TREES not in study.extra_models
    refit_sources = [
        source for source in candidate.sources if candidate.is_refit and source.refit_key not in study.extra_models
    ]
    if not (needs_trees or refit_sources):
        return
    needs_learner = any(source.trial for source in refit_sources)
    if needs_learner and not study.augmented_rows and study.load_preprocessing().input_schema.get("has_eval_dataset"):
        raise InputError(
            f"A refit of study {study.name!r} needs its Dataset, whose augmented items are not stored. Call the same "
            f"`sealtune.tune` again, and use the Study that it returns."
        )
    cluster = open_cluster(settings.device, 0 if settings.workers == 0 else 1, settings.ray, False)
    with ExitStack() as cleanup, closing(cluster):
        rows = TrainingRows.from_study(study)
        if candidate.is_final:
            temp_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=study.path)))
            rows = rows.add_spent_rows(study, temp_directory, settings.device, reporter)
        augmented = study.augmented_rows.subset(rows.positions) if study.augmented_rows else None
        augmented_rows = start_loaders(augmented, settings, cleanup)
        workload = WorkloadEstimate(0, 1, workers_per_gpu=0)
        if needs_learner:
            learner = learner or _load_refit_learner(study, settings, augmented_rows, cluster, reporter)
            # The duration of the whole search selects the same kind of device as it did for the trials.
            seconds = learner.estimate_job_seconds() * settings.trials * study.manifest.n_folds
            workload = WorkloadEstimate(seconds, 1, learner.workers_per_gpu)
        trainer = _ExtraModelTrainer(study, rows, cluster, workload, augmented_rows)
        if needs_trees:
            reporter.log_info("Fitting the boosted trees of the ensemble.")
            trainer.train_tree_folds()
        for source in refit_sources:
            scope = "development and test" if candidate.is_final else "development"
            reporter.log_info(f"Refitting {source.describe()} on the {scope} rows.")
            trainer.train_refit(source)


def _load_refit_learner(
    study: StudyStore, settings: Settings, augmented_rows: AugmentedRows | None, cluster: Cluster, reporter: Reporter
) -> Learner:
    try:
        return load_checked_learner(study, settings, augmented_rows, cluster, reporter.warn, checks_encoder=False)
    except CodeChangedError:
        raise
    except InputError as error:
        raise InputError(
            f"A refit needs the functions and objects that `tune` received, and a lambda or an instance cannot be "
            f"imported by name. Call the same `sealtune.tune` again, and use the Study that it returns.\nCause: {error}"
        ) from None


def choose_holdout(problem: Problem) -> Fold:
    """Return a fold that validates on about a tenth of the clusters, and trains on all other development rows.

    With `time`, the clusters are consecutive time blocks. The earliest suitable holdout leaves the latest to training.
    """
    labels, clusters = problem.labels, problem.clusters
    folds = build_stratified_folds(clusters, labels, np.zeros_like(labels), _HOLDOUT_PARTS, seed=0)
    return max(
        (fold for fold in folds if len(fold.validation)),
        key=lambda fold: (
            len(np.unique(labels[fold.train])),
            len(np.unique(labels[fold.validation])),
            min(len(fold.validation) / len(labels), _MIN_HOLDOUT_FRACTION),
            -clusters[fold.validation].max(),
        ),
    )


class _ExtraModelTrainer:
    """Trains one job at a time, on one worker."""

    def __init__(
        self,
        study: StudyStore,
        rows: TrainingRows,
        cluster: Cluster,
        workload: WorkloadEstimate,
        augmented_rows: AugmentedRows | None,
    ) -> None:
        self._augmented_rows = augmented_rows
        self._study = study
        self._rows = rows
        self._cluster = cluster
        self._device = cluster.allocate_devices(workload, lambda _: None)[0]
        self._worker = cluster.start_worker()

    def train_tree_folds(self) -> None:
        """Fit the trees baseline again with the same seeds, because the search stores only its logits."""
        problem = self._study.problem
        with tempfile.TemporaryDirectory(dir=self._study.path) as directory:
            learner, params, preprocessor = self._prepare_trees(problem, Path(directory))
            results = [
                self._run_job(learner, Job(0, fold_index, params, seed=fold_index))
                for fold_index in range(len(problem.folds))
            ]
        if failure := next((result.failure for result in results if result.failure), None):
            raise SealtuneError(f"The boosted trees of the ensemble could not be fitted: {failure}")
        pooled = OutOfFoldPredictions.from_folds(problem, results)
        self._study.extra_models.add_models(
            TREES,
            ExtraModelRecord(preprocessor=preprocessor),
            TrialOutputs({}, pooled.logits, pooled.offsets),
            [result.model for result in results if result.model],
        )

    def train_refit(self, source: Source) -> None:
        """Train `source` on all rows, or hold some out if its fit function reads `validation.inputs`."""
        study = self._study
        holdout = choose_holdout(study.problem)
        checkpoint_root = study.extra_models.directory / f"{source.refit_key}-checkpoints"
        indices = np.arange(len(self._rows.problem.labels))
        spent_indices = indices[len(study.problem.labels) :]
        for train in (indices, np.concatenate([holdout.train, spent_indices])):
            fold = Fold(train, holdout.validation)
            result, preprocessor = self._run_refit(source, fold, checkpoint_root / str(len(fold.train)))
            if not (result.failure or "").startswith(HoldoutRequiredError.__name__):
                break
        if result.model is None:
            shutil.rmtree(checkpoint_root, ignore_errors=True)
            remedy = "The trials are saved. Select another trial, or run `tune` again with `refit=False`."
            if source.is_final:
                remedy = "The tested model remains the candidate."
            raise SealtuneError(f"The refit of {source.describe()} failed: {result.failure}\n{remedy}")
        sample = slice(None, None, len(fold.validation) // _MAX_REFERENCE_ROWS + 1)
        refit = RefitRecord(
            training_row_count=len(fold.train),
            epoch_count=result.job.epoch_count,
            reference_indices=fold.validation[sample].tolist(),
        )
        record = ExtraModelRecord(preprocessor=preprocessor, refit=refit)
        study.extra_models.add_models(source.refit_key, record, TrialOutputs({}, result.logits[sample]), [result.model])
        shutil.rmtree(checkpoint_root, ignore_errors=True)

    def _run_refit(self, source: Source, fold: Fold, checkpoint_directory: Path) -> tuple[FoldResult, Preprocessor]:
        study, trial = self._study, source.trial
        problem = replace(self._rows.problem, folds=(fold,))
        epoch_count = None
        if trial and (best_epoch := TrialMetrics.from_trial(trial).best_epoch) is not None:
            epoch_count = compute_refit_epoch_count(study.manifest.settings, study.problem, best_epoch)
        with tempfile.TemporaryDirectory(dir=study.path) as directory:
            if trial:
                learner, preprocessor = self._prepare_learner(problem, Path(directory))
                params = get_trial_params(study, trial)
            else:
                learner, params, preprocessor = self._prepare_trees(problem, Path(directory))
            job = Job(
                trial=trial.number if trial else 0,
                fold=0,
                params=params,
                seed=study.manifest.settings.seed,
                checkpoint_directory=str(checkpoint_directory),
                epoch_count=epoch_count,
            )
            result = self._run_job(learner, job)
            if trial and result.model and trial.user_attrs.get(CODE_DIGEST_ATTR) != get_code_digest(study):
                result = replace(result, model=self._export_refit(learner, source, result))
            return result, preprocessor

    def _export_refit(self, learner: Learner, source: Source, result: FoldResult) -> FoldModel:
        """Export a refit of edited code, which cannot share the exported network of its trial."""
        assert result.model
        key = f"{source.refit_key}-{get_code_digest(self._study)}"
        with translate_learner_errors():
            refit = TrialModels(key, result.job.params, [result.model], result.logits)
            return learner.export_models(refit, make_runner(self._worker))[0]

    def _prepare_learner(self, problem: Problem, temp_directory: Path) -> tuple[Learner, Preprocessor]:
        study = self._study
        # The default batch size depends on the row count, and the params were tuned for that of the folds.
        settings = study.manifest.settings.model_copy(update={"batch_size": study.manifest.recipe.get("batch_size")})
        directory, preprocessing = study.path, study.load_preprocessing()
        is_final = self._rows.directory != study.path
        if is_final or preprocessing.preprocessor.kind == "encoded_table":  # target encodings depend on the fold
            directory = self._rows.directory if is_final else temp_directory
            inputs = self._rows.load_inputs(study, bool(settings.standardise), preprocessing.preprocessor.config)
            preprocessing = prepare_inputs(settings, inputs, problem, directory)
        learner = make_learner(
            settings,
            problem,
            directory,
            preprocessing,
            study.functions,
            self._augmented_rows,
            study_directory=study.path,
        )
        return learner, preprocessing.preprocessor

    def _prepare_trees(self, problem: Problem, directory: Path) -> tuple[Learner, Params, Preprocessor]:
        study = self._study
        config = study.extra_models.load_record(TREES).preprocessor.config if TREES in study.extra_models else None
        inputs = self._rows.load_inputs(study, is_standardized=False, fitted_config=config)
        directory = directory if isinstance(inputs, TableInputs) else self._rows.directory
        learner, params, preprocessing = make_baseline(TREES, inputs, problem, directory, stores_models=True)
        return learner, params, preprocessing.preprocessor

    def _run_job(self, learner: Learner, job: Job) -> FoldResult:
        factory = self._cluster.share_trainer_factory(learner.make_trainer_factory())
        plan = self._worker.call("load", factory, learner.plan_execution(self._device, 1, 1), job.seed).result()
        jobs = [job]
        while True:
            for event in self._worker.call("advance", jobs, plan.epochs_per_round, ()).result():
                if isinstance(event, FoldResult):
                    return event
            jobs = []

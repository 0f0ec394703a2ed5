"""The trials and the baseline that a candidate's members come from, and the assembly of its model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from optuna.trial import FrozenTrial

from sealtune.errors import SealtuneError
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trial_file import RefitRecord
from sealtune.tuning.default_spaces import build_search_space
from sealtune_objectives.inference.model import DecisionRule, Member, Model, Schema
from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import Learner, Params, Runner, TrialModels, run_in_process
from sealtune_objectives.scoring.decision import tune_offsets

TREES = "trees"
# Members and weights are fixed, because a selection that maximizes the ensemble's F1 overfits the validation rows.
_ENSEMBLE_TRIAL_COUNT = 4
_TREES_WEIGHT = 0.25


@dataclass(frozen=True)
class Source:
    trial: FrozenTrial | None
    """None for the trees baseline."""
    weight: float = 1.0
    is_final: bool = False
    """Whether its refit is the final fit, which also trains on the spent test rows."""

    @property
    def key(self) -> str:
        return str(self.trial.number) if self.trial else TREES

    @property
    def refit_key(self) -> str:
        return f"{self.key}-final" if self.is_final else f"{self.key}-refit"

    def describe(self) -> str:
        return f"trial {self.trial.number}" if self.trial else "the boosted trees"


def list_ensemble_sources(sorted_trials: Sequence[FrozenTrial], has_trees: bool) -> tuple[Source, ...]:
    """Return the first trials with equal weights, and then the trees. The weights sum to 1."""
    trials = sorted_trials[:_ENSEMBLE_TRIAL_COUNT]
    trees = [Source(None, _TREES_WEIGHT)] if has_trees else []
    trial_weight = (1 - _TREES_WEIGHT * has_trees) / len(trials)
    return (*(Source(trial, trial_weight) for trial in trials), *trees)


def load_validation_outputs(study: StudyStore, sources: Sequence[Source]) -> tuple[Array, DecisionRule]:
    """Return the weighted mean of the sources' out-of-fold logits, and the rule with the best F1 on it."""
    outputs = []
    for source in sources:
        if source.trial:
            outputs.append(study.trials.load_outputs(source.trial.number))
        elif TREES in study.extra_models:
            outputs.append(study.extra_models.load_outputs(TREES))
        else:  # the baseline has logits but no stored models
            outputs.append(study.load_baselines()[TREES])
    if len(outputs) == 1:
        return outputs[0].logits, DecisionRule(outputs[0].offsets.tolist())
    weights = np.array([source.weight for source in sources], np.float32)
    logits = np.average([output.logits for output in outputs], axis=0, weights=weights)
    return logits, DecisionRule(tune_offsets(logits, study.rows.labels[study.rows.validation_indices]).tolist())


def load_refit_record(study: StudyStore, source: Source) -> RefitRecord | None:
    """Return None if the refit has not been trained yet."""
    key = source.refit_key
    return study.extra_models.load_record(key).refit if key in study.extra_models else None


def get_trial_params(study: StudyStore, trial: FrozenTrial) -> Params:
    """Return the params that the trial was trained with, including those that are not searched."""
    return build_search_space(study.manifest.settings, study.problem.n_training_rows).get_job_params(trial)


def build_model(
    study: StudyStore,
    sources: Sequence[Source],
    decision_rule: DecisionRule,
    is_refit: bool,
    learner: Learner | None = None,
    run: Runner = run_in_process,
) -> Model:
    """Return the model of the sources' refits if `is_refit`, or else of their fold models."""
    from sealtune.tracking.prediction_code import attach_prediction_code  # these import pandas, unlike `status`
    from sealtune.tuning.encoder import load_encoder
    from sealtune.tuning.learners import load_collate_fn, make_learner, translate_learner_errors

    settings, preprocessing = study.manifest.settings, study.load_preprocessing()
    learner = learner or make_learner(
        settings, study.problem, study.path, preprocessing, study.functions, is_export_only=True
    )
    members: list[Member] = []
    for source in sources:
        if source.trial and not is_refit:
            preprocessor, models = preprocessing.preprocessor, study.trials.load_fold_models(source.trial.number)
        else:
            key = source.refit_key if is_refit else source.key
            if key not in study.extra_models:
                raise SealtuneError(
                    f"Study {study.name!r} has `refit=True`, but its refit has not been trained yet. Run its `tune` "
                    f"command again, or wait for it to finish."
                )
            preprocessor, models = study.extra_models.load_record(key).preprocessor, study.extra_models.load_models(key)
        if source.trial:
            number = source.trial.number
            fold_models = study.trials.load_fold_models(number) if is_refit else []  # the export is checked on these
            params, logits = get_trial_params(study, source.trial), study.trials.load_outputs(number).logits
            with translate_learner_errors():
                exported = learner.export_models(TrialModels(str(number), params, fold_models + models, logits), run)
            models = exported[len(fold_models) :]
        members += [
            replace(member, weight=source.weight, validation_fold=None if is_refit else member.validation_fold)
            for member in replace(preprocessing, preprocessor=preprocessor).build_members(models)
        ]
    schema = Schema(preprocessing.input_kind, preprocessing.input_schema, study.manifest.classes, settings.id)
    encoder = load_encoder(study.path) if settings.encoder else None
    if encoder:
        table_schema = encoder.options["table"]
        schema = replace(
            schema, input_kind="table" if table_schema else "tensors", inputs=table_schema or encoder.options["inputs"]
        )
    code_name = "-".join(source.key for source in sources)
    model = attach_prediction_code(
        Model(schema, tuple(members), decision_rule, encoder=encoder),
        study.path / "prediction_code" / f"{code_name}.json",
        lambda: load_collate_fn(settings, study.path, preprocessing, study.functions),
    )
    trial = sources[0].trial
    return study.trials.restore_digest(model, trial.number) if trial and len(sources) == 1 and not is_refit else model

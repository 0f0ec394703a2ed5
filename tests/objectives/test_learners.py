"""The contract of the `Learner` protocol. Add each new learner to `LEARNERS`."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from torch import nn

from sealtune.data.table import Origin, load_table
from sealtune.execution.local_cluster import serialize_request
from sealtune.settings import Settings
from sealtune.splits.development import split_without_test
from sealtune.splits.splitter import SplitOptions
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.workspace import Workspace
from sealtune.tuning.default_spaces import build_search_space
from sealtune.tuning.inputs import prepare_learner
from sealtune.tuning.learners import make_learner
from sealtune_objectives.inference.model import DecisionRule, Model, Schema
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.learner import FoldResult, Job, TrialModels, run_in_process
from sealtune_objectives.planning import DeviceInfo
from support import make_customer_frame


def build_network(input_shape, n_outputs, dropout, norm):
    return nn.Sequential(nn.Linear(input_shape[0], 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, n_outputs))


NETWORK = {"max_epochs": 10, "batch_size": 32}
LEARNERS = {
    "built-in": NETWORK | {"hidden": [16]},
    "module": NETWORK | {"network": build_network, "space": {"norm": "none", "learning_rate": 0.01}},
    "trees": {"fit": "trees", "space": {"learning_rate": [0.5, 0.6]}},
    "linear": {"fit": "linear"},
}


class Case:
    def __init__(self, options, n_classes, directory):
        frame = make_customer_frame(600).assign(shop=[f"shop{n % 150}" for n in range(600)])
        if n_classes == 3:
            frame["churned"] = np.digitize(frame.usage + np.random.default_rng(0).normal(size=600) / 3, [-0.5, 0.8])
        self.directory, self.functions = directory, FunctionRegistry(Workspace(directory))
        named_options = {key: self.functions.register(value) for key, value in options.items()}
        self.table, self.settings = load_table(
            {Origin.MAIN: frame}, Settings(target="churned", folds=2, **named_options)
        )
        self.development = split_without_test(
            self.table, SplitOptions.model_validate(self.settings, from_attributes=True)
        )
        self.learner, self.preprocessing = prepare_learner(
            self.development, self.table, self.settings, directory, self.functions
        )
        self.config = self.learner.run_preflight_check(run_in_process).config
        self.space = build_search_space(self.settings, self.learner.problem.n_training_rows)
        self.jobs = [Job(0, fold, self.space.defaults, seed=fold) for fold in (0, 1)]
        self.results = self.train(self.jobs)

    def train(self, jobs, cancelled=()):
        plan = self.learner.plan_execution(DeviceInfo("cpu", has_bfloat16=False, can_compile=False), 2, 2)
        trainer = pickle.loads(serialize_request(self.learner.make_trainer_factory()))(plan, 0)
        results = [event for event in trainer.advance(jobs, 1000, cancelled) if isinstance(event, FoldResult)]
        return sorted(results, key=lambda result: result.job.fold)


@pytest.fixture(scope="module", params=[(name, n) for name in LEARNERS for n in (2, 3)], ids=str)
def case(request, tmp_path_factory):
    name, n_classes = request.param
    return Case(LEARNERS[name], n_classes, tmp_path_factory.mktemp("learner"))


def test_space_contains_its_defaults_and_config_is_stable_json(case):
    assert case.space.distributions
    for name, distribution in case.space.distributions.items():
        assert distribution._contains(distribution.to_internal_repr(case.space.defaults[name]))
    assert json.dumps(case.config) == json.dumps(case.learner.run_preflight_check(run_in_process).config)
    assert case.learner.estimate_job_seconds() > 0


def test_each_job_returns_logits_that_rank_its_validation_rows(case):
    problem = case.learner.problem
    assert [result.job for result in case.results] == case.jobs
    for result, fold in zip(case.results, problem.folds, strict=True):
        assert result.failure is None
        logits, labels = result.logits, problem.labels[fold.validation]
        assert logits.shape == (len(labels), problem.n_classes)
        assert roc_auc_score(labels == problem.n_classes - 1, logits[:, -1] - logits[:, 0]) > 0.75
        assert problem.n_classes > 2 or not logits[:, 0].any()
        assert all(len(curve) == result.epoch_count for curve in result.curves.values())


def test_training_is_deterministic_and_skips_cancelled_trials(case):
    repeated = case.train([*case.jobs, replace(case.jobs[0], trial=1)], cancelled={1})
    assert [result.job for result in repeated] == case.jobs
    for first, second in zip(case.results, repeated, strict=True):
        np.testing.assert_array_equal(first.logits, second.logits)


def test_stored_model_reproduces_each_folds_logits_from_raw_rows(case, tmp_path):
    preprocessing, params = case.preprocessing, case.jobs[0].params
    reopened = make_learner(case.settings, case.learner.problem, case.directory, preprocessing, case.functions)
    schema = Schema(preprocessing.input_kind, preprocessing.input_schema, case.table.classes)

    def export_model(learner):
        trial = TrialModels("0", params, [result.model for result in case.results], case.results[0].logits)
        fold_models = learner.export_models(trial, run_in_process)
        return Model(schema, preprocessing.build_members(fold_models), DecisionRule([0.0] * len(schema.classes)))

    model = export_model(reopened)
    assert model.digest == export_model(case.learner).digest
    for name, content in model.to_files().items():
        (tmp_path / name).write_bytes(content)
    loaded = Predictor.from_directory(tmp_path).model
    for fold_index, fold in enumerate(case.learner.problem.folds):
        predictor, expected = Predictor(loaded.select_fold(fold_index)), case.results[fold_index].logits
        rows = case.development.frame.iloc[fold.validation]
        np.testing.assert_allclose(predictor.predict_logits(rows), expected, atol=2e-3)
        np.testing.assert_allclose(predictor.predict_logits(rows[:1]), expected[:1], atol=2e-3)

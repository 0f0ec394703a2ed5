"""What a fit function returns: its inputs, its serialization, its requirements and its preflight check."""

import os
import sys
from pickle import dumps

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from torch import nn

from sealtune_objectives.function.fitting import FoldFitter
from sealtune_objectives.function.fold_data import TableSource
from sealtune_objectives.function.preflight import run_preflight_check
from sealtune_objectives.inference.members import load_member
from sealtune_objectives.inference.network import softmax
from sealtune_objectives.inference.raw_columns import convert_to_matrix
from sealtune_objectives.learner import Job
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Fold, Problem

NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["net income", "age", "noise"])
LABELS = (NUMBERS["net income"] > 0.3).to_numpy(int)
PLANS = pd.Categorical(np.resize(["basic", "basic", "pro"], 400), ["basic", "pro", "rare"])
TABLE = NUMBERS.assign(plan=PLANS)
FOLD = Fold(np.arange(300), np.arange(300, 400))
JOB = Job(0, 0, {}, 0)
LIGHTGBM_PARAMS = {"n_estimators": 10, "verbose": -1, "n_jobs": 1}


def make_fitter(fit, frame, pickle):
    problem = Problem(LABELS, 2, np.arange(400), (FOLD,))
    return FoldFitter(lambda: {"fit": lambda _, *folds: fit(*folds)}, problem, TableSource(frame), pickle, True)


def get_preflight_error(fit, frame=NUMBERS, pickle=False, uses_new_process=False):
    driver_pid = -1 if uses_new_process else os.getpid()
    return run_preflight_check(make_fitter(fit, frame, pickle), JOB, "cpu", driver_pid).error_message


def train_and_load(fit, frame=NUMBERS, pickle=False):
    """Return the stored model's function from rows to positive probabilities, and the stored model."""
    (result,) = make_fitter(fit, frame, pickle).start_trainer(ExecutionPlan("cpu", 1), 0).advance([JOB], 1)
    assert result.failure is None
    loaded = load_member(*result.model)
    np.testing.assert_allclose(loaded(frame[300:]), result.logits, atol=1e-5)
    return lambda rows: softmax(loaded(rows))[:, 1], result.model


@pytest.mark.parametrize("columns", [["plan", "noise", "age", "net income"], ["age", "net income"]])
@pytest.mark.parametrize(
    "classifier",
    [lightgbm.LGBMClassifier(**LIGHTGBM_PARAMS), xgboost.XGBClassifier(n_estimators=5, enable_categorical=True)],
    ids=["lightgbm", "xgboost"],
)
def test_model_receives_the_columns_that_it_was_fitted_on(classifier, columns):
    def fit(train, validation):
        assert train.matrix.shape == (300, 4)  # reading the matrix does not make it the model's input
        return classifier.fit(train.inputs[columns], train.labels)

    predict, _ = train_and_load(fit, TABLE)
    np.testing.assert_allclose(predict(TABLE), classifier.predict_proba(TABLE[columns])[:, 1], atol=1e-6)


@pytest.mark.parametrize("pickle", [False, True])
def test_booster_on_a_named_matrix_receives_the_matrix_and_stops_at_its_best_iteration(pickle):
    boosters = []

    def fit(train, validation):
        dataset = lightgbm.Dataset(train.matrix, train.labels, feature_name=list(train.inputs))
        boosters.append(lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, dataset, 10))
        boosters[0].best_iteration = 3
        return boosters[0]

    predict, _ = train_and_load(fit, TABLE, pickle)
    expected = boosters[0].predict(convert_to_matrix(TABLE), num_iteration=3)
    np.testing.assert_allclose(predict(TABLE), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("select_inputs", "message"),
    [
        (lambda train: train.matrix[:, ::-1], "column 0 is 'noise', but prediction would pass 'net income'"),
        (lambda train: train.inputs[["age", "net income", "noise"]].to_numpy(), "column 0 is 'age'"),
        (lambda train: train.inputs.drop(columns="age").assign(ratio=1.0), "does not have: ['ratio']"),
    ],
)
def test_columns_that_prediction_cannot_supply_are_refused(select_inputs, message):
    classifier = lightgbm.LGBMClassifier(**LIGHTGBM_PARAMS)
    assert message in get_preflight_error(lambda train, _: classifier.fit(select_inputs(train), train.labels))


@pytest.mark.parametrize(
    "params", [{"missing": -999}, {"missing": -999.0, "booster": "dart"}, {"booster": "gblinear"}], ids=str
)
def test_xgboost_keeps_its_parameters_and_best_iteration(params):
    frame = NUMBERS.mask(NUMBERS > 1, -999)
    classifier = xgboost.XGBClassifier(n_estimators=30, early_stopping_rounds=3, **params)

    def fit(train, validation):
        random_labels = validation.labels[::-1]
        return classifier.fit(train.inputs, train.labels, eval_set=[(validation.inputs, random_labels)], verbose=False)

    predict, _ = train_and_load(fit, frame)
    np.testing.assert_allclose(predict(frame), classifier.predict_proba(frame)[:, 1], atol=1e-6)


def make_one_hot_pipeline(**options):
    encoder = make_column_transformer((OneHotEncoder(**options), ["plan"]), remainder="passthrough")
    return make_pipeline(encoder, LogisticRegression())


def make_catboost_classifier():
    options = {"iterations": 5, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return pytest.importorskip("catboost").CatBoostClassifier(cat_features=["plan"], **options)


@pytest.mark.parametrize("make_classifier", [make_one_hot_pipeline, make_catboost_classifier])
def test_rejected_level_becomes_the_most_frequent_training_level(make_classifier):
    classifier = make_classifier()
    predict, _ = train_and_load(lambda train, _: classifier.fit(train.inputs, train.labels), TABLE)
    rows = TABLE[:3].assign(plan=pd.Categorical([None, "rare", "pro"], PLANS.categories))
    expected = rows.assign(plan=pd.Categorical(["basic", "basic", "pro"], PLANS.categories))
    np.testing.assert_allclose(predict(rows), classifier.predict_proba(expected)[:, 1], atol=1e-6)


def test_rejected_number_becomes_the_training_median_and_accepted_level_is_kept():
    classifier = make_one_hot_pipeline(handle_unknown="ignore")
    predict, _ = train_and_load(lambda train, _: classifier.fit(train.inputs, train.labels), TABLE, pickle=True)
    rows = TABLE[:2].assign(plan=pd.Categorical([None, "rare"], PLANS.categories))
    expected = classifier.predict_proba(rows.assign(age=np.sort(TABLE.age[:300])[149]))[:, 1]
    np.testing.assert_allclose(predict(rows.assign(age=np.nan)), expected, atol=1e-6)


def test_rejected_date_becomes_the_training_median():
    frame = NUMBERS.assign(day=pd.Timestamp("1970-01-01") + pd.to_timedelta(np.arange(400), "D"))
    predict, _ = train_and_load(lambda train, _: LogisticRegression().fit(train.matrix, train.labels), frame, True)
    rows = frame[149:150]
    assert predict(rows.assign(day=rows.day.where([False]))) == predict(rows)


def test_imputation_outside_the_model_is_refused():
    frame = NUMBERS.assign(age=NUMBERS.age.mask(NUMBERS.index == 5))
    message = get_preflight_error(
        lambda train, _: LogisticRegression().fit(train.inputs.fillna(0), train.labels), frame
    )
    assert "missing values in the training rows: ['age']" in message


class Head(nn.Linear):
    """Returns `convert(score)`, where the score is the first column."""

    def __init__(self, convert):
        super().__init__(3, 1, bias=False)
        self.weight.data = torch.tensor([[1.0, 0, 0]])
        self.convert = convert

    def forward(self, rows):
        return self.convert(super().forward(rows))


def make_two_logits(scores):
    return torch.cat([scores + 3, 2 * scores + 3], dim=1)


@pytest.mark.parametrize("pickle", [True, pytest.param(False, marks=pytest.mark.system)])
@pytest.mark.parametrize(
    "convert",
    [
        make_two_logits,
        lambda scores: scores.sigmoid().squeeze(),
        lambda scores: (scores.sigmoid() + torch.sigmoid(scores)) / 2,
        lambda scores: make_two_logits(scores).softmax(1),
        lambda scores: make_two_logits(scores).softmax(1)[:, 1],
        lambda scores: make_two_logits(scores).log_softmax(1),
        lambda scores: scores.to("cuda:0").cuda() + torch.zeros(1, device=torch.device("cuda")),
    ],
    ids=["two-logits", "sigmoid", "mean-of-sigmoids", "softmax", "softmax-column", "log-softmax", "device"],
)
def test_module_outputs_become_logits_on_the_cpu(convert, pickle):
    predict, _ = train_and_load(lambda *_: Head(convert), pickle=pickle)
    np.testing.assert_allclose(predict(NUMBERS), 1 / (1 + np.exp(-NUMBERS["net income"])), atol=1e-5)
    assert predict(NUMBERS[:1]) == pytest.approx(predict(NUMBERS)[0])


def test_logits_between_zero_and_one_are_not_taken_for_probabilities():
    last_layer = nn.Linear(1, 1)
    last_layer.weight.data, last_layer.bias.data = torch.zeros(1, 1), torch.tensor([0.25])
    predict, _ = train_and_load(lambda *_: nn.Sequential(Head(torch.sigmoid), last_layer), pickle=True)
    np.testing.assert_allclose(predict(NUMBERS), 1 / (1 + np.exp(-0.25)), atol=1e-6)


@pytest.mark.system
def test_module_that_cannot_be_exported_requires_pickle():
    def fit(train, validation):
        return Head(lambda scores: torch.stack([score if score > 0 else 2 * score for score in scores]))

    assert "`pickle=True`" in get_preflight_error(fit)
    assert get_preflight_error(fit, pickle=True, uses_new_process=True) is None


def test_pickle_inside_a_skops_file_is_refused():
    def fit(train, validation):
        classifier = LogisticRegression().fit(train.inputs, train.labels)
        classifier.state_ = dumps({"a": 1})
        return classifier

    assert "pickles a part of its own state" in get_preflight_error(fit)


@pytest.mark.system
def test_skorch_requires_pickle():
    skorch = pytest.importorskip("skorch")

    def fit(train, validation):
        classifier = skorch.NeuralNetClassifier(nn.Linear(3, 2), criterion=nn.CrossEntropyLoss, verbose=0)
        return classifier.fit(train.matrix, train.labels)

    assert "`pickle=True`" in get_preflight_error(fit)
    assert get_preflight_error(fit, pickle=True, uses_new_process=True) is None


def install_package(directory, monkeypatch, name, is_editable):
    metadata = directory / f"{name}-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata / "top_level.txt").write_text(name)
    (metadata / "RECORD").write_text("" if is_editable else f"{name}.py,,\n")
    (directory / f"{name}.py").write_text("def negate(values):\n    return -values\n")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.delitem(sys.modules, name, raising=False)


def test_requirements_list_what_prediction_calls_except_an_editable_project(tmp_path, monkeypatch):
    install_package(tmp_path / "site", monkeypatch, "lazy_library", is_editable=False)
    install_package(tmp_path / "project", monkeypatch, "own_project", is_editable=True)
    distributions = {"lazy_library": ["lazy_library"], "own_project": ["own_project"], "sklearn": ["scikit-learn"]}
    monkeypatch.setattr("sealtune_objectives.serialization.requirements._get_distributions", lambda: distributions)
    import own_project

    def transform(values):
        import lazy_library

        return lazy_library.negate(own_project.negate(values))

    pipeline = make_pipeline(FunctionTransformer(transform), LogisticRegression())
    _, model = train_and_load(lambda train, _: pipeline.fit(train.matrix, train.labels), pickle=True)
    assert model.parameters.options["packages"] == ["lazy_library", "scikit-learn"]


def test_requirements_list_the_output_library_of_a_transformer():
    pytest.importorskip("polars")
    pipeline = make_pipeline(StandardScaler().set_output(transform="polars"), LogisticRegression())
    _, model = train_and_load(lambda train, _: pipeline.fit(train.matrix, train.labels))
    assert "polars" in model.parameters.options["packages"]


@pytest.mark.system
def test_model_that_imports_user_code_fails_in_the_new_process(tmp_path, monkeypatch):
    install_package(tmp_path, monkeypatch, "own_helpers", is_editable=True)

    def transform(values):
        import own_helpers

        return own_helpers.negate(values)

    pipeline = make_pipeline(FunctionTransformer(transform), LogisticRegression())
    message = get_preflight_error(
        lambda train, _: pipeline.fit(train.matrix, train.labels), pickle=True, uses_new_process=True
    )
    assert "fails after serialization (ModuleNotFoundError: import of own_helpers" in message


def test_state_that_is_drawn_again_on_loading_is_refused():
    class RandomOffset(LogisticRegression):
        def __setstate__(self, state):
            vars(self).update(state, intercept_=np.random.normal(size=1))  # noqa: NPY002

    def fit(train, validation):
        offset = np.random.normal(size=1)  # noqa: NPY002
        classifier = RandomOffset().fit(train.matrix, train.labels)
        classifier.intercept_ = offset
        return classifier

    assert "different probabilities after serialization" in get_preflight_error(fit, pickle=True)


def test_function_that_uses_a_module_subclass_is_copied_and_pickled():
    def fit(train, validation):
        return Head(lambda scores: scores + torch.backends.cudnn.benchmark)

    _, model = train_and_load(fit, pickle=True)
    assert model.kind == "pickled_module"

"""A trial that fails, in any way, does not end its study."""

import os
import signal

import pytest
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import sealtune
from network_support import make_rows

pytestmark = pytest.mark.usefixtures("databases")
SETTINGS = {"trials": 3, "folds": 2, "random_split": True, "space": {"depth": (1, 9)}, "prune": False}
ENQUEUED = [{"depth": 9}, {"depth": 2}]


def fit_tree(params, train, validation):
    return DecisionTreeClassifier(max_depth=params["depth"]).fit(train.inputs, train.labels)


def fit_or_exit(params, train, validation):
    if params["depth"] == 9:
        os._exit(1)
    return fit_tree(params, train, validation)


def build_or_kill(input_shape, n_outputs, dropout, norm, depth):
    if depth == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.Linear(8, n_outputs)


@pytest.mark.parametrize(
    "learner",
    [{"fit": fit_or_exit}, {"network": build_or_kill, "max_epochs": 3}],
    ids=["fit", "network"],
)
@pytest.mark.system
def test_trial_that_always_kills_its_worker_fails_alone(learner):
    study = sealtune.tune(make_rows(), **SETTINGS, **learner, enqueue=ENQUEUED, workers=1)
    assert list(study.trials.state) == ["COMPLETE", "FAIL", "COMPLETE"]
    assert "worker" in study.optuna_study.trials[1].user_attrs["failure"]


def test_exception_without_a_message_is_named_by_its_type():
    def fit_or_raise(params, train, validation):
        if params["depth"] == 9:
            raise MemoryError
        return fit_tree(params, train, validation)

    study = sealtune.tune(make_rows(), **SETTINGS, fit=fit_or_raise, enqueue=ENQUEUED, workers=0)
    assert list(study.trials.state) == ["COMPLETE", "FAIL", "COMPLETE"]
    assert "MemoryError" in study.optuna_study.trials[1].user_attrs["failure"]


def test_model_that_scores_far_below_its_reported_f1_is_refused():
    def fit_on_shifted_inputs(params, train, validation):
        validation.report(f1=1.0)
        return DecisionTreeClassifier().fit(train.inputs + 100, train.labels)

    with pytest.raises(sealtune.InputError, match=r"reported a validation F1 of 1\.000.*scaling"):
        sealtune.tune(make_rows(), fit=fit_on_shifted_inputs, folds=1, random_split=True, workers=0)
    assert not sealtune.studies()

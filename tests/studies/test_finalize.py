"""The final fit on the development and test rows."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from torch import nn

import sealtune
from network_support import make_rows
from sealtune.storage.study_store import StudyStore
from support import make_customer_frame, run_cli

TABLE = make_customer_frame(600, seed=4)[["usage", "calls", "age", "churned"]]


def fit_linear(params, train, validation):
    model = LogisticRegression().fit(train.inputs, train.labels)
    model.training_indices_ = train.inputs.index.to_numpy()
    return model


def build_network(input_shape, n_outputs, dropout, norm):
    return nn.Linear(8, n_outputs)


@pytest.mark.system
def test_final_fit_trains_on_every_row_and_allows_no_second_test(databases):
    settings = {"target": "churned", "fit": fit_linear, "folds": 2, "workers": 0, "baselines": False}
    study = sealtune.tune(TABLE, name="first", **settings)
    study.test()
    threshold = study.summary()["threshold"]
    assert study.finalize()["threshold"] == threshold
    (model,) = sealtune.load_models(study.promote(require_tested=True).uri)
    assert sorted(model.training_indices_) == list(TABLE.index)
    for tested in (study, sealtune.tune(TABLE, name="second", **settings)):
        with pytest.raises(sealtune.RefusedError):
            tested.test()


@pytest.mark.system
def test_final_fit_requires_the_tested_selection_and_select_returns_to_it(study):
    rows = make_customer_frame(50, seed=1)
    with pytest.raises(sealtune.RefusedError, match="run the test first"):
        study.finalize()
    study.test()
    tested = study.predict(rows)
    study.select(threshold=0.9)
    with pytest.raises(sealtune.RefusedError, match="has changed since its test"):
        study.finalize()
    study.select()
    run_cli("finalize", "churn")
    final = study.predict(rows)
    assert 0.9 < np.corrcoef(final.probability_yes, tested.probability_yes)[0, 1] < 1
    study.select()
    assert study.predict(rows).equals(tested)


@pytest.mark.system
def test_interrupted_final_fit_leaves_the_tested_model(study, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    rows = make_customer_frame(50, seed=1)
    study.test()
    tested = study.predict(rows)
    with monkeypatch.context() as patch:
        patch.setattr(StudyStore, "write_selection", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            study.finalize()
    assert study.predict(rows).equals(tested)
    study.finalize()
    assert not study.predict(rows).equals(tested)


@pytest.mark.parametrize(
    "learner",
    [{"network": build_network}, {"encoder": nn.Tanh(), "hidden": [8], "baselines": False}],
    ids=["network", "encoder"],
)
@pytest.mark.system
def test_final_fit_of_arrays(learner, databases):
    rows = make_rows()
    study = sealtune.tune(rows, trials=1, folds=2, max_epochs=5, workers=0, random_split=True, **learner)
    study.test()
    tested = study.predict(rows[0])
    study.finalize()
    assert study.summary()["final"]
    assert not sealtune.predict(study.promote(replace=True).uri, rows[0]).equals(tested)

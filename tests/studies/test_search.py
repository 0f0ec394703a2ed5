import os
import pickle
import random
import threading
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score

import sealtune
from sealtune.candidates.candidate import load_candidate
from support import QUICK, assert_stores_agree, create_client, find_runs, make_customer_frame

pytestmark = pytest.mark.usefixtures("databases")


def tune_study(frame=None, name="s", **changes):
    return sealtune.tune(make_customer_frame() if frame is None else frame, name=name, **QUICK | changes)


def compute_fingerprint(study):
    return study.trials.to_csv(), load_candidate(study.store).model.digest


@pytest.mark.system
def test_seeded_study_is_reproducible_with_pruning_two_workers_and_reordered_rows():
    settings = {"trials": 24, "folds": 4, "prune": True, "workers": 2}
    first = tune_study(name="a", **settings)
    assert compute_fingerprint(tune_study(make_customer_frame()[::-1], "b", **settings)) == compute_fingerprint(first)
    assert_stores_agree("a", 24)
    trials = first.trials
    assert (trials.state == "PRUNED").sum() >= 5
    assert (trials.state[0], trials.dropout[0]) == ("COMPLETE", 0.1)
    assert (trials.informed_by > 0).mean() >= 0.5


@pytest.mark.system
def test_in_process_training_matches_one_worker_process():
    in_process, in_worker = (tune_study(name=f"s{count}", workers=count) for count in (0, 1))
    assert compute_fingerprint(in_process) == compute_fingerprint(in_worker)
    rows = make_customer_frame(50, seed=1)
    pd.testing.assert_frame_equal(in_process.predict(rows), in_worker.predict(rows), check_exact=True)


@pytest.mark.system
def test_in_process_training_uses_the_calling_thread_and_restores_global_state(request, tmp_path):
    callers = tmp_path / "callers"
    callers.mkdir()

    def build_network(input_shape, n_outputs, dropout, norm):
        (callers / f"{os.getpid()}-{threading.get_ident()}").touch()
        random.random(), np.random.random(), torch.rand(1)  # noqa: NPY002 - advances each global generator
        return torch.nn.Linear(input_shape[0], n_outputs)

    def get_global_state():
        numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
        return torch.get_num_threads(), random.getstate(), numpy_state, torch.get_rng_state().tolist()

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # training uses 1
    expected_state = get_global_state()
    tune_study(network=build_network, hidden=None, trials=2, max_epochs=2, workers=0)
    assert [path.name for path in callers.iterdir()] == [f"{os.getpid()}-{threading.get_ident()}"]
    assert get_global_state() == expected_state


@pytest.mark.system
def test_resuming_adds_distinct_trials_under_one_parent_and_refuses_changes(study):
    before = study.trials
    resumed = sealtune.tune("churn.csv", **QUICK | {"trials": 7}).trials
    pd.testing.assert_frame_equal(resumed[:4], before)
    assert resumed.dropout.nunique() == 7
    assert_stores_agree("churn", 7)
    with pytest.raises(sealtune.InputError, match=r"space\.dropout was \(0\.0, 0\.25\) and is now \(0\.0, 0\.2\)"):
        sealtune.tune("churn.csv", **QUICK, space={"dropout": (0, 0.2)})
    with pytest.raises(sealtune.InputError, match="the data changed"):
        tune_study(make_customer_frame().assign(age=1), "churn")


@pytest.mark.system
def test_sealed_rows_do_not_affect_trials_or_model(tmp_path, monkeypatch):
    train, test = (
        make_customer_frame().assign(row=range(1000)),
        make_customer_frame(200, seed=1).assign(row=range(1000, 1200)),
    )
    first = tune_study(train, "a", test_data=test)
    monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / "another ledger"))
    changed = make_customer_frame(200, seed=2).assign(
        plan="unseen", income=1e9, row=7, churned=test.churned.map({"yes": "no", "no": "yes"})
    )
    second = tune_study(train, "b", test_data=changed)
    assert compute_fingerprint(second) == compute_fingerprint(first)
    assert np.isfinite(second.test().roc_auc)


@pytest.mark.system
def test_the_reloaded_model_gives_the_logged_f1():
    validation = make_customer_frame(300, seed=1)
    study = tune_study(
        validation_data=validation, max_epochs=150, space={"class_weight": (2, 5), "learning_rate": (0.01, 0.03)}
    )
    predicted = sealtune.predict(study.promote().uri, validation).prediction
    assert f1_score(validation.churned, predicted, pos_label="yes") == pytest.approx(study.val_f1)


@pytest.mark.system
def test_diverging_trials_fail_in_both_stores_and_the_search_continues():
    study = tune_study(trials=10, space={"learning_rate": (1e-3, 1e38), "norm": "none"})
    assert set(study.trials.state) == {"COMPLETE", "FAIL"}
    assert_stores_agree("s", 10)
    failed = [run for run in find_runs("s") if run.info.status == "FAILED"]
    assert all("no longer finite" in run.data.tags["sealtune.failure"] for run in failed)


def test_when_every_trial_fails_nothing_can_be_tested_or_promoted():
    for step in (
        lambda: tune_study(space={"learning_rate": 1e38}),
        lambda: sealtune.Study("s").test(),
        lambda: sealtune.Study("s").promote(),
    ):
        with pytest.raises(sealtune.SealtuneError, match=r"all 4 trials failed.*no longer finite"):
            step()


def test_random_labels_are_reported_as_no_better_than_the_floor(capsys):
    frame = make_customer_frame(400)
    study = tune_study(frame.assign(churned=np.random.default_rng(0).permutation(frame.churned)))
    assert "no better than the all-positive floor" in repr(study)
    assert study.val_f1 == pytest.approx(study.summary()["floor_f1"], abs=0.06)
    warnings = capsys.readouterr().err
    assert "The test holds only" in warnings
    assert "no better than the all-positive floor" in warnings


@pytest.mark.system
def test_timeout_stops_after_a_complete_trial():
    study = tune_study(trials=40, timeout=0)
    assert study.val_f1 > 0.5
    assert_stores_agree("s", len(study.trials))
    assert len(study.trials) < 40


@pytest.mark.system
def test_users_active_run_is_not_modified(monkeypatch):
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", create_client().tracking_uri)
    mlflow.autolog(silent=True, exclude_flavors=["sklearn"])
    try:
        with mlflow.start_run() as user_run:
            tune_study().test()
            assert mlflow.active_run().info.run_id == user_run.info.run_id
    finally:
        mlflow.autolog(disable=True)
    after = create_client().get_run(user_run.info.run_id)
    assert (after.data.params, after.data.metrics, after.outputs.model_outputs) == ({}, {}, [])


@pytest.mark.system
def test_multiclass_study_with_special_characters(capsys):
    frame = make_customer_frame()
    labels = {"basic": ">50K", "plus": "=cmd()", "max": "<script>[red]$x^$"}
    frame["kind"] = pd.cut(frame.usage, [-9, -1, 1, 9], labels=list(labels.values())).astype(str)
    wide = pd.DataFrame(np.random.default_rng(0).random((1000, 2000)) < 0.002).add_prefix("a very long `name' " * 5)
    name = "../it's [bold]a\"name"
    study = tune_study(
        pd.concat([frame.rename(columns={"plan": "<b>\x1b[31m"}), wide], axis=1), name, target="kind", trials=2
    )
    result = study.test()
    assert result.f1 > 0.7
    assert len(result.confusion) == 3
    assert study.store.path.parent.name == "studies"
    assert "\x1b" not in capsys.readouterr().err
    page = study.report().read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert study.promote("it's a model").version == 1
    with pytest.raises(sealtune.InputError, match="needs two classes"):
        study.select(threshold=0.5)

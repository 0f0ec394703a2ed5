"""The ledger's lock, its permissions, and what reaches other users through MLflow."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock, Timeout
from sklearn.linear_model import LogisticRegression

import sealtune
from guard_support import seal_frame, spend_test
from sealtune.guard.ledger import Ledger
from sealtune.guard.records import Partition, SplitRecord
from sealtune.guard.status import load_split_record
from support import QUICK, create_client, make_customer_frame, wait_until

TABLE = make_customer_frame()


def is_locked(path):
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def fit_model(split):
    return LogisticRegression().fit(split.development[["usage"]], split.development.churned)


def test_ledger_is_unlocked_while_metrics_and_the_model_run(databases):
    lock_states = []

    def record_lock_state(rows):
        lock_states.append(is_locked(Ledger().directory / "lock"))
        return 1.0

    class Model:
        classes_ = ("no", "yes")

        def predict_proba(self, rows):
            record_lock_state(rows)
            return fitted.predict_proba(rows[["usage"]])

    split = sealtune.seal(TABLE, target="churned", metrics=[record_lock_state])
    fitted = fit_model(split)
    assert split.test(Model()).rows == 200
    assert len(lock_states) >= 6
    assert not any(lock_states)


def test_rival_test_during_the_preflight_check_spends_the_rows(databases, monkeypatch):
    monkeypatch.setattr("sealtune.review.publishing.publish_test", lambda *_: None)  # it would wait for the first study
    results = []

    def run_rival_test(rows):
        if competing_splits:
            results.append(competing_splits.pop().test(model))
        return 1.0

    competing_splits = []
    split = sealtune.seal(TABLE, target="churned", metrics=[run_rival_test])
    model = fit_model(split)
    competing_splits.append(sealtune.seal(TABLE, target="churned", name="rival"))
    with pytest.raises(sealtune.RefusedError) as raised:
        split.test(model)
    assert [raised.value.earlier.result] == results


def test_running_test_is_not_resumed_as_an_interrupted_one(databases, monkeypatch):
    def start_rival_test(rows):
        if len(rows) == 200:  # the sealed rows
            futures.append(executor.submit(rival.test, model))
            wait_until(lambda: len(lock_requests) == 2)
        return 1.0

    futures, lock_requests, lock_scoring = [], [], Ledger.lock_scoring
    monkeypatch.setattr(Ledger, "lock_scoring", lambda *arguments: lock_requests.append(1) or lock_scoring(*arguments))
    split = sealtune.seal(TABLE, target="churned", metrics=[start_rival_test])
    rival, model = sealtune.seal(TABLE, target="churned", name="rival"), fit_model(split)
    with ThreadPoolExecutor(1) as executor:
        result = split.test(model)
    assert futures[0].exception().earlier.result == result
    assert len(Ledger().list_claims()) == 1


def test_split_is_redone_if_its_rows_are_used_during_the_preflight_check():
    competing_splits = []

    def seal_rival(rows):
        if not competing_splits:
            competing_splits.append(sealtune.seal(TABLE, target="churned", name="by age", time="age"))
        return 1.0

    split = sealtune.seal(TABLE, target="churned", metrics=[seal_rival])
    assert set(competing_splits[0].development.index) <= set(split.development.index)
    assert len(Ledger().list_split_names()) == 2


@pytest.mark.parametrize(("initial", "expected"), [(None, 0o700), (0o755, 0o700), (0o775, 0o770)])
def test_ledger_is_readable_only_by_its_writers(initial, expected):
    directory = Ledger().directory
    if initial:
        directory.mkdir()
        directory.chmod(initial)
    seal_frame(TABLE)
    assert stat.S_IMODE(directory.stat().st_mode) == expected


def test_stray_files_change_no_decision():
    spend_test(seal_frame(TABLE))
    for directory in filter(Path.is_dir, Ledger().directory.iterdir()):
        for path in list(directory.iterdir()):
            shutil.copy(path, path.with_name(f"{path.stem} (copy){path.suffix}"))
        (directory / "Thumbs.db").write_bytes(b"\0")
        (directory / "@eaDir").mkdir()
    assert not seal_frame(make_customer_frame(seed=1)).is_refused
    assert seal_frame(TABLE).is_refused


def test_damaged_record_of_an_untested_split_blocks_no_other_table(databases):
    sealtune.seal(make_customer_frame(seed=1), target="churned", name="damaged")
    ledger = Ledger().directory
    for path in (*ledger.glob("splits/*"), *ledger.glob("index/*"), *Path().glob(".sealtune/**/record.safetensors")):
        path.write_bytes(b"")
    split = sealtune.seal(TABLE, target="churned")
    assert split.test(fit_model(split)).rows == 200
    assert sealtune.delete("damaged") == []


@pytest.mark.system
@pytest.mark.parametrize("is_tagged", [True, False])
def test_renamed_guard_experiment_refuses_a_second_test(databases, tmp_path, monkeypatch, is_tagged):
    split = sealtune.seal(TABLE, target="churned")
    result, client = split.test(fit_model(split)), create_client()
    experiment = client.get_experiment_by_name("sealtune-guard")
    assert "spent test sets" in experiment.tags["mlflow.note.content"]
    client.rename_experiment(experiment.experiment_id, "misc")
    if not is_tagged:  # as created by version 0.2.0
        client.delete_experiment_tag(experiment.experiment_id, "sealtune.guard")
    shutil.rmtree(".sealtune")
    monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / "other ledger"))
    with pytest.raises(sealtune.RefusedError) as raised:
        sealtune.seal(TABLE, target="churned").test(fit_model(split))
    assert raised.value.earlier.result == result


def test_promotion_uploads_no_label_or_id_of_a_sealed_row(study):
    study.promote()
    (path,) = Path("mlruns").rglob("split.safetensors")
    uploaded, record = SplitRecord.from_bytes(path.read_bytes()), load_split_record(study.store)
    is_held_out = record.sides != Partition.DEVELOPMENT
    assert record.classes[is_held_out].any()
    assert not uploaded.classes[is_held_out].any()
    assert not np.isin(record.sealed_ids, uploaded.row_ids).any()


@pytest.mark.system
def test_untested_champions_sealed_rows_are_not_compared_in_any_ledger(study, tmp_path, monkeypatch):
    study.promote()
    for ledger_name in ("ledger", "other ledger"):
        monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / ledger_name))
        settings = QUICK | {"trials": 1, "max_epochs": 1, "test_data": make_customer_frame(300, seed=1)}
        with pytest.raises(sealtune.PromotionDeclinedError, match="on 800 rows"):
            sealtune.tune(TABLE, name=f"all rows in {ledger_name}", seed=len(ledger_name), **settings).promote("churn")

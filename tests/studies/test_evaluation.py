"""`Study.test`, with real stores and processes."""

import json
import os
import shutil
from pathlib import Path

import pytest

import sealtune
from guard_support import seal_frame
from sealtune import RefusedError
from sealtune.guard.ledger import Ledger
from support import (
    QUICK,
    create_client,
    find_runs,
    make_customer_frame,
    run_cli,
    run_mlflow_server,
    start_cli,
    wait_for_cli,
)


def assert_test_refused(study):
    with pytest.raises(RefusedError) as raised:
        study.test()
    return raised.value


def test_score_matches_the_logged_model_on_the_sealed_rows(study):
    frame = make_customer_frame()
    sealed = frame[~frame.income.isin(study.store.load_development_frame().income)]
    predicted, result = sealtune.predict(study.promote().uri, sealed).prediction == "yes", study.test()
    assert result.f1 == pytest.approx(
        2 * (predicted & (sealed.churned == "yes")).sum() / (predicted.sum() + result.positives)
    )
    assert create_client().get_model_version("churn", "1").tags["sealtune.test"] == "tested"


@pytest.mark.system
def test_tested_study_is_closed_and_rows_stay_spent_without_the_workspace(study, capsys):
    result = study.test()
    with pytest.raises(RefusedError, match="closed to more trials"):
        sealtune.tune("churn.csv", **QUICK | {"trials": 5})
    shutil.rmtree(".sealtune")
    shutil.rmtree("mlruns")
    for path in Path().glob("mlflow.db*"):
        path.unlink()
    other = sealtune.tune(make_customer_frame()[::-1].drop(columns="age"), name="other", **QUICK, seed=1)
    stderr = capsys.readouterr().err
    assert stderr.index("cannot be tested") < stderr.index("Starting")
    assert not other.summary()["test_available"]
    assert assert_test_refused(other).earlier.result == result
    assert not other.promote().tested
    assert run_cli("predict", "models:/other@champion", "churn.csv").stdout.count("\n") == 1001


@pytest.mark.parametrize("delete_artifacts", [False, True])
@pytest.mark.system
def test_claims_are_recovered_from_soft_deleted_mlflow_runs(study, delete_artifacts):
    result, client = study.test(), create_client()
    for experiment in client.search_experiments(filter_string="name != 'Default'"):
        for deleted in client.search_runs([experiment.experiment_id]):
            client.delete_run(deleted.info.run_id)
        client.delete_experiment(experiment.experiment_id)
    for directory in (Ledger().directory, ".sealtune", *["mlruns"] * delete_artifacts):
        shutil.rmtree(directory)
    with pytest.raises(sealtune.InputError, match="mlflow experiments restore"):
        sealtune.tune("churn.csv", **QUICK)
    again = sealtune.tune(
        make_customer_frame() if delete_artifacts else make_customer_frame()[:900].drop(columns="age"),
        name="again",
        **QUICK,
    )
    assert assert_test_refused(again).earlier.result == result


@pytest.mark.system
def test_study_is_refused_after_another_study_tests_its_rows(study):
    other = sealtune.tune(make_customer_frame().assign(extra=make_customer_frame().age ** 2), name="rival", **QUICK)
    assert other.summary()["test_available"]
    result = study.test()
    assert assert_test_refused(other).earlier.result == result
    assert [claim["study"] for claim in other.summary()["history"]] == ["churn"]
    assert "spent by churn" in run_cli("status").stdout
    later = sealtune.tune(make_customer_frame(), name="later", resplit=True, **QUICK)
    assert later.test().later_look
    assert "later look" in later.report().read_text()


def test_sealed_rows_used_for_development_give_a_later_look(study):
    sealtune.seal(make_customer_frame(), target="churned", name="by age", time="age")
    assert study.test().later_look


@pytest.mark.system
@pytest.mark.parametrize("copy", ["the study", "MLflow"])
def test_corrupt_split_record_and_claim_are_restored_from_copies(study, copy):
    result = study.test()
    if copy == "MLflow":
        shutil.rmtree(".sealtune")
    for path in (*Ledger().directory.glob("splits/*"), *Ledger().directory.glob("claims/*")):
        os.truncate(path, 100)
    if copy == "MLflow":
        sealtune.seal(make_customer_frame(), target="churned", name="again")
    assert seal_frame(make_customer_frame()).sealed.spent_by.result == result


@pytest.mark.system
def test_exactly_one_of_sixteen_concurrent_tests_scores(study):
    # Forked after the imports, so that all sixteen processes start the test together.
    code = """
import os, sealtune.guard.evaluation, sealtune.review.publishing, sealtune.cli.views
for _ in range(4):
    os.fork()
"""
    process = start_cli("test", "churn", "--json", code=code)
    outputs = [json.loads(line) for line in process.communicate(timeout=200)[0].splitlines()]
    (scored,) = [output for output in outputs if not output["refused"]]
    assert [output["earlier"]["test_f1"] for output in outputs if output["refused"]] == [scored["test_f1"]] * 15


KILL_ON_CALL_CODE = """
import os, signal, sealtune.guard.{module} as module
owner = module{owner}
original, calls = owner.{name}, []
def kill_on_call(*arguments):
    calls.append(1)
    if len(calls) == {call}:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)
owner.{name} = kill_on_call
"""


@pytest.mark.system
@pytest.mark.parametrize(
    ("module", "owner", "name", "call", "state"),
    [
        ("evaluation", "", "score_rows", 1, "unclaimed"),
        ("ledger", ".Ledger", "write_claim", 1, "claimed"),
        ("ledger", ".Ledger", "write_claim", 2, "claimed"),
        ("shared_claims", ".SharedClaims", "publish", 1, "recorded"),
    ],
    ids=["in the preflight check", "claimed in MLflow alone", "scored but not recorded", "recorded but not shown"],
)
def test_after_a_kill_only_the_same_model_may_finish(study, module, owner, name, call, state):
    killed = run_cli(
        "test", "churn", code=KILL_ON_CALL_CODE.format(module=module, owner=owner, name=name, call=call), expect=-9
    )
    assert killed.stdout == ""
    if state == "claimed":
        study.select(threshold=0.9)
        assert assert_test_refused(study).earlier.result is None
        study.select()
    result = assert_test_refused(study).earlier.result if state == "recorded" else study.test()
    assert assert_test_refused(study).earlier.result == result
    assert len(Ledger().list_claims()) == 1


@pytest.mark.system
def test_unwritable_ledger_refuses_without_spending_the_test(study, tmp_path):
    (tmp_path / "a file").touch()
    refused = run_cli("test", "churn", "--json", expect=3, SEALTUNE_LEDGER=tmp_path / "a file" / "ledger")
    assert "ledger cannot be written" in refused.stderr
    assert refused.json["earlier"] is None
    assert study.test().f1 > 0


def test_corrupt_model_does_not_spend_the_test(study):
    (weights,) = Path("mlruns").glob("**/members.safetensors")
    original = weights.read_bytes()
    weights.write_bytes(original[:-4] + b"\0\0\0\1")
    for step in (study.test, study.promote):
        with pytest.raises(sealtune.SealtuneError, match="do not match the study's"):
            step()
    weights.write_bytes(original)
    assert study.test().f1 > 0


def test_no_other_command_opens_the_sealed_rows(study):
    (study.store.path / "sealed" / "table.parquet").unlink()
    sealtune.tune("churn.csv", **QUICK | {"trials": 5})
    study.select(min_recall=0.9)
    study.report()
    study.promote()
    assert not [
        name
        for run in (*find_runs("churn"), *find_runs("churn", "study"))
        for name in run.data.metrics
        if "test" in name
    ]


@pytest.mark.system
def test_users_of_one_server_share_one_test(study, tmp_path, monkeypatch):
    shutil.copytree(".", tmp_path / "server", ignore=shutil.ignore_patterns(".sealtune", "mlruns"))
    with run_mlflow_server(tmp_path / "server") as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        tables = {
            "ann": make_customer_frame(),
            "bo": make_customer_frame(),
            "cy": make_customer_frame()[:900].drop(columns="age"),
        }
        for name, table in tables.items():
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / name / "ledger"))
            sealtune.tune(table, name="shared", **QUICK)
        # All three read the claims before any of them writes one.
        barrier_code = f"""
import os, pathlib, time
from sealtune.guard.shared_claims import SharedClaims
original = SharedClaims.try_to_claim
def claim_after_barrier(*arguments):
    pathlib.Path({str(tmp_path)!r}, f"ready-{{os.getpid()}}").touch()
    while len(list(pathlib.Path({str(tmp_path)!r}).glob("ready-*"))) < 3:
        time.sleep(0.005)
    return original(*arguments)
SharedClaims.try_to_claim = claim_after_barrier
"""
        processes = [
            start_cli(
                "test",
                "shared",
                "--json",
                code=barrier_code,
                cwd=tmp_path / name,
                SEALTUNE_LEDGER=tmp_path / name / "ledger",
            )
            for name in tables
        ]
        completed = sorted(map(wait_for_cli, processes), key=lambda process: process.returncode)
        assert [process.returncode for process in completed] == [0, 3, 3]
        assert assert_test_refused(sealtune.Study("shared")).earlier.result.f1 == completed[0].json["test_f1"]
    os.environ.pop("MLFLOW_TRACKING_URI")
    assert assert_test_refused(sealtune.Study("shared")).earlier.result.f1 == completed[0].json["test_f1"]

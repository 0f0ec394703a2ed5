"""Tests the promotion lock and a study's pages against a real MLflow server."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from mlflow.utils import rest_utils

import sealtune
from sealtune.registry import registered_model
from sealtune.registry.registered_model import lock_promotion
from sealtune.tracking.trial_runs import NOTE_TAG
from support import QUICK, create_client, find_runs, make_customer_frame, run_mlflow_server

pytestmark = pytest.mark.system
LEASE_SECONDS = 2


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with run_mlflow_server(tmp_path_factory.mktemp("server")) as server_address:
        yield server_address


@pytest.fixture
def client(address, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setattr(registered_model, "_LEASE_SECONDS", LEASE_SECONDS)
    return create_client(address)


@pytest.fixture
def model_name(client, request):
    return client.create_registered_model(request.node.name).name


def test_lock_serializes_read_modify_write(client, model_name):
    def increment_counter(_):
        with lock_promotion(client, model_name) as check_held:
            count = int(client.get_registered_model(model_name).tags.get("count", 0))
            check_held()
            client.set_registered_model_tag(model_name, "count", count + 1)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(12)))
    assert client.get_registered_model(model_name).tags == {"count": "12"}


def test_live_holder_outlasts_its_lease_whatever_the_clients_clock(client, model_name, monkeypatch, caplog):
    monkeypatch.setattr(registered_model, "_MAX_WAIT_SECONDS", 2 * LEASE_SECONDS)
    get_time = time.time
    with lock_promotion(client, model_name) as check_held:
        monkeypatch.setattr(time, "time", lambda: get_time() + 3600)
        with pytest.raises(sealtune.TrackingError, match="still locked"), lock_promotion(client, model_name):
            pass
        check_held()
    assert "Waiting for another promotion" in caplog.text


def test_holder_and_heartbeat_never_renew_at_once(client, model_name, monkeypatch):
    monkeypatch.setattr(registered_model, "_RENEWALS_PER_LEASE", 1000)
    set_tag, intervals = client.set_registered_model_tag, []

    def set_tag_slowly(*arguments):
        start = time.monotonic()
        time.sleep(0.05)
        set_tag(*arguments)
        intervals.append((start, time.monotonic()))

    monkeypatch.setattr(client, "set_registered_model_tag", set_tag_slowly)
    with lock_promotion(client, model_name) as check_held:
        for _ in range(3):
            check_held()
    assert len(intervals) > 4  # the owner's tag, three checks, and the heartbeat
    assert all(end <= next_start for (_, end), (next_start, _) in pairwise(sorted(intervals)))


def test_lock_of_a_killed_holder_expires(client, model_name):
    script = (
        "import mlflow, os, sys; from sealtune.registry.registered_model import lock_promotion\n"
        "with lock_promotion(mlflow.MlflowClient(), sys.argv[1]): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, model_name], check=True)
    assert client.get_registered_model(model_name).tags
    with lock_promotion(client, model_name) as check_held:
        check_held()
    assert not client.get_registered_model(model_name).tags


def test_stalled_holder_detects_that_its_lease_was_lost(client, model_name, monkeypatch):
    monkeypatch.setattr(registered_model._Lock, "renew_until", lambda *_: None)
    with lock_promotion(client, model_name) as check_stalled, lock_promotion(client, model_name):  # noqa: SIM117
        with pytest.raises(sealtune.TrackingError, match="expired"):
            check_stalled()


def test_requests_repeated_after_lost_responses_do_not_block(client, model_name, monkeypatch, caplog):
    send_request = rest_utils.http_request

    def send_twice(*arguments, **options):
        send_request(*arguments, **options)
        return send_request(*arguments, **options)

    monkeypatch.setattr(rest_utils, "http_request", send_twice)
    with lock_promotion(client, model_name) as check_held:
        check_held()
    assert "Waiting" not in caplog.text
    assert not client.get_registered_model(model_name).tags


def read_leaderboard(client, name):
    """Return the description above the study's leaderboard, and the runs that its filter selects."""
    experiment = client.get_experiment_by_name(name)
    (view,) = [value for key, value in experiment.tags.items() if key.startswith("mlflow.sharedViewState.")]
    state = json.loads(json.loads(view)["state"])
    return experiment.tags[NOTE_TAG], client.search_runs([experiment.experiment_id], state["searchFilter"])


def test_pages_follow_select_promote_test_rollback_and_delete(client, address):
    study = sealtune.tune(make_customer_frame(), name="first", **QUICK | {"trials": 2})
    best_f1, trial_number = study.val_f1, study.summary()["trial"]
    experiment = client.get_experiment_by_name("first")
    client.set_experiment_tag(experiment.experiment_id, NOTE_TAG, f"{experiment.tags[NOTE_TAG]}\n\nOwned by Ann.")
    study.select(threshold=0.24255)
    study.promote("a_b (c)")
    assert client.get_model_version("a_b (c)", "1").description.startswith("Test: none.")
    result = study.test()

    (parent,) = find_runs("first", "study", address)
    assert (parent.data.metrics["best_val_f1"], parent.data.metrics["test_f1"]) == (best_f1, result.f1)
    version = client.get_model_version("a_b (c)", "1")
    assert version.description.startswith(f"Test: {result.headline()}")
    assert "Threshold: 0.24255\n" in version.description
    assert not re.search(r"[*\\]|Test: none", version.description)

    note, listed = read_leaderboard(client, "first")
    assert note.startswith(f"The champion at threshold 0.24255 has test F1 {result.f1:.3f}: [a_b (c) v1](")
    assert "(#/models/a_b%20%28c%29/versions/1)" in note
    assert find_runs("first", uri=address)[trial_number].info.run_id in note
    assert note.endswith("Owned by Ann.")
    assert [run.info.run_id for run in listed if "★" in run.info.run_name] == [version.run_id]
    names = [model.name for model in client.search_logged_models([experiment.experiment_id])]
    assert names == [f"trial-{trial_number}-at-threshold-0_24255"]

    study.select()
    starred = [run.info.run_id for run in read_leaderboard(client, "first")[1] if "★" in run.info.run_name]
    assert starred == [find_runs("first", uri=address)[trial_number].info.run_id]

    second = sealtune.tune(make_customer_frame(seed=1), name="second", **QUICK | {"trials": 1})
    second.promote("a_b (c)", replace=True)
    assert read_leaderboard(client, "first")[0].startswith("No model of this study has the champion alias")
    assert " is untested: " in read_leaderboard(client, "second")[0]
    sealtune.rollback("a_b (c)")
    assert read_leaderboard(client, "first")[0] == note
    assert read_leaderboard(client, "second")[0].startswith("No model")

    study.delete()
    deleted_note = client.get_experiment(experiment.experiment_id).tags[NOTE_TAG]
    assert deleted_note.startswith("This study was deleted")
    assert "report" not in deleted_note
    assert "report.html" not in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]
    assert len(sealtune.predict("models:/a_b (c)@champion", make_customer_frame(5))) == 5

"""Tests that a study's MLflow runs are complete and stay up to date."""

import html
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import sealtune
from sealtune.candidates.candidate import load_candidate
from sealtune.review.publishing import refresh_studies
from sealtune.storage.workspace import Workspace, to_sqlite_uri
from sealtune.tracking.store import Tracking, redact_secrets
from support import (
    QUICK,
    assert_stores_agree,
    create_client,
    find_runs,
    make_customer_frame,
    run_cli,
    run_mlflow_server,
    wait_until,
)

ONE_TRIAL = QUICK | {"trials": 1}


def get_parent_run(name):
    (parent,) = find_runs(name, "study")
    return parent


def download_artifact(name, path):
    return Path(create_client().download_artifacts(get_parent_run(name).info.run_id, path))


@pytest.mark.system
def test_parent_run_has_the_settings_to_reproduce_the_study(databases):
    for arguments in (
        ["init", "-q"],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-qm", "m"],
    ):
        subprocess.run(["git", *arguments], check=True)
    rows = make_customer_frame().rename(columns={"age": 'â"ge\\'})
    first = sealtune.tune(rows, name="first", drop=['â"ge\\'], space={"dropout": (0.1, 0.2)}, timeout="5m", **ONE_TRIAL)
    data = get_parent_run("first").data
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert data.tags["mlflow.source.git.commit"] == commit
    assert (data.params["dropped_columns"], data.params["max_epochs"]) == ('["â\\"ge\\\\"]', "20")
    assert "usage" in data.params["features"]
    repeated = sealtune.tune(rows, name="again", config=download_artifact("first", "settings.toml"))
    assert get_parent_run("again").data.params == data.params
    assert repeated.val_f1 == first.val_f1


@pytest.mark.system
def test_runs_stay_consistent_after_select_and_test(study):
    sealtune.tune("churn.csv", name="sibling", **ONE_TRIAL)
    before, trials = get_parent_run("churn"), [run.data.metrics for run in find_runs("churn")]
    chosen = study.select(min_recall=0.95)
    result = study.test()
    study.select(threshold=0.9)

    assert [run.data.metrics for run in find_runs("churn")] == trials
    (tested,) = [run.data.metrics for run in find_runs("churn", "selection") if "test_f1" in run.data.metrics]
    assert (tested["val_f1"], tested["test_f1"]) == (chosen["val_f1"], result.f1)
    assert tested["threshold"] == pytest.approx(chosen["threshold"])
    parent = get_parent_run("churn")
    assert (parent.data.metrics["best_val_f1"], parent.data.metrics["test_f1"]) == (
        study.trials.val_f1.max(),
        result.f1,
    )
    assert parent.info.end_time == before.info.end_time
    assert "cannot be tested" in get_parent_run("sibling").data.tags["mlflow.note.content"]
    assert "<b>spent</b>" in download_artifact("sibling", "report.html").read_text()


def test_report_keeps_the_best_f1_threshold_and_its_command(study):
    worst = int(study.trials.val_f1.idxmin())
    study.select(worst)
    tuned_threshold = load_candidate(study.store).rounded_threshold
    study.select(min_recall=0.95)
    (row,) = [row for row in study.report().read_text().split("<tr") if ">best F1</span>" in row]
    assert f"<td>{tuned_threshold} " in row
    assert f"<code>sealtune select churn --trial {worst}</code>" in row


@pytest.mark.system
def test_baselines_are_logged_and_a_loss_to_trees_is_reported(databases):
    study = sealtune.tune(
        make_customer_frame(), name="s", **ONE_TRIAL | {"max_epochs": 1, "batch_size": 400, "baselines": True}
    )
    baselines = study.summary()["baselines"]
    logged = {run.info.run_name: run.data.metrics["val_f1"] for run in find_runs("s", "baseline")}
    assert logged == {f"baseline: {name}": baselines[name]["val_f1"] for name in ("linear", "trees")}
    assert baselines["trees"]["difference"] == pytest.approx(study.val_f1 - baselines["trees"]["val_f1"])
    report = html.unescape(download_artifact("s", "report.html").read_text())
    for page, advice in ((repr(study), "`fit='trees'`"), (report, "<code>--fit trees</code>")):
        assert "It loses to the baseline of boosted trees" in page
        assert advice in page
    assert "`" not in report


def list_model_names():
    """Return the names of the logged models, after checking that exactly those have files."""
    client = create_client()
    models = client.search_logged_models([client.get_experiment_by_name("churn").experiment_id])
    stored_ids = {path.parents[1].name for path in Path("mlruns").rglob("MLmodel")}
    assert stored_ids == {model.model_id for model in models}
    return sorted(model.name.rpartition("-")[2] for model in models)


@pytest.mark.system
def test_only_current_tested_and_registered_selections_keep_their_weights(study):
    rows = make_customer_frame(50, seed=1)
    study.select(threshold=0.1)
    study.select(threshold=0.2)
    assert list_model_names() == ["0_2"]
    uri, expected = study.promote().uri, study.predict(rows)

    study.select(threshold=0.3)
    client = create_client()
    (model,) = client.search_logged_models([get_parent_run("churn").info.experiment_id], "name LIKE '%0_3'")
    client.create_registered_model("manual")
    client.create_model_version("manual", model.artifact_location)

    study.select(threshold=0.1)  # its model was deleted above
    study.test()
    study.select(threshold=0.4)
    study.select(threshold=0.5)
    assert list_model_names() == ["0_1", "0_2", "0_3", "0_5"]
    assert sealtune.predict(uri, rows).equals(expected)
    assert len(mlflow.pyfunc.load_model(model.artifact_location).predict(rows)) == len(rows)


@pytest.mark.system
def test_claimed_selection_keeps_its_weights(study, monkeypatch):
    def raise_interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    study.select(threshold=0.1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("sealtune.guard.evaluation.score_rows", raise_interrupt)
        study.test()
    assert study.select(threshold=0.2)["test_state"] == "claimed"
    assert list_model_names() == ["0_1", "0_2"]


@pytest.mark.system
def test_parent_runs_rank_studies_like_compare(study):
    other = sealtune.tune("churn.csv", name="other", drop=["calls"], **ONE_TRIAL)
    for rule, direction in (
        ({"false_alarm_cost": 1, "miss_cost": 9}, "lower"),
        ({"min_recall": 0.9}, "higher"),
        ({}, "higher"),
    ):
        for each in (study, other):
            each.select(**rule)
        comparison = sealtune.compare(study, other)
        for entry in comparison["studies"]:
            data = get_parent_run(entry["study"]).data
            assert data.metrics["val_measure"] == pytest.approx(entry["score"])
            assert data.tags["measure"] == f"{comparison['measure']}; {direction} is better"
            assert data.tags["rule"] in entry["operating_point"]


def test_one_threshold_is_printed_alike_on_every_page(study):
    study.select(threshold=0.146412)
    version = create_client().get_model_version("churn", str(study.promote().version))
    (run,) = find_runs("churn", "selection")
    overview = create_client().get_experiment_by_name("churn").tags["mlflow.note.content"]
    trial_run = find_runs("churn")[study.summary()["trial"]]
    assert re.search(rf"\[Its trial\]\([^)]*{trial_run.info.run_id}", overview)
    pages = [repr(study), run.info.run_name, run.data.tags["mlflow.note.content"], version.description, overview]
    for page in (*pages, re.search(r'class="chosen"><td>0\.\d+', study.report().read_text())[0]):
        assert set(re.findall(r"0\.146\d*", page)) == {"0.146412"}


def test_report_is_linked_only_once_it_exists(databases):
    def read_overview():
        experiment = create_client().get_experiment_by_name("s")
        return experiment and experiment.tags.get("mlflow.note.content")

    def fit(params, train, validation):
        if Path(".sealtune/studies/s/manifest.json").exists():  # the preflight check is over
            Path("overview.txt").write_text(wait_until(read_overview))
        return DecisionTreeClassifier(max_depth=3).fit(train.matrix, train.labels)

    sealtune.tune(make_customer_frame(), name="s", target="churned", fit=fit, workers=0, baselines=False)
    assert "[Leaderboard]" in Path("overview.txt").read_text()
    assert "Its report" not in Path("overview.txt").read_text()
    assert "Its report" in create_client().get_experiment_by_name("s").tags["mlflow.note.content"]


def test_split_without_trials_is_listed_published_and_deleted(study):
    split = sealtune.seal(make_customer_frame(), target="churned", name="own")
    with pytest.raises(sealtune.InputError, match=r"split\.test"):
        sealtune.Study("own").test()
    f1 = split.test(GaussianNB().fit(split.development[["usage"]], split.development.churned), threshold=0.1).f1
    refresh_studies([sealtune.Study("own").store], pytest.fail)
    assert get_parent_run("own").data.metrics["test_f1"] == f1
    assert f"F1 {f1:.3f}" in repr(sealtune.Study("own"))
    assert f"{f1:.3f}" in run_cli("status").stdout
    sealtune.delete("own")
    assert [remaining.name for remaining in sealtune.studies()] == ["churn"]


def test_renamed_experiment_is_reused(study):
    experiment = create_client().get_experiment_by_name("churn").experiment_id
    create_client().rename_experiment(experiment, "churn, autumn")
    sealtune.tune("churn.csv", **QUICK | {"trials": 5}).promote()
    assert create_client().get_experiment_by_name("churn") is None
    assert len(create_client().search_runs([experiment])) == 6


def test_trials_are_logged_when_the_artifact_store_fails(databases, capsys):
    Path("mlruns/s").write_text("a file, where the artifacts' directory should be")
    study = sealtune.tune(make_customer_frame(), name="s", **ONE_TRIAL)
    assert "artifact store" in capsys.readouterr().err
    assert_stores_agree("s", 1)
    Path("mlruns/s").unlink()
    refresh_studies([study.store], pytest.fail)
    assert "Verdict" in download_artifact("s", "report.html").read_text()


@pytest.mark.parametrize(
    "user", ["s3cret", "s3cret:", "s3cret:x-oauth-basic", "a/s3cret", "ann:s3cret", "ann:x@s3cret"]
)
def test_credentials_are_redacted(user, monkeypatch):
    assert "s3cret" not in redact_secrets(f"at https://{user}@host/path?api_key=s3cret&sig=s3cret")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "s3cret\n")
    assert "s3cret" not in redact_secrets("Invalid header value 'Bearer s3cret\\n'")
    assert redact_secrets("sqlite:////home/a@b/mlflow.db") == "sqlite:////home/a@b/mlflow.db"


def test_experiment_creation_error_includes_the_store_message(databases):
    tracking = Tracking.from_environment(Workspace())
    with pytest.raises(sealtune.TrackingError, match="exceeds the maximum length"), tracking.translate_errors():
        tracking.get_or_create_experiment("x" * 600)


def read_revision(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT version_num FROM alembic_version").fetchone()[0]


@pytest.mark.system
def test_older_database_is_backed_up_and_migrated(study):
    latest = read_revision("mlflow.db")
    command.downgrade(_get_alembic_config(to_sqlite_uri(Path("mlflow.db").absolute())), "-1")
    older = read_revision("mlflow.db")
    Path("secrets.py").write_text("raise SystemExit(1)")  # must not replace the standard library's module
    assert study.promote().version == 1
    assert (read_revision(f"mlflow.db.{older}.backup"), read_revision("mlflow.db")) == (older, latest)
    assert_stores_agree("churn", 4)


@pytest.mark.system
def test_server_imports_nothing_from_the_workspace(databases, workspace):
    for name in ("secrets", "fastapi"):
        Path(f"{name}.py").write_text("raise SystemExit(1)")
    with run_mlflow_server(workspace) as address:
        assert create_client(address).get_experiment_by_name("churn")

"""Tests two users of an MLflow server with basic auth, default permissions (create and read) and an S3 store."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import psutil
import pytest
from sklearn.naive_bayes import GaussianNB

import sealtune
from sealtune.storage.workspace import to_sqlite_uri
from sealtune.tracking.ui import stop_server, wait_until_ready
from support import QUICK, find_free_port, make_customer_frame, wait_until

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not shutil.which("rclone"), reason="needs rclone, for its S3 server"),
]
pytest.importorskip("flask_wtf")
PASSWORD = "a-long-s3cret"
# MLflow's defaults, plus the auth cache, without which every request hashes the password.
CONFIGURATION = """[mlflow]
default_permission = READ
database_uri = sqlite:///basic_auth.db
admin_username = admin
auth_cache_ttl_seconds = 600
"""
ONE_TRIAL = QUICK | {"trials": 1}


@pytest.fixture
def bucket(tmp_path):
    """Start a local S3 server, and yield the environment variables that point MLflow to it."""
    port, root = find_free_port(), tmp_path / "s3"
    (root / "artifacts").mkdir(parents=True)
    command = ["rclone", "serve", "s3", root, "--addr", f"127.0.0.1:{port}", "--auth-key", f"key,{PASSWORD}"]
    with subprocess.Popen([*command, "--config", tmp_path / "rclone.conf"]) as store:
        try:
            wait_until(psutil.Process(store.pid).net_connections)
            yield {
                "MLFLOW_ARTIFACTS_DESTINATION": "s3://artifacts",
                "MLFLOW_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "key",
                "AWS_SECRET_ACCESS_KEY": PASSWORD,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
            }
        finally:
            store.kill()


@pytest.fixture
def sign_in(bucket, tmp_path, monkeypatch):
    """Yield a function that switches to a user's credentials, workspace and ledger."""
    from mlflow.server.auth.client import AuthServiceClient

    port, directory = find_free_port(), tmp_path / "server"
    directory.mkdir()
    command = f"-m mlflow server --app-name basic-auth --host 127.0.0.1 --port {port} --workers 1".split()
    (directory / "auth.ini").write_text(CONFIGURATION)
    settings = {
        "MLFLOW_AUTH_CONFIG_PATH": str(directory / "auth.ini"),
        "MLFLOW_BACKEND_STORE_URI": to_sqlite_uri(directory / "mlflow.db"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "any",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = subprocess.Popen([sys.executable, *command], cwd=directory, env=os.environ | bucket | settings)

    def switch_user(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / name / "ledger"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://{name}:{PASSWORD}@127.0.0.1:{port}")
        return mlflow.MlflowClient(uri)

    try:
        wait_until_ready(f"http://127.0.0.1:{port}", server)
        for name in ("ann", "bob"):
            AuthServiceClient(f"http://admin:{PASSWORD}@127.0.0.1:{port}").create_user(name, PASSWORD)
        yield switch_user
    finally:
        stop_server(server)


def test_users_promote_and_delete_with_default_permissions(sign_in, tmp_path):
    sign_in("ann")
    anns = sealtune.tune(make_customer_frame(), name="anns", **ONE_TRIAL)
    expected = anns.predict(make_customer_frame(5))
    anns.promote()
    assert list((tmp_path / "s3").rglob("report.html"))

    sign_in("bob")
    study = sealtune.tune(make_customer_frame(seed=1), name="bobs", **ONE_TRIAL)
    assert study.promote().alias == "champion"
    assert sealtune.predict("models:/anns@champion", make_customer_frame(5)).equals(expected)
    with pytest.raises(sealtune.TrackingError, match="Permission denied") as raised:
        study.promote("anns")
    assert PASSWORD not in str(raised.value)

    assert study.delete() == ["models:/bobs/1"]
    assert len(sealtune.predict("models:/bobs@champion", make_customer_frame(5))) == 5
    sealtune.tune(make_customer_frame(seed=2), name="bobs", **ONE_TRIAL).delete()
    assert not any(PASSWORD.encode() in path.read_bytes() for path in Path(tmp_path).rglob("*") if path.is_file())


def test_each_user_can_test_but_not_rows_spent_by_another(sign_in):
    def seal_and_test(name, table):
        split = sealtune.seal(table[["usage", "calls", "income", "churned"]], target="churned", name=name)
        rows = split.development
        return split.test(GaussianNB().fit(rows.drop(columns="churned"), rows.churned))

    sign_in("ann")
    anns = seal_and_test("ann 1", make_customer_frame(seed=1))
    bob = sign_in("bob")
    with pytest.raises(mlflow.MlflowException, match=r"403|Permission denied"):
        bob.create_run(bob.get_experiment_by_name("sealtune-guard").experiment_id)
    bobs = seal_and_test("bob 1", make_customer_frame(seed=2))
    seal_and_test("bob 2", make_customer_frame(seed=3))
    assert len(bob.search_experiments(filter_string="name LIKE 'sealtune-guard%'")) == 2

    for user, seed, earlier in (("bob", 1, anns), ("ann", 2, bobs)):
        sign_in(user)
        with pytest.raises(sealtune.RefusedError) as raised:
            seal_and_test(f"{user} again", make_customer_frame(seed=seed)[:900])
        assert raised.value.earlier.result == earlier

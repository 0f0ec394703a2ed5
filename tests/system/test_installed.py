"""Installation from a wheel and a git URL, and serving a model with only its own requirements."""

import json
import os
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import sealtune
from sealtune.tracking.ui import stop_server
from support import QUICK_FLAGS, REPOSITORY, find_free_port, make_customer_frame, wait_until

pytestmark = pytest.mark.system


def run_command(*command, **options):
    completed = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_works_outside_the_checkout(source, tmp_path):
    run_command(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    target = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY)
        (target,) = tmp_path.glob("*.whl")
    run_command(sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-deps", target)
    (packages,) = venv.glob("lib/*/site-packages")
    assert {path.name for path in packages.iterdir() if "dist-info" not in path.name} == {
        "sealtune",
        "sealtune_objectives",
    }
    # Reuse this environment's dependencies. A .pth entry does not activate the checkout's editable install.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(venv) in run_command(venv / "bin" / "python", "-c", "import sealtune; print(sealtune.__file__)")
    make_customer_frame().to_csv("s.csv", index=False)
    for arguments in (["tune", "s.csv", *QUICK_FLAGS, "--trials", 2], ["test", "s"], ["promote", "s"]):
        run_command(venv / "bin" / "sealtune", *arguments)
    assert len(run_command(venv / "bin" / "sealtune", "predict", "models:/s@champion", "s.csv").splitlines()) == 1001


def test_champion_is_served_with_its_own_requirements_after_a_move(study, tmp_path, monkeypatch):
    study.promote()
    Path.cwd().rename(moved := tmp_path / "mon étude 100%")
    monkeypatch.chdir(moved)
    rows = make_customer_frame(50, seed=1).astype({"age": "Int64", "plan": object})
    rows.loc[0, ["age", "plan", "balance"]], rows.loc[1, "plan"] = None, "never seen"
    expected = sealtune.predict("models:/churn@champion", rows)

    run_command(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    run_command(venv / "bin" / "pip", "install", "--no-compile", "-r", next(Path("mlruns").glob("**/requirements.txt")))
    assert not list(venv.glob("lib/*/site-packages/torch"))
    port, opener = find_free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = ["mlflow", "models", "serve", "-m", "models:/churn@champion", "--env-manager", "local", "-p", str(port)]
    server = subprocess.Popen(command, env=os.environ | {"PATH": f"{venv / 'bin'}:/usr/bin:/bin"})

    def post_rows(frame, form="records"):
        body = json.dumps({f"dataframe_{form}": json.loads(frame.to_json(orient=form))}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        return pd.DataFrame(json.load(opener.open(request))["predictions"])

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return opener.open(f"http://127.0.0.1:{port}/ping")

    try:
        wait_until(is_ready)
        for response in (post_rows(rows), post_rows(rows[rows.columns[::-1]].assign(extra=1), "split")):
            pd.testing.assert_frame_equal(response, expected)
        pd.testing.assert_frame_equal(post_rows(rows[:1]), expected[:1], rtol=1e-4)
        with pytest.raises(urllib.error.HTTPError, match="400") as raised:
            post_rows(rows.drop(columns="usage"))
        assert "'usage'" in json.load(raised.value)["message"]
    finally:
        stop_server(server)


def test_demo_replaces_its_earlier_run_and_does_not_write_to_the_users_ledger(tmp_path):
    for name in (".made-by-the-demo", "ledger/id", ".sealtune/studies/tumours/manifest.json"):
        Path("demo", name).parent.mkdir(parents=True, exist_ok=True)
        Path("demo", name).write_text("left by an earlier run")
    assert run_command(sys.executable, REPOSITORY / "examples" / "demo.py").strip().endswith("ui tumours")
    assert not (tmp_path / "ledger").exists()

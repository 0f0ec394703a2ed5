import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import sealtune
from support import QUICK, make_customer_frame

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None
)
settings.load_profile("seeded")
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "SEALTUNE_STORAGE"):
    os.environ.pop(name, None)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # a forked command imports MLflow before it can set this
os.environ["OMP_NUM_THREADS"] = "1"  # as in a worker; torch's threads contend when test processes share cores
gc.set_threshold(200_000)  # as on the command line; the libraries hold millions of objects for each collection to scan


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Run each test in its own directory, with its own ledger."""
    directory = tmp_path / "workspace"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / "ledger"))
    return directory


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """Create a workspace with the small study `churn`, and its ledger. Copying it is much faster than tuning."""
    root = tmp_path_factory.mktemp("template")
    (root / "workspace").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root / "workspace")
        patch.setenv("SEALTUNE_LEDGER", str(root / "ledger"))
        make_customer_frame().to_csv("churn.csv", index=False)
        sealtune.tune("churn.csv", **QUICK)
    return root


@pytest.fixture
def study(template, tmp_path):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    return sealtune.Study("churn")


@pytest.fixture
def databases(template, workspace):
    """Copy the template's MLflow database, which takes seconds to create. It includes the experiment `churn`."""
    shutil.copytree(template / "workspace", workspace, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".sealtune"))

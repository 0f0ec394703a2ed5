"""Directs the MLflow calls of a fit function to the run of its trial."""

import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from sealtune_objectives.learner import TrackedRun

T = TypeVar("T")
_DEFAULT_EXPERIMENT_ID = "0"
_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_RUN_ID")


def call_in_run(run: TrackedRun, function: Callable[[], T]) -> T:
    """Call `function` while `run` is MLflow's active run."""
    mlflow = importlib.import_module("mlflow")
    with _use_store(run.tracking_uri, run.experiment_id):
        os.environ["MLFLOW_EXPERIMENT_ID"] = run.experiment_id
        try:
            with _activate_run(mlflow, run):
                return function()
        except Exception as error:
            if f"{run.run_id} is already active" not in str(error):
                raise
        os.environ["MLFLOW_RUN_ID"] = run.run_id  # the function calls `start_run`, which then continues the run
        return function()


@contextmanager
def discard_logs(on_used: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Direct MLflow's calls to a temporary store, which the first call creates. If it does, call `on_used`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        database = Path(temp_directory, "mlflow.db")
        try:
            with _use_store(f"sqlite:///{database}", _DEFAULT_EXPERIMENT_ID), ExitStack() as cleanup:
                cleanup.callback(_remove_artifacts, database)
                if (mlflow := _get_imported_mlflow()) and mlflow.active_run():  # it belongs to the user's script
                    run = mlflow.MlflowClient().create_run(_DEFAULT_EXPERIMENT_ID).info
                    cleanup.enter_context(_activate_run(mlflow, TrackedRun("", _DEFAULT_EXPERIMENT_ID, run.run_id)))
                yield
        finally:
            if database.exists():
                on_used()


@contextmanager
def _use_store(uri: str, experiment_id: str) -> Iterator[None]:
    """Point MLflow at `uri`. Afterwards end the runs that are left active, and restore the process's own settings."""
    mlflow = _get_imported_mlflow()
    environment = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    outer_run = mlflow and mlflow.active_run()
    os.environ["MLFLOW_TRACKING_URI"] = uri
    # `set_experiment` exports its choice. That id is meaningless in another store, and it can only be replaced.
    own_experiment_id = mlflow and environment.get("MLFLOW_EXPERIMENT_ID")
    with ExitStack() as cleanup:
        if own_experiment_id:
            cleanup.callback(_restore_experiment, mlflow, own_experiment_id)
        cleanup.callback(_restore_environment, environment)
        if mlflow and (explicit_uri := mlflow.get_tracking_uri()) != uri:
            cleanup.callback(mlflow.set_tracking_uri, explicit_uri)
            mlflow.set_tracking_uri(uri)
        if own_experiment_id:
            mlflow.set_experiment(experiment_id=experiment_id)
        cleanup.callback(_end_runs_above, outer_run)
        yield


@contextmanager
def _activate_run(mlflow: Any, run: TrackedRun) -> Iterator[None]:
    try:
        active_run = mlflow.start_run(run.run_id, nested=True)
    except mlflow.MlflowException:  # it refuses a run outside the experiment that `set_experiment` has chosen
        mlflow.set_experiment(experiment_id=run.experiment_id)
        active_run = mlflow.start_run(run.run_id, nested=True)
    try:
        yield
    finally:
        if _end_runs_above(active_run):
            mlflow.end_run(mlflow.get_run(run.run_id).info.status)  # the trial's other folds may still be running


def _end_runs_above(outer_run: Any) -> bool:
    """End each active run that was started after `outer_run`, and return whether that one is then active."""
    while (mlflow := _get_imported_mlflow()) and (active_run := mlflow.active_run()):
        if active_run is outer_run:
            return True
        mlflow.end_run()
    return False


def _get_imported_mlflow() -> Any:
    """Return MLflow if this process uses it. `import_module` waits for another thread that is still importing it."""
    return importlib.import_module("mlflow") if "mlflow" in sys.modules else None


def _restore_experiment(mlflow: Any, experiment_id: str) -> None:
    with suppress(mlflow.MlflowException):  # the id may be a stale one from the shell
        mlflow.set_experiment(experiment_id=experiment_id)


def _restore_environment(environment: dict[str, str]) -> None:
    for name in _VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(environment)


def _remove_artifacts(database: Path) -> None:
    """Remove the artifacts of the temporary store, which MLflow writes under the current directory."""
    if database.exists():
        client = sys.modules["mlflow"].MlflowClient(f"sqlite:///{database}")
        experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
        locations = [run.info.artifact_uri for run in client.search_runs(experiment_ids)]
        locations += [model.artifact_location for model in client.search_logged_models(experiment_ids)]
        for location in locations:
            shutil.rmtree(location.removeprefix("file://"), ignore_errors=True)

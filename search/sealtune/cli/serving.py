"""Implements `sealtune ui`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from sealtune.cli.running import PrintResult
from sealtune.storage.workspace import Workspace, to_sqlite_uri
from sealtune.tracking.store import get_external_uri
from sealtune.tracking.ui import build_runs_table_url, run_local_server, wait_until_ready
from sealtune.tuning.progress import Reporter

_VIEW_HINT = (
    'MLflow drops the columns on Back and on reload, until you click "Override saved view" above the table once.'
)


def serve_ui(name: str | None, port: int | None, print_result: PrintResult) -> None:
    workspace = Workspace()
    external_uri = get_external_uri(workspace)
    if external_uri and external_uri.startswith("http"):
        url = build_runs_table_url(external_uri, *_publish_in_subprocess(workspace, name))
        print_result({"url": url}, ["MLflow's UI is served by your tracking server:", url, _VIEW_HINT])
        return
    # A missing database must be created before the server starts. Otherwise, publish while the server starts.
    ids = None if external_uri or workspace.mlflow_database.exists() else _publish_in_subprocess(workspace, name)
    store_uri = external_uri or to_sqlite_uri(workspace.mlflow_database)
    with run_local_server(workspace, store_uri, port) as (address, server):
        url = build_runs_table_url(address, *(ids or _publish_in_subprocess(workspace, name)))
        wait_until_ready(address, server)
        print_result({"url": url}, ["MLflow's UI is ready; Ctrl-C stops it.", url, _VIEW_HINT])
        with suppress(KeyboardInterrupt):
            server.wait()


def _publish_in_subprocess(workspace: Workspace, name: str | None) -> tuple[str | None, str | None]:
    """Run `_publish_backlog` in a subprocess, so that this process does not keep MLflow in memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        ids: tuple[str | None, str | None] = executor.submit(_publish_backlog, workspace, name).result()
        return ids


def _publish_backlog(workspace: Workspace, name: str | None) -> tuple[str | None, str | None]:
    """Refresh all studies. Return the experiment id and study id of `name` or, by default, of the only study."""
    from sealtune.review.publishing import refresh_studies
    from sealtune.storage.study_store import StudyStore
    from sealtune.tracking.runs import find_runs, open_tracking
    from sealtune.tracking.store import Tracking, check_not_deleted

    studies = StudyStore.list_all(workspace)
    selected = [StudyStore.open_existing(workspace, name)] if name else studies
    # This creates the store, or raises if it is unusable.
    tracking = open_tracking(selected[0]) if len(selected) == 1 else Tracking.from_environment(workspace)
    refresh_studies(studies, Reporter().warn)
    if len(selected) != 1:
        return None, None
    with tracking.translate_errors():
        experiment = find_runs(tracking, selected[0])[0] or tracking.get_or_create_experiment(selected[0].name)
    check_not_deleted(experiment)
    return experiment.experiment_id, None if selected[0].manifest.guard_only else selected[0].manifest.id

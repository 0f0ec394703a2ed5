"""MLflow's UI: a local server, a study's saved view of the runs table, and URLs. Does not import MLflow."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import psutil

from sealtune.errors import InputError, SealtuneError
from sealtune.storage.library_scope import get_default_environment
from sealtune.storage.workspace import Workspace

SHARED_METRIC = "first_fold_f1"
"""The metric that pruned trials log too, and therefore the one that is charted.

MLflow plots a missing metric as the best value, and plotting only completed trials would hide poor configurations.
"""
FINAL_TEST_LABEL = "the same recipe before the final fit"
"""Names the tested model wherever its result appears beside a final fit."""

_NAME_COLUMN, _CREATED_COLUMN, _MODELS_COLUMN = "attributes.`Run Name`", "runDateAndNestInfo", "attributes.`Models`"
_WORKFLOW_QUERY = "workflowType=machine_learning"
_MAX_CHARTED_DIMENSIONS = 8
_FIRST_PORT = 5000
_STARTUP_TIMEOUT_SECONDS = 180
_SHUTDOWN_TIMEOUT_SECONDS = 3


@contextmanager
def run_local_server(
    workspace: Workspace, store_uri: str, port: int | None
) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """Run an MLflow server on the loopback interface, and yield its URL and process.

    Using one worker and no job runner reduces MLflow's startup time and memory severalfold.
    """
    port = _find_free_port(port)
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = (get_default_environment() | os.environ) | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_BACKEND_STORE_URI": store_uri,
        # By default Python and uvicorn both import from the current directory, which holds the user's files.
        "PYTHONSAFEPATH": "1",
        "UVICORN_APP_DIR": str(workspace.private_directory),
    }
    workspace.private_directory.mkdir(exist_ok=True)
    with (workspace.private_directory / "ui.log").open("wb") as log:
        server = subprocess.Popen(command, cwd=workspace.root, env=environment, stdout=log, stderr=log)
    try:
        yield f"http://127.0.0.1:{port}", server
    finally:
        stop_server(server)


def stop_server(server: "subprocess.Popen[Any]") -> None:
    """Terminate `server`, then kill it and its child processes.

    SIGTERM alone is insufficient: uvicorn waits indefinitely for a client that stalls during a request.
    """
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(server.pid).children(recursive=True)
    try:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_SHUTDOWN_TIMEOUT_SECONDS)
    finally:  # also runs after a second Ctrl-C
        for process in (*children, server):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def wait_until_ready(url: str, server: "subprocess.Popen[bytes]") -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, psutil.NoSuchProcess), opener.open(f"{url}/health", timeout=30):
            # Verify that this server responded: another process may have bound the port after `_find_free_port`.
            children = psutil.Process(server.pid).children(recursive=True)
            if any(
                connection.status == psutil.CONN_LISTEN for child in children for connection in child.net_connections()
            ):
                return
        time.sleep(0.1)
    raise SealtuneError("MLflow's UI did not start. Try again, or see .sealtune/ui.log.")


def _find_free_port(requested_port: int | None) -> int:
    for port in [requested_port] if requested_port else range(_FIRST_PORT, _FIRST_PORT + 100):
        with suppress(OSError), closing(socket.create_server(("127.0.0.1", port))):
            return port
    raise InputError(f"Port {requested_port or _FIRST_PORT} is in use. Pass another --port.")


def build_leaderboard_view(study_id: str, dimensions: list[str], created: int) -> tuple[str, str]:
    """Return the key and value of the experiment tag that lists the view under "Views". A URL cannot select columns."""
    columns = ["metrics.`val_f1`", f"metrics.`{SHARED_METRIC}`", *(f"params.`{name}`" for name in dimensions)]
    state = {
        # The parent and the baselines lack the trials' params and metrics, which would break a comparison of all runs.
        "searchFilter": f"tags.`sealtune.study_id` = '{study_id}' AND tags.`sealtune.kind` != 'study' "
        "AND tags.`sealtune.kind` != 'baseline'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": [*columns, _MODELS_COLUMN],
        "columnOrder": [_NAME_COLUMN, _CREATED_COLUMN, *columns, _MODELS_COLUMN, "duration"],
        # These widths fit a laptop screen, even when MLflow's assistant panel takes a quarter of the window.
        "columnWidths": {_NAME_COLUMN: 205, _CREATED_COLUMN: 62} | dict.fromkeys(columns, 92),
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": [
            {"uuid": "search", "name": "Search", "display": True, "isReordered": True, "columns": 1}
        ],
        "compareRunCharts": _build_charts(dimensions[:_MAX_CHARTED_DIMENSIONS]),
        "isAccordionReordered": True,
    }
    view = {"name": "Leaderboard", "createdAt": created, "updatedAt": created, "state": json.dumps(state)}
    return f"mlflow.sharedViewState.{study_id}", json.dumps(view)


def build_runs_table_url(server: str, experiment_id: str | None, study_id: str | None) -> str:
    parts = urlsplit(server)
    base_url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
    if experiment_id is None:
        return f"{base_url}/#/experiments?{_WORKFLOW_QUERY}"
    return f"{base_url}/{build_leaderboard_url(experiment_id, study_id)}"


def build_leaderboard_url(experiment_id: str, study_id: str | None) -> str:
    """Return a relative URL. It has no filter or sort order, because MLflow would then ignore the saved view."""
    view = f"&viewStateShareKey={study_id}" if study_id else ""
    return f"#/experiments/{experiment_id}/runs?{_WORKFLOW_QUERY}{view}"


def build_run_url(experiment_id: str, run_id: str, page: str = "") -> str:
    """Return a relative URL of a run, valid inside the MLflow UI on any host."""
    return f"#/experiments/{experiment_id}/runs/{run_id}{page}?{_WORKFLOW_QUERY}"


def escape_markdown(text: str) -> str:
    """Escape `text` for a description. An underscore inside a word is literal, and is left readable in lists."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])", r"\\\g<0>", text)


def _build_charts(dimensions: list[str]) -> list[dict[str, Any]]:
    score = {"key": SHARED_METRIC, "type": "METRIC"}
    charts: list[dict[str, Any]] = [
        {"type": "PARALLEL", "selectedParams": dimensions, "selectedMetrics": [SHARED_METRIC], "showAllRuns": True},
        *({"type": "SCATTER", "xaxis": {"key": name, "type": "PARAM"}, "yaxis": score} for name in dimensions),
    ]
    return [chart | {"uuid": f"search-{index}", "metricSectionId": "search"} for index, chart in enumerate(charts)]

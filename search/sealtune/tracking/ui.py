"""Starting and stopping a local MLflow UI server."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psutil

from sealtune.errors import InputError, SealtuneError
from sealtune.storage.library_scope import get_default_environment
from sealtune.storage.workspace import Workspace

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

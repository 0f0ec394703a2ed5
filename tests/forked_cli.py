"""Runs the command line in a fork of a server process, which saves several seconds of imports for each command."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("mlflow.store.tracking.sqlalchemy_store", "optuna.storages._rdb.storage", "sklearn.ensemble", "torch"),
        *("sealtune.cli.views", "sealtune.lifecycle.run", "sealtune.registry.promotion", "sealtune.review.charts"),
    ]
)


def run_forked_cli(arguments, directory, environment, code):
    with tempfile.TemporaryDirectory() as temp_directory:
        paths = [Path(temp_directory, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_run_command, args=(arguments, directory, environment, code, paths))
        process.start()
        try:
            process.join(timeout=200)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, paths))


def _run_command(arguments, directory, environment, code, output_paths):
    for descriptor, path in enumerate(output_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.path.insert(0, str(directory))  # as `python -m` does
    exec(code, {})

    from sealtune.cli.app import app

    app(arguments, prog_name="sealtune")

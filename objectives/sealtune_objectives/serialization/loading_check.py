"""Loads stored models in a new process that lacks the user's modules, sealtune, the workspace and a GPU."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sealtune_objectives.inference.members import load_member
from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import FoldModel, Runner, run_in_process
from sealtune_objectives.serialization.user_code import list_user_modules


class LoadingError(Exception):
    """A stored model raised an exception while it was loaded or run."""


@contextmanager
def open_loading_runner(uses_new_process: bool, preloaded_module: str = "numpy") -> Iterator[Runner]:
    """Yield the runner for `predict_with_stored_model`. A new process imports `preloaded_module` in the background."""
    if not uses_new_process:
        yield run_in_process
        return
    search_path = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    with tempfile.TemporaryDirectory() as temp_directory:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, preloaded_module],
            cwd=temp_directory,
            env=os.environ | {"PYTHONPATH": search_path, "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        try:
            yield partial(_call_in_process, process)
        finally:
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()


def predict_with_stored_model(
    run: Runner, model: FoldModel, batches: list[Any], collate_item: Callable[[], Any] | None
) -> list[Array]:
    """Return the logits of `model` for each of `batches`. Raise `LoadingError` if it or `collate_item` fails."""
    kind, parameters = model
    parameters = replace(parameters, options=json.loads(json.dumps(parameters.options)))
    try:
        if collate_item:
            run(collate_item)
        return list(run(_predict_batches, FoldModel(kind, parameters), batches))
    except LoadingError:
        raise
    except Exception as error:  # a user's model can raise anything
        raise LoadingError(f"{type(error).__name__}: {error}") from None


def _predict_batches(model: FoldModel, batches: list[Any]) -> list[Array]:
    return list(map(load_member(*model), batches))


def _call_in_process(process: "subprocess.Popen[bytes]", function: Callable[..., Any], *arguments: Any) -> Any:
    assert process.stdin
    assert process.stdout
    # Python and torch generate modules outside their packages, whose names begin with an underscore.
    user_packages = {name.partition(".")[0] for name in list_user_modules() if not name.startswith("_")}
    try:
        pickle.dump(({"sealtune", *user_packages}, function, arguments), process.stdin)
        process.stdin.flush()
        result, error_message = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError):
        raise LoadingError(f"the process exited with code {process.wait()}") from None
    if error_message:
        raise LoadingError(error_message)
    return result


def _serve_requests() -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the model may print
    importlib.import_module(sys.argv[1])
    while True:
        hidden_packages, function, arguments = pickle.load(sys.stdin.buffer)
        sys.modules.update(dict.fromkeys(hidden_packages))
        try:
            pickle.dump((function(*arguments), None), responses)
        except Exception as error:
            pickle.dump((None, f"{type(error).__name__}: {error}"), responses)
        responses.flush()


if __name__ == "__main__":
    _serve_requests()

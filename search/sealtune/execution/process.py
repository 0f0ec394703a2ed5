"""A worker in a child process.

A process pool does not fit: the standard library's pools re-import the user's script, and loky restarts a worker whose
memory grows, which would discard the networks that it is training.
"""

import io
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from sealtune.execution.cluster import WorkerFailedError, WorkerLostError
from sealtune_objectives.channel import ReportListener
from sealtune_objectives.serialization.user_code import is_importable, reduce_mapped_array
from sealtune_objectives.user_errors import WorkerTraceback
from sealtune_objectives.worker import WORKER_ENVIRONMENT


class WorkerProcess:
    is_in_process = False

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sealtune_objectives.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | WORKER_ENVIRONMENT
            | {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)},
            start_new_session=True,  # only the driver receives Ctrl-C
        )
        self._pending_futures: deque[Future[Any]] = deque()
        self._lock = threading.RLock()
        self._is_lost = False
        self._listener: ReportListener = lambda _: None
        threading.Thread(target=self._read_responses, daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        request = serialize_request((method, arguments))
        future = Future[Any]()
        with self._lock:
            if self._is_lost:
                future.set_exception(WorkerLostError())
                return future
            self._pending_futures.append(future)
            self._send_message(request)
        return future

    def set_report_listener(self, listener: ReportListener) -> None:
        self._listener = listener

    def cancel_trials(self, trials: set[int]) -> None:
        self._send_message(trials)

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def _send_message(self, message: bytes | set[int]) -> None:
        assert self._process.stdin
        # `_read_responses` detects an exit and fails the pending futures. A closed pipe raises `ValueError`.
        with self._lock, suppress(BrokenPipeError, ValueError):
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _read_responses(self) -> None:
        assert self._process.stdout
        with suppress(EOFError, pickle.UnpicklingError), self._process.stdout as responses:
            while True:
                message = pickle.load(responses)
                if isinstance(message, list):
                    self._listener(message)
                    continue
                result, failure = message
                future = self._pending_futures.popleft()
                if failure:
                    future.set_exception(_recreate_exception(*failure))
                else:
                    future.set_result(result)
        with self._lock:
            self._is_lost = True
            for future in self._pending_futures:
                future.set_exception(WorkerLostError())


def _recreate_exception(message: str, traceback_text: str, user_error: bytes | None) -> Exception:
    """Return the exception of the user's code if there is one that can be unpickled, or else a `WorkerFailedError`."""
    error: Exception = WorkerFailedError(message)
    if user_error:
        with suppress(Exception):
            error = pickle.loads(user_error)()
    error.__cause__ = WorkerTraceback(f"\n{traceback_text}")
    return error


def serialize_request(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            _pickle_by_value_if_unimportable(value.__module__)
        return reduce_mapped_array(value) or super().reducer_override(value)


@cache
def _pickle_by_value_if_unimportable(name: str) -> None:
    """Pickle module `name` by value if it was loaded from a path, as by a test runner, and cannot be imported."""
    module = sys.modules.get(name)
    if getattr(module, "__file__", None) and name != "__main__" and not is_importable(name):
        cloudpickle.register_pickle_by_value(module)

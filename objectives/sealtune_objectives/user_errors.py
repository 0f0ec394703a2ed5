"""Identifies exceptions from the user's code, and serializes them so that the driver can raise them again."""

import pickle
import sys
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

_OWN_PACKAGES = {
    *("sealtune", "sealtune_objectives"),
    # The libraries through which sealtune itself reads, writes and trains.
    *("alembic", "filelock", "mlflow", "numpy", "optuna", "pandas", "pyarrow", "rich", "safetensors", "sqlalchemy"),
    *("cloudpickle", "torch", *sys.stdlib_module_names),
}


class WorkerTraceback(Exception):
    """The formatted traceback of an exception in a worker. It becomes that exception's `__cause__` in the driver."""


def is_raised_in_user_code(error: BaseException) -> bool:
    """Return whether `error` came from a worker, or passed through a frame outside sealtune and its libraries."""
    if isinstance(error.__cause__, WorkerTraceback):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        spec = frame.f_globals.get("__spec__")  # names the module even if it runs as `__main__`
        module_name = spec.name if spec else str(frame.f_globals.get("__name__"))
        if module_name.partition(".")[0] not in _OWN_PACKAGES:
            return True
    return False


def get_first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {get_first_line(error)}"


def serialize_exception(error: Exception) -> bytes | None:
    """Return a pickled function that recreates `error` with its type and message, or None if there is none.

    Pickle calls the constructor with `error.args`, which fails or alters the message if it takes other parameters.
    """
    import cloudpickle  # the class may be defined in the user's script, which a worker cannot import

    for recreate in (
        lambda: error,
        partial(_create_exception, type(error), error.args, vars(error)),
        partial(_create_exception, type(error), (str(error),), {}),
    ):
        with suppress(Exception):
            content: bytes = cloudpickle.dumps(recreate)
            if str(pickle.loads(content)()) == str(error):
                return content
    return None


def _create_exception(error_type: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = error_type.__new__(error_type)
    error.args = args
    vars(error).update(attributes)
    return error

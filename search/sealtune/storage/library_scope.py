"""Marks sealtune's own calls to MLflow and Optuna, which are quieter and fail sooner than those libraries' defaults.

Log levels and environment variables belong to the whole process, so neither is changed. The scope is local to a thread,
and has no effect on the user's own calls, even on those that run at the same time.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MLFLOW_DEFAULTS: dict[str, bool | int] = {
    "MLFLOW_DISABLE_TELEMETRY": True,
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 2,  # the default blocks for four minutes on an unreachable server
    "MLFLOW_LOG_UV_FILES": False,  # otherwise the user's project files are copied into the model
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False,
}
"""The value of each MLflow variable inside the scope, unless the user has set it."""
# These modules also raise every error that they log, so their log output is redundant.
_SILENCED_LOGGERS = ("mlflow.store", "mlflow.tracking", "mlflow.pyfunc", "mlflow.utils", "alembic")

is_in_library_scope: ContextVar[bool] = ContextVar("is_in_library_scope", default=False)


@contextmanager
def enter_library_scope() -> Iterator[None]:
    for name in ("mlflow", "alembic", "optuna"):
        logger = logging.getLogger(name)
        # A logger's own filters do not apply to its children, so filter the handlers. Adding a filter is idempotent.
        for handler in logger.handlers + (logging.root.handlers if logger.propagate else []):
            handler.addFilter(_should_emit)
    token = is_in_library_scope.set(True)
    try:
        yield
    finally:
        is_in_library_scope.reset(token)


def get_default_environment() -> dict[str, str]:
    """Return `MLFLOW_DEFAULTS` as environment variables, for a process that sealtune owns."""
    return {name: str(value).lower() for name, value in MLFLOW_DEFAULTS.items()}


def _should_emit(record: logging.LogRecord) -> bool:
    if not is_in_library_scope.get():
        return True
    if record.name.startswith("optuna"):
        return record.levelno >= logging.WARNING
    return not record.name.startswith(_SILENCED_LOGGERS)

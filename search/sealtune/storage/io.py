"""Atomic writes of data frames, and translation of storage errors."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sealtune.errors import SealtuneError
from sealtune_objectives.atomic_write import open_atomic
from sealtune_objectives.user_errors import get_first_line, is_raised_in_user_code

if TYPE_CHECKING:
    import pandas as pd

_ROW_LABELS_FILE = "row_labels.parquet"


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Convert sealtune's own file system and database errors, such as a full disk, to a `SealtuneError`.

    An error in the user's code, such as a Dataset's missing file, propagates unchanged.
    """
    try:
        yield
    except BrokenPipeError:  # the reader closed the output pipe
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError | sqlite3.Error) and not hasattr(cause, "statement"):
            cause = cause.__cause__  # Optuna wraps SQLAlchemy errors, which have a `statement` attribute
        if cause is None or isinstance(error, SealtuneError) or is_raised_in_user_code(error):
            raise
        reason = get_first_line(getattr(cause, "orig", cause))
        raise SealtuneError(
            f"Storage failed: {reason}. Finished trials are kept. If the disk is full, free some space; then run the "
            f"same command again."
        ) from None


def write_frame(frame: "pd.DataFrame", path: Path) -> None:
    with open_atomic(path) as file:
        frame.to_parquet(file, index=False, use_dictionary=False, write_statistics=False)


def write_row_labels(labels: "pd.Index", directory: Path) -> None:
    """Store each row's index label in the user's data."""
    if labels.inferred_type.startswith("mixed") and labels.nlevels == 1:  # Parquet requires one dtype
        labels = labels.astype("str")
    with open_atomic(directory / _ROW_LABELS_FILE) as file:
        labels.to_frame().iloc[:, :0].to_parquet(file, index=True)


def read_row_labels(directory: Path) -> "pd.Index | None":
    """Return None if the labels were not stored."""
    import pandas as pd

    return pd.read_parquet(directory / _ROW_LABELS_FILE).index if (directory / _ROW_LABELS_FILE).exists() else None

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

"""Detects a model that was fitted on reordered columns without recording their names."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np
import pandas as pd

from sealtune_objectives.function.fold_data import FoldData
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.raw_columns import InputFormat, convert_to_matrix
from sealtune_objectives.serialization.fitted_models import SerializationError

_MAX_RECORDED_ROWS = 256
_MIN_DISTINCT_VALUES = 5  # fewer could equal another column's by chance, for example after scaling or rounding


@contextmanager
def record_fit_inputs(is_enabled: bool) -> Iterator[dict[int, Array | None]]:
    """Yield a mapping from `id(model)` to the first rows that each live model's `fit` or `forward` has received.

    It stays empty if the thread already has a profiler. Recording slows Python code, so it ends at the first `report`.
    """
    records: dict[int, Array | None] = {}

    def record_call(frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code is FoldData.report.__code__:
            sys.setprofile(None)
        if event != "call" or code.co_name not in ("fit", "forward") or code.co_argcount < 2:
            return
        model, inputs = (frame.f_locals.get(name) for name in code.co_varnames[:2])
        if id(model) not in records:
            with suppress(TypeError):  # it cannot be weakly referenced
                weakref.finalize(model, records.pop, id(model))
                records[id(model)] = _copy_first_rows(inputs)

    if not is_enabled or sys.getprofile() is not None:
        yield records
        return
    sys.setprofile(record_call)
    try:
        yield records
    finally:
        sys.setprofile(None)


def check_column_order(rows: Array | None, input_format: InputFormat, frame: pd.DataFrame) -> None:
    """Raise `SerializationError` if a column of the recorded `rows` holds the values of another column of `frame`."""
    if rows is None or "columns" in input_format:
        return
    matrix = convert_to_matrix(frame)
    if rows.shape[1] != matrix.shape[1]:
        return
    names = [name for name, cells in frame.items() if cells.dtype != "str"]
    for index, column in enumerate(rows.T):
        values = np.unique(column[np.isfinite(column)])
        if len(values) < _MIN_DISTINCT_VALUES or np.isin(values, matrix[:, index]).all():
            continue
        for other_index in np.flatnonzero((matrix == values[len(values) // 2]).any(axis=0)):
            if np.isin(values, matrix[:, other_index]).all():
                raise SerializationError(
                    f"its model was fitted on an array whose column {index} is {names[other_index]!r}, but prediction "
                    f"would pass {names[index]!r} there. Keep the order of `train.inputs`, fit on a DataFrame, or "
                    f"select the columns inside the returned model"
                )


def _copy_first_rows(inputs: Any) -> Array | None:
    """Return the first rows of `inputs` as a float32 matrix, or None if it is not a table or a matrix of numbers."""
    try:
        if inputs.ndim != 2:
            return None
        rows = inputs[:_MAX_RECORDED_ROWS]
        return convert_to_matrix(rows.detach().cpu().float().numpy() if hasattr(rows, "detach") else rows).copy()
    except Exception:  # an exception would propagate into the user's code
        return None

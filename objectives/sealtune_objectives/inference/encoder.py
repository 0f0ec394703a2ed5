"""A frozen encoder, which turns raw rows into the one array that a model's members take."""

from typing import Any

import numpy as np
import pandas as pd

from .collation import Collator
from .members import load_pickle
from .model import Parameters
from .network import Array
from .raw_columns import convert_to_matrix
from .tensors import NamedArrays, TensorRows, TensorSchema, conform_tensors, iter_chunks

_MAX_CPU_ROWS, _MAX_CPU_ELEMENTS, _GPU_BATCH_FACTOR = 64, 2_000_000, 8


class Encoder:
    def __init__(self, parameters: Parameters, collate_fn: Parameters | None, device: str = "cpu") -> None:
        from .program import compute_module_outputs  # imports torch; a loaded model's files may be deleted later

        self._compute_outputs = compute_module_outputs
        self.schema: TensorSchema = parameters.options["inputs"]
        self._module = load_pickle(parameters).to(device)
        self._collator = collate_fn and Collator(self.schema, collate_fn)
        self._device = device

    def encode_rows(self, rows: Any) -> Array:
        """Return float32 features `[row, feature]` of `rows`, in any form that the model accepts."""
        if self._collator:
            batches = list(self._collator.map_batches(self.encode_batch, rows))
        else:
            tensors = TensorRows(rows, n_inputs=len(self.schema["parts"]))
            chunks = map(tensors.take, iter_chunks(self.schema, np.arange(len(tensors))))
            batches = [self.encode_batch(conform_tensors(self.schema, chunk)) for chunk in chunks]
        return np.concatenate(batches) if batches else np.zeros((0, 0), np.float32)

    def encode_batch(self, inputs: NamedArrays) -> Array:
        element_count = sum(array[0].size for array in inputs.values())
        batch_size = min(_MAX_CPU_ELEMENTS // max(element_count, 1) + 1, _MAX_CPU_ROWS)
        batch_size *= 1 if self._device == "cpu" else _GPU_BATCH_FACTOR
        return self._compute_outputs(self._module, list(inputs.values()), batch_size, self._device)


def convert_table(frame: pd.DataFrame, has_collate_fn: bool) -> Any:
    """Return typed feature columns as an encoder's rows: a matrix, or else items of one value or a dict of values."""
    if not has_collate_fn:
        return convert_to_matrix(frame)
    columns = {
        name: cells.tolist() if cells.dtype.kind == "f" else cells.astype("str").fillna("").tolist()
        for name, cells in frame.items()
    }
    records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return [(record if len(columns) > 1 else record[frame.columns[0]], 0) for record in records]

"""Stores a user's encoder, checks it, and runs it once for each row. This module imports torch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from sealtune_objectives.atomic_write import open_atomic
from sealtune_objectives.datasets.stored_rows import StoredRows
from sealtune_objectives.datasets.tensor_inputs import CollatedRows
from sealtune_objectives.inference.collation import Collator
from sealtune_objectives.inference.encoder import Encoder
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import NamedArrays, TensorSchema, TensorSpec, as_array, iter_chunks
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.serialization.graph import FlatInputs, get_state
from sealtune_objectives.serialization.pickled_models import DATA_HINT, DataInPickleError, dump_by_value
from sealtune_objectives.serialization.user_code import Snapshot
from sealtune_objectives.user_errors import describe_error

_CHECKED_ROW_COUNT, _TOLERANCE = 4, 1e-4
_ROWS_PER_FILE = 256


class RawRows:
    """The stored inputs of an encoder."""

    def __init__(self, stored: StoredRows, collate_fn: Parameters | None) -> None:
        self.stored = stored
        self.collate_fn = collate_fn
        self._collated = collate_fn and CollatedRows(Collator(stored.schema, collate_fn), stored)

    def sort_by_shape(self, indices: Array) -> Array:
        return indices[self._collated.argsort_shapes(indices)] if self._collated else indices

    def iter_batches(self, indices: Array) -> Iterator[NamedArrays]:
        """Yield batches whose rows have equal shapes, so that no row is padded."""
        if self._collated:
            return self._collated.iter_batches(indices)
        return map(self.stored.take, iter_chunks(self.stored.schema, indices))


def dump_encoder(module: torch.nn.Module, rows: RawRows, allows_data: bool) -> Parameters:
    """Pickle a frozen copy of `module`. Raise `LearnerError` if a row's features depend on its batch."""
    schema = rows.stored.schema
    copied: Any = Snapshot({"encoder": module}).load()["encoder"]
    network = FlatInputs(copied, schema["structure"], [part["name"] for part in schema["parts"]]).cpu().eval()
    sample = rows.sort_by_shape(np.arange(min(len(rows.stored), _ROWS_PER_FILE)))
    batch = max(rows.iter_batches(sample), key=lambda inputs: len(next(iter(inputs.values()))))
    inputs = [torch.tensor(array[:_CHECKED_ROW_COUNT]) for array in batch.values()]
    outputs = _run_encoder(network, inputs)
    try:
        weights = get_state(network.requires_grad_(False))
        first_row = [tensor[:1] for tensor in inputs]
        stored = dump_by_value(network, lambda: network(*first_row), weights, None if allows_data else ())
    except DataInPickleError as error:
        raise LearnerError(f"`encoder` cannot be stored with the model, because {error}. {DATA_HINT}.") from None
    difference = (_run_encoder(network, first_row) - outputs[:1]).abs().max().item()
    if difference > _TOLERANCE * max(outputs.abs().max().item(), 1):
        raise LearnerError(
            f"The outputs of `encoder` for a row change by {difference:.2g} when it is alone in its batch (tolerance "
            f"{_TOLERANCE}). They must not be random or depend on other rows, and may need float32 weights."
        )
    part = TensorSpec(name="0", shape=[outputs.shape[1]], dtype="float32")
    options = {"inputs": schema, "outputs": TensorSchema(structure="tensor", parts=[part], from_dataset=False)}
    tensors = {name: np.array(as_array(tensor), order="C") for name, tensor in weights.items()}
    return replace(stored, tensors=tensors, options=stored.options | options)


def _run_encoder(network: FlatInputs, inputs: list[torch.Tensor]) -> torch.Tensor:
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in inputs)
    try:
        with torch.no_grad():
            outputs = network(*inputs)
    except Exception as error:  # the user's module can raise anything
        raise LearnerError(f"`encoder` raised {describe_error(error)} for a batch of shape {shapes}.") from error
    if not (isinstance(outputs, torch.Tensor) and outputs.ndim == 2 and len(outputs) == len(inputs[0])):
        actual = f"shape {tuple(outputs.shape)}" if isinstance(outputs, torch.Tensor) else type(outputs).__name__
        raise LearnerError(
            f"`encoder` must return a tensor of shape [row, feature], got {actual} for a batch of shape {shapes}. "
            f"Pool or flatten its outputs in `forward`."
        )
    return outputs.float()


def compute_features(
    parameters: Parameters,
    rows: RawRows,
    indices: Array,
    device: str,
    cache_directory: Path,
    track: Callable[[list[Array]], Iterable[Array]],
) -> Array:
    """Encode the rows at `indices`, except for those that an interrupted call has left in `cache_directory`.

    `track` receives the chunks of row indices, and yields them while it shows the progress.
    """
    encoder = Encoder(parameters, rows.collate_fn, device)
    (feature_count,) = parameters.options["outputs"]["parts"][0]["shape"]
    features = np.empty((len(rows.stored), feature_count), np.float32)
    chunks = np.split(rows.sort_by_shape(indices), range(_ROWS_PER_FILE, len(indices), _ROWS_PER_FILE))
    with _configure_torch():
        for number, chunk in enumerate(track(chunks)):
            if not (path := cache_directory / f"{number}.npy").exists():
                batches = [
                    _check_features(encoder.encode_batch(batch), feature_count) for batch in rows.iter_batches(chunk)
                ]
                with open_atomic(path) as file:
                    np.save(file, np.concatenate(batches))
            features[chunk] = np.load(path)
    return features[indices]


def _check_features(features: Array, feature_count: int) -> Array:
    if features.shape[1] != feature_count:
        raise LearnerError(
            f"`encoder` returned {features.shape[1]} features for some rows and {feature_count} for others. Pool its "
            f"outputs to one shape."
        )
    if not np.isfinite(features).all():
        raise LearnerError("`encoder` returned values that are not finite. Check for NaN inputs and for empty rows.")
    return features


@contextmanager
def _configure_torch() -> Iterator[None]:
    """Use all cores, and no TF32, with which a GPU's features would differ from those of the served model."""
    thread_count, allows_tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    torch.set_num_threads(joblib.cpu_count(only_physical_cores=True))
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.allow_tf32 = allows_tf32

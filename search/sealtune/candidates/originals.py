"""Returns the members of a model as the user's own objects."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any, cast

import numpy as np

from sealtune.data.labels import has_reversed_labels
from sealtune.errors import InputError, SealtuneError
from sealtune_objectives.inference.members import adapt_inputs, to_module_inputs
from sealtune_objectives.inference.model import Member, Model
from sealtune_objectives.inference.preprocessors import iter_member_inputs
from sealtune_objectives.inference.raw_columns import InputFormat
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.tensors import TensorRows, conform_tensors
from sealtune_objectives.training.originals import get_original_path, load_original


def load_originals(model: Model, directory: Path) -> list[Any]:
    """Return one object for each member of `model`. `directory` is the one that `get_original_path` takes."""
    if any(member.kind == "mlp" for member in model.members):
        raise InputError(
            "`load_models` returns the models of `network` or `fit`. The built-in network is stored as NumPy arrays, "
            "which `predict` runs."
        )
    if has_reversed_labels(model.schema.classes):
        negative, positive = (label["value"] for label in model.schema.classes)
        warnings.warn(
            f"These models were trained with label {negative!r} as class index 0, and with label {positive!r}, the "
            f"positive class, as class index 1. To keep the order of your labels, tune with `positive={negative!r}`.",
            stacklevel=3,
        )
    try:
        return [_load_member(member, directory) for member in model.members]
    except Exception as error:
        raise SealtuneError(f"Your model cannot be loaded as its own class: {error}. `predict` still works.") from error


def preprocess_rows(model: Model, data: Any) -> list[Any]:
    """Return `data`, which is a table or arrays, in the form that each member's own object takes."""
    schema = model.schema
    if "collation" in schema.inputs:
        raise InputError("This study's models take the inputs that your `collate_fn` returns. Call it instead.")
    try:
        if schema.input_kind == "table":
            rows = read_rows(schema.inputs, data)
        else:
            tensors = TensorRows(data, n_inputs=len(schema.inputs["parts"]))
            rows = conform_tensors(schema.inputs, tensors.take(np.arange(len(tensors))))
    except ValueError as error:
        raise InputError(str(error)) from None
    member_inputs = []
    for member in model.members:
        inputs = next(iter_member_inputs(schema, [member.preprocessor], rows))
        convert = adapt_inputs(lambda converted: converted, cast(InputFormat, member.parameters.options))
        is_module = member.kind in ("torch_export", "pickled_module")
        member_inputs.append(
            to_module_inputs(inputs)[0] if is_module and schema.input_kind == "table" else convert(inputs)
        )
    return member_inputs


def _load_member(member: Member, directory: Path) -> Any:
    parameters = member.parameters
    if member.kind == "skops":
        import skops.io

        return skops.io.loads(parameters.payload, trusted=parameters.options["trusted_types"])
    if member.kind == "pickle":
        return pickle.loads(parameters.payload)
    path = get_original_path(directory, parameters.payload)
    if not path.exists():
        raise ValueError("it was tuned by a version before 0.3.0, which did not store the class")
    if member.kind == "pickled_module":
        return load_original(path.read_bytes(), pickle.loads(parameters.payload).state_dict()).eval()
    if member.kind == "torch_export":
        import torch

        # A fit function's weights are inside its graph.
        weights = parameters.tensors or torch.export.load(io.BytesIO(parameters.payload)).state_dict
        return load_original(path.read_bytes(), weights).eval()
    return load_original(path.read_bytes(), {})

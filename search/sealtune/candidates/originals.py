"""Returns the members of a model as the user's own objects."""

import io
from pathlib import Path
from typing import Any, cast

import numpy as np

from sealtune.data.new_rows import open_rows
from sealtune.errors import InputError, SealtuneError
from sealtune_objectives.inference.members import adapt_inputs, load_pickle, to_module_inputs
from sealtune_objectives.inference.model import Member, Model
from sealtune_objectives.inference.preprocessors import iter_member_inputs
from sealtune_objectives.inference.raw_columns import InputFormat
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.tensors import TensorRows, conform_tensors
from sealtune_objectives.serialization.pickled_models import get_pickle_path, load_model
from sealtune_objectives.serialization.user_code import is_module


def load_user_models(model: Model, directory: Path) -> list[Any]:
    """Return one object for each member of `model`. `directory` is the one that `get_pickle_path` takes."""
    if any(member.kind == "mlp" for member in model.members):
        raise InputError(
            "`load_models` returns the models of `network` or `fit`. The built-in network is stored as NumPy arrays, "
            "which `predict` runs."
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
            rows = read_rows(schema.inputs, open_rows(schema, data))
        else:
            tensors = TensorRows(data, n_inputs=len(schema.inputs["parts"]))
            rows = conform_tensors(schema.inputs, tensors.take(np.arange(len(tensors))))
    except ValueError as error:
        raise InputError(str(error)) from None
    member_inputs = []
    for member in model.members:
        inputs = next(iter_member_inputs(schema, [member.preprocessor], rows))
        convert = adapt_inputs(lambda converted: converted, cast(InputFormat, member.parameters.options))
        takes_matrix = member.kind in ("torch_export", "pickled_module") and schema.input_kind == "table"
        member_inputs.append(to_module_inputs(inputs)[0] if takes_matrix else convert(inputs))
    return member_inputs


def _load_member(member: Member, directory: Path) -> Any:
    parameters = member.parameters
    if member.kind == "skops":
        import skops.io

        return skops.io.loads(parameters.payload, trusted=parameters.options["trusted_types"])
    if member.kind == "pickle":
        return load_pickle(parameters)
    path = get_pickle_path(directory, parameters.payload)
    if not path.exists():
        raise ValueError("it was tuned by a version before 0.3.0, which did not store the class")
    weights: Any = parameters.tensors
    if not weights and member.kind == "pickled_module":  # a fit function's weights are inside its payload
        weights = load_pickle(parameters).state_dict()
    elif not weights and member.kind == "torch_export":
        import torch

        weights = torch.export.load(io.BytesIO(parameters.payload)).state_dict
    model = load_model(path.read_bytes(), weights)
    return model.eval() if is_module(model) else model

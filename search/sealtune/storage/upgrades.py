"""Converts studies and models of earlier formats as they are read.

Files are never rewritten, because a workspace may be read-only. A model keeps the digest of its original files, since
claims and registered versions refer to it.
"""

import base64
import hashlib
import inspect
import json
import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import safetensors.numpy

from sealtune.errors import InputError, SealtuneError
from sealtune_objectives.inference.model import (
    DESCRIPTION_FILE,
    MODEL_FORMAT,
    DecisionRule,
    Model,
    Parameters,
    Preprocessor,
    Schema,
    flatten_weights,
    unflatten_weights,
)
from sealtune_objectives.inference.network import Weights
from sealtune_objectives.learner import Curves, FoldModel, Preprocessing

_WEIGHT_FILE, _PROGRAM_FILE = "networks.safetensors", "program.pt2"
_FITTED_COLUMN_KEYS = ("scales", "levels", "rare_levels", "spellings")


@dataclass(frozen=True)
class _OldModel:
    """A model of format 1 or 2. Its kind shows only in which keys `spec` has."""

    spec: dict[str, Any]
    tensors: Weights
    program: bytes

    @property
    def digest(self) -> str:
        content = json.dumps(self.spec, sort_keys=True).encode() + safetensors.numpy.save(self.tensors) + self.program
        return hashlib.sha256(content).hexdigest()


def load_model_files(files: Mapping[str, bytes]) -> Model:
    """Return the model of any released format that `files` hold."""
    spec = json.loads(files[DESCRIPTION_FILE])
    if spec["format"] > MODEL_FORMAT:
        raise SealtuneError(f"The model has format {spec['format']}, which requires a newer version of sealtune.")
    if spec["format"] >= 3:
        return Model.from_files(files)
    old = _OldModel(spec, safetensors.numpy.load(files[_WEIGHT_FILE]), files.get(_PROGRAM_FILE, b""))
    model = _upgrade_format_2(_upgrade_format_1(old) if spec["format"] == 1 else old)
    return replace(model, inherited_digest=old.digest)


def has_array_columns(study_format: int) -> bool:
    """Format 1 stored an array only as the leading columns of the table."""
    return study_format == 1


def read_array_columns(frame: Any, input_shape: tuple[int, ...]) -> Any:
    return frame.iloc[:, : math.prod(input_shape)].to_numpy()


def is_trainable(study_format: int) -> bool:
    """Return whether new trials can be added. Format 1 had another training recipe, so it takes none."""
    return study_format > 1


def check_trainable(study_format: int, name: str) -> None:
    if not is_trainable(study_format):
        raise InputError(
            f"Study {name!r} was tuned by an older sealtune, whose trials cannot be compared with new ones. It can "
            f"still be tested, promoted and used. For more trials or a refit, use another `name`: the same rows stay "
            f"sealed."
        )


def has_pooled_encodings(study_format: int, directory: Path) -> bool:
    """Return whether the study's target encodings were fitted on all rows, as in format 1.

    Its models then do not reproduce their validation logits.
    """
    return study_format == 1 and any("rare_levels" in column for column in _read_encoding(directory).get("columns", []))


def upgrade_selection(selection: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored a threshold without a rule, and no version number."""
    return (
        {"rule": {"threshold": selection.get("threshold")}} | selection | {"format": max(selection.get("format", 1), 3)}
    )


def upgrade_validation_artifacts(
    client: Any, version: Any, arrays: Weights, class_count: int
) -> tuple[Weights, float | None]:
    """Return `arrays` with logits, and the threshold of the version's rule. Format 1 stored neither.

    A threshold that differs from the trial's becomes a fixed-threshold rule. The logits are zeros, because the measures
    of that rule and of the default rule read only the predicted classes.
    """
    arrays = {"logits": np.zeros((len(arrays["predicted"]), class_count), np.float32)} | arrays
    trial_threshold = client.get_run(version.run_id).data.metrics.get("threshold") if version.run_id else None
    if trial_threshold is None:
        return arrays, None
    threshold = float(version.tags["threshold"])
    if np.isclose(threshold, trial_threshold, rtol=1e-9, atol=0):
        return arrays, None
    return arrays, float(f"{threshold:.12g}")  # removes the rounding error of the logit conversion


def upgrade_rows(arrays: Weights) -> Weights:
    """Format 1 stored no positions, and nothing that it stored depends on them."""
    return {"positions": np.arange(len(arrays["labels"]))} | arrays


def read_preprocessing(directory: Path, study_format: int, fold_count: int, has_fit_function: bool) -> Preprocessing:
    encoding = _read_encoding(directory)
    if study_format == 1:
        encoding = _repeat_target_encodings(encoding, fold_count)
    return _split_encoding(encoding, has_fit_function)


def read_curves(file: "safetensors.safe_open") -> Curves:
    names = file.keys()
    if "curves" in names:  # format 1
        return dict(zip(("train_loss", "val_loss", "val_f1"), file.get_tensor("curves").T, strict=True))
    return {name.removeprefix("curves/"): file.get_tensor(name) for name in names if name.startswith("curves/")}


def read_fold_models(trial_path: Path) -> list[FoldModel]:
    trial_format, tensors = _read_trial_tensors(trial_path)
    flat_tensors = _flatten_stacked_tensors(tensors) if trial_format == 1 else tensors
    return _convert_fold_weights(flat_tensors, program=b"")


def inherit_digest(model: Model, trial_path: Path, directory: Path) -> Model:
    """If the trial at `trial_path` has an older format, give `model` the digest that it had in that format."""
    with safetensors.safe_open(trial_path, "numpy") as file:
        if file.metadata():
            return model
    trial_format, tensors = _read_trial_tensors(trial_path)
    encoding = _read_encoding(directory)
    spec = {
        "format": trial_format,
        "encoding": encoding,
        "classes": model.schema.classes,
        "offsets": model.decision_rule.offsets,
        "id_column": model.schema.id_column,
    }
    program = b""
    if "0/header" in tensors:
        spec["stored_models"] = True
    elif model.members[0].kind == "torch_export":
        program = model.members[0].parameters.payload
        if model.schema.input_kind == "tensors":
            spec["input_shape"] = model.schema.inputs["parts"][0]["shape"]
        else:
            spec["input_shape"] = np.load(directory / "features.npy", mmap_mode="r").shape[1:]
    return replace(model, inherited_digest=_OldModel(spec, tensors, program).digest)


def upgrade_code_record(
    record: dict[str, Any], recipe: dict[str, Any], functions: Mapping[str, Any], actual: dict[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Return the fingerprint `actual` with each digest that an older `record` has, and the paths of unknown objects.

    Format 1 hashed source code and single literals as format 2 does. Earlier, only a fit function had a digest.
    """
    if "fingerprint" not in record:
        is_edited = "fit" in functions and recipe["fit_code"] != _compute_bytecode_digest(functions["fit"])
        return actual | {"fit (value)": "edited"} if is_edited else actual, []
    code, data = record["fingerprint"]["code"], record["fingerprint"]["data"]
    expected, unknown_paths = dict(actual), []
    for path, value in actual.items():
        kind = value.partition(":")[0]
        if code.get(path, "").startswith(f"{kind}:"):
            expected[path] = code[path]
        elif kind == "literal" and (stored := code.get(path) or data.get(path.removesuffix(" (value)"))):
            expected[path] = f"literal:{stored.removeprefix('value:')}"
        elif kind == "object" and not path.endswith(".bases (value)"):
            unknown_paths.append(path)
    return expected, unknown_paths


def upgrade_prediction_code(record: dict[str, Any], model: Model) -> Model:
    """Format 1 held only the source files. They read a model of format 3, whose schema holds its `collate_fn`."""
    packages = model.schema.inputs.get("collation", {}).get("packages")
    collate_fn = Parameters(options={"packages": packages}) if packages else None
    return replace(model, code={name: text.encode() for name, text in record.items()}, collate_fn=collate_fn, format=3)


def read_inline_collate_fn(input_schema: dict[str, Any]) -> Parameters | None:
    """Format 3 had the function in the schema if `pickle=True` was needed, and otherwise did not store it."""
    collation = input_schema["collation"]
    if "pickle" not in collation:
        return None
    return Parameters(payload=base64.b64decode(collation["pickle"]), options={"packages": collation["packages"]})


def _compute_bytecode_digest(function: Any) -> str:
    """Return what format 2 stored of a fit function: a digest of its bytecode and of the literals bound to it."""

    def describe_code(code: CodeType) -> Any:
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant for constant in code.co_consts
        ]
        return (
            code.co_code,
            code.co_names,
            [describe_code(constant) if isinstance(constant, CodeType) else constant for constant in constants],
        )

    bound_values: list[Any] = []
    while isinstance(function, partial):
        bound_values += [*function.args, *function.keywords.items()]
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return ""
    bound_values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    bound_values += inspect.getclosurevars(function).nonlocals.items()
    literals = [value for value in bound_values if _is_literal(value)]
    return hashlib.sha256(repr((describe_code(function.__code__), literals)).encode()).hexdigest()[:16]


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _upgrade_format_1(old: _OldModel) -> _OldModel:
    """Format 1 stacked the folds' tensors, and shared one target encoding between the folds."""
    fold_count = len(next(iter(old.tensors.values())))
    spec = old.spec | {"format": 2, "encoding": _repeat_target_encodings(old.spec["encoding"], fold_count)}
    return _OldModel(spec, _flatten_stacked_tensors(old.tensors), old.program)


def _upgrade_format_2(old: _OldModel) -> Model:
    """Format 2 had one model per fold, and kept the schema and the fitted preprocessing in one dictionary."""
    spec = old.spec
    preprocessing = _split_encoding(spec["encoding"], has_fit_function="stored_models" in spec)
    schema = Schema(preprocessing.input_kind, preprocessing.input_schema, spec["classes"], spec["id_column"])
    members = preprocessing.build_members(_convert_fold_weights(old.tensors, old.program))
    return Model(schema, members, DecisionRule(spec["offsets"]))


def _flatten_stacked_tensors(stacked: Weights) -> Weights:
    fold_count = len(next(iter(stacked.values())))
    return flatten_weights([{name: array[index] for name, array in stacked.items()} for index in range(fold_count)])


def _repeat_target_encodings(encoding: dict[str, Any], fold_count: int) -> dict[str, Any]:
    encoding = deepcopy(encoding)
    for column in encoding.get("columns", []):
        if "rare_levels" in column:
            column["rare_levels"] = {level: [values] * fold_count for level, values in column["rare_levels"].items()}
    return encoding


def _split_encoding(encoding: dict[str, Any], has_fit_function: bool) -> Preprocessing:
    if "row_shape" in encoding:
        part = {"name": "0", "shape": encoding["row_shape"], "dtype": "float32"}
        encoding = {"structure": "tensor", "parts": [part], "from_dataset": False, "scaling": encoding}
    if "parts" in encoding:
        tensor_schema = {key: value for key, value in encoding.items() if key != "scaling"}
        return Preprocessing("tensors", tensor_schema, Preprocessor("tensors", encoding.get("scaling")))
    columns = [
        {key: value for key, value in column.items() if key not in _FITTED_COLUMN_KEYS}
        for column in encoding["columns"]
    ]
    table_schema = {"columns": columns, "decimal": encoding["decimal"], "date_order": encoding["date_order"]}
    preprocessor = Preprocessor("feature_frame" if has_fit_function else "encoded_table", encoding)
    return Preprocessing("table", table_schema, preprocessor)


def _convert_fold_weights(tensors: Weights, program: bytes) -> list[FoldModel]:
    models = []
    for _, weights in sorted(unflatten_weights(tensors).items()):
        if "header" in weights:  # a fit function's model, stored as two byte arrays
            options = {"takes_matrix": False} | json.loads(weights["header"].tobytes())
            kind = options.pop("format").replace(".", "_")
            models.append(FoldModel(kind, Parameters(payload=weights["content"].tobytes(), options=options)))
        elif "sealtune.tilt" in weights:  # the logit correction of a user's network
            models.append(FoldModel("torch_export", Parameters(weights, program, {"packages": ["torch"]})))
        else:
            models.append(FoldModel("mlp", Parameters(weights)))
    return models


def _read_trial_tensors(path: Path) -> tuple[int, Weights]:
    """Return a trial file's format, and its models' tensors under the names that a model of that format has."""
    tensors = safetensors.numpy.load_file(path)
    trial_format, prefix = (1, "networks/") if "curves" in tensors else (2, "folds/")
    return trial_format, {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _read_encoding(directory: Path) -> Any:
    return json.loads((directory / "encoding.json").read_bytes())

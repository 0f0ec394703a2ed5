"""Serialization of the model that a fit function returns, in its library's native format."""

import base64
import io
import math
import pickletools
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from sealtune_objectives.inference.members import to_module_inputs
from sealtune_objectives.inference.model import MemberKind, Parameters
from sealtune_objectives.inference.tensors import as_array
from sealtune_objectives.learner import FROZEN_NAMES_KEY, FoldModel
from sealtune_objectives.serialization.pickled_models import DATA_HINT, DataInPickleError, dump_by_value, dump_model
from sealtune_objectives.serialization.requirements import find_distributions, record_executed_modules
from sealtune_objectives.serialization.user_code import (
    is_module,
    is_user_module,
)
from sealtune_objectives.user_errors import describe_error

PICKLE_HINT = "set `pickle=True` if you trust everyone who can write the model's files"
PICKLE_KEY = "original"
"""The option that carries the pickle for `load_models` from the worker to the export, which removes it."""
StorageFormat = Literal["native", "checked_pickle", "pickle"]
"""A `checked_pickle` is refused if it refers to data."""
_PICKLE_HEADERS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_ZIP_HEADER = b"PK\x03\x04"


class SerializationError(Exception):
    """The model that a fit function returned cannot be scored or serialized."""


def serialize_model(fitted: Any, example: Any, predict: Callable[[Any], Any], storage: StorageFormat) -> FoldModel:
    """Serialize `fitted`, which is a classifier or a `LogitNetwork`.

    `example` holds the inputs of at least two rows, and `predict` passes such inputs to `fitted`.
    """
    call = partial(predict, example)
    frozen = _get_frozen_tensors(fitted)
    try:
        if storage == "native":
            model = _serialize_natively(fitted, example, call, frozen)
        else:
            parameters = dump_by_value(fitted, call, frozen, None if storage == "pickle" else ())
            model = FoldModel("pickled_module" if is_module(fitted) else "pickle", parameters)
    except SerializationError:
        raise
    except DataInPickleError as error:
        raise SerializationError(f"its model cannot be stored: {error}. {DATA_HINT}") from None
    except Exception as error:
        if storage != "native":
            raise SerializationError(f"its model cannot be pickled ({describe_error(error)})") from error
        raise SerializationError(
            f"its model cannot be stored without pickle ({describe_error(error)}). Change it, or {PICKLE_HINT}"
        ) from error
    if storage == "native" and _contains_pickle(model.parameters.payload):
        raise SerializationError(f"its model pickles a part of its own state. Return another, or {PICKLE_HINT}")
    if frozen:
        model.parameters.tensors.update({name: as_array(tensor) for name, tensor in frozen.items()})
        model.parameters.options[FROZEN_NAMES_KEY] = list(frozen)
    if model.kind not in ("skops", "pickle"):  # these restore the object itself
        returned, weights = (fitted.module, fitted.state_dict(keep_vars=True)) if is_module(fitted) else (fitted, {})
        model.parameters.options[PICKLE_KEY] = base64.b64encode(dump_model(returned, weights)).decode()
    return model


def _get_frozen_tensors(fitted: Any) -> dict[str, Any]:
    """Return the tensors to keep out of the payload, so that folds and trials can share them."""
    if not is_module(fitted):
        return {}
    from sealtune_objectives.serialization.graph import get_state, list_frozen_names

    state = get_state(fitted)
    return {name: state[name] for name in list_frozen_names(fitted)}


def _serialize_natively(fitted: Any, example: Any, call: Callable[[], Any], frozen_names: Iterable[str]) -> FoldModel:
    if is_module(fitted):
        from sealtune_objectives.serialization.graph import export_graph

        return _build_fold_model(
            "torch_export", export_graph(fitted, to_module_inputs(example), list(frozen_names)), ["torch"]
        )
    if get_library_name(fitted) == "lightgbm":
        return _serialize_lightgbm(fitted)
    if get_library_name(fitted) == "xgboost":
        return _serialize_xgboost(fitted)
    return _serialize_with_skops(fitted, call)


def _serialize_lightgbm(fitted: Any) -> FoldModel:
    text = getattr(fitted, "booster_", fitted).model_to_string()  # it ends at the best iteration
    return _build_fold_model("lightgbm", text.encode(), ["lightgbm"])


def _serialize_xgboost(fitted: Any) -> FoldModel:
    """Serialize an `XGBClassifier`. `missing` is the only parameter of prediction that XGBoost's file omits."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.ubj"
        fitted.save_model(path)
        payload = path.read_bytes()
    has_missing_marker = fitted.missing is not None and not math.isnan(fitted.missing)
    arguments = {"missing": float(fitted.missing)} if has_missing_marker else {}
    return _build_fold_model("xgboost", payload, ["xgboost", "sklearn"], arguments=arguments)


def _serialize_with_skops(fitted: Any, call: Callable[[], Any]) -> FoldModel:
    import skops.io

    payload = skops.io.dumps(fitted)
    types = skops.io.get_untrusted_types(data=payload)
    if user_types := [name for name in types if is_user_module(name)]:
        raise SerializationError(
            f"its model contains user-defined code ({', '.join(user_types)}), which only pickle can serialize. "
            f"Build it from library classes, or {PICKLE_HINT}"
        )
    module_names = ["skops", "sklearn", *types, *record_executed_modules(call)]
    return _build_fold_model("skops", payload, module_names, trusted_types=types)


def _contains_pickle(content: bytes) -> bool:
    """Return whether `content` is a pickle, or an archive that holds one at any depth.

    skops stores whatever bytes `__getstate__` returns, such as skorch's output of `torch.save`, and `torch.export`
    pickles tensor subclasses and custom objects.
    """
    try:
        if content.startswith(_ZIP_HEADER):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                return any(_contains_pickle(archive.read(name)) for name in archive.namelist())
        return content.startswith(_PICKLE_HEADERS) and any(list(pickletools.genops(content)))
    except (ValueError, zipfile.BadZipFile):  # raw numbers that begin like one of these formats
        return False


def _build_fold_model(kind: MemberKind, payload: bytes, module_names: Iterable[str], **options: Any) -> FoldModel:
    return FoldModel(
        kind, Parameters(payload=payload, options={"packages": find_distributions(module_names)} | options)
    )


def get_library_name(fitted: Any) -> str:
    return str(type(fitted).__module__).partition(".")[0]

"""Pickles of the user's own model objects, which `load_models` reads. Prediction never reads them.

A module is pickled without its weights, which the member holds. A class of the user's is stored by name and, unless its
code refers to data, also by value, so that it loads where it cannot be imported.
"""

import hashlib
import importlib
import io
import operator
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from sealtune_objectives.serialization.user_code import (
    CopyingPickler,
    is_user_module,
    list_user_modules,
    pickle_by_value,
)

ORIGINALS_DIRECTORY = "originals"
_FORMAT = 1
_MAX_CODE_BYTES, _MAX_CONSTANT_ROWS = 200_000, 100


def get_original_path(directory: Path, payload: bytes) -> Path:
    """Return the file of the original of the member that has `payload`."""
    return directory / ORIGINALS_DIRECTORY / f"{hashlib.sha256(payload).hexdigest()[:32]}.pkl"


def dump_original(model: Any, weights: Mapping[str, Any]) -> bytes:
    """Pickle `model` without the tensors in `weights`. If that fails, the result holds the reason instead."""
    stream = io.BytesIO()
    try:
        _OriginalPickler(stream, weights).dump((_FORMAT, model, None))
    except Exception as error:
        return pickle.dumps((_FORMAT, None, f"{type(error).__name__}: {error}"))
    return stream.getvalue()


def load_original(content: bytes, weights: Mapping[str, Any]) -> Any:
    format_version, model, error_message = _OriginalUnpickler(content, weights).load()
    if format_version != _FORMAT:
        raise ValueError(f"it has format {format_version}, and this version of sealtune reads format {_FORMAT}")
    if error_message:
        raise ValueError(f"it could not be pickled when it was trained ({error_message})")
    return model


class _CodePickler(CopyingPickler):
    def persistent_id(self, value: Any) -> None:
        """Refuse arrays, frames and Datasets. A global that the code names could hold sealed rows."""
        is_container = hasattr(type(value), "__len__") and not isinstance(value, str | bytes | dict)
        if is_container and getattr(value, "ndim", None) != 0 and len(value) > _MAX_CONSTANT_ROWS:
            raise pickle.PicklingError(f"its code refers to a {type(value).__name__} of {len(value)} rows")


def _dump_code(code: type | FunctionType) -> bytes | None:
    stream = io.BytesIO()
    with suppress(Exception), pickle_by_value(list_user_modules().values()):
        _CodePickler(stream).dump(code)
        return stream.getvalue() if stream.tell() <= _MAX_CODE_BYTES else None
    return None


class _OriginalPickler(CopyingPickler):
    def __init__(self, stream: io.BytesIO, weights: Mapping[str, Any]) -> None:
        super().__init__(stream)
        self._weights = weights
        self._weight_names = {id(tensor): name for name, tensor in weights.items()}

    def persistent_id(self, value: Any) -> Any:
        if (name := self._weight_names.get(id(value))) is None:
            return None
        return name, value.dtype, isinstance(value, sys.modules["torch"].nn.Parameter), value.requires_grad

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, type | FunctionType) and is_user_module(value.__module__):
            return _resolve_code, (value.__module__, value.__qualname__, sys.version_info[:2], _dump_code(value))
        if torch and isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)  # its `__getstate__` raises
        return super().reducer_override(value)


class _OriginalUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, weights: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._weights = weights
        self._tensors: dict[str, Any] = {}  # tied weights stay one object

    def persistent_load(self, reference: Any) -> Any:
        import torch

        name, dtype, is_parameter, requires_grad = reference
        if name not in self._tensors:
            tensor = torch.asarray(self._weights[name], dtype=dtype, copy=True, requires_grad=False)
            self._tensors[name] = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
        return self._tensors[name]


def _resolve_code(module_name: str, name: str, python_version: tuple[int, int], content: bytes | None) -> Any:
    """Return the class or function of that name, unless it is missing or edited and `content` has the trained one.

    Stored pickles refer to this function by its name.
    """
    imported = stored = None
    with suppress(ImportError, AttributeError):
        imported = operator.attrgetter(name)(importlib.import_module(module_name))
    if content and python_version == sys.version_info[:2]:  # bytecode is specific to a version of Python
        stored = pickle.loads(content)
    if imported and (stored is None or _get_bytecode(stored).items() <= _get_bytecode(imported).items()):
        return imported
    if stored is None:
        raise ImportError(f"{name} cannot be imported from the module {module_name}")
    return stored


def _get_bytecode(code: Any) -> dict[str, Any]:
    functions = vars(code) if isinstance(code, type) else {"": code}
    return {
        name: (function.__code__.co_code, function.__code__.co_names, function.__code__.co_consts)
        for name, function in functions.items()
        if isinstance(function, FunctionType)
    }

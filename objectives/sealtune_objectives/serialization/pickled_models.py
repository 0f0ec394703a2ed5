"""Pickles of the user's objects that leave the process: those that a model runs, and those of `load_models`.

A pickle includes whatever its code refers to, and is uploaded with the model. It must therefore hold no data rows.
"""

import base64
import hashlib
import importlib
import io
import json
import math
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from numbers import Number
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from sealtune_objectives.inference.members import WeightUnpickler
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.serialization.requirements import find_distributions, record_executed_modules
from sealtune_objectives.serialization.user_code import (
    CopyingPickler,
    is_module,
    is_user_module,
    list_user_modules,
    pickle_by_value,
)

PICKLE_DIRECTORY = "originals"
DATA_HINT = (
    "Its pickle is uploaded with the model, and must hold no rows of your data. Remove that reference, or set "
    "`pickle=True` to store it regardless"
)
_FORMAT = 1
_MAX_CONSTANT_ROWS, _MAX_CONSTANT_CHARACTERS = 100, 200_000
_MOVED_MODULES = {
    "sealtune_objectives.training.originals": __name__,
    "sealtune_objectives.user_code": CopyingPickler.__module__,
}
"""The names by which the pickles of version 0.3.0 refer to functions of sealtune."""


class DataInPickleError(pickle.PicklingError):
    """An object refers to a collection that may be rows of the user's data."""


def dump_by_value(
    value: Any, call: Callable[[], Any], weights: Mapping[str, Any], row_texts: Collection[str] | None
) -> Parameters:
    """Pickle `value` with all the code of the user and of sealtune that it needs, but without the tensors in `weights`.

    `call` runs `value`, which shows the libraries that it needs. Raise `DataInPickleError` if `value` refers to data,
    unless `row_texts` is None. `row_texts` is a sample of the strings in the user's rows.
    """
    own_packages = [sys.modules[name] for name in ("sealtune", "sealtune_objectives") if name in sys.modules]
    stream = io.BytesIO()
    pickler = _ModelPickler(stream, weights, row_texts)
    with pickle_by_value([*list_user_modules().values(), *own_packages]):
        pickler.dump(value)
    packages = find_distributions(["cloudpickle", *pickler.module_names, *record_executed_modules(call)])
    options = {"packages": packages, "python": "{}.{}".format(*sys.version_info)}
    return Parameters(payload=stream.getvalue(), options=options)


def encode_pickle(parameters: Parameters) -> str:
    """Return a result of `dump_by_value` as JSON."""
    return json.dumps({"payload": base64.b64encode(parameters.payload).decode(), "options": parameters.options})


def decode_pickle(text: str) -> Parameters:
    stored = json.loads(text)
    return Parameters(payload=base64.b64decode(stored["payload"]), options=stored["options"])


def get_pickle_path(directory: Path, payload: bytes) -> Path:
    """Return the file from which `load_models` reads the member that has `payload`."""
    return directory / PICKLE_DIRECTORY / f"{hashlib.sha256(payload).hexdigest()[:32]}.pkl"


def dump_model(model: Any, weights: Mapping[str, Any]) -> bytes:
    """Pickle `model` for `load_models`, without the tensors in `weights`. On failure, the result holds the reason.

    A class of the user's is stored by name and, unless its code refers to data, also by value.
    """
    stream = io.BytesIO()
    try:
        _NamingPickler(stream, weights, row_texts=None).dump((_FORMAT, model, None))
    except Exception as error:
        return pickle.dumps((_FORMAT, None, f"{type(error).__name__}: {error}"))
    return stream.getvalue()


def load_model(content: bytes, weights: Mapping[str, Any]) -> Any:
    format_version, model, error_message = _ModelUnpickler(content, weights).load()
    if format_version != _FORMAT:
        raise ValueError(f"it has format {format_version}, and this version of sealtune reads format {_FORMAT}")
    if error_message:
        raise ValueError(f"it could not be pickled when it was trained ({error_message})")
    return model


class _ModelPickler(CopyingPickler):
    def __init__(self, stream: io.BytesIO, weights: Mapping[str, Any], row_texts: Collection[str] | None) -> None:
        super().__init__(stream)
        self._weight_names = {id(tensor): name for name, tensor in weights.items()}
        self._row_texts = row_texts
        self._allowed_ids: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        if (name := self._weight_names.get(id(value))) is not None:
            return name, value.dtype, isinstance(value, sys.modules["torch"].nn.Parameter), value.requires_grad
        if self._row_texts is not None and id(value) not in self._allowed_ids:
            _check_is_not_data(value, self._row_texts)
        return None

    def reducer_override(self, value: Any) -> Any:
        self.module_names.add(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""))
        if "torch" in sys.modules and type(value) is sys.modules["torch"].Tensor:
            return value.detach().clone().__reduce_ex__(self.proto)  # a slice would include all rows of its base
        if not isinstance(value, type | FunctionType | ModuleType) and hasattr(value, "__dict__"):
            self._allow_model_state(value)
        return super().reducer_override(value)

    def _allow_model_state(self, instance: Any) -> None:
        """Allow a module's tensors, and the plain attributes of a library's object, such as a tokenizer's tables."""
        attributes, package = vars(instance), type(instance).__module__.partition(".")[0]
        self._allowed_ids.add(id(attributes))
        allowed: list[Any] = []
        if package not in sys.stdlib_module_names and not is_user_module(package):
            allowed += attributes.values()
        if is_module(instance):
            torch = sys.modules["torch"]
            tensors = [*instance.parameters(), *instance.buffers(), *filter(torch.is_tensor, attributes.values())]
            self._allowed_ids.update(map(id, tensors))
            allowed += [attributes[name] for name in attributes.keys() & vars(torch.nn.Module())]
        while allowed:
            value = allowed.pop()
            if isinstance(value, dict | list | tuple | set | np.ndarray) and id(value) not in self._allowed_ids:
                self._allowed_ids.add(id(value))
                allowed += value.values() if isinstance(value, dict) else ()


def _check_is_not_data(value: Any, row_texts: Collection[str]) -> None:
    """Raise `DataInPickleError` if `value` is a long text, or a large collection that is not a vocabulary."""
    if isinstance(value, str) and len(value) > _MAX_CONSTANT_CHARACTERS:
        raise DataInPickleError(f"it refers to a string of {len(value):,} characters")
    is_buffer = isinstance(value, str | bytes | bytearray | range) or type(value).__module__ == "torch.storage"
    if is_buffer or callable(value) or not hasattr(type(value), "__len__"):  # a tokenizer is callable
        return
    row_count = math.prod(value.shape[:1]) if hasattr(type(value), "shape") else len(value)
    if row_count > _MAX_CONSTANT_ROWS and not _is_vocabulary(value, row_texts):
        raise DataInPickleError(f"it refers to a {type(value).__name__} of {row_count:,} entries")


def _is_vocabulary(value: Any, row_texts: Collection[str]) -> bool:
    """Return whether `value` holds single words that are not rows themselves, and otherwise only numbers."""
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return False
    entries = [*value, *value.values()] if isinstance(value, dict) else value
    tokens = [entry for entry in entries if not isinstance(entry, Number)]
    if not tokens or not all(isinstance(token, str) and len(token.split()) <= 1 for token in tokens):
        return False
    return sum(token in row_texts for token in tokens) <= _MAX_CONSTANT_ROWS


class _NamingPickler(_ModelPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and is_user_module(value.__module__):
            return _resolve_code, (value.__module__, value.__qualname__, sys.version_info[:2], _dump_code(value))
        return super().reducer_override(value)


def _dump_code(code: type | FunctionType) -> bytes | None:
    stream = io.BytesIO()
    with suppress(Exception), pickle_by_value(list_user_modules().values()):
        _ModelPickler(stream, {}, row_texts=()).dump(code)
        return stream.getvalue()
    return None


class _ModelUnpickler(WeightUnpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module_name, module_name), name)


def _resolve_code(module_name: str, name: str, python_version: tuple[int, int], content: bytes | None) -> Any:
    """Return the class or function of that name, unless it is missing or edited and `content` has the trained one.

    Stored pickles refer to this function by its name.
    """
    imported = stored = None
    with suppress(ImportError, AttributeError):
        imported = operator.attrgetter(name)(importlib.import_module(module_name))
    if content and python_version == sys.version_info[:2]:  # bytecode is specific to a version of Python
        stored = _ModelUnpickler(content, {}).load()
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

"""Tells the user's code from installed libraries, and gives each job a private copy of it."""

import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import io
import marshal
import mmap
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, TypeVar

import cloudpickle
import numpy as np

from sealtune_objectives.problem import LearnerError

T = TypeVar("T")
NAMESPACES = object()
"""A sentinel that must be the last object that a `CopyingPickler` dumps.

Unpickling it calls `_complete_namespaces` on the globals of the copied functions.
"""
_MAX_REFERENCE_DEPTH = 5
_LRU_CACHE_TYPE = type(functools.cache(int))


def is_user_module(name: str | None) -> bool:
    """Return whether module `name` is neither part of Python, of sealtune, nor of a regularly installed distribution.

    A project that is installed in editable mode counts as the user's code.
    """
    package = str(name).partition(".")[0]
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names or package in ("sealtune", "sealtune_objectives"):
        return False
    paths = _get_package_paths(package)
    return not paths or not all(map(_is_installed, paths))


def _get_package_paths(package: str) -> list[Path]:
    """Return the file of a top-level module, or the directories of a package, without importing it."""
    module = sys.modules.get(package)
    if module is not None:
        locations = vars(module).get("__path__") or [vars(module).get("__file__")]
    elif spec := importlib.util.find_spec(package):
        locations = spec.submodule_search_locations or [spec.origin]
    else:
        locations = []
    return [Path(location) for location in locations if location]


@functools.cache
def _is_installed(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    records = (record.read_text(encoding="utf-8") for record in path.parent.glob("*.dist-info/RECORD"))
    return any(line.startswith((f"{path.name}/", f"{path.name},")) for text in records for line in text.splitlines())


def list_user_modules() -> dict[str, ModuleType]:
    """Return the user's modules that have been imported from files, and `__main__`."""
    modules = {name: module for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    is_user_package = functools.cache(is_user_module)
    return {
        name: module
        for name, module in modules.items()
        if (name == "__main__" or vars(module).get("__file__"))
        and vars(module).get("__name__") == name
        and is_user_package(name.partition(".")[0])
    }


class Snapshot:
    """A pickled copy of the user's functions, including their closures, globals and default arguments.

    Training modifies objects in place, such as a pretrained backbone or an estimator with `warm_start`. Each job
    therefore loads its own copy, so that nothing that it learns reaches another fold.
    """

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        try:
            dump_with_user_modules(lambda: self._serialize(functions))
        except Exception as error:
            raise LearnerError(
                f"{' and '.join(f'`{name}`' for name in functions)} cannot be copied for each fold "
                f"({type(error).__name__}: {error}). Create that object inside the function, or move both to an "
                f"importable module."
            ) from error

    def load(self) -> dict[str, Callable[..., Any]]:
        for name in self._module_names:  # libraries look a class's module up, for example to read its source
            importlib.import_module(name)
        functions, _ = _SnapshotUnpickler(io.BytesIO(self._content), self._mapped_arrays).load()
        return dict(functions)

    def _serialize(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        stream = io.BytesIO()
        pickler = _SnapshotPickler(stream)
        pickler.dump((dict(functions), NAMESPACES))
        self._content = stream.getvalue()
        self._mapped_arrays = pickler.mapped_arrays
        self._module_names = sorted(filter(is_importable, pickler.module_names & list_user_modules().keys()))


def dump_with_user_modules(dump: Callable[[], T]) -> T:
    """Call `dump` so that it copies the user's modules, or else so that it refers to them by name.

    A module cannot be copied if it holds a lock, for example. The preflight check then refuses a model that trains one
    of the module's objects.
    """
    with suppress(Exception), pickle_by_value(list_user_modules().values()):
        return dump()
    return dump()


@contextmanager
def pickle_by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Make cloudpickle copy the classes and functions of `modules`, instead of referring to them by name."""
    with ExitStack() as cleanup:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def is_importable(name: str) -> bool:
    """Return False for `__main__`, and for a module that was loaded by its path, as test runners do."""
    package = name.partition(".")[0]
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


def find_mapped_base(value: Any) -> np.memmap[Any, Any] | None:
    """Return the memory-mapped array that `value` is a view of, if there is one."""
    while isinstance(value, np.ndarray) and not isinstance(value.base, mmap.mmap):
        value = value.base
    return value if isinstance(value, np.memmap) and value.filename is not None else None


def reduce_mapped_array(value: Any) -> Any:
    """Return how to pickle a memory-mapped array as a reference to its file, or None for any other value."""
    if (base := find_mapped_base(value)) is None:
        return None
    offset = base.offset + value.ctypes.data - base.ctypes.data
    return _reopen_mapped_array, (base.filename, offset, value.shape, value.dtype, value.strides)


def _reopen_mapped_array(path: str, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="c"), offset, strides)


class CopyingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler whose loaded objects share nothing with the originals, and lose no attribute."""

    def __init__(self, stream: IO[bytes], protocol: int | None = None) -> None:
        super().__init__(stream, protocol)
        self.module_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if value is NAMESPACES:
            return _complete_namespaces, (self.globals_ref,)
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks and breakpoints need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is not ModuleType and isinstance(value, ModuleType) and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)  # cloudpickle rejects subclasses, like `torch.backends`
        if isinstance(value, _LRU_CACHE_TYPE) and is_user_module(value.__module__):
            return _create_lru_cache, (value.__wrapped__, value.cache_parameters())
        if type(value) is weakref.ref and value() is not None:  # a scheduler adds one to its optimizer
            return weakref.ref, (value(),)
        if _has_incomplete_state(value):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        if isinstance(value, type | FunctionType):
            self.module_names.add(value.__module__)
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented and len(reduction) > 2:
            # Without its tracking id, cloudpickle creates a new class on each load instead of modifying the original.
            constructor, (*arguments, _, extra), *state = reduction
            return constructor, (*arguments, None, extra), *state
        return reduction


class _SnapshotPickler(CopyingPickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.mapped_arrays: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        """Keep memory-mapped arrays out of the snapshot, because they may be larger than memory."""
        if find_mapped_base(value) is None:
            return None
        self.mapped_arrays.append(value)
        return len(self.mapped_arrays) - 1


class _SnapshotUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], mapped_arrays: list[Any]) -> None:
        super().__init__(stream)
        self._mapped_arrays = mapped_arrays

    def persistent_load(self, index: int) -> Any:
        return self._mapped_arrays[index]


def _has_incomplete_state(value: Any) -> bool:
    """Return whether `value` must be pickled by its `__dict__`, bypassing `__getstate__`.

    An optimizer's `__getstate__` drops the attributes of a subclass, and that of a parametrized layer raises.
    """
    if is_module(value):
        return bool(sys.modules["torch"].nn.utils.parametrize.is_parametrized(value))
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].optim.Optimizer)


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _complete_namespaces(namespaces: dict[int, dict[str, Any]]) -> None:
    """Add the globals that were not copied because no code names them, so that `globals()[name]` finds them."""
    for namespace in namespaces.values():
        if (module := sys.modules.get(namespace.get("__name__", ""))) and is_importable(module.__name__):
            namespace.update(vars(module) | namespace)


def _create_lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def check_not_shared(model: Any) -> None:
    """Raise `LearnerError` if an imported module holds a part of `model` that training modifies.

    A snapshot cannot copy what a function imports in its own body, or the globals of an installed library.
    """
    parts = list(_iter_reachable(model))
    trainable_ids = {id(part) for part in parts if _is_trainable(part)}
    part_ids = {id(part) for part in parts if is_module(part)} | trainable_ids
    user_modules = list_user_modules()
    for module_name, module in list(sys.modules.items()):
        variables = dict(vars(module)) if isinstance(module, ModuleType) else {}
        if module_name not in user_modules:  # searching inside every object of every library would take seconds
            if not _holds_any(variables.values(), part_ids):
                continue
            variables = {name: value for name, value in variables.items() if _holds_any([value], part_ids)}
        for name, value in variables.items():
            if not name.startswith("__") and any(id(part) in trainable_ids for part in _iter_reachable(value)):
                raise LearnerError(
                    f"The model trains {module_name}.{name}, which all folds would share, so each would start from "
                    f"what the others learned. Create it inside the function, or use `copy.deepcopy({name})`."
                )


def _holds_any(values: Collection[Any], ids: set[int]) -> bool:
    """Return whether one of `values` has one of `ids`, or is a container or a cache that holds such an object."""
    cached = gc.get_referents(*(value for value in values if type(value) is _LRU_CACHE_TYPE))
    contents = gc.get_referents(*(value for value in (*values, *cached) if type(value) in (dict, list)))
    return not ids.isdisjoint(map(id, (*values, *cached, *contents)))


def _iter_reachable(root: Any) -> Iterator[Any]:
    """Yield `root` and the data that it refers to, without following modules, classes or functions."""
    visited = set()
    level = [root]
    for _ in range(_MAX_REFERENCE_DEPTH):
        next_level = []
        for value in level:
            if id(value) in visited or issubclass(type(value), ModuleType | type | FunctionType | str | int | float):
                continue
            visited.add(id(value))
            yield value
            if is_module(value):
                yield from (*value.modules(), *value.parameters())
            else:
                next_level += gc.get_referents(value)
        level = next_level


def _is_trainable(value: Any) -> bool:
    if is_module(value):
        return bool(value.training and getattr(value, "track_running_stats", False))
    is_tensor = "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)
    return bool(value.requires_grad) if is_tensor else _has_method(value, "fit")


def is_module(value: Any) -> bool:
    """Return whether `value` is an `nn.Module`, without importing torch."""
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].nn.Module)


def _has_method(value: Any, name: str) -> bool:
    """Return whether the type of `value` defines `name`. `hasattr` could have side effects on a proxy."""
    return any(name in vars(base) for base in type(value).__mro__)

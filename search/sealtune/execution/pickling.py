"""Pickles requests for a local worker. A memory-mapped array is pickled as a reference to its file."""

import io
import sys
from functools import cache
from types import FunctionType
from typing import Any

import cloudpickle

from sealtune_objectives.serialization.user_code import find_mapped_base, is_importable
from sealtune_objectives.worker import reopen_memmap


def serialize_request(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            _pickle_by_value_if_unimportable(value.__module__)
        if (base := find_mapped_base(value)) is None:
            return super().reducer_override(value)
        start = base.offset + value.ctypes.data - base.ctypes.data
        return reopen_memmap, (base.filename, start, value.shape, value.dtype, value.strides)


@cache
def _pickle_by_value_if_unimportable(name: str) -> None:
    """Pickle module `name` by value if it was loaded from a path, as by a test runner, and cannot be imported."""
    module = sys.modules.get(name)
    if getattr(module, "__file__", None) and name != "__main__" and not is_importable(name):
        cloudpickle.register_pickle_by_value(module)

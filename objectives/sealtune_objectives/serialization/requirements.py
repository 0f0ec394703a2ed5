"""Finds the installed distributions that a model needs for prediction."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import packages_distributions
from types import FrameType
from typing import Any

from sealtune_objectives.serialization.user_code import is_user_module

_get_distributions = cache(packages_distributions)


def find_distributions(module_names: Iterable[str]) -> list[str]:
    """Return the distributions that provide `module_names`, except for sealtune and the user's own projects."""
    distributions = _get_distributions()
    packages = {str(name).partition(".")[0] for name in module_names} & distributions.keys()
    libraries = [package for package in packages if not is_user_module(package)]
    return sorted({name for package in libraries for name in distributions[package]} - {"sealtune"})


def record_executed_modules(function: Callable[[], Any]) -> set[str]:
    """Call `function`, and return the names of the modules whose code it runs.

    This finds a library that no object of a model refers to, such as Polars after `set_output(transform="polars")`.
    `sys.modules` would also list the optional imports of every library, and the imports of earlier jobs.
    """
    module_names = set[str]()
    import_depth = 0

    def record_call(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal import_depth
        if frame.f_code.co_name == "_find_and_load":  # import hooks are not part of the model
            import_depth += {"call": 1, "return": -1}.get(event, 0)
        elif event == "call" and not import_depth:
            module_names.add(frame.f_globals.get("__name__", ""))
        elif event == "c_call" and not import_depth:
            module_names.add(getattr(argument, "__module__", ""))

    def call_with_profiler() -> None:
        sys.setprofile(record_call)
        try:
            function()
        finally:
            sys.setprofile(None)

    was_gc_enabled = gc.isenabled()
    gc.disable()  # a collection would run the finalizers of unrelated libraries
    try:
        # A separate thread leaves the profiler of the calling thread in place.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as executor:
            executor.submit(call_with_profiler).result()
    finally:
        if was_gc_enabled:
            gc.enable()
    return module_names

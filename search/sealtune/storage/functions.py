"""Maps the user's functions to and from the `module:function` names that settings store."""

import importlib
import operator
from collections.abc import Callable
from typing import Any

from sealtune.errors import InputError
from sealtune.storage.workspace import Workspace


class FunctionRegistry:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._functions: dict[str, Callable[..., Any]] = {}
        self._encoders: dict[str, Any] = {}

    def register(self, value: Any, instance_suffix: str = "") -> Any:
        """Return `value` with each function replaced by a name that `resolve` accepts.

        A callable instance gets the name of its class, followed by `instance_suffix`.
        """
        if isinstance(value, list | tuple):
            return [self.register(item) for item in value]
        if not callable(value):
            return value
        if hasattr(value, "__qualname__"):
            return self._add_function(value, value)
        return self._add_function(type(value), value, instance_suffix)

    def register_instance(self, value: Any) -> Any:
        """Return a name whose function returns `value`. In another process, the name resolves to its class."""
        if isinstance(value, str) or callable(value):
            return self.register(value)
        return self._add_function(type(value), lambda: value)

    def _add_function(self, origin: Any, function: Callable[..., Any], suffix: str = "") -> str:
        name = f"{origin.__module__}:{origin.__qualname__}{suffix}"
        while name in self._functions:  # lambdas share a name
            name += "'"
        self._functions[name] = function
        return name

    def resolve(self, name: str) -> Callable[..., Any]:
        """Return the registered function, or import it from the workspace or the environment."""
        if name not in self._functions:
            module, _, attribute = name.partition(":")
            self._workspace.make_importable()
            try:
                function = operator.attrgetter(attribute)(importlib.import_module(module))
                if not callable(function):
                    raise TypeError(f"{type(function).__name__} is not callable")
            except Exception as error:
                raise InputError(
                    f"The function {name!r} cannot be loaded ({type(error).__name__}: {error}). Name it as "
                    f"module:function with the module in the current directory, or use the Study that `sealtune.tune` "
                    f"returned."
                ) from None
            self._functions[name] = function
        return self._functions[name]

    def resolve_encoder(self, name: str) -> Any:
        """Return the module that `name` is, or that it returns. It is built once, with seeded random generators."""
        if name not in self._encoders:
            from torch import nn

            from sealtune_objectives.training.sequential import preserve_random_state, seed_libraries

            encoder = self.resolve(name)
            if not isinstance(encoder, nn.Module):
                with preserve_random_state():
                    seed_libraries(0)
                    encoder = encoder()
            if not isinstance(encoder, nn.Module):
                raise InputError(f"`encoder` must be an nn.Module or return one, got {type(encoder).__name__}.")
            self._encoders[name] = encoder
        return self._encoders[name]

"""Digests of the user's functions, of all their own code that these reach, and of every value that they capture."""

import ast
import copyreg
import dis
import hashlib
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from sealtune_objectives.serialization.user_code import find_mapped_base, is_user_module

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None))


def compute_fingerprint(functions: Mapping[str, Callable[..., Any]]) -> dict[str, str]:
    """Return `<kind>:<digest>` by the path through which a setting reaches an item, such as `fit > helper > SCALE`.

    The digest of source code ignores comments, docstrings, formatting and the version of Python.
    """
    visitor = _Visitor()
    for name, function in functions.items():
        visitor.add_variable(name, function)
    return visitor.digests


class _Visitor:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._visited_code: dict[int, Any] = {}
        self._trees: dict[str, ast.Module] = {}

    def add_variable(self, path: str, value: Any) -> None:
        if type(value) in _SCALAR_TYPES:
            self.digests[f"{path} (value)"] = f"literal:{_compute_digest([repr(value)])}"
        else:
            kind = "name" if isinstance(value, ModuleType | type | FunctionType) else "object"
            self.digests[f"{path} (value)"] = f"{kind}:{self._hash_value(path, value)}"

    def _hash_value(self, path: str, root: Any) -> str:
        """Hash everything that a pickle of `root` would hold, and add the user's code that it refers to."""
        digest = hashlib.sha256()
        visited: dict[int, tuple[int, Any]] = {}  # holding each value keeps its id from being reused
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in _SCALAR_TYPES:
                digest.update(ascii(value).encode() + b",")
            elif id(value) in visited:
                digest.update(f"@{visited[id(value)][0]},".encode())
            else:
                if type(value) not in (tuple, frozenset):  # Python may or may not share equal constants
                    visited[id(value)] = len(visited), value
                if isinstance(value, type | FunctionType) and is_user_module(value.__module__):
                    self._add_code(path if value is root else f"{path} > {value.__qualname__}", value)
                content, children = self._split_value(path, value)
                digest.update(content)
                digest.update(f"({len(children)})".encode())
                pending += children
        return digest.hexdigest()[:16]

    def _split_value(self, path: str, value: Any) -> tuple[Any, list[Any]]:
        """Return the bytes that describe `value` itself, and the values that it holds."""
        if isinstance(value, ModuleType):
            return value.__name__.encode(), []
        if isinstance(value, type | FunctionType):
            return value.__qualname__.encode(), _list_library_closure(value)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return b"method", [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return b"property", [value.fget]
        if type(value) in (list, tuple, dict):
            return type(value).__name__.encode(), list(value.items() if isinstance(value, dict) else value)
        if isinstance(value, set | frozenset):
            return b"set", sorted(self._hash_value(path, item) for item in value)
        if (base := find_mapped_base(value)) is not None:  # like any file, its content is not covered
            return b"file", [str(base.filename), value.shape]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, [value.dtype.name, value.shape]
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return b"tensor", _split_tensor(value)
        return b"object", _reduce_object(value)

    def _add_code(self, path: str, value: Any) -> None:
        if id(value) in self._visited_code:
            return
        self._visited_code[id(value)] = value
        if isinstance(value, FunctionType):
            self._add_function(path, value)
            return
        self.add_variable(f"{path}.bases", value.__bases__)
        for name, member in vars(value).items():
            if _is_written_in_class(name, member):
                self.add_variable(f"{path}.{name}", member)

    def _add_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        tree = self._parse_file(code.co_filename, function.__globals__)
        if definitions := [node for node in ast.walk(tree) if _is_definition_of(node, code)]:
            self.digests[path] = f"source:{_compute_digest(_normalize_syntax(definitions))}"
        else:  # for example, code from `exec` or an interactive prompt
            self.digests[path] = f"{sys.implementation.cache_tag}:{_compute_digest(_describe_bytecode(code))}"

        instructions = list(_iter_instructions(code))
        global_names = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = {name: function.__globals__[name] for name in global_names & function.__globals__.keys()}
        attribute_names = {item.argval for item in instructions if item.opcode in dis.hasname}
        for name, value in sorted((variables | _get_captured_variables(function)).items()):
            self._add_global(f"{path} > {name}", value, attribute_names)
        for item in instructions:
            if item.opname == "IMPORT_NAME" and item.argval and is_user_module(item.argval):
                self._add_module_source(f"{path} > {item.argval}", item.argval)

    def _add_global(self, path: str, value: Any, attribute_names: set[str]) -> None:
        """Add a variable. Of a module of the user's, add the attributes that the function names."""
        if isinstance(value, ModuleType) and is_user_module(value.__name__):
            for name in sorted(attribute_names & vars(value).keys()):
                self._add_global(f"{path}.{name}", vars(value)[name], attribute_names - {name})
        else:
            self.add_variable(path, value)

    def _add_module_source(self, path: str, module_name: str) -> None:
        """Add a whole module that a function imports in its body, so its objects do not exist yet."""
        with suppress(ImportError, ValueError):
            if (spec := importlib.util.find_spec(module_name)) and spec.origin:
                tree = self._parse_file(spec.origin, None)
                self.digests[path] = f"source:{_compute_digest(_normalize_syntax(tree))}"

    def _parse_file(self, filename: str, namespace: dict[str, Any] | None) -> ast.Module:
        """Return an empty tree if there is no source. Notebooks register their cells in `linecache`."""
        if filename not in self._trees:
            linecache.checkcache(filename)
            self._trees[filename] = ast.Module([], [])
            with suppress(SyntaxError, ValueError):
                self._trees[filename] = ast.parse("".join(linecache.getlines(filename, namespace)))
        return self._trees[filename]


def _get_captured_variables(function: FunctionType) -> dict[str, Any]:
    """Return the default arguments and the closure of `function`."""
    code = function.__code__
    variables = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    variables |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            variables[name] = cell.cell_contents
    return variables


def _list_library_closure(value: Any) -> list[Any]:
    """Return the function that a decorator wraps, or else what a function that a library created has captured."""
    if "__wrapped__" in vars(value):
        return [value.__wrapped__]
    is_library_function = isinstance(value, FunctionType) and not is_user_module(value.__module__)
    return [_get_captured_variables(value)] if is_library_function and value.__closure__ else []


def _split_tensor(tensor: Any) -> list[Any]:
    """Return the dtype, shape and content of `tensor`. Its pickle cannot be hashed, as it holds an address."""
    with suppress(RuntimeError, TypeError, ValueError):  # a lazy, sparse or meta tensor has no values to read
        content = tensor.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
        return [str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad, content]
    return []


def _reduce_object(value: Any) -> list[Any]:
    """Return the parts from which pickle would recreate `value`, or else its class and its attributes."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduction = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # a lock, an open file or a parametrized layer
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduction, str):  # it is pickled by name, as a cached function is
        return [reduction, getattr(value, "__wrapped__", None)]
    return [*reduction[:3], *(list(items or ()) for items in reduction[3:5])]


def _is_written_in_class(name: str, member: Any) -> bool:
    """Return False for members that Python or a decorator generated, because those vary between versions."""
    if name.startswith("__") and name.endswith("__"):
        return (
            isinstance(member, FunctionType)
            and not member.__code__.co_filename.startswith("<string")
            and (is_user_module(member.__globals__.get("__name__")))
        )
    return not name.startswith("_abc_") and not (name.startswith("_") and name.endswith("_"))


def _is_definition_of(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
        return min(part.lineno for part in (node, *node.decorator_list)) == code.co_firstlineno
    return False


def _normalize_syntax(node: Any) -> Any:
    """Return a syntax tree as nested lists, without docstrings and without the empty fields that new Pythons add."""
    if isinstance(node, list):
        return [_normalize_syntax(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = sorted(
        (name, _normalize_syntax(value)) for name, value in ast.iter_fields(node) if value not in (None, [])
    )
    return [type(node).__name__, *fields]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _iter_instructions(instruction.argval)


def _describe_bytecode(code: CodeType) -> list[Any]:
    operands = [item.argval for item in _iter_instructions(code) if not inspect.iscode(item.argval)]
    names = [item.opname for item in _iter_instructions(code)]
    return [names, [sorted(map(repr, value)) if isinstance(value, frozenset) else value for value in operands]]


def _compute_digest(description: Any) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:16]

"""Digests of the user's functions, and of all their own code and values that these functions reach."""

import ast
import dis
import functools
import hashlib
import importlib.util
import inspect
import linecache
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from sealtune_objectives.serialization.user_code import is_user_module

_MAX_DEPTH = 12
_MAX_ITEMS = 1000
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None))


class CodeFingerprint(BaseModel):
    """Each key is the path by which a setting reaches the item, such as `fit > helper > SCALE`."""

    code: dict[str, str] = {}
    """Source code and literal values, as `<method>:<digest>`. Only digests by the same method are comparable."""
    data: dict[str, str] = {}
    """Arrays, library objects and computed globals. These can differ between runs of unchanged code: a start time."""

    @classmethod
    def from_functions(cls, functions: Mapping[str, Callable[..., Any]]) -> "CodeFingerprint":
        visitor = _Visitor()
        for name, function in functions.items():
            visitor.add_variable(name, function)
        return visitor.fingerprint

    def list_code_changes(self, stored: "CodeFingerprint") -> list[str]:
        """Return the paths of edited items. An item is added or removed only by an edit of the one that reaches it."""
        changed = []
        for path in sorted(self.code.keys() & stored.code.keys()):
            (method, digest), (stored_method, stored_digest) = self.code[path].split(":"), stored.code[path].split(":")
            if method == stored_method and digest != stored_digest:
                changed.append(path)
        return changed

    def list_data_changes(self, stored: "CodeFingerprint") -> list[str]:
        return sorted(path for path in self.data | stored.data if self.data.get(path) != stored.data.get(path))


class _Visitor:
    def __init__(self) -> None:
        self.fingerprint = CodeFingerprint()
        self._visited_code: dict[int, Any] = {}
        self._trees: dict[str, ast.Module] = {}

    def add_variable(self, path: str, value: Any, is_computed: bool = False) -> None:
        literals: list[str] = []
        data: list[str] = []
        self._visit_value(path, value, data if is_computed else literals, data, {}, 0)
        if literals:
            self.fingerprint.code[f"{path} (value)"] = f"value:{_compute_digest(literals)}"
        if data:
            self.fingerprint.data[path] = _compute_digest(data)

    def _visit_value(
        self, path: str, value: Any, tokens: list[str], data: list[str], visited: dict[int, Any], depth: int
    ) -> None:
        """Append a description of `value` to `tokens`, or to `data` from where it is no longer literal."""
        if type(value) in _SCALAR_TYPES:
            tokens.append(repr(value))
            return
        if id(value) in visited or depth > _MAX_DEPTH:
            return
        visited[id(value)] = value
        children: Mapping[Any, Any] = {}
        if isinstance(value, ModuleType):
            tokens.append(value.__name__)
        elif isinstance(value, type | FunctionType | BuiltinFunctionType):
            tokens.append(value.__qualname__)
            if is_user_module(value.__module__):
                self._add_code(path, value)
            children = {"wrapped": getattr(value, "__dict__", {}).get("__wrapped__")}
        elif isinstance(value, functools.partial):
            children = {"function": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, MethodType):
            children = {"function": value.__func__, "self": value.__self__}
        elif isinstance(value, staticmethod | classmethod | property):
            children = {"function": value.fget if isinstance(value, property) else value.__func__}
        elif isinstance(value, list | tuple | dict | set | frozenset):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            children = items if isinstance(items, dict) else dict(enumerate(items))
        elif (content := _get_array_content(value)) is not None:
            data.append(hashlib.sha256(content).hexdigest())
        else:
            if not _is_record(value):
                tokens.append(type(value).__qualname__)
                if isinstance(value, Enum):
                    tokens.append(value.name)
                tokens = data
            children = {"class": type(value), **getattr(value, "__dict__", {})}
            if len(children) == 1 and " at 0x" not in repr(value):
                tokens.append(repr(value))  # a path, a date or a NumPy scalar
        for index, (key, child) in enumerate(children.items()):
            if index == _MAX_ITEMS:
                tokens.append(str(len(children)))
                break
            name = str(key) if type(key) in _SCALAR_TYPES else str(index)
            tokens.append(name)
            self._visit_value(f"{path}.{name}", child, tokens, data, visited, depth + 1)

    def _add_code(self, path: str, value: Any) -> None:
        if id(value) in self._visited_code:
            return
        self._visited_code[id(value)] = value
        if isinstance(value, FunctionType):
            self._add_function(path, value)
        elif isinstance(value, type):
            self.add_variable(f"{path}.bases", value.__bases__)
            names = [name for name, member in vars(value).items() if _is_written_in_class(name, member)]
            self.fingerprint.code[path] = f"class:{_compute_digest(sorted(names))}"
            for name in names:
                self.add_variable(f"{path}.{name}", vars(value)[name])

    def _add_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        tree = self._parse_file(code.co_filename, function.__globals__)
        if definitions := [node for node in ast.walk(tree) if _is_definition_of(node, code)]:
            self.fingerprint.code[path] = f"source:{_compute_digest(_normalize_syntax(definitions))}"
        else:  # for example, code from `exec` or an interactive prompt
            self.fingerprint.code[path] = f"{sys.implementation.cache_tag}:{_compute_digest(_describe_bytecode(code))}"

        instructions = list(_iter_instructions(code))
        variables = dict(
            zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        variables |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                variables[name] = cell.cell_contents
        global_names = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        global_variables = {name: function.__globals__[name] for name in global_names & function.__globals__.keys()}
        attribute_names = {item.argval for item in instructions if item.opcode in dis.hasname}
        for name, value in sorted((global_variables | variables).items()):
            self._add_global(f"{path} > {name}", name, value, tree if name not in variables else None, attribute_names)
        for item in instructions:
            if item.opname == "IMPORT_NAME" and item.argval and is_user_module(item.argval):
                self._add_module_source(f"{path} > {item.argval}", item.argval)

    def _add_global(self, path: str, name: str, value: Any, tree: ast.Module | None, attribute_names: set[str]) -> None:
        """Add a variable. `tree` is the file that assigns it, if it is a global."""
        if isinstance(value, ModuleType) and is_user_module(value.__name__):
            tree = self._parse_file(vars(value).get("__file__") or "", vars(value))
            for attribute in sorted(attribute_names & vars(value).keys()):
                remaining = attribute_names - {attribute}
                self._add_global(f"{path}.{attribute}", attribute, vars(value)[attribute], tree, remaining)
            return
        assignments = list(_iter_assignments(tree, name)) if tree else []
        is_computed = any(isinstance(node, ast.Call) for statement in assignments for node in ast.walk(statement))
        is_computed |= bool(assignments) and isinstance(value, list | dict | set)  # it may be a cache or a log
        if is_computed:
            self.fingerprint.code[f"{path} (assignment)"] = f"source:{_compute_digest(_normalize_syntax(assignments))}"
        self.add_variable(path, value, is_computed)

    def _add_module_source(self, path: str, module_name: str) -> None:
        """Add a whole module that a function imports in its body, so its objects do not exist yet."""
        with suppress(ImportError, ValueError):
            if (spec := importlib.util.find_spec(module_name)) and spec.origin:
                tree = self._parse_file(spec.origin, None)
                self.fingerprint.code[path] = f"source:{_compute_digest(_normalize_syntax(tree))}"

    def _parse_file(self, filename: str, namespace: dict[str, Any] | None) -> ast.Module:
        """Return an empty tree if there is no source. Notebooks register their cells in `linecache`."""
        if filename not in self._trees:
            linecache.checkcache(filename)
            self._trees[filename] = ast.Module([], [])
            with suppress(SyntaxError, ValueError):
                self._trees[filename] = ast.parse("".join(linecache.getlines(filename, namespace)))
        return self._trees[filename]


def _is_record(value: Any) -> bool:
    """Return whether the user wrote all attributes of `value`. Those of a library's class depend on its version."""
    classes = type(value).__mro__[:-1]
    return isinstance(value, SimpleNamespace | Namespace) or all(is_user_module(base.__module__) for base in classes)


def _is_written_in_class(name: str, member: Any) -> bool:
    """Exclude what Python and decorators add to a class, which depends on their versions."""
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


def _iter_assignments(node: ast.AST, name: str) -> Iterator[ast.AST]:
    """Yield the statements outside functions and classes that assign to `name`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign):
            if any(
                isinstance(part, ast.Name) and (part.id, type(part.ctx)) == (name, ast.Store)
                for part in ast.walk(child)
            ):
                yield child
        elif isinstance(child, ast.stmt) and not isinstance(
            child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        ):
            yield from _iter_assignments(child, name)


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


def _get_array_content(value: Any) -> bytes | None:
    """Return a sample of the bytes of an array, a tensor or a DataFrame, and None for anything else."""
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        with suppress(RuntimeError, TypeError, ValueError):  # a lazy, sparse or meta tensor has no values to read
            return _get_array_content(
                value.detach().flatten()[:: value.numel() // _MAX_ITEMS + 1].cpu().double().numpy()
            )
        return b""
    if isinstance(value, pd.DataFrame | pd.Series):
        value = value.iloc[:: len(value) // _MAX_ITEMS + 1].to_numpy()
    if isinstance(value, np.ndarray):
        return repr((value.shape, value.flat[:: value.size // _MAX_ITEMS + 1].tolist())).encode()
    return None


def _compute_digest(description: Any) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:16]

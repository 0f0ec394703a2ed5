"""Writes api.md, next to this file, from the docstrings of the names in `sealtune.__all__`. Run it with `make docs`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import sealtune

PAGE_PATH = Path(__file__).with_name("api.md")
_LINE_LENGTH = 120
_INTRODUCTION = """# API reference

`make docs` builds this page from the docstrings, so edit those and not this file. [Python](python.md) has examples, and
[Settings](settings.md) links each keyword of `tune` to the page that explains it."""


def parse_docstring(docstring: str) -> tuple[str, dict[str, list[str]]]:
    """Return the description, and the entries of each Google-style section with one line per entry."""
    description, *parts = re.split(r"^(Args|Attributes|Returns|Raises):\n", docstring, flags=re.MULTILINE)
    bodies = (re.sub(r"\n +", " ", textwrap.dedent(body).strip()) for body in parts[1::2])
    return description.strip(), {title: body.splitlines() for title, body in zip(parts[::2], bodies, strict=True)}


def list_parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def iter_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the public methods and properties of `cls`, and those of its bases in sealtune that have no entry."""
    for base in cls.__mro__:
        if base is cls or (base.__module__.startswith("sealtune") and base.__name__ not in sealtune.__all__):
            for name, member in vars(base).items():
                if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    yield name, member


def read_constant_docstring(name: str) -> str:
    """Return the string that follows the assignment to `name`, which Python discards at run time."""
    module = importlib.import_module(f"sealtune.{sealtune._MODULES[name]}")
    pairs = pairwise(ast.parse(inspect.getsource(module)).body)
    return next(following.value.value for node, following in pairs if ast.unparse(node).startswith(f"{name} = "))


def format_entry(name: str, value: Any) -> str:
    is_constant = not (callable(value) or isinstance(value, property))
    docstring = read_constant_docstring(name) if is_constant else value.__doc__
    description, sections = parse_docstring(inspect.cleandoc(docstring))
    blocks = [f"{'####' if '.' in name else '###'} `{name}`"]
    if inspect.isfunction(value) or "Args" in sections:
        call = f"{name}{inspect.Signature(list_parameters(value))}"
        blocks.append(f"```text\n{textwrap.fill(call, _LINE_LENGTH, subsequent_indent='    ')}\n```")
    blocks.append(description)
    for title, entries in sections.items():
        items = (re.sub(r"^(\*?\w+):", r"`\1`:", entry) for entry in entries)
        blocks.append(f"**{'Parameters' if title == 'Args' else title}**")
        blocks.append("\n".join(f"- {item}" for item in items))
    return "\n\n".join(blocks)


def build_page() -> str:
    values = {name: getattr(sealtune, name) for name in sealtune.__all__}
    classes = [name for name, value in values.items() if inspect.isclass(value)]
    exceptions = [name for name in classes if issubclass(values[name], Exception)]
    functions = [name for name, value in values.items() if inspect.isfunction(value)]
    groups = {
        "Functions": sorted(functions, key=lambda name: inspect.getsourcelines(values[name])[1]),
        "Classes": [name for name in classes if name not in exceptions],
        "Exceptions": exceptions,
        "Constants": [name for name in values if name not in classes + functions],
    }
    index, entries = [], []
    for title, names in groups.items():
        index.append(f"- **{title}:** " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names))
        entries.append(f"## {title}")
        for name in names:
            entries.append(format_entry(name, values[name]))
            members = iter_members(values[name]) if name in classes else ()
            entries += [format_entry(f"{name}.{key}", member) for key, member in members if member.__doc__]
    return "\n\n".join([_INTRODUCTION, "\n".join(index), *entries]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(build_page())

"""The benchmarks are too slow to run as tests, so only their use of the packages' names is checked."""

import ast
import pkgutil

import pytest

from support import REPOSITORY


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_imported_names_exist(path):
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in imports:
        if node.module.startswith("sealtune"):
            for alias in node.names:
                assert pkgutil.resolve_name(f"{node.module}.{alias.name}") is not None

"""The benchmarks are too slow to run as tests, so only their use of the packages' names is checked."""

import ast
import pkgutil

from support import REPOSITORY


def test_imported_names_exist():
    names = {
        f"{node.module}.{alias.name}"
        for path in REPOSITORY.glob("benchmarks/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sealtune")
        for alias in node.names
    }
    assert names
    for name in sorted(names):
        assert pkgutil.resolve_name(name) is not None

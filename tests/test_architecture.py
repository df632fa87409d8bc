"""The rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "xpca"
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
ROWS = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M)
LAYERS = {name: layer for layer, row in enumerate(ROWS) for name in re.findall(r"`(\w+)`", row)}
ALGORITHMS = (
    "_solvers",
    "_linalg",
    "_statistics",
    "_sums",
    "_blocks",
    "_finish",
    "_gradient",
    "_resolvent",
    "_analysis",
)


def parts(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


def imported(path):
    """The top-level modules of the package that the file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            target = [*parts(path)[: -node.level], *filter(None, (node.module or "").split("."))]
            yield from target[:1] or [alias.name for alias in node.names]


def name(path):
    return "/".join(parts(path))


@pytest.mark.parametrize("path", MODULES, ids=name)
def test_imports_point_one_way(path):
    own = parts(path)[0]
    assert {
        other for other in imported(path) if other != own and LAYERS[other] >= LAYERS[own]
    } == set()


def test_the_table_lists_the_modules_that_exist():
    assert set(LAYERS) == {parts(path)[0] for path in MODULES}


@pytest.mark.parametrize(
    "path", [path for path in MODULES if parts(path)[0] in ALGORITHMS], ids=name
)
def test_algorithms_name_no_array_library(path):
    imports = r"^\s*(?:import|from) (?:torch|cupy|jax|scipy|dask)"
    pattern = imports + r"|\.library\b|is_(?:torch|cupy|jax|numpy)_"
    assert re.findall(pattern, path.read_text("utf-8"), re.M) == []

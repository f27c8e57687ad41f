"""Imports point one way. docs/internals/architecture.md has the table."""

import ast
from pathlib import Path

import pytest

import kvpass

PACKAGE = Path(kvpass.__file__).parent
# A layer may import those in the rows below its own.
ORDER = [
    {"__main__"},
    {"cli"},
    {"serve"},
    {"__init__"},
    {"quality", "quantizing"},
    {"loading"},
    {"api"},
    {"hf"},
    {"compiler", "reporting", "text"},
    {"runtime", "passes"},
    {"weights", "options"},
    {"kernels"},
    {"upstream"},
    {"system"},
    {"errors"},
]
ROW = {layer: row for row, layers in enumerate(ORDER) for layer in layers}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")


@pytest.fixture(scope="module")
def imports():
    """Each file's layer, its name, and the parts of a name that it imports."""
    files = {path: path.relative_to(PACKAGE).with_suffix("") for path in PACKAGE.rglob("*.py")}
    return [(own.parts[0], str(own), name) for path, own in files.items() for name in imports_of(path)]


def test_each_layer_imports_only_those_below_it(imports):
    own = [
        (layer, file, (name[1:] or ["__init__"])[0]) for layer, file, name in imports if name[0] == "kvpass"
    ]
    assert not [(file, used) for layer, file, used in own if used != layer and ROW[used] <= ROW[layer]]


def test_the_top_has_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_kernels_know_nothing_of_transformers(imports):
    assert not [
        file for layer, file, name in imports if layer == "kernels" and "transformers" in "".join(name[:2])
    ]


def test_a_librarys_private_names_are_imported_in_one_module(imports):
    private = [
        (file, name) for _, file, name in imports if any(part[0] == "_" and part[1] != "_" for part in name)
    ]
    assert private
    assert not [(file, name) for file, name in private if file != f"upstream/{name[0]}_private"]

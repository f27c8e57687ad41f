"""Imports point one way. docs/architecture.md has the table."""

import ast
from pathlib import Path

import pytest

import kvpass

PACKAGE = Path(kvpass.__file__).parent
FOR_ALL = {
    "errors",
    "sizes",
    "home",
    "debug",
    "forks",
    "torch_private",
    "transformers_private",
    "accelerate_private",
}
TOP = {path.stem for path in PACKAGE.glob("*.py")}
ALL_BELOW = TOP | {"self_check", "capture", "runtime", "standalone", "passes", "weights", "kernels"}
MAY_IMPORT = {
    "cli": ALL_BELOW | {"serve"},
    "serve": ALL_BELOW,
    "self_check": {"capture", "runtime", "passes", "weights", "kernels"},
    "capture": {"passes", "weights", "kernels"},
    "runtime": {"weights", "kernels"},
    "standalone": {"kernels", "options"},
    "passes": {"weights", "kernels"},
    "weights": {"kernels"},
    "kernels": set(),
    "__main__": {"cli"},
    "options": {"kernels"},
} | dict.fromkeys(FOR_ALL, frozenset())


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
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= MAY_IMPORT.keys()
    assert not [
        (file, name)
        for layer, file, name in imports
        if name[0] == "kvpass"
        and (name[1:] or ["__init__"])[0] not in {layer, *FOR_ALL, *MAY_IMPORT.get(layer, ALL_BELOW)}
    ]


def test_kernels_know_nothing_of_transformers(imports):
    assert not [
        file for layer, file, name in imports if layer == "kernels" and "transformers" in "".join(name[:2])
    ]


def test_a_librarys_private_names_are_imported_in_one_module(imports):
    private = [
        (layer, name) for layer, _, name in imports if any(part[0] == "_" and part[1] != "_" for part in name)
    ]
    assert private
    assert not [(layer, name) for layer, name in private if layer != f"{name[0]}_private"]

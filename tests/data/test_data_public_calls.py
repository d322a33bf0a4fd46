"""mpicoll.data has to work with any Group, so it keeps to what Group and Work make public."""

import ast
from pathlib import Path

import pytest

import mpicoll.data

SOURCES = [path.read_text() for path in Path(mpicoll.data.__file__).parent.glob("*.py")]
BELOW_GROUP = ("mpicoll._engine", "mpicoll._groups", "mpicoll._faults", "mpicoll._calls")
OF_PYTHON = {"_asdict", "_fields", "_replace", "_exit"}


def nodes(source):
    return list(ast.walk(ast.parse(source)))


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


HOOKS = {name for kind in (mpicoll.Group, mpicoll.Work) for name in dir(kind)}
DEFINED = OF_PYTHON | {
    getattr(node, "attr", None) or getattr(node, "name", None) or getattr(node, "id", None)
    for source in SOURCES
    for node in nodes(source)
    if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store)
}


def private_uses(source):
    """Imports from below Group, and private names of other objects that could be a group's."""
    for node in nodes(source):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(BELOW_GROUP):
            yield node.module
        elif isinstance(node, ast.Attribute) and not is_own(node):
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and (node.attr in HOOKS or node.attr not in DEFINED):
                yield node.attr


def test_the_loader_uses_only_public_calls():
    assert [name for source in SOURCES for name in private_uses(source)] == []


@pytest.mark.parametrize(
    "source",
    [
        "work._keep_quiet()",
        "self._group._cause()",
        "group._engine",
        "from mpicoll._engine import x",
    ],
)
def test_a_private_call_is_found(source):
    assert list(private_uses(source))

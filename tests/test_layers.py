import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import mpicoll

PACKAGE = Path(mpicoll.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}

# From the bottom. Each imports only itself and those before it. The empty name is the package.
LAYERS = [
    *("errors", "_clock", "_settings", "_tables", "_weak", "_launch", "_engine", "_arrays"),
    *("_trace", "_faults", "_gpu", "_calls", "work", "grid", "group", "_groups", ""),
    *("data", "mpi4py", "testing", "torch", "notebook", "_cli", "__main__"),
]


def imported_by(source):
    """Also inside functions, and for type checking alone."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found = [name if name in MODULES else node.module for name in names]
        else:
            found = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in found if name.partition(".")[0] == "mpicoll")


def upward_imports(module, source):
    def level(name):
        return LAYERS.index([*name.split("."), ""][1])

    return [name for name in imported_by(source) if level(name) > level(module)]


def test_imports_point_down():
    found = {name: upward_imports(name, path.read_text()) for name, path in MODULES.items()}
    assert {name: upward for name, upward in found.items() if upward} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from mpicoll.group import Group",
        "import mpicoll.data",
        "if x: from mpicoll import init",
    ],
)
def test_an_upward_import_is_found(source):
    assert upward_imports("mpicoll._calls.fixed", source)


def test_imports_have_no_cycle():
    graph = {name: set(imported_by(path.read_text())) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_engines_core_knows_nothing_of_python():
    sources = list(PACKAGE.glob("_engine/core/*.[ch]"))
    assert sources
    assert not [p for p in sources if "Python.h" in p.read_text() or "binding" in p.read_text()]


def test_the_root_has_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


@pytest.mark.parametrize("kind", [mpicoll.Group, mpicoll.Grid, mpicoll.Work, mpicoll.Managed])
def test_every_public_method_has_a_docstring(kind):
    public = [name for name in dir(kind) if not name.startswith("_")]
    assert public and [name for name in public if not inspect.getdoc(getattr(kind, name))] == []


def test_an_array_in_gives_an_array_out(tmp_path):
    pytest.importorskip("mypy", reason="`make lint` installs mypy")
    program = tmp_path / "program.py"
    program.write_text(
        "from typing import Any\n"
        "from typing_extensions import assert_type\n"
        "import numpy as np, numpy.typing as npt, mpicoll\n"
        "Array = npt.NDArray[np.float32]\n"
        "def use(world: mpicoll.Group, x: Array) -> None:\n"
        "    assert_type(world.allreduce(x), Array)\n"
        "    assert_type(world.iallgather(x).wait(), Array)\n"
        "    assert_type(world.gather(x), Array | None)\n"
        "    assert_type(world.allgatherv(x), Array)\n"
        "    assert_type(world.alltoallv([x, x]), list[Array])\n"
        "    assert_type(world.redistribute(x, 0, 1), Array)\n"
        "    assert_type(world.exchange(x, [0]), Array)\n"
        "    assert_type(world.recv(0, out=x), Array)\n"
        "    assert_type(mpicoll.wait_all([world.iscan(x)]), list[Array])\n"
        "    assert_type(world.allreduce(0.5), Any)\n"
        "    assert_type(world.broadcast(), Any)\n"
        "    world.allreduce([1, 2], out=x)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    checked = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout

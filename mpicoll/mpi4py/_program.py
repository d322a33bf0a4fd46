"""Runs a program as Python would, and checks MPI.COMM_WORLD from the moment that it is imported.

Python runs this file by its path. Until the program imports mpi4py.MPI, it loads nothing of
mpicoll, NumPy or mpi4py, so all that the program sets beforehand takes effect.
"""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import (
    BuiltinImporter,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)
from pkgutil import get_importer
from types import ModuleType
from typing import Any, NoReturn

_USAGE = "usage: python -m mpicoll.mpi4py (script.py | -m module | -c command) [args ...]"
_HOOKS = "mpicoll.mpi4py._hooks"


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "mpicoll":  # which may have been found through the working directory
            return PathFinder.find_spec(name, [__file__.rsplit(os.sep, 3)[0]])
        if name != "mpi4py.MPI":
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        specs = (other.find_spec(name, path) for other in others)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_check(module: ModuleType) -> None:
                execute(module)
                import_module(_HOOKS).check_world()

            spec.loader.exec_module = execute_and_check
        return spec  # type: ignore[no-any-return]


def _refuse(problem: str) -> NoReturn:
    print(f"{_USAGE}\nmpicoll.mpi4py: error: {problem}", file=sys.stderr)
    sys.exit(2)


def _put_first_on_path(folder: str, *, is_needed: bool = False) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif is_needed:
        sys.path.insert(0, folder)


def _run(main: ModuleType, first: str, *rest: str) -> None:
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # as `python -m` does
    if first in ("-m", "-c"):
        sys.argv[:] = [first, *rest[1:]]
        _put_first_on_path(os.getcwd() if first == "-m" else "")
        if first == "-m":
            run_module(rest[0])
        else:
            exec(compile(rest[0], "<string>", "exec", dont_inherit=True), vars(main))
        return
    sys.argv[:] = [first, *rest]
    path = os.path.join(os.getcwd(), first)
    if get_importer(path) is not None:  # a folder or a zip file
        _put_first_on_path(path, is_needed=True)
        run_module("__main__", False)
        return
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    is_source = not path.endswith(".pyc")
    loader = (SourceFileLoader if is_source else SourcelessFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code: Any = (
        compile(loader.get_data(path), path, "exec", dont_inherit=True)
        if is_source
        else loader.get_code("__main__")
    )
    exec(code, vars(main))


def main() -> None:
    first, *rest = sys.argv[1:] or [""]
    if first in ("-h", "--help"):
        print(f"{_USAGE}\n\nRuns an mpi4py program, with the calls on MPI.COMM_WORLD checked.")
        return
    if not first or (first in ("-m", "-c") and not rest):
        _refuse("name a script, or a module after -m")
    if first not in ("-m", "-c") and not os.path.exists(first):
        _refuse(f"no such script: {first!r} (to run a module, put -m before its name)")
    sys.meta_path.insert(0, _Finder())
    if "mpi4py.MPI" in sys.modules:
        import_module(_HOOKS).check_world()
    program = sys.modules["__main__"] = ModuleType("__main__")
    vars(program).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    try:
        _run(program, first, *rest)
    except Exception as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        if _HOOKS in sys.modules:
            sys.modules[_HOOKS].end_job()
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Pickles a call for the engines, with the source that its tracebacks need."""

from __future__ import annotations

import io
import linecache
import marshal
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
from IPython.core.getipython import get_ipython

from mpicoll.errors import quote


class PickledCall(NamedTuple):
    call: bytes
    sources: dict[str, list[str]]  # the lines of the notebook's cells, by file name


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle alone drops the file names of functions."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, CodeType):
            return super().reducer_override(obj)
        shell = get_ipython()
        if cell := shell and shell.compile.format_code_name(obj.co_filename):
            name = f"<{cell[1]} of the notebook>"
            self.sources[name] = linecache.getlines(obj.co_filename)
            obj = _moved(obj, name)
        return marshal.loads, (marshal.dumps(obj),)  # The engines run this same Python.


def _moved(code: CodeType, file: str) -> CodeType:
    constants = (_moved(c, file) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(constants))


def pack(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> PickledCall:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((function, args, kwargs))
    except Exception as error:
        raise TypeError(
            "the function, something that it uses, or an argument cannot go to the engines "
            f"({quote(error)}). Make that object inside the function"
        ) from error
    return PickledCall(file.getvalue(), pickler.sources)

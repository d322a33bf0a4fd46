"""Spares a method that only hands its arguments on the Python frame: a third of a small call."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from mpicoll._engine._native import Frameless

F = TypeVar("F", bound=Callable[..., Any])


class _Recorder:
    def __getattr__(self, name: str) -> Callable[..., tuple[str, tuple[Any, ...]]]:
        return lambda *fields: (name, fields)


def frameless(method: F) -> F:
    """For a body that is one `return self.other(...)`, of constants and each parameter once.

    It is run once, here, to see where the parameters go.
    """
    code = method.__code__
    positional = code.co_argcount - 1
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    defaults = dict(zip(names[:positional][::-1], (method.__defaults__ or ())[::-1], strict=False))
    defaults |= method.__kwdefaults__ or {}
    marks = {name: object() for name in names}
    callee, passed = method(_Recorder(), **marks)
    places = [passed.index(mark) for mark in marks.values()]
    fields = list(passed)
    for name, place in zip(names, places, strict=True):
        fields[place] = defaults.get(name)
    required = sum(1 << index for index, name in enumerate(names) if name not in defaults)
    made = Frameless(method, callee, names, tuple(fields), bytes(places), positional, required)
    return cast(F, update_wrapper(made, method))

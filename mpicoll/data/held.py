"""Finds the random generators that stages hold, of which each fork would draw the same numbers."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from mpicoll.data.node import Node

_MOST_GENERATORS = 256
_MOST_MEMBERS = 2 * _MOST_GENERATORS  # of one container, which may be a whole data set
_MOST_OBJECTS = 50_000
_INERT = (str, bytes, int, float, type(None), range, np.ndarray, np.generic)


def held_generators(stages: Iterable[Node]) -> list[Any]:
    """Those in attributes, closures, defaults and the globals that the program's code names, the
    nearest first. The libraries' own global generators are left out."""
    torch = sys.modules.get("torch")
    kinds = (np.random.BitGenerator, np.random.RandomState, random.Random)
    kinds += (getattr(torch, "Generator", ()),)  # type: ignore[assignment]
    shared = [
        np.random.get_bit_generator(),  # type: ignore[attr-defined,unused-ignore]
        np.random.random.__self__,  # type: ignore[attr-defined]
        random.random.__self__,  # type: ignore[attr-defined]
        getattr(torch, "default_generator", None),
    ]
    seen = {id(value): value for value in shared}  # the values keep their ids from being reused
    pending: deque[Any] = deque()
    for stage in stages:
        pending += (type(stage), *(v for name, v in vars(stage).items() if name != "inputs"))
    found, room = [], _MOST_OBJECTS + len(pending)
    while pending and len(seen) < room:
        value = pending.popleft()
        if id(value) in seen or issubclass(type(value), _INERT):
            continue
        seen[id(value)] = value
        if not issubclass(type(value), kinds):
            pending += _members(value)
        elif not isinstance(value, random.SystemRandom):
            found.append(value)
    if len(found) > _MOST_GENERATORS:
        raise ValueError(
            f"the stages hold more than {_MOST_GENERATORS} random Generators, which the loader "
            "would have to seed. Share one, or make each where it is used, from its item"
        )
    return found


def _members(value: Any) -> Iterator[Any]:
    """Runs none of the value's own code."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        yield value.bit_generator
    elif kind is FunctionType:
        yield from _used_by(value)
    elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property, partial):
        names = ("__self__", "__func__", "fget", "func", "args", "keywords")
        yield from (getattr(value, name, None) for name in names)
    elif kind is GeneratorType:
        yield from list(value.gi_frame.f_locals.values()) if value.gi_frame else ()
    elif issubclass(kind, type):
        for base in value.__mro__:
            if _is_the_programs(base.__module__):
                yield from vars(base).values()
    elif kind is not ModuleType and not str(kind.__module__).startswith("mpicoll."):
        yield kind
        for container in (list, tuple, deque):
            if issubclass(kind, container):
                yield from list(islice(container.__iter__(value), _MOST_MEMBERS))
        if issubclass(kind, dict):
            yield from list(islice(dict.values(value), _MOST_MEMBERS))
        yield from _attributes(value)


def _attributes(value: object) -> Iterator[Any]:
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    ]
    for name in ("__dict__", *slots):
        try:
            yield object.__getattribute__(value, name)
        except AttributeError:
            continue


def _used_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))
    if _is_the_programs(function.__globals__.get("__name__")):
        names = list(dict.fromkeys(_names_in(function.__code__)))
        scopes = [function.__globals__]
        for scope in scopes:
            for value in [scope[name] for name in names if name in scope]:
                if type(value) is not ModuleType:
                    yield value
                elif _is_the_programs(value.__name__) and all(vars(value) is not s for s in scopes):
                    scopes.append(vars(value))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@cache
def _is_the_programs(module: str | None) -> bool:
    """Some libraries keep generators that must not be seeded, such as that of temporary names."""
    package = str(module).partition(".")[0]
    libraries = (*sys.stdlib_module_names, "mpicoll", "mpi4py", "numpy", "scipy", "torch")
    return package not in libraries

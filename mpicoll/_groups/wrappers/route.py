"""The wrappers that a call came through, so that its backward pass can take the same way."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import NamedTuple

from mpicoll._groups.wrappers.base import Wrapper
from mpicoll.group import Group


class Route(NamedTuple):
    group: Group
    wrappers: tuple[tuple[Wrapper, int], ...]  # from the inside, each with its child's index

    @property
    def branch(self) -> str:
        return "".join(f" of groups[{index}]" for _, index in self.wrappers if index)

    def outermost(self) -> Group | None:
        group = self.group
        for wrapper, index in self.wrappers:
            if wrapper._children[index] is not group:
                return None
            group = wrapper
        return group


def find_route(called: Callable[[], Group | None]) -> Route:
    """Reads them off the stack, up to the program's own code. Else every call would pay for it."""
    group = outermost = called()
    assert group is not None
    wrappers, frame = [], inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mpicoll."):
        if frame.f_code.co_name in ("_run", "_submit"):
            wrapper = frame.f_locals.get("self")
            if isinstance(wrapper, Wrapper) and outermost in wrapper._children:
                wrappers.append((wrapper, wrapper._children.index(outermost)))
                outermost = wrapper
        frame = frame.f_back
    return Route(group, tuple(wrappers))

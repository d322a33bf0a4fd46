"""The names under which this process can look its groups up."""

from __future__ import annotations

from typing import Any

WORLD = "world"

_groups: dict[str, Any] = {}


def checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string; got {name!r}")
    if not name:
        raise ValueError("name cannot be empty. Pass another, or leave it away")
    return name


def is_free(name: str) -> bool:
    """A broken group keeps its name only until another wants it."""
    return name != WORLD and (name not in _groups or _groups[name]._has_ended())


def checked_free(name: object) -> str:
    name = checked(name)
    if not is_free(name):
        remedy = "Choose another" if name == WORLD else "Choose another, or close() that group"
        raise ValueError(f"the name {name!r} is taken. {remedy}")
    return name


def register(group: Any) -> None:
    _groups[group.name] = group


def hand_over(old: Any, new: Any) -> None:
    if find(old.name) is old:
        _groups[old.name] = new


def release(group: Any) -> None:
    if find(group.name) is group:
        del _groups[group.name]


def find(name: str) -> Any:
    return _groups.get(name)


def known() -> list[str]:
    return sorted(_groups)

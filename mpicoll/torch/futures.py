"""Tells a work when Python waits for its future, or gives it a callback.

A subclass of Future would not do: C++ callers, such as DDP, see an error only in a future that
`then` has made, and that is always of torch's own class.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from threading import RLock
from typing import Any, Protocol

import torch

from mpicoll.torch.compiling import untraced


class Owner(Protocol):
    def expect_wait(self) -> None: ...
    def expect_callback(self) -> None: ...


# By the id of its future, and of those that are made from that. They are held until it has ended.
_owners: dict[int, Owner] = {}
_followed: dict[Owner, list[Any]] = {}
_lock = RLock()


def follow(future: Any, owner: Owner) -> None:
    _followed[owner] = [future]
    _owners[id(future)] = owner


def forget(owner: Owner) -> None:
    with _lock:
        followed = _followed.pop(owner, ())
        for future in followed:
            _owners.pop(id(future), None)


def _announced(original: Callable[..., Any], *, is_wait: bool = False) -> Callable[..., Any]:
    @untraced
    @wraps(original)
    def announce(subject: Any, *arguments: Any) -> Any:
        futures = subject if isinstance(subject, (list, tuple)) else [subject]
        owners = [owner for future in futures if (owner := _owners.get(id(future))) is not None]
        for owner in owners:
            owner.expect_wait() if is_wait else owner.expect_callback()
        result = original(subject, *arguments)
        if owners and not is_wait and result is not None:
            with _lock:
                if (followed := _followed.get(owners[-1])) is not None:
                    followed.append(result)
                    _owners[id(result)] = owners[-1]
        return result

    return announce


@cache
def watch() -> None:
    future = torch._C.Future
    future.wait = _announced(future.wait, is_wait=True)
    future.then = _announced(future.then)
    future.add_done_callback = _announced(future.add_done_callback)
    torch._C._collect_all = _announced(torch._C._collect_all)

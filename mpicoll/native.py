"""The native module, which is optional: whatever uses it has a slower way in Python."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any


@cache
def native_module() -> Any:
    """None if it was not built."""
    try:
        return import_module("mpicoll.transports.shm._native")
    except ImportError:
        return None

"""The native module, which is optional: whatever uses it has a slower way in Python."""

from __future__ import annotations

import os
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


def how_to_build() -> str:
    """`pip install .` leaves the checkout unbuilt, and a program that lies in it imports that."""
    root = os.path.dirname(os.path.dirname(__file__))
    if os.path.isfile(os.path.join(root, "setup.py")):
        return (
            f"These are the sources in {root}: keep your program in another folder, or run "
            "`pip install -e .` there with a C compiler at hand"
        )
    return "Reinstall mpicoll with a C compiler at hand"

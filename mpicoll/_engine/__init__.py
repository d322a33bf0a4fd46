"""The native engine, which moves data and waits. docs/architecture.md describes it."""

import os
from importlib.util import find_spec

if find_spec("mpicoll._engine._native") is None:
    _root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    # `pip install .` leaves the checkout unbuilt, and a program that lies in it imports that.
    _remedy = (
        f"These are the sources in {_root}: keep your program in another folder, or run "
        "`pip install -e .` there"
        if os.path.isfile(os.path.join(_root, "setup.py"))
        else "Reinstall mpicoll"
    )
    raise ImportError(f"mpicoll's native module is not built for this Python. {_remedy}.")

"""The variables in which torchrun tells a process its place, from those of MPI's launchers.

    python torch_variables.py PROGRAM...

runs a rank that has them from its start.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

if __name__ == "__main__":  # The package's own imports would slow the start of every rank.
    sys.modules["mpicoll"] = package = type(sys)("mpicoll")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]

from mpicoll._launch import variables

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # in the order of a Place
WRAPPER = (sys.executable, "-I", "-S", "-B", __file__)

# Other processes inherit the variables. This tells them from those of torchrun or of the user.
_GIVEN = "MPICOLL_GIVEN_PLACE"


def given(env: Mapping[str, str]) -> set[str]:
    """Those that were set here, for this process or for one above it."""
    values = env.get(_GIVEN, "").split(",")
    return {name for name, value in zip(NAMES, values, strict=False) if env.get(name) == value}


def give(place: variables.Place, *, kept: set[str] | None = None) -> None:
    values = {name: str(value) for name, value in zip(NAMES, place, strict=True)}
    values = {name: value for name, value in values.items() if name not in (kept or ())}
    os.environ.update(values, **{_GIVEN: ",".join(values.get(name, "") for name in NAMES)})


if __name__ == "__main__":
    give(variables.place(os.environ))
    os.execv(sys.argv[1], sys.argv[1:])

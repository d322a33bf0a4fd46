"""The client that Intel MPI is told to load to reach its launcher. If none answers, it crashes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_PROTOCOL, _LIBRARY = "I_MPI_PMI", "I_MPI_PMI_LIBRARY"
_SET_BY_SERVER = {"pmix": "PMIX_RANK", "pmi2": "PMI_RANK"}


def client(env: Mapping[str, str]) -> str | None:
    """The plugin of srun's that it needs. None if there is no client, or one that needs none."""
    library = Path(env.get(_LIBRARY, ""))
    with suppress(OSError):
        if b"PMIx_Init" in library.read_bytes():  # PMIx 3 has a libpmi2.so of its own.
            return "pmix"
    named = env.get(_PROTOCOL, "") + library.name
    return next((plugin for plugin in _SET_BY_SERVER if plugin in named), None)


def unserved_client(env: Mapping[str, str]) -> str | None:
    if "MPI_LOCALRANKID" in env:  # Under Hydra it loads none.
        return None
    plugin = client(env)
    return None if plugin is None or _SET_BY_SERVER[plugin] in env else plugin


@contextmanager
def without_unserved_client() -> Iterator[None]:
    """For a world of one. A job that the program starts later may need the variables again."""
    names = (_PROTOCOL, _LIBRARY) if unserved_client(os.environ) else ()
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)

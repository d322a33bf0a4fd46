"""The options of `init` and `from_mpi`, and the environment variables behind them."""

from __future__ import annotations

import enum
import math
import numbers
import operator
import os
from typing import Any, Final

TRANSPORTS = ("auto", "shm", "mpi", "nccl")
EXCEPTION_POLICIES = ("abort", "leave")


class Default(enum.Enum):
    """Stands for an option that was not given, where None has a meaning of its own."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "<default>"


DEFAULT: Final = Default.DEFAULT


def checked_timeout(seconds: object, name: str = "timeout") -> float | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None; got {seconds!r}")
    if not float(seconds) > 0:
        raise ValueError(f"{name} must be above 0 seconds, or None for no limit; got {seconds!r}")
    return None if math.isinf(seconds) else float(seconds)


def checked_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if (count := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}; got {count}")
    return count


def checked_choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def _seconds_from(variable: str, default: float) -> float | None:
    text = os.environ.get(variable, "").strip()
    if text.lower() == "none":
        return None
    try:
        seconds = float(text or default)
    except ValueError:
        raise ValueError(f"{variable} must be a number of seconds or none; got {text!r}") from None
    return checked_timeout(seconds, variable)


def timeout(given: float | Default | None) -> float | None:
    return _seconds_from("MPICOLL_TIMEOUT", 1800) if given is DEFAULT else checked_timeout(given)


def transport(given: str | Default) -> str:
    if given is not DEFAULT:
        return checked_choice(given, "transport", TRANSPORTS)
    named = os.environ.get("MPICOLL_TRANSPORT", "").strip().lower() or "auto"
    return checked_choice(named, "MPICOLL_TRANSPORT", TRANSPORTS)


def _switch(name: str) -> bool | None:
    text = os.environ.get(name, "").strip()
    return checked_choice(text, name, ("0", "1")) == "1" if text else None


def cuda_aware_mpi() -> bool:
    """Only on request: an MPI that says that it takes device pointers may still crash on them."""
    return _switch("MPICOLL_CUDA_AWARE_MPI") is True


def single_copy() -> bool:
    return _switch("MPICOLL_SINGLE_COPY") is not False


def shm_folder() -> str:
    return os.environ.get("MPICOLL_SHM_DIR") or "/dev/shm"


def checked_device(index: object) -> int | None:
    if index is None:
        return None
    if isinstance(index, bool) or not isinstance(index, numbers.Integral):
        raise TypeError(f"device must be the index of a GPU, or None; got {index!r}")
    if int(index) < 0:
        raise ValueError(f"device must be the index of a GPU, from 0; got {index}")
    return int(index)


def trace_folder() -> str | None:
    return os.environ.get("MPICOLL_TRACE") or None


def warn_after() -> float:
    return _seconds_from("MPICOLL_WARN_AFTER", 60) or math.inf


def exit_timeout() -> float:
    return _seconds_from("MPICOLL_EXIT_TIMEOUT", 10) or math.inf

"""What the graph functions and the loader need to know of a stage."""

from __future__ import annotations

import enum
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.random import Generator, default_rng


def derive_seed(*parts: object) -> int:
    """64 bits that are the same in every process, and unrelated for different parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Role(enum.Enum):
    """What a built-in stage does to the positions of its items."""

    SOURCE, PASS, MAP, BATCH, SHUFFLE, SHARD, DISPATCH, FULLSYNC = range(8)


def role_of(stage: Node) -> Role | None:
    """A subclass has none, since it may do anything."""
    role: Role | None = vars(type(stage)).get("_role")
    return Role.PASS if role is Role.SOURCE and stage.inputs else role


@dataclass(frozen=True)
class Context:
    """Where and when one copy of a stage runs."""

    seed: int = 0
    """Differs by stage and epoch. Also by rank and worker, unless a `shard` is downstream."""
    epoch: int = 0
    rank: int = 0
    ranks: int = 1
    worker: int | None = None
    """None in the rank's main process."""
    workers: int = 1
    """How many shares a rank has: its workers, or 1."""
    _unread: int = field(default=0, repr=False)  # leading outputs that a resumed epoch discards
    _span: int = field(default=1, repr=False)  # a rank's share has this many items in a row

    @cached_property
    def rng(self) -> Generator:
        """A NumPy generator started from `seed`."""
        return default_rng(self.seed)


class Node(ABC):
    inputs: Sequence[Node] = ()
    """The stages that this one reads."""
    _is_dispatch = False

    @abstractmethod
    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterable[Any]:
        """One epoch's items, given an iterator for each input.

        To resume exactly, they must depend only on the inputs and on the context.
        """

    def is_replicable(self) -> bool:
        """False keeps this stage, and all that is downstream, in the rank's main process."""
        return True

    def describe(self) -> str:
        """Shown by `explain`, and compared when a state is loaded: name the settings here."""
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def _begin_epoch(self) -> None:  # noqa: B027
        """Called in the main process, wherever the stage runs."""

    def _unread_inputs(self, unread: int) -> int:
        """How many leading inputs need no value, if that many leading outputs need none."""
        return 0

"""What a caller asks of a group that is derived from another."""

from __future__ import annotations

import numbers
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from mpicoll._calls import names
from mpicoll._engine.call import Kind, checked_rank
from mpicoll.errors import name_ranks, quote


class Recipe(NamedTuple):
    """The arguments of split, split_by_node or dup, unchecked; or of subgroup, with its ranks
    checked and this rank among them."""

    kind: Kind
    name: Any = None
    color: Any = 0
    key: Any = None
    ranks: tuple[int, ...] = ()

    def check(self) -> None:
        if self.key is not None and (
            not isinstance(self.key, numbers.Real) or self.key != self.key
        ):
            raise TypeError(f"key must be a number, which orders the new ranks; got {self.key!r}")
        try:
            is_comparable = pickle.loads(pickle.dumps(self.color)) in {self.color}
        except Exception as error:
            raise TypeError(
                f"color must be an integer, a string, a tuple of those or None ({quote(error)})"
            ) from error
        if not is_comparable:
            raise ValueError(f"color {self.color!r} equals no other. Pass an integer or a string")
        if self.name is not None and self.color is not None:
            names.checked_free(self.name)

    def title(self, parent: str) -> str:
        """The new group's name, or else one for its messages."""
        if self.name is not None:
            return str(self.name)
        detail = f"({self.color})" if self.kind is Kind.SPLIT else ""
        if self.kind is Kind.SUBGROUP:
            detail = f"({name_ranks(self.ranks)})"
        return f"{parent}.{self.kind}{detail}"


def is_undefined(color: object) -> bool:
    """Whether it is MPI.UNDEFINED, which only a program that has loaded MPI can mean."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(color, numbers.Integral) and color == mpi.UNDEFINED


def checked_ranks(ranks: object, size: int, name: str = "ranks") -> tuple[int, ...]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, (str, bytes, Set, Mapping)):
        raise TypeError(f"{name} must be a list of ranks, in their new order; got {ranks!r}")
    members = tuple(checked_rank(rank, f"each of {name}", size) for rank in ranks)
    if not members:
        raise ValueError(f"{name} is empty. A group needs at least one rank")
    if repeated := [rank for rank, count in Counter(members).items() if count > 1]:
        raise ValueError(f"{name} repeats {name_ranks(repeated)}. List each rank once")
    return members

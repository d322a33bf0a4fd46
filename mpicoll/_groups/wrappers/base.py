"""What all wrappers share: passing everything on to their children."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from mpicoll._calls import names
from mpicoll._calls.recipe import Recipe
from mpicoll._faults.cause import Cause
from mpicoll._trace.history import CallRecord
from mpicoll.group import Group
from mpicoll.work import Work

if TYPE_CHECKING:
    from mpi4py import MPI


def checked_group(value: object, name: str = "group") -> Group:
    if not isinstance(value, Group):
        raise TypeError(f"{name} must be a Group, such as mpicoll.init(); got {value!r}")
    return value


def make_from_each(groups: Sequence[Group], make: Callable[[Group], Group | None]) -> list[Group]:
    """The groups that `make` gives. If it fails, those made so far are closed."""
    made: dict[Group, Group] = {}
    with ExitStack() as undo:
        for group in dict.fromkeys(groups):  # one that is listed twice cannot shrink twice
            if (new := make(group)) is not None:
                undo.callback(new.close)
                made[group] = new
        undo.pop_all()
    return [made[group] for group in groups if group in made]


class Wrapper(Group):
    """Calls go to the first child, and are read from it; settings and endings go to all."""

    def __init__(self, children: Sequence[Group]) -> None:
        self._adopt(children)

    def _adopt(self, children: Sequence[Group]) -> None:
        self._children = tuple(children)
        first = self._first = children[0]
        self.name, self.rank, self.size = first.name, first.rank, first.size
        self.local_rank, self.local_size = first.local_rank, first.local_size
        self.world_ranks, self.transport = first.world_ranks, first.transport

    @abstractmethod
    def _wrap(self, children: Sequence[Group]) -> Group:
        """A wrapper like this one, around groups that were made from its children."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._children))})"

    @property
    def device(self) -> int | None:
        return self._first.device

    @property
    def gpu_transport(self) -> str | None:
        return next(filter(None, (child.gpu_transport for child in self._children)), None)

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        return self._first.mpi_comm

    @property
    def timeout(self) -> float | None:
        return self._first.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        for child in self._children:
            child.timeout = seconds

    @property
    def label(self) -> str:
        return self._first.label

    @label.setter
    def label(self, text: str) -> None:
        for child in self._children:
            child.label = text

    @property
    def _milestone(self) -> int:
        return max(child._milestone for child in self._children)

    @_milestone.setter
    def _milestone(self, value: int) -> None:
        for child in self._children:
            child._milestone = value

    @property
    def _is_ahead(self) -> bool:
        return any(child._is_ahead for child in self._children)

    @_is_ahead.setter
    def _is_ahead(self, value: bool) -> None:
        for child in self._children:
            child._is_ahead = value

    def history(self) -> list[CallRecord]:
        return self._first.history()

    def _submit(self, *call: Any) -> Work:
        return self._first._submit(*call)

    def _run(self, *call: Any) -> Any:
        return self._first._run(*call)

    def _derive(self, recipe: Recipe) -> Group | None:
        derived = make_from_each(self._children, lambda child: child._derive(recipe))
        return self._wrap(derived) if derived else None

    def _shrink(self) -> Group:
        return self._wrap(make_from_each(self._children, lambda child: child._shrink()))

    def _has_ended(self) -> bool:
        return any(child._has_ended() for child in self._children)

    def _is_usable(self) -> bool:
        return all(child._is_usable() for child in self._children)

    def _cause(self) -> Cause | None:
        return next(filter(None, (child._cause() for child in self._children)), None)

    def _break(self, cause: Cause) -> None:
        for child in self._children:
            child._break(cause)

    def close(self) -> None:
        for child in self._children:
            child.close()
        names.release(self)

    def abort(self) -> None:
        for child in self._children:
            child.abort()

    def _leave(self, error: BaseException) -> None:
        for child in self._children:
            child._leave(error)

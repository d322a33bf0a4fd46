"""An array's blocks, one on each rank of a group."""

# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Protocol

from mpicoll._calls.grid_layout import Halo, Layout, checked_integer, halo_if_valid
from mpicoll._engine.call import FILL_HALO, Kind
from mpicoll.work import Work


class _Group(Protocol):
    name: str
    rank: int
    size: int
    _run: Callable[..., Any]
    _submit: Callable[..., Work]

    def split(self, color: Hashable) -> Any: ...


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    class _Array(Protocol):
        def __dlpack_device__(self) -> Any: ...

    A = TypeVar("A", bound=_Array, default=Any)
    G = TypeVar("G", bound=_Group, default=Any)
else:
    from typing import TypeVar

    G = TypeVar("G")

Widths = int | Sequence[int]


class Grid(Generic[G]):
    """Made by `Group.grid`. Its calls are collectives of that group, and take their turn there.

    Below, W is the grid's shape, B this rank's block with `halo` ghost cells on both sides of each
    axis, and S any further axes. `halo` is a width, or one for each axis. Ranks agree on the grid
    and `halo` in every call.
    """

    def __init__(self, group: G, shape: Any, dims: Any, periodic: Any) -> None:
        group._run(Kind.GRID, (shape, dims, periodic))
        self._group, self._rank = group, group.rank
        self._layout = Layout.checked(shape, dims, periodic, group.size)
        self._halos: dict[int | tuple[int, ...], Halo] = {}
        self._lines: dict[int, Any] = {}

    def __repr__(self) -> str:
        where = f"at {self.coords} of {self.dims} ranks of {self._group.name!r}"
        return f"<Grid {self.shape}: {where}, periodic {self.periodic}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole array."""
        return self._layout.shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The number of ranks along each axis. They lie on the grid in C order."""
        return self._layout.dims

    @property
    def periodic(self) -> tuple[bool, ...]:
        """For each axis, whether its ends are joined."""
        return self._layout.periodic

    @property
    def coords(self) -> tuple[int, ...]:
        """This rank's place along each axis."""
        return self._layout.coords_of(self._rank)

    @property
    def block(self) -> tuple[slice, ...]:
        """This rank's slices of the whole, as `np.array_split` cuts each axis."""
        return self._layout.block_of(self._rank)

    def neighbor(self, axis: int, step: int) -> int | None:
        """The rank `step` places further along `axis`; None beyond an edge that is not periodic."""
        axis, coords = self._layout.checked_axis(axis), list(self.coords)
        place = coords[axis] + checked_integer(step, "step")
        coords[axis] = place % self.dims[axis]
        return (
            self._layout.rank_at(coords) if self.periodic[axis] or place == coords[axis] else None
        )

    def along(self, axis: int) -> G:
        """The group of the ranks whose `coords` differ from this one's only along `axis`.

        All ranks of the grid make it in their first call. Later ones only return it, unless it has
        been closed or broken.
        """
        known = None
        with suppress(TypeError, ValueError):  # which the call raises, once all have heard
            known = self._lines.get(self._layout.checked_axis(axis))
        if known is not None and not known._has_ended():
            return known
        self._group._run(Kind.GRID, (*self._layout, axis))
        axis = self._layout.checked_axis(axis)
        others = tuple(None if a == axis else coord for a, coord in enumerate(self.coords))
        self._lines[axis] = self._group.split(others)
        return self._lines[axis]

    def _halo(self, halo: Any) -> Halo:
        # 1.0 and True would find the entry of 1.
        if type(halo) is not int and not (type(halo) is tuple and {*map(type, halo)} == {int}):
            return halo_if_valid(self._layout, self._rank, halo)
        if (known := self._halos.get(halo)) is None:
            known = self._halos[halo] = halo_if_valid(self._layout, self._rank, halo)
        return known

    def _call(self, kind: Kind, x: Any, out: Any, root: int, halo: Widths) -> tuple[Any, ...]:
        return kind, x, out, None, root, Halo(None, self._layout, halo)

    def scatter(self, x: A | None = None, *, halo: Widths = 0, root: int = 0, out: Any = None) -> A:
        """(*W, *S) on the root -> (*B, *S), with ghost cells of zero. Elsewhere `x` is not read.

        Ranks agree on root. Each `out` has to fit its block.
        """
        return self._group._run(*self._call(Kind.GRID_SCATTER, x, out, root, halo))

    def gather(self, x: A, *, halo: Widths = 0, root: int = 0, out: Any = None) -> A | None:
        """(*B, *S) -> (*W, *S) on the root, None elsewhere. Ghost cells are left out.

        Ranks agree on root, and those with cells on dtype and S.
        """
        return self._group._run(*self._call(Kind.GRID_GATHER, x, out, root, halo))

    def allgather(self, x: A, *, halo: Widths = 0, out: Any = None) -> A:
        """(*B, *S) -> (*W, *S). Ghost cells are left out.

        Ranks that have cells agree on dtype and S.
        """
        return self._group._run(*self._call(Kind.GRID_ALLGATHER, x, out, 0, halo))

    def fill_halo(self, x: A, halo: Widths = 1) -> A:
        """Fills the ghost cells of (*B, *S) in place, corners too, and returns `x`.

        Those beyond an edge that is not periodic stay as they are. It waits only for neighbours,
        which agree on dtype and S. `halo` may be as wide as the narrowest block that has cells.
        """
        return self._group._run(FILL_HALO, x, x, None, 0, self._halo(halo))

    def iscatter(
        self, x: A | None = None, *, halo: Widths = 0, root: int = 0, out: Any = None
    ) -> Work[A]:
        """As `scatter`, but it returns at once. Leave the input and `out` alone until it ends."""
        return self._group._submit(*self._call(Kind.GRID_SCATTER, x, out, root, halo))

    def igather(self, x: A, *, halo: Widths = 0, root: int = 0, out: Any = None) -> Work[A | None]:
        """As `gather`, but it returns at once. Leave the input and `out` alone until it ends."""
        return self._group._submit(*self._call(Kind.GRID_GATHER, x, out, root, halo))

    def iallgather(self, x: A, *, halo: Widths = 0, out: Any = None) -> Work[A]:
        """As `allgather`, but it returns at once. Leave the input and `out` alone until it ends."""
        return self._group._submit(*self._call(Kind.GRID_ALLGATHER, x, out, 0, halo))

    def ifill_halo(self, x: A, halo: Widths = 1) -> Work[A]:
        """As `fill_halo`, but it returns at once.

        Until it ends, leave the ghost cells alone, and write to none within `halo` of them.
        """
        return self._group._submit(FILL_HALO, x, x, None, 0, self._halo(halo))

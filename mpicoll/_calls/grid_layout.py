"""The arithmetic of a grid: which block each rank has, and which cells fill whose halo."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import chain, product
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.dtypes import digest

MOST_AXES = 6  # a rank has up to 3 ** axes neighbours
_LONGEST = 1 << 60

Ints = tuple[int, ...]
Box = tuple[slice, ...]


def lengths_of(box: Box) -> Ints:
    return tuple(part.stop - part.start for part in box)


def cells_in(boxes: Sequence[Box]) -> int:
    return sum(prod(lengths_of(box)) for box in boxes)


def checked_integer(value: Any, name: str) -> int:
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    return operator.index(value)


def _listed(value: Any) -> list[Any] | None:
    is_list = isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0
    return list(value) if is_list else None


def _by_axis(value: Any, name: str, axes: int) -> list[Any]:
    """One value stands for every axis."""
    if (values := _listed(value)) is None:
        return [value] * axes
    if len(values) != axes:
        raise ValueError(f"{name} must have one entry for each of {axes} axes; got {value!r}")
    return values


def _counts(value: Any, name: str, axes: int) -> Ints:
    counts = tuple(checked_integer(v, f"each of {name}") for v in _by_axis(value, name, axes))
    if not all(0 <= count <= _LONGEST for count in counts):
        raise ValueError(f"each of {name} must be from 0 to 2**60; got {value!r}")
    return counts


def _factorings(size: int, dims: Ints) -> Iterator[Ints]:
    if len(dims) == 1:
        yield from [(size,)] if dims[0] in (0, size) else ()
        return
    small = [factor for factor in range(1, isqrt(size) + 1) if size % factor == 0]
    for first in {*small, *(size // factor for factor in small)}:
        if dims[0] in (0, first):
            yield from ((first, *rest) for rest in _factorings(size // first, dims[1:]))


@lru_cache(maxsize=64)
def _best_dims(shape: Ints, dims: Ints, size: int) -> Ints:
    """The fewest empty blocks, and then the least surface. Earlier axes win a tie."""

    def merit(candidate: Ints) -> tuple[int, Fraction, Ints]:
        lengths = [max(length, 1) for length in shape]
        surface = sum(map(Fraction, candidate, lengths), Fraction())
        return prod(map(min, candidate, lengths)), -surface, candidate

    if not (best := max(_factorings(size, dims), key=merit, default=None)):
        raise ValueError(
            f"dims must multiply to the group's {size} ranks; got {dims}. Pass 0 for an axis "
            "that may have any number"
        )
    return best


class Layout(NamedTuple):
    """Ranks lie on the grid in C order."""

    shape: Ints
    dims: Ints
    periodic: tuple[bool, ...]

    @classmethod
    def checked(cls, shape: Any, dims: Any, periodic: Any, size: int) -> Layout:
        axes = 1 if (lengths := _listed(shape)) is None else len(lengths)
        if not 1 <= axes <= MOST_AXES:
            raise ValueError(
                f"shape must have from 1 to {MOST_AXES} axes; got {shape!r}. Arrays may have "
                "further ones, which are not split"
            )
        wraps = _by_axis(periodic, "periodic", axes)
        if not all(isinstance(w, (int, np.integer, np.bool_)) and w in (0, 1) for w in wraps):
            raise TypeError(f"periodic must be a bool, or one for each axis; got {periodic!r}")
        shape = _counts(shape, "shape", axes)
        dims = _best_dims(shape, _counts(0 if dims is None else dims, "dims", axes), size)
        return cls(shape, dims, tuple(map(bool, wraps)))

    def checked_axis(self, axis: Any) -> int:
        axes, index = len(self.shape), checked_integer(axis, "axis")
        if not -axes <= index < axes:
            raise ValueError(f"axis must be from {-axes} to {axes - 1}; got {index}")
        return index % axes

    def checked_widths(self, halo: Any) -> Ints:
        return _counts(halo, "halo", len(self.shape))

    def check_size(self, size: int) -> None:
        if size != prod(self.dims):
            raise ValueError(
                f"this grid is for {prod(self.dims)} ranks, but its group now has {size}. Make a "
                "new one with group.grid()"
            )

    def coords_of(self, rank: int) -> Ints:
        return tuple(rank // prod(self.dims[a + 1 :]) % n for a, n in enumerate(self.dims))

    def rank_at(self, coords: Sequence[int]) -> int:
        return sum(coord * prod(self.dims[axis + 1 :]) for axis, coord in enumerate(coords))

    def span(self, axis: int, coord: int) -> slice:
        least, longer = divmod(self.shape[axis], self.dims[axis])
        return slice(*(place * least + min(place, longer) for place in (coord, coord + 1)))

    def block_of(self, rank: int) -> Box:
        return tuple(self.span(axis, coord) for axis, coord in enumerate(self.coords_of(rank)))

    def interior_of(self, rank: int, widths: Ints) -> Box:
        """Where the block lies in an array that has ghost cells around it."""
        lengths = lengths_of(self.block_of(rank))
        return tuple(slice(width, width + n) for n, width in zip(lengths, widths, strict=True))

    def padded_shape(self, rank: int, widths: Ints) -> Ints:
        lengths = lengths_of(self.block_of(rank))
        return tuple(n + 2 * width for n, width in zip(lengths, widths, strict=True))

    def check_block(self, rank: int, widths: Ints, shape: Ints) -> None:
        wanted = self.padded_shape(rank, widths)
        if shape[: len(wanted)] != wanted:
            raise ValueError(
                f"x must have shape {wanted}, before any further axes: this rank's block of "
                f"{lengths_of(self.block_of(rank))} with halo={widths}; got {shape}. Pass the "
                "halo that it was made with"
            )


class Face(NamedTuple):
    """A box that this rank sends has its cells in the order of the one that they fill."""

    rank: int
    outgoing: list[Box]
    incoming: list[Box]


class Halo(NamedTuple):
    """A call's `counts`. The engine reads `table`, which is None unless `widths` is valid."""

    table: bytes | None
    layout: Layout
    widths: Any
    faces: Sequence[Face] = ()
    copies: Sequence[tuple[Box, Box]] = ()  # within this rank: to, from


def _sides(layout: Layout, axis: int, coord: int) -> tuple[int | None, int | None]:
    """The coordinates that have the cells before and after this one's. Empty blocks come last."""
    filled = min(layout.shape[axis], layout.dims[axis])
    if not filled:
        return None, None
    wraps = layout.periodic[axis]
    before = min(coord, filled) - 1 if coord else filled - 1 if wraps else None
    return before, coord + 1 if coord + 1 < filled else 0 if wraps else None


def _near(layout: Layout, axis: int, coord: int) -> list[int]:
    empty = range(layout.shape[axis], layout.dims[axis])
    takers = [other for other in empty if coord in _sides(layout, axis, other)]
    return sorted({coord, *takers, *(c for c in _sides(layout, axis, coord) if c is not None)})


def _moves(layout: Layout, widths: Ints, taker: Ints, giver: Ints) -> list[tuple[Box, Box]]:
    """The boxes of one rank's array that another fills, each with the box that it comes from."""
    by_axis = []
    for axis, width in enumerate(widths):
        own, other = lengths_of((layout.span(axis, taker[axis]), layout.span(axis, giver[axis])))
        before, after = _sides(layout, axis, taker[axis])
        runs = (before, 0, other, width), (taker[axis], width, width, own)
        by_axis.append(
            [
                (slice(to, to + length), slice(start, start + length))
                for owner, to, start, length in (*runs, (after, width + own, width, width))
                if owner == giver[axis] and length
            ]
        )
    moves = [(tuple(to for to, _ in box), tuple(s for _, s in box)) for box in product(*by_axis)]
    return [(to, source) for to, source in moves if taker != giver or to != source]


def neighbours_of(layout: Layout, rank: int) -> list[int]:
    """They do not depend on the widths, so that ranks which differ in those still find out."""
    near = (_near(layout, axis, coord) for axis, coord in enumerate(layout.coords_of(rank)))
    return [other for other in map(layout.rank_at, product(*near)) if other != rank]


def table_of(
    key: int,
    place: tuple[int, int],
    shape: Ints,
    faces: Sequence[Face],
    copies: Sequence[tuple[Box, Box]] = (),
) -> bytes:
    """A `struct halo_table` of halo.h. `place` is this rank and the group's size."""

    def words(*boxes: Box) -> Iterator[int]:
        return chain.from_iterable((*(p.start for p in box), *lengths_of(box)) for box in boxes)

    table = array("q", [key, *place, len(shape), len(faces), len(copies), *shape])
    for rank, outgoing, incoming in faces:
        table.extend((rank, cells_in(outgoing), cells_in(incoming), len(outgoing), len(incoming)))
        table.extend(words(*outgoing, *incoming))
    table.extend(words(*chain.from_iterable(copies)))
    return table.tobytes()


def key_of(*settings: object) -> int:
    """It is never 0, and fits a signed word."""
    return digest(repr(settings)) >> 1 | 1


@lru_cache(maxsize=64)
def halo_of(layout: Layout, rank: int, widths: Ints) -> Halo:
    for axis, (length, ranks, wraps, width) in enumerate(zip(*layout, widths, strict=True)):
        if length and (wraps or ranks > 1) and width > (least := max(length // ranks, 1)):
            raise ValueError(
                f"a halo of {width} is wider than the narrowest block along axis {axis}, of "
                f"{least}. Pass a narrower one, or dims with fewer ranks along that axis"
            )
    if prod(shape := layout.padded_shape(rank, widths)) > _LONGEST:
        raise ValueError(f"no array has this rank's shape of {shape}")
    own, faces = layout.coords_of(rank), []
    for peer in neighbours_of(layout, rank):
        other = layout.coords_of(peer)
        outgoing = [source for _, source in _moves(layout, widths, other, own)]
        faces.append(Face(peer, outgoing, [to for to, _ in _moves(layout, widths, own, other)]))
    copies = _moves(layout, widths, own, own)
    table = table_of(key_of(layout, widths), (rank, prod(layout.dims)), shape, faces, copies)
    return Halo(table, layout, widths, faces, copies)


def halo_if_valid(layout: Layout, rank: int, halo: Any) -> Halo:
    """Else the call raises the error, once it has told the neighbours."""
    with suppress(TypeError, ValueError):
        return halo_of(layout, rank, layout.checked_widths(halo))
    return Halo(None, layout, halo)

"""The conformance check's trials of a grid's calls, against NumPy on the whole array."""

from __future__ import annotations

from math import isqrt, prod
from typing import Any

import numpy as np

from mpicoll.group import Group
from mpicoll.testing.cases import Case
from mpicoll.testing.values import Array, Memory, Wrong, compare, draw

# As the history names them.
CALLS = ("grid_scatter", "grid_gather", "grid_allgather", "fill_halo")


class GridTrial:
    """Two axes, with about as many cells on each rank as the case has elements."""

    def __init__(self, group: Group, memory: Memory, case: Case, operation: str) -> None:
        self._group, self._memory, self._case, self._operation = group, memory, case, operation
        self._further = case.shape[1:]
        side = isqrt(prod(case.shape[:1]) * group.size)
        self._shape = side, side + 1
        self._periodic = bool(case.number & 1), not case.number & 2
        self._halo = 1, 1 + (side >= 2 * group.size)

    def __str__(self) -> str:
        shape = self._shape + self._further
        return (
            f"dtype={self._case.dtype}, shape={shape}, periodic={self._periodic}, halo={self._halo}"
        )

    def __call__(self) -> None:
        case, memory, name = self._case, self._memory, self._operation.removeprefix("i")
        grid = self._group.grid(self._shape, periodic=self._periodic)
        whole = draw(case.dtype, self._shape + self._further, [case.number], None)
        block = whole[grid.block]
        bare = np.zeros(
            (*np.add(block.shape[:2], np.multiply(self._halo, 2)), *self._further), case.dtype
        )
        bare[self._halo[0] : -self._halo[0], self._halo[1] : -self._halo[1]] = block
        is_root = self._group.rank == case.root
        x, wanted = {
            "grid_scatter": (whole if is_root else None, bare),
            "grid_gather": (bare, whole if is_root else None),
            "grid_allgather": (bare, whole),
            "fill_halo": (bare, self._filled(bare, whole, grid.block)),
        }[name]
        x = None if x is None else memory.place(x)
        options: dict[str, Any] = {"halo": self._halo}
        if name in ("grid_scatter", "grid_gather"):
            options["root"] = case.root
        if name != "fill_halo" and case.out != "none" and wanted is not None:
            options["out"] = memory.place(draw(case.dtype, wanted.shape, [0], None))
        result = getattr(grid, self._operation.replace("grid_", ""))(x, **options)
        result = result if name == self._operation else result.wait()
        if wanted is not None:
            compare("a result", memory.fetch("the result", result), wanted)
        if result is not (x if name == "fill_halo" else options.get("out", result)):
            raise Wrong("got a result that is not the array it passed to be written")
        if wanted is None and result is not None:
            raise Wrong(f"got {memory.kind_of(result)} as the result, not None")

    def _filled(self, bare: Array, whole: Array, block: tuple[slice, ...]) -> Array:
        there, here = [], []
        for part, width, length, wraps in zip(
            block, self._halo, self._shape, self._periodic, strict=True
        ):
            places = np.arange(part.start - width, part.stop + width)
            exists = ((places >= 0) & (places < length)) | (wraps and length > 0)
            there.append(places[exists] % max(length, 1))
            here.append(np.flatnonzero(exists))
        filled = bare.copy()
        filled[np.ix_(*here)] = whole[np.ix_(*there)]
        return filled

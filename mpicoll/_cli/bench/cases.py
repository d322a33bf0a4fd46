"""What the benchmark can time, and each collective's shapes, bus factor and right answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._gpu.folds import UFUNCS


@dataclass(frozen=True)
class Collective:
    name: str
    mpi_name: str
    reduces: bool = False
    has_root: bool = False
    stacked_input: bool = False
    stacked_output: bool = False

    def pieces(self, ranks: int) -> int:
        """How many pieces make up what nccl-tests calls the size."""
        return ranks if self.stacked_input or self.stacked_output else 1

    def bus_factor(self, ranks: int) -> float:
        if self.name == "allreduce":
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.pieces(ranks) > 1 else 1

    def expected(
        self, input_of: Callable[[int], NDArray[Any]], rank: int, ranks: int, op: str, root: int
    ) -> NDArray[Any] | None:
        """This rank's result, given how to make any rank's input."""

        def piece_from(peer: int) -> NDArray[Any]:
            piece: NDArray[Any] = input_of(peer)[rank] if self.stacked_input else input_of(peer)
            return piece

        if self.name in ("broadcast", "scatter"):
            return piece_from(root)
        if self.has_root and rank != root:
            return None
        if not self.reduces:
            return np.stack([piece_from(peer) for peer in range(ranks)])
        count = rank + 1 if self.name == "scan" else ranks
        total = piece_from(0)
        dtype = total.dtype
        total = total.astype(np.float32 if dtype == np.float16 else dtype)
        with np.errstate(all="ignore"):
            for peer in range(1, count):
                UFUNCS[op](total, piece_from(peer), out=total)
            return (total / count if op == "mean" else total).astype(dtype)


COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("allreduce", "Allreduce", reduces=True),
        Collective("reduce", "Reduce", reduces=True, has_root=True),
        Collective("reduce_scatter", "Reduce_scatter_block", reduces=True, stacked_input=True),
        Collective("broadcast", "Bcast", has_root=True),
        Collective("gather", "Gather", has_root=True, stacked_output=True),
        Collective("scatter", "Scatter", has_root=True, stacked_input=True),
        Collective("allgather", "Allgather", stacked_output=True),
        Collective("alltoall", "Alltoall", stacked_input=True, stacked_output=True),
        Collective("scan", "Scan", reduces=True),
    )
}


@dataclass(frozen=True)
class Case:
    """A call or a program, as the command line names it."""

    name: str
    set: str
    like: Collective = Collective("", "")  # whose root, op and bus factor it has
    count: int | None = None  # elements a rank, if it has one size only

    def default_sizes(self) -> list[int]:
        sizes = [8, 1 << 10, 64 << 10, 1 << 20]
        return [*sizes, 16 << 20] if self.set == "fixed" else sizes


CASES = {
    case.name: case
    for case in (
        *(Case(name, "fixed", like) for name, like in COLLECTIVES.items()),
        *(Case(f"i{name}", "other", COLLECTIVES[name]) for name in ("allreduce", "broadcast")),
        *(
            Case(f"{name}v", "other", COLLECTIVES[name])
            for name in ("allgather", "gather", "scatter", "alltoall")
        ),
        *(Case(name, "other") for name in ("sendrecv", "pingpong", "faces")),
        Case("barrier", "other", count=0),
        Case("broadcast_object", "other", COLLECTIVES["broadcast"], count=1),
        Case("allgather_object", "other", count=1),
        Case("column", "other", COLLECTIVES["allreduce"], count=256),
        Case("fsum", "other", count=10**7),
        Case("halo_128", "halos", count=128**2),
        Case("halo_1024", "halos", count=1024**2),
        Case("halo_64_cubed", "halos", count=64**3),
        *(Case(f"redistribute_{side}", "blocks", count=side**2) for side in (64, 2048)),
        *(Case(f"exchange_{rows}", "blocks", count=rows) for rows in (100, 100_000)),
        *(
            Case(COLLECTIVES[name].mpi_name, "checked", COLLECTIVES[name])
            for name in ("allreduce", "broadcast", "allgather", "reduce")
        ),
        Case("Send_Recv", "checked", count=2),
        Case("jacobi", "programs", count=128 * 128),
        Case("sample_sort", "programs", count=1 << 16),
    )
}
# Scan and fsum run only by name, so that the sets' means stay comparable between versions.
SETS = {
    word: [
        name for name, case in CASES.items() if case.set == word and name not in ("scan", "fsum")
    ]
    for word in ("fixed", "other", "halos", "blocks", "checked", "programs")
}

"""The cell that times each case. Importing this starts MPI."""

from __future__ import annotations

from mpicoll._cli.bench.cases import COLLECTIVES
from mpicoll._cli.bench.cells import blocks, fixed, halos, messages, objects, programs, uneven
from mpicoll._cli.bench.cells.base import Cell
from mpicoll._cli.bench.cells.checked import Collective, SendRecv

CELLS: dict[str, type[Cell]] = {
    **dict.fromkeys(COLLECTIVES, fixed.Blocking),
    "iallreduce": fixed.Nonblocking,
    "ibroadcast": fixed.Nonblocking,
    "allgatherv": uneven.Allgatherv,
    "gatherv": uneven.Gatherv,
    "scatterv": uneven.Scatterv,
    "alltoallv": uneven.Alltoallv,
    **dict.fromkeys(("redistribute_64", "redistribute_2048"), blocks.Redistribute),
    **dict.fromkeys(("exchange_100", "exchange_100000"), blocks.Exchange),
    "sendrecv": messages.Sendrecv,
    "pingpong": messages.PingPong,
    "faces": messages.Faces,
    "barrier": objects.Barrier,
    "broadcast_object": objects.BroadcastObject,
    "allgather_object": objects.AllgatherObject,
    "column": fixed.Column,
    "fsum": fixed.Fsum,
    "halo_128": halos.Halo,
    "halo_1024": halos.Halo,
    "halo_64_cubed": halos.CubeHalo,
    **dict.fromkeys(("Allreduce", "Bcast", "Allgather", "Reduce"), Collective),
    "Send_Recv": SendRecv,
    "jacobi": programs.Jacobi,
    "sample_sort": programs.SampleSort,
}

"""Python's part of `fill_halo`: arrays that the engine cannot write, and the explanation.

Only neighbours take part, so neither a bad argument nor a difference leads to a meeting.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.autograd.grid_adjoints import bar_gradients
from mpicoll._calls.boxes import Packed, box_of, write
from mpicoll._calls.grid_layout import (
    Box,
    Face,
    Halo,
    Layout,
    cells_in,
    halo_of,
    key_of,
    neighbours_of,
    table_of,
)
from mpicoll._calls.grid_moves import with_grid
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import LAST_TAG, Operation
from mpicoll._engine.call import FILL_HALO, Call, Kind
from mpicoll._engine.inner import Program
from mpicoll._engine.progress import is_interruption
from mpicoll._faults.diagnosis import diagnose, report_on
from mpicoll._gpu import order
from mpicoll.errors import MismatchError, Refusal, in_context, name_ranks

_REPORT_TAG = LAST_TAG + 2


def plan(agreement: Agreement, call: Call) -> Plan:
    layout: Layout = call.counts.layout
    layout.check_size(agreement.size)  # which fails on all ranks, so they meet
    try:
        halo = halo_of(layout, agreement.rank, layout.checked_widths(call.counts.widths))
        if (out := agreement.arrays.out(call.x, "x")) is None:
            raise TypeError("x is None, but every rank has to pass an array")
        view, element = out.view, out.spec.element
        layout.check_block(agreement.rank, halo.widths, view.shape)
        agreement.arrays.note_place(view)
        cell = spec_of(element, view.shape[len(layout.shape) :])
        is_plain = isinstance(view, np.ndarray) and view.dtype == element.dtype
        staging = None if is_plain and not element.has_gaps else _Staging(view, halo)
        bar_gradients(call.x, agreement.context)
    except Exception as fault:
        if is_interruption(fault):
            raise
        return refusal(agreement, call, fault)

    def program(held: Operation | None) -> Program[Any]:
        if staging is not None and held is None:
            yield from staging.exchange(agreement, cell)
        yield from _explain(agreement, halo, cell)
        assert staging is not None
        staging.unpack()
        return call.x

    plain = None if staging else Call(FILL_HALO, view, view, counts=halo)
    return Plan(program, plain, lambda _: call.x)


def refusal(agreement: Agreement, call: Call, fault: Exception) -> Plan:
    return Plan(lambda _: _refuse(agreement, call.counts, fault))


def _exchange(agreement: Agreement, layout: Layout, table: bytes, cells: Buffer) -> Program[None]:
    halo = Halo(table, layout, None)
    return agreement.inner.run(Call(FILL_HALO, cells, cells, counts=halo, tag=agreement._label_key))


class _Staging:
    """For an array on a GPU, of another byte order, or with bytes that are not its own.

    Its faces pass through one host array: the cells that go out, and then those that come in.
    """

    def __init__(self, view: Buffer, halo: Halo) -> None:
        self._view, self._halo = view, halo
        self._outgoing = Packed(view, [box for face in halo.faces for box in face.outgoing]).pack()
        self._incoming = Packed(view, [box for face in halo.faces for box in face.incoming])

    def _flat_faces(self) -> tuple[list[Face], int]:
        """The faces in that array, and its length."""
        faces = self._halo.faces
        sides = [face.outgoing for face in faces] + [face.incoming for face in faces]
        edges = list(accumulate(map(cells_in, sides), initial=0))
        runs: list[list[Box]] = [
            [(slice(start, end),)] * (end > start) for start, end in pairwise(edges)
        ]
        return [Face(f.rank, runs[i], runs[len(faces) + i]) for i, f in enumerate(faces)], edges[-1]

    def exchange(self, agreement: Agreement, cell: Spec) -> Program[None]:
        halo, work = self._halo, agreement.arrays.work
        order.leave(work)  # nothing is launched on NCCL
        faces, length = self._flat_faces()
        self._transport = transport = agreement.router.staged(work)
        host = transport.host_memory(length * cell.nbytes)
        sent, self._received = np.split(host, [len(self._outgoing.flat)])
        yield from transport.copy_own(sent, self._outgoing.flat)
        place = agreement.rank, agreement.size
        table = table_of(key_of(halo.layout, halo.widths), place, (length,), faces)
        cells = np.ndarray((length, *cell.shape), cell.element.dtype, host)
        yield from _exchange(agreement, halo.layout, table, cells)

    def unpack(self) -> None:
        self._transport.copy(self._incoming.flat, self._received)
        self._incoming.unpack()
        view = self._view
        write([(box_of(view, to), box_of(view, source)) for to, source in self._halo.copies])


def _refuse(agreement: Agreement, halo: Halo, fault: Exception) -> Program[None]:
    order.leave(agreement.arrays.work)
    faces = [Face(peer, [], []) for peer in neighbours_of(halo.layout, agreement.rank)]
    table = table_of(0, (agreement.rank, agreement.size), (0,), faces)
    yield from _exchange(agreement, halo.layout, table, np.empty(0))
    yield from _explain(agreement, Halo(None, halo.layout, None), None, fault)


def _explain(
    agreement: Agreement, halo: Halo, cell: Spec | None, fault: Exception | None = None
) -> Program[None]:
    """After an exchange. Neighbours that differ swap reports; it returns only if none did."""
    inner, context = agreement.inner, agreement.context
    dissenters, failures = inner.dissenters()
    if not dissenters and fault is None:
        return
    own = report_on(FILL_HALO, cell, None, 0, agreement._label, fault)
    own = with_grid(own, halo.layout, halo=halo.widths)
    said = dict.fromkeys([agreement.rank, *(face.rank for face in halo.faces)], (own, failures))

    def start(kind: Kind, peer: int) -> Operation:
        return inner.start(
            Call(kind, (own, failures), dst=peer, src=peer, tag=_REPORT_TAG), FILL_HALO
        )

    sends = [start(Kind.SEND_OBJECT, peer) for peer in dissenters]
    for peer in dissenters:
        said[peer] = yield from inner.outcome(start(Kind.RECV_OBJECT, peer))
    for send in sends:
        yield from inner.outcome(send)
    if fault is not None:
        raise Refusal(in_context(fault, context))
    if error := diagnose(context, {rank: said[rank][0] for rank in sorted(said)}):
        raise Refusal(error)
    most = max(count for _, count in said.values())
    behind = [rank for rank, (_, count) in said.items() if count == most]
    text = (
        f"{context}: an earlier exchange failed on {name_ranks(behind)} but not on "
        f"{name_ranks(said.keys() - set(behind))}, so they may be at different steps. First agree "
        "on a step, by a collective such as allgather. Nothing was written, and the group "
        "still works."
    )
    raise Refusal(MismatchError(text, behind))

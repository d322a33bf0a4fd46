"""allreduce_many and broadcast_many, on entries of any kind.

The engine runs the entries that are on every rank's host. Those on a GPU move in bundles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import OP_CODES, OPS, Origin, Spec, checked_op, digest
from mpicoll._calls import entries, exact, nesting
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.batches import Batch
from mpicoll._calls.entries import Listing
from mpicoll._calls.folds.functions import Entry, Function
from mpicoll._calls.folds.staging import Staging
from mpicoll._calls.folds.tree import Tree
from mpicoll._calls.fusion import BYTE, Bundle, bundles_of
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import BUCKET_BYTES, DEVICE, EXACT, FAULTY, HOST, UNSIZED, Operation
from mpicoll._engine.call import ALLREDUCE, BROADCAST, Call, Kind, checked_rank
from mpicoll._engine.inner import Program
from mpicoll._gpu import order as launch_order
from mpicoll._gpu.step import Step
from mpicoll.errors import Refusal


def plan(agreement: Agreement, call: Call) -> Plan:
    fused = _FusedCall(agreement, call)
    if callable(call.op):
        return Plan(fused.apply_function)
    if fused.listing is None or fused.listing.is_hollow:
        return Plan(fused.run)
    plain = fused.plain_call(range(len(fused.listing.specs)), fused.listing.plain_keys)
    origin = Origin.PYTHON_INTS if fused.exact_flag else Origin.NUMPY
    return Plan(fused.run, plain, lambda _: fused.deliver(), origin)


def _place(buffer: Buffer) -> int:
    return 0 if buffer is None else DEVICE if type(buffer) is DeviceBuffer else HOST


class _FusedCall:
    def __init__(self, agreement: Agreement, call: Call) -> None:
        self._agreement, self._call = agreement, call
        self._root = checked_rank(call.root, "root", agreement.size)
        self._op = None
        if call.kind is Kind.ALLREDUCE_MANY:
            is_known = isinstance(call.op, str) and call.op in OP_CODES
            self._op = OPS[OP_CODES[call.op]] if is_known else checked_op(call.op, BYTE)
        self._movement = ALLREDUCE if self._op else BROADCAST
        self._sends = self._op is not None or agreement.rank == self._root
        self._batch = batch = Batch(agreement.arrays)
        self._places: list[int] = []  # of each entry: HOST or DEVICE or both
        self.listing: Listing | None = None  # on a rank that passed nothing
        has_x = self._sends or call.x is not None
        if not has_x and call.out is None:
            agreement.arrays.expect_any_kind()
            return
        op: Any = call.op if callable(call.op) else self._op
        nest, values, outs = nesting.opened(call.x, call.out, op, has_x=has_x)
        subscripts = nest.subscripts()
        batch.read(values if has_x else None, outs, subscripts, sends=self._sends, op=op)
        self._adopt(Listing(nest, batch.specs, batch.origins))

    @property
    def exact_flag(self) -> int:
        return exact.flag_for(self._op, any(self._batch.have_python_ints))

    def _adopt(self, listing: Listing) -> None:
        batch = self._batch
        self.listing = listing
        self._places = [
            _place(s) | _place(t) for s, t in zip(batch.sources, batch.targets, strict=True)
        ]
        if DEVICE in self._places:
            like = batch.targets[self._places.index(DEVICE)]
            self._bucket = like.work.scratch((BUCKET_BYTES,), BYTE.dtype, like.stream)

    def plain_call(self, indices: Sequence[int], keys: nesting.Keys) -> Call:
        sources, targets = (
            nesting.rebuilt(list, keys, [buffers[index] for index in indices])
            for buffers in (self._batch.sources, self._batch.targets)
        )
        return Call(
            self._call.kind, sources if self._sends else None, targets, self._op, self._root
        )

    def deliver(self) -> Any:
        assert self.listing is not None
        results = self._batch.deliver()
        if self._call.out is not None:
            return self._call.out
        return self.listing.nesting.filled(iter(results))

    def run(self, held: Operation | None) -> Program[Any]:
        met = yield from self._agree(held)
        if met & UNSIZED:
            yield from self._share_listing()
            met = yield from self._agree(None)
        assert self.listing is not None
        if met & EXACT:
            yield from exact.check_entries(self._agreement, self.listing, self._batch, self._op)
        on_host = self.listing.order
        if met & DEVICE:
            on_host, bundles = yield from self._sort_by_place(self.listing, met)
            yield from self._move_with_devices(bundles)
        if on_host:
            yield from self._agreement.inner.run(self.plain_call(on_host, None))
        return self.deliver()

    def apply_function(self, _: Operation | None) -> Program[Any]:
        agreement, batch = self._agreement, self._batch
        launch_order.leave(agreement.arrays.work)
        yield from self._agree(None)
        assert self.listing is not None
        order, staging = self.listing.order, Staging(agreement.router, agreement.arrays)
        folded = [Entry(batch.specs[i], batch.origins[i], batch.have_python_ints[i]) for i in order]
        function = Function(agreement, self._call.op, folded)
        own = yield from function.pack(staging, [batch.sources[index] for index in order])
        totals = yield from Tree(agreement, function.combine).allreduce(own)
        for index, total in zip(order, function.unpack(totals), strict=True):
            yield from staging.copy(batch.targets[index], total)
        return self.deliver()

    def _agree(self, held: Operation | None) -> Program[int]:
        """The flags of all ranks. Raises on all unless their entries agree."""
        agreement, listing = self._agreement, self.listing
        step = Step(self._movement, self._root, op=self._op, flags=0 if listing else UNSIZED)
        step.flags |= self.exact_flag
        for place in self._places:
            step.flags |= place
        key = listing.key if listing else 0
        if callable(self._call.op):
            step.op, key = None, key ^ digest(str(self._op))
        met = yield from agreement.meet(step, key, held)
        if met & FAULTY:
            yield from agreement.explain(step)
            explaining = entries.explain(
                agreement.inner, agreement.context, listing, self._op, self._root
            )
            raise Refusal((yield from explaining))
        return met

    def _share_listing(self) -> Program[None]:
        """Lets the ranks that passed nothing allocate what the root has."""
        agreement = self._agreement
        written = self.listing.write() if self.listing and self._sends else None
        written = yield from agreement.inner.run(
            Call(Kind.BROADCAST_OBJECT, written, root=self._root)
        )
        if self.listing is None:
            try:
                listing = Listing.read(written)
                for spec, origin in zip(listing.specs, listing.origins, strict=True):
                    self._batch.add(spec, origin, None, None)
                self._adopt(listing)
            except Exception as fault:
                yield from agreement.refuse(fault)

    def _sort_by_place(self, listing: Listing, met: int) -> Program[tuple[list[int], list[Bundle]]]:
        """The entries on every rank's host; and the rest, bundled by where they are."""
        order, reduces = listing.order, bool(self._op)
        if not met & HOST:
            return [], bundles_of(listing, order, [0] * len(order), reduces=reduces)
        # Sums of these tell the sets of ranks apart, with no list of all ranks.
        weight, places = digest(str(self._agreement.rank)), [self._places[i] for i in order]
        words = np.array(
            [(weight if p & DEVICE else 0, p == HOST | DEVICE) for p in places], np.uint64
        )
        totals = yield from self._agreement.inner.run(Call(ALLREDUCE, words, op="sum"))
        sums = dict(zip(order, totals.tolist(), strict=True))
        on_device = [index for index in order if sums[index][0]]
        # An entry whose input and out lie apart on some rank goes alone.
        sorts = [(sums[index][0], index if sums[index][1] else None) for index in on_device]
        on_host = [index for index in order if not sums[index][0]]
        return on_host, bundles_of(listing, on_device, sorts, reduces=reduces)

    def _step(self, index: int, spec: Spec) -> Step:
        step = Step(self._movement, self._root, spec, self._op, block=spec.nbytes)
        step.source, step.target = self._batch.sources[index], self._batch.targets[index]
        return step

    def _move_with_devices(self, bundles: list[Bundle]) -> Program[None]:
        """After one meeting, so that the call keeps one turn in the launch order."""
        if not bundles:
            return
        batch, flags = self._batch, 0
        for bundle in bundles:
            flags |= self._places[bundle.indices[0]]
        transport = yield from self._agreement.confirm(flags)
        together, packed = [], []
        for indices, spec in bundles:
            if transport.can_group(step := self._step(indices[0], spec)):
                together += [self._step(index, batch.specs[index]) for index in indices]
            else:
                packed.append((indices, step))
        yield from transport.move_together(together)
        for indices, step in packed:
            if len(indices) > 1:
                is_on_device = self._places[indices[0]] == DEVICE
                step.target = (
                    self._bucket[: step.block] if is_on_device else np.empty(step.block, np.uint8)
                )
                if self._sends:
                    step.source = step.target
                    batch.pack(indices, step.source)
            yield from transport.move(step)
            if len(indices) > 1:
                batch.unpack(indices, step.target)

"""allreduce_many and broadcast_many.

Ranks first vote: one small reduction shows whether all have the same digest of their entries, and
where those live. Only then do the entries move, the small ones packed into buckets.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.dtypes import OP_CODES, OPS, checked_op, digest, element_of, spec_of
from mpicoll._calls import containers, objects
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.batches import AnyBatch, Batch, PlainBatch
from mpicoll._calls.containers import Keys, Listing
from mpicoll._calls.fusion import BUCKET_BYTES, BYTE, Bundle, bundles_of
from mpicoll._calls.plans import Known, Plan, Plans, situation
from mpicoll._engine.call import ALLREDUCE, BARRIER, BROADCAST, Call, Kind, Label, checked_rank
from mpicoll._engine.progress import is_from_signal_handler
from mpicoll._gpu.buffers import DeviceBuffer
from mpicoll.agreement import Agreement
from mpicoll.errors import Refusal, name_call
from mpicoll.step import DEVICE, HOST, UNSIZED, Program, Step

_ALL_BITS = 2**64 - 1


def start(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    return FusedCall(agreement, call, label, arrays, Plans.of(agreement).recall(call)).run()


class FusedCall:
    plan: Plan
    batch: Batch
    device_bucket: DeviceBuffer

    def __init__(
        self, agreement: Agreement, call: Call, label: Label, arrays: Arrays, known: Known | None
    ) -> None:
        self.agreement, self.call, self.label, self.arrays = agreement, call, label, arrays
        self.plans = Plans.of(agreement)
        self.root = checked_rank(call.root, "root", agreement.size)
        self.op = None
        if call.kind is Kind.ALLREDUCE_MANY:
            is_known = isinstance(call.op, str) and call.op in OP_CODES
            self.op = OPS[OP_CODES[call.op]] if is_known else checked_op(call.op, BYTE)
        self.sends = self.op is not None or agreement.rank == self.root
        self.is_empty_handed = not self.sends and call.x is None and call.out is None
        self.keys: Keys = None
        if known is not None:
            self.plan, self.batch, self.keys = known
        elif self.is_empty_handed:
            arrays.expect_any_kind()
        else:
            self._take_arguments()

    def _take_arguments(self) -> None:
        call, batch = self.call, AnyBatch(self.arrays)
        has_x = self.sends or call.x is not None
        self.keys, values, outs = containers.entries(call.x, call.out, has_x=has_x)
        subscripts = containers.subscripts(self.keys, len(values))
        batch.read(
            values if has_x else None, outs, subscripts, sends=self.sends, reduces=bool(self.op)
        )
        signature = None if self.arrays.on_device else PlainBatch.signature_of(values)
        setting = situation(replace(call, root=self.root), self.keys)
        self._adopt(batch, type(call.x if has_x else call.out), setting, signature)

    def _adopt(self, batch: AnyBatch, container: type, setting: object, signature: object) -> None:
        """Finds or makes the batch's plan."""
        places = tuple(
            _place(batch.source(index)) | _place(batch.target(index))
            for index in range(len(batch.specs))
        )
        if signature is None:
            signature = tuple(batch.specs), tuple(batch.origins), places
        if (plan := self.plans.find((setting, signature))) is None:
            plan = Plan(Listing(container, self.keys, batch.specs, batch.origins), self.op, places)
            self.plans.keep((setting, signature), plan)
        self.plan, self.batch = plan, batch
        if DEVICE in places:
            like = batch.target(places.index(DEVICE))
            self.device_bucket = like.work.scratch((BUCKET_BYTES,), BYTE.dtype, like.stream)

    def run(self, posted: int = -1) -> Program[Any]:
        """`posted` is the step that the fast path has begun: 0 for the vote, then each bundle."""
        flags = HOST if posted > 0 else (yield from self._vote(is_posted=posted == 0))
        if flags & UNSIZED:
            yield from self._share_listing()
            flags = yield from self._vote()
        on_host = self.plan.bundles
        if flags & DEVICE:
            on_host, on_device = (
                (yield from self._sort_by_place()) if flags & HOST else ([], on_host)
            )
            yield from self._move_with_devices(on_device)

        steps = self.plan.host_steps
        for number, bundle in enumerate(on_host, 1):
            if number < posted:
                continue
            step = steps.get(bundle.spec) or steps.setdefault(bundle.spec, self._step(bundle))
            step.label, step.posted = self.label, number == posted
            self._load(step, bundle, on_device=False)
            yield from self.agreement.perform(step)
            self._unload(step, bundle)

        results = self.batch.deliver()
        if self.call.out is not None:
            return self.call.out
        return containers.rebuilt(self.plan.listing.container, self.keys, results)

    def _tally(self, op: str, words: Any) -> Step:
        """A step that combines these words of all ranks."""
        words = np.array(words, np.uint64)
        spec = spec_of(element_of(words.dtype), words.shape)
        step = Step(self.call.kind, ALLREDUCE, self.root, self.label, spec)
        step.op, step.flags, step.block = op, HOST, words.nbytes
        step.source, step.target = words, np.empty_like(words)
        return step

    def _vote(self, *, is_posted: bool = False) -> Program[int]:
        """The flags of all ranks. Raises on all unless their entries agree."""
        if self.is_empty_handed:
            step = self._tally("or", (0, 0, UNSIZED))
        else:
            plan = self.plan
            plan.vote = plan.vote or self._tally("or", (plan.key, plan.key ^ _ALL_BITS, plan.flags))
            step = plan.vote
            step.label, step.posted = self.label, is_posted
        yield from self.agreement.perform(step)
        ones, zeros, flags = step.target.tolist()
        if ones & zeros:  # a bit that is set in one rank's digest, and clear in another's
            link = self.agreement.router.host.link
            context = name_call(str(self.call.kind), self.agreement.group)
            listing = None if self.is_empty_handed else self.plan.listing
            error = yield from containers.explain(link, context, listing, self.op, self.root)
            raise Refusal(error)
        return int(flags)

    def _share_listing(self) -> Program[None]:
        """Lets the ranks that passed nothing allocate what the root has."""
        agreement, kind = self.agreement, self.call.kind
        sharing = Call(kind, self.plan.listing.written if self.sends else None, root=self.root)
        written = yield from objects.start_broadcast(
            agreement, sharing, self.label, Arrays(agreement.router.choice)
        )
        if not self.is_empty_handed:
            return
        try:
            listing, batch = Listing.read(written), AnyBatch(self.arrays)
            for spec, origin in zip(listing.specs, listing.origins, strict=True):
                batch.add(spec, origin, None, None)
            self.keys, self.is_empty_handed = listing.keys, False
            self._adopt(batch, listing.container, (self.root, written), None)
        except Exception as fault:
            if is_from_signal_handler(fault):
                raise
            yield from agreement.refuse(kind, self.label, fault)

    def _sort_by_place(self) -> Program[tuple[list[Bundle], list[Bundle]]]:
        """Bundles that are on every rank's host, and the rest. None is in two places on a rank."""
        listing = self.plan.listing
        # Sums of these tell the sets of ranks apart, with no list of all ranks.
        weight = digest(str(self.agreement.rank))
        places = [self.plan.places[index] for index in listing.order]
        step = self._tally(
            "sum", [(weight if p & DEVICE else 0, p == HOST | DEVICE) for p in places]
        )
        yield from self.agreement.perform(step)
        sums = dict(zip(listing.order, step.target.tolist(), strict=True))

        def bundles(on_device: bool) -> list[Bundle]:
            indices = [index for index, (ranks, _) in sums.items() if bool(ranks) == on_device]
            # An entry whose input and out lie apart on some rank goes alone.
            sorts = [(sums[index][0], index if sums[index][1] else None) for index in indices]
            return bundles_of(listing, indices, sorts, reduces=bool(self.op))

        return bundles(False), bundles(True)

    def _move_with_devices(self, bundles: list[Bundle]) -> Program[None]:
        """After one meeting, so that the call keeps one turn in the launch order."""
        if not bundles:
            return
        places = [self.plan.places[bundle.indices[0]] for bundle in bundles]
        meeting = Step(self.call.kind, BARRIER, self.root, self.label)
        meeting.arrays = self.arrays
        for place in places:
            meeting.flags |= place
        transport = yield from self.agreement.perform(meeting)
        for bundle, place in zip(bundles, places, strict=True):
            step = self._step(bundle)
            self._load(step, bundle, on_device=place == DEVICE)
            yield from transport.move(step)
            self._unload(step, bundle)

    def _step(self, bundle: Bundle) -> Step:
        movement = ALLREDUCE if self.op else BROADCAST
        step = Step(self.call.kind, movement, self.root, self.label, bundle.spec)
        step.op, step.flags, step.block = self.op, HOST, bundle.spec.nbytes
        return step

    def _load(self, step: Step, bundle: Bundle, *, on_device: bool) -> None:
        indices, spec = bundle
        if len(indices) == 1:
            step.source = self.batch.source(indices[0]) if self.sends else None
            step.target = self.batch.target(indices[0])
            return
        if on_device:
            step.target = self.device_bucket[: spec.nbytes]
        else:
            step.target = np.ndarray(spec.shape, spec.element.dtype, self.plans.bucket)
        if self.sends and not step.posted:
            step.source = step.target
            self.batch.pack(indices, step.source)

    def _unload(self, step: Step, bundle: Bundle) -> None:
        if len(bundle.indices) > 1:
            self.batch.unpack(bundle.indices, step.target)
        step.source = step.target = None


def _place(buffer: Buffer) -> int:
    return 0 if buffer is None else DEVICE if type(buffer) is DeviceBuffer else HOST

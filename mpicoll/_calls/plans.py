"""What a fused call has in common with the next one on the same dtypes, shapes and kinds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.dtypes import Spec, checked_op
from mpicoll._calls import containers
from mpicoll._calls.batches import PlainBatch
from mpicoll._calls.containers import Keys, Listing
from mpicoll._calls.fusion import BUCKET_BYTES, bundles_of
from mpicoll._engine.call import Call
from mpicoll._weak import WeakKeys
from mpicoll.agreement import Agreement
from mpicoll.step import DEVICE, HOST, Step

_MOST_PLANS = 256


class Plan:
    def __init__(self, listing: Listing, op: str | None, places: Sequence[int]) -> None:
        """`places` has, for each entry, HOST or DEVICE or both."""
        for subscript, spec in zip(listing.subscripts, listing.specs, strict=True) if op else ():
            try:
                checked_op(op, spec.element)
            except TypeError as fault:
                raise TypeError(f"in arrays{subscript}, {fault}") from None
        self.listing, self.places = listing, places
        self.key = listing.key(op)
        self.flags = sum(flag for flag in (HOST, DEVICE) if any(flag & p for p in places))
        self.bundles = bundles_of(listing, listing.order, [0] * len(places), reduces=bool(op))
        self.vote: Step | None = None
        self.host_steps: dict[Spec, Step] = {}
        self.script: tuple[Any, ...] | None = None  # those steps, for the native channel
        self.safe_table = b""  # the addresses that were last seen not to overlap


Known = tuple[Plan, PlainBatch, Keys]


def situation(call: Call, keys: Keys) -> object:
    """All that a plan depends on, but for the entries."""
    return call.kind, call.op, call.root, type(call.x), type(call.out), keys


class Plans:
    """A group's. Its collectives run one at a time, so they can share steps and one bucket."""

    def __init__(self) -> None:
        self.bucket = np.empty(BUCKET_BYTES, np.uint8)
        self._plans: dict[object, Plan] = {}

    @staticmethod
    def of(agreement: Agreement) -> Plans:
        return _by_group.get(agreement) or _by_group.setdefault(agreement, Plans())

    def find(self, key: object) -> Plan | None:
        return self._plans.get(key)

    def keep(self, key: object, plan: Plan) -> None:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan

    def recall(self, call: Call) -> Known | None:
        """For a valid call on contiguous host arrays that is like an earlier one."""
        x, out = call.x, call.out
        if type(call.root) is not int or not (call.op is None or type(call.op) is str):
            return None
        if x is None and out is None:
            return None
        keys, values, outs = containers.entries(x, out, has_x=x is not None)
        batch = PlainBatch.of(values, outs)
        if batch is None:
            return None
        plan = self._plans.get((situation(call, keys), batch.signature))
        if plan is None:
            return None
        if outs is not None and batch.table != plan.safe_table:
            if not batch.is_safe():
                return None
            plan.safe_table = batch.table
        return plan, batch, keys


_by_group: WeakKeys[Agreement, Plans] = WeakKeys()

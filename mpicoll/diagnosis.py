"""Explains, from every rank's report, why a step's signatures differ."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from mpicoll.call import FROM_ROOT, TO_ROOT, Kind
from mpicoll.errors import CollectiveError, MismatchError, PeerError, name_ranks, quote, shorten
from mpicoll.step import UNSIZED, Step, write_note

_MOST_VARIANTS = 5
_STACKED = frozenset({Kind.SCATTER, Kind.REDUCE_SCATTER, Kind.ALLTOALL})
_RAGGED = frozenset({Kind.GATHERV, Kind.ALLGATHERV, Kind.SCATTERV, Kind.ALLTOALLV})


class Variant(NamedTuple):
    """A signature in words. None stands for what the call does not have."""

    call: str
    dtype: str | None
    shape: str | None
    op: str | None
    root: int | None
    label: str | None

    def __str__(self) -> str:
        parts = zip(self._fields[1:], self[1:], strict=True)
        listed = ", ".join(f"{name}={shorten(str(v))}" for name, v in parts if v is not None)
        return f"{self.call}({listed})"


class Report(NamedTuple):
    """What a rank tells the others once a difference has been seen."""

    variant: Variant
    fault: str | None = None
    unsized: bool = False
    note: bytes | None = None


def report_on(step: Step, rank: int) -> Report:
    kind, spec = step.kind, step.spec
    dtype = shape = note = None
    if spec is not None:
        note = write_note(spec, step.origin) if rank == step.root else None
    if spec is not None and kind < Kind.BROADCAST_OBJECT:
        lead = ["N"] if kind in _STACKED else ["k"] if kind in _RAGGED else []
        dimensions = [*lead, *map(str, spec.shape)]
        dtype = spec.element.name
        shape = f"({', '.join(dimensions)}{',' if len(dimensions) == 1 else ''})"
    root = step.root if kind in FROM_ROOT or kind in TO_ROOT else None
    label = repr(step.label.text) if step.label.text else None
    return Report(
        Variant(str(kind), dtype, shape, step.op, root, label),
        None if step.fault is None else quote(step.fault),
        bool(step.flags & UNSIZED),
        note,
    )


def diagnose(context: str, reports: list[Report]) -> CollectiveError | None:
    """The error for a rank whose own arguments are good. None if the ranks agree after all."""
    faulty = [rank for rank, report in enumerate(reports) if report.fault is not None]
    if faulty:
        return PeerError(
            f"{context}: {name_ranks(faulty)} passed a bad argument. Rank {faulty[0]} raised "
            f"{reports[faulty[0]].fault}\nFix the call there. Nothing was written, and the group "
            "still works.",
            faulty,
        )

    makers: defaultdict[Variant, list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        variant = report.variant
        if report.unsized:
            # It would have taken whatever its root has, if that made the same call.
            of_root = reports[variant.root or 0].variant
            if of_root.call == variant.call:
                variant = variant._replace(dtype=of_root.dtype, shape=of_root.shape)
        makers[variant].append(rank)
    if len(makers) == 1:
        return None

    variants = sorted(makers, key=lambda variant: -len(makers[variant]))  # stable: ties go by rank
    fields = zip(Variant._fields, zip(*variants, strict=True), strict=True)
    differing = [name for name, values in fields if len(set(values)) > 1]
    differing = ["call"] if "call" in differing else differing
    lines = [f"  {name_ranks(makers[v])}: {v}" for v in variants[:_MOST_VARIANTS]]
    if len(variants) > _MOST_VARIANTS:
        lines.append(f"  and {len(variants) - _MOST_VARIANTS} more variants")
    if "call" in differing or "label" in differing:
        remedy = "Look for a call that some ranks skip or repeat"
    elif differing == ["shape"]:
        remedy = "Pass the same shape on every rank; only the v calls let axis 0 differ"
    else:
        remedy = f"Pass the same {' and '.join(differing)} on every rank"
    return MismatchError(
        f"{context}: ranks differ in {' and '.join(differing)}.\n"
        + "\n".join(lines)
        + f"\n{remedy}. Nothing was written, and the group still works.",
        (rank for variant in variants[1:] for rank in makers[variant]),
    )

"""Explains, from every rank's report, why a step's signatures differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from mpicoll._arrays.dtypes import Spec
from mpicoll._arrays.values import IntegerTooLarge
from mpicoll._engine.call import FROM_ROOT, FUSED, OF_BLOCKS, OF_ONE_ARRAY, TO_ROOT, Kind
from mpicoll._faults import repeats
from mpicoll.errors import MismatchError, PeerError, name_ranks, quote, shorten

T = TypeVar("T")

_MOST_VARIANTS = 5
_MOST_DIFFERENCES = 3
_UNHARMED = "Nothing was written, and the group still works."
_ROOTED = FROM_ROOT | TO_ROOT | {Kind.BROADCAST_MANY}
_STACKED = frozenset({Kind.SCATTER, Kind.REDUCE_SCATTER, Kind.ALLTOALL})
_RAGGED = frozenset({Kind.GATHERV, Kind.ALLGATHERV, Kind.SCATTERV, Kind.ALLTOALLV, Kind.FSUM})
_JOINING = _RAGGED - {Kind.SCATTERV} | {Kind.GATHER, Kind.ALLGATHER, Kind.ALLTOALL}
_JOINING |= {Kind.GRID_GATHER, Kind.GRID_ALLGATHER}


class Variant(NamedTuple):
    """A signature in words. None stands for what the call does not have."""

    call: str
    dtype: str | None
    shape: str | None
    op: str | None
    root: int | None
    label: str | None
    grid: str | None = None
    dims: str | None = None
    periodic: str | None = None
    halo: str | None = None
    along: str | None = None
    initial: str | None = None
    axis: str | None = None

    def with_terms(self, terms: Mapping[str, Any]) -> Variant:
        return self._replace(**terms)

    def __str__(self) -> str:
        parts = zip(self._fields[1:], self[1:], strict=True)
        listed = ", ".join(f"{name}={shorten(str(v))}" for name, v in parts if v is not None)
        return f"{self.call}({listed})"


class Report(NamedTuple):
    """What a rank tells the others once a difference has been seen."""

    variant: Variant
    fault: str | None = None
    unsized: bool = False
    joins: bool = False  # the call settles dtype and shape by itself
    overflows: bool = False


def report_on(
    kind: Kind, spec: Spec | None, op: str | None, root: int, label: str, fault: Exception | None
) -> Report:
    dtype = shape = None
    op = None if kind in FUSED else op  # which is told with the entries
    if spec is not None and (kind in OF_ONE_ARRAY or kind is Kind.ZEROS_SHARED):
        lead = ["N"] if kind in _STACKED else ["k"] if kind in _RAGGED else []
        lead = ["..."] if kind in OF_BLOCKS else lead
        dimensions = [*lead, *map(str, spec.shape)]
        dtype = spec.element.name
        shape = f"({', '.join(dimensions)}{',' if len(dimensions) == 1 else ''})"
    shown_root = root if kind in _ROOTED else None
    return Report(
        Variant(str(kind), dtype, shape, op, shown_root, repr(label) if label else None),
        None if fault is None else quote(fault),
        spec is None and kind in FROM_ROOT,
        kind in _JOINING,
        isinstance(fault, IntegerTooLarge),
    )


def diagnose(context: str, by_rank: list[Report] | dict[int, Report]) -> Exception | None:
    """The error for a rank whose own arguments are good. None if the ranks agree after all."""
    reports = by_rank if isinstance(by_rank, dict) else dict(enumerate(by_rank))
    faulty = [rank for rank, report in reports.items() if report.fault is not None]
    if faulty and all(reports[rank].overflows for rank in faulty):
        return OverflowError(
            f"{context}: {name_ranks(faulty)} passed a Python int that does not fit in int64. "
            f"{_UNHARMED}"
        )
    if faulty and all(str(reports[rank].fault).startswith("MemoryError") for rank in faulty):
        return PeerError(
            f"{context}: memory ran out on {name_ranks(faulty)}. Rank {faulty[0]} raised "
            f"{reports[faulty[0]].fault}\nFree some there, or move less at once. {_UNHARMED}",
            faulty,
        )
    if faulty:
        return PeerError(
            f"{context}: {name_ranks(faulty)} passed a bad argument. Rank {faulty[0]} raised "
            f"{reports[faulty[0]].fault}\nFix the call there. {_UNHARMED}",
            faulty,
        )

    makers: defaultdict[Variant, list[int]] = defaultdict(list)
    for rank, report in reports.items():
        variant = report.variant
        if report.unsized:
            # It would have taken whatever its root has, if that made the same call.
            of_root = reports[variant.root or 0].variant
            if of_root.call == variant.call:
                variant = variant._replace(dtype=of_root.dtype, shape=of_root.shape)
        makers[variant].append(rank)
    calls = {variant._replace(dtype=None, shape=None) for variant in makers}
    if len(makers) == 1 or (len(calls) == 1 and reports[min(reports)].joins):
        return None
    return _diagnose_variants(context, makers)


def diagnose_op(context: str, reports: list[Report]) -> Exception:
    """For a rank on which the function that was passed as op did not fail."""
    faulty = [rank for rank, report in enumerate(reports) if report.fault is not None]
    text = (
        f"{context}: op failed on {name_ranks(faulty)}. Rank {faulty[0]} raised "
        f"{reports[faulty[0]].fault}\n{_UNHARMED}"
    )
    overflows = all(reports[rank].overflows for rank in faulty)
    return OverflowError(text) if overflows else PeerError(text, faulty)


def diagnose_pieces(
    context: str, kind: Kind, specs: Mapping[int, Spec], root: int
) -> MismatchError:
    """For pieces, by rank, that cannot be joined."""
    makers: defaultdict[Variant, list[int]] = defaultdict(list)
    for rank, spec in specs.items():
        makers[report_on(kind, spec, None, root, "", None).variant].append(rank)
    return _diagnose_variants(context, makers)


def _diagnose_variants(context: str, makers: Mapping[Variant, list[int]]) -> MismatchError:
    fields = zip(Variant._fields, zip(*makers, strict=True), strict=True)
    differing = [name for name, values in fields if len(set(values)) > 1]
    differing = ["call"] if "call" in differing else differing
    if "call" in differing or "label" in differing:
        remedy = "Look for a call that some ranks skip or repeat"
    elif differing == ["shape"] and "..." in str(next(iter(makers)).shape):
        remedy = "Pass the same axes after the grid's on every rank"
    elif differing == ["shape"]:
        remedy = "Pass the same shape on every rank; only the v calls let axis 0 differ"
    else:
        remedy = f"Pass the same {' and '.join(differing)} on every rank"
    headline = f"ranks differ in {' and '.join(differing)}"
    if any(repeats.MARK in (variant.label or "") for variant in makers):
        headline, remedy = repeats.HEADLINE, repeats.REMEDY
    shown = {variant: str(variant) for variant in leading_variants(makers)}
    return _mismatch(f"{context}: {headline}", makers, shown, remedy)


def leading_variants(makers: Mapping[T, list[int]]) -> list[T]:
    """Those that a message shows, the commonest first. Ties go by rank."""
    return sorted(makers, key=lambda variant: -len(makers[variant]))[:_MOST_VARIANTS]


def diagnose_entries(
    context: str,
    makers: Mapping[T, list[int]],
    facts: Mapping[T, dict[str, str]],
    what: str = "entries, dtypes and shapes",
) -> MismatchError:
    """For a fused call. `facts` has each leading variant's op, length and entries, by name."""
    common, *others = facts.values()
    differences = [
        [name for name in common | other if common.get(name) != other.get(name)] for other in others
    ]
    names = list(dict.fromkeys(name for found in differences for name in found[:_MOST_DIFFERENCES]))
    unnamed = len({name for found in differences for name in found}) - len(names)
    if "container" in names:
        names, unnamed = ["container"], 0
    shown = {
        variant: ", ".join(shorten(f"{name}={told.get(name, 'absent')}") for name in names)
        for variant, told in facts.items()
    }
    listed = ", ".join(map(shorten, names)) + (f" and {unnamed} more" if unnamed else "")
    remedy = "Pass the same op" if names == ["op"] else f"Pass the same {what}"
    return _mismatch(
        f"{context}: ranks differ in {listed}", makers, shown, f"{remedy} on every rank"
    )


def _mismatch(
    headline: str, makers: Mapping[T, list[int]], shown: Mapping[T, str], remedy: str
) -> MismatchError:
    lines = [f"  {name_ranks(makers[variant])}: {text}" for variant, text in shown.items()]
    if len(makers) > len(shown):
        lines.append(f"  and {len(makers) - len(shown)} more variants")
    commonest = next(iter(shown))
    return MismatchError(
        "\n".join([f"{headline}.", *lines, f"{remedy}. {_UNHARMED}"]),
        (rank for variant, ranks in makers.items() if variant != commonest for rank in ranks),
    )

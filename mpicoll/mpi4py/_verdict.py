"""Decides from all ranks' reports whether their calls match by MPI's rules, and says how not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from mpicoll._faults.diagnosis import leading_variants
from mpicoll.errors import MismatchError, name_ranks, shorten
from mpicoll.mpi4py._calls import UNKNOWN, Report
from mpicoll.mpi4py._datatypes import Mix

Amounts = Collection[tuple[int, Mix]]

_MOST_TRANSFERS = 3
_REMEDIES = {
    "call": "Look for a call that some ranks skip or repeat",
    "counts": "Each rank has to expect just what the other sends",
}


def judge(context: str, reports: Sequence[Report]) -> MismatchError | None:
    facts: dict[str, list[object]] = {
        "call": [report.call for report in reports],
        "root": [report.root for report in reports],
        "op": [report.op for report in reports],
        "recvcounts": [report.counts for report in reports],
    }
    differing = {name: values for name, values in facts.items() if len({*values} - {None}) > 1}
    if "call" in differing:
        differing = {"call": differing["call"]}
    elif difference := _difference([piece for report in reports for piece in report.pieces]):
        differing[difference] = [frozenset(report.pieces) or None for report in reports]
    if differing:
        what = " and ".join(differing)
        remedy = _REMEDIES.get(what, f"Pass the same {what} on every rank")
        lines = _calls_of(reports, range(len(reports)))
        return _mismatch(context, what, lines, remedy, _outliers(reports, differing.values()))
    return _judge_traffic(context, reports)


def _difference(amounts: Amounts) -> str | None:
    if len({mix for size, mix in amounts if size and mix.shares}) > 1:
        return "dtype"
    return "count" if len({size for size, _ in amounts}) > 1 else None


def _outliers(reports: Sequence[Report], columns: Iterable[list[object]]) -> set[int]:
    """Those that are at odds with themselves, or else with the commonest value."""
    found = {rank for rank, report in enumerate(reports) if _difference(report.pieces)}
    for values in columns if not found else ():
        makers = defaultdict(list)
        for rank, value in enumerate(values):
            if value is not None:
                makers[value].append(rank)
        del makers[leading_variants(makers)[0]]
        found.update(chain(*makers.values()))
    return found


def _judge_traffic(context: str, reports: Sequence[Report]) -> MismatchError | None:
    # By sender and receiver: what is sent, and what is expected. Neighbours may have several edges.
    pairs: defaultdict[tuple[int, int], tuple[list[tuple[int, Mix]], ...]]
    pairs = defaultdict(lambda: ([], []))
    for rank, report in enumerate(reports):
        for side, traffic in enumerate(report.traffic or ()):
            for peer, size, mix in zip(*traffic, strict=False):
                pairs[(peer, rank) if side else (rank, peer)][side].append((size, mix))
    known = {r for r, report in enumerate(reports) if report.traffic != (UNKNOWN, UNKNOWN)}
    wrong = {
        pair: difference
        for pair, sides in sorted(pairs.items())
        if known.issuperset(pair) and (difference := _pair_difference(*sides))
    }
    if not wrong:
        return None
    shown, lines = list(wrong)[:_MOST_TRANSFERS], []
    for sender, receiver in shown:
        sent, expected = map(_amounts_in_words, pairs[sender, receiver])
        lines.append(f"  rank {sender} sends {sent} to rank {receiver}, which expects {expected}")
    if len(wrong) > len(shown):
        lines.append(f"  and {len(wrong) - len(shown)} more such pairs")
    lines += _calls_of(reports, sorted({*chain(*shown)}))
    what = "dtype" if "dtype" in wrong.values() else "counts"
    return _mismatch(context, what, lines, _REMEDIES["counts"], {*chain(*wrong)})


def _pair_difference(sent: Amounts, expected: Amounts) -> str | None:
    if len(sent) == len(expected) == 1:
        return _difference([*sent, *expected])
    totals = {sum(size for size, _ in amounts) for amounts in (sent, expected)}
    return "count" if len(totals) > 1 else None


def _amounts_in_words(amounts: Amounts) -> str:
    return " and ".join(f"{mix.count_in(size)} of {mix}" for size, mix in amounts) or "nothing"


def _call_in_words(report: Report) -> str:
    parts = []
    if len(pieces := list(dict.fromkeys(report.pieces))) == 1:
        parts += [f"dtype={mix}, count={mix.count_in(size)}" for size, mix in pieces]
    elif pieces:
        sent, expected = (_amounts_in_words([piece]) for piece in pieces)
        parts.append(f"sends {sent} to each, expects {expected} from each")
    counts = report.counts and shorten(str(list(report.counts)))
    others = {"recvcounts": counts, "op": report.op, "root": report.root}
    parts += [f"{name}={value}" for name, value in others.items() if value is not None]
    return f"{report.call}({', '.join(parts)})" if parts else report.call


def _calls_of(reports: Sequence[Report], ranks: Iterable[int]) -> list[str]:
    makers = defaultdict(list)
    for rank in ranks:
        place = reports[rank].place
        makers[_call_in_words(reports[rank]) + f"\n    at {place}" * bool(place)].append(rank)
    lines = [f"  {name_ranks(makers[text])}: {text}" for text in leading_variants(makers)]
    return lines + [f"  and {len(makers) - len(lines)} more variants"] * (len(makers) > len(lines))


def _mismatch(
    context: str, what: str, lines: list[str], remedy: str, ranks: Iterable[int]
) -> MismatchError:
    headline = f"{context}: ranks differ in {what}."
    return MismatchError("\n".join([headline, *lines, f"{remedy}. Nothing was written."]), ranks)

"""The calls in which ranks settle who belongs to a new group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from mpicoll._arrays.dtypes import digest
from mpicoll._calls import names
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.plan import Plan
from mpicoll._calls.recipe import Recipe, checked_ranks
from mpicoll._engine._native import LAST_TAG, Operation
from mpicoll._engine.call import BARRIER, Call, Kind
from mpicoll._engine.inner import Program
from mpicoll._faults.members import FEW_RANKS, neighbours
from mpicoll._gpu.step import Step
from mpicoll.errors import MismatchError, PeerError, Refusal, in_context, name_ranks, quote, shorten

_INVITATION_TAG = LAST_TAG + 1
_MOST_VARIANTS = 5


class Invitation(NamedTuple):
    ranks: tuple[int, ...]
    name: str | None
    fault: str | None = None

    def __str__(self) -> str:
        return f"ranks={list(self.ranks)}, name={self.name!r}"


class Discord(MismatchError):
    """Ranks disagree on who takes part, so some of them cannot be told in step."""


def _mismatch(
    context: str, subject: str, said: Iterable[tuple[int, Hashable]], remedy: str
) -> MismatchError | None:
    makers: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, variant in sorted(said, key=lambda pair: pair[0]):
        makers[variant].append(rank)
    if len(makers) < 2:
        return None
    variants = sorted(makers, key=lambda variant: -len(makers[variant]))
    lines = [f"  {name_ranks(makers[v])}: {shorten(str(v))}" for v in variants[:_MOST_VARIANTS]]
    return MismatchError(
        "\n".join([f"{context}: ranks differ in {subject}.", *lines, remedy]),
        (rank for variant in variants[1:] for rank in makers[variant]),
    )


def plan_split(agreement: Agreement, call: Call) -> Plan:
    """Its result is the ranks of this one's color, in their new order."""
    recipe: Recipe = call.x
    recipe.check()
    key = agreement.rank if recipe.key is None else recipe.key

    def run(_: Operation | None) -> Program[tuple[int, ...]]:
        yield from agreement.agree(Step(BARRIER))
        wishes = yield from agreement.inner.allgather_objects((recipe.color, key, recipe.name))
        colors, keys, titles = zip(*wishes, strict=True)
        parts: defaultdict[Hashable, list[int]] = defaultdict(list)
        for rank, color in enumerate(colors):
            if color is not None:
                parts[color].append(rank)
        for ranks in parts.values():
            if error := _mismatch(
                agreement.context,
                "name",
                ((rank, repr(titles[rank])) for rank in ranks),
                "Pass one name on all ranks of a new group. None was made.",
            ):
                raise Refusal(error)
        return tuple(sorted(parts[recipe.color], key=keys.__getitem__))

    return Plan(run)


def plan_declare(agreement: Agreement, call: Call) -> Plan:
    """Its result is the declaration, checked, and in one order on all ranks."""
    if not isinstance(call.x, Mapping):
        raise TypeError(f"groups must be a dict of names to lists of ranks; got {call.x!r}")
    declared = {
        names.checked_free(name): checked_ranks(ranks, agreement.size, f"groups[{name!r}]")
        for name, ranks in call.x.items()
    }
    declared = dict(sorted(declared.items()))

    allgather = agreement.inner.allgather_objects

    def run(_: Operation | None) -> Program[dict[str, tuple[int, ...]]]:
        yield from agreement.agree(Step(BARRIER))
        if len(set((yield from allgather(digest(repr(declared)))))) == 1:
            return declared
        everyones = yield from allgather(declared)
        errors = (
            _mismatch(
                agreement.context,
                f"the members of {name!r}",
                ((rank, theirs.get(name, "not declared")) for rank, theirs in enumerate(everyones)),
                "Declare the same groups on every rank. None was made.",
            )
            for name in sorted(set().union(*everyones))
        )
        raise Refusal(next(filter(None, errors)))

    return Plan(run)


def plan_subgroup(agreement: Agreement, call: Call) -> Plan:
    """Only members call, so they compare their arguments in messages: each with its neighbours,
    and with all only to explain a difference.

    Two ranks make the subgroups that they share in one order, so each pair's messages line up.
    """
    recipe: Recipe = call.x
    context, inner = agreement.context, agreement.inner
    ring = sorted(recipe.ranks)
    place, size = ring.index(agreement.rank), len(ring)
    fault, mine = None, Invitation(recipe.ranks, recipe.name)
    try:
        recipe.check()
    except (TypeError, ValueError) as error:
        fault, mine = error, Invitation(recipe.ranks, None, quote(error))

    said = {agreement.rank: mine}

    def start(kind: Kind, peer: int, record: object = None) -> Operation:
        return inner.start(Call(kind, record, dst=peer, src=peer, tag=_INVITATION_TAG), call.kind)

    def compare_with(peers: list[int]) -> Program[None]:
        members = set(ring)
        sends = [start(Kind.SEND_OBJECT, peer, mine) for peer in peers]
        receives = {peer: start(Kind.RECV_OBJECT, peer) for peer in peers}
        while receives:
            for peer in [peer for peer, receive in receives.items() if receive.done]:
                theirs = said[peer] = yield from inner.outcome(receives.pop(peer))
                if set(theirs.ranks) != members:
                    raise Refusal(_discord(context, said))
            yield False
        for send in sends:
            yield from inner.outcome(send)

    def do_all_agree() -> Program[bool]:
        agree = fault is None and len(set(said.values())) == 1
        for step in (1 << power for power in range((size - 1).bit_length())):
            send = start(Kind.SEND_OBJECT, ring[(place + step) % size], agree)
            agree &= yield from inner.outcome(start(Kind.RECV_OBJECT, ring[place - step]))
            yield from inner.outcome(send)
        return agree

    def run(_: Operation | None) -> Program[tuple[int, ...]]:
        yield from compare_with([ring[other] for other in neighbours(place, size)])
        if size > FEW_RANKS and not (yield from do_all_agree()):
            yield from compare_with([peer for peer in ring if peer not in said])
        if fault is not None:
            raise Refusal(in_context(fault, context))
        if faulty := sorted(peer for peer, theirs in said.items() if theirs.fault):
            text = f"{name_ranks(faulty)} passed a bad argument: {said[faulty[0]].fault}"
            raise Refusal(PeerError(f"{context}: {text}\nThe group still works.", faulty))
        remedy = "Pass the same list and name on every member. The group still works."
        if error := _mismatch(context, "their arguments", said.items(), remedy):
            raise Refusal(error)
        return recipe.ranks

    return Plan(run, invited=tuple(ring) if size > FEW_RANKS else ())


def _discord(context: str, said: dict[int, Invitation]) -> Discord:
    remedy = "Members pass the same list, and make shared groups in one order. The group is broken."
    error = _mismatch(context, "who the members are", said.items(), remedy)
    assert error is not None
    return Discord(str(error), error.ranks)

"""The calls in which ranks settle who belongs to a new group."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mpicoll._arrays.dtypes import digest
from mpicoll._calls import objects
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.mailbox import Mailbox
from mpicoll._engine.call import MAX_TAG, Call, Label
from mpicoll._groups import names
from mpicoll._groups.recipe import Recipe, checked_ranks
from mpicoll.agreement import Agreement
from mpicoll.errors import (
    MismatchError,
    PeerError,
    Refusal,
    in_context,
    name_call,
    name_ranks,
    quote,
    shorten,
)
from mpicoll.operation import Transfer
from mpicoll.step import Program

_INVITATION_TAG = MAX_TAG + 1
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


def start_split(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    """Its result is the ranks of this one's color, in their new order."""
    recipe: Recipe = call.x
    recipe.check()
    key = agreement.rank if recipe.key is None else recipe.key
    wish = replace(call, x=(recipe.color, key, recipe.name))
    gathering = objects.start_gather(agreement, wish, label, arrays)

    def run() -> Program[tuple[int, ...]]:
        colors, keys, titles = zip(*(yield from gathering), strict=True)
        parts: defaultdict[Hashable, list[int]] = defaultdict(list)
        for rank, color in enumerate(colors):
            if color is not None:
                parts[color].append(rank)
        for ranks in parts.values():
            if error := _mismatch(
                name_call(str(call.kind), agreement.group),
                "name",
                ((rank, repr(titles[rank])) for rank in ranks),
                "Pass one name on all ranks of a new group. None was made.",
            ):
                raise Refusal(error)
        return tuple(sorted(parts[recipe.color], key=keys.__getitem__))

    return run()


def start_declare(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    """Its result is the declaration, checked, and in one order on all ranks."""
    if not isinstance(call.x, Mapping):
        raise TypeError(f"groups must be a dict of names to lists of ranks; got {call.x!r}")
    declared = {
        names.checked_free(name): checked_ranks(ranks, agreement.size, f"groups[{name!r}]")
        for name, ranks in call.x.items()
    }
    declared = dict(sorted(declared.items()))

    def allgather(value: object) -> Program[list[Any]]:
        return objects.start_gather(agreement, replace(call, x=value), label, arrays)

    def run() -> Program[dict[str, tuple[int, ...]]]:
        if len(set((yield from allgather(digest(repr(declared)))))) == 1:
            return declared
        everyones = yield from allgather(declared)
        errors = (
            _mismatch(
                name_call(str(call.kind), agreement.group),
                f"the members of {name!r}",
                ((rank, theirs.get(name, "not declared")) for rank, theirs in enumerate(everyones)),
                "Declare the same groups on every rank. None was made.",
            )
            for name in sorted(set().union(*everyones))
        )
        raise Refusal(next(filter(None, errors)))

    return run()


def start_subgroup(
    group: str, rank: int, mailbox: Mailbox, recipe: Recipe
) -> tuple[Program[Any], list[Transfer]]:
    """Only members call, so they compare their arguments in messages.

    Two ranks make the subgroups that they share in one order, so each pair's messages line up.
    """
    context = name_call(str(recipe.kind), group)
    peers = [peer for peer in recipe.ranks if peer != rank]
    sends, receives = ([Transfer(peer, _INVITATION_TAG) for peer in peers] for _ in range(2))
    fault, mine = None, Invitation(recipe.ranks, recipe.name)
    try:
        recipe.check()
    except (TypeError, ValueError) as error:
        fault, mine = error, Invitation(recipe.ranks, None, quote(error))

    def run() -> Program[tuple[int, ...]]:
        said, members, contents = {rank: mine}, set(recipe.ranks), pickle.dumps(mine)
        programs = [
            *(mailbox.send(transfer, contents) for transfer in sends),
            *map(mailbox.receive, receives),
        ]
        pending = dict(zip(programs, (*sends, *receives), strict=True))
        try:
            while pending:
                for program, transfer in list(pending.items()):
                    try:
                        next(program)
                    except StopIteration as stop:
                        del pending[program]
                        transfer.finished = True
                        if transfer.matched:
                            assert transfer.peer is not None
                            theirs = said[transfer.peer] = pickle.loads(stop.value)
                            if set(theirs.ranks) != members:
                                raise Refusal(_discord(context, said)) from None
                yield False
        finally:
            for program in pending:
                program.close()
        if fault is not None:
            raise Refusal(in_context(fault, context))
        if faulty := sorted(peer for peer, theirs in said.items() if theirs.fault):
            text = f"{name_ranks(faulty)} passed a bad argument: {said[faulty[0]].fault}"
            raise Refusal(PeerError(f"{context}: {text}\nThe group still works.", faulty))
        remedy = "Pass the same list and name on every member. The group still works."
        if error := _mismatch(context, "their arguments", said.items(), remedy):
            raise Refusal(error)
        return recipe.ranks

    return run(), [*sends, *receives]


def _discord(context: str, said: dict[int, Invitation]) -> Discord:
    remedy = "Members pass the same list, and make shared groups in one order. The group is broken."
    error = _mismatch(context, "who the members are", said.items(), remedy)
    assert error is not None
    return Discord(str(error), error.ranks)

"""The calls that join pieces, in which an empty piece or a narrower string is no mismatch.

Nor is an axis that some ranks count from the end. Their signatures differ all the same, so that
plain calls pay nothing. Ranks then settle here what the pieces are joined at.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from mpicoll._arrays.dtypes import Origin, Spec, read_note, spec_of, write_note
from mpicoll._arrays.pieces import deciding, joined_shape, widest
from mpicoll._calls.agreement import REQUIRES_GRAD, Agreement
from mpicoll._calls.autograd import lineage
from mpicoll._engine._native import FAULTY, Operation
from mpicoll._engine.call import BROADCAST_OBJECT, EXCHANGE, REDISTRIBUTE, SCATTER, Call
from mpicoll._engine.inner import Program
from mpicoll._faults.diagnosis import diagnose_entries, diagnose_pieces, leading_variants
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport
from mpicoll.errors import Refusal

T = TypeVar("T")

_MOST_LISTED = 8


class Terms(NamedTuple):
    """What ranks compare, besides the call, its root and its label."""

    rows: Mapping[str, Spec]  # of each array, by its name; none on a rank that only receives
    is_empty: bool
    axes: Mapping[str, int]  # as given, first the one that pieces are joined along
    others: Mapping[str, Any] = {}


def agree(
    agreement: Agreement, step: Step, held: Operation | None, *, is_empty: bool = False
) -> Program[int]:
    """As `Agreement.agree`. With FAULTY in the result, `step.spec` is now the joined one."""
    terms = Terms({"x": step.spec} if step.spec else {}, is_empty, {"axis": step.axis})
    met, rows = yield from settle(agreement, step, held, terms, step.spec.key if step.spec else 0)
    if step.movement is not SCATTER:
        step.spec = rows["x"]
    else:
        note = step.spec and write_note(step.spec, step.origin)
        note = yield from agreement.inner.run(Call(BROADCAST_OBJECT, note, root=step.root))
        step.spec, step.origin = read_note(note)
    return met


def settle(
    agreement: Agreement, step: Step, held: Operation | None, terms: Terms, key: int
) -> Program[tuple[int, Mapping[str, Spec]]]:
    """The flags of all ranks, and the rows to join at. `key` is the engine's for these terms."""
    if held is not None and held.lacks_memory:
        return (yield from agreement.agree(step, held)), terms.rows
    met = yield from agreement.meet(step, key, held)
    if not met & FAULTY:
        return met, terms.rows
    yield from agreement.explain(replace(step, spec=None) if step.axis else step)
    notes = {name: write_note(row, Origin.NUMPY) for name, row in terms.rows.items()}
    told = yield from agreement.inner.allgather_objects((notes, *terms[1:]))
    everyone = [
        Terms({name: read_note(note)[0] for name, note in notes.items()}, *rest)
        for notes, *rest in told
    ]
    rows = _joined(agreement, everyone, step.root)
    if met & REQUIRES_GRAD:  # which a meeting of ranks that differ leaves aside
        yield from lineage.compare(agreement.lineage, agreement.inner, agreement.kind, step.root)
    return met, rows


def confirmed(
    agreement: Agreement, prepare: Callable[[], tuple[T, int]]
) -> Program[tuple[T, Transport]]:
    """`prepare` makes this rank's outputs, and gives any flags of its own."""
    try:
        prepared, flags = prepare()
    except Exception as fault:  # torch reports a full GPU as a RuntimeError
        yield from agreement.refuse(fault)
        raise
    return prepared, (yield from agreement.confirm(flags | agreement.arrays.flags))


def _joined(agreement: Agreement, everyone: list[Terms], root: int) -> dict[str, Spec]:
    if any(terms.others != everyone[0].others for terms in everyone):
        raise _differing(agreement, dict(enumerate(_in_words(t.others) for t in everyone)))
    holders = [rank for rank, terms in enumerate(everyone) if terms.rows]
    are_empty, rows = [everyone[rank].is_empty for rank in holders], {}
    for name in sorted(everyone[holders[0]].rows):
        all_specs = [everyone[rank].rows[name] for rank in holders]
        specs = {holders[index]: all_specs[index] for index in deciding(all_specs, are_empty)}
        shape = next(iter(specs.values())).shape
        axis = _common_axis(agreement, everyone, len(shape) + 1)
        if len({(spec.element.family, spec.shape) for spec in specs.values()}) > 1:
            if axis or agreement.kind in (REDISTRIBUTE, EXCHANGE):
                facts = {rank: _facts_of(name, spec, axis) for rank, spec in specs.items()}
                raise _differing(agreement, facts, "dtype, and the same shape but for k,")
            raise Refusal(diagnose_pieces(agreement.context, agreement.kind, specs, root))
        rows[name] = spec_of(widest(spec.element for spec in specs.values()), shape)
    return rows


def _common_axis(agreement: Agreement, everyone: list[Terms], ndim: int) -> int:
    found = {tuple(a + ndim * (a < 0) for a in terms.axes.values()) for terms in everyone}
    if len(found) > 1:
        raise _differing(agreement, dict(enumerate(_in_words(t.axes) for t in everyone)))
    return found.pop()[0]


def _facts_of(name: str, row: Spec, axis: int) -> dict[str, str]:
    lengths = joined_shape(list(map(str, row.shape)), axis, "k")
    shape = f"({', '.join(lengths)}{'' if row.shape else ','})"
    return {f"{name}.dtype": row.element.name, f"{name}.shape": shape}


def _in_words(values: Mapping[str, Any]) -> dict[str, str]:
    """A long list by its items, so that a message shows those that differ."""
    words: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, list) and len(value) > _MOST_LISTED:
            words |= {f"{name}[{index}]": str(item) for index, item in enumerate(value)}
        else:
            words[name] = str(value)
    return words


def _differing(
    agreement: Agreement, facts: Mapping[int, dict[str, str]], what: str = "arguments"
) -> Refusal:
    makers: defaultdict[frozenset[tuple[str, str]], list[int]] = defaultdict(list)
    for rank, own in facts.items():
        makers[frozenset(own.items())].append(rank)
    leading = {variant: facts[makers[variant][0]] for variant in leading_variants(makers)}
    return Refusal(diagnose_entries(agreement.context, makers, leading, what))

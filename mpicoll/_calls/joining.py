"""The calls that join pieces, in which an empty piece or a narrower string is no mismatch.

Their signatures differ all the same, so that plain calls pay nothing. Ranks then settle here what
the pieces are joined at.
"""

from __future__ import annotations

from mpicoll._arrays.dtypes import Spec, read_note, spec_of, write_note
from mpicoll._arrays.pieces import deciding, widest
from mpicoll._calls.agreement import REQUIRES_GRAD, Agreement
from mpicoll._calls.autograd import lineage
from mpicoll._engine._native import FAULTY, Operation
from mpicoll._engine.inner import Program
from mpicoll._faults.diagnosis import diagnose_pieces
from mpicoll._gpu.step import Step
from mpicoll.errors import Refusal


def agree(
    agreement: Agreement, step: Step, held: Operation | None, *, is_empty: bool = False
) -> Program[int]:
    """As `Agreement.agree`. With FAULTY in the result, `step.spec` is now the joined one."""
    assert step.spec is not None
    if held is not None and held.lacks_memory:
        return (yield from agreement.agree(step, held))
    met = yield from agreement.meet(step, step.spec.key, held)
    if met & FAULTY:
        yield from agreement.explain(step)
        mine = write_note(step.spec, step.origin), is_empty
        notes, are_empty = zip(*(yield from agreement.inner.allgather_objects(mine)), strict=True)
        specs = [read_note(note)[0] for note in notes]
        step.spec = _joined(agreement, {r: specs[r] for r in deciding(specs, are_empty)}, step.root)
        if met & REQUIRES_GRAD:  # which a meeting of ranks that differ leaves aside
            yield from lineage.compare(
                agreement.lineage, agreement.inner, agreement.kind, step.root
            )
    return met


def _joined(agreement: Agreement, specs: dict[int, Spec], root: int) -> Spec:
    if len({(spec.element.family, spec.shape) for spec in specs.values()}) > 1:
        raise Refusal(diagnose_pieces(agreement.context, agreement.kind, specs, root))
    return spec_of(widest(s.element for s in specs.values()), next(iter(specs.values())).shape)

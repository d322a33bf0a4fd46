"""The error for a message that is not what its receive asked for."""

from __future__ import annotations

from mpicoll._arrays.dtypes import Spec
from mpicoll._engine.call import Kind
from mpicoll.errors import MismatchError, name_call


def misfit(
    kind: Kind, group: str, src: int, is_object: bool, spec: Spec, expected: Spec | None
) -> MismatchError | None:
    if is_object != (kind is Kind.RECV_OBJECT):
        sent, call = ("an object", "recv_object") if is_object else ("an array", "recv")
        problem = f"{sent}, which takes {call}"
    elif expected is not None and expected.key != spec.key:
        problem = f"{spec}, but out is {expected}. Pass an out that matches, or none"
    else:
        return None
    context = name_call(str(kind), group)
    return MismatchError(f"{context}: rank {src} sent {problem}. The message is consumed.", [src])

"""Ties a call's results to its inputs, and makes sure that all ranks will go back through it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpicoll._arrays.dtypes import RANK_OPS
from mpicoll._arrays.tensors import TORCH
from mpicoll._calls.arguments import is_pieces
from mpicoll._calls.autograd import trees
from mpicoll._calls.autograd.adjoints import ADJOINTS, Forward, Gradients, obstacle
from mpicoll._calls.autograd.trees import Path
from mpicoll._engine.call import FUSED, Call, Kind
from mpicoll._engine.inner import Inner, Program
from mpicoll.errors import CollectiveError, MismatchError, name_call

_SCATTERS = Kind.SCATTER, Kind.SCATTERV, Kind.GRID_SCATTER
_BROADCASTS = Kind.BROADCAST, Kind.BROADCAST_MANY
_WITH_RESULTS = frozenset({*ADJOINTS, Kind.SENDRECV})
_DETACH = "If no gradient is meant to pass, detach() the input"


class Route(Protocol):
    """The wrappers that a call came through."""

    @property
    def branch(self) -> str:
        """Tells a wrapper's groups apart, each of which numbers its own calls."""

    def outermost(self) -> Any:
        """The Group that the program called; None if that has taken on other groups since."""


class Peers(NamedTuple):
    """What the ranks have told each other about one call."""

    absent: int | None  # the lowest rank whose result will have no history
    root_requires_grad: bool
    entries: set[Path]  # the root's, in a broadcast_many


class Lineage:
    """Of a call with an input that requires grad, or whose root may have one."""

    def __init__(
        self, call: Call, inputs: dict[Path, Any], group: str, size: int, route: Route
    ) -> None:
        from mpicoll._calls.autograd import node

        self._inputs, self._route = inputs, route
        self._context = name_call(str(call.kind), group)
        is_alltoallv = call.kind is Kind.ALLTOALLV
        in_pieces = isinstance(call.x, (list, tuple)) if is_alltoallv else is_pieces(call.x)
        self._forward = Forward.of(call, in_pieces=in_pieces)
        self._obstacle = obstacle(call, size)
        self._place = node.take_place()
        self._peers = Peers(None, False, set())
        self.entries = _positions(call.x, inputs) if call.kind is Kind.BROADCAST_MANY else set()

    @property
    def needs_peers(self) -> bool:
        """Whether the other ranks have to hear that this one's input requires grad."""
        return bool(self._inputs) and self._obstacle is None

    def hear(self, peers: Peers) -> None:
        self._peers = peers

    def note_cut(self, counts: list[int], order: Any = None) -> None:
        """What an uneven call has learned, which its backward pass then need not ask again."""
        self._forward = self._forward._replace(counts=list(counts), order=order)

    def _tracked(self, result: Any) -> dict[Path, Any]:
        found = dict(trees.leaves(result))
        if self._forward.kind not in (*FUSED, Kind.EXCHANGE):
            return {(0,): result[0]} if isinstance(result, tuple) else found  # with its counts
        if self._inputs:
            lead = (0,) if self._forward.with_counts else ()
            paths = {(*lead, *start) for path in self._inputs for start in trees.prefixes(path)}
        else:
            paths = {path for path, at in trees.by_position(result) if at in self._peers.entries}
        return {path: array for path, array in found.items() if path in paths}

    def attach(self, result: Any, number: int) -> Any:
        """Once the call has succeeded. `number` is its place among its group's collectives."""
        from mpicoll._calls.autograd import node

        absent, is_tracked = self._peers.absent, self._inputs or self._peers.root_requires_grad
        if result is None or not is_tracked or not (tracked := self._tracked(result)):
            return result
        context = f"backward() through {self._context}"
        backward: Callable[[Gradients], Gradients]
        if self._obstacle is not None:
            backward = partial(_fail, RuntimeError, f"{context}: {self._obstacle}. {_DETACH}.")
        elif absent is not None:
            problem = (
                f"{context}: every rank has to take part, but rank {absent}'s result does "
                "not require grad. There, under grad mode and with no out=, pass a tensor that "
                f"requires grad, or nothing if it only receives. {_DETACH}."
            )
            backward = partial(_fail, partial(MismatchError, ranks=[absent]), problem)
        else:
            name = f"{self._forward.kind} #{number}{self._route.branch}"
            backward = partial(_go_back, self._forward, self._route, name, context)
        return trees.replaced(result, node.attach(backward, self._inputs, tracked, self._place))


def _positions(container: Any, inputs: dict[Path, Any]) -> set[Path]:
    """Of these inputs, and of all that holds them."""
    found = (at for path, at in trees.by_position(container) if path in inputs)
    return {start for positions in found for start in trees.prefixes(positions)}


def _fail(kind: Callable[[str], Exception], message: str, _: Gradients) -> Gradients:
    raise kind(message)


def _go_back(
    forward: Forward, route: Route, name: str, context: str, gradients: Gradients
) -> Gradients:
    """The label keeps this from pairing with any call but the backward pass of the same one."""
    if (group := route.outermost()) is None:
        raise RuntimeError(f"{context}: its wrapper has another group now. Redo the forward pass")
    label = group.label
    group.label = f"backward() of {name}"
    try:
        return ADJOINTS[forward.kind](group, forward, gradients)
    except CollectiveError as error:
        error.args = (f"{error}\nThis was {context}, which every rank has to run.",)
        raise
    finally:
        group.label = label


def _only_receives(call: Call, rank: int) -> bool:
    has_no_input = call.kind in _SCATTERS or (call.kind in _BROADCASTS and call.x is None)
    return has_no_input and rank != call.root


def trace(
    call: Call, group: str, rank: int, size: int, find_route: Callable[[], Route]
) -> Lineage | None:
    """For a valid call, on its caller's thread. None if its result will have no history."""
    torch = sys.modules.get(TORCH)
    if not torch or call.out is not None or call.kind not in _WITH_RESULTS:
        return None
    if not torch.is_grad_enabled() or (isinstance(call.op, str) and call.op in RANK_OPS):
        return None
    if call.kind is Kind.EXSCAN and call.counts is not None:
        call = call._replace(x=(call.x, call.counts))
    inputs = {}
    if not _only_receives(call, rank):
        inputs = {path: x for path, x in trees.leaves(call.x, torch.Tensor) if x.requires_grad}
        if not inputs:
            return None
    return Lineage(call, inputs, group, size, find_route())


def compare(lineage: Lineage | None, inner: Inner, kind: Kind, root: int) -> Program[None]:
    """On every rank, once they have met and some input requires grad."""
    is_source = lineage is not None and lineage.needs_peers
    entries = None
    if kind is Kind.BROADCAST_MANY:
        entries = lineage.entries if lineage and inner.rank == root else None
        entries = yield from inner.run(Call(Kind.BROADCAST_OBJECT, entries, root=root))
    # The lowest rank that cannot go back, and whether the root's input requires grad.
    own = np.array([inner.size if lineage else inner.rank, not (is_source and inner.rank == root)])
    absent, has_plain_root = (yield from inner.run(Call(Kind.ALLREDUCE, own, op="min"))).tolist()
    if lineage is not None:
        lineage.hear(
            Peers(absent if absent < inner.size else None, not has_plain_root, entries or set())
        )

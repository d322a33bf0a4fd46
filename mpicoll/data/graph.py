"""Looks into a pipeline, and rewires it.

The root is the last stage. Stages compare by identity. Every function takes time linear in the
size of the graph, whatever its depth, shared stages and cycles, and none touches the data.
"""

from __future__ import annotations

from typing import TypeAlias, TypeVar, cast

from mpicoll.data.node import Node
from mpicoll.data.stages import Stage
from mpicoll.data.topology import Topology, checked_stage

__all__ = [
    "Graph",
    "dispatch_ancestor",
    "find",
    "non_dispatching_branches",
    "remove",
    "replace",
    "replicable_branches",
    "traverse",
]

Graph: TypeAlias = dict[int, tuple[Stage, "Graph"]]
S = TypeVar("S", bound=Stage)


def traverse(root: Stage) -> Graph:
    """`{id(root): (root, inputs)}`, where `inputs` has the same form.

    Repeated inputs collapse, and an edge that closes a cycle is dropped. A shared stage shows on
    each path to it, as the same tuple.
    """
    topology = Topology(root)
    entries: list[tuple[Stage, Graph]] = []
    for stage, sources in zip(topology.stages, topology.inputs, strict=True):
        inputs = {id(topology.stages[source]): entries[source] for source in sources}
        entries.append((cast(Stage, stage), inputs))
    return {id(root): entries[-1]}


def find(root: Stage, kind: type[S]) -> list[S]:
    """The stages of exactly that class, each once, depth first from the root."""
    if not isinstance(kind, type):
        raise TypeError(f"kind must be a class of stage, such as Shuffle; got {kind!r}")
    topology = Topology(root)
    return cast(list[S], topology.in_preorder(topology.where(lambda stage: type(stage) is kind)))


def replace(root: Stage, old: Stage, new: Stage) -> Stage:
    """Makes the consumers of `old` read `new`, in place, and returns the root.

    `new` may itself read `old`. If `old` is not in the pipeline, nothing changes.
    """
    checked_stage(old, "old")
    consumers = _short_of(checked_stage(root, "the pipeline"), old)
    wrappers = _short_of(checked_stage(new, "new"), old)
    for key, stage in consumers.items():
        if key not in wrappers and any(source is old for source in stage.inputs):
            stage.inputs = [new if source is old else source for source in stage.inputs]
    return new if root is old else root


def remove(root: Stage, stage: Stage) -> Stage:
    """Makes the consumers of a stage read its one input, in place, and returns the root."""
    sources = {id(source): source for source in checked_stage(stage, "stage").inputs}
    if len(sources) != 1:
        raise ValueError(
            f"only a stage with one input can be removed, and {stage.describe()} has "
            f"{len(sources)}. Use replace"
        )
    return replace(root, stage, cast(Stage, stage.inputs[0]))


def replicable_branches(root: Stage) -> list[Stage]:
    """The last stages that can be copied to workers, with all that is upstream of them.

    One that has another upstream is left out, so that the stages they share run once.
    """
    topology = Topology(root)
    return cast(list[Stage], topology.in_preorder(topology.replicable_branches()))


def dispatch_ancestor(root: Stage) -> Stage | None:
    """The lowest common ancestor of the dispatch points and of all that they read, if any.

    It runs once in the job, and its items are the ones dealt.
    """
    topology = Topology(root)
    number = topology.dispatch_ancestor()
    return None if number is None else cast(Stage, topology.stages[number])


def non_dispatching_branches(root: Stage) -> list[Stage]:
    """The last stages that have no dispatch point upstream. Each needs a `shard` of its own."""
    topology = Topology(root)
    points = topology.where(lambda stage: stage._is_dispatch)
    return cast(list[Stage], topology.in_preorder(topology.frontier(points, leaves=points)))


def _short_of(start: Node, barrier: Node) -> dict[int, Node]:
    """The stages that `start` reaches without passing through `barrier`, by id."""
    found: dict[int, Node] = {}
    pending = [start]
    while pending:
        stage = pending.pop()
        if stage is not barrier and id(stage) not in found:
            found[id(stage)] = stage
            pending += stage.inputs
    return found

"""A pipeline as numbered stages, so that every analysis is a loop over them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from mpicoll.data.node import Node


def checked_stage(stage: object, name: str) -> Node:
    if not isinstance(stage, Node):
        raise TypeError(
            f"{name} must be a pipeline stage; got {type(stage).__name__}. "
            "Wrap an iterable in Pipe(...)"
        )
    return stage


class Topology:
    """A snapshot. Every stage has a higher number than its inputs, and the root has the highest.

    An edge that closes a cycle is left out of `inputs`.
    """

    def __init__(self, root: Node) -> None:
        self.stages: list[Node] = []
        self.inputs: list[list[int]] = []
        self.cut_edges: dict[int, list[int]] = {}
        numbers: dict[int, int] = {}
        entered = {id(checked_stage(root, "the pipeline")): None}
        path = [(root, iter(root.inputs))]
        while path:
            stage, unvisited = path[-1]
            for source in unvisited:
                if id(source) not in entered:
                    checked_stage(source, f"an input of {type(stage).__name__}")
                    entered[id(source)] = None
                    path.append((source, iter(source.inputs)))
                    break
            else:
                path.pop()
                numbers[id(stage)] = len(self.stages)
                self.stages.append(stage)
        for number, stage in enumerate(self.stages):
            sources = [numbers[id(source)] for source in stage.inputs]
            self.inputs.append([source for source in sources if source < number])
            if cut := [source for source in sources if source >= number]:
                self.cut_edges[number] = cut
        self.root = len(self.stages) - 1
        self.preorder = [numbers[key] for key in entered]

    def where(self, test: Callable[[Node], bool]) -> set[int]:
        return {number for number, stage in enumerate(self.stages) if test(stage)}

    def in_preorder(self, numbers: Collection[int]) -> list[Node]:
        return [self.stages[number] for number in self.preorder if number in numbers]

    def upstream(self, starts: Iterable[int], leaves: Collection[int] = ()) -> set[int]:
        """The starts and all that they read, round cycles too, but not what `leaves` read."""
        found = set(starts)
        pending = list(found)
        while pending:
            number = pending.pop()
            if number not in leaves:
                fresh = {*self.inputs[number], *self.cut_edges.get(number, ())} - found
                found |= fresh
                pending += fresh
        return found

    def downstream(self, starts: Iterable[int]) -> set[int]:
        """The starts and all that read them."""
        found = set(starts)
        for number, sources in enumerate(self.inputs):
            if not found.isdisjoint(sources):
                found.add(number)
        return found

    def frontier(self, marked: Iterable[int], leaves: Collection[int] = ()) -> set[int]:
        """The last stages that have nothing marked upstream."""
        tainted = self.downstream(marked)
        if self.root not in tainted:
            return {self.root}
        readers = (tainted & self.upstream([self.root], leaves)).difference(leaves)
        return {source for number in readers for source in self.inputs[number]} - tainted

    def replicable_branches(self, leaves: Collection[int] = ()) -> set[int]:
        candidates = self.frontier(self.where(lambda stage: not stage.is_replicable()), leaves)
        covered = self.downstream(candidates)
        return {n for n in candidates if n in leaves or covered.isdisjoint(self.inputs[n])}

    def dispatch_ancestor(self) -> int | None:
        read_once = self.upstream(self.where(lambda stage: stage._is_dispatch))
        answers: dict[int, int] = {}
        for number, sources in enumerate(self.inputs):
            found = {answers[source] for source in sources if source in answers}
            if number in read_once or len(found) > 1:
                answers[number] = number
            elif found:
                answers[number] = found.pop()
        return answers.get(self.root)

    def refuse_cycle(self) -> None:
        for number in self.cut_edges:
            raise ValueError(
                f"the pipeline has a cycle through {self.stages[number].describe()}, so it cannot "
                "run. Take the stage's own consumer out of its inputs"
            )

"""Picks how NCCL carries a step."""

from __future__ import annotations

from collections.abc import Sequence

from mpicoll._arrays.buffers import as_bytes
from mpicoll._engine import _native
from mpicoll._engine.call import REDUCTIONS
from mpicoll._engine.inner import Program
from mpicoll._gpu import grouped
from mpicoll._gpu.nccl import reductions
from mpicoll._gpu.nccl.launcher import Launcher, codes_of
from mpicoll._gpu.step import Step


class NcclTransport(Launcher):
    def can_group(self, step: Step) -> bool:
        return step.spec is not None and _native.is_nccls_own(*codes_of(step))

    def move(self, step: Step) -> Program[None]:
        if self.can_group(step):
            self.launch(step)
        elif step.movement in REDUCTIONS:
            yield from reductions.reduce(self, step)
        else:
            yield from grouped.move(self, step)
        yield from self.before_delivery()

    def move_together(self, steps: Sequence[Step]) -> Program[None]:
        targets, spares = set(), []
        for step in steps:
            # Tied entries share an `out`, and the collectives of a group run side by side.
            if step.target.pointer in targets:
                array, spare = self.scratch((step.block,), as_bytes(step.target).dtype)
                spares.append(array)
                if step.source is not None:
                    self.work.copy_bytes(spare.pointer, step.source.pointer, step.block)
                    step.source = spare
                step.target = spare
            targets.add(step.target.pointer)
        if steps:
            self.work.launch.group(lambda: list(map(self.launch, steps)))
        yield from self.before_delivery()

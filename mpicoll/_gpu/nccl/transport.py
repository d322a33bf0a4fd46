"""Picks how NCCL carries a step."""

from __future__ import annotations

from mpicoll._engine.call import REDUCTIONS
from mpicoll._engine.inner import Program
from mpicoll._gpu import grouped
from mpicoll._gpu.nccl import reductions
from mpicoll._gpu.nccl.launcher import Launcher
from mpicoll._gpu.nccl.native import native_call
from mpicoll._gpu.step import Step


class NcclTransport(Launcher):
    def move(self, step: Step) -> Program[None]:
        if call := native_call(self.nccl, step, self.size):
            # NCCL ignores the buffer that a rank has no use for.
            source = step.target if step.source is None else step.source
            target = source if step.target is None else step.target
            self.launch(call, source.pointer, target.pointer)
        elif step.movement in REDUCTIONS:
            yield from reductions.reduce(self, step)
        else:
            yield from grouped.move(self, step)

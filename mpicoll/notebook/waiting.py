"""How the notebook's own thread waits for a cell."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from mpicoll.errors import name_ranks
from mpicoll.notebook.cells import PATIENCE_SECONDS, Cell, Conductor

_SHOW_SECONDS = 0.3
_NOTICE_SECONDS = 2.0
_OUTPUT_SECONDS = 0.5  # Output takes another road than the reply, and may come after it.


@contextmanager
def interrupting(conductor: Conductor, cell: Cell) -> Iterator[None]:
    """Passes an interrupt on to the engines, and says where it found them."""
    try:
        yield
    except KeyboardInterrupt:
        cell.is_interrupted = True
        conductor.interrupt()
        if cell.sent.is_set():
            cell.ended.wait(PATIENCE_SECONDS + _OUTPUT_SECONDS)
            cell.output.show(is_last=True)
        interrupt: Any = KeyboardInterrupt("\n".join(cell.last_words))
        # IPython shows this instead of the frames of the wait.
        interrupt._render_traceback_ = lambda: ["KeyboardInterrupt", *cell.last_words]
        raise interrupt from None


def send(conductor: Conductor, cell: Cell) -> None:
    """Returns once the engines have the cell, which is after the one before it has ended."""
    conductor.submit(cell)
    if not cell.sent.wait(_NOTICE_SECONDS):
        if (busy := conductor.busy_ranks()) and not cell.sent.is_set():
            sys.stderr.write(
                f"Waiting for {name_ranks(busy)} to end an earlier cell. A rank that is stuck "
                "in compiled code ends only with cluster.stop().\n"
            )
        cell.sent.wait()
    if not cell.replies:
        raise cell.error or KeyboardInterrupt


def finish(cell: Cell, *, show_output: bool = True) -> None:
    """Returns once the cell has ended on all ranks, or raises its error."""
    while not cell.ended.wait(_SHOW_SECONDS):
        if show_output:
            cell.output.show()
    deadline = monotonic() + _OUTPUT_SECONDS
    for reply in cell.replies.values():
        if reply.done():
            reply.output.wait(max(0, deadline - monotonic()))
    if show_output:
        cell.output.show(is_last=True)
    if cell.error is not None:
        raise cell.error

"""ipyparallel's %px and its relatives, with their cells under our supervision."""

from __future__ import annotations

from typing import Any

from ipyparallel import AsyncResult
from ipyparallel.client.magics import ParallelMagics
from IPython.core.error import UsageError

from mpicoll.notebook import waiting
from mpicoll.notebook.cells import Cell, Conductor
from mpicoll.notebook.connection import Connection


class _Result(AsyncResult):  # type: ignore[misc]
    """What `%%px --noblock` returns, and `%pxresult` waits for."""

    def __init__(self, client: Any, conductor: Conductor, cell: Cell) -> None:
        self._conductor, self._cell = conductor, cell
        replies, targets = list(cell.replies.values()), list(cell.targets)
        super().__init__(client, replies, fname="%px", targets=targets, owner=True)

    def get(self, timeout: float | None = None, return_exceptions: Any = None, **rest: Any) -> Any:
        if not return_exceptions:
            if timeout is not None and timeout >= 0 and not self._cell.ended.wait(timeout):
                raise TimeoutError(f"the cell is still running after {timeout:g} s")
            with waiting.interrupting(self._conductor, self._cell):
                waiting.finish(self._cell, show_output=False)
        return super().get(timeout, return_exceptions, **rest)


class Magics(ParallelMagics):  # type: ignore[misc]
    def __init__(self, shell: Any, connection: Connection, conductor: Conductor) -> None:
        self._connection, self._conductor = connection, conductor
        view = connection.client.direct_view("all")
        view.block = True
        super().__init__(shell, view)

    def parallel_execute(
        self,
        cell: str,
        block: bool | None = None,
        groupby: str = "type",
        save_name: str | None = None,
        stream_output: bool | None = None,
        progress_after: float | None = None,
        signal_on_interrupt: object = None,
    ) -> _Result | None:
        connection, conductor = self._connection, self._conductor
        connection.check()
        if (signal_on_interrupt or self.signal_on_interrupt) not in ("SIGINT", 2):
            raise UsageError("an interrupt is always SIGINT. cluster.stop() ends the engines")
        name = f"In[{len(self.shell.history_manager.input_hist_raw) - 1}]"
        sent = Cell(self._targets(), lambda rank, hear: connection.execute(rank, cell, name, hear))
        is_streamed = self.stream_output if stream_output is None else stream_output
        with waiting.interrupting(conductor, sent):
            waiting.send(conductor, sent)
            result = self.last_result = _Result(connection.client, conductor, sent)
            if save_name:
                self.shell.user_ns[save_name] = result
            if not (self.view.block if block is None else block):
                return result
            try:
                waiting.finish(sent, show_output=is_streamed)
            finally:
                if not is_streamed and result.ready() and result.wait_for_output(0.1):
                    result.display_outputs(groupby)
        return None

    def _targets(self) -> list[int]:
        ranks, asked = self._connection.ranks, self.view.targets
        if asked in (None, "all"):
            return list(ranks)
        try:
            targets = {ranks[rank] for rank in ([asked] if isinstance(asked, int) else asked)}
        except (IndexError, TypeError):
            targets = set()
        if not targets:
            raise UsageError(f"targets must be ranks from 0 to {ranks[-1]}; got {asked!r}")
        return sorted(targets)

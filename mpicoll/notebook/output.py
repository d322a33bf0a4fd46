"""Shows in the notebook what the engines print and display."""

from __future__ import annotations

import re
import sys
from collections import defaultdict, deque
from typing import Any

from IPython.core.getipython import get_ipython

_SHOWN = ("stream", "display_data", "execute_result")
_LINE = re.compile(r"[^\r\n]*(?:\r?\n|\r)")


class Output:
    """The client's thread adds messages. The cell's thread shows them, so they land in its cell."""

    def __init__(self) -> None:
        self._messages: deque[tuple[int, str, dict[str, Any]]] = deque()
        self._unfinished: defaultdict[tuple[int, str], str] = defaultdict(str)  # by rank and stream

    def add(self, rank: int, message: dict[str, Any]) -> None:
        if (kind := message["header"]["msg_type"]) in _SHOWN:
            self._messages.append((rank, kind, message["content"]))

    def show(self, *, is_last: bool = False) -> None:
        """Whatever has come since the last time, by rank."""
        batch = [self._messages.popleft() for _ in range(len(self._messages))]
        for rank, kind, content in sorted(batch, key=lambda message: message[0]):
            if kind == "stream":
                self._write(rank, content["name"], content["text"])
            else:
                _display(rank, content["data"], content["metadata"])
        if is_last:
            for (rank, stream), text in sorted(self._unfinished.items()):
                if text:
                    self._write(rank, stream, "\n")

    def _write(self, rank: int, stream: str, text: str) -> None:
        text = self._unfinished[rank, stream] + text
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unfinished[rank, stream] = text[end:]
        lines = _LINE.findall(text[:end])
        getattr(sys, stream).write("".join(f"[rank {rank}] {line}" for line in lines))


def _display(rank: int, data: dict[str, Any], metadata: dict[str, Any]) -> None:
    shell = get_ipython()
    if shell is None or data.keys() <= {"text/plain"}:
        text = data.get("text/plain", "")
        gap = "\n" if "\n" in text else " "  # which keeps an array's columns aligned
        sys.stdout.write(f"[rank {rank}]{gap}{text}\n")
    else:
        print(f"[rank {rank}]", flush=True)
        shell.display_pub.publish(data=data, metadata=metadata)

"""Runs a command until the kernel ends: `python keeper.py KERNEL_PID FOLDER COMMAND...`.

A killed kernel can clean nothing up, and Linux's parent-death signal follows the thread that
started the child and reaches one process only. FOLDER, unless it is empty, is removed at the end.

This file runs as a script, and imports nothing from mpicoll so that it starts at once.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5


def keep(kernel: int, command: list[str]) -> int:
    endings: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _frame: endings.append(received))
    child = subprocess.Popen(command, start_new_session=True)
    while child.poll() is None and os.getppid() == kernel and not endings:
        time.sleep(_POLL_SECONDS)
    child.terminate()  # A launcher passes this on to its ranks, on every node.
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    try:
        sys.exit(keep(int(sys.argv[1]), sys.argv[3:]))
    finally:
        if sys.argv[2]:
            shutil.rmtree(sys.argv[2], ignore_errors=True)

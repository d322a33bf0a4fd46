"""What happened, kept for tests to read: misuse, NCCL calls, allocations and copies."""

import collections
import sys

from .settings import LAUNCHER_RANK, settings

Violation = collections.namedtuple("Violation", "kind message")
Call = collections.namedtuple("Call", "name comm arguments depth group")

violations = []
calls = collections.deque(maxlen=100_000)
counters = collections.Counter()


class Hang(AssertionError):
    """A host call stayed blocked for `hang_seconds`; real hardware would wait for ever."""


def report(kind, message):
    violations.append(Violation(kind, message))
    line = f"GPU double, rank {LAUNCHER_RANK}: {kind}: {message}\n"
    sys.stderr.write(line)
    if settings.violations_file:
        with open(settings.violations_file, "a") as file:
            file.write(line)

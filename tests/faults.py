"""Helpers for jobs in which something goes wrong. `run` and `check` start them; ranks use the rest.

Nothing here is timed. Files order the ranks, and a group's deadline lies far beyond the job's time
limit unless a test sets one, so a failure that goes unnoticed shows as a job that does not end.
"""

import contextlib
import dataclasses
import os
import re
import signal
import tempfile
import textwrap
import time
from pathlib import Path

ONE_NODE_AND_TWO = [3, (2, 1)]
LARGE = 1 << 18  # float64 elements: more than any MPI sends before the receive is posted

# Open MPI's launcher says this now and then, when it loses a harmless race with its own child.
LAUNCHER_NOISE = re.compile(r".* plm:\w+: Warning: setpgid.*\n")

IMPORTS = """\
import atexit, gc, os, signal, sys, threading, time
import numpy as np
import mpicoll
from mpicoll import CollectiveError, CollectiveTimeout, GroupClosedError, LaunchError, PeerError
from faults import LARGE, announce, die, hang, once_waiting, raises, wait_for
"""


def run(source, *args, ranks, env=None, flags=(), resilient=False, timeout=60):
    """Run `source` after IMPORTS, and return the Job. With `ranks=None` there is no launcher."""
    import jobs  # It imports pytest, which would slow the start of every rank.

    with tempfile.TemporaryDirectory(prefix="faults-") as folder:
        script = Path(folder, "script.py")
        script.write_text(IMPORTS + textwrap.dedent(source))
        env = {
            "TEST_EVENTS": folder,
            "MPICOLL_TIMEOUT": "600",
            "MPICOLL_TRANSPORT": None,
            "OPENBLAS_NUM_THREADS": "1",
            **(env or {}),
        }
        if ranks is None:
            return jobs.run_python([*flags, script, *args], env=env)
        job = jobs.run_job(
            [*flags, script, *args], ranks=ranks, env=env, resilient=resilient, timeout=timeout
        )
    return dataclasses.replace(job, stderr=LAUNCHER_NOISE.sub("", job.stderr))


def check(source, *args, ranks, env=None, lost=None, timeout=60):
    """As `run`, for a script with assertions of its own, whose end every rank has to reach.

    With `lost`, the job is resilient, and that many ranks must not reach it.
    """
    source = textwrap.dedent(source) + "\nprint('<finished>')\n"
    job = run(source, *args, ranks=ranks, env=env, resilient=lost is not None, timeout=timeout)
    size = sum(ranks) if isinstance(ranks, tuple) else ranks or 1
    assert job.returncode == 0, job
    assert job.stdout.count("<finished>") == size - (lost or 0), job
    return job


def _event_file(event):
    return Path(os.environ["TEST_EVENTS"], "-".join(map(str, event)))


def announce(*event):
    _event_file(event).touch()


def wait_for(*event, ranks=None):
    """Wait outside MPI for `announce(*event)`, or for `announce(*event, rank)` by all `ranks`."""
    for awaited in [event] if ranks is None else [(*event, rank) for rank in ranks]:
        while not _event_file(awaited).exists():
            time.sleep(0.002)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(3600)


def once_waiting(action, *arguments):
    """Call `action` from a signal handler, once the main thread is waiting inside mpicoll."""
    ticks_inside = 0

    def tick(_number, frame):
        nonlocal ticks_inside
        while frame and not frame.f_globals.get("__name__", "").startswith("mpicoll."):
            frame = frame.f_back
        ticks_inside = ticks_inside + 1 if frame else 0
        # One tick could find the call still checking its arguments.
        if ticks_inside < 3:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        else:
            action(*arguments)

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.01)


@contextlib.contextmanager
def raises(expected, *phrases, ranks=None):
    """Expect that error, with each phrase in its message and, if given, these `.ranks`."""
    try:
        yield
    except expected as error:
        assert all(phrase in str(error) for phrase in phrases), f"{phrases} not in {error!r}"
        assert ranks is None or list(error.ranks) == list(ranks), f"{error.ranks} in {error!r}"
    else:
        raise AssertionError(f"did not raise {expected}")

"""What a rank has printed when its job is ended."""

import signal

import pytest
from jobs import start_script

pytestmark = pytest.mark.each_mpi

PROGRAM = """
import ctypes, sys
import mpicoll
from faults import announce, wait_for

sys.stdout.reconfigure(line_buffering=False)
world = mpicoll.init()
if world.rank == 0:
    print("a whole line")
    announce("printed", 0)
    ctypes.PyDLL(None).sleep(600)  # with the GIL
if world.rank == 1:
    print("half a line", end="")
    sys.stdout.buffer.write(b"some bytes")
    ctypes.CDLL(None).printf(b"from C")
    announce("printed", 1)
    while True:
        sum(range(1000))
wait_for("printed", ranks=[0, 1])
wait_for("seen")
raise KeyError
"""


@pytest.mark.parametrize("ending", ["exception", "signal"])
def test_it_arrives_while_the_ranks_compute(ending, tmp_path):
    env = {"PYTHONUNBUFFERED": None, "TEST_EVENTS": tmp_path}
    with start_script(PROGRAM, ranks=3, env=env) as running:
        for text in ("a whole line", "half a line", "some bytes", "from C"):
            running.wait_for_output(text)
        if ending == "signal":
            running.signal(signal.SIGTERM)
        else:
            (tmp_path / "seen").touch()
        job = running.wait()
    assert job.stdout.count("a whole line") == 1 and job.orphans == (), job

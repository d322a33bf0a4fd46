"""What a rank has printed when its job is ended."""

import signal

import pytest
from jobs import start_script

pytestmark = pytest.mark.each_mpi

PROGRAM = """
import ctypes, os, sys, time
import mpicoll
from faults import wait_for

sys.stdout.reconfigure(line_buffering=False)
world = mpicoll.init()
if world.rank == 0:
    print("a whole line")
    ctypes.PyDLL(None).sleep(600)  # with the GIL
if world.rank == 1:
    # A file, since Open MPI's launcher holds an unfinished line back until the end.
    os.dup2(os.open(sys.argv[1], os.O_WRONLY), 1)
    print("half a line", end="")
    sys.stdout.buffer.write(b"some bytes")
    ctypes.CDLL(None).printf(b"from C")
    while True:
        sum(range(1000))
while not all(text in open(sys.argv[1]).read() for text in ("half a line", "some bytes", "from C")):
    time.sleep(0.01)
print("all have left")
wait_for("seen")
raise KeyError
"""


@pytest.mark.parametrize("ending", ["exception", "signal"])
def test_it_arrives_while_the_ranks_compute(ending, tmp_path):
    env = {"PYTHONUNBUFFERED": None, "TEST_EVENTS": tmp_path}
    (file := tmp_path / "output").touch()
    with start_script(PROGRAM, file, ranks=3, env=env) as running:
        running.wait_for_output("a whole line")
        running.wait_for_output("all have left")
        if ending == "signal":
            running.signal(signal.SIGTERM)
        else:
            (tmp_path / "seen").touch()
        job = running.wait()
    assert job.stdout.count("a whole line") == 1 and job.orphans == (), job

"""A real Jupyter kernel for the tests, on a private network, driven as a front end drives it."""

import contextlib
import dataclasses
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from queue import Empty

import jobs
import pytest
from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

LIMIT_SECONDS = 120
NODE_ADDRESS = "127.0.1.1"


@dataclasses.dataclass
class Outcome:
    stdout: str = ""
    stderr: str = ""
    displays: list = dataclasses.field(default_factory=list)
    error: str | None = None  # the exception's type
    traceback: str = ""


class Kernel:
    def __init__(self, client, job, folder):
        self._client, self.job, self.folder = client, job, folder

    def send(self, source):
        return self._client.execute(textwrap.dedent(source).strip(), stop_on_error=False)

    def finish(self, sent):
        outcome = Outcome()
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=LIMIT_SECONDS)
            except Empty:
                pytest.fail(f"the cell did not end: {outcome}\n{self.job.stderr}")
            if message["parent_header"].get("msg_id") != sent:
                continue
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                name = content["name"]
                setattr(outcome, name, getattr(outcome, name) + content["text"])
            elif kind in ("display_data", "execute_result"):
                outcome.displays.append(content["data"])
            elif kind == "error":
                outcome.error, outcome.traceback = content["ename"], "\n".join(content["traceback"])
            elif kind == "status" and content["execution_state"] == "idle":
                return outcome

    def run(self, source):
        """A cell that has to succeed."""
        outcome = self.finish(self.send(source))
        assert outcome.error is None, outcome.traceback
        return outcome

    def fail(self, source, error="CellError"):
        """A cell that has to raise. Returns what the notebook shows of the error."""
        outcome = self.finish(self.send(source))
        assert outcome.error == error, outcome
        return outcome.traceback

    def value(self, expression):
        return eval(self.run(f"print(repr({expression}))").stdout)

    def interrupt(self):
        """The kernel then signals its whole process group, as Jupyter does."""
        self._client.control_channel.send(self._client.session.msg("interrupt_request", {}))

    def take_files(self, *names):
        """Waits until cells have made these files in `folder`, and removes them."""
        paths = [self.folder / str(name) for name in names]
        wait_until(lambda: all(path.exists() for path in paths), f"no files {names}")
        for path in paths:
            path.unlink()


def wait_until(condition, failure):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.05)


@contextlib.contextmanager
def start_kernel(start=None):
    """`start(argv, env)` returns the RunningJob of the command, if it is to run in another way."""
    with tempfile.TemporaryDirectory(prefix="kernel-") as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        # Sockets in the file system reach into the kernel's network namespace.
        file, _ = write_connection_file(
            f"{name}/kernel.json", transport="ipc", ip=f"{name}/socket", key=b"tests"
        )
        args = ["-m", "ipykernel_launcher", "-f", file]
        env = {"IPYTHONDIR": folder / "ipython", "OPENBLAS_NUM_THREADS": 1}
        if start is None:
            job = jobs.start_python(args, timeout=None, env=env | {"TMPDIR": folder / "tmp"})
        else:
            job = start([sys.executable, *args], env)
        with job:
            client = BlockingKernelClient(connection_file=file)
            client.load_connection_file()
            client.start_channels(hb=False)
            try:
                client.wait_for_ready(LIMIT_SECONDS)
                kernel = Kernel(client, job, folder)
                kernel.run(f"import os, mpicoll.notebook; os.chdir({name!r})")
                kernel.pid = kernel.value("os.getpid()")
                yield kernel
            finally:
                client.stop_channels()


def start_cluster(kernel, nodes):
    """Starts `cluster`, with nodes[i] engines on pretend node i."""
    launcher_args, env = jobs._pretend_nodes(nodes, kernel.folder)
    address = NODE_ADDRESS if len(nodes) > 1 else None  # Pretend nodes' names do not resolve.
    # A cell that hangs then fails its test, and is not saved by a timeout.
    options = {"launcher_args": launcher_args, "env": env, "address": address, "timeout": None}
    outcome = kernel.run(f"cluster = mpicoll.notebook.start({sum(nodes)}, **{options!r})")
    kernel.run("%px import os, time, numpy as np; from pathlib import Path")
    return outcome

"""examples/train_ddp.py, run as a user runs it, against the same run over gloo."""

import importlib.util
import re

import pytest
from jobs import TESTS, run_job, run_script

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]

# In a job, so that this process need not import torch.
COMPARE = """
import sys, torch
ours, gloos = (torch.load(path) for path in sys.argv[1:])
assert len(ours) == 4
torch.testing.assert_close(ours, gloos, rtol=0, atol=1e-5)
"""


def test_it_learns_and_its_weights_are_those_of_a_gloo_run(tmp_path):
    for backend, options in {"mpicoll": [], "gloo": ["--gloo", tmp_path / "store"]}.items():
        example = [TESTS.parent / "examples/train_ddp.py", "--epochs", 5, *options]
        job = run_job(
            [*example, "--save", tmp_path / backend],
            ranks=3,
            env={"GLOO_SOCKET_IFNAME": "lo"},
            timeout=180,
        )
        assert job.returncode == 0, job
        last = re.search(rf"epoch 5: held-out accuracy (\S+) over {backend}", job.stdout)
        assert last and float(last[1]) > 0.85, job
    job = run_script(COMPARE, tmp_path / "mpicoll", tmp_path / "gloo", ranks=1)
    assert job.returncode == 0, job

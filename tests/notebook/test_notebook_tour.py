"""Executes examples/tour.ipynb, and checks what it shows."""

import re

import jobs
import pytest

for needed in ("ipyparallel", "nbclient", "matplotlib"):
    pytest.importorskip(needed)

import nbformat  # noqa: E402

pytestmark = pytest.mark.wide

TOUR = jobs.TESTS.parent / "examples/tour.ipynb"
EXECUTE = """
import sys, nbclient, nbformat
tour = nbformat.read(sys.argv[1], as_version=4)
nbclient.NotebookClient(tour, timeout=180, startup_timeout=120).execute()
nbformat.write(tour, sys.argv[2])
"""


def outputs_of(path):
    cells = nbformat.read(path, as_version=4).cells
    return [output for cell in cells for output in cell.get("outputs", [])]


def test_the_tour_is_stored_without_outputs():
    assert outputs_of(TOUR) == []


def test_the_tour_runs(tmp_path):
    # Away from the user's own kernels, so that "python3" is this Python.
    env = {"IPYTHONDIR": tmp_path / "ipython", "JUPYTER_DATA_DIR": tmp_path, "MPLBACKEND": None}
    job = jobs.run_python(["-c", EXECUTE, TOUR, tmp_path / "run.ipynb"], timeout=300, env=env)
    assert (job.returncode, job.orphans) == (0, ()), job

    outputs = outputs_of(tmp_path / "run.ipynb")
    text = "".join(output.get("text", "") for output in outputs)
    assert text.count("the ranks add up to 6\n") == 4
    before, after = re.search(r"heat before: (\S+), after: (\S+)", text).groups()
    assert before == after and text.count(f"heat in all: {before}, ranks in my team: 2\n") == 4
    assert "[rank 2] even [0 2]\n" in text and "[rank 3] odd [1 3]\n" in text
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (2, 3)
    (error,) = (output for output in outputs if output.output_type == "error")
    assert error.traceback[0].startswith("CellError: rank 2 raised ZeroDivisionError")

"""The suite over the double notices the mistakes that only a GPU would otherwise show."""

import shutil
from pathlib import Path

import pytest
from jobs import TESTS, run_suite
from test_gpu_placements import over_the_double

import mpicoll

pytestmark = pytest.mark.wide

# The file, the statement to drop from it, and the test that then has to fail.
MISTAKES = {
    "a stream wait": (
        "_gpu/work.py",
        "self.gpu.runtime.streamWaitEvent(stream, event.ptr)",
        "test_streams.py::test_a_call_follows_the_callers_stream_and_ends_with_the_device[False]",
    ),
    "a groupEnd": (
        "_gpu/nccl/launcher.py",
        "nccl.groupEnd()",
        "test_routes.py::test_the_root_receives_straight_into_out_in_one_group[gather]",
    ),
    "a buffer hold": (
        "_gpu/kinds.py",
        "work.held.append(value)",
        "test_streams.py::test_buffers_are_held_until_the_device_has_finished",
    ),
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy, which ranks import because `python -m` looks in the working directory first."""
    monkeypatch.chdir(tmp_path)
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(mpicoll.__file__).parent, tmp_path / "mpicoll", ignore=ignore)


def run_tests(*tests):
    env = over_the_double() | {"MPICOLL_TRANSPORT": "nccl", "TEST_ARRAYS": "cupy"}
    paths = [TESTS / "gpu_ranks" / test for test in tests]
    return run_suite(*paths, "--tb=line", ranks=2, timeout=60, env=env | {"PYTHONUNBUFFERED": "1"})


def test_the_named_tests_pass_on_an_unchanged_copy(package):
    job = run_tests(*(test for _, _, test in MISTAKES.values()))
    assert job.stdout.count(f"{len(MISTAKES)} passed") == 2, job


@pytest.mark.parametrize("mistake", MISTAKES)
def test_dropping(package, mistake):
    file, statement, test = MISTAKES[mistake]
    source = (package / file).read_text()
    assert source.count(statement) == 1, f"{file} has changed. Name its {mistake} afresh"
    (package / file).write_text(source.replace(statement, "pass"))
    with pytest.raises(AssertionError) as failure:
        run_tests(test)
    verdicts = [line for line in str(failure.value).splitlines() if "FAILED " in line]
    assert any(test in line for line in verdicts), failure.value

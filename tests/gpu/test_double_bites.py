"""The suite over the double notices the mistakes that only a GPU would otherwise show."""

import shutil
from pathlib import Path

import pytest
from jobs import TESTS, run_suite
from test_gpu_placements import over_the_double

import mpicoll

pytestmark = pytest.mark.wide

FOLLOWS = "test_streams.py::test_a_call_follows_the_callers_stream_and_ends_with_the_device"

# The file, a statement in it, what takes its place, and the test that then has to fail.
MISTAKES = {
    "a stream wait": (
        "_gpu/work.py",
        "self.launch.mark_ready(stream)",
        "pass",
        f"{FOLLOWS}[False-adapted]",
    ),
    "the engine's stream": (
        "_gpu/libraries.py",
        "(cupy.cuda.get_current_stream,)",
        "(lambda _: 0,)",
        f"{FOLLOWS}[False-plain]",
    ),
    "a buffer hold": (
        "_gpu/work.py",
        "self.held.append(memory)",
        "pass",
        "test_streams.py::test_other_libraries_arrays_serve_as_input_and_out[ByInterface]",
    ),
    "a graph's scratch": (
        "_gpu/device.py",
        "using_allocator(keep)",
        "using_allocator(allocate)",
        "test_graphs.py::test_a_graph_replays_the_call[float max]",
    ),
    "a relaxed thread": (
        "_gpu/device.py",
        "address or 0",
        "0",
        "test_graphs.py::test_an_earlier_call_is_polled_without_ruining_a_capture",
    ),
    "the wait before a load": (
        "_gpu/nccl/launcher.py",
        "while not gpu.is_nccl_idle():",
        "while False:",
        "test_launches.py::test_no_kernel_is_loaded_behind_nccls",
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
    job = run_tests(*(test for *_, test in MISTAKES.values()))
    assert job.stdout.count(f"{len(MISTAKES)} passed") == 2, job


@pytest.mark.parametrize("mistake", MISTAKES)
def test_making(package, mistake):
    file, statement, wrong, test = MISTAKES[mistake]
    source = (package / file).read_text()
    assert source.count(statement) == 1, f"{file} has changed. Name its {mistake} afresh"
    (package / file).write_text(source.replace(statement, wrong))
    with pytest.raises(AssertionError) as failure:
        run_tests(test)
    verdicts = [line for line in str(failure.value).splitlines() if "FAILED " in line]
    assert any(test in line for line in verdicts), failure.value

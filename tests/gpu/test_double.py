"""The GPU double bites, and looks like real CuPy.

Everything runs in child processes, so that this one never takes the doubles for real libraries.
"""

import contextlib
import importlib.metadata
import json
import os
import pathlib
import runpy
import subprocess
import sys

import pytest

pytestmark = pytest.mark.wide

HERE = pathlib.Path(__file__).resolve().parent
DOUBLES = os.pathsep.join(str(HERE / folder) for folder in ("double", "double_torch"))
REAL_VERSION = next(
    (each.version for each in importlib.metadata.distributions() if each.name.startswith("cupy")),
    None,
)
needs_real_cupy = pytest.mark.skipif(REAL_VERSION is None, reason="real CuPy is not installed")
each_binding = pytest.mark.parametrize(
    "switches",
    [
        pytest.param({"version": "13.6"}, id="13.6"),
        pytest.param({"version": "14"}, id="14"),
        pytest.param(
            {"binding": "real"}, id="real binding", marks=[needs_real_cupy, pytest.mark.real_cupy]
        ),
    ],
)


def environment(path=DOUBLES, **switches):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CUPY_DOUBLE_", "NCCL_"))
    }
    chosen = {f"CUPY_DOUBLE_{name.upper()}": str(value) for name, value in switches.items()}
    return inherited | chosen | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


def python(*arguments, env, stdin=""):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_ranks(scenario, size, folder, **switches):
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(size):
            script = HERE / "double_scenarios.py"
            command = [sys.executable, script, scenario, str(rank), str(size), folder]
            env = environment(rank=rank, hang_seconds=20, **switches)
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=env)))
            cleanup.callback(ranks[-1].kill)
        assert [process.wait(timeout=30) for process in ranks] == [0] * size


@each_binding
def test_one_process(switches):
    options = ["-q", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider"]
    env = environment(**switches) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    python("-m", "pytest", *options, f"--rootdir={HERE}", HERE / "double_cases.py", env=env)


@each_binding
def test_values_across_ranks(switches, tmp_path):
    run_ranks("values", 3, tmp_path, **switches)


@pytest.mark.parametrize(
    "scenario",
    [
        "sleeping_peer", "late_peer", "mismatch", "ungrouped_ring", "crossed_order", "two_threads",
        "shared_gpu_is_refused", "shared_gpu_with_host_ids",
    ],
)  # fmt: skip
def test_rules_across_ranks(scenario, tmp_path):
    run_ranks(scenario, 2, tmp_path)


def test_switches_can_name_one_rank():
    program = """
import sys, torch
assert "cupy" not in sys.modules
import cupy
from cupy.cuda import nccl
assert not cupy._double.cuda_touched()
assert not nccl.available and not hasattr(nccl, "NcclCommunicator")
assert cupy.cuda.runtime.getDeviceCount() == 8 and cupy._double.cuda_touched()
"""
    python("-c", program, env=environment(rank=1, nccl_1=0, devices_0=1))


def real_cupy_over_the_stub():
    library = runpy.run_path(str(HERE / "standin" / "build.py"))["build"]()
    return environment(path="") | {"LD_PRELOAD": str(library)}


@pytest.mark.real_cupy
@needs_real_cupy
def test_the_stub_accepts_calls_from_real_cupy():
    program = """
from cupy.cuda import nccl
comm = nccl.NcclCommunicator(4, nccl.get_unique_id(), 3)
comm.allReduce(0, 0, 1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
comm.check_async_error()
assert (comm.rank_id(), comm.size()) == (3, 4)
"""
    python("-c", program, env=real_cupy_over_the_stub())


@pytest.mark.real_cupy
@needs_real_cupy
def test_names_and_signatures_are_real_cupys():
    script = HERE / "double_surface.py"
    double = json.loads(python(script, env=environment(version=REAL_VERSION)))
    real = json.loads(python(script, env=real_cupy_over_the_stub(), stdin=" ".join(double)))
    # Only CuPy 14 has these, so the double refuses them whichever version it imitates.
    for name, parameter in [
        ("cupy.asarray", "copy=None"),
        ("cupy.ndarray.reshape", "copy=None"),
        ("cupy.cuda.Stream", "priority=None"),
    ]:
        real[name] = [each for each in real[name] if each != parameter]
    assert {name: (mine, real[name]) for name, mine in double.items() if mine != real[name]} == {}

"""The C code without Python; and the Python module under AddressSanitizer.

TEST_SANITIZER  thread, or address (which includes undefined behaviour)
TEST_STEPS      random steps for each group size
TEST_SEED       for those steps
CC              the compiler
TEST_EMULATOR   runs what a cross compiler builds, such as `qemu-aarch64 -L /usr/aarch64-linux-gnu`

ThreadSanitizer does not see streaming stores, so only the comparison of results covers those.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from jobs import TESTS, run_job, run_suite

HERE = Path(__file__).resolve().parent
PACKAGE = TESTS.parent / "mpicoll"
SOURCES = PACKAGE / "transports/shm/native"
PYTHON_FREE = ("channel", "copy", "kernels", "rounds")

SANITIZER = os.environ.get("TEST_SANITIZER", "")
STEPS = int(os.environ.get("TEST_STEPS", "150"))
SEED = os.environ.get("TEST_SEED", "1")
COMPILER = shlex.split(os.environ.get("CC", "cc"))
EMULATOR = shlex.split(os.environ.get("TEST_EMULATOR", ""))

SANITIZER_FLAGS = {
    "": [],
    "thread": ["-g", "-fsanitize=thread"],
    "address": ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
FLAGS = [
    *("-std=c11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-Wall", "-Wextra", "-Werror"),
    *SANITIZER_FLAGS[SANITIZER],
    f"-I{SOURCES}",
]

pytestmark = pytest.mark.skipif(shutil.which(COMPILER[0]) is None, reason="needs a C compiler")


def run(*argv, cwd=None, timeout=300):
    result = subprocess.run(
        list(map(str, argv)),
        cwd=cwd,
        env={"TSAN_OPTIONS": "halt_on_error=1", **os.environ},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    run(*COMPILER, *FLAGS, "-c", *(SOURCES / f"{name}.c" for name in PYTHON_FREE), cwd=folder)

    def build_program(name):
        objects, program = sorted(folder.glob("*.o")), folder / name
        run(*COMPILER, *FLAGS, HERE / f"{name}.c", *objects, "-pthread", "-lm", "-o", program)
        return [*EMULATOR, program]

    return build_program


@pytest.mark.wide
def test_every_kernel_set_matches_the_reference(build):
    assert "portable: correct" in run(*build("kernels_check"))


@pytest.mark.wide
def test_random_steps_match_the_reference(build):
    assert "256 ranks" in run(*build("stress"), SEED, STEPS, timeout=300 + STEPS)


@pytest.mark.skipif(SANITIZER != "address", reason="needs TEST_SANITIZER=address")
def test_the_suite_passes_over_a_sanitized_module(tmp_path, monkeypatch):
    runtime = Path(run(*COMPILER, "-print-file-name=libasan.so").strip())
    if not runtime.is_absolute():
        pytest.skip("needs GCC's libasan.so, to load it into Python")
    copy = tmp_path / "mpicoll"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    module = copy / f"transports/shm/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    includes = ("-isystem", sysconfig.get_path("include"), "-isystem", np.get_include())
    run(*COMPILER, *FLAGS, *includes, "-shared", "-fPIC", *SOURCES.glob("*.c"), "-o", module)

    # `python -m` looks in the current folder first, which must not be the checkout.
    monkeypatch.chdir(tmp_path)
    env = {
        "PYTHONPATH": str(tmp_path),
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and MPI keep memory to the end.
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide a use after free.
        "MPICOLL_TRANSPORT": "shm",
    }
    show_module = "from mpicoll.transports.shm import _native; print(_native.__file__)"
    job = run_job(["-c", show_module], ranks=1, env=env)
    assert str(module) in job.stdout, job
    # A sanitizer ends the process, and would take a captured report with it.
    run_suite(TESTS / "ranks", "--capture=sys", ranks=3, env=env)

"""The C code without Python; and the Python module under a sanitizer.

TEST_SANITIZER  thread, or address (which includes undefined behaviour)
TEST_STEPS      random steps for each group size
TEST_SEED       for those steps
CC              the compiler
TEST_EMULATOR   runs what a cross compiler builds, such as `qemu-aarch64 -L /usr/aarch64-linux-gnu`

ThreadSanitizer does not see streaming stores, so only the comparison of results covers those.
"""

import functools
import os
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from jobs import TESTS, run_job, run_suite

HERE = Path(__file__).resolve().parent
PACKAGE = TESTS.parent / "mpicoll"
ENGINE = PACKAGE / "_engine"
CORE = ENGINE / "core"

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
    # The engine leaves fields at zero by leaving them out.
    "-Wno-missing-field-initializers",
    *SANITIZER_FLAGS[SANITIZER],
    *("-iquote", CORE),
]
# Else glibc gives each batch's arrays back, and page faults take much of the time.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
LINK_IDS = ["over_shm", "over_mpi"]  # pytest-mpi skips a test whose id is "mpi".

# Only Python gets the sanitizer's library: ThreadSanitizer's crashes the shell that starts a job.
PRELOAD = """
import os, sys
if os.environ.pop("LD_PRELOAD", None) != {runtime!r}:
    os.execve(sys.executable, sys.orig_argv, os.environ | dict(LD_PRELOAD={runtime!r}))
"""

pytestmark = pytest.mark.skipif(shutil.which(COMPILER[0]) is None, reason="needs a C compiler")


def run(*argv, cwd=None, timeout=300):
    result = subprocess.run(
        list(map(str, argv)),
        cwd=cwd,
        env={"TSAN_OPTIONS": "halt_on_error=1", **KEEP_MEMORY, **os.environ},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core")
    compile_one = functools.partial(run, *COMPILER, *FLAGS, "-fPIC", "-c", cwd=folder)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, CORE.glob("*.c")))
    return sorted(folder.glob("*.o"))


@pytest.fixture(scope="module")
def build(objects, tmp_path_factory):
    @functools.cache
    def build_program(*names):
        program = tmp_path_factory.mktemp("program") / names[0]
        sources = (HERE / f"{name}.c" for name in names)
        run(*COMPILER, *FLAGS, "-O2", *sources, *objects, "-pthread", "-lm", "-o", program)
        return [*EMULATOR, program]

    return build_program


@pytest.mark.wide
def test_every_kernel_set_matches_the_reference(build):
    assert "portable: correct" in run(*build("kernels_check"))


@pytest.mark.wide
def test_every_rank_is_a_corner_or_the_guest_of_one(build):
    assert "1000 ranks" in run(*build("cube_check"))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("link", "steps", "sizes"),
    [
        ("shm", STEPS, (*range(1, 9), 33, 64, 256)),
        # From 33 ranks the counts of an alltoallv do not ride, and at 150 only what is folded does.
        ("mpi", STEPS // 3, (*range(1, 8), 12, 33, 150)),
        # Each group gets a placement of its own.
        ("nodes", STEPS // 6, (2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 9, 12, 20, 40)),
    ],
    ids=[*LINK_IDS, "over_nodes"],
)
def test_random_steps_match_the_reference(build, link, steps, sizes):
    stress = build("stress", "stress_collectives", "stress_messages", "fake_mpi")
    output = run(*stress, link, SEED, steps, *sizes, timeout=600 + 4 * steps)
    assert f"{sizes[-1]} ranks" in output


@pytest.fixture(scope="module")
def sanitized_module(request, tmp_path_factory):
    """In a copy of the package."""
    if not SANITIZER:
        pytest.skip("needs TEST_SANITIZER")
    runtime = Path(run(*COMPILER, f"-print-file-name=lib{SANITIZER[0]}san.so").strip())
    if not runtime.is_absolute():
        pytest.skip(f"needs GCC's {runtime}, to load it into Python")
    folder = tmp_path_factory.mktemp("sanitized")
    copy = folder / "mpicoll"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    module = copy / f"_engine/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    includes = ("-isystem", sysconfig.get_path("include"), "-isystem", np.get_include())
    inputs = [*ENGINE.glob("binding/*.c"), *request.getfixturevalue("objects")]
    run(*COMPILER, *FLAGS, *includes, "-shared", "-fPIC", "-pthread", *inputs, "-o", module)
    (folder / "sitecustomize.py").write_text(PRELOAD.format(runtime=str(runtime)))
    return module


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids=LINK_IDS)
def test_jobs_pass_over_a_sanitized_module(sanitized_module, transport, monkeypatch):
    folder = sanitized_module.parents[2]
    # `python -m` looks in the current folder first, which must not be the checkout.
    monkeypatch.chdir(folder)
    env = {
        "PYTHONPATH": str(folder),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and MPI keep memory to the end.
        "TSAN_OPTIONS": "halt_on_error=1",
        "UCX_MEM_EVENTS": "no",  # Its hooks call into ThreadSanitizer from a thread that has ended.
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide a use after free.
        "MPICOLL_TRANSPORT": transport,
    }
    show_module = "from mpicoll._engine import _native; print(_native.__file__)"
    job = run_job(["-c", show_module], ranks=1, env=env)
    assert str(sanitized_module) in job.stdout, job
    # A sanitizer ends the process, and would take a captured report with it.
    run_suite(HERE / "background_job.py", "--capture=sys", ranks=2, env=env)
    if SANITIZER == "address":
        run_suite(TESTS / "ranks", "--capture=sys", ranks=3, env=env)
    else:
        files = (TESTS / "ranks" / name for name in ("test_work.py", "test_messages.py"))
        run_suite(*files, "--capture=sys", ranks=2, env=env)

"""Each way of installing gives a package that works away from the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

import pytest
from faults import check
from jobs import TESTS, run_python

pytestmark = [pytest.mark.wide, pytest.mark.packaging]


def call(*argv, cwd, env=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        argv, cwd=cwd, env=inherited | (env or {}), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout with nothing built, since builds write into their source."""
    copy = tmp_path / "source"
    built = ("build", "dist", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(TESTS.parent, copy, ignore=shutil.ignore_patterns(".*", *built))
    return copy


def pip(command, *arguments, cwd, env=None):
    options = ["--no-deps", "--disable-pip-version-check"]
    call(sys.executable, "-m", "pip", command, *options, *arguments, cwd=cwd, env=env)


def install_and_run(requirement, folder):
    target = folder / "installed"
    pip("install", "--target", target, requirement, cwd=folder)
    assert (target / "mpicoll/py.typed").is_file()
    assert (target / "bin/mpicoll").is_file()
    [distribution] = importlib.metadata.distributions(path=[str(target)])
    required = [text for text in distribution.requires if "extra ==" not in text]
    assert sorted(re.match(r"[\w-]+", text)[0] for text in required) == ["mpi4py", "numpy"]
    modules = {path.relative_to(target) for path in target.glob("*/**/*.py")}
    expected = (folder / "source").glob("mpicoll/**/*.py")
    assert modules == {path.relative_to(folder / "source") for path in expected}

    return check(
        """
        world = mpicoll.init()
        assert world.transport == "shm"
        assert (world.allreduce(np.full(LARGE, world.rank + 1.0)) == 3).all()
        ours = [module for name, module in sys.modules.items() if name.startswith("mpicoll")]
        assert all(module.__file__.startswith(sys.argv[1]) for module in ours)
        """,
        target,
        ranks=2,
        env={"PYTHONPATH": str(target)},
    )


def test_a_wheel(source, tmp_path):
    pip("wheel", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    assert install_and_run(wheel, tmp_path).stderr == ""


def test_an_sdist(source, tmp_path):
    pytest.importorskip("build.__main__", reason="making an sdist needs `pip install build`")
    call(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, source, cwd=tmp_path)
    [sdist] = tmp_path.glob("*.tar.gz")
    assert install_and_run(sdist, tmp_path).stderr == ""


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url(source, tmp_path):
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy", cwd=source)
    assert install_and_run(f"git+{source.as_uri()}", tmp_path).stderr == ""


def test_with_no_compiler_the_build_says_what_to_install(source, tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)needs a C compiler.*make wheel"):
        pip("wheel", "--wheel-dir", tmp_path, source, cwd=tmp_path, env={"CC": "false"})
    assert not list(tmp_path.glob("*.whl"))


def test_commands_in_the_unbuilt_checkout_use_the_installed_copy(source, tmp_path, monkeypatch):
    target = tmp_path / "installed"
    pip("install", "--target", target, source, cwd=tmp_path)
    monkeypatch.chdir(source)

    def mpicoll(*arguments, fails=False):
        job = run_python([target / "bin/mpicoll", *arguments], env={"PYTHONPATH": str(target)})
        assert (job.returncode != 0) == fails, job
        return job.stdout + job.stderr

    assert "not built" not in mpicoll("doctor")
    assert "over shm" in mpicoll("check", "barrier")
    assert "not built" not in mpicoll("bench", "allreduce", "--per-rank", "8")

    # Python itself puts a program's folder first, so all that helps here is the right remedy.
    (source / "program.py").write_text("import mpicoll; mpicoll.init()")
    assert f"sources in {source}: keep your program" in mpicoll(
        "run", "-n", "2", "program.py", fails=True
    )

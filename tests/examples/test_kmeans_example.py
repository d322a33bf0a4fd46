"""examples/kmeans.py, run as a user runs it, against scikit-learn; and kmeans_gpu.py against it."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import TESTS, run_job

KMEANS = Path(__file__).resolve().parents[2] / "examples" / "kmeans.py"
ON_GPUS = KMEANS.with_name("kmeans_gpu.py")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(KMEANS))


def printed_inertia(job, transport="shm|mpi"):
    assert job.returncode == 0, job
    last_line = re.fullmatch(
        rf"inertia (\S+), transport ({transport})", job.stdout.splitlines()[-1]
    )
    assert last_line, job
    return float(last_line[1])


def lloyd_inertia(points, centres):
    cluster = pytest.importorskip("sklearn.cluster")
    model = cluster.KMeans(len(centres), init=centres, n_init=1, tol=0, algorithm="lloyd")
    return model.fit(points).inertia_


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_digits_inertia_is_scikit_learns_on_any_number_of_ranks(example, ranks):
    digits = pytest.importorskip("sklearn.datasets").load_digits().data
    expected = lloyd_inertia(digits, example["first_centres"](digits, 10, 0))
    assert printed_inertia(run_job([KMEANS], ranks=ranks)) == pytest.approx(expected, rel=1e-9)


def test_users_file_of_another_dtype_and_order(example, tmp_path):
    stored = np.asfortranarray(np.random.default_rng(1).normal(size=(101, 3)), dtype=">f4")
    np.save(tmp_path / "points.npy", stored)
    points = stored.astype(np.float64)
    expected = lloyd_inertia(points, example["first_centres"](points, 4, 7))
    job = run_job([KMEANS, tmp_path / "points.npy", "--clusters", 4, "--seed", 7], ranks=2)
    assert printed_inertia(job) == pytest.approx(expected, rel=1e-9)
    assert "shards of [33, 68]" in job.stdout


def test_a_rank_may_have_no_points(tmp_path):
    np.save(tmp_path / "points.npy", [[0], [2], [10], [12]])
    job = run_job([KMEANS, tmp_path / "points.npy", "--clusters", 1], ranks=3)
    assert printed_inertia(job) == 6**2 + 4**2 + 4**2 + 6**2
    assert "shards of [0, 2, 2]" in job.stdout


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"1,2\n3,4\n5,6\n", "expected a .npy file"),
        (np.arange(20.0), "shape (20,)"),
        (np.full((20, 2), "a"), "expected real numbers"),
        (np.full((20, 2), np.nan), "NaN"),
        (np.eye(3), "3 points cannot make 10 clusters"),
        (np.tile(np.eye(2), (10, 1)), "2 distinct points cannot make 10 clusters"),
    ],
    ids=["missing", "text", "flat", "strings", "nan", "too-few", "too-few-distinct"],
)
def test_bad_file_fails_the_job_with_one_message(tmp_path, content, complaint):
    path = tmp_path / "points.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    job = run_job([KMEANS, path], ranks=2, timeout=20)
    assert job.returncode == 1, job
    assert job.stderr.count(f"cannot cluster {path}: ") == 1, job
    assert complaint in job.stderr
    assert "Traceback" not in job.stderr


def run_on_gpus(*arguments, ranks, env=None):
    """Over the double, unless on_hardware.sh has set TEST_OWN_GPU."""
    double = [] if os.environ.get("TEST_OWN_GPU") else [str(TESTS / "gpu/double")]
    path = os.pathsep.join([*double, os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": path, "MPICOLL_TRANSPORT": None, "OPENBLAS_NUM_THREADS": 1, **(env or {})}
    wrapper = os.environ.get("TEST_AS_RANK", "").split()
    job = run_job([*wrapper, ON_GPUS, *arguments], ranks=ranks, env=env, timeout=180)
    assert "GPU double, rank" not in job.stderr, job
    return job


POINTS = {
    "digits": lambda: pytest.importorskip("sklearn.datasets").load_digits().data,
    "far from the origin": lambda: np.random.default_rng(2).normal(size=(200, 3)) + 1e8,
    "none for rank 0": lambda: np.array([[0], [2], [10], [12]]),
}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("points", "clusters", "ranks"),
    [("digits", 10, 2), ("far from the origin", 4, 2), ("none for rank 0", 2, 3)],
)
def test_on_gpus_the_steps_and_the_inertia_are_the_hosts(tmp_path, points, clusters, ranks):
    np.save(tmp_path / "points.npy", POINTS[points]())
    arguments = [tmp_path / "points.npy", "--clusters", clusters]
    host = run_job([KMEANS, *arguments], ranks=1, env={"MPICOLL_TRANSPORT": None})
    job = run_on_gpus(*arguments, ranks=ranks)
    assert printed_inertia(job, "nccl") == pytest.approx(printed_inertia(host), rel=1e-7)
    assert job.stdout.splitlines()[-2] == host.stdout.splitlines()[-2], job


@pytest.mark.wide
def test_a_rank_without_a_gpu_fails_the_job_and_says_so(tmp_path):
    np.save(tmp_path / "points.npy", np.eye(12))
    job = run_on_gpus(tmp_path / "points.npy", ranks=2, env={"CUPY_DOUBLE_DRIVER_1": "0"})
    assert job.returncode != 0 and "rank 1 has no GPU" in job.stderr, job

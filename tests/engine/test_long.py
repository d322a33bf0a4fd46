"""Starts the jobs of `make test-long`."""

import os

import pytest
from jobs import TESTS, run_suite

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_LONG"), reason="run by make test-long")


# pytest-mpi skips any test that has the bare id "mpi".
@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="over-{}".format)
def test_past_two_gibibytes(transport):
    run_suite(TESTS / "long/test_huge.py", ranks=2, env={"MPICOLL_TRANSPORT": transport})


@pytest.mark.parametrize(
    ("ranks", "calls"), [(2, 700_000), (4, 100_000), ((1, 1), 150_000), ((2, 1), 50_000)], ids=str
)
def test_a_million_mixed_calls(ranks, calls):
    run_suite(TESTS / "long/test_soak.py", ranks=ranks, timeout=1800, env={"TEST_CALLS": calls})

"""Error messages at sizes that no job here can have."""

import pickle

import pytest

from mpicoll import CollectiveTimeout, MismatchError, PeerError
from mpicoll._faults.diagnosis import Report, Variant, diagnose
from mpicoll.errors import name_ranks


def report(shape="(4,)", fault=None):
    return Report(Variant("allreduce", "float32", shape, "sum", None, None), fault)


def test_one_odd_rank_in_ten_thousand():
    error = diagnose(
        "allreduce", [report("(5,)" if rank == 7 else "(4,)") for rank in range(10_000)]
    )
    assert isinstance(error, MismatchError)
    assert error.ranks == (7,)
    assert "ranks 0-6, 8-9999" in str(error)


@pytest.mark.parametrize(
    ("report_of", "kind", "blamed"),
    [
        (lambda rank: report(f"({rank},)"), MismatchError, 9999),
        (lambda rank: report(f"({rank % 2},)"), MismatchError, 5000),
        (lambda rank: report(fault=f"ValueError: {rank}" if rank % 2 else None), PeerError, 5000),
    ],
)
def test_messages_stay_short(report_of, kind, blamed):
    error = diagnose("allreduce", [report_of(rank) for rank in range(10_000)])
    assert isinstance(error, kind)
    assert len(error.ranks) == blamed
    assert len(str(error)) < 700


def test_runs_of_ranks():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"
    assert name_ranks(range(0, 20, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more"


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(CollectiveTimeout("late", [2, 1])))
    assert isinstance(error, TimeoutError)
    assert (str(error), error.ranks) == ("late", (1, 2))

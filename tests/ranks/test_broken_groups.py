"""The conformance check has to catch a group that is wrong, even on one rank only."""

import numpy as np
import pytest
from proxies import Proxy

from mpicoll.testing import ConformanceError, check_group


def spoiling(change):
    """Writes a changed result where the right one was."""

    def fault(call, *arguments, **options):
        result = call(*arguments, **options)
        if result is not None:
            result[...] = change(result.copy())
        return result

    return fault


def returning(change):
    return lambda call, *arguments, **options: change(call(*arguments, **options))


def changes_its_input(call, x, **options):
    result = call(x, **options)
    if result is not x:
        x += 1
    return result


def ignores_out(call, x, out, **options):
    return call(x, **options)


def writes_beside_out(call, x, out, **options):
    if out is not None and out.base is not None:
        out.base[...] = 0
    return call(x, out=out, **options)


def without_the_last_row(result):
    return (result[0][:-1], result[1]) if isinstance(result, tuple) else result[:-1]


def zero_the_last(values):
    values.flat[-1] = 0
    return values


FAULTS = {
    "swapped pieces": ("allgather", spoiling(lambda r: r[::-1]), "values wrong"),
    "a dropped element": ("allgatherv", returning(without_the_last_row), "of shape"),
    "a lost element": ("broadcast", spoiling(zero_the_last), "1 of 6 values wrong: at [1, 2]"),
    "a wrong dtype": ("scan", returning(lambda r: r.astype("f4")), "dtype float32, not float64"),
    "lost precision": ("reduce_scatter", spoiling(lambda r: r.astype("f4")), "values wrong"),
    "a list": ("alltoall", returning(list), "got list as the result"),
    "a changed input": ("allreduce", changes_its_input, "its input back"),
    "an ignored out": ("scatter", ignores_out, "not the `out` it passed"),
    "a write beside out": ("allreduce", writes_beside_out, "neighbours of out"),
    "a wrong contribution": ("iallreduce", lambda call, x, **o: call(x / 2, **o), "values wrong"),
    "a lost entry": ("broadcast_many", returning(lambda r: type(r)()), "not a list of 3"),
    "swapped objects": ("allgather_object", returning(lambda r: r[::-1]), "as the result"),
}
NEED_PEERS = ("swapped pieces", "swapped objects")


def caught_by(world, operation, fault, **options):
    group = world.dup()
    world.barrier()
    with pytest.raises(AssertionError) as caught:
        check_group(
            Proxy(group, operation, fault, **options),
            operations=dict.fromkeys(["exscan", operation, "gather"]),
            dtypes=["f8"],
            sizes=[6],
        )
    assert isinstance(caught.value, ConformanceError)
    assert set(world.allgather_object(str(caught.value))) == {str(caught.value)}
    assert (group.timeout, group.label) == (world.timeout, "")
    group.close()
    return caught.value


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_result_is_caught(world, name):
    if world.size == 1 and name in NEED_PEERS:
        pytest.skip("needs a peer")
    operation, fault, phrase = FAULTS[name]
    error = caught_by(world, operation, fault)
    ranks = tuple(range(world.size)) if name == "a wrong contribution" else (world.size - 1,)
    assert f"{operation}(" in str(error) and f"rank {ranks[0]} got" in str(error), error
    assert phrase in str(error), error
    outcomes = error.report.outcomes
    assert outcomes[operation].ranks == ranks
    assert len(error.report.failures) == 1 and outcomes["gather"].cases


def test_a_group_with_no_mpi_comm_carries_the_findings_itself(world):
    error = caught_by(world, *FAULTS["a lost element"][:2], hidden=["mpi_comm"])
    assert f"rank {world.size - 1} got a result with 1 of 6 values wrong" in str(error)


def test_bits_that_differ_between_ranks_are_caught(world):
    if world.size == 1:
        pytest.skip("needs a peer")

    def nudges(call, x, op, out):
        result = call(x, op=op, out=out)
        if op == "sum":
            np.nextafter(result, np.inf, out=result)
        return result

    assert f"rank {world.size - 1} got other bits" in str(caught_by(world, "allreduce", nudges))


def test_options_that_differ_or_are_bad_raise_on_all_ranks(world):
    with pytest.raises(ValueError, match="each root must be a rank"):
        check_group(world, roots=[0 if world.rank else world.size])
    if world.size > 1:
        with pytest.raises(ValueError, match="other options on rank 1 "):
            check_group(world, sizes=[1 + (world.rank == 1)])

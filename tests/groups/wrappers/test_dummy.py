"""Dummy needs no MPI, so most of this runs in pytest's own process, as users' tests would."""

import threading

import faults
import numpy as np
import pytest
from jobs import run_python

import mpicoll
from mpicoll import Dummy, ErrorSwallowing, RoundRobin
from mpicoll.testing import FaultInjector, InjectedFault, check_group


def test_it_conforms_where_mpi4py_cannot_be_imported():
    source = (
        "import sys; sys.modules['mpi4py'] = None\n"
        "import mpicoll.testing as testing, mpicoll\n"
        "group = mpicoll.ErrorSwallowing(mpicoll.RoundRobin([mpicoll.Dummy(), mpicoll.Dummy()]))\n"
        "print(testing.check_group(group.dup().shrink(), sizes=[0, 1, 15]))"
    )
    job = run_python(["-c", source])
    assert job.returncode == 0 and "cases passed" in job.stdout, job


def test_it_conforms_on_tensors():
    pytest.importorskip("torch")
    assert check_group(Dummy(), arrays="torch", sizes=[0, 1, 6]).passed


def test_results_and_errors_are_those_of_a_real_group_of_one():
    faults.check(
        """
        x, rows = np.arange(6.0), np.ones((1, 2))
        fixed = np.zeros(6)
        fixed.flags.writeable = False
        CALLS = '''
            g.allreduce(2.5); g.allreduce([1, 2], op="xor"); g.exscan(x); g.gather(3)
            g.allreduce(x, op="total"); g.allreduce(x, op="and"); g.allreduce(x > 0)
            g.allreduce(None); g.allreduce(x, out=fixed); g.allreduce(x, out=x[:2])
            g.allreduce(x.astype(">f4")); g.iallreduce(x, out=x.astype("f4")).wait()
            g.reduce(x, root=1); g.broadcast(x, root="0"); g.broadcast(); g.scatter(x)
            g.scatter([x]); g.alltoall(rows, out=[x[:2].copy()]); g.allgather(np.array([None]))
            g.gatherv(1); g.gatherv(x, return_counts=True); g.allgatherv(x, out=rows)
            g.scatterv(x, counts=[5]); g.alltoallv([x, x]); g.alltoallv(3)
            g.gather_object(sys); g.scatter_object([1, 2]); g.allgather_object({1: 2})
            g.send(x, 1); g.send(x, 0, tag=-1); g.recv(-1); g.recv(0, out=fixed)
            g.sendrecv(7, 0, 0); g.sendrecv(x, None, None); g.sendrecv(x, 0, 0, out=rows)
            g.send(1, 0, tag=4); g.send(2, 0); g.send_object("a", 0); g.send(3, 0)
            g.recv(mpicoll.ANY_SOURCE, return_source=True); g.recv(0); g.recv_object(0)
            g.recv(0, tag=4); g.split(None); g.split([]); g.split(0, key="a"); g.subgroup([1])
            g.dup(name="world"); g.split("a").name; g.subgroup([0]).size; g.split_by_node().name
            setattr(g, "label", 3); setattr(g, "timeout", 0); g.stop_requested()
            g.allreduce_many({"a": x, "b": 2}); g.allreduce_many([x, x > 0]); g.allreduce_many(x)
            g.broadcast_many([x, rows]); g.broadcast_many([x], out=[rows]); g.broadcast_many()
        '''

        def outcome(call, g):
            try:
                return repr(eval(call, globals(), {"g": g}))
            except Exception as error:
                return type(error), str(error), getattr(error, "ranks", None)

        real, dummy = mpicoll.init(), mpicoll.Dummy(name="world")
        for call in CALLS.strip().replace("\\n", ";").split(";"):
            pair = outcome(call.strip(), real), outcome(call.strip(), dummy)
            assert pair[0] == pair[1] and pair[0][0] not in (NameError, SyntaxError), (call, pair)
        """,
        ranks=None,
    )


def test_a_message_is_a_copy_and_receives_match_in_order():
    group, x = Dummy(), np.arange(3)
    first, second = group.irecv(0), group.irecv(mpicoll.ANY_SOURCE)
    ended = []
    second.add_done_callback(ended.append)
    with pytest.raises(TimeoutError, match="still pending"):
        first.wait(0)
    group.send(x, 0)
    x += 10
    assert first.done() and not second.done()
    group.send(x, 0)
    assert ended == [second]
    assert [first.wait().tolist(), second.wait().tolist()] == [[0, 1, 2], [10, 11, 12]]


def test_another_thread_may_send():
    group = Dummy(timeout=60)
    receiving = group.irecv(0)
    threading.Thread(target=group.send, args=(5, 0)).start()
    assert receiving.wait() == 5


def test_a_receive_that_nothing_answers_breaks_the_group():
    group = Dummy(timeout=0.01)
    with pytest.raises(mpicoll.CollectiveTimeout, match="did not complete recv"):
        group.recv(0)
    with pytest.raises(mpicoll.GroupClosedError, match="did not complete recv"):
        group.barrier()
    assert group.shrink().allreduce(1) == 1
    with pytest.raises(mpicoll.GroupClosedError, match="successor"):
        group.shrink()


def test_abort_fails_pending_work_and_close_frees_the_name():
    with Dummy().dup(name="mine") as group:
        assert mpicoll.get_group("mine") is group
        pending = group.irecv(0)
        group.abort()
        assert isinstance(pending.exception(), mpicoll.GroupClosedError)
    assert not mpicoll.has_group("mine")
    with Dummy() as closed:
        pass
    with pytest.raises(mpicoll.GroupClosedError, match="it is closed"):
        closed.ibarrier()


def test_wrappers_refuse_bad_arguments():
    group = ErrorSwallowing(Dummy())
    for error, phrase, make in [
        (ValueError, "groups is empty", lambda: RoundRobin([])),
        (TypeError, "must be a list", lambda: RoundRobin(Dummy())),
        (TypeError, r"groups\[1\] must be a Group", lambda: RoundRobin([Dummy(), None])),
        (TypeError, "must be a Group", lambda: group.configure(None)),
        (ValueError, "cannot wrap itself", lambda: group.configure(RoundRobin([group]))),
        (TypeError, "exception object", lambda: group.report_error(OSError)),
        (ValueError, "operations is empty", lambda: check_group(group, operations=[])),
        (TypeError, "must be a list", lambda: check_group(group, operations="allreduce")),
        (ValueError, "each operation must be", lambda: check_group(group, operations=["sum"])),
        (ValueError, "arrays must be one of", lambda: check_group(group, arrays="jax")),
        (
            ValueError,
            "can be reduced",
            lambda: check_group(group, operations=["scan"], dtypes=["U2"]),
        ),
    ]:
        with pytest.raises(error, match=phrase):
            make()
    assert group.allreduce(1) == 1


def test_a_closed_group_is_swallowed_and_an_unseen_mistake_is_logged(caplog):
    inner = Dummy()
    group = ErrorSwallowing(RoundRobin([inner]))
    group.iallreduce(1, op="total")
    assert "nobody waited for" in caplog.text and group.error is None
    inner.close()
    assert group.ibarrier().wait() is None and isinstance(group.error, mpicoll.GroupClosedError)


def test_a_fault_strikes_once_at_the_chosen_call():
    mine = OSError("mine")
    group = FaultInjector(Dummy()).inject("raise", operation="scan", call=2, error=mine)
    group.inject("raise", call=5).inject("delay", call=6, seconds=0.001)
    assert group.scan(1) == group.allreduce(1) == 1
    assert group.iscan(1).exception() is mine
    relative = group.dup()
    with pytest.raises(InjectedFault, match="injected on rank 0") as caught:
        relative.send_object(1, 0)
    assert caught.value.ranks == (0,)
    assert group.scan(1) == 1 and group.calls == 6


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("explode", {}),
        ("delay", {}),
        ("hang", {"seconds": 1}),
        ("kill", {"call": 0}),
        ("kill", {"ranks": [1]}),
        ("kill", {"ranks": 0}),
        ("abort", {"operation": "all_reduce"}),
        ("abort", {"error": OSError()}),
        ("raise", {"error": "text"}),
    ],
)
def test_a_bad_fault_is_not_planned(fault, options):
    group = FaultInjector(Dummy())
    with pytest.raises((TypeError, ValueError)):
        group.inject(fault, **options)
    assert not group._plan.faults

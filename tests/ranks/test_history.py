import gc
import time
import weakref

import numpy as np
import pytest

import mpicoll

pytestmark = pytest.mark.mpi


def test_every_path_is_recorded_in_order(world):
    before, last = time.time(), world.size - 1
    with world.dup() as group:
        assert group.history() == []
        group.allreduce(np.ones((2, 3), "float32"), op="max")
        group.label = "step 1"
        group.allgather(np.ones(8, "int16")[::2])
        group.sendrecv(np.ones(5), group.rank, group.rank, tag=4)
        group.broadcast(np.ones(7, "uint8"), root=last)
        group.label = ""
        group.scatter(np.ones((group.size, 2), "int8") if group.rank == 0 else None)
        group.ireduce(np.ones(1), root=np.int64(last)).wait()
        group.allgather_object("text")
        group.barrier()
    calls = group.history()
    assert list(map(str, calls)) == [
        "#1 allreduce(dtype=float32, shape=(2, 3), op=max): done",
        "#2 allgather(dtype=int16, shape=(4,), label='step 1'): done",
        f"sendrecv(dtype=float64, shape=(5,), dst={world.rank}, src={world.rank}, tag=4, "
        "label='step 1'): done",
        f"#3 broadcast(dtype=uint8, shape=(7,), root={last}, label='step 1'): done",
        f"#4 scatter(dtype=int8, shape=({world.size}, 2), root=0): done"
        if world.rank == 0
        else "#4 scatter(root=0): done",
        f"#5 reduce(dtype=float64, shape=(1,), op=sum, root={last}): done",
        "#6 allgather_object(): done",
        "#7 barrier(): done",
    ]
    assert all(before - 1 < call.started < time.time() + 1 for call in calls)


def test_it_keeps_the_last_calls_and_no_array(world):
    with world.dup() as group:
        for length in range(1, 151):
            x = np.ones(2 * length)[::2] if length % 7 == 0 else np.ones(length)
            group.allreduce(x)
        array = weakref.ref(x)
        group.iallreduce(x).wait()
        del x
        gc.collect()
        assert array() is None
        expected = [(n, (min(n, 150),)) for n in range(88, 152)]
        assert [(call.number, call.shape) for call in group.history()] == expected


def test_pending_and_failed_calls(world):
    with world.dup() as group:
        work = group.irecv(mpicoll.ANY_SOURCE, tag=2)
        assert str(group.history()[0]) == "recv(src=mpicoll.ANY_SOURCE, tag=2): pending"
        with pytest.raises(ValueError, match="op must be"):
            group.allreduce(np.ones(1), op="median")
        group.send(1, group.rank, tag=2)
        work.wait()
        assert [call.state for call in group.history()] == ["done", "failed", "done"]
        assert "op must be" in group.history()[1].error


@pytest.mark.mpi(min_size=2)
def test_a_mismatch_is_recorded_once(world):
    with world.dup() as group:
        with pytest.raises(mpicoll.MismatchError):
            group.allreduce(np.ones(1 + group.rank))
        group.barrier()
        assert [(call.number, call.state) for call in group.history()] == [
            (1, "failed"),
            (2, "done"),
        ]


def test_wrappers_and_dummy_have_one_too(world):
    for group in (
        mpicoll.Dummy(),
        mpicoll.ErrorSwallowing(mpicoll.RoundRobin([world.dup(), world.dup()])),
    ):
        with group:
            for length in (1, 2, 3):
                group.allreduce(np.ones(length))
                if length == 1 and group.size > 1:
                    group.dup().close()
            calls = [(call.shape, call.state) for call in group.history() if call.call != "dup"]
            assert calls == [((1,), "done"), ((2,), "done"), ((3,), "done")]


def test_a_dtype_that_only_the_history_holds_may_make_calls_as_it_goes(world):
    class Owner:
        def __del__(self):
            seen.append(len(world.history()))

    seen = []
    world.allreduce(np.ones(1, np.dtype("f4", metadata={"owner": Owner()})), out=np.ones(1, "f4"))
    for _ in range(65):
        world.barrier()
    assert seen == [64]

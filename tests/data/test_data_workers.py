import gc
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest
from pipelines import InMain, children, is_running, wait_until

from mpicoll.data import Loader, Pipe, WorkerError
from mpicoll.data.backlog import Backlog
from mpicoll.data.channel import Channel


@pytest.fixture(autouse=True)
def nothing_is_left():
    gc.collect()
    before = children(), len(os.listdir("/proc/self/fd"))
    yield
    gc.collect()
    assert (children(), len(os.listdir("/proc/self/fd"))) == before


def pid(_):
    return os.getpid()


def then_hang(_):
    yield os.getpid()
    time.sleep(3600)


def test_branches_run_in_workers_and_the_rest_in_the_rank():
    branches = [InMain(Pipe(range(4)).shard().map(pid)) for _ in range(3)]
    pipe = branches[0].zip(*branches[1:]).map(lambda pids: (*pids, os.getpid()))
    *in_branches, at_end = map(set, zip(*Loader(pipe, workers=2), strict=True))
    assert at_end == {os.getpid()}
    assert all(len(pids - at_end) == 2 for pids in in_branches)


def test_branches_may_be_read_at_different_rates():
    left, right = Pipe(range(3000)).shard().fork(2)
    pipe = InMain(left).batch(1000).zip(InMain(right))
    assert [(len(b), n) for b, n in Loader(pipe, workers=2)] == [(1000, 0), (1000, 1), (1000, 2)]


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_arrays_arrive_whole_and_are_the_receivers_to_keep(split):
    def make(n):
        x = np.arange(n * 9973 % 400_000 * 2, dtype=np.float32).reshape(2, -1) + n
        return {"c": x, "fortran": x.T, "strided": x[:, ::3], "bytes": x.tobytes()[: n * 1000]}

    pipe = getattr(Pipe(lambda: map(make, range(45))), split)()
    items = list(Loader(pipe, workers=2))
    assert len(items) == 45
    for n, item in enumerate(items):
        np.testing.assert_equal(item, make(n))
        assert item["c"].flags.writeable and item["c"].flags.aligned


def test_a_stage_may_reuse_its_buffer():
    buffer = np.zeros(50_000)
    pipe = Pipe(range(20)).shard().map(lambda n: buffer.fill(n) or buffer)
    assert [set(x) for x in Loader(pipe, workers=2)] == [{n} for n in range(20)]


@pytest.mark.parametrize("size, ahead", [(1, 5), (8 << 20, 2)])
def test_prefetching_is_bounded(size, ahead, tmp_path):
    def make(n):
        (tmp_path / str(n)).touch()
        return np.zeros(size, np.uint8)

    with Loader(Pipe(itertools.count()).map(make), workers=1, prefetch=5) as loader:
        items = iter(loader)
        wait_until((tmp_path / str(ahead - 1)).exists)
        next(items)
    assert len(list(tmp_path.iterdir())) <= ahead + 1


def test_an_exception_comes_in_its_place_with_its_traceback():
    def look_up(n):
        return {0: "a", 1: "b", 2: "c", 4: "e"}[n]

    got, loader = [], Loader(Pipe(range(5)).shard().map(look_up), workers=2)
    with pytest.raises(KeyError) as caught:
        got.extend(loader)
    text = "".join(traceback.format_exception(caught.value))
    assert "in look_up" in text and "worker 1 of rank 0" in text
    assert got == ["a", "b", "c"] and loader.state_dict()["position"] == 3


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


@pytest.mark.parametrize(
    "error, phrase",
    [
        (Awkward(1, 2), "Awkward: 1 and 2"),
        (ValueError(threading.Lock()), "ValueError"),
        (SystemExit(0), "SystemExit"),
    ],
)
def test_exceptions_that_cannot_be_raised_again(error, phrase):
    def fail(_):
        raise error

    with pytest.raises(WorkerError, match=phrase) as caught:
        list(Loader(Pipe([1]).map(fail), workers=1))
    assert "in fail" in str(caught.value.__cause__)


def test_an_error_before_a_fork_reaches_every_branch():
    left, right = Pipe([1, 0]).map(lambda n: 1 / n).fork(2)
    with pytest.raises(ZeroDivisionError):
        list(Loader(InMain(right.batch(9)).zip(InMain(left)), workers=1))


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_an_item_that_does_not_pickle(split):
    with pytest.raises(TypeError, match="does not pickle"):
        list(Loader(getattr(Pipe([threading.Lock()]), split)(), workers=1))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_before_dispatch_comes_after_the_items_before_it(workers):
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(Loader(Pipe([1, 1, 1, 0]).map(lambda n: 1 // n).dispatch(), workers=workers))
    assert got == [1, 1, 1]


def test_dispatch_to_workers_that_keep_very_different_shares():
    pipe = Pipe(range(3000)).dispatch(buffer=4).filter(lambda n: n % 2)
    assert list(Loader(pipe, workers=2)) == list(range(1, 3000, 2))


def test_a_killed_worker_is_noticed_while_another_is_awaited():
    items = iter(Loader(Pipe(range(2)).shard().flat_map(then_hang), workers=2))
    _, victim = next(items), next(items)
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(WorkerError, match=rf"worker 1 of rank 0 \(process {victim}\).*SIGKILL"):
        next(items)


def test_a_worker_that_exits_is_an_error_even_if_its_child_lives_on(tmp_path):
    def leave(_):
        if os.fork() == 0:
            wait_until((tmp_path / "done").exists)
        os._exit(0)

    with pytest.raises(WorkerError, match="exited with status 0"):
        list(Loader(Pipe([1]).map(leave), workers=1))
    (tmp_path / "done").touch()


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_a_break_ends_workers_that_hang(split):
    before = children()
    loader = Loader(getattr(Pipe(itertools.count()), split)().flat_map(then_hang), workers=2)
    for _ in loader:
        assert len(children() - before) == 2
        break
    assert children() == before


def test_workers_outlive_the_thread_that_started_them():
    loader, started = Loader(Pipe(range(500)).shard(), workers=2), []

    def start():
        started.append(iter(loader))
        started.append(next(started[0]))

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    assert [started[1], *started[0]] == list(range(500))


def test_two_loaders_at_once():
    first, second = (Loader(Pipe(range(n)).dispatch(), workers=2) for n in (300, 9000))
    assert list(zip(first, second, strict=False)) == [(n, n) for n in range(300)]


def start_script(source):
    preamble = "import os, signal, sys, threading, time\nfrom mpicoll.data import Loader, Pipe\n"
    argv = [sys.executable, "-c", preamble + textwrap.dedent(source)]
    env = {**os.environ, "PYTHONUNBUFFERED": ""}
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=env)


@pytest.mark.parametrize("start", ["run()", "threading.Thread(target=run).start()"])
def test_killing_the_rank_kills_its_workers(start):
    source = f"""
        def hang(_):
            yield os.getpid()
            time.sleep(3600)
        def run():
            for pid in Loader(Pipe(range(2)).shard().flat_map(hang), workers=2):
                print(pid, flush=True)
        {start}
    """
    with start_script(source) as rank:
        pids = [int(rank.stdout.readline()) for _ in range(2)]
        rank.kill()
    wait_until(lambda: not any(map(is_running, pids)))


def test_workers_run_none_of_the_ranks_handlers_and_repeat_no_output():
    source = """
        import atexit, gc
        class Garbage:
            def __del__(self): print("finalized")
        gc.disable()
        garbage = Garbage(); garbage.cycle = garbage; del garbage
        atexit.register(print, "exit handler")
        signal.signal(signal.SIGTERM, lambda *_: print("signal handler"))
        print("buffered")
        def disturb(n):
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGINT)
            gc.collect()
            print("worker")
        assert list(Loader(Pipe([1]).map(disturb), workers=1)) == [None]
        gc.collect()
    """
    with start_script(source) as rank:
        assert rank.stdout.read() == "buffered\nworker\nfinalized\nexit handler\n"
    assert rank.returncode == 0


def test_a_lock_on_stdout_that_another_thread_holds_at_the_fork():
    source = """
        import io
        is_inside, may_leave, rank = threading.Event(), threading.Event(), os.getpid()
        class Slow(io.FileIO):
            def write(self, data):
                if os.getpid() == rank:
                    is_inside.set()
                    may_leave.wait()
                return super().write(data)
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(Slow(1, "w")))
        def hold():
            threading.Thread(target=print, args=["thread"], kwargs={"flush": True}).start()
            is_inside.wait()
        os.register_at_fork(before=hold)
        signal.alarm(60)
        assert list(Loader(Pipe(["worker"]).map(print), workers=1)) == [None]
        may_leave.set()
    """
    with start_script(source) as rank:
        assert rank.stdout.read() == "worker\nthread\n"


def test_an_epoch_waits_for_the_last_read_of_the_one_before():
    events = []

    def read():
        events.append("opened")
        try:
            yield 1
            time.sleep(0.8)  # longer than a break waits
            yield 2
        finally:
            events.append("closed")

    with Loader(Pipe(read).dispatch()) as loader:
        assert next(iter(loader)) == 1
        assert list(loader) == [1, 2]
    assert events == ["opened", "closed"] * 2


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_tensors():

    source = """
        import torch
        big = torch.arange(1e6).reshape(1000, -1)
        big @ big  # starts torch's threads before the fork
        def make(n):
            return [big[n], big[:, n], big * 2, big[n].bfloat16(), torch.ones(2).requires_grad_()]
        pipe = Pipe(range(4)).shard().map(lambda n: (n, make(n), torch.rand(1).item()))
        items = list(Loader(pipe, workers=2, seed=0))
        for n, tensors, _ in items:
            for got, expected in zip(tensors, make(n)):
                assert got.equal(expected) and got.dtype == expected.dtype
                assert got.requires_grad == expected.requires_grad
        noise = [item[2] for item in items]
        assert len(set(noise)) == 4 and noise == [i[2] for i in Loader(pipe, workers=2, seed=0)]
    """
    with start_script(source) as rank:
        assert rank.wait(120) == 0


@pytest.mark.parametrize("split", ["shard", "dispatch"])
@pytest.mark.wide
def test_memory_is_flat_over_100_epochs(split):
    """In a process of its own, since tracemalloc would count what pytest's threads hold too."""
    source = f"""
        import gc, itertools, tracemalloc
        import numpy as np
        pipe = Pipe(range(12)).shuffle().{split}().map(lambda n: np.full(9000, n)).batch(2)
        with Loader(pipe.fullsync(), workers=2) as loader:

            def in_use_after(epochs):
                for number in range(epochs):
                    assert sum(1 for _ in itertools.islice(loader, 2 if number % 2 else None))
                gc.collect()
                sys._clear_type_cache()  # which slowly fills with 25 KiB of unpickled names
                return tracemalloc.get_traced_memory()[0]

            tracemalloc.start()
            settled = in_use_after(10)
            growth = in_use_after(100) - settled
        while threading.active_count() > 1:
            time.sleep(0.01)
        print(growth)
    """
    with start_script(source) as rank:
        try:
            assert int(rank.communicate(timeout=120)[0]) < 20_000
        finally:
            rank.kill()


@pytest.mark.parametrize("kind", ["lines", "seeks", "folder"])
def test_workers_do_not_share_the_position_of_an_open_file(kind, tmp_path):
    lines = [b"%07d\n" % n for n in range(30_000 if kind == "lines" else 300)]
    (path := tmp_path / "lines").write_bytes(b"".join(lines))
    with open(path, "rb", buffering=-1 if kind == "lines" else 0) as file:
        assert file.read(8) == lines.pop(0)
        if kind == "folder":
            with os.scandir(tmp_path) as entries:
                pipe = Pipe(entry.name for entry in entries).flat_map(list).shard()
                assert list(Loader(pipe, workers=2)) == list("lines")
            return

        def read(n):
            file.seek(8 * n)
            os.sched_yield()
            return file.read(8)

        pipe = Pipe(map(bytes, file)) if kind == "lines" else Pipe(range(1, 300)).map(read)
        position = file.tell()
        assert list(Loader(pipe.shard(), workers=2)) == lines
        assert file.tell() == position


def test_a_killed_worker_is_noticed_while_a_dispatch_is_awaited():
    is_over = threading.Event()

    def read():
        yield 0
        is_over.wait(60)

    pipe = InMain(Pipe(read)).dispatch().zip(Pipe(range(2)).shard().flat_map(then_hang))
    with Loader(pipe, workers=2) as loader:
        items = iter(loader)
        os.kill(next(items)[1], signal.SIGKILL)
        with pytest.raises(WorkerError, match="SIGKILL"):
            next(items)
        is_over.set()


@pytest.mark.parametrize("workers", [1, 2])
def test_an_even_dispatch_needs_no_disk(workers, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    pipe = Pipe(range(600)).map(lambda n: bytes(9000)).dispatch(16).map(len)
    assert [time.sleep(0.0005) or n for n in Loader(pipe, workers=workers)] == [9000] * 600


def test_a_backlog_that_never_empties_takes_bounded_disk(monkeypatch, tmp_path):
    paths = (tmp_path / str(n) for n in itertools.count())
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: next(paths).open("w+b", **how))
    with closing(Backlog(4)) as backlog:
        for n in range(2000):
            backlog.append(b"%092d" % n)
            if n >= 30:
                assert int(backlog.popleft()) == n - 30
        assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * 31 * 100
        assert [int(backlog.popleft()) for _ in range(len(backlog))] == list(range(1970, 2000))


def test_acknowledgements_that_found_the_socket_full_are_sent_later(monkeypatch):
    rank, flush, refusals = os.getpid(), Channel.flush, iter([True])

    def find_it_full_once(channel):
        if os.getpid() != rank or not next(refusals, False):
            flush(channel)

    monkeypatch.setattr(Channel, "flush", find_it_full_once)
    assert list(Loader(Pipe(range(3)), workers=1, prefetch=1)) == [0, 1, 2]

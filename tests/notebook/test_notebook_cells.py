"""One cluster in a real kernel goes through every kind of failure, and works after each.

Its groups have no timeout and its sleeps no end, so a test passes only if the cell is freed.
"""

import pytest

pytest.importorskip("ipyparallel")

from kernels import start_cluster, start_kernel

pytestmark = pytest.mark.wide


@pytest.fixture(
    scope="module",
    params=[(3,), pytest.param((2, 1), marks=pytest.mark.full)],
    ids=["one node", "two nodes"],
)
def _kernel(request):
    with start_kernel() as kernel:
        start_cluster(kernel, request.param)
        kernel.run("cluster.declare_groups({'ends': [2, 0]})")
        kernel.run("""
            %%px
            from mpi4py import MPI
            kept = world.rank * 10
            ends = mpicoll.get_group("ends") if mpicoll.has_group("ends") else None
            held = [world, world.split(world.rank // 2), world.dup()]
            def forever():
                while True:
                    time.sleep(1)
        """)
        kernel.nodes = request.param
        yield kernel


@pytest.fixture
def kernel(_kernel):
    """Afterwards, every variable and group is there, and no call of the test is left."""
    yield _kernel
    _kernel.run("""
        %%px
        assert world is held[0] is mpicoll.init() is mpicoll.get_group("world")
        assert not ends or ends is mpicoll.get_group("ends")
        after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
        found = [group.allgather(kept).tolist() for group in (*held, ends) if group]
        found.append(int(world.sendrecv(kept, after, before)))
    """)
    everyone = [0, 10, 20]
    assert _kernel.value("cluster['found']") == [
        [everyone, [0, 10], everyone, [20, 0], 20],
        [everyone, [0, 10], everyone, 0],
        [everyone, [20], everyone, [20, 0], 10],
    ]


def test_output_comes_with_its_rank(kernel):
    outcome = kernel.run("""
        %%px
        import sys
        print("sum", world.allreduce(1), "of", world.local_size)
        if world.rank == 2:
            sys.stderr.write("no newline")
        kept + 1
    """)
    for rank, local_size in enumerate(n for n in kernel.nodes for _ in range(n)):
        assert f"[rank {rank}] sum 3 of {local_size}\n" in outcome.stdout
        assert f"[rank {rank}] {rank * 10 + 1}\n" in outcome.stdout
    assert outcome.stderr == "[rank 2] no newline\n"


@pytest.mark.parametrize(
    "others",
    [
        "world.allreduce(np.ones(1 << 20))",
        "ends.barrier() if ends else world.recv(0)",
        "world.send(np.ones(1 << 20), 2) if world.rank else held[2].ibarrier().wait()",
        "world.subgroup([0, 1, 2])",
        "mpicoll.from_mpi(MPI.COMM_WORLD) if world.rank else world.barrier()",
        "forever() if world.rank else exec('while True: pass')",
    ],
    ids=["collective", "subgroup", "send", "set-up", "from_mpi", "asleep and busy"],
)
def test_one_rank_raises_while_the_others_go_on(kernel, others):
    shown = kernel.fail(f"%%px\nif world.rank == 2: raise KeyError('boom')\n{others}")
    assert shown.startswith("CellError: rank 2 raised KeyError: 'boom'\n\nTraceback"), shown
    assert "if world.rank == 2: raise KeyError('boom')" in shown
    assert shown.count("Traceback") == 1


def test_the_rank_with_a_bad_argument_comes_first(kernel):
    shown = kernel.fail("%px world.broadcast(1, root=7 if world.rank == 1 else 0)")
    assert shown.startswith("CellError: rank 1 raised ValueError: broadcast"), shown


def test_a_rank_that_takes_no_interrupt_holds_up_only_the_next_cell(kernel):
    shown = kernel.fail("""
        %%px
        import signal
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        world.barrier()
        assert world.rank != 1
        while world.rank == 0 and not os.path.exists("go"):
            time.sleep(0.01)
        late = world.rank
    """)
    assert shown.startswith("CellError: rank 1 raised AssertionError"), shown
    assert "rank 0: no answer to the interrupt yet" in shown
    sent = kernel.send("%%px -t 0\nos.remove('go'); print('late', late)")
    (kernel.folder / "go").touch()
    assert kernel.finish(sent).stdout == "[rank 0] late 0\n"


@pytest.mark.parametrize(
    ("cell", "finding"),
    [
        (
            "%px for _ in range(1 if world.rank == 1 else 2): world.allreduce(5)",
            "'world', rank 1 ended the cell, and never joined a collective that rank",
        ),
        (
            "%px if world.rank == 0: pending = ends.iallreduce(5)",
            "'ends', rank 2 ended the cell, and never joined a collective that rank 0 started",
        ),
        (
            "%px if world.rank == 0: world.send(5, 1)",
            "'world', rank 1 ended the cell, and never received the message with tag 0 from rank 0",
        ),
        (
            "%px if world.rank == 0: pending = world.irecv(2)",
            "'world', rank 2 ended the cell, and never sent the message with tag 0 that rank 0",
        ),
        (
            "%px if world.rank == 0: world.recv(mpicoll.ANY_SOURCE)",
            "'world', ranks 1-2 ended the cell, and never sent the message",
        ),
        ("%%px -t 0:2\nworld.allreduce(5)", "'world', rank 2 did not run the cell, and never join"),
    ],
    ids=["skipped", "pending", "unread", "listening", "any source", "some engines"],
)
def test_a_call_without_its_partners_fails_its_cell(kernel, cell, finding):
    assert kernel.fail(cell).startswith(f"CellError: on group {finding}")


def test_matched_work_outlasts_its_cell_and_a_later_error(kernel):
    kernel.run("%px work = world.iallreduce(np.ones(1 << 20)); comm = world.mpi_comm")
    assert "raised NameError" in kernel.fail("%px typo")
    kernel.run("%px assert work.wait().min() == 3 and world.mpi_comm is comm")


def test_a_loader_works_across_cells_and_after_a_failure(kernel):
    kernel.run("""
        %%px
        from mpicoll.data import Loader, Pipe
        loader = Loader(Pipe(range(30)).dispatch().fullsync(), group=world)
        items = iter(loader)
        taken = [next(items)]
    """)
    kernel.run("%px taken += items")
    assert kernel.value("sorted(sum(cluster['taken'], []))") == list(range(30))
    shown = kernel.fail("%px for step, _ in enumerate(loader): assert (world.rank, step) != (1, 2)")
    assert shown.startswith("CellError: rank 1 raised AssertionError"), shown
    kernel.run("%px with loader: taken = list(loader)")
    assert kernel.value("sorted(sum(cluster['taken'], []))") == list(range(30))


def test_options_of_ipyparallel(kernel):
    outcome = kernel.run("%%px --no-stream --local --out result -t 1\nboth = 4; print(both)")
    assert outcome.stdout.count("4\n") == 2
    assert kernel.value("(both, result.stdout)") == (4, ["4\n"])


def test_a_cell_on_the_members_of_a_group(kernel):
    outcome = kernel.run("%%px -t 0,2\nprint(ends.allreduce(kept))")
    assert sorted(outcome.stdout.splitlines()) == ["[rank 0] 20", "[rank 2] 20"]
    assert "targets must be ranks from 0 to 2" in kernel.finish(kernel.send("%%px -t 3\n1")).stderr


def test_an_interrupt_frees_all_engines(kernel):
    sent = kernel.send("""
        %%px
        cleaned = False
        try:
            Path(f"in{world.rank}").touch()
            [forever, world.barrier, lambda: ends.recv(1)][world.rank]()
        finally:
            cleaned = True
    """)
    kernel.take_files("in0", "in1", "in2")
    kernel.interrupt()
    assert kernel.finish(sent).error == "KeyboardInterrupt"
    assert kernel.value("cluster['cleaned']") == [True] * 3


def test_an_interrupt_in_a_stream_of_collectives(kernel):
    sent = kernel.send("""
        def spin(world):
            open(f"in{world.rank}", "w").close()
            while True:
                world.allreduce(range(50_000))
                world.dup().close()
        cluster.run(spin)
    """)
    kernel.take_files("in0", "in1", "in2")
    kernel.interrupt()
    assert kernel.finish(sent).error == "KeyboardInterrupt"


def test_a_cell_in_the_background_is_watched_too(kernel):
    kernel.run("%%px --noblock\nassert world.rank, 'boom'\nworld.barrier()")
    assert kernel.fail("%pxresult").startswith("CellError: rank 0 raised AssertionError: boom")
    kernel.run("%%px --noblock\nPath(f'in{world.rank}').touch(); forever()")
    kernel.take_files("in0", "in1", "in2")
    kernel.run("cluster.interrupt()")


@pytest.mark.parametrize(
    "statement",
    ["world.close()", "world.abort()", "world.label = 'left over'; 1 / 0", "exit()", "x = ("],
)
def test_what_one_rank_does_to_its_world_ends_with_the_cell(kernel, statement):
    outcome = kernel.finish(kernel.send(f"%%px -t 1\n{statement}"))
    assert (outcome.error is None) == statement.endswith(("close()", "abort()")), outcome


def test_a_with_block_that_raised_leaves_its_name_free(kernel):
    cell = "%%px\nwith world.dup(name='scratch') as g:\n    assert g.rank != {}\n    g.barrier()"
    assert kernel.fail(cell.format(1)).startswith("CellError: rank 1 raised AssertionError")
    kernel.run(cell.format(9))


def test_run_takes_lambdas_closures_and_classes(kernel):
    kernel.run("""
        import dataclasses, numpy as np
        @dataclasses.dataclass
        class Point:
            x: int
        def scaled(factor):
            return lambda world, a, *, function: Point(int(world.allreduce(a)) * factor + function)
        big = cluster.run(lambda world, x: x + world.rank, np.zeros(1 << 18))
        big[2] += 1
    """)
    assert kernel.value("cluster.run(scaled(10), 2, function=1) == [Point(61)] * 3")
    assert kernel.value("[float(part.mean()) for part in big]") == [0, 1, 3]
    assert kernel.value("cluster.run(lambda world: world.rank or None)") == [None, 1, 2]
    assert kernel.value("[str(e) for e in cluster.run(lambda world: OSError('x'))]") == ["x"] * 3


def test_run_raises_with_the_lines_of_the_notebook(kernel):
    kernel.run("""
        def divide(world):
            return world.allreduce(1 / (world.rank - 1))
        try:
            cluster.run(divide)
        except mpicoll.notebook.CellError as error:
            caught = error
    """)
    assert kernel.value("(caught.ranks, next(iter(caught.tracebacks)))") == ((1,), 1)
    assert "return world.allreduce(1 / (world.rank - 1))" in kernel.value("caught.tracebacks[1]")


def test_a_result_that_cannot_be_shown(kernel):
    shown = kernel.fail("%%px -t 1\ntype('Odd', (), {'__repr__': lambda _: 1 / 0})()")
    assert shown.startswith("CellError: rank 1 raised ZeroDivisionError"), shown


def test_what_cannot_travel_says_so(kernel):
    assert "cannot go to the engines" in kernel.fail("cluster.run(print, cluster)", "TypeError")
    assert "the result cannot go to the notebook" in kernel.fail("cluster.run(lambda w: w)")
    assert "run takes a function" in kernel.fail("cluster.run(3)", "TypeError")
    assert "name 'absent' is not defined" in kernel.fail("cluster['absent']")


def test_groups_can_be_declared_again(kernel):
    members = "cluster.run(lambda w: mpicoll.has_group('g') and mpicoll.get_group('g').world_ranks)"
    kernel.run("cluster.declare_groups({'g': [0, 1], 'ends': [2, 0]})")
    assert kernel.value(members) == [(0, 1), (0, 1), False]
    kernel.run("cluster.declare_groups({'g': range(2, 0, -1)})")
    for bad in ("{'g': [0, 3]}", "{'g': [1, 1]}", "{'g': [0], 'world': [0]}", "{'': [0]}"):
        kernel.fail(f"cluster.declare_groups({bad})", "ValueError")
    assert kernel.value(members) == [False, (2, 1), (2, 1)]


def test_groups_and_clusters_display_as_tables(kernel):
    kernel.run("cluster['title'] = '<b>'; cluster.declare_groups({'<b>': [2, 1]})")
    (group,) = kernel.run("%%px -t 1\nmpicoll.get_group(title)").displays
    (cluster,) = kernel.run("cluster").displays
    assert "<td>1</td><td>2</td><td>2, 1</td>" in group["text/html"]
    assert cluster["text/html"].count("<tr>") == 4
    for html in (group["text/html"], cluster["text/html"]):
        assert "&lt;b&gt;" in html and "<b>" not in html

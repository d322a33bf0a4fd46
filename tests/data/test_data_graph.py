import sys
from types import SimpleNamespace

import pytest

from mpicoll.data import Dispatch, Loader, Map, Pipe, Shuffle, Stage, graph


class Loop(Stage):
    def run(self, context, items):
        return items


class Unpicklable:
    def __iter__(self):
        raise AssertionError("the data was read")

    def __reduce__(self):
        raise AssertionError("the data was pickled")


@pytest.fixture
def g():
    """E = zip(S, Z, P); Z = zip(c1, c2); c1 and c2 read fork F of M; P maps C, which reads P."""
    g = SimpleNamespace(S=Pipe(Unpicklable()), M=Pipe(Unpicklable()), C=Loop())
    g.c1, g.c2 = g.M.fork(2)
    (g.F,) = g.c1.inputs
    g.Z = g.c1.zip(g.c2)
    g.P = g.C.map(lambda x: x)
    g.C.inputs = [g.P]
    g.E = g.S.zip(g.Z, g.P)
    return g


def with_dispatch_after(g, names):
    root = g.E
    for name in names.split("+"):
        stage = vars(g)[name]
        vars(g)[f"d({name})"] = point = stage.dispatch()
        root = graph.replace(root, stage, point)
    return root


def names_of(g, stages):
    names = {id(stage): name for name, stage in vars(g).items()}
    return ",".join(names[id(stage)] for stage in stages)


def cases(text):
    return pytest.mark.parametrize("marked, expected", [case.split("=") for case in text.split()])


@cases("S=d(S) M=d(M) c1=Z C=P P=d(P) S+M=E S+c1=E S+C=E M+c1=Z")
def test_the_ancestor_of_the_dispatch_points(g, marked, expected):
    assert names_of(g, [graph.dispatch_ancestor(with_dispatch_after(g, marked))]) == expected


@cases("S=Z,P M=S,P c1=S,c2,P P=S,Z Z=S,P E=")
def test_non_dispatching_branches(g, marked, expected):
    assert names_of(g, graph.non_dispatching_branches(with_dispatch_after(g, marked))) == expected


@cases(
    """
    none=E fullsync=E S=Z,P Z=S,c1,c2,P c1=S,F,P P=S,Z,C E=S,Z,P
    S+M=P S+c1=F,P S+Z=c1,c2,P S+P=Z,C F+c1=S,M,P F+P=S,M,C Z+P=S,c1,c2,C
    """
)
def test_replicable_branches(g, marked, expected):
    for name in set(marked.split("+")) - {"none", "fullsync"}:
        vars(g)[name].is_replicable = lambda: False
    root = g.E.fullsync() if marked == "fullsync" else g.E
    assert names_of(g, graph.replicable_branches(root)) == expected


def test_replicable_branches_do_not_depend_on_the_order_of_inputs(g):
    g.c1.is_replicable = lambda: False
    g.Z.inputs = [g.c2, g.c1]
    assert names_of(g, graph.replicable_branches(g.E)) == "S,F,P"


def test_without_dispatch(g):
    assert graph.dispatch_ancestor(g.E) is None
    assert graph.non_dispatching_branches(g.E) == [g.E]


def test_traverse_shows_shared_stages_on_each_path_and_cuts_cycles(g):
    def text(nested):
        assert all(key == id(stage) for key, (stage, _) in nested.items())
        return " ".join(f"{names_of(g, [s])}({text(inputs)})" for s, inputs in nested.values())

    assert text(graph.traverse(g.E)) == "E(S() Z(c1(F(M())) c2(F(M()))) P(C()))"
    g.twice = g.S.zip(g.S)
    assert text(graph.traverse(g.twice)) == "twice(S())"


def test_find_takes_the_exact_class_in_preorder(g):
    assert graph.find(g.E, Pipe) == [g.S, g.M]
    assert graph.find(g.E, Stage) == graph.find(g.E, Shuffle) == []
    with pytest.raises(TypeError, match="class of stage"):
        graph.find(g.E, "map")


def test_stages_compare_by_identity():
    class Alike(Loop):
        __hash__ = None

        def __eq__(self, other):
            return True

    source = Pipe([1])
    first, second = Alike(source), Alike(source)
    root = graph.replace(first.zip(second), second, source.map(str))
    assert len(graph.find(first.zip(second), Alike)) == 2
    assert list(Loader(root)) == [(1, "1")]


def test_replace_changes_every_slot_of_every_consumer():
    old = Pipe([1, 2])
    root = old.zip(old, old.map(str))
    assert graph.replace(root, old, Pipe([7])) is root
    assert list(root) == [(7, 7, "7")]


def test_a_replacement_may_wrap_the_old_stage_even_the_root():
    source = Pipe([1, 2])
    root = source.map(str)
    assert list(graph.replace(root, source, source.map(abs).batch(2))) == ["[1, 2]"]
    assert list(graph.replace(root, root, root.map(len))) == [6]


def test_replacing_an_absent_stage_changes_nothing():
    root = Pipe([1]).map(str)
    assert list(graph.replace(root, Pipe([1]), Pipe([2]))) == ["1"]


def test_remove(g):
    source = Pipe([1, 2])
    inner = source.map(str)
    root = inner.batch(2)
    assert list(graph.remove(root, inner)) == [[1, 2]]
    assert graph.remove(root, root) is source
    for stage, count in ((g.S, 0), (g.Z, 2)):
        with pytest.raises(ValueError, match=f"one input.* has {count}"):
            graph.remove(g.E, stage)


@pytest.mark.parametrize("function", [graph.traverse, graph.replicable_branches, Loader, Loop])
def test_what_is_no_stage_is_refused(function):
    with pytest.raises(TypeError, match=r"got list. Wrap an iterable in Pipe"):
        function([1, 2])


def test_a_cycle_cannot_run(g):
    for run in (Loader, list):
        with pytest.raises(ValueError, match="cycle"):
            run(g.E)


def chain(depth):
    pipe = Pipe(range(4)).dispatch()
    for _ in range(depth):
        pipe = pipe.map(lambda x: x + 1)
    return pipe


def diamonds(count):
    pipe = Pipe(range(4)).dispatch()
    for _ in range(count):
        left, right = pipe.fork(2)
        pipe = left.zip(right).map(lambda pair: max(pair) + 1)
    return pipe


def analyse(pipe):
    root = pipe.fullsync()
    (point,) = graph.find(root, Dispatch)
    assert list(graph.traverse(root)) == [id(root)]
    assert graph.replicable_branches(root) == [pipe]
    assert graph.dispatch_ancestor(root) is point
    assert graph.non_dispatching_branches(root) == []
    assert graph.remove(root, point) is root
    Loader(root, workers=2).state_dict()
    return len(graph.find(root, Map))


@pytest.mark.parametrize("build", [chain, diamonds])
def test_deep_graphs_are_analysed(build):
    assert analyse(build(5000)) == 5000


@pytest.mark.parametrize("build", [chain, diamonds])
def test_the_work_is_linear(build):
    def lines_run(size):
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        pipe, previous = build(size), sys.gettrace()
        sys.settrace(trace)
        try:
            analyse(pipe)
        finally:
            sys.settrace(previous)
        return count

    assert lines_run(400) < 4.1 * lines_run(100)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("build", [chain, diamonds])
def test_deep_graphs_run(build, workers):
    assert list(Loader(build(3000), workers=workers)) == [3000, 3001, 3002, 3003]

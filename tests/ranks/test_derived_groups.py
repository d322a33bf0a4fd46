import numpy as np
import pytest
from mpi4py import MPI

import mpicoll
from mpicoll import GroupClosedError, MismatchError, PeerError

pytestmark = pytest.mark.mpi


def members(group):
    assert tuple(group.allgather(MPI.COMM_WORLD.rank)) == group.world_ranks
    assert (group.mpi_comm.rank, group.mpi_comm.size) == (group.rank, group.size)
    return list(group.world_ranks)


@pytest.mark.parametrize("color", [int, np.int64, str, lambda n: ("row", n)])
def test_split_orders_by_key_then_rank(world, color):
    mine = list(range(world.rank % 2, world.size, 2))
    with world.split(color(world.rank % 2)) as half:
        assert members(half) == mine
    with world.split(color(world.rank % 2), key=-world.rank) as half:
        assert members(half) == mine[::-1]


def test_color_none_stays_out(world):
    group = world.split(None if world.rank == 0 else 0, key=7, name="rest")
    assert (group is None) == (world.rank == 0) == (not mpicoll.has_group("rest"))
    if group is not None:
        assert members(group) == list(range(1, world.size))
        group.close()


def test_split_by_node(world):
    with world.split_by_node() as node:
        assert (node.rank, node.size) == (world.local_rank, world.local_size)
        assert (node.local_rank, node.local_size) == (node.rank, node.size)
        asked_for_mpi = world.transport == "mpi" and world.local_size == world.size
        assert node.transport == ("mpi" if asked_for_mpi else "shm")
        assert members(node) == sorted(members(node))


def test_a_copy_has_its_own_order_and_outlives_its_parent(world):
    parent = world.dup()
    parent.timeout, parent.label = 77, "step 1"
    work = parent.iallreduce(1)
    with parent.dup() as child:
        assert (child.timeout, child.label, child.device) == (77, "", world.device)
        assert work.wait() == world.size
        parent.close()
        assert members(child) == list(range(world.size))


def test_only_members_make_a_subgroup(world):
    ranks = sorted({0, world.size - 1}, reverse=True)
    if world.rank in ranks:
        with (
            world.subgroup(np.array(ranks)) as ends,
            ends.subgroup([0]) or world.subgroup([0]) as one,
        ):
            assert members(ends) == ranks
            assert members(one) == [world.rank]
    world.barrier()
    if world.rank not in ranks:
        assert world.subgroup(ranks) is None


@pytest.mark.mpi(min_size=2)
def test_overlapping_subgroups_beside_a_wildcard_receive(world):
    pending = world.irecv(mpicoll.ANY_SOURCE)
    pairs = [world.subgroup([low + 1, low]) for low in range(world.size - 1)]
    for low, pair in enumerate(pairs):
        if pair is not None:
            assert members(pair) == [low + 1, low]
            pair.close()
    world.send(5, (world.rank + 1) % world.size)
    assert pending.wait() == 5


@pytest.mark.parametrize(
    ("ranks", "error", "phrase"),
    [
        ([0, 0], ValueError, "repeats rank 0"),
        ([-1], ValueError, "from 0 to"),
        ([0, 99], ValueError, "got 99"),
        ([], ValueError, "empty"),
        ([0.0], TypeError, "integer"),
        ({0}, TypeError, "order"),
        (0, TypeError, "list"),
    ],
)
def test_bad_ranks(world, ranks, error, phrase):
    with pytest.raises(error, match=phrase):
        world.subgroup(ranks)
    with pytest.raises(error, match=phrase):
        mpicoll.declare_groups({"bad": ranks})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"color": []}, TypeError),
        ({"color": float("nan")}, ValueError),
        ({"color": object()}, ValueError),
        ({"key": "a"}, TypeError),
        ({"name": ""}, ValueError),
        ({"name": 5}, TypeError),
        ({"name": "world"}, ValueError),
    ],
)
def test_one_ranks_bad_argument_reaches_the_others(world, options, error):
    with pytest.raises(PeerError if world.rank else error, match=next(iter(options))):
        world.split(**{"color": 0, **({} if world.rank else options)})


@pytest.mark.parametrize("name", ["data", "123?34!", "größe \n", " "])
def test_a_name_is_taken_until_its_group_closes(world, name):
    everyone = range(world.size)
    for make in (world.dup, world.split_by_node, lambda name: world.subgroup(everyone, name=name)):
        with make(name=name) as group:
            assert mpicoll.get_group(name) is group and group.name == name
            with pytest.raises(ValueError, match="taken"):
                make(name=name)
            with pytest.raises(ValueError, match="taken"):
                mpicoll.declare_groups({name: [0]})
            assert mpicoll.get_group(name) is group
        assert not mpicoll.has_group(name)


def test_a_broken_group_gives_way_to_a_new_one_of_its_name(world):
    broken = world.dup(name="again")
    broken.abort()
    assert mpicoll.get_group("again") is broken
    with world.dup(name="again") as fresh:
        broken.close()
        assert mpicoll.get_group("again") is fresh


def test_from_mpi_may_repeat_a_name(world):
    with (
        mpicoll.from_mpi(MPI.COMM_WORLD, name="own") as first,
        mpicoll.from_mpi(MPI.COMM_WORLD, name="own"),
        mpicoll.from_mpi(MPI.COMM_WORLD, name="world"),
    ):
        assert (mpicoll.get_group("own"), mpicoll.get_group("world")) == (first, world)


def test_declare_groups(world):
    layout = {"even": list(range(0, world.size, 2)), "back": list(range(world.size))[::-1]}
    groups = mpicoll.declare_groups(dict(sorted(layout.items(), reverse=world.rank % 2 == 0)))
    assert groups.keys() == {name for name, ranks in layout.items() if world.rank in ranks}
    with pytest.raises(KeyError, match=r"'odd'.*'back', .*'world'"):
        mpicoll.get_group("odd")
    for name in sorted(groups):
        with mpicoll.get_group(name) as group:
            assert group is groups[name] and members(group) == layout[name]


@pytest.mark.mpi(min_size=2)
def test_disagreements_make_nothing_and_leave_the_parent_whole(world):
    is_last, everyone = world.rank == world.size - 1, list(range(world.size))
    attempts = {
        "members of 'b'": lambda: mpicoll.declare_groups({"a": [0], "b": [int(is_last)]}),
        "not declared": lambda: mpicoll.declare_groups({} if is_last else {"a": [0]}),
        "differ in name": lambda: world.dup(name="a" if is_last else None),
        "differ in call": lambda: world.barrier() if is_last else world.split(0),
        "ranks=": lambda: world.subgroup(everyone[::-1] if is_last else everyone),
        "name='a'": lambda: world.subgroup(everyone, name="a" if is_last else "b"),
    }
    for phrase, attempt in attempts.items():
        with pytest.raises(MismatchError, match=phrase) as caught:
            attempt()
        assert caught.value.ranks == (world.size - 1,)
        assert not mpicoll.has_group("a")


@pytest.mark.mpi(min_size=2)
def test_a_name_that_one_member_has_taken(world):
    own = world.subgroup([0], name="taken")
    with pytest.raises(PeerError if world.rank else ValueError, match="taken"):
        world.subgroup(range(world.size), name="taken")
    if own is not None:
        own.close()


@pytest.mark.mpi(min_size=3)
def test_members_that_disagree_on_who_they_are_break_the_parent(world):
    parent = world.dup()
    world.barrier()
    if world.rank < 3:
        with pytest.raises((MismatchError, PeerError), match="who the members are"):
            parent.subgroup([0, 1] if world.rank == 0 else [0, 1, 2])
        with pytest.raises(GroupClosedError):
            parent.barrier()
    world.barrier()
    parent.close()

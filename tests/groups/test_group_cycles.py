import pytest
from faults import check

pytestmark = pytest.mark.wide


@pytest.mark.parametrize("ranks", [2, pytest.param((1, 1), marks=pytest.mark.full)], ids=str)
def test_three_thousand_groups_leak_nothing(ranks):
    """MPICH has about 2,000 communicators, and a group takes three."""
    check(
        """
        from mpicoll._groups import departures
        from mpicoll._calls import names

        world = mpicoll.init()
        makers = [
            lambda: world.dup(name="cycle"),
            lambda: world.split(world.rank % 2, name="cycle"),
            lambda: world.subgroup([1, 0], name="cycle"),
            lambda: world.split_by_node(name="cycle"),
            lambda: mpicoll.declare_groups({"cycle": [0, 1]})["cycle"],
        ]
        handles = set()

        def in_use_after(cycles):
            for cycle in range(cycles):
                with makers[cycle % len(makers)]() as group:
                    assert group.allreduce(1) == group.size
                    handles.add(group.mpi_comm.py2f())
            while len(departures._process.members) > 1:  # until the last goodbyes are in
                group.close()
            del group
            gc.collect()
            with open("/proc/self/maps") as maps:
                segments = maps.read().count("/mpicoll-")
            groups = sum(isinstance(thing, mpicoll.Group) for thing in gc.get_objects())
            engines = sum(type(thing) is type(world._engine) for thing in gc.get_objects())
            counts = [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
            return segments, groups, engines, names.known(), counts

        before = in_use_after(10)
        assert in_use_after(3000) == before
        assert len(handles) < 30  # MPI hands out the freed ones again
        """,
        ranks=ranks,
        timeout=600,
    )

"""What needs no job: the choice of dims, bad arguments, Dummy, and every rank's table at scale."""

import itertools

import numpy as np
import pytest
from proxies import Proxy

import mpicoll
from mpicoll._calls.grid_layout import Layout, halo_of
from mpicoll.testing import ConformanceError, check_group


@pytest.mark.parametrize(
    ("shape", "dims", "size", "expected"),
    [
        ((64, 64), None, 2, (2, 1)),
        ((64, 64), None, 4, (2, 2)),
        ((64, 64), None, 6, (3, 2)),
        ((64, 64), None, 7, (7, 1)),
        ((4, 1000), None, 4, (1, 4)),
        ((2, 3), None, 6, (2, 3)),
        ((0, 0), None, 3, (3, 1)),
        ((64, 64, 64), (0, 1, 0), 12, (4, 1, 3)),
        ((512, 512, 512), None, 10_000, (25, 20, 20)),
        (np.array([5, 5]), np.array([1, 4]), 4, (1, 4)),
        (9, None, 4, (4,)),
    ],
)
def test_free_dims_give_the_least_surface(shape, dims, size, expected):
    assert Layout.checked(shape, dims, False, size).dims == expected


@pytest.mark.parametrize(
    ("shape", "options", "error", "phrase"),
    [
        ((), {}, ValueError, "from 1 to 6 axes"),
        ((2,) * 7, {}, ValueError, "from 1 to 6 axes"),
        ((4, -1), {}, ValueError, "from 0"),
        ((4, 2.0), {}, TypeError, "integer"),
        ("44", {}, TypeError, "integer"),
        ((4, 4), {"dims": (2, 0)}, ValueError, "multiply to the group's 1 ranks"),
        ((4, 4), {"dims": (1,)}, ValueError, "each of 2 axes"),
        ((4, 4), {"periodic": "no"}, TypeError, "bool"),
        ((4, 4), {"periodic": (True,)}, ValueError, "each of 2 axes"),
    ],
)
def test_a_bad_grid_is_refused(shape, options, error, phrase):
    with pytest.raises(error, match=f"grid on group 'dummy': .*{phrase}"):
        mpicoll.Dummy().grid(shape, **options)


def test_a_bad_axis_is_refused():
    grid = mpicoll.Dummy().grid((4, 4))
    for make in (lambda axis: grid.neighbor(axis, 1), grid.along):
        with pytest.raises(ValueError, match="axis must be from -2 to 1; got 2"):
            make(2)
        with pytest.raises(TypeError, match="axis must be an integer"):
            make(None)


def test_a_dummy_wraps_round_and_leaves_other_edges_alone():
    grid, whole = (
        mpicoll.Dummy().grid((3, 2), periodic=(True, False)),
        np.arange(6).reshape(3, 2) + 1,
    )
    u = grid.fill_halo(grid.scatter(whole, halo=(2, 5)), halo=(2, 5))
    assert (u == np.pad(np.pad(whole, [(2, 2), (0, 0)], "wrap"), [(0, 0), (5, 5)])).all()
    assert (grid.gather(u, halo=(2, 5)) == whole).all() and grid.along(0).size == 1


@pytest.mark.parametrize("periodic", [(True, True, True), (False, True, False)])
@pytest.mark.parametrize(("shape", "dims"), [((9, 8, 7), (4, 4, 3)), ((2, 1, 5), (5, 3, 2))])
def test_the_faces_of_many_ranks_fill_every_halo(shape, dims, periodic):
    """With NumPy in the engine's place, for more ranks than a test's job can have."""
    layout, widths, ranks = Layout(shape, dims, periodic), (1, 1, 2), range(np.prod(dims))
    whole = wanted = np.arange(np.prod(shape)).reshape(shape) + 1
    for axis, (width, wraps) in enumerate(zip(widths, periodic, strict=True)):
        margins = [(width, width) if a == axis else (0, 0) for a in range(3)]
        wanted = np.pad(wanted, margins, "wrap" if wraps else "constant")
    arrays = [np.pad(whole[layout.block_of(rank)], [(w, w) for w in widths]) for rank in ranks]
    halos = [halo_of(layout, rank, widths) for rank in ranks]
    for rank, u, halo in zip(ranks, arrays, halos, strict=True):
        for face in halo.faces:
            (theirs,) = (other for other in halos[face.rank].faces if other.rank == rank)
            for to, source in itertools.zip_longest(face.incoming, theirs.outgoing):
                u[to] = arrays[face.rank][source]
        for to, source in halo.copies:
            u[to] = u[source]
        window = zip(layout.block_of(rank), widths, strict=True)
        assert (u == wanted[tuple(slice(s.start, s.stop + 2 * w) for s, w in window)]).all()


def test_the_conformance_check_sees_a_corner_that_is_not_filled():
    def grid_without_corners(make, *arguments, **options):
        grid = make(*arguments, **options)
        fill_halo = grid.fill_halo

        def faulty(u, halo):
            fill_halo(u, halo)[0, 0] = 0
            return u

        grid.fill_halo = faulty
        return grid

    group = Proxy(mpicoll.Dummy(), "grid", grid_without_corners)
    with pytest.raises(ConformanceError, match=r"fill_halo\(.*at \[0, 0") as caught:
        check_group(group, operations=["grid_gather", "fill_halo"], dtypes=["f8"], sizes=[30])
    assert len(caught.value.report.failures) == 1

from pathlib import Path

from faults import check

EXAMPLE = Path(__file__).parents[2] / "examples" / "task_farm.py"


def test_each_task_is_done_once_on_any_number_of_ranks():
    check(
        """
        import runpy

        farm = runpy.run_path(sys.argv[1])
        world = mpicoll.init()
        for size in range(1, 5):
            group = world.subgroup(range(size))
            if outcomes := group and farm["main"](group):
                assert [task for task, _, _ in outcomes] == sorted(farm["TASKS"])
                for (n, seed), value, error in outcomes:
                    matrix = np.random.default_rng(seed).normal(size=(n, n))
                    if n:
                        assert np.isclose(value, np.linalg.eigvals(matrix + matrix.T).real.min())
                    assert error.startswith("IndexError") if n == 0 else error is None
            assert bool(outcomes) == (world.rank == 0)
        """,
        EXAMPLE,
        ranks=4,
    )

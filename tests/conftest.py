import sys

import pytest

pytest.register_assert_rewrite("scenarios")


def pytest_ignore_collect(collection_path, config):
    # These run on every rank of a job, which test_placements.py or `make test-long` starts.
    if collection_path.name in ("ranks", "gpu_ranks", "long") and not config.getoption(
        "--with-mpi"
    ):
        return True
    return None


@pytest.fixture(scope="session")
def streams():
    import memories

    import mpicoll

    return memories.select_device(mpicoll.init())


@pytest.fixture
def world(streams):
    """The world, which has to be as usable after the test as before it."""
    import mpicoll

    group = mpicoll.init()
    yield group
    group.label = ""
    assert group.allreduce(1) == group.size
    if double := sys.modules.get("cupy._double"):
        double.assert_clean()
        double.reset()

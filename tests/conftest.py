import pytest

pytest.register_assert_rewrite("scenarios")


def pytest_ignore_collect(collection_path, config):
    # These run on every rank of a job, which test_placements.py or `make test-long` starts.
    if collection_path.name in ("ranks", "long") and not config.getoption("--with-mpi"):
        return True
    return None


@pytest.fixture
def world():
    """The world, which has to be as usable after the test as before it."""
    import mpicoll

    group = mpicoll.init()
    yield group
    group.label = ""
    assert group.allreduce(1) == group.size

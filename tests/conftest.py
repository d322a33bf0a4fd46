import signal
import sys

import pytest

pytest.register_assert_rewrite("scenarios")


def pytest_configure():
    # Under nohup or `&` these are ignored, and the jobs that tests signal would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_ignore_collect(collection_path, config):
    # These run on every rank of a job, which test_placements.py or `make test-long` starts.
    if collection_path.name in ("ranks", "gpu_ranks", "long") and not config.getoption(
        "--with-mpi"
    ):
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Gives the markers that follow from a test's arguments. setup.cfg explains them."""
    for item in items:
        if "slurm" in item.fixturenames:
            item.add_marker("slurm")
            item.add_marker("wide")
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if isinstance(parameters.get("ranks"), tuple):
            item.add_marker("two_nodes")
            item.add_marker("wide")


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
    if streams:
        streams[0].use()  # since any `with stream`, also inside CuPy, ends on the default one
    yield group
    group.label = ""
    assert group.allreduce(1) == group.size
    if double := sys.modules.get("cupy._double"):
        double.assert_clean()
        double.reset()

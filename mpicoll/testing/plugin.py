"""A pytest plugin with the `world` fixture, for `mpicoll run -n 4 -m pytest`.

Turn it on with `pytest_plugins = ["mpicoll.testing.plugin"]` in conftest.py, or with `-p`. Nothing
loads it otherwise, and MPI starts only with the first test that uses the fixture.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from mpicoll import _settings as settings
from mpicoll.group import Group

if TYPE_CHECKING:
    from mpicoll.testing.verdicts import Jury

_TIMEOUT = pytest.StashKey[float | None]()
_JURY: pytest.StashKey[Jury] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "seconds that a call on `world` may take, and that ranks wait for each other"
    parser.addini("mpicoll_timeout", meaning, default="60")
    parser.addoption("--mpicoll-timeout", metavar="SECONDS", help=f"{meaning} (default: 60)")


def pytest_configure(config: pytest.Config) -> None:
    given = config.getoption("mpicoll_timeout") or config.getini("mpicoll_timeout")
    try:
        seconds = None if str(given).lower() == "none" else float(given)
        config.stash[_TIMEOUT] = settings.checked_timeout(seconds)
    except ValueError:
        raise pytest.UsageError(
            f"the mpicoll timeout must be seconds above 0, or none; got {given!r}"
        ) from None


def _jury(config: pytest.Config) -> Jury:
    if _JURY not in config.stash:
        from mpicoll.testing.verdicts import Jury  # which starts MPI

        config.stash[_JURY] = Jury(config.stash[_TIMEOUT])
    return config.stash[_JURY]


def _is_parallel(item: pytest.Item) -> bool:
    return "world" in getattr(item, "fixturenames", ())


@pytest.fixture
def world(request: pytest.FixtureRequest) -> Group:
    """A fresh group of all ranks. If the test fails on one of them, it fails on all."""
    if not _is_parallel(request.node):
        pytest.fail("name `world` as an argument, so that ranks know of it before the test starts")
    return _jury(request.config).group


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if _is_parallel(item):
        _jury(item.config).begin()
    return (yield)


# Outermost, so that it sees what xfail has made of a report.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _is_parallel(item) and _JURY in item.config.stash:
        item.config.stash[_JURY].settle(item, report, call.excinfo and call.excinfo.value)
    return report

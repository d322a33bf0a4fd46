"""`mpicoll check`: the conformance check on a live job."""

from __future__ import annotations

import argparse
import os
import sys

import mpicoll
from mpicoll import _settings as settings
from mpicoll._cli import run
from mpicoll._launch.mpiexec import mpi_library
from mpicoll._launch.startup import is_under_launcher
from mpicoll.testing import ConformanceError, check_group
from mpicoll.testing.trials import OPERATIONS
from mpicoll.testing.values import ARRAY_KINDS


def _seconds(text: str) -> float | None:
    try:
        return settings.checked_timeout(float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected seconds above 0; got {text!r}") from None


def _operation(text: str) -> str:
    if text not in OPERATIONS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(OPERATIONS)}; got {text!r}")
    return text


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "check",
        help="check every operation's results on this machine or job",
        description="Run every operation, and compare its results with NumPy's. Run it under "
        "mpiexec or srun, or alone: it then starts the ranks itself. The exit status is 1 if a "
        "result is wrong.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "operations",
        nargs="*",
        type=_operation,
        metavar="OPERATION",
        help="such as allreduce or iallreduce (default: all)",
    )
    add("-n", "--ranks", type=run.rank_count, metavar="N", help="ranks to start (default: 2)")
    add("--arrays", choices=ARRAY_KINDS, default="numpy", help="their kind (default: numpy)")
    add("--transport", choices=settings.TRANSPORTS, help="as for mpicoll.init")
    add("--timeout", type=_seconds, default=60.0, metavar="SECONDS", help="of a call (default: 60)")
    parser.set_defaults(handler=_check)


def _check(options: argparse.Namespace) -> int:
    if not is_under_launcher(os.environ):
        return run.run_ranks([*run.own_module("mpicoll"), *options.argv], options.ranks or 2)
    try:
        world = mpicoll.init(transport=options.transport or settings.DEFAULT)
    except (mpicoll.CollectiveError, ValueError) as error:
        sys.stderr.write(f"mpicoll check: error: {error}\n")
        return 2
    if options.ranks not in (None, world.size):
        problem = f"-n is {options.ranks}, but the launcher started {world.size}. Leave it away"
        return _refuse(world, problem)

    world.timeout = options.timeout
    nodes = int(world.allreduce(int(world.local_rank == 0)))
    try:
        report = check_group(
            world,
            arrays=options.arrays,
            operations=options.operations or None,
            timeout=options.timeout,
        )
    except ConformanceError as error:
        report = error.report
    except (ValueError, ImportError) as error:
        return _refuse(world, str(error))
    # The lowest rank that nothing failed on: a rank that never reported back cannot print.
    blamed = {rank for outcome in report.outcomes.values() for rank in outcome.ranks}
    if world.rank == next((rank for rank in range(world.size) if rank not in blamed), 0):
        route = world.gpu_transport or world.transport
        sys.stdout.write(
            f"mpicoll {mpicoll.__version__}, {mpi_library()}, {nodes} node{'s' * (nodes > 1)}, "
            f"{options.arrays} arrays over {route}\n{report}\n"
        )
        sys.stdout.flush()
    return 0 if report.passed else 1


def _refuse(world: mpicoll.Group, problem: str) -> int:
    if world.rank == 0:
        sys.stderr.write(f"mpicoll check: error: {problem}\n")
    return 2

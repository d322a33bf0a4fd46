"""The `mpicoll` command. Reading its arguments never starts MPI."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import mpicoll
from mpicoll._cli import bench, check, doctor, run, trace
from mpicoll._launch.mpiexec import MpiNotFoundError

# Each has add_parser(subparsers), which sets `handler`: parsed arguments -> exit status.
_SUBCOMMANDS = (run, doctor, check, bench, trace)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: this process's) and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="mpicoll", description="Checked MPI collectives.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mpicoll {mpicoll.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)

    argv = list(sys.argv[1:] if argv is None else argv)
    # A command that starts its own ranks hands them the same words.
    arguments = parser.parse_args(argv, argparse.Namespace(argv=argv))
    try:
        status: int = arguments.handler(arguments)
    except (MpiNotFoundError, mpicoll.LaunchError) as error:
        print(f"mpicoll: error: {error}", file=sys.stderr)
        return 1
    return status

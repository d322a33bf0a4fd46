"""`mpicoll trace`: merge the ranks' traces for Perfetto, and say where the time went."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mpicoll._trace.perfetto import write_perfetto
from mpicoll._trace.reader import TraceError, read_trace
from mpicoll._trace.summary import summarise


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="merge and sum up the files that MPICOLL_TRACE=DIR made",
        description="Merge the ranks' trace files into one for Perfetto, and print the time by "
        "operation, the ranks that the others waited for, and the calls that never ended.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="what MPICOLL_TRACE named")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: DIR/perfetto.json"
    )
    parser.set_defaults(handler=_trace)


def _trace(options: argparse.Namespace) -> int:
    output: Path = options.output or options.folder / "perfetto.json"
    try:
        trace = read_trace(options.folder)
        if output.match("rank-*.jsonl"):
            raise TraceError(f"{output} is the name of a rank's own file. Choose another with -o")
        for note in trace.notes:
            print(f"mpicoll: warning: {note}", file=sys.stderr)
        _show(summarise(trace))
        try:
            with output.open("w", encoding="ascii") as file:
                write_perfetto(trace, file)
        except OSError as error:
            raise TraceError(
                f"cannot write {output}: {error.strerror}. Name another with -o"
            ) from None
    except TraceError as error:
        print(f"mpicoll: error: {error}", file=sys.stderr)
        return 1
    _show(f"\nOpen {output} at https://ui.perfetto.dev")
    return 0


def _show(text: str) -> None:
    """Names may hold what the terminal's encoding lacks, and `head` may have stopped reading."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

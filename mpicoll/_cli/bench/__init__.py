"""`mpicoll bench`: times every kind of call, with nccl-tests' flags and columns."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import re
import sys

from mpicoll._arrays.dtypes import OP_CODES, REDUCIBLE
from mpicoll._cli import run
from mpicoll._cli.bench.cases import CASES, SETS
from mpicoll._cli.bench.job import run_job
from mpicoll._launch.startup import is_under_launcher
from mpicoll._settings import TRANSPORTS

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_NCCL_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
_WORDS = (*SETS, *CASES)
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([KMG]?)(I?B)?", text.strip().upper())
    if not match or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected bytes, such as 8, 64K or 16M; got {text!r}")
    return int(match[1]) * _UNITS[match[2]]


def _sizes(text: str) -> list[int]:
    return [_size(part) for part in text.split(",")]


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least}; got {text!r}")
    return int(text)


def _word(text: str) -> str:
    name = text.replace("all_", "all")  # nccl-tests writes all_reduce
    if name not in _WORDS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_WORDS)}; got {text!r}")
    return name


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time every kind of call",
        description="Time the calls, with all checks on. Run it under mpiexec or srun, or "
        "alone: it then starts the ranks itself.",
        allow_abbrev=False,
    )
    whole, positive, two = (functools.partial(_at_least, least) for least in range(3))
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        type=_word,
        metavar="NAME",
        help="a set, or one of its members (default: all sets but checked). "
        + "; ".join(f"{word}: {', '.join(names)}" for word, names in SETS.items())
        + "; by name only: scan",
    )
    add("--ranks", type=run.rank_count, metavar="N", help="ranks to start (default: 2)")
    add(
        "--compare",
        action="store_true",
        help="time raw mpi4py too (on cuda: raw NCCL and cupyx), and print the ratio; and gloo "
        "(on cuda: torch's nccl), if torch is installed",
    )
    add("--no-gloo", action="store_true", help="leave gloo out of --compare")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the arrays are")
    add("--in-place", action="store_true", help="pass out=x, where the shapes allow it")
    add("--transport", choices=TRANSPORTS, help="as for mpicoll.init")
    add(
        "--thread-level",
        choices=("single", "multiple"),
        default="single",
        help="of MPI: single is the best for mpi4py (default); programs get multiple",
    )
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, to stdout by default")
    add("--plot", metavar="FILE", help=f"draw the results ({', '.join(_PLOT_FORMATS)})")
    add("--on-terminal", action="store_true", help=argparse.SUPPRESS)

    title = "sizes (default: --per-rank 8,1K,64K,1M, and 16M for the fixed set)"
    add = parser.add_argument_group(title).add_argument
    add("--per-rank", type=_sizes, metavar="LIST", help="bytes of one rank's piece")
    add("-b", "--minbytes", type=_size, metavar="SIZE", help="the first size of a range")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="the last size of a range")
    add("-f", "--stepfactor", type=two, metavar="F", help="multiply by this (default: 2)")
    add("-i", "--stepbytes", type=_size, metavar="SIZE", help="or add this")

    add = parser.add_argument_group("as in nccl-tests").add_argument
    add("-n", "--iters", type=positive, metavar="N", help="timed samples (default: by size)")
    add("-w", "--warmup_iters", type=whole, default=3, metavar="N", help="default: 3")
    add("-o", "--op", choices=list(OP_CODES), default="sum", help="default: sum")
    add(
        "-d",
        "--datatype",
        type=lambda name: _NCCL_TYPE_NAMES.get(name, name),
        choices=[name for name in REDUCIBLE if name != "bfloat16"],
        default="float32",
        metavar="DTYPE",
        help="a NumPy name, or half, float or double (default: float32)",
    )
    add("-r", "--root", type=whole, default=0, metavar="RANK", help="default: 0")
    add("-c", "--check", type=whole, default=1, metavar="0|1", help="count wrong values")
    parser.set_defaults(handler=functools.partial(_bench, parser))


def _range_of_sizes(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[int]:
    first = options.minbytes or min(8, options.maxbytes or 8)
    last = options.maxbytes or (first if options.minbytes else 16 << 20)
    if first > last:
        parser.error(f"-b ({first}) is above -e ({last})")
    if options.stepbytes and options.stepfactor:
        parser.error("give -i or -f, not both")
    if options.stepbytes:
        return list(range(first, last + 1, options.stepbytes))
    sizes = [first]
    while (following := sizes[-1] * (options.stepfactor or 2)) <= last:
        sizes.append(following)
    return sizes


def _names(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    """The cases to time."""
    flag = "--device cuda" if options.device == "cuda" else "--in-place" * options.in_place
    words = options.words or (["fixed"] if flag else [word for word in SETS if word != "checked"])
    names = [name for word in words for name in SETS.get(word, [word])]
    for name in names:
        if flag and CASES[name].set != "fixed":
            parser.error(f"{flag} is only for the fixed collectives, and {name} is not one")
    return names


def _check_files(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Before the run, so that its results are not lost."""
    if options.plot and not options.plot.lower().endswith(_PLOT_FORMATS):
        parser.error(f"--plot needs a file that ends in {', '.join(_PLOT_FORMATS)}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")
    if options.json in _WORDS:
        parser.error(f"--json would write a file named {options.json}. Put the collectives first")
    for path in filter(None, (options.plot, options.json)):
        folder = os.path.dirname(path) or "."
        if path != "-" and (os.path.isdir(path) or not os.access(folder, os.W_OK)):
            parser.error(f"cannot write {path}. Name a file in a folder that you can write to")


def _bench(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    is_range = options.minbytes or options.maxbytes or options.stepfactor or options.stepbytes
    if is_range and options.per_rank:
        parser.error("give --per-rank or a range (-b, -e), not both")
    options.totals = _range_of_sizes(parser, options) if is_range else None
    options.names = _names(parser, options)
    _check_files(parser, options)
    if not is_under_launcher(os.environ):
        # Ranks cannot tell: Hydra always gives them a pipe, and Open MPI always a terminal.
        on_terminal = ["--on-terminal"] if sys.stdout.isatty() else []
        python_args = [*run.own_module("mpicoll"), *options.argv, *on_terminal]
        return run.run_ranks(python_args, options.ranks or 2)

    import mpi4py

    mpi4py.rc.thread_level = options.thread_level
    return run_job(options)

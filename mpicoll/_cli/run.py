"""`mpicoll run`: start a Python program on N ranks, with the right launcher."""

from __future__ import annotations

import argparse
import functools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from mpicoll import _settings as settings
from mpicoll._launch import srun, torch_variables
from mpicoll._launch.job import LAUNCHERS, plan_job, run_job
from mpicoll._launch.mpiexec import IGNORE_WORKING_DIRECTORY, LaunchCommand


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a Python script or module on N ranks",
        usage="%(prog)s [-n N] [options] (script.py | -m module) [args ...]",
        description="Run a Python program on N ranks, with the mpiexec that belongs to the MPI "
        "library of this Python or, inside a Slurm allocation, with srun and the --mpi= plugin "
        "that fits that library. The exit status is the job's.",
        epilog="Set MPICOLL_MPIEXEC to choose the mpiexec yourself.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "--ranks",
        type=rank_count,
        metavar="N",
        help="the number of ranks; inside a Slurm allocation, its tasks by default",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module, as in python -m"
    )
    parser.add_argument(
        "--resilient",
        action="store_true",
        help="go on when a rank dies, and exit with 0 if the survivors finish",
    )
    parser.add_argument(
        "--mpi4py",
        action="store_true",
        help="the program is written for mpi4py: check its calls, as python -m mpicoll.mpi4py does",
    )
    parser.add_argument(
        "--launcher",
        choices=LAUNCHERS,
        default="auto",
        help="default: srun inside a Slurm allocation, else mpiexec",
    )
    for launcher, example in (("mpiexec", "--bind-to core"), ("srun", "--cpu-bind=cores")):
        parser.add_argument(
            f"--{launcher}-args",
            type=_shell_words,
            action="extend",
            default=[],
            metavar="ARGS",
            help=f"use {launcher}, with more arguments, as in --{launcher}-args='{example}'",
        )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the launcher's command line and stop"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="the script or module; everything after it is passed on untouched",
    )
    parser.set_defaults(handler=functools.partial(_run, parser))


def rank_count(text: str) -> int:
    """Read a number of ranks, as an argparse `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of ranks, 1 or more, got {text!r}")
    return int(text)


def own_module(name: str) -> list[str]:
    """Python's arguments to run a module of this copy of mpicoll.

    `-m` would take that of a checkout in the working directory, which may not be built.
    """
    if not os.path.isdir("mpicoll") or os.path.samefile("mpicoll", Path(__file__).parents[1]):
        return ["-m", name]
    run_module = f"import runpy; runpy.run_module({name!r}, run_name='__main__')"
    return ["-c", f"{IGNORE_WORKING_DIRECTORY}; {run_module}"]


def run_ranks(python_args: Sequence[str], ranks: int, *, launcher_args: Sequence[str] = ()) -> int:
    """Run this Python with `python_args` on `ranks` ranks, and return the job's exit status.

    It is for our own programs, which have no threads or workers, and so keep the launcher's
    binding. The job shares this process's standard streams and receives its signals. Raises
    MpiNotFoundError when there is no MPI library or no launcher for it.
    """
    return run_job(plan_job(python_args, ranks, launcher_args=launcher_args, shares_cores=False))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    program: list[str] = arguments.program
    if program[:1] == ["--"]:
        program = program[1:]
    if not program:
        parser.error("name a script, or a module after -m")
    if arguments.is_module:
        program = ["-m", *program]
    elif not os.path.exists(program[0]):
        parser.error(f"no such script: {program[0]!r} (to run a module, put -m before its name)")
    if arguments.mpi4py:
        if arguments.resilient:
            parser.error("an mpi4py program cannot outlive a rank. Drop --resilient or --mpi4py")
        program = [*own_module("mpicoll.mpi4py"), *program]

    if arguments.ranks is None and not srun.in_allocation(os.environ):
        parser.error("outside a Slurm allocation, this argument is required: -n/--ranks")
    if any(re.fullmatch(r"-n\d*|--ntasks(=.*)?", arg) for arg in arguments.srun_args):
        parser.error("give the number of ranks with -n, and not in --srun-args")
    if arguments.resilient:
        try:
            settings.exit_timeout()
        except ValueError as error:
            parser.error(str(error))

    plan = plan_job(
        program,
        arguments.ranks or srun.allocated_tasks(os.environ),
        launcher=_launcher(parser, arguments),
        launcher_args=arguments.mpiexec_args or arguments.srun_args,
        resilient=arguments.resilient,
        wrapper=torch_variables.WRAPPER,
    )
    if arguments.dry_run:
        print(_as_shell_line(plan.command))
        return 0
    return run_job(plan)


def _launcher(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> str:
    asked = {
        name: f"--{name}-args" for name in ("mpiexec", "srun") if vars(arguments)[f"{name}_args"]
    }
    if arguments.launcher != "auto":
        asked[arguments.launcher] = f"--launcher {arguments.launcher}"
    if len(asked) > 1:
        parser.error(f"{' and '.join(asked.values())} ask for different launchers. Drop one")
    return next(iter(asked), "auto")


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r} into words: {error}") from None


def _as_shell_line(command: LaunchCommand) -> str:
    changes = [
        f"{name}={shlex.quote(value)}"
        for name, value in command.env.items()
        if os.environ.get(name) != value
    ]
    return " ".join([*changes, shlex.join(command.argv)])

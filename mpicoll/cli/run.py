"""`mpicoll run`: start a Python program on N ranks, with the right launcher."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from mpicoll.launch.mpiexec import LaunchCommand, launch_command

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED_SIGNALS = (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a Python script or module on N ranks",
        usage="%(prog)s -n N [options] (script.py | -m module) [args ...]",
        description="Run a Python program on N ranks, with the mpiexec that belongs to the MPI "
        "library of this Python. The exit status is the job's.",
        epilog="Set MPICOLL_MPIEXEC to choose the launcher yourself.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "--ranks", type=rank_count, required=True, metavar="N", help="the number of ranks"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module, as in python -m"
    )
    parser.add_argument(
        "--mpiexec-args",
        type=_shell_words,
        action="extend",
        default=[],
        metavar="ARGS",
        help="more arguments for the launcher, as in --mpiexec-args='--bind-to core'",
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


def run_ranks(python_args: Sequence[str], ranks: int, *, launcher_args: Sequence[str] = ()) -> int:
    """Run this Python with `python_args` on `ranks` ranks, and return the job's exit status.

    The job shares this process's standard streams and receives its signals. Raises
    MpiNotFoundError when there is no MPI library or no launcher for it.
    """
    command = launch_command(python_args, ranks, launcher_args=launcher_args)
    launcher = subprocess.Popen(command.argv, env=command.env, preexec_fn=_end_with_parent())
    with _forward_signals(launcher) as received:
        status = launcher.wait()
    endings = [number for number in received if number in _ENDING_SIGNALS]
    if status == 0 and endings:
        return 128 + endings[0]  # Hydra can report success for a job that it was told to end.
    return 128 - status if status < 0 else status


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

    if arguments.dry_run:
        command = launch_command(program, arguments.ranks, launcher_args=arguments.mpiexec_args)
        print(_as_shell_line(command))
        return 0
    return run_ranks(program, arguments.ranks, launcher_args=arguments.mpiexec_args)


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r} into words: {error}") from None


def _as_shell_line(command: LaunchCommand) -> str:
    settings = [
        f"{name}={shlex.quote(value)}"
        for name, value in command.env.items()
        if os.environ.get(name) != value
    ]
    return " ".join([*settings, shlex.join(command.argv)])


def _end_with_parent() -> Callable[[], object] | None:
    """Return a child's set-up that covers SIGKILL, the one signal that we cannot forward."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))


@contextlib.contextmanager
def _forward_signals(launcher: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Pass signals on to the launcher, and yield the growing list of those received."""
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        # The terminal has sent Ctrl-C to the launcher too, and a second one skips its clean-up.
        if number == signal.SIGINT and _in_terminal_foreground():
            return
        # Launchers end their ranks in good order on SIGTERM, but just die of these two.
        launcher.send_signal(
            signal.SIGTERM if number in (signal.SIGHUP, signal.SIGQUIT) else number
        )

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _FORWARDED_SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    restore.callback(signal.signal, number, signal.signal(number, forward))
        yield received


def _in_terminal_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

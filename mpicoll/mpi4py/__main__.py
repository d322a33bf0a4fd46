"""`python -m mpicoll.mpi4py`: runs a program with MPI.COMM_WORLD checked."""

import os
import re
import sys

from mpicoll.mpi4py import _program


def _start_afresh() -> None:
    """To get here Python has imported NumPy, which a program may yet want to configure."""
    own = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    # Python's options, the last of which may share a word with -m, as in -um.
    if match := re.fullmatch(r"(?s)(.*\0|)-(\w*)m\0?mpicoll\.mpi4py", "\0".join(own)):
        options = match[1].split("\0")[:-1] + [f"-{match[2]}"] * bool(match[2])
        os.execv(sys.executable, [sys.executable, *options, _program.__file__, *sys.argv[1:]])


if __name__ == "__main__":
    _start_afresh()
    _program.main()

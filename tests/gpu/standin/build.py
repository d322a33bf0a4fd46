"""Compiles the stand-in libnccl.so.2. Run as a script, it prints the library's path."""

import ctypes
import os
import pathlib
import subprocess
import tempfile

SOURCE = pathlib.Path(__file__).resolve().with_name("libnccl.c")
NAME = "libnccl.so.2"
FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]


def build():
    library = SOURCE.parent / "__pycache__" / NAME
    if library.exists() and library.stat().st_mtime >= SOURCE.stat().st_mtime:
        return library
    library.parent.mkdir(exist_ok=True)
    # Several ranks may build at once, so each renames a finished file into place.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = pathlib.Path(folder, NAME)
        subprocess.run(["cc", *FLAGS, f"-Wl,-soname,{NAME}", SOURCE, "-o", draft], check=True)
        os.replace(draft, library)
    return library


def load():
    """Call before CuPy's binding is imported: the loader then takes this for the real library."""
    return ctypes.CDLL(str(build()), mode=ctypes.RTLD_GLOBAL)


if __name__ == "__main__":
    print(build())

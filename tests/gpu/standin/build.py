"""Compiles the stand-ins for libnccl and libcuda. Run as a script, it prints the first's path."""

import ctypes
import os
import pathlib
import subprocess
import tempfile

HERE = pathlib.Path(__file__).resolve().parent
NCCL, DRIVER = "libnccl.so.2", "libcuda.so.1"
FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]


def build(name=NCCL):
    source, library = HERE / f"{name.partition('.')[0]}.c", HERE / "__pycache__" / name
    if library.exists() and library.stat().st_mtime >= source.stat().st_mtime:
        return library
    library.parent.mkdir(exist_ok=True)
    # Several ranks may build at once, so each renames a finished file into place.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = pathlib.Path(folder, name)
        subprocess.run(["cc", *FLAGS, f"-Wl,-soname,{name}", source, "-o", draft], check=True)
        os.replace(draft, library)
    return library


def load(name=NCCL):
    """Call before anything asks for the real library: the loader then takes this for it."""
    return ctypes.CDLL(str(build(name)), mode=ctypes.RTLD_GLOBAL)


if __name__ == "__main__":
    print(build())

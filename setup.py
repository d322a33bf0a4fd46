"""Declares the native module, which needs NumPy's include folder. All else is in pyproject.toml."""

from copy import copy
from glob import glob

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

SOURCES = "mpicoll/_engine/*/"
# They make a small call a fifth faster, but not every toolchain links with them.
ACROSS_FILES = ["-flto", "-fno-plt"]


class BuildOrExplain(build_ext):
    def build_extension(self, extension):
        tuned = copy(extension)
        tuned.extra_compile_args = [*extension.extra_compile_args, *ACROSS_FILES]
        tuned.extra_link_args = [*extension.extra_link_args, *tuned.extra_compile_args]
        try:
            try:
                super().build_extension(tuned)
            except CCompilerError:
                super().build_extension(extension)
        except (CCompilerError, ExecError, PlatformError) as error:
            raise SystemExit(
                f"mpicoll's native module does not build: {error}\n"
                "It needs a C compiler and Python's headers, but no MPI. Install gcc and "
                "python3-dev (or python3-devel), or `module load gcc`. For a machine that has "
                "none, run `make wheel` on a like one, and install the wheel from dist/."
            ) from error


setup(
    cmdclass={"build_ext": BuildOrExplain},
    ext_modules=[
        Extension(
            "mpicoll._engine._native",
            sources=sorted(glob(f"{SOURCES}*.c")),
            depends=sorted(glob(f"{SOURCES}*.h")),
            include_dirs=[numpy.get_include()],
            # No fused multiply-add, so that every kernel set rounds alike.
            extra_compile_args=[
                "-std=c11",
                "-O3",
                "-ffp-contract=off",
                "-fno-trapping-math",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
        )
    ],
)

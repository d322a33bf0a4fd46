"""Declares the native module, which needs NumPy's include folder. All else is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

SOURCES = "mpicoll/transports/shm/native"

setup(
    ext_modules=[
        Extension(
            "mpicoll.transports.shm._native",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            include_dirs=[numpy.get_include()],
            # No fused multiply-add, so that every kernel set rounds alike.
            extra_compile_args=[
                "-std=c11",
                "-O3",
                "-ffp-contract=off",
                "-fno-trapping-math",
                "-fvisibility=hidden",
            ],
            # Without a compiler the install succeeds, and MPI carries everything.
            optional=True,
        )
    ]
)

"""A step: one signature that all ranks post and compare, and the data that then moves."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Generator
from functools import lru_cache
from typing import Any, TypeVar

from mpicoll import arrays
from mpicoll.arrays import NUMPY, Buffer, Origin, Output
from mpicoll.call import Kind, Label
from mpicoll.dtypes import Spec, element_of, spec_of

T = TypeVar("T")

# A piece of a call that never blocks. It yields to wait: True if it got further since last polled.
Program = Generator[bool, None, T]

# Flags posted with a signature, as the native module numbers them.
FAULTY = 1  # this rank's arguments are bad
UNSIZED = 2  # this rank takes its dtype and shape from the root
NOTED = 4  # the root has sent them along


def failing(error: Exception) -> Program[None]:
    yield from ()
    raise error


class Verdict(enum.Enum):
    """How ranks' meeting ended. It is the same on all of them."""

    DONE = enum.auto()  # they agree, and the data has moved as well
    AGREED = enum.auto()
    DIFFERENT = enum.auto()


DONE, AGREED, DIFFERENT = Verdict


class Step:
    __slots__ = (
        *("kind", "op", "root", "label", "spec", "flags", "fault", "origin"),
        *("movement", "source", "target", "block", "output", "posted", "memo"),
    )

    def __init__(
        self, kind: Kind, movement: Kind, root: int, label: Label, spec: Spec | None = None
    ) -> None:
        # The signature.
        self.kind = kind
        self.op: str | None = None
        self.root = root
        self.label = label
        self.spec = spec
        self.flags = 0
        self.fault: Exception | None = None
        self.origin = NUMPY
        # The data. Buffers are contiguous, and either disjoint or exactly in place.
        self.movement = movement
        self.source: Buffer | None = None
        self.target: Buffer | None = None
        self.block = 0  # bytes of one rank's piece
        self.output: Output | None = None
        self.posted = False  # the fast path has begun this step
        self.memo: Any = None  # what the meeting has worked out from the signature

    def write_to(self, output: Output) -> None:
        self.output = output
        self.target = output.buffer

    def learn(self, spec: Spec, origin: Origin) -> None:
        """Takes the root's dtype and shape, on a rank that passed no array."""
        self.spec = spec
        self.origin = origin
        self.flags &= ~UNSIZED
        self.memo = None
        if self.target is None:
            self.block = spec.nbytes
            self.write_to(arrays.allocate(origin, spec.element, spec.shape))


@lru_cache(maxsize=1024)
def write_note(spec: Spec, origin: Origin) -> bytes:
    """What a rank needs to allocate an array like this one."""
    return pickle.dumps((spec.element.dtype, spec.shape, int(origin)))


@lru_cache(maxsize=1024)
def read_note(note: bytes) -> tuple[Spec, Origin]:
    dtype, shape, origin = pickle.loads(note)
    return spec_of(element_of(dtype), shape), Origin(origin)

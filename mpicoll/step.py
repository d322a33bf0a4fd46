"""A step: one signature that all ranks post and compare, and the data that then moves."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Generator
from functools import lru_cache
from typing import Any, TypeVar

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.dtypes import BFLOAT16_BITS, Spec, element_of, spec_of
from mpicoll._calls.arguments import NUMPY, Arrays, Origin, Output
from mpicoll._engine.call import Kind, Label

T = TypeVar("T")

# A piece of a call that never blocks. It yields to wait: True if it got further since last polled.
Program = Generator[bool, None, T]

# Flags posted with a signature, as the native module numbers them.
FAULTY = 1  # this rank's arguments are bad
UNSIZED = 2  # this rank takes its dtype and shape from the root
NOTED = 4  # the root has sent them along
HOST = 8  # this rank has a host array
DEVICE = 16  # this rank has a GPU array, so no data moves with the meeting
IN_PLACE = 32  # on the GPU, this rank receives into what it sends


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
        *("kind", "op", "root", "label", "spec", "flags", "fault", "origin", "met"),
        *("movement", "source", "target", "block", "output", "posted", "memo", "arrays"),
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
        self.met = 0  # the flags of all ranks, once they have met
        # The data. Buffers are contiguous, and either disjoint or exactly in place.
        self.movement = movement
        self.arrays: Arrays | None = None
        self.source: Buffer = None
        self.target: Buffer = None
        self.block = 0  # bytes of one rank's piece
        self.output: Output | None = None
        self.posted = False  # the fast path has begun this step
        self.memo: Any = None  # what the meeting has worked out from the signature

    def locate(self, arrays: Arrays) -> None:
        """Notes in the flags where the call's arrays are."""
        self.arrays = arrays
        self.flags |= HOST * arrays.on_host | DEVICE * arrays.on_device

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
            assert self.arrays is not None
            self.block = spec.nbytes
            self.write_to(self.arrays.allocate(origin, spec.element, spec.shape))
            self.locate(self.arrays)


@lru_cache(maxsize=1024)
def write_note(spec: Spec, origin: Origin) -> bytes:
    """What a rank needs to allocate an array like this one."""
    dtype = BFLOAT16_BITS if spec.element.name == "bfloat16" else spec.element.dtype
    return pickle.dumps((dtype, spec.shape, int(origin)))


@lru_cache(maxsize=1024)
def read_note(note: bytes) -> tuple[Spec, Origin]:
    dtype, shape, origin = pickle.loads(note)
    return spec_of(element_of(dtype), shape), Origin(origin)

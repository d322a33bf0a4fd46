from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._engine.call import Kind

DONE: int
MOVING: int
DIFFERENT: int
ELSEWHERE: int
NEEDS_TARGET: int
TENSOR_BFLOAT16: int  # stands for a type number

class Channel:
    """One rank's end of a segment. It is also the group's FastPath."""

    direct: bool
    label_key: int
    label: str
    issued: int
    @property
    def met(self) -> int:
        """After ELSEWHERE: the flags of all ranks."""
    @property
    def busy(self) -> bool: ...
    def journal(self) -> list[tuple[int, int, Any, Any, int, int, str, float]]:
        """The last that `call` finished: number, kind, dtype, shape, op code, root, label, time."""
    def __new__(cls, descriptor: int, rank: int, size: int, crowded: bool, /) -> Channel:
        """Maps the segment. If `crowded`, with more ranks than cores, waits never spin."""
    def bind(
        self,
        op_codes: dict[str, int],
        waiting_threads: set[int],
        general: Callable[..., Any],
        resume: Callable[..., Any],
        interrupted: Callable[[BaseException], None],
        /,
    ) -> None: ...
    def call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any, /) -> Any: ...
    def call_many(
        self,
        ballot: NDArray[Any],
        tally: NDArray[Any],
        steps: tuple[tuple[tuple[Any, ...], tuple[int, ...]], ...],
        table: bytes,
        bucket: NDArray[Any],
        resume: Callable[[int], object],
        /,
    ) -> bool:
        """Runs a fused call; False if it may not start. `resume` gets a posted step's number.

        Each step is a signature and its rows of the table. The first is the vote, which has none.
        """
    def begin(
        self,
        label_key: int,
        signature: tuple[Any, ...],
        source: NDArray[Any] | None,
        target: NDArray[Any] | None,
        block: int,
        /,
    ) -> None:
        """Posts a step. The caller keeps its buffers alive.

        The signature is kind, movement, op code, root, flags, dtype key, shape, element code, type
        number and origin.
        """
    def advance(self) -> int:
        """Takes the step as far as it will go in a few milliseconds, and returns its status."""
    def note(self) -> tuple[np.dtype[Any], tuple[int, ...], int]:
        """After NEEDS_TARGET: the root's dtype, shape and origin."""
    def provide(self, target: NDArray[Any] | None, block: int, /) -> None: ...
    def is_behind(self, rank: int, /) -> bool: ...
    def is_broken(self) -> bool: ...
    def mark_broken(self) -> None: ...
    def release(self) -> None:
        """Unmaps the segment, unless another thread is in `call`: then it goes with the object."""

def slots_offset(rank: int, size: int, /) -> int:
    """Where a rank's part of the segment starts. With `rank == size`, the segment's length."""

def register_dtype(type_number: int, key: int, element_code: int, /) -> None:
    """Lets the fast path take arrays of this dtype."""

def view_tensor(tensor: object, bfloat16: Callable[[], np.dtype[Any]], /) -> NDArray[Any] | None:
    """The memory of a contiguous CPU tensor that holds its values as they read; else None."""

def use_exchange_api(wanted: bool, /) -> bool:
    """For tests: whether to read tensors by DLPack's C table, or as on older torch. True if so."""

def survey(
    xs: tuple[Any, ...], outs: tuple[Any, ...] | None, writes: bool, /
) -> tuple[bytes, bytes, tuple[Any, ...]] | None:
    """None unless all are contiguous host arrays, and each out is like its x.

    Else their dtypes, shapes and kinds; a table of their addresses; and `outs`, or new arrays. The
    caller keeps those and `xs` alive while it uses the table. Without `writes`, an out that is
    its own x may be read-only.
    """

def is_safe(table: bytes, /) -> bool:
    """Whether no target overlaps another, nor any source but exactly its own."""

def pack(table: bytes, indices: tuple[int, ...], bucket: NDArray[Any], /) -> None:
    """Copies these entries' sources into the bucket, end to end."""

def unpack(table: bytes, indices: tuple[int, ...], bucket: NDArray[Any], /) -> None:
    """Copies the bucket into these entries' targets."""

def select_kernels(name: str | None, /) -> str | None:
    """Picks "avx512", "avx2" or "portable", or with None the best. None if the CPU lacks them."""

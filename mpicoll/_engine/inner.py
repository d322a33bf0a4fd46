"""The engine's operations, for the programs that Python runs: set-up, explanations, GPU launches.

An inner collective takes the place, in the group's order, of the call whose program starts it.
"""

from __future__ import annotations

import pickle
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from mpicoll._engine import _native, tags
from mpicoll._engine.call import Call, Kind
from mpicoll.errors import Refusal, TransportFailure

T = TypeVar("T")

# Python's part of a call, which never blocks. It yields to wait: True if it got further.
Program = Generator[bool, None, T]

# Flat bytes, each with the peer that they go to or come from.
Messages = Sequence[tuple[int, Any]]

ENVELOPE = -1  # in place of a message's origin: it tells its receiver of a GPU array

_RECORD_BYTES = 8 << 10


def failing(error: Exception) -> Program[None]:
    yield from ()
    raise error


def failure_of(engine: _native.Engine) -> Exception:
    if engine.failure < 0:
        return MemoryError("the engine cannot allocate its buffers")
    from mpi4py import MPI

    return TransportFailure(f"MPI failed with {MPI.Exception(engine.failure)}")


class Inner:
    def __init__(self, engine: _native.Engine) -> None:
        self._engine, self.rank, self.size = engine, engine.rank, engine.size

    def outcome(self, operation: _native.Operation) -> Program[Any]:
        engine = self._engine
        while not operation.done:
            if engine.supervisor is None and engine.failure:
                raise failure_of(engine)
            yield False
        if isinstance(error := operation.error, Exception) and not isinstance(error, MemoryError):
            raise Refusal(error)
        if error is not None:
            raise error
        return operation.result

    def start(self, call: Call, shown: Kind = Kind.BARRIER, origin: int = 0) -> _native.Operation:
        """For plain host arrays. `shown` is the call that it is a part of, if that is a message."""
        return self._engine.step(shown, origin, *call)

    def run(self, call: Call) -> Program[Any]:
        return (yield from self.outcome(self.start(call)))

    def meet(self, *signature: int) -> Program[int]:
        """The flags of all ranks, with FAULTY if their signatures differ."""
        operation = self._engine.meet(*signature)
        yield from self.outcome(operation)
        return operation.met

    def dissenters(self) -> tuple[list[int], int]:
        return self._engine.dissenters()

    def allgather_objects(self, value: Any) -> Program[list[Any]]:
        return self.run(Call(Kind.ALLGATHER_OBJECT, value))

    def trade(self, sends: Messages, receives: Messages, tag: int = tags.TRANSFER) -> Program[None]:
        """Hands the buffers to MPI, all at once."""
        transfers = (*((False, *r) for r in receives), *((True, *s) for s in sends))
        shown = Kind.BARRIER if tag == tags.TRANSFER else Kind.SENDRECV
        yield from self.outcome(self._engine.trade(shown, transfers, tag))

    def send_object(self, value: Any, peer: int, tag: int) -> Program[None]:
        """For the library's own small records."""
        return self.trade([(peer, pickle.dumps(value))], (), tag)

    def receive_object(self, peer: int, tag: int) -> Program[Any]:
        inbox = np.empty(_RECORD_BYTES, np.uint8)
        yield from self.trade((), [(peer, inbox)], tag)
        return pickle.loads(inbox.data)

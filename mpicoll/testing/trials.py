"""Makes one rank's calls for the conformance check, and judges what they return."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from mpicoll._engine.call import ANY_SOURCE, ANY_TAG
from mpicoll.group import Group
from mpicoll.testing import grids
from mpicoll.testing.cases import EXPECTATIONS, Case, Expectation, cases_for
from mpicoll.testing.values import FUNCTIONS, Array, Memory, Wrong, compare, filler

# Its description, and a function that raises Wrong or returns what has to be equal on all ranks.
Trial = tuple[str, Callable[[], object]]

_OBJECT_CALLS = tuple(
    f"{name}_object"
    for name in ("broadcast", "gather", "allgather", "scatter", "send", "recv", "allreduce")
)
WITH_TWINS = (*EXPECTATIONS, "barrier", *grids.CALLS)
_MESSAGE_CALLS = ("isend_object", "irecv_object", "probe")
OPERATIONS = (
    *(i + name for name in WITH_TWINS for i in ("", "i")),
    *_OBJECT_CALLS,
    *_MESSAGE_CALLS,
    "order",
)

_HOST = Memory("numpy", None)
_HOLD_BACK_SECONDS = 0.02


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if value is None:
        return None
    return [function(item) for item in value] if isinstance(value, list) else function(value)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _expect(what: str, actual: object, wanted: object) -> None:
    if type(actual) is not type(wanted) or actual != wanted:
        raise Wrong(f"got {actual!r:.200} as {what}, not {wanted!r:.200}")


def _finish(work: Any) -> Any:
    result = work.wait()
    if not work.done() or work.exception() is not None or work.wait() is not result:
        raise Wrong("got a Work whose done(), exception() or second wait() belies its first wait()")
    return result


def _call(group: Group, operation: str, *arguments: Any, **options: Any) -> Any:
    result = getattr(group, operation)(*arguments, **options)
    return result if operation in WITH_TWINS else _finish(result)


def _with_dicts(call: Callable[..., Any], x: list[Any], out: Any, **options: Any) -> Any:
    """Makes a fused call on dicts, as if it had been made on these lists."""
    keyed_x = {f"entry {index}": array for index, array in enumerate(x)}
    keyed_out = keyed_x if out is x else out and dict(zip(keyed_x, out, strict=True))
    result = call(keyed_x, out=keyed_out, **options)
    if not isinstance(result, dict) or list(result) != list(keyed_x):
        raise Wrong(f"got {result!r:.200} as the result, not a dict with the keys that it passed")
    return out if result is keyed_out else list(result.values())


class _Arguments:
    """The input and `out` of one call, in the kind of array that is being checked."""

    def __init__(self, case: Case, expected: Expectation, memory: Memory) -> None:
        self._expected, self._memory = expected, memory
        self.x = _each(memory.place, expected.x)
        # A rank that gets no result passes an `out` as well, which has to stay as it is.
        like = expected.x if expected.result is None else expected.result
        self._filler = [] if case.out == "none" else list(map(filler, _listed(like)))
        self._pairs = []  # for a strided `out`: each of its elements beside a neighbour
        self.out = None
        shape_of = partial(_each, np.shape)
        if case.out == "in place" and shape_of(expected.x) == shape_of(like):
            self.out = self.x
        elif case.out != "none":
            if case.out == "strided":
                self._pairs = [memory.place(before) for before in self._filler]
            outs = [pair[..., 0] for pair in self._pairs]
            outs = outs or [memory.place(before[..., 0]) for before in self._filler]
            self.out = outs if isinstance(like, list) else outs[0]

    def judge(self, result: Any) -> list[Array]:
        """The result's values, once all is found right."""
        expected, fetch = self._expected, self._memory.fetch
        values = self._judge_result(result)
        if self.out is not self.x or expected.result is None:
            for x, before in zip(_listed(self.x), _listed(expected.x), strict=True):
                compare("its input back", fetch("its input", x), before)
        for pair, before in zip(self._pairs, self._filler, strict=False):
            compare("the neighbours of out back", fetch("out", pair)[..., 1], before[..., 1])
        if expected.result is None and self.out is not self.x:
            for out, before in zip(_listed(self.out), self._filler, strict=False):
                compare("an unused out back", fetch("out", out), before[..., 0])
        return values

    def _judge_result(self, result: Any) -> list[Array]:
        expected, memory = self._expected, self._memory
        if expected.result is None:
            _expect("the result", result, None)
            return []
        if expected.details is not None:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise Wrong(f"got {memory.kind_of(result)} as the result, not a pair")
            result, details = result
            _expect("the second of the pair", details, expected.details)
        wanted, results = _listed(expected.result), [result]
        if isinstance(expected.result, list):
            if not isinstance(result, list) or len(result) != len(wanted):
                raise Wrong(f"got {result!r:.200} as the result, not a list of {len(wanted)}")
            results = result
        values = [memory.fetch("the result", array) for array in results]
        tolerances = _listed(expected.tolerance) or [None] * len(wanted)
        for actual, array, tolerance in zip(values, wanted, tolerances, strict=True):
            compare("a result", actual, array, tolerance)
        if self.out is not None and result is not self.out:
            raise Wrong("got a result that is not the `out` it passed")
        if self.out is None and any(array is x for array in results for x in _listed(self.x)):
            raise Wrong("got its own input as the result, not a new array")
        return values


@dataclass
class Trials:
    group: Group
    memory: Memory
    dtypes: Sequence[np.dtype[Any]]
    sizes: Sequence[int]
    roots: Sequence[int]

    def of(self, operation: str) -> Iterator[Trial]:
        name = operation.removeprefix("i")
        if name in EXPECTATIONS:
            for case in cases_for(name, self.dtypes, self.sizes, self.roots):
                yield str(case), partial(self._array_call, operation, case)
        elif name in grids.CALLS:
            for case in cases_for("scatter", self.dtypes, self.sizes, self.roots):
                memory = self.memory if self.memory.holds(case.dtype) else _HOST
                trial = grids.GridTrial(self.group, memory, case, operation)
                yield str(trial), trial
        elif operation in _OBJECT_CALLS:
            for root in self.roots:
                yield f"root={root}", partial(self._object_call, operation, root)
        elif operation == "probe":
            for length in self.sizes:
                yield f"{length} elements", partial(self._probe, length)
        elif operation in _MESSAGE_CALLS:
            yield "around a ring", self._objects_in_flight
        elif name == "barrier":
            for late in self.roots[-2:]:
                yield f"rank {late} comes last", partial(self._barrier, operation, late)
        else:
            yield "several calls in flight", self._order

    def _array_call(self, operation: str, case: Case) -> object:
        group, name = self.group, operation.removeprefix("i")
        expected = EXPECTATIONS[name](case, group.rank, group.size)
        memory = self.memory if self.memory.holds(case.dtype) else _HOST
        arguments = _Arguments(case, expected, memory)
        options = {**expected.options, "out": arguments.out}
        options |= {key: v for key, v in (("op", case.op), ("root", case.root)) if v is not None}
        if case.op in FUNCTIONS:
            options["op"] = FUNCTIONS[case.op]
        if name in ("send", "recv"):
            if name == "recv" and case.number % 2:
                expected.details = options["src"]
                options.update(src=ANY_SOURCE, return_source=True)
            result = self._send_and_receive(operation, arguments, **options)
        else:
            call = partial(_call, group, operation)
            is_keyed = name.endswith("_many") and case.number % 2
            result = (partial(_with_dicts, call) if is_keyed else call)(arguments.x, **options)
        if name == "fsum" and type(result) is np.float64:
            result = np.asarray(result)
        values = arguments.judge(result)
        if name.startswith("allreduce"):
            return blake2b(b"".join(array.tobytes() for array in values), digest_size=8).digest()
        return None

    def _send_and_receive(
        self, operation: str, arguments: _Arguments, dst: int, src: Any, tag: int, **options: Any
    ) -> Any:
        """One half is nonblocking, so that the ring cannot deadlock."""
        group, x = self.group, arguments.x
        if options["out"] is x:  # two calls may not share a buffer
            options["out"] = arguments.out = None
        if operation == "recv":
            sending = group.isend(x, dst, tag=tag)
            result = group.recv(src, tag=tag, **options)
            _finish(sending)
            return result
        receiving = group.irecv(src, tag=tag, **options)
        if operation == "send":
            group.send(x, dst, tag=tag)
        else:
            _finish(group.isend(x, dst, tag=tag))
        return _finish(receiving)

    def _object_call(self, operation: str, root: int) -> None:
        group, rank, size = self.group, self.group.rank, self.group.size
        objects = [{"rank": r, "root": root, "text": "ab" * (r % 5)} for r in range(size)]
        result: object
        wanted: object
        if operation == "broadcast_object":
            result, wanted = group.broadcast_object(objects[rank], root=root), objects[root]
        elif operation == "gather_object":
            result = group.gather_object(objects[rank], root=root)
            wanted = objects if rank == root else None
        elif operation == "allgather_object":
            result, wanted = group.allgather_object(objects[rank]), objects
        elif operation == "allreduce_object":
            result, wanted = group.allreduce_object([objects[rank]]), objects
        elif operation == "scatter_object":
            result = group.scatter_object(objects if rank == root else None, root=root)
            wanted = objects[rank]
        else:
            # A relay from the root, around the ring and back to it.
            after, before = (rank + 1) % size, (rank - 1) % size
            if rank == root:
                group.send_object(objects[rank], after, tag=1)
            result, wanted = group.recv_object(before, tag=1), objects[before]
            if rank != root:
                group.send_object(objects[rank], after, tag=1)
        _expect("the result", result, wanted)

    def _probe(self, length: int) -> None:
        group = self.group
        after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
        sending = group.isend(self.memory.place(np.full(length, group.rank, "i8")), after, tag=3)
        status = group.probe(before, ANY_TAG)
        received = self.memory.fetch("the message", group.recv(before, tag=3))
        leftover = group.probe(before, 3, timeout=0)
        _finish(sending)
        group.barrier()  # before the next trial's message
        _expect("the status", tuple(status), (before, 3, np.dtype("i8"), (length,)))
        compare("the message", received, np.full(length, before, "i8"))
        _expect("a probe after the receive", leftover, None)

    def _objects_in_flight(self) -> None:
        group = self.group
        after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
        unanswered, receiving = (group.irecv_object(before, tag=tag) for tag in (4, 5))
        _finish(group.isend_object({"rank": group.rank}, after, tag=5))
        result, is_cancelled = _finish(receiving), unanswered.cancel()
        _expect("the result", result, {"rank": before})
        _expect("the answer of cancel()", is_cancelled, True)

    def _barrier(self, operation: str, late: int) -> None:
        """Each rank reports to the late one once it is through, which is never before that came."""
        group = self.group

        def meet() -> None:
            _expect("the result", _call(group, operation), None)

        if group.rank != late:
            meet()
            group.send(0, late, tag=2)
            return
        reports = {r: group.irecv(r, tag=2) for r in range(group.size) if r != late}
        time.sleep(_HOLD_BACK_SECONDS if reports else 0)
        early = [r for r, work in reports.items() if work.done() and work.exception() is None]
        meet()
        for work in reports.values():
            work.wait()
        if early:
            raise Wrong(f"had not entered the barrier when rank {early[0]} was through it")

    def _order(self) -> None:
        group, memory, size = self.group, self.memory, self.group.size
        lengths = [max(self.sizes), 1, 5, 2]
        inputs = [memory.place(np.full(n, i + group.rank, "i8")) for i, n in enumerate(lengths)]
        works = [group.iallreduce(x, op="max") for x in inputs]
        works[-1].wait()
        is_in_order = all(work.done() for work in works)
        results = [memory.fetch("the result", work.wait()) for work in works]
        for index, (result, length) in enumerate(zip(results, lengths, strict=True)):
            compare("a result", result, np.full(length, index + size - 1, "i8"))
        if not is_in_order:
            raise Wrong("saw a collective complete before an earlier one")

"""The buffers of a fused call, and their way into and out of a bucket."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpicoll._arrays.buffers import Buffer, address, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Origin, Spec, checked_op, spec_of
from mpicoll._arrays.overlap import any_overlap, each_apart_from
from mpicoll._calls.arguments import NUMPY, Arrays, Out, Output


class Batch:
    """Entries go by index. A source is apart from every target, or exactly its own."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.specs: list[Spec] = []
        self.origins: list[Origin] = []
        self.sources: list[Buffer] = []  # None on a rank that only receives
        self.targets: list[Buffer] = []
        self.have_python_ints: list[bool] = []  # on a rank that sends
        self._outputs: list[Output] = []

    def add(self, spec: Spec, origin: Origin, source: Buffer, out: Out | None) -> None:
        self.specs.append(spec)
        self.origins.append(origin)
        self.sources.append(source)
        self._outputs.append(self._arrays.output(out, origin, spec.element, spec.shape))
        self.targets.append(self._outputs[-1].buffer)

    def read(
        self,
        xs: Sequence[Any] | None,
        arguments: Sequence[Any] | None,
        subscripts: Sequence[str],
        *,
        sends: bool,
        op: str | None,
    ) -> None:
        """Raises unless all are valid. `arguments` are the entries of `out`."""
        arrays, outs = self._arrays, []
        for index, subscript in enumerate(subscripts):
            name, out = f"arrays{subscript}", None
            try:
                if arguments is not None:
                    if (out := arrays.out(arguments[index], f"out{subscript}")) is None:
                        raise TypeError(f"out{subscript} must be an array; got None")
                    outs.append(out)
                if xs is None:
                    assert out is not None
                    self.add(out.spec, NUMPY, None, out)
                elif sends:
                    x = arrays.read(xs[index], name, op)
                    self.have_python_ints.append(x.has_python_ints)
                    if op is not None:
                        checked_op(op, x.element)
                    self.add(spec_of(x.element, x.shape), x.origin, x.buffer, out)
                else:
                    self.add(*arrays.describe(xs[index], name), None, out)
            except (TypeError, ValueError) as fault:
                if subscript not in str(fault):
                    fault.args = (f"in {name}, {fault}",)
                raise
        tied = self._tied(outs, xs if sends else None)
        if outs and sends:
            targets = self.targets
            # Reducing a tied array in place would change it for its other entries.
            own = [None if op and i in tied else target for i, target in enumerate(targets)]
            self.sources = each_apart_from(self.sources, targets, own)

    def _tied(self, outs: Sequence[Out], xs: Sequence[Any] | None) -> set[int]:
        """The entries that share both input and `out` with another, as a model's tied weights do.

        Raises if entries of `out` overlap in any other way.
        """
        firsts: dict[object, int] = {}
        tied = set()
        for index, out in enumerate(outs):
            if (
                not out.view.nbytes
                or (first := firsts.setdefault(_place(out.view), index)) == index
            ):
                continue
            if xs is not None and not (
                xs[first] is xs[index]
                or (xs[first] is outs[first].argument and xs[index] is out.argument)
                or _place(self.sources[first]) == _place(self.sources[index])
            ):
                raise ValueError(
                    f"{outs[first].name} and {out.name} are one array, but their inputs are not. "
                    "Pass separate arrays"
                )
            tied |= {first, index}
        if any_overlap([outs[index].view for index in firsts.values()]):
            raise ValueError("the entries of out overlap each other. Pass separate arrays")
        return tied

    def pack(self, indices: tuple[int, ...], bucket: Buffer) -> None:
        self._copy([self.sources[index] for index in indices], bucket, packs=True)

    def unpack(self, indices: tuple[int, ...], bucket: Buffer) -> None:
        self._copy([self.targets[index] for index in indices], bucket, packs=False)

    @staticmethod
    def _copy(buffers: list[Buffer], bucket: Buffer, *, packs: bool) -> None:
        room, start = as_bytes(bucket), 0
        for buffer in buffers:
            part = room[start : start + buffer.nbytes]
            start += buffer.nbytes
            target, source = (part, as_bytes(buffer)) if packs else (as_bytes(buffer), part)
            if type(bucket) is DeviceBuffer:
                target.work.copy_bytes(target.pointer, source.pointer, source.nbytes)
            else:
                target[:] = source

    def deliver(self) -> Sequence[Any]:
        return [output.deliver() for output in self._outputs]


def _place(view: Buffer) -> object:
    return address(view), view.shape, view.strides, view.dtype

"""A step: one signature that all ranks compare, and the data that then moves."""

from __future__ import annotations

from dataclasses import dataclass, field

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.dtypes import Origin, Spec
from mpicoll._engine.call import Kind


@dataclass(slots=True)
class Step:
    movement: Kind
    root: int = 0
    spec: Spec | None = None  # of one rank's piece
    op: str | None = None
    flags: int = 0
    origin: Origin = Origin.NUMPY
    # Contiguous, and either disjoint or exactly in place.
    source: Buffer = None
    target: Buffer = None
    block: int = 0  # bytes of one rank's piece
    axis: int = 0  # of a `v` call, as given
    # Further arguments that ranks compare, in words, by their names in diagnosis.Variant.
    terms: dict[str, str] = field(default_factory=dict)

"""Which GPU entries of a fused call travel together. It depends only on what ranks agree on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._arrays.dtypes import Spec, element_of, spec_of
from mpicoll._calls.entries import Listing
from mpicoll._engine._native import ALONE_BYTES, BUCKET_BYTES

BYTE = element_of(np.dtype(np.uint8))


class Bundle(NamedTuple):
    """What one exchange carries: an entry as it lies, or several packed end to end."""

    indices: tuple[int, ...]
    spec: Spec


def bundles_of(
    listing: Listing, indices: Sequence[int], places: Sequence[Hashable], *, reduces: bool
) -> list[Bundle]:
    """Bundles those entries in that order. Only ones with equal `places` share a bucket."""
    specs = listing.specs
    members: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, place in zip(indices, places, strict=True):
        nbytes = specs[index].nbytes
        if nbytes >= ALONE_BYTES:
            members.append([index])
        elif nbytes:
            sort = place, specs[index].element.key if reduces else None
            bucket, filled = filling.get(sort, ([], BUCKET_BYTES))
            if filled + nbytes > BUCKET_BYTES:
                bucket, filled = [], 0
                members.append(bucket)
            bucket.append(index)
            filling[sort] = bucket, filled + nbytes

    def spec_for(bucket: list[int]) -> Spec:
        first = specs[bucket[0]]
        element = first.element if reduces else BYTE
        length = sum(specs[index].nbytes for index in bucket) // element.dtype.itemsize
        return first if len(bucket) == 1 else spec_of(element, (length,))

    return [Bundle(tuple(bucket), spec_for(bucket)) for bucket in members]

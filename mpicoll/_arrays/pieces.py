"""Which dtype and row shape pieces are joined at, within a rank's list and across ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from mpicoll._arrays.dtypes import Element, Spec, element_of


def deciding(rows: Sequence[Spec], are_empty: Sequence[bool]) -> list[int]:
    """The pieces that have rows. If none has, the one that least looks like `np.array([])`."""

    def detail(index: int) -> tuple[int, bool]:
        return len(rows[index].shape), rows[index].element.name not in ("float64", "float32")

    return [i for i, is_empty in enumerate(are_empty) if not is_empty] or [
        max(range(len(rows)), key=detail)
    ]


def widest(elements: Iterable[Element]) -> Element:
    """Of one family, as `np.concatenate` would join them."""
    first, *others = {element.key: element for element in elements}.values()
    return element_of(np.result_type(first.dtype, *(e.dtype for e in others))) if others else first

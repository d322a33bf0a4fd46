"""The same values in different places in memory."""

import numpy as np
from memories import Memory, kind_for

GUARD = 0xA5
MARGIN = 64
LAYOUTS = ("plain", "fortran", "strided", "reversed", "swapped", "misaligned")


class Placed:
    """`array` holds the values, as a view into a larger buffer that is otherwise all GUARD."""

    def __init__(self, values, layout):
        dtype, self._shape = values.dtype, values.shape
        kind = kind_for(dtype)
        if kind.startswith("torch") and layout in ("reversed", "misaligned"):  # which it cannot be
            layout = "strided"
        # Neither bfloat16 nor a GPU has another byte order.
        if layout == "swapped" and dtype.isbuiltin != 2 and kind == "numpy":
            dtype = dtype.newbyteorder(">")
        self._dtype, self._offset = dtype, MARGIN + (layout == "misaligned")
        lengths = values.shape if layout == "fortran" else values.shape[::-1]
        step = dtype.itemsize * (2 if layout == "strided" else 1)
        strides = [step * int(np.prod(lengths[:axis])) for axis in range(values.ndim)]
        self._strides = strides if layout == "fortran" else strides[::-1]
        if layout == "reversed" and values.ndim and values.size:
            self._offset += self._strides[0] * (len(values) - 1)
            self._strides[0] *= -1
        host_bytes = np.full(values.size * step + 2 * MARGIN, GUARD, np.uint8)
        self._view(host_bytes)[...] = values
        self._memory = Memory(host_bytes, kind)
        self.array = self._memory.view(self._shape, dtype, self._offset, self._strides)

    def _view(self, memory, dtype=None):
        return np.ndarray(self._shape, dtype or self._dtype, memory, self._offset, self._strides)

    def neighbours_are_untouched(self):
        memory, raw = self._memory.fetch(), np.dtype(f"V{self._dtype.itemsize}")
        self._view(memory, raw)[...] = np.full(raw.itemsize, GUARD, np.uint8).view(raw)[0]
        return bool((memory == GUARD).all())

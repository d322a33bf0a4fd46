"""The same values in different places in memory."""

import numpy as np

GUARD = 0xA5
MARGIN = 64
LAYOUTS = ("plain", "fortran", "strided", "reversed", "swapped", "misaligned")


class Placed:
    """`array` holds the values, as a view into a larger buffer that is otherwise all GUARD."""

    def __init__(self, values, layout):
        dtype, self._shape = values.dtype, values.shape
        if layout == "swapped" and dtype.isbuiltin != 2:  # bfloat16 has one byte order
            dtype = dtype.newbyteorder(">")
        self._dtype, self._offset = dtype, MARGIN + (layout == "misaligned")
        lengths = values.shape if layout == "fortran" else values.shape[::-1]
        step = dtype.itemsize * (2 if layout == "strided" else 1)
        strides = [step * int(np.prod(lengths[:axis])) for axis in range(values.ndim)]
        self._strides = strides if layout == "fortran" else strides[::-1]
        if layout == "reversed" and values.ndim and values.size:
            self._offset += self._strides[0] * (len(values) - 1)
            self._strides[0] *= -1
        self._memory = np.full(values.size * step + 2 * MARGIN, GUARD, np.uint8)
        self.array = self._view(self._memory)
        self.array[...] = values

    def _view(self, memory, dtype=None):
        return np.ndarray(self._shape, dtype or self._dtype, memory, self._offset, self._strides)

    def neighbours_are_untouched(self):
        memory, raw = self._memory.copy(), np.dtype(f"V{self._dtype.itemsize}")
        self._view(memory, raw)[...] = np.full(raw.itemsize, GUARD, np.uint8).view(raw)[0]
        return bool((memory == GUARD).all())


def place(values):
    return np.array(values)


def fetch(array):
    assert isinstance(array, np.ndarray), type(array)
    return array

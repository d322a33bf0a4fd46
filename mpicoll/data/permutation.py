"""A random order of any length, of which any part can be had without the rest.

Saved states depend on these numbers, so they come from integer arithmetic alone: NumPy's own
generators may change between its versions.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from mpicoll.data.node import derive_seed

Positions = NDArray[np.int64]

# Up to here the order is a table, since a cipher with very few bits is not uniform.
_MOST_TABULATED = 1 << 16
_ROUNDS = 4
_U = np.uint64


class Permutation:
    def __init__(self, length: int, seed: int) -> None:
        self._length = _U(length)
        self._table: Positions | None = None
        if length <= _MOST_TABULATED:
            steps = np.arange(length, dtype=_U) * _U(0x9E3779B97F4A7C15)
            self._table = np.argsort(_mixed(steps + _U(seed)))
        bits = max(length - 1, 1).bit_length()
        self._low_bits = _U(bits // 2)
        self._low_mask, self._high_mask = _U(2 ** (bits // 2) - 1), _U(2 ** (bits - bits // 2) - 1)
        self._keys = [[_U(derive_seed(seed, n, half)) for half in (0, 1)] for n in range(_ROUNDS)]

    def __call__(self, positions: Positions) -> Positions:
        if self._table is not None:
            return self._table[positions]
        values = self._enciphered(positions.astype(_U))
        outside = np.flatnonzero(values >= self._length)
        while len(outside):  # each walks on along its cycle, which leads back inside
            values[outside] = self._enciphered(values[outside])
            outside = outside[values[outside] >= self._length]
        return values.astype(np.int64)

    def _enciphered(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """A Feistel network: it permutes the numbers below the next power of two."""
        high, low = values >> self._low_bits, values & self._low_mask
        for first, second in self._keys:
            high ^= _mixed(low + first) & self._high_mask
            low ^= _mixed(high + second) & self._low_mask
        high <<= self._low_bits
        high |= low
        return high


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    values = (values ^ values >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    values = (values ^ values >> _U(27)) * _U(0x94D049BB133111EB)
    return values ^ values >> _U(31)

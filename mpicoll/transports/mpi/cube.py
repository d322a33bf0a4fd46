"""Any number of ranks arranged as a hypercube, for the exchanges that take log N rounds."""

from __future__ import annotations


class Cube:
    """The corners are a power of two. The first ranks pair up to make it so: one of each pair is
    a guest, which hands its part to the other, its host. Corners keep the ranks' order."""

    def __init__(self, rank: int, size: int, root: int = 0) -> None:
        self._root = root
        self.corners = 1 << (size.bit_length() - 1)
        self._pairs = size - self.corners
        self.corner = self.corner_of(rank)
        is_paired = rank < 2 * self._pairs
        is_corner = self.rank_at(self.corner) == rank
        self.guest = rank ^ 1 if is_paired and is_corner else None
        self.host = None if is_corner else rank ^ 1
        bits = [1 << level for level in range(self.corners.bit_length() - 1)]
        # The neighbours, nearest first, each with the bit in which its corner differs.
        self.edges = [(bit, self.rank_at(self.corner ^ bit)) for bit in bits] if is_corner else []

    def corner_of(self, rank: int) -> int:
        return rank // 2 if rank < 2 * self._pairs else rank - self._pairs

    def rank_at(self, corner: int) -> int:
        if corner >= self._pairs:
            return corner + self._pairs
        # The root is never a guest.
        return self._root if self._root // 2 == corner else 2 * corner

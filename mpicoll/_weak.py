"""A weak dict whose entries go without running any Python code.

Those of `weakref` remove an entry in a Python callback, whenever its key is collected. A signal
handler may run inside that, and what it raises, such as KeyboardInterrupt, is then lost.
"""

from __future__ import annotations

from typing import Generic, TypeVar
from weakref import ref

K = TypeVar("K")
V = TypeVar("V")


class WeakKeys(Generic[K, V]):
    def __init__(self) -> None:
        self._values: dict[ref[K], V] = {}

    def get(self, key: K) -> V | None:
        return self._values.get(ref(key))

    def setdefault(self, key: K, value: V) -> V:
        return self._values.setdefault(ref(key, self._values.pop), value)

    def alive(self) -> list[K]:
        """The keys; any thread may add one meanwhile."""
        return [key for weak in list(self._values) if (key := weak()) is not None]

"""Seeds the random generators that stages draw from, and keeps those apart from the program's."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import string_at
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mpicoll.data.fingerprint import fingerprint

_STRIDE = 0x9E3779B97F4A7C15
_PROBED_ITEMS = 8
_TWISTER_BYTES = 4 * (624 + 1)  # its words, and its place among them
_numpy: Any = np.random


class _Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _key(seed: int) -> list[int]:
    return [seed >> 32, seed & 0xFFFFFFFF, 1]  # not the key that `random` makes of it


def _access(generator: Any) -> _Access:
    if generator is random or isinstance(generator, random.Random):
        return _Access(generator.getstate, generator.setstate, generator.seed)
    if isinstance(generator, np.random.BitGenerator):
        put = partial(setattr, generator, "state")
        return _Access(lambda: generator.state, put, lambda n: put(type(generator)(n).state))
    if issubclass(type(generator), np.random.RandomState):
        get, kind = partial(generator.get_state, legacy=False), np.random.MT19937
        kind = getattr(np.random, get()["bit_generator"], kind)
        if kind is np.random.MT19937:
            return _Access(get, generator.set_state, lambda n: generator.seed(_key(n)))
        return _Access(get, generator.set_state, lambda n: generator.set_state(kind(n).state))
    return _Access(generator.get_state, generator.set_state, generator.manual_seed)


def seed_held(held: Sequence[Any], seed: int) -> None:
    for index, generator in enumerate(held, 1):
        _access(generator).seed((seed + index * _STRIDE) % 2**64)


class Generators:
    """Those of `random`, NumPy and torch, and the `held` ones."""

    def __init__(self, held: Sequence[Any]) -> None:
        torch = getattr(sys.modules.get("torch"), "default_generator", None)
        libraries = [random] if torch is None else [random, torch]
        self._all = [_access(generator) for generator in (*libraries, *held)]
        offsets = [0] * len(libraries) + [n * _STRIDE for n in range(1, len(held) + 1)]
        self._seeders = [(a.seed, offset) for a, offset in zip(self._all, offsets, strict=True)]
        self._states: list[Any] | None = None
        self._bits: Any = None
        self._without_spare: bytes | None = None

    def seed(self, seed: int) -> None:
        np.random.seed(_key(seed % 2**64))
        for seeder, offset in self._seeders:
            seeder((seed + offset) % 2**64)

    def reseeding(self, items: Iterator[Any], seed: int, step: int) -> Iterator[Any]:
        """Seeds afresh for each item, so that an epoch can go on from any."""
        self.seed(seed)
        for item in items:
            yield item
            self.seed(seed := seed + step)

    def apart(self, action: Callable[[], Any], seed: int | None, *, keep: bool = True) -> Any:
        """Runs the action with states of its own: from `seed`, or else as they were last kept.
        Then the generators are as they were before."""
        before = [access.get() for access in self._all]
        bits = _numpy.get_bit_generator()
        spare = self._state_with_spare(bits)
        self._bits = self._bits or np.random.MT19937(0)
        try:
            _numpy.set_bit_generator(self._bits)
            if seed is not None:
                self.seed(seed)
            else:
                self._set(self._states)
            return action()
        finally:
            if keep:
                self._states = [access.get() for access in self._all]
            self._set(before)
            _numpy.set_bit_generator(bits)
            if spare is not None:
                _numpy.set_state(spare)

    def _state_with_spare(self, bits: Any) -> Any:
        """NumPy's state, if it holds the second of a pair of normals, which an exchange forgets.

        Asking is slow, and there can be none unless the bits have moved since there was none.
        """
        is_twister = type(bits) is np.random.MT19937
        memory = string_at(bits.ctypes.state_address, _TWISTER_BYTES) if is_twister else None
        if memory is None or memory != self._without_spare:
            if (state := _numpy.get_state(legacy=False))["has_gauss"]:
                return state
            self._without_spare = memory
        return None

    def _set(self, states: Any) -> None:
        for access, state in zip(self._all, states, strict=True):
            access.set(state)

    def each_apart(self, items: Iterator[Any], seed: int | None = None) -> Iterator[Any]:
        """With a seed, it rises by one for each item."""
        pull, keep = partial(next, items, self), seed is None
        while (item := self.apart(pull, seed, keep=keep)) is not self:
            yield item
            seed = None if seed is None else seed + 1

    def started_apart(self, items: Iterator[Any], seed: int) -> Iterator[Any]:
        self.apart(lambda: None, seed)
        return self.each_apart(items)

    def alike(self, items: Iterator[Any], seed: int) -> Iterator[Any]:
        """For a stream that several processes have to see alike. Keeping it apart is slow, so that
        ends after a few items, unless it draws for those too."""
        apart = self.started_apart(items, seed)
        yield from islice(apart, 1)
        started = fingerprint([self._states, self._bits.state])
        yield from islice(apart, _PROBED_ITEMS)
        yield from items if fingerprint([self._states, self._bits.state]) == started else apart

"""The lists, tuples and dicts of the fused calls, and how ranks compare what is in them."""

from __future__ import annotations

import operator
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mpicoll._arrays.dtypes import Origin, Spec, digest, read_note, write_note
from mpicoll._engine import _native
from mpicoll._engine.inner import Inner, Program
from mpicoll._faults.diagnosis import diagnose_entries, leading_variants
from mpicoll.errors import MismatchError, shorten

Keys = tuple[Any, ...] | None  # None for a list or tuple


def opened(
    x: Any, out: Any, *, has_x: bool
) -> tuple[Keys, tuple[Any, ...], tuple[Any, ...] | None]:
    """The keys, the values of `x` or else of `out`, and those of `out` in the same order."""
    container = x if has_x else out
    keys, values = _contents(container, "arrays" if has_x else "out")
    if out is None:
        return keys, values, None
    return keys, values, values if out is container else _matching(out, keys, len(values))


def _contents(container: Any, name: str) -> tuple[Keys, tuple[Any, ...]]:
    """Its keys and values as they are now: the caller may change it while the call is pending."""
    if isinstance(container, (list, tuple)):
        return None, tuple(container)
    if isinstance(container, (dict, Mapping)):
        return tuple(container), tuple(container.values())
    raise TypeError(
        f"{name} must be a list, tuple or dict of arrays; got {type(container).__name__}. Put an "
        "array in a list, and pass an iterator to list()"
    )


def _matching(out: Any, keys: Keys, count: int) -> tuple[Any, ...]:
    """The values of `out`, in the order of the input's."""
    own_keys, values = _contents(out, "out")
    if (own_keys is None) != (keys is None):
        wanted = "list or tuple" if keys is None else "dict"
        raise TypeError(f"out must be a {wanted}, as arrays is; got {type(out).__name__}")
    if keys is None or own_keys is None or keys == own_keys:
        if len(values) != count:
            raise ValueError(f"out must have {count} entries, as arrays has; got {len(values)}")
        return values
    if strays := set(keys).symmetric_difference(own_keys):
        stray = shorten(min(map(repr, strays)))
        raise ValueError(f"out must have the keys of arrays, but only one of them has {stray}")
    return tuple(map(out.__getitem__, keys))


def rebuilt(container: type, keys: Keys, values: Sequence[Any]) -> Any:
    if keys is not None:
        return (OrderedDict if issubclass(container, OrderedDict) else dict)(
            zip(keys, values, strict=True)
        )
    if issubclass(container, list):
        return list(values)
    return getattr(container, "_make", tuple)(values)


def _plain(key: Any) -> Any:
    """An equal key whose `repr` is the same in every process."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if hasattr(key, "__index__") and not getattr(key, "shape", None):
        return int(operator.index(key))
    raise TypeError(
        "the keys of a dict must be strings, integers or tuples of those, so that ranks can match "
        f"them; got a {type(key).__name__}"
    )


def subscripts(keys: Keys, count: int) -> list[str]:
    return [f"[{key!r}]" for key in (range(count) if keys is None else map(_plain, keys))]


class Listing:
    """What a container holds, in this rank's order."""

    def __init__(
        self, container: type, keys: Keys, specs: Sequence[Spec], origins: Sequence[Origin]
    ) -> None:
        self.container, self.keys, self.specs, self.origins = container, keys, specs, origins
        self.plain_keys: Keys = keys and _plain(keys)
        self.subscripts = subscripts(keys, len(specs))
        # The entries' indices, in an order that all ranks share.
        self.order = list(range(len(specs)))
        if keys is not None:
            self.order.sort(key=self.subscripts.__getitem__)

    def facts(self, op: str | None) -> dict[str, str]:
        """All that has to agree, in words."""
        return {
            "op": str(op),
            "container": "list or tuple" if self.keys is None else "dict",
            "len(arrays)": str(len(self.specs)),
            **{f"arrays{self.subscripts[i]}": str(self.specs[i]) for i in self.order},
        }

    @property
    def key(self) -> int:
        """As the engine works it out."""
        return _native.entries_key(self.plain_keys, tuple(spec.key for spec in self.specs))

    def write(self) -> bytes:
        """For ranks that passed nothing, and may lack the classes that this one used."""
        plain = (OrderedDict, list, tuple, object)
        container = next(base for base in plain if issubclass(self.container, base))
        return pickle.dumps(
            (container, self.plain_keys, list(map(write_note, self.specs, self.origins)))
        )

    @classmethod
    def read(cls, written: bytes) -> Listing:
        container, keys, notes = pickle.loads(written)
        entries = list(map(read_note, notes))
        return cls(container, keys, [spec for spec, _ in entries], [kind for _, kind in entries])


def explain(
    inner: Inner, context: str, listing: Listing | None, op: str | None, root: int
) -> Program[MismatchError]:
    """Once all ranks know that they differ. Only one rank of each variant sends its details."""
    keys = yield from inner.allgather_objects(listing and digest(repr(listing.facts(op))))
    makers: defaultdict[int, list[int]] = defaultdict(list)
    for rank, key in enumerate(keys):
        makers[keys[root] if key is None else key].append(rank)
    speakers = {key: keys.index(key) for key in leading_variants(makers)}
    speaks = inner.rank in speakers.values()
    told = yield from inner.allgather_objects(listing.facts(op) if listing and speaks else None)
    return diagnose_entries(context, makers, {key: told[rank] for key, rank in speakers.items()})

"""How ranks compare what is in the containers of the fused calls."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Sequence

from mpicoll._arrays.dtypes import Origin, Spec, digest, read_note, write_note
from mpicoll._calls.nesting import Nesting
from mpicoll._engine import _native
from mpicoll._engine.inner import Inner, Program
from mpicoll._faults.diagnosis import diagnose_entries, leading_variants
from mpicoll.errors import MismatchError


class Listing:
    """What a container holds at any depth, in this rank's order."""

    def __init__(self, nesting: Nesting, specs: Sequence[Spec], origins: Sequence[Origin]) -> None:
        self.nesting, self.specs, self.origins = nesting, specs, origins
        held = list(nesting.walk())
        self.subscripts = [subscript for subscript, part in held if part is None]
        self._inner = dict(sorted((subscript, part.sort) for subscript, part in held if part))
        self._outline = digest(repr((nesting.sort, self._inner)))
        # The engine takes a nested one as a flat dict, whose keys tell the nesting.
        self.plain_keys = nesting.plain_keys
        if self._inner:
            self.plain_keys = tuple((self._outline, subscript) for subscript in self.subscripts)
        # The entries' indices, in an order that all ranks share.
        self.order = list(range(len(specs)))
        if self.plain_keys is not None:
            self.order.sort(key=self.subscripts.__getitem__)

    @property
    def is_hollow(self) -> bool:
        """It holds containers alone, so no key tells the engine of them."""
        return bool(self._inner) and not self.specs

    def facts(self, op: str | None) -> dict[str, str]:
        """All that has to agree, in words."""
        return {
            "op": str(op),
            "container": self.nesting.sort,
            "len(arrays)": str(len(self.nesting.parts)),
            **{f"arrays{subscript}": sort for subscript, sort in self._inner.items()},
            **{f"arrays{self.subscripts[i]}": str(self.specs[i]) for i in self.order},
        }

    @property
    def key(self) -> int:
        """As the engine works it out."""
        if self.is_hollow:
            return self._outline
        return _native.entries_key(self.plain_keys, tuple(spec.key for spec in self.specs))

    def write(self) -> bytes:
        """For ranks that passed nothing."""
        return pickle.dumps((self.nesting.plain(), list(map(write_note, self.specs, self.origins))))

    @classmethod
    def read(cls, written: bytes) -> Listing:
        nesting, notes = pickle.loads(written)
        entries = list(map(read_note, notes))
        return cls(nesting, [spec for spec, _ in entries], [kind for _, kind in entries])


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

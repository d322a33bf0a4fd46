"""A loader's place, as JSON. It holds counts and checksums, and no items."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import zip_longest
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from mpicoll.data.fingerprint import tables_of
from mpicoll.data.node import Node
from mpicoll.data.remainder import Cut
from mpicoll.data.stages import Pipe

FORMAT = "mpicoll.data"
VERSION = 2
ELASTIC = "any ranks: "
_FINISHED = 2**53  # as a position
_SAMPLES = 1000
_FIELDS_COMPARED = 4
_FIELDS: dict[str, type | tuple[type, ...]] = {
    "seed": int,
    "epoch": int,
    "position": int,
    "ranks": int,
    "rank": (int, type(None)),
    "workers": int,
    "stages": list,
    "sources": str,
    "lambdas": dict,
}
_NEW_FIELDS = {"order": int, "cuts": list, "seen": dict, "index": str}
_AS_VERSION_1 = {"order": 1, "cuts": [], "seen": {}, "index": ""}


class Place(NamedTuple):
    seed: int
    epoch: int
    position: int = 0  # items delivered in this epoch, since its last cut
    order: int = VERSION  # the version by which this epoch's items are ordered
    cuts: tuple[Cut, ...] = ()
    seen: dict[str, list[int]] = {}  # noqa: RUF012
    """Checksums of what the epoch has read, which a later run has to read too."""

    def is_start_of(self, epoch: int) -> bool:
        return (self.epoch, self.position, self.cuts) == (epoch, 0, ())


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def sources_digest(pipes: Iterable[Pipe]) -> str:
    return digest([_summary(pipe.source) for pipe in pipes])


def index_digest(pipes: Iterable[Pipe]) -> str:
    """Also of the file names and the like that data sets hold."""
    sources = (pipe.source for pipe in pipes)
    return digest([[len(source), *map(_summary, tables_of(source).values())] for source in sources])


def _summary(source: object) -> object:
    """What can be known of a source without reading anything."""
    if isinstance(source, range):
        return [source.start, source.stop, source.step]
    if isinstance(source, (list, tuple)) or (type(source) is np.ndarray and source.ndim == 1):
        sample = source[:: len(source) // _SAMPLES + 1]
        fields = (item[:_FIELDS_COMPARED] if type(item) is tuple else [item] for item in sample)
        return [len(source), *(_name_of(field) for item in fields for field in item)]
    if isinstance(source, np.ndarray):
        return source.shape
    if isinstance(source, (FunctionType, MethodType)):
        return source.__name__
    try:
        return len(source) if isinstance(source, Sized) else None
    except (TypeError, NotImplementedError):  # a stream whose class has a __len__ all the same
        return None


def _name_of(item: object) -> object:
    if isinstance(item, (str, os.PathLike)):
        return os.path.basename(item)  # a job's files may be staged in a new folder each time
    return str(item) if isinstance(item, (int, float, np.number)) else None


def _code_of(code: object) -> object:
    """Also takes the constants of code."""
    if isinstance(code, CodeType):
        return [code.co_code.hex(), code.co_names, _code_of(code.co_consts)]
    if isinstance(code, tuple):
        return [_code_of(part) for part in code]
    if isinstance(code, frozenset):  # its order differs between processes
        return sorted(digest(_code_of(part)) for part in code)
    return code


def lambdas_digest(stages: Iterable[Node]) -> dict[str, str]:
    """Lambdas have no name to tell them apart. Their code compares within one Python version."""
    functions = (s.source if isinstance(s, Pipe) else getattr(s, "function", None) for s in stages)
    codes = [f.__code__ for f in functions if isinstance(f, FunctionType)]
    lambdas = [_code_of(code) for code in codes if code.co_name == "<lambda>"]
    return {sys.implementation.cache_tag: digest(lambdas)}


@dataclass(frozen=True)
class Identity:
    """All that a position depends on, apart from the seed."""

    ranks: int
    rank: int | None  # None if all ranks have the same position
    workers: int
    stages: list[str]
    sources: str
    lambdas: dict[str, str]
    index: str  # a counted pipeline's sources, after ELASTIC if any ranks can go on with them

    def save(self, place: Place) -> dict[str, Any]:
        state = {"format": FORMAT, "version": VERSION, **place._asdict(), **vars(self)}
        state = json.loads(json.dumps(state))
        return {**state, "checksum": digest(state)}

    def load(self, saved: Mapping[str, Any] | Sequence[Mapping[str, Any]], rank: int) -> Place:
        """Takes one state, or those of all ranks."""
        states = [_intact(state) for state in (saved if _is_list(saved) else [saved])]
        for state in states:
            if problem := self._difference(state):
                raise ValueError(f"the state {problem}. Nothing was loaded")
        places = {state["rank"]: _place_of(state) for state in states}
        ranks = states[0]["ranks"]
        if any(state["ranks"] != ranks for state in states) or not _were_together(states, places):
            raise ValueError("these states were not saved together. Nothing was loaded")
        if ranks == self.ranks:
            if self.rank not in places:
                raise ValueError(
                    f"the state is that of rank {states[0]['rank']}, and this is rank {rank}. Save "
                    "one for each rank, or end the pipeline with fullsync(), which gives all ranks "
                    "the same state. Nothing was loaded"
                )
            return places[self.rank]
        if None not in places and len(places) < ranks:
            raise ValueError(
                f"the state was saved with ranks={ranks}, and this loader has ranks={self.ranks}. "
                "Without fullsync() each rank has its own place, so pass a list of all their "
                "states. Nothing was loaded"
            )
        return _cut(
            ranks, [places[owner] for owner in ([None] if None in places else range(ranks))]
        )

    def _difference(self, state: Mapping[str, Any]) -> str | None:
        is_by_index = bool(state["order"] == VERSION and state["index"] and self.index)
        is_free = {"workers": is_by_index, "ranks": is_by_index and self.index.startswith(ELASTIC)}
        for name, count in (("ranks", self.ranks), ("workers", self.workers)):
            if state[name] != count and not is_free[name]:
                return (
                    f"was saved with {name}={state[name]}, and this loader has {name}={count}. "
                    f"Resume with as many {name}, or start a new epoch with set_epoch"
                )
        remedy = "Build the pipeline as it was, or start a new epoch with set_epoch"
        pairs = zip_longest(state["stages"], self.stages, fillvalue="missing")
        for number, (saved, own) in enumerate(pairs):
            if saved != own:
                return (
                    f"is from another pipeline: stage {number} was {saved}, and is {own}. {remedy}"
                )
        is_same = state["ranks"] != self.ranks or state["sources"] == self.sources
        if not is_same or (state["order"] == VERSION and state["index"] != self.index):
            return f"is from another pipeline: a source differs in length or items. {remedy}"
        if any(state["lambdas"].get(python, own) != own for python, own in self.lambdas.items()):
            return f"is from another pipeline: the code of a lambda differs. {remedy}"
        return None


def _is_list(saved: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(saved, (list, tuple)) and bool(saved)


def _place_of(state: Mapping[str, Any]) -> Place:
    cuts = tuple(Cut(ranks, tuple(positions)) for ranks, positions in state["cuts"])
    return Place(*(state[name] for name in Place._fields))._replace(cuts=cuts)


def _were_together(states: list[dict[str, Any]], places: Mapping[int | None, Place]) -> bool:
    """Without fullsync, some ranks may have finished the epoch that others are in."""
    first = min(places.values(), key=lambda place: place.epoch)
    return all(
        (place := _place_of(state))[:3] == places[state["rank"]][:3]
        and place.seed == first.seed
        and (
            (place.epoch, place.cuts) == (first.epoch, first.cuts)
            or place.is_start_of(first.epoch + 1)
        )
        for state in states
    )


def _cut(ranks: int, places: list[Place]) -> Place:
    """The place from which other ranks go on."""
    first = min(places, key=lambda place: place.epoch)
    positions = tuple(p.position if p.epoch == first.epoch else _FINISHED for p in places)
    cuts = (*first.cuts, Cut(ranks, positions)) if any(positions) else first.cuts
    return Place(first.seed, first.epoch, cuts=cuts, seen=first.seen)


def _intact(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be the dict that state_dict() returned; got {type(state).__name__}. "
            "Read JSON text with json.loads first"
        )
    if state.get("format") != FORMAT:
        raise ValueError("this is not a Loader's state. Pass what state_dict() returned")
    if (version := state.get("version", VERSION)) not in (1, VERSION):
        raise ValueError(
            f"the state has version {version!r}, and this mpicoll reads versions 1 and {VERSION}. "
            "Load it with the mpicoll that saved it"
        )
    fields = _FIELDS if version == 1 else _FIELDS | _NEW_FIELDS
    bad = [n for n, kind in fields.items() if n not in state or not isinstance(state[n], kind)]
    contents = {name: state.get(name) for name in ("format", "version", *fields)}
    if bad or state.get("checksum") != digest(contents):
        fault = f"{bad[0]!r} is missing or of the wrong type" if bad else "its checksum is wrong"
        raise ValueError(f"the state is damaged: {fault}. Load an earlier one. Nothing was loaded")
    return _AS_VERSION_1 | contents

"""A loader's place, as JSON. It holds no items: a resumed epoch is replayed up to that place."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from itertools import zip_longest
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from mpicoll.data.node import Node
from mpicoll.data.stages import Pipe

FORMAT = "mpicoll.data"
VERSION = 1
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


class Place(NamedTuple):
    seed: int
    epoch: int
    position: int  # items delivered in this epoch


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def sources_digest(pipes: Iterable[Pipe]) -> str:
    return digest([_summary(pipe.source) for pipe in pipes])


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

    def save(self, place: Place) -> dict[str, Any]:
        state = {"format": FORMAT, "version": VERSION, **place._asdict(), **vars(self)}
        state |= {"stages": list(self.stages), "lambdas": dict(self.lambdas)}
        return {**state, "checksum": digest(state)}

    def load(self, state: Mapping[str, Any]) -> Place:
        _check_intact(state)
        if problem := self._difference(state):
            raise ValueError(f"the state {problem}. Nothing was loaded")
        return Place(state["seed"], state["epoch"], state["position"])

    def _difference(self, state: Mapping[str, Any]) -> str | None:
        for name, count in (("ranks", self.ranks), ("workers", self.workers)):
            if state[name] != count:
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
        if state["sources"] != self.sources:
            return f"is from another pipeline: a source differs in length or items. {remedy}"
        if any(state["lambdas"].get(python, own) != own for python, own in self.lambdas.items()):
            return f"is from another pipeline: the code of a lambda differs. {remedy}"
        if state["rank"] != self.rank:
            return (
                f"is that of rank {state['rank']}, and this is rank {self.rank}. Save one for each "
                "rank, or end the pipeline with fullsync(), which gives all ranks the same state"
            )
        return None


def _check_intact(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be the dict that state_dict() returned; got {type(state).__name__}. "
            "Read JSON text with json.loads first"
        )
    if state.get("format") != FORMAT:
        raise ValueError("this is not a Loader's state. Pass what state_dict() returned")
    if "version" in state and state["version"] != VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, and this mpicoll reads version "
            f"{VERSION}. Load it with the mpicoll that saved it"
        )
    bad = [n for n, kind in _FIELDS.items() if n not in state or not isinstance(state[n], kind)]
    contents = {name: state.get(name) for name in ("format", "version", *_FIELDS)}
    if bad or state.get("checksum") != digest(contents):
        fault = f"{bad[0]!r} is missing or of the wrong type" if bad else "its checksum is wrong"
        raise ValueError(f"the state is damaged: {fault}. Load an earlier one. Nothing was loaded")

"""Says where this rank stands, and sums up what the ranks of a late call have said."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Collection, Mapping
from threading import get_ident, main_thread
from types import FrameType
from typing import NamedTuple

from mpicoll._engine._native import Engine
from mpicoll._engine.call import Kind
from mpicoll._faults.cause import Cause
from mpicoll._trace.history import CallRecord, History
from mpicoll._weak import WeakKeys
from mpicoll.errors import name_ranks, shorten

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_LINES = 6
_SILENT = "no answer. It is stopped, or runs MPI without threads"


class Whereabouts(NamedTuple):
    last_call: str
    place: str  # empty for a rank that is where it should be
    is_exchanging: bool = False  # it is held up by a neighbour, in fill_halo


def held_up(entered: int, last: Kind | None) -> Whereabouts:
    """For a rank whose engine has answered, but not its Python."""
    call = "no call yet" if last is None else f"last call {last}, with {entered} collectives issued"
    return Whereabouts(f"{call}; it is alive, but some thread holds the GIL", "")


_informants: WeakKeys[Informant, None] = WeakKeys()


class Informant:
    """Speaks for one group, from whichever thread reads the question."""

    def __init__(self, group: str, history: History) -> None:
        self.group, self._history = group, history
        self._thread = get_ident()
        _informants.setdefault(self, None)

    def tell(self, *, is_late: bool) -> Whereabouts:
        calls = self._history.last(1)
        last_call = f"last call {calls[0]}" if calls else "no call yet"
        if not is_late:
            return Whereabouts(last_call, "")
        for other in _informants.alive():
            if other is not self and (pending := other._history.oldest_pending()):
                last_call += f"; on group {other.group!r}, {pending}"
                break
        frames = sys._current_frames()
        frame = frames.get(self._thread) or frames.get(main_thread().ident or 0)
        oldest = next((c for c in self._history.last() if c.number and c.state == "pending"), None)
        is_exchanging = oldest is not None and oldest.call == str(Kind.FILL_HALO)
        return Whereabouts(last_call, _place(frame) if frame else "", is_exchanging)

    def collective(self, number: int) -> CallRecord | None:
        return next((call for call in self._history.last() if call.number == number), None)


def at_fault(late: list[int], said: Mapping[int, Whereabouts]) -> list[int]:
    """Behind a late rank, its neighbours fall one exchange behind, theirs the next, and so on."""
    return [rank for rank in late if not (rank in said and said[rank].is_exchanging)] or late


def stray_face(engine: Engine, informant: Informant) -> Cause | None:
    """The cause, if a neighbour is in a halo exchange that this rank will never join.

    Ranks further away may be any number of calls ahead, so the group cannot go on.
    """
    if (stray := engine.stray_face()) is None:
        return None
    peer, number = stray
    own = informant.collective(number)
    is_exchange = own is not None and own.call == str(Kind.FILL_HALO)
    theirs = "another call, or fill_halo on another grid" if is_exchange else "fill_halo"
    made = f"{own.call}({own.arguments})" if own else "another"
    text = (
        f"ranks differ in call #{number}: rank {peer} made {theirs}, and rank {engine.rank} {made}"
    )
    remedy = "Look for an exchange that some ranks skip or repeat"
    return Cause(text, remedy, tuple(sorted((peer, engine.rank))), is_mismatch=True)


def _place(innermost: FrameType) -> str:
    """The program's own line, and the library function that it is inside, if any."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    stack = [
        (frame.f_code, line)
        for frame, line in traceback.walk_stack(innermost)
        if not frame.f_code.co_filename.startswith(_PACKAGE)
    ]
    own = (at for at in stack if not at[0].co_filename.startswith((*libraries, "<frozen")))
    if not stack:
        return ""
    code, line = next(own, stack[0])
    place = f"{code.co_filename}:{line} in {code.co_name}"
    if text := linecache.getline(code.co_filename, line).strip():
        place += f": {shorten(text)}"
    if (inner := stack[0][0]) is not code:
        place += f" (inside {inner.co_name} of {os.path.basename(inner.co_filename)})"
    return place


def summarise(said: Mapping[int, Whereabouts | None], late: Collection[int]) -> str:
    """One line for all the ranks that say the same, the late ones first. None is silence."""
    speakers: defaultdict[str, list[int]] = defaultdict(list)
    for rank in sorted(said, key=lambda rank: (rank not in late, rank)):
        if (answer := said[rank]) is None:
            speakers[_SILENT].append(rank)
        else:
            is_shown = rank in late and answer.place
            speakers[answer.last_call + (f"\n    at {answer.place}" if is_shown else "")].append(
                rank
            )
    lines = [f"\n  {name_ranks(ranks)}: {text}" for text, ranks in speakers.items()]
    if len(lines) > _MOST_LINES:
        rest = sum(len(ranks) for ranks in list(speakers.values())[_MOST_LINES:])
        lines[_MOST_LINES:] = [f"\n  and {rest} more"]
    return "".join(lines)

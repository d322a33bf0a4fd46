"""The deadline of ranks that build a group or a communicator, and which of them never came.

They ask on the parent group's side channel, and only once the deadline has passed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mpicoll._clock import awake
from mpicoll._faults.cause import Cause
from mpicoll._faults.group_state import GroupState
from mpicoll._faults.late_ranks import Whereabouts, summarise
from mpicoll.errors import name_ranks

_LOOK_SECONDS = 0.05
_ANSWER_SECONDS = 0.75
# A member that has the new group already may break the old one, and this rank then still finishes.
_FINISH_SECONDS = 1.5


class Attendance:
    """Within `with`, this rank answers that it is there."""

    def __init__(self, parent: GroupState, members: Sequence[int]) -> None:
        self._parent, self._control, self._members = parent, parent.control, tuple(sorted(members))
        self._look_at, self._ask_at = (
            awake() + _LOOK_SECONDS,
            awake() + (parent.timeout or math.inf),
        )
        self._give_up_at, self._has_asked = math.inf, False
        self._absent: dict[int, Whereabouts | None] = dict.fromkeys(self._members)
        del self._absent[self._control.rank]

    def __enter__(self) -> None:
        self._control.building = self._members

    def __exit__(self, *_: object) -> None:
        self._control.building = ()

    def is_hopeless(self) -> bool:
        """To be polled while the build waits."""
        if (now := awake()) < self._look_at:
            return False
        self._look_at = now + _LOOK_SECONDS
        self._parent.heed_goodbyes()
        if self._parent.ended or not self._control.roster.dead().isdisjoint(self._members):
            self._give_up_at = min(self._give_up_at, now + _FINISH_SECONDS)
        elif now > self._ask_at:
            with self._parent.lock:
                self._call_the_roll(now)
        return now > self._give_up_at

    def _call_the_roll(self, now: float) -> None:
        if not self._has_asked:
            self._has_asked, self._give_up_at = True, now + _ANSWER_SECONDS
            self._control.ask(0)
        key, answers = hash(self._members), self._control.answers[0]
        for peer, answer in answers.items():
            if answer.joining == key:
                self._absent.pop(peer, None)
            elif peer in self._absent:
                self._absent[peer] = answer.whereabouts
        # With none absent, the build may yet finish.
        if self._absent and all(p in answers and not answers[p].is_bare for p in self._absent):
            self._give_up_at = -math.inf

    def cause(self, call: str) -> Cause:
        """Once it is hopeless, and nothing else has broken the parent."""
        absent = tuple(self._absent)
        if not absent:
            text = f"no rank is missing, but they did not finish {call} in time"
            return Cause(text, "Check the network, or raise group.timeout", (), is_timeout=True)
        text = f"{name_ranks(absent)} did not take part in {call} in time"
        details = summarise(self._absent, absent)
        return Cause(text, "Every member has to ask for it", absent, True, details)

"""Logs the messages that a rank has left a healthy group without receiving."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from mpicoll._engine._native import LAST_TAG, Engine
from mpicoll._faults.goodbyes import Goodbye
from mpicoll.errors import logger

_MOST_NAMED = 8


class Unreceived:
    """Those that have arrived show at once, and the rest in their senders' goodbyes."""

    def __init__(self, group: str, engine: Engine) -> None:
        self._group, self._engine = group, engine
        self._logged: Counter[tuple[int, int]] = Counter()

    def report(self, goodbyes: Iterable[Goodbye], *, with_arrived: bool = False) -> None:
        engine = self._engine
        arrived = engine.unreceived() if with_arrived else ()
        left = Counter({(sender, tag): count for sender, tag, count in arrived})
        for goodbye in goodbyes:
            if goodbye.cause is None:
                for tag, sent in goodbye.book_of(engine.rank).sent.items():
                    left[goodbye.rank, tag] = sent - engine.counts(goodbye.rank, tag)[1]
        # Later tags are the library's own, whose calls have raised already.
        news = [(key, n) for key, n in sorted((left - self._logged).items()) if key[1] <= LAST_TAG]
        if not news:
            return
        self._logged.update(dict(news))
        named = [f"{count} from rank {sender} with tag {tag}" for (sender, tag), count in news]
        if rest := sum(count for _, count in news[_MOST_NAMED:]):
            named[_MOST_NAMED:] = [f"and {rest} more"]
        logger.error(
            "mpicoll: rank %d left group %r with messages that it never received: %s. Look for a "
            "missing recv, or one with another source or tag.",
            *(engine.rank, self._group, ", ".join(named)),
        )

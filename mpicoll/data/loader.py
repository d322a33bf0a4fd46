"""Runs a pipeline on the ranks and their workers, epoch after epoch."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice
from types import TracebackType
from typing import Any, TextIO

from mpicoll import ErrorSwallowing, Group, Managed
from mpicoll._settings import checked_count
from mpicoll.data.agreement import Agreement, require_group
from mpicoll.data.epoch import Epoch
from mpicoll.data.peers import Peers
from mpicoll.data.plan import Plan
from mpicoll.data.stages import Stage
from mpicoll.data.state import VERSION, Place
from mpicoll.data.topology import Topology
from mpicoll.errors import logger


class Loader:
    """Each `for` loop over it is one epoch. All ranks of the group make it, and start each epoch.

    Args:
        pipe: The last stage of the pipeline.
        group: The ranks that share the data. In a job of several, a pipeline that splits needs
            one; `Dummy()` says that this process is alone.
        workers: Processes that each rank forks for an epoch. With 0, all runs in the rank.
        seed: Fixes the order of every epoch. With None, rank 0 draws one.
        prefetch: How many items a worker may have ready. It stops sooner if they are large.
    """

    def __init__(
        self,
        pipe: Stage,
        *,
        group: Group | None = None,
        workers: int = 0,
        seed: int | None = None,
        prefetch: int = 32,
    ) -> None:
        if group is not None and not isinstance(group, Group):
            raise TypeError(f"group must be a Group, such as mpicoll.init(), or None: {group!r}")
        if isinstance(group, ErrorSwallowing) and not isinstance(group, Managed):
            raise TypeError("a Loader has to see its calls fail. Pass the group that this wraps")
        workers = checked_count(workers, "workers", 0)
        seed = None if seed is None else checked_count(seed, "seed", 0)
        if seed is not None and seed >= 2**64:
            raise ValueError(f"seed must be below 2**64; got {seed}")
        self._prefetch = checked_count(prefetch, "prefetch")
        rank, ranks = (0, 1) if group is None else (group.rank, group.size)
        plan = Plan(Topology(pipe), rank, ranks, workers)
        if group is None:
            require_group(plan)
        self._is_loaded = self._is_begun = self._is_closed = False
        self._current: Epoch | None = None
        self._peers = Peers(group)
        self._if_dropped = weakref.finalize(self, self._peers.retire)
        self._agreement = Agreement(plan, self._peers, seed)
        self._plan, self._identity = self._agreement.plan, self._agreement.identity
        self._place, self._position = Place(self._agreement.seed, 0), 0
        self._peers.connect(self._plan)
        for warning in self._plan.warnings() if rank == 0 else ():
            logger.warning("mpicoll: Loader: %s", warning)

    def __len__(self) -> int:
        """How many items this rank gets in a whole epoch. It involves no other rank."""
        plan = self._plan
        if plan.is_counted:
            return plan.indexing.length(plan.rank, self._agreement.heads)
        if (length := plan.streamed_length()) is None:
            raise TypeError(
                "this Loader has no len(). That needs an indexable source, and no filter, "
                "flat_map or stage of your own"
            )
        return length

    def __bool__(self) -> bool:
        return True

    @property
    def seed(self) -> int:
        """The seed that was given, drawn or loaded."""
        return self._place.seed

    @property
    def epoch(self) -> int:
        """The number of the epoch in progress, from 0. It rises when one reaches its end."""
        return self._place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop run that epoch from its beginning, unless a state that was just
        loaded lies in it: many programs set the epoch before every loop."""
        self._check_open()
        epoch = checked_count(epoch, "epoch", 0)
        if not (self._is_loaded and epoch == self.epoch):
            self._move_to(Place(self.seed, epoch))
            self._is_loaded = False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last item delivered, as JSON data. It involves no other rank."""
        return self._identity.save(self._here())

    def _here(self) -> Place:
        place, position = self._place, self._position
        seen = self._current.seen(position) if self._current and self._is_begun else place.seen
        return place._replace(position=position, seen=seen)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next loop go on from a saved place. A state that is refused changes nothing.

        A list of all ranks' states serves too, which a pipeline without `fullsync` needs to go on
        with another number of ranks.
        """
        self._move_to(self._identity.load(state, self._plan.rank))
        self._is_loaded = True

    def _move_to(self, place: Place) -> None:
        self._check_open()
        self._stop()
        self._place, self._position, self._is_begun = place, place.position, False

    def explain(self, file: TextIO | None = None) -> None:
        """Prints each stage with its inputs and where it runs."""
        (file or sys.stdout).write(self._plan.explain())

    def __iter__(self) -> Iterator[Any]:
        self._check_open()
        self._stop()
        own = Place(self.seed, self.epoch + 1) if self._is_begun else self._place
        own, active = self._agreement.start(own, self._is_loaded)
        is_empty = own.epoch != active[0].epoch  # this rank had finished it when it saved
        place = active[0]._replace(position=0, seen={}) if is_empty else own
        plan = self._plan if place.order == VERSION else self._plan.but(is_old=True)
        skipped = place.position if plan.is_counted else 0
        if plan.indexing.is_dealt:  # one reader serves all ranks
            skipped = min(other.position for other in active)
            place = place._replace(position=max(place.position, skipped))
        self._place, self._position = own, own.position
        self._is_begun, self._is_loaded = not is_empty, False
        self._current = Epoch(plan, self._peers, place, skipped, self._prefetch)
        items = self._deliver(self._current, place, is_empty)
        next(items)  # into its `try`, so that dropping it ends the workers
        return items

    def _deliver(self, epoch: Epoch, place: Place, is_empty: bool) -> Generator[Any, None, None]:
        try:
            items = epoch.start(is_empty)
            yield None
            _check_current(epoch)
            wanted = 0 if is_empty else epoch.replayed
            missing = wanted - sum(1 for _ in islice(items, wanted))
            _check_current(epoch)
            if missing > 0:
                raise ValueError(
                    f"the state was saved after {place.position} items, but the epoch now has only "
                    f"{place.position - missing}. The data has changed; start a new epoch "
                    "with set_epoch"
                )
            compare_at = place.position + 1
            for item in items:
                if epoch.is_stopped:  # by a signal handler or a thread, which cut this item short
                    break
                if self._position + 1 == compare_at:
                    epoch.compare(compare_at)
                    compare_at += compare_at - place.position
                self._position += 1
                yield item
                if epoch.is_stopped:
                    break
            _check_current(epoch)
            epoch.finish()
        except GeneratorExit:
            epoch.abandon()
            raise
        except BaseException as error:
            epoch.stop(error)
            raise
        self._current = None
        self._place, self._position, self._is_begun = Place(place.seed, place.epoch + 1), 0, False

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the loader is closed. Use it inside its `with` block")

    def _stop(self, error: BaseException | None = None) -> None:
        if self._current is not None:
            self._place = self._here()
            self._current.stop(error)
            self._current = None

    def close(self) -> None:
        """Ends the workers and leaves the loader's groups. Idempotent.

        With `dispatch`, rank 0 first deals the rest to the ranks that are still in their loop.
        """
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                self._stop(error)
            finally:
                self._if_dropped.detach()
                self._peers.close(error)

    def __enter__(self) -> Loader:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(None if isinstance(error, SystemExit) and not error.code else error)


def _check_current(epoch: Epoch) -> None:
    if epoch.is_stopped:
        raise RuntimeError(
            "this loop's epoch is over: its loader was closed, moved or looped over again. Give "
            "loops that run at once a Loader each"
        )

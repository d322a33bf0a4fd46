"""Runs a pipeline on the ranks and their workers, epoch after epoch."""

from __future__ import annotations

import secrets
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from types import TracebackType
from typing import Any, TextIO

from mpicoll._groups.wrappers.error_swallowing import ErrorSwallowing
from mpicoll._groups.wrappers.managed import Managed
from mpicoll._settings import checked_count
from mpicoll.data.epoch import Epoch
from mpicoll.data.peers import Peers, require_same, variants
from mpicoll.data.plan import Plan
from mpicoll.data.stages import Shuffle, Stage
from mpicoll.data.state import Identity, Place, digest, lambdas_digest, sources_digest
from mpicoll.errors import logger, name_ranks
from mpicoll.group import Group


class Loader:
    """Each `for` loop over it is one epoch. All ranks of the group make it, and start each epoch.

    Args:
        pipe: The last stage of the pipeline.
        group: The ranks that share the data. With None, this process is alone and needs no MPI.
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
        self._plan = Plan(pipe, rank, ranks, workers)
        self._epoch = self._position = 0
        self._is_loaded = self._is_begun = self._is_closed = False
        self._current: Epoch | None = None
        self._peers = Peers(group)
        self._if_dropped = weakref.finalize(self, self._peers.retire)
        self._seed, self._identity = self._introduce(seed)
        self._peers.connect(self._plan)
        if rank == 0 and (warning := self._plan.repetition()):
            logger.warning("mpicoll: Loader: %s", warning)

    def _introduce(self, seed: int | None) -> tuple[int, Identity]:
        plan = self._plan
        stages = plan.topology.stages
        before_shard = plan.topology.upstream(plan.rank_shards) - plan.in_reader
        shuffles = [(n, stages[n].describe()) for n in before_shard if type(stages[n]) is Shuffle]
        is_dealt = plan.dealt is not None
        everyone = self._peers.exchange(
            {
                "pipeline": f"{len(plan.fullsyncs)} fullsync, {int(is_dealt)} dispatch",
                "workers": plan.span if plan.rank_shards or is_dealt else 1,
                "seed": seed,
                "drawn": secrets.randbits(53),  # exact in any reader of JSON
                "sources": sources_digest(plan.sources(range(len(stages)))),
                "sharded": digest([sources_digest(plan.sources(before_shard)), sorted(shuffles)]),
            }
        )
        require_same(everyone, "pipeline", "Build the same pipeline on every rank")
        require_same(everyone, "workers", "Pass the same number on every rank")
        require_same(everyone, "seed", "Pass the same seed: the loader varies it by rank itself")
        if plan.rank == 0 and len(found := variants(everyone, "sharded")) > 1:
            logger.warning(
                "mpicoll: Loader: what comes before shard() differs on %s, so items are lost or "
                "repeated. Give all ranks the same items in the same order, or use "
                "shard(across='workers')",
                name_ranks(rank for _, ranks in found[1:] for rank in ranks),
            )
        identity = Identity(
            plan.ranks,
            None if plan.is_lockstep else plan.rank,
            plan.workers,
            [stage.describe() for stage in stages],
            digest([facts["sources"] for facts in everyone]),
            lambdas_digest(stages),
        )
        return everyone[0]["drawn"] if seed is None else seed, identity

    @property
    def seed(self) -> int:
        """The seed that was given, drawn or loaded."""
        return self._seed

    @property
    def epoch(self) -> int:
        """The number of the epoch in progress, from 0. It rises when one reaches its end."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop run that epoch from its beginning, unless a state that was just
        loaded lies in it: many programs set the epoch before every loop."""
        self._check_open()
        epoch = checked_count(epoch, "epoch", 0)
        if not (self._is_loaded and epoch == self._epoch):
            self._move_to(Place(self._seed, epoch, 0))
            self._is_loaded = False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last item delivered, as JSON data. It involves no other rank."""
        return self._identity.save(Place(self._seed, self._epoch, self._position))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a saved place. A state that is refused changes nothing."""
        self._move_to(self._identity.load(state))
        self._is_loaded = True

    def _move_to(self, place: Place) -> None:
        self._check_open()
        self._stop()
        self._seed, self._epoch, self._position = place
        self._is_begun = False

    def explain(self, file: TextIO | None = None) -> None:
        """Prints each stage with its inputs and where it runs."""
        (file or sys.stdout).write(self._plan.explain())

    def __iter__(self) -> Iterator[Any]:
        self._check_open()
        self._stop()
        place, is_empty = self._agree_on_place()
        self._epoch, self._position = place.epoch + is_empty, place.position
        self._is_begun, self._is_loaded = not is_empty, False
        self._current = Epoch(self._plan, self._peers, place, self._prefetch)
        items = self._deliver(self._current, place, is_empty)
        next(items)  # into its `try`, so that dropping it ends the workers
        return items

    def _agree_on_place(self) -> tuple[Place, bool]:
        """Where the loop starts, and whether this rank had finished that epoch when it saved."""
        epoch, position = (self._epoch + 1, 0) if self._is_begun else (self._epoch, self._position)
        everyone = self._peers.exchange(
            {"seed": self._seed, "epoch": epoch, "position": position, "loaded": self._is_loaded}
        )
        remedy = "Start each epoch on every rank, and load states that were saved together"
        require_same(everyone, "seed", remedy)
        first = min(facts["epoch"] for facts in everyone)
        is_uneven_end = not self._plan.fullsyncs and all(
            facts["loaded"]
            and (facts["epoch"] == first or (facts["epoch"], facts["position"]) == (first + 1, 0))
            for facts in everyone
        )
        if not is_uneven_end:
            require_same(everyone, "epoch", remedy)
        if any(facts["position"] for facts in everyone):  # a rank that starts afresh repeats items
            remedy += ". On a rank that had finished the epoch, set_epoch discards the state"
            require_same(everyone, "loaded", remedy)
        if self._plan.is_lockstep:
            require_same(everyone, "position", remedy)
        return Place(self._seed, first, position), epoch != first

    def _deliver(self, epoch: Epoch, place: Place, is_empty: bool) -> Generator[Any, None, None]:
        try:
            items = epoch.start(is_empty)
            yield None
            _check_current(epoch)
            replayed = sum(1 for _ in islice(items, place.position))
            _check_current(epoch)
            if replayed < place.position:
                raise ValueError(
                    f"the state was saved after {place.position} items, but the epoch now has only "
                    f"{replayed}. The data has changed; start a new epoch with set_epoch"
                )
            for item in items:
                if epoch.is_stopped:  # by a signal handler or a thread, which cut this item short
                    break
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
        self._epoch, self._position, self._is_begun = place.epoch + 1, 0, False

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the loader is closed. Use it inside its `with` block")

    def _stop(self, error: BaseException | None = None) -> None:
        if self._current is not None:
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

"""A group that runs in steps, and goes on without the ranks that it loses.

A rank votes for a step by entering a barrier, and against it by breaking the group. So a rank that
gets through the barrier knows that all were for it. One that does not cannot know whether another
did, and asks: the survivors shrink, which also gives each the furthest milestone that any passed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mpicoll._calls import names
from mpicoll._calls.recipe import Recipe
from mpicoll._engine._native import stage_receives
from mpicoll._groups.wrappers.error_swallowing import ErrorSwallowing
from mpicoll._settings import checked_count
from mpicoll.errors import CollectiveError, MismatchError, logger, name_call, name_ranks, quote
from mpicoll.group import Group
from mpicoll.work import Work

_VOTE_LABEL = "should_commit"


class Managed(ErrorSwallowing):
    """`begin_step()`, any calls, `should_commit()`; and only then apply the step's results.

    Calls in a failed step raise nothing, and return `out` or None. Between steps they raise.

    Args:
        group: It is this object's from now on: a failed step breaks it.
        min_size: With fewer ranks left, `begin_step` raises.
        state_dict: Returns this rank's state, as anything that pickles.
        load_state_dict: Takes the most advanced rank's, in the first `begin_step`.
        max_retries: How often in a row a step may fail with no rank lost, before `begin_step`
            raises. It keeps a mistake in the program from being redone for ever.
    """

    def __init__(
        self,
        group: Group,
        *,
        min_size: int = 1,
        state_dict: Callable[[], Any] | None = None,
        load_state_dict: Callable[[Any], object] | None = None,
        max_retries: int | None = 10,
    ) -> None:
        self._min_size = checked_count(min_size, "min_size", 1)
        if max_retries is not None:
            max_retries = checked_count(max_retries, "max_retries", 0)
        if (state_dict, load_state_dict) != (None, None) and not (
            callable(state_dict) and callable(load_state_dict)
        ):
            raise TypeError("state_dict and load_state_dict must both be functions, or both None")
        self._max_retries, self._save, self._load = max_retries, state_dict, load_state_dict
        self._step = self._retries = 0
        self._is_in_step = self._swallows = self._is_in_sync = False
        self._last_failure: tuple[int, int] | None = None
        self._successor: Group | None = None
        super().__init__(group)
        stage_receives()  # a step that is redone reuses its buffers

    @property
    def step(self) -> int:
        """How many steps are committed. Set it to a checkpoint's before the first `begin_step`."""
        return self._step

    @step.setter
    def step(self, number: int) -> None:
        self._step = checked_count(number, "step", 0)

    def begin_step(self) -> None:
        """Starts step `step`, with the ranks that are left: `rank` and `size` change here."""
        if self._is_in_step:
            raise RuntimeError("begin_step was called twice. End each step with should_commit()")
        self._take_up_successor()
        while not self._is_in_sync:
            self._synchronise()
            self._is_in_sync = self._vote()
            self._take_up_successor()
        self._is_in_step = self._swallows = True

    def should_commit(self) -> bool:
        """Ends the step, with the same answer on every survivor. If False, redo the step."""
        if not self._is_in_step:
            raise RuntimeError("should_commit was called outside a step. Call begin_step() first")
        self._is_in_step = False
        is_committed = self._vote()
        self._step += is_committed
        return is_committed

    def _vote(self) -> bool:
        group = self._first
        milestone = group._milestone + 1
        self._finish_pending()
        if self.error is None:
            label, group.label = group.label, _VOTE_LABEL
            try:
                group.barrier()
            except CollectiveError as error:
                self.report_error(error)
            finally:
                group.label = label
        if self.error is None:
            group._milestone = milestone
        else:
            self._successor = self._shrink_after(self.error)
        self._swallows = (self._successor or group)._milestone < milestone
        return not self._swallows

    def _shrink_level(self) -> Group:
        """Every survivor redoes the whole step, so none is ahead."""
        successor = self._first._shrink()
        successor._is_ahead = False
        names.hand_over(self._first, successor)
        return successor

    def _shrink_after(self, error: Exception) -> Group:
        successor = self._shrink_level()
        # Counted by what the survivors agreed on, so that all give up at the same step.
        failure = successor._milestone, successor.size
        self._retries = self._retries + 1 if failure == self._last_failure else 1
        self._last_failure = failure
        if successor.rank == 0:
            lost = set(self.world_ranks) - set(successor.world_ranks)
            logger.warning(
                "mpicoll: group %r goes on %s after %s",
                self.name,
                f"without the job's {name_ranks(lost)}" if lost else "with all its ranks",
                quote(error),
            )
        if successor.size < self.size:
            self._retries = 0
        return successor

    def _take_up_successor(self) -> None:
        context, error, left = name_call("begin_step", self.name), self.error, self._successor
        if (left or self).size < self._min_size:
            staying = (left or self).world_ranks
            raise CollectiveError(
                f"{context}: it has {len(staying)} ranks, and min_size is {self._min_size}. "
                "Restart the job with more, or lower min_size.",
                (rank for rank, known in enumerate(self.world_ranks) if known not in staying),
            ) from error
        if self._max_retries is not None and self._retries > self._max_retries:
            raise CollectiveError(
                f"{context}: step {self._step} has failed {self._retries} times with no rank lost, "
                f"so redoing it will not help. Raise max_retries, or fix this: {error}",
                getattr(error, "ranks", ()),
            ) from error
        if left is not None:
            left.timeout, left.label = self.timeout, self.label
            self._first.close()
            self.configure(left)

    def configure(self, group: Group) -> None:
        super().configure(group)
        self._successor = None

    def _synchronise(self) -> None:
        """Taking a state twice does no harm, so this is simply redone if it fails."""
        self._swallows = True
        steps = self.allgather_object(self._step)
        if self.error is not None:
            return
        furthest = max(steps)
        donor = steps.index(furthest)
        if self._save is None or self._load is None:
            if behind := [rank for rank, step in enumerate(steps) if step != furthest]:
                raise MismatchError(
                    f"{name_call('begin_step', self.name)}: rank {donor} is at step {furthest}, "
                    f"but not {name_ranks(behind)}. Give Managed the two state callbacks.",
                    behind,
                )
            return
        try:
            state = self.broadcast_object(self._save() if self.rank == donor else None, root=donor)
            if self.error is None and self.rank != donor:
                self._load(state)
                self._step = furthest
        except Exception as error:
            self._leave(error)
            raise

    def _on_first_error(self, error: Exception) -> None:
        # This rank skips the step's other calls, so no peer may be left waiting in them.
        self._first._leave(error)

    def _run(self, *call: Any) -> Any:
        return super()._run(*call) if self._swallows else self._first._run(*call)

    def _submit(self, *call: Any) -> Work:
        return super()._submit(*call) if self._swallows else self._first._submit(*call)

    def _derive(self, recipe: Recipe) -> Group | None:
        return super()._derive(recipe) if self._swallows else self._first._derive(recipe)

    def _wrap(self, children: Sequence[Group]) -> Group:
        """A derived group has no steps, and keeps the members that it starts with."""
        return children[0]

    def _shrink(self) -> Group:
        successor = Managed(
            self._successor or self._shrink_level(),
            min_size=self._min_size,
            state_dict=self._save,
            load_state_dict=self._load,
            max_retries=self._max_retries,
        )
        successor.step, self._successor = self._step, None
        return successor

    def close(self) -> None:
        if self._successor is not None:
            self._successor.close()
        super().close()

    def _leave(self, error: BaseException) -> None:
        if self._successor is not None:
            self._successor._leave(error)
        super()._leave(error)

    def abort(self) -> None:
        if self._successor is not None:
            self._successor.abort()
        super().abort()

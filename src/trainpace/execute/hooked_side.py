"""One side of a round whose hooks wait for their turn: how far it may go, and what a turn took.

All its ranks wait after the same step. Only then is its process tree stopped, so that no loader
runs ahead and no collective is cut in two.
"""

import bisect
import select
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainpace.execute.hooked import HookedProcess
from trainpace.execute.running import LocalJob
from trainpace.execute.turns import Trouble
from trainpace.model.run import StepScale
from trainpace.model.units import format_duration
from trainpace.stats.turn_times import (
    Turn,
    waited_for_own_work,
)

# All of these are choices.
_AHEAD = 0.15  # seconds of steps that an opening is allowed beyond those that it has made
_LONGEST_TURN = 60.0  # seconds with no step, and at least
_LONGEST_STEPS = 5  # this many times the longest step so far
_READ_EVERY = 0.05  # seconds; reading lines as they come would take a processor from the turn
_MUCH_OUTPUT = 4096  # bytes between two reads, which might soon fill the terminal's buffer


@dataclass(frozen=True)
class _Progress:
    updates: int
    at: float


class HookedSide:
    """A job that goes only as far as it is allowed to."""

    def __init__(self, job: LocalJob, scale: StepScale | None = None) -> None:
        assert job.processes.hooks
        self.job, self.name = job, job.job.side
        self.scale = scale or StepScale()
        self.heap: tuple[str, ...] = ()  # what its hooks are to do to the heap
        self.turns: list[Turn] = []
        self._hooks = job.processes.hooks
        self._limit = self._turn_began = 1  # in updates
        self._is_talkative = False
        self._used_before = self._used = 0.0  # processor seconds before its turns, and when sampled
        self._sampled_turns = 0

    @property
    def step(self) -> int:
        """That it has been allowed to reach."""
        return self.scale.step_at(self._limit)

    @property
    def trainers(self) -> list[HookedProcess]:
        return [process for process in self.job.steps.processes if process.is_open]

    @property
    def is_waiting(self) -> bool:
        trainers = self.trainers
        return bool(trainers) and all(p.used and p.updates >= self._limit for p in trainers)

    def allow(self, updates: int, is_timed: bool = False) -> None:
        self._limit = max(updates, self._limit)
        self.job.processes.resume()
        self._hooks.allow(self._limit, is_timed, self.heap)

    def keep_ahead(self) -> None:
        """Allow it a little more, before it has to wait."""
        if trainers := [process for process in self.trainers if process.updates]:
            front = max(trainers, key=lambda process: process.updates)
            # Steps that end together, or are only being queued, say nothing of its pace.
            now = self.job.processes.now()
            recent = front.updates - bisect.bisect(front.ends, now - _AHEAD)
            margin = max(recent + recent // 2, 2)
            if 2 * (self._limit - front.updates) <= margin:
                self.allow(front.updates + margin)

    def pause(self) -> None:
        """Once it waits, or has ended. One call of Keras's may have made several steps."""
        self.job.processes.pause()
        self._limit = max(self._limit, min((p.updates for p in self.trainers), default=0))

    def release(self) -> None:
        self.job.processes.resume()
        self._hooks.allow(None)

    def sources(self) -> list[int]:
        is_all = self._is_talkative or not self.trainers
        return self.job.processes.sources(with_hooks=True) if is_all else self._hooks.sources()

    def poll(self) -> None:
        before = self.job.output_bytes
        self.job.poll(0)
        self._is_talkative |= self.job.output_bytes - before > _MUCH_OUTPUT and bool(self.turns)

    def take_turn(self, step: int, is_timed: bool) -> None:
        take_turn([self], step, is_timed)

    def begin_turn(self, step: int, is_timed: bool) -> bool:
        """False if it is there already, or has ended."""
        self._turn_began = self._limit
        if self.scale.updates_for(step) <= self._limit or self.job.is_over:
            return False
        self.allow(self.scale.updates_for(step), is_timed)
        return True

    def note_turn(self) -> None:
        """Once it is paused. A turn in which it ended is not timed."""
        if self.is_waiting:
            first, last, trainers = self._turn_began, self._limit, self.trainers
            seconds, used = [sum(p.seconds[first:last]) for p in trainers], trainers[0].used
            assert used
            lost, waited = used.lost_and_waited(seconds[0])
            self.turns.append(Turn(first, last, max(seconds), lost, waited, used.sleeps > 0))

    def forget_turns(self) -> None:
        self.turns = []
        self._used_before = self._used = self.job.processes.processor_seconds()

    def sample(self) -> None:
        """Its memory and its use of processors, which cannot be asked once it has ended."""
        self.job.processes.sample()
        self._used, self._sampled_turns = self.job.processes.processor_seconds(), len(self.turns)

    def has_waited_for_own_work(self) -> bool:
        turns = self.turns[: self._sampled_turns]
        return waited_for_own_work(turns, self._used - self._used_before)

    def require_progress(self, since: _Progress | None) -> _Progress | None:
        """Raise if it will not come to wait. Gives when it last made a step."""
        steps, now = self.job.steps, self.job.processes.now()
        updates = sum(process.updates for process in steps.processes)
        if any(process.fault for process in steps.processes):
            raise Trouble(f"a step hook failed in {self.name}")
        if not updates:
            return None
        if since is None or updates != since.updates:
            return _Progress(updates, now)
        if now - since.at > _LONGEST_TURN:
            longest = np.nanmax([0.0, *steps.processes[0].seconds])
            if now - since.at > _LONGEST_STEPS * longest:
                raise Trouble(f"{self.name} made no step for {format_duration(now - since.at)}")
        return since


def take_turn(sides: Sequence[HookedSide], step: int, is_timed: bool) -> None:
    """Run them all at once, up to that step or to their end. They are paused afterwards."""
    going = [side for side in sides if side.begin_turn(step, is_timed)]
    wait_for(going)
    for side in going if is_timed else ():
        side.note_turn()


def wait_for(sides: Sequence[HookedSide]) -> None:
    """Until each has gone as far as it may, and is paused, or has ended."""
    going: dict[HookedSide, _Progress | None] = dict.fromkeys(sides)
    while True:
        for side in list(going):
            if side.is_waiting or side.job.is_over:
                side.pause()
                del going[side]
        if not going:
            return
        is_quiet = not select.select(
            [s for side in going for s in side.sources()], [], [], _READ_EVERY
        )[0]
        for side, since in going.items():
            side.poll()
            if is_quiet or side.job.processes.now() - (since.at if since else 0) > _LONGEST_TURN:
                going[side] = side.require_progress(since)

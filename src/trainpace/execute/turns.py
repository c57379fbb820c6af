"""Taking turns by the log: all sides are alive, and one at a time prints a few steps.

This is for jobs in which no hook fires. The others take turns in `hooked_turns`.
"""

import contextlib
import random
import select
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainpace.execute import host
from trainpace.execute.gpu import Gpus
from trainpace.execute.job import Job
from trainpace.execute.running import POLL, LocalJob
from trainpace.execute.steadying import NoiseControls
from trainpace.model.metric import STEP_TIME
from trainpace.model.round import (
    LONGEST_PAUSE,
    StepBreakdown,
    TurnPlan,
    TurnRound,
)
from trainpace.model.run import Floats, Ints, Run, Series
from trainpace.model.units import format_duration
from trainpace.stats.summary import steady_mean

_LEAST_TURNS = 2  # with fewer, the sides would only have run one after the other


class Trouble(Exception):
    """The round cannot be trusted, and is given up."""


@dataclass(frozen=True)
class TimedInterval:
    """From one record to the next within a turn, for the thread that trains."""

    after_step: int
    to_step: int
    seconds: float
    lost: float  # to other processes, or to a virtual machine's host
    waited: float
    slept: bool


def take_turns(
    jobs: Sequence[Job], plan: TurnPlan, logs: Path, gpus: Gpus, check: Callable[[], None]
) -> TurnRound:
    """Turns go in the order of `jobs`. `check` may raise, to end the round early."""
    began = time.perf_counter()
    controls = NoiseControls(plan.steadying, jobs[0].seed, [job.case.env for job in jobs])
    interleaver = SignalInterleaver(plan)
    sides: list[LocalJob] = []
    try:
        with contextlib.ExitStack() as stack:
            for job in jobs:
                bounded = replace(job, case=replace(job.case, steps=plan.last_step, hooks=False))
                env = controls.env | controls.heap_env
                side = LocalJob(bounded, logs, gpus, check, env, keeps_sampling=False)
                sides.append(stack.enter_context(side))
                if not plan.start_together or job is jobs[-1]:
                    interleaver.warm_up(sides)
                    _require_all_running(sides)
            for side in sides:
                controls.pin(side.processes.members())
            steal_time = host.StealTime()
            turns = _alternate(sides, interleaver, plan)
            stolen = steal_time.share()
            # One at a time, since a job may save a checkpoint as it stops. A crash shows first.
            runs = {side: _finish(side) for side in sorted(sides, key=lambda s: not s.is_over)}
        for side in sides:
            if len(turns[side]) < min(_LEAST_TURNS, len(sides)):
                raise Trouble(f"{side.job.side} printed too few steps to take turns")
    except Trouble as trouble:
        return TurnRound(time.perf_counter() - began, trouble=str(trouble))

    steps = [side.trace().steps for side in sides]
    tables = _time_tables(steps, [turns[side] for side in sides])
    seconds = time.perf_counter() - began
    # The sides started side by side, so their own clocks add up to more than the round took.
    scale = seconds / sum(run.seconds for run in runs.values())
    timed_runs, breakdowns = [], []
    for side, side_steps, table in zip(sides, steps, tables, strict=True):
        step_time, breakdown = _summarise_times(side_steps, table, plan)
        run = replace(runs[side], schedule="turns", steadying=controls.description)
        metrics = {STEP_TIME: step_time, **run.metrics}
        timed_runs.append(replace(run, metrics=metrics, seconds=run.seconds * scale))
        breakdowns.append(breakdown.with_steal_error(stolen))
    return TurnRound(seconds, tuple(timed_runs), tuple(breakdowns))


def _require_all_running(sides: Sequence[LocalJob]) -> None:
    for side in sides:
        if side.is_over:
            _finish(side)
            raise Trouble(f"{side.job.side} ended before its first turn")


def _alternate(
    sides: Sequence[LocalJob], interleaver: "SignalInterleaver", plan: TurnPlan
) -> dict[LocalJob, list[list[TimedInterval]]]:
    """Each side's turns in which something was timed. All sides cover the same steps in a turn."""
    chance = random.Random(sides[0].job.seed)
    others = len(sides) - 1
    seconds = LONGEST_PAUSE / others if others else sides[0].job.case.timeout
    turns: dict[LocalJob, list[list[TimedInterval]]] = {side: [] for side in sides}
    while not any(side.is_over for side in sides):
        reached = max(map(_step_of, sides))
        if reached + (plan.settle + 1) * plan.record_steps > plan.last_step:
            break
        target = next_target(reached, plan, chance)
        for side in sides:
            if intervals := interleaver.take_turn(side, target, seconds):
                turns[side].append(intervals)
    return turns


def next_target(reached: int, plan: TurnPlan, chance: random.Random) -> int:
    """Random lengths fall in step with nothing. A stall is kept out of the untimed steps."""
    lengths = range(max(plan.records // 2, 1), plan.records + (plan.records + 1) // 2 + 1)
    ends = [reached + (plan.settle + length) * plan.record_steps for length in lengths]
    unsettled = range(1, plan.settle * plan.record_steps + 1)
    clear = [end for end in ends if plan.stalls.isdisjoint(end + step for step in unsettled)]
    return min(chance.choice(clear or ends), plan.last_step)


def _step_of(job: LocalJob) -> int:
    step = job.steps.step
    return -1 if step is None else step


def _finish(side: LocalJob) -> Run:
    run = side.finish(None if side.is_over else "steps", was_paused=True)
    if run.status != "ok":
        raise Trouble(f"{side.job.side} failed under turns ({run.cause})")
    return replace(run, stop=None)  # where the turns end says nothing about the script


class SignalInterleaver:
    """Pauses a job's whole process tree with SIGSTOP, and times its records as they arrive.

    Between calls, all jobs are paused.
    """

    def __init__(self, plan: TurnPlan) -> None:
        self._plan = plan
        self._trainers: dict[LocalJob, int] = {}  # the process whose scheduling is followed
        self._turns: Counter[LocalJob] = Counter()
        self._leaks: Counter[LocalJob] = Counter()

    def warm_up(self, jobs: Sequence[LocalJob]) -> None:
        """Run them up to the first step, where one that is early waits, or until one is over."""
        goals = dict.fromkeys(jobs, self._plan.first_step)
        while any(_step_of(job) < self._plan.first_step for job in jobs):
            for job in jobs:
                if (job.processes.paused_for() or 0.0) > LONGEST_PAUSE:
                    goals[job] = _step_of(job) + 1  # one more record, for its watchdogs
                    job.processes.resume()
            running = [job for job in jobs if job.processes.paused_for() is None]
            select.select([fd for job in running for fd in job.processes.sources()], [], [], POLL)
            for job in running:
                job.poll(0)
                if job.is_over:
                    return
                if _step_of(job) >= goals[job]:
                    job.processes.pause()
        for job, trainer in zip(jobs, self._plan.trainers, strict=False):
            job.processes.pause()
            if members := job.processes.members():
                self._trainers[job] = members[min(trainer, len(members) - 1)].pid

    def take_turn(self, job: LocalJob, target: int, seconds: float) -> list[TimedInterval]:
        """Run it up to step `target`, which it must reach within `seconds`."""
        self._require_silence_in_pause(job)
        processes, steps, trainer = job.processes, job.steps, self._trainers.get(job)
        processes.resume()
        give_up = processes.now() + seconds
        records = steps.records
        settled_at = records + self._plan.settle
        intervals: list[TimedInterval] = []
        before: tuple[int, float, host.ThreadTime] | None = None
        while not job.is_over and (left := give_up - processes.now()) > 0:
            job.poll(left)
            earlier, records = records, steps.records
            if records == earlier:
                continue
            step, at = _step_of(job), processes.now()
            used = host.thread_time(trainer, trainer) if trainer else None
            if before and used and step > before[0]:
                took, spent = at - before[1], used.since(before[2])
                parts = spent.lost_and_waited(took)
                intervals.append(TimedInterval(before[0], step, took, *parts, spent.sleeps > 0))
            before = (step, at, used) if used and records >= settled_at else None
            if step >= target and intervals:
                break
        processes.pause()
        if processes.now() >= give_up and not job.is_over:
            raise Trouble(
                f"{job.job.side} held the machine too long; no side is paused for over "
                f"{format_duration(LONGEST_PAUSE)}"
            )
        self._turns[job] += 1
        return intervals

    def _require_silence_in_pause(self, job: LocalJob) -> None:
        records = job.steps.records
        job.poll(0)
        # A few records may have been on their way when the pause came.
        in_flight = max(3, (self._plan.settle + self._plan.records) // 2)
        self._leaks[job] += (job.steps.records - records) // in_flight
        if self._leaks[job] > 2 + self._turns[job] / 4:
            raise Trouble(
                f"{job.job.side} kept printing while paused, as a container or a remote rank does"
            )


def _time_tables(steps: list[Ints], turns: list[list[list[TimedInterval]]]) -> list[Floats]:
    """Each side's seconds per step, NaN where not timed, in rows: all, lost, waited, unqueued."""
    tables = []
    for side_steps, side_turns in zip(steps, turns, strict=True):
        table = np.full((4, len(side_steps)), np.nan)
        for timed in (interval for turn in side_turns for interval in turn):
            begin, end = np.searchsorted(side_steps, [timed.after_step, timed.to_step], "right")
            # What a thread sleeps for goes on while it queues, so there the queue may cost nothing.
            unqueued = timed.seconds - (0.0 if timed.slept else timed.lost)
            parts = np.array([[timed.seconds], [timed.lost], [timed.waited], [unqueued]])
            table[:, begin:end] = parts / (timed.to_step - timed.after_step)
        tables.append(table)
    shortest = min(map(len, steps))
    if all(np.array_equal(side_steps[:shortest], steps[0][:shortest]) for side_steps in steps):
        # The same steps on every side, so that a stall which they all have counts for all or none.
        untimed = np.isnan(sum(table[0, :shortest] for table in tables))
        for table in tables if not untimed.all() else ():
            table[:, :shortest][:, untimed] = table[:, shortest:] = np.nan
    return tables


def _summarise_times(steps: Ints, table: Floats, plan: TurnPlan) -> tuple[Series, StepBreakdown]:
    is_usual = ~np.isin(steps, list(plan.stalls))

    def series_of(values: Floats) -> Series:
        """Known stalls are always timed and other steps are not, so those get stand-ins.

        Without them, the stalls would weigh more than they do in an unbroken run.
        """
        timed = np.flatnonzero(np.isfinite(values))
        series = Series("s", "lower", steps, values, "clock", warmup=int(timed[0]))
        if not is_usual.all() and is_usual[timed].any():
            filled = values.copy()
            gaps = np.flatnonzero(np.isnan(values[: timed[-1]]) & is_usual[: timed[-1]])
            filled[gaps] = np.nanmean(values[is_usual])
            series = replace(series, recovered=filled)
        return series

    def mean(values: Floats) -> float:
        # With no unit, a part that the kernel's rounding left below zero still counts.
        series = replace(series_of(values), unit="")
        return steady_mean(series, series.warmup, rate=False) or 0.0

    seconds, lost, waited, unqueued = table
    waits = waited[np.isfinite(waited) & is_usual]
    error = float(np.std(waits) / np.sqrt(len(waits))) if len(waits) else 0.0
    judged = unqueued if plan.steadying.unqueued else seconds
    step_time = replace(series_of(judged), value=mean(judged))
    return step_time, StepBreakdown(mean(seconds), mean(lost), mean(waited), error)

"""From the turns that hooks have timed to each side's step time, over the same steps."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainpace.model.metric import (
    DATA_TIME,
    SPEEDS,
    STARTUP_TIME,
    STEP_TIME,
    THROUGHPUT,
    WALL_STEP_TIME,
    declaration,
)
from trainpace.model.round import StepBreakdown, TurnPlan
from trainpace.model.run import Floats, Run, Series, StepScale
from trainpace.stats.summary import NOT_STEADY, find_warmup, steady_mean, throughput_of

# All of these are choices.
_STALL = 1.5  # times the 90th percentile of the timed steps
_BATCHES = 10
# Before the sides share a CPU, they take this many turns by themselves, or fewer for this long.
_TRIAL_TURNS = 12
_LEAST_TRIAL_TURNS = 4
_TRIAL_SECONDS = 2.0
_NOISY = 0.03  # the upper quartile of how far the sides' ratio in a turn is from its median
_LARGE_CHANGE = 1.35
# Sides on one CPU evict each other's data, which costs the one that uses less of the cache more.
# Between bfloat16 and float32 that turned +2% into −3%. So a change of these sizes is checked.
_DOUBTED_IF_SHARED = (0.01, 0.10)
_CHECKS_TO_AGREE = 2  # rounds that do not share: the best of three
_SHARED_TURN_SECONDS = 0.2  # for each side; for a moment at its end, one of them runs alone
_LEAST_SHARED_TURNS = 20  # memory is read once a turn, and its growth needs ten steady readings
_ONE_OFF_COMPILATIONS = 2  # any more recur, and are a part of the speed
_ALIKE = 2.0  # the most by which the sides' times for one differ
_OTHER_WORK = 0.03  # of the turns' time


@dataclass(frozen=True)
class Turn:
    """The timed updates of one turn: those after `after`, up to `last`."""

    after: int
    last: int
    seconds: float  # of the slowest rank
    lost: float  # by the first rank's thread, to other processes or a virtual machine's host
    waited: float
    slept: bool


@dataclass(frozen=True)
class TimedSide:
    """What one side of a round has given."""

    run: Run
    scale: StepScale
    turns: Sequence[Turn]
    seconds: Floats  # of each update of the first rank
    data_time: Series | None
    is_asynchronous: bool
    opening: Run | None  # its first, unpaused steps
    compiled: frozenset[int] = frozenset()  # the updates in which it compiled something


def decide_sharing(plan: TurnPlan, turns: Sequence[Sequence[Turn]]) -> TurnPlan:
    """From each side's turns so far. The plan is unchanged while they are too few.

    A shared machine's speed can change within a step, and only sharing a CPU cancels that. But it
    empties caches, and shortens a wait that spins on the clock. So it is kept for where it is
    needed: noisy turns, and a change that is not large.
    """
    count = min(map(len, turns))
    seconds = np.array([[turn.seconds for turn in side[:count]] for side in turns])
    if count < _TRIAL_TURNS and (count < _LEAST_TRIAL_TURNS or seconds.sum() < _TRIAL_SECONDS):
        return plan
    ratios = np.log(seconds[1:] / seconds[0])
    scatter = np.abs(ratios - np.median(ratios, axis=1, keepdims=True))
    totals = seconds.sum(axis=1)
    if np.quantile(scatter, 0.75) < _NOISY or totals.max() > _LARGE_CHANGE * totals.min():
        return replace(plan, shares_cpu=False)
    records = round(plan.records * _SHARED_TURN_SECONDS / seconds.mean())
    records = min(records, plan.last_step // plan.record_steps // _LEAST_SHARED_TURNS)
    return replace(plan, shares_cpu=True, records=max(records, plan.records))


def sharing_could_explain(change: float) -> bool:
    """Whether a change that was measured on a shared CPU could be of the sharing's making."""
    least, most = _DOUBTED_IF_SHARED
    return least <= abs(change) < most


def has_same_sign(change: float, unshared: Sequence[float]) -> bool | None:
    """By the changes of single rounds that did not share a CPU. None while they are too few."""
    agreeing = sum(other * change > 0 for other in unshared)
    if max(agreeing, len(unshared) - agreeing) < _CHECKS_TO_AGREE:
        return None
    return agreeing >= _CHECKS_TO_AGREE


def waited_for_own_work(turns: Sequence[Turn], processor_seconds: float) -> bool:
    """Whether the thread that trains may have waited for others of its job, whom a shared CPU
    slows down. `processor_seconds` is what the whole job used in these turns."""
    seconds = sum(turn.seconds - turn.lost for turn in turns)
    waited = sum(turn.waited for turn in turns)
    return min(waited, processor_seconds - (seconds - waited)) > _OTHER_WORK * seconds


def timed_runs(
    sides: Sequence[TimedSide], plan: TurnPlan
) -> tuple[tuple[Run, ...], tuple[StepBreakdown, ...]]:
    """A turn counts only if every side has finished it."""
    last = min(side.scale.step_at(side.turns[-1].last) for side in sides)
    sides = [
        replace(
            side, turns=[t for t in side.turns if side.scale.step_at(t.after) < last] or side.turns
        )
        for side in sides
    ]
    for step in _compiling_steps(sides)[:_ONE_OFF_COMPILATIONS]:
        sides = _without_step(sides, step)
    times = [_step_times(side, plan) for side in sides]
    start = max(_steady_from(time) for time in times)
    runs = tuple(
        _with_times(side, _from_step(time, start), plan)
        for side, time in zip(sides, times, strict=True)
    )
    return runs, tuple(step_breakdown(side.turns, side.scale) for side in sides)


def _compiling_steps(sides: Sequence[TimedSide]) -> list[int]:
    """Those in which all sides compiled something, and took about as long, as for a first
    evaluation. That is a part of starting up, and in a few seconds of steps it would dilute any
    change."""
    costs = [
        {
            side.scale.step_at(update + side.scale.updates - 1): side.seconds[update - 1]
            for update in side.compiled
            if side.turns[0].after < update <= side.turns[-1].last
        }
        for side in sides
    ]
    return [
        step
        for step in sorted(set(costs[0]).intersection(*costs))
        if max(cost[step] for cost in costs) <= _ALIKE * min(cost[step] for cost in costs)
    ]


def _without_step(sides: Sequence[TimedSide], step: int) -> list[TimedSide]:
    """Its turn then counts at the mean of the usual steps."""
    kept = []
    for side in sides:
        last = side.scale.updates_for(step)
        seconds = side.seconds.copy()
        seconds[last - side.scale.updates : last] = np.nan
        turns = [turn for turn in side.turns if not turn.after < last <= turn.last]
        kept.append(replace(side, turns=turns, seconds=seconds))
    return kept if all(side.turns for side in kept) else list(sides)


def _step_times(side: TimedSide, plan: TurnPlan) -> Series:
    """NaN before the first turn."""
    first, last = side.turns[0].after, side.turns[-1].last
    own, seconds = side.seconds[:last], np.full(last, np.nan)
    for turn in side.turns:
        # What a thread sleeps for goes on while it queues, so there the queue may cost nothing.
        is_unqueued = plan.shares_cpu or (plan.steadying.unqueued and not turn.slept)
        total = turn.seconds - (turn.lost if is_unqueued else 0.0)
        # An asynchronous step's own time is only that of handing its work to the device.
        shares = (
            np.ones(turn.last - turn.after) if side.is_asynchronous else own[turn.after : turn.last]
        )
        seconds[turn.after : turn.last] = total * shares / shares.sum()
    _fill_settling(seconds[first:], own[first:], side.is_asynchronous)
    basis = side.run.metrics[STEP_TIME].basis if STEP_TIME in side.run.metrics else "hook"
    steps, values = side.scale.steps_of(last), side.scale.per_step(seconds)
    return Series("s", "lower", steps, values, "clock", basis=basis)


def _fill_settling(seconds: Floats, own: Floats, is_asynchronous: bool) -> None:
    """A step just after a pause counts at the mean of the usual ones, unless it is a stall.

    So a rare stall has its true weight, wherever in a turn it falls.
    """
    settling = np.isnan(seconds)
    if settling.any():
        timed = seconds[~settling]
        bound = np.inf if is_asynchronous else _STALL * np.quantile(timed, 0.9)
        usual = timed[timed <= bound].mean()
        seconds[settling] = np.where(own[settling] > bound, own[settling], usual)


def _steady_from(time: Series) -> int:
    """A warm-up may outlast the opening."""
    first = int(np.argmax(np.isfinite(time.values)))
    return int(time.steps[first + find_warmup(time.values[first:]).records])


def _from_step(series: Series, start: int) -> Series:
    warmup = min(int(np.searchsorted(series.steps, start)), len(series.steps) - 1)
    return replace(series, warmup=warmup, value=steady_mean(series, warmup, rate=False))


def _with_times(side: TimedSide, time: Series, plan: TurnPlan) -> Run:
    """In place of the times that the run has from its own clock, which include the handovers."""
    run, timed, opening = side.run, {STEP_TIME: time}, side.opening
    rate, rough = run.metrics.get(THROUGHPUT), run.value(STEP_TIME)
    if rate and rate.value and rough:
        timed[THROUGHPUT] = replace(throughput_of(time, rate.value * rough), basis=rate.basis)
    if side.data_time:
        waits = side.data_time.values[: len(time.values)].copy()
        is_timed = np.zeros(side.turns[-1].last)
        for turn in side.turns:
            is_timed[turn.after : turn.last] = 1
        waits[side.scale.per_step(is_timed) == 0] = np.nan
        data_time = replace(side.data_time, steps=time.steps, values=waits)
        timed[DATA_TIME] = _from_step(data_time, int(time.steps[time.warmup]))
    if opening:
        timed = _timed_by_script(opening) | timed | {STEP_TIME: _with_warmup(time, opening)}
    others = {
        name: series
        for name, series in run.metrics.items()
        if not (kind := declaration(name, series.unit)).is_timed
        and (kind.kind != "size" or plan.samples_memory)
    }
    warnings = tuple(text for text in run.warnings if text != NOT_STEADY)
    return replace(run, metrics={STEP_TIME: time} | timed | others, warnings=warnings)


def _timed_by_script(opening: Run) -> dict[str, Series]:
    """Before the first pause its own timers are right, and so is the time that it took to start."""
    return {
        name: series
        for name, series in opening.metrics.items()
        if name == STARTUP_TIME
        or (
            series.origin == "log"
            and name not in SPEEDS
            and declaration(name, series.unit).is_timed
        )
    }


def _with_warmup(time: Series, opening: Run) -> Series:
    """The opening's steps before it was steady, so that a costlier warm-up can be told."""
    early = opening.metrics.get(WALL_STEP_TIME) or opening.metrics[STEP_TIME]
    if early.origin != "clock":
        return time
    values, places = time.values.copy(), np.searchsorted(time.steps, early.steps[: early.warmup])
    values[places] = early.values[: early.warmup]
    return replace(time, values=values)


def step_breakdown(turns: Sequence[Turn], scale: StepScale) -> StepBreakdown:
    """The error of its waiting is by batch means."""
    table = np.array([(t.last - t.after, t.seconds, t.lost, t.waited) for t in turns])
    table[:, 0] *= scale.steps / scale.updates
    steps, seconds, lost, waited = table.sum(axis=0)
    batches = np.array_split(table, min(_BATCHES, len(table)))
    waits = [batch[:, 3].sum() / batch[:, 0].sum() for batch in batches]
    error = statistics.pstdev(waits) / len(waits) ** 0.5
    return StepBreakdown(float(seconds / steps), float(lost / steps), float(waited / steps), error)

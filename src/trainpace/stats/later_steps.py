"""What the round that ran on shows about the steps that the other rounds did not reach.

One pair of launches proves nothing. So it only says up to which step to measure again, and the
constants here, which are choices, decide no verdict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainpace.model.comparison import Result
from trainpace.model.metric import LOSS, WALL_STEP_TIME
from trainpace.model.round import Round
from trainpace.model.run import Floats, Ints, Run, Series
from trainpace.stats.interleaving import launch_luck
from trainpace.stats.samples import Pair, PairedSamples, samples, samples_of_runs
from trainpace.stats.summary import seconds_per_work, steps_covered

_MOST_OF_IT = 0.8  # the new rounds go just far enough to show this share of the slowdown,
_NOT_MUCH_MORE = 1.25  # and no more than this share;
_PLAIN = 0.3  # or to show a slowdown that a few rounds settle even on a noisy machine
_MARGIN = 1.03  # times that step, so that a stall is not their very last record
_SIGMAS = 3.0
_BATCHES = 10
_PAIRED_ERRORS = 4.0  # from so few batches, an error is itself uncertain
_MIN_LOSSES = 8  # fewer records say too little about how two curves drift apart by chance


@dataclass(frozen=True)
class LaterSteps:
    """What one round showed of the steps past the usual stop."""

    last_step: int  # that both sides reached
    unseen: float | None = None  # a slowdown up to this would have passed for luck
    metric: str | None = None  # that looked worse,
    change: float = 0.0  # by this much over all the steps
    measure_to: int | None = None


def check_later_steps(
    pair: Pair, rounds: Sequence[Round], results: Sequence[Result]
) -> LaterSteps | None:
    """The last of `rounds` ran on, and `results` are from those before it. None if the head
    failed in it, or had no part."""
    if [run.status for run in rounds[-1].runs_of(pair.head)] != ["ok"]:
        return None
    earlier, every = samples(pair, rounds[:-1]), samples(pair, rounds[-1:])
    base, head = every.base_runs[-1], every.head_runs[-1]
    later = LaterSteps(min(base.last_step or 0, head.last_step or 0))
    speed = next((result for result in results if result.speed), None)
    if speed and speed.steps and speed.gate:
        for name in [speed.metric] if earlier.other_work else [speed.metric, WALL_STEP_TIME]:
            if name in base.metrics and name in head.metrics:
                both, in_turns = (base.metrics[name], head.metrics[name]), base.schedule == "turns"
                later = _with_speed(later, name, speed, *both, in_turns)
            if later.measure_to:
                return later
    base, head = (replace(run, status="ok", ran_on=False) for run in (base, head))
    whole = samples_of_runs(earlier.case, [base], [head])
    known = {result.metric: result for result in results}
    for name in whole.metrics:
        result = known.get(name)
        if result and result.steps:
            is_judged = result.gate and result.role in ("focus", "guard") and not result.speed
            is_due = is_judged and later.last_step > result.steps[1]
        else:  # Trainer logs its first loss at step 500
            result, is_due = None, name == LOSS and _loss_is_judged(earlier, base, head)
        if is_due and _is_worse(earlier, whole, name, result):
            change = whole.estimate(name).change or 0.0
            return replace(later, metric=name, change=change, measure_to=later.last_step)
    return later


def _loss_is_judged(earlier: PairedSamples, *runs: Run) -> bool:
    has_curves = all(len(run.metrics[LOSS].values) >= _MIN_LOSSES for run in runs)
    return has_curves and earlier.case.metric(LOSS).gates and not earlier.other_work


def _with_speed(
    later: LaterSteps, name: str, known: Result, base: Series, head: Series, in_turns: bool
) -> LaterSteps:
    """The later steps are held against the earlier ones of the same two launches, which cancels
    the luck that lasts a whole launch."""
    assert known.steps
    first, covered = known.steps
    last = min(base.steps[-1], later.last_step)
    steps = head.steps[(head.steps >= covered) & (head.steps <= last)]
    if len(steps) < 2 or steps[0] <= first:
        return later
    ratios = _elapsed(head, first, steps) / _elapsed(base, first, steps)
    if not np.isfinite(ratios).all():
        return later
    tolerance = known.tolerance or 0.0
    luck = tolerance + _paired_luck(base, head, first, covered) if in_turns else launch_luck(base)
    unseen = max(tolerance, luck, 2 * (base.rounding + head.rounding))
    slowdowns = ratios / ratios[0] / (known.speedup()[0] or 1.0) - 1
    whole = float(slowdowns[-1])
    if ratios[-1] / ratios[0] - 1 <= unseen or whole <= tolerance or ratios[-1] <= 1:
        return replace(later, unseen=min(unseen, later.unseen or unseen))
    enough = max(min(_MOST_OF_IT * whole, _PLAIN), min(whole, 2 * tolerance))
    shows = (slowdowns >= enough) & (slowdowns <= _NOT_MUCH_MORE * whole)
    step = min(int(steps[np.argmax(shows)] * _MARGIN), later.last_step)
    change = 1 / ratios[-1] - 1 if head.better == "higher" else ratios[-1] - 1
    return replace(later, metric=name, change=float(change), measure_to=step)


def _paired_luck(base: Series, head: Series, first: int, last: int) -> float:
    """How far chance may move the ratio of two sides in turns over these steps, by batch means."""
    ends = np.unique(np.linspace(first, last, _BATCHES + 1).astype(np.int64))[1:]
    old, new = (np.diff(_elapsed(series, first, ends), prepend=0.0) for series in (base, head))
    with np.errstate(all="ignore"):
        error = float(np.std(np.log(new / old)) / np.sqrt(len(ends)))
    return _PAIRED_ERRORS * error if error > 0 else 0.0


def _elapsed(series: Series, first: int, steps: Ints) -> Floats:
    """The time from step `first` to each of `steps`."""
    times = seconds_per_work(series)
    good = np.isfinite(times)
    spent = np.cumsum(np.where(good, times, np.median(times[good])) * steps_covered(series))
    elapsed: Floats = np.interp(steps, series.steps, spent) - np.interp(first, series.steps, spent)
    return np.where(elapsed > 0, elapsed, np.nan)


def _is_worse(
    earlier: PairedSamples, whole: PairedSamples, name: str, known: Result | None
) -> bool:
    """Whether the one pair of `whole` launches is worse than the earlier rounds would explain."""
    estimate = whole.estimate(name)
    size = abs(estimate.base) or 1.0
    noise, tolerance = estimate.rounding, earlier.case.metric(name).tolerance_or(None)
    if known:
        before = earlier.estimate(name)
        noise += _SIGMAS * (before.deviation or 0.0) / (1.0 if before.log_scale else size)
        noise, tolerance = noise + max(known.worsening, 0.0), known.tolerance or 0.0
    if name == LOSS:
        noise = max(noise, whole.loss_noise().floor / size)
    sign = -1 if whole.metrics[name].better == "higher" else 1
    return sign * (estimate.head - estimate.base) / size > max(tolerance, noise)

"""What is known of a round's noise apart from the spread of the rounds themselves.

It has two parts. A round in turns shows its own error in its steps. A launch's luck lasts as long
as its process, so it shows only between rounds: it is assumed, or learnt from stored rounds.

The constants are choices unless they say otherwise. benchmarks/error_rates.py measures the result.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trainpace.model.metric import SPEEDS, Kind
from trainpace.model.round import Round, counted
from trainpace.model.run import Floats, Ints, Run, Schedule, Series
from trainpace.stats.interval import RoundNoise, min_rounds_for_sign_test
from trainpace.stats.summary import seconds_per_work

_BATCHES = 10  # few, so that each outlasts the autocorrelation of the steps
_MIN_STEPS = 4
_STALL = 7.0  # median absolute deviations from the usual step; about five standard deviations
# The largest gap that luck is taken to hold open between the sides, as a difference of logarithms.
# This one, 20%, is the most that lets two rounds with an error of 1.5% decide a change of 25%.
_LARGEST_GAP = 0.185
# A neighbour on the same core doubles the time of an ordinary launch.
_LARGEST_GAP_OF_LAUNCHES = math.log(2.2)
_GAP_DEVIATIONS = 3.0  # of stored rounds, which luck is taken to reach too
_USUAL_LUCK = 0.006  # its standard deviation in a round in turns, where none are stored
_USUAL_LUCK_DOF = 6  # the weight of that against stored rounds


@dataclass(frozen=True, eq=False)
class StepTimes:
    """The steps that both sides of a round in turns timed."""

    steps: Ints
    base: Floats
    head: Floats
    _variances: "dict[StepTimes, float]" = field(default_factory=dict)  # by the round before

    @staticmethod
    def of(base: Series, head: Series) -> "StepTimes | None":
        """From a step time or a throughput. None if they have too few steps in common."""
        if min(len(base.steps), len(head.steps)) < _MIN_STEPS:
            return None
        steps, *places = np.intersect1d(
            base.steps[base.warmup :], head.steps[head.warmup :], return_indices=True
        )
        old, new = (
            seconds_per_work(series)[series.warmup :][place]
            for series, place in zip((base, head), places, strict=True)
        )
        timed = np.isfinite(old + new) & (old > 0) & (new > 0)
        if timed.sum() < _MIN_STEPS:
            return None
        return StepTimes(steps[timed], old[timed], new[timed])

    def variance_alone(self) -> float:
        """Of the round's log ratio. One round cannot tell a stall that every launch has from one
        that came by chance, so all are winsorised."""
        residuals = self._residuals(np.arange(len(self.steps)))
        residuals -= np.median(residuals)
        reach = _STALL * np.median(np.abs(residuals))
        return _variance_by_batch_means(np.clip(residuals, -reach, reach))

    def variance_after(self, earlier: "StepTimes") -> float:
        """The mean of the two rounds' variances. What recurs at the same step of every launch, as
        a checkpoint or a recompilation does, is no noise, and cancels between them."""
        if earlier not in self._variances:
            common, here, there = np.intersect1d(self.steps, earlier.steps, return_indices=True)
            share = 2 * len(common) / (len(self.steps) + len(earlier.steps))
            if share < 1 / 3 or len(common) < _MIN_STEPS:
                variance = (self.variance_alone() + earlier.variance_alone()) / 2
            else:
                contrast = self._residuals(here) - earlier._residuals(there)
                variance = _variance_by_batch_means(contrast) / 2 * share
            self._variances[earlier] = variance
        return self._variances[earlier]

    def _residuals(self, places: Ints) -> Floats:
        """Each step's part in the error of the log ratio of the means, by the delta method."""
        base, head = self.base[places], self.head[places]
        residuals: Floats = head / head.mean() - base / base.mean()
        return residuals


def _variance_by_batch_means(values: Floats) -> float:
    """Of their mean."""
    count = min(_BATCHES, len(values))
    edges = np.arange(count + 1) * len(values) // count
    means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
    return float(means.var(ddof=1)) / count


def own_variance(rounds: Sequence[StepTimes]) -> float:
    """Of a round's log ratio, as far as the steps of these rounds show it."""
    if len(rounds) < 2:
        return rounds[0].variance_alone() if rounds else 0.0
    return statistics.fmean([new.variance_after(old) for old, new in itertools.pairwise(rounds)])


@dataclass(frozen=True)
class PastLuck:
    """How far stored rounds were from the mean of their own comparison."""

    dof: int = 0
    variance: float = 0.0
    own_variance: float = 0.0  # the part of it that their steps account for
    largest: float = 0.0

    @staticmethod
    def of(rounds: Sequence[Round], name: str, schedule: Schedule) -> "PastLuck":
        """Of one metric, in rounds of one kind."""
        dof, squares, own, largest = 0, 0.0, 0.0, 0.0
        for launches in _comparisons(rounds, name, schedule):
            gaps = np.log([(new.value or 1) / (old.value or 1) for old, new in launches])
            # The cost of a large change varies with the machine's state, which is not luck.
            if len(gaps) < 2 or max(gaps.min(), -gaps.max()) > _LARGEST_GAP:
                continue
            residuals = gaps - gaps.mean()
            dof += len(gaps) - 1
            squares += float(residuals @ residuals)
            largest = max(largest, float(np.abs(residuals).max()))
            if schedule == "turns" and name in SPEEDS:
                times = list(filter(None, itertools.starmap(StepTimes.of, launches)))
                own += (len(gaps) - 1) * own_variance(times)
        return PastLuck(dof, squares / dof, own / dof, largest) if dof else PastLuck()


def _comparisons(
    rounds: Sequence[Round], name: str, schedule: Schedule
) -> Iterator[list[tuple[Series, Series]]]:
    """For each comparison, the metric on two of its sides in each round. Which was the base does
    not matter to their spread."""

    def is_sample(run: Run) -> bool:
        return not run.ran_on and (run.value(name) or 0) > 0

    by_comparison: dict[tuple[str, str], list[Round]] = {}
    for round in rounds:
        by_comparison.setdefault((round.comparison, round.case), []).append(round)
    for together in by_comparison.values():
        sides = sorted({run.side for round in together for run in round.runs})[:2]
        launches = []
        for round in counted(together):
            runs = [run for side in sides for run in round.runs_of(side) if is_sample(run)]
            if round.schedule == schedule and len(runs) == 2:
                launches.append((runs[0].metrics[name], runs[1].metrics[name]))
        yield launches


def largest_gap(kind: Kind | None, is_paired_by_step: bool) -> float:
    """That luck can make in a metric of this kind, where no stored rounds show a larger one."""
    if kind == "size" or is_paired_by_step:
        return _LARGEST_GAP
    return _LARGEST_GAP_OF_LAUNCHES if kind in ("time", "rate") else math.inf


def round_noise(alpha: float, gap: float, times: Sequence[StepTimes], past: PastLuck) -> RoundNoise:
    """`gap` is from `largest_gap`. Stored rounds never lower it: a machine or a job that has shown
    no levels may have them today."""
    gap = max(gap, past.largest, _GAP_DEVIATIONS * math.sqrt(past.variance))
    min_rounds = min_rounds_for_sign_test(alpha)
    if not times:
        return RoundNoise(min_rounds, gap)
    own, learnt = own_variance(times), max(past.variance - past.own_variance, 0.0)
    luck = (_USUAL_LUCK_DOF * _USUAL_LUCK**2 + past.dof * learnt) / (_USUAL_LUCK_DOF + past.dof)
    return RoundNoise(min_rounds, gap, math.sqrt(own), math.sqrt(own + luck))

"""Loss curves: where they end, and how far apart two may end by chance.

Launches with seeds of their own show that noise themselves. Launches with one fixed seed repeat
each other, yet any change of rounding sends them down another path, as another seed would. There
the noise has to be read from the two curves, by batch means, and from earlier curves.

The constants are choices unless they say otherwise. benchmarks/loss_guard.py measures the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trainpace.model.metric import LOSS, OBJECTIVE, Metric
from trainpace.model.run import Floats, Ints, Run, Series
from trainpace.stats.interval import Significance
from trainpace.stats.summary import final_loss, final_records

_WALK_BATCHES = 16  # over the whole curve
_END_BATCHES = 4  # over its end
# A random walk adds up every wobble on the way, though training pulls curves back together. So it
# is believed only up to this share of the loss.
_MAX_WALK = 0.03
_SIGMAS = 3.0
_MAD_TO_SIGMA = 1.483  # for normal noise: one over its 75th percentile
_SAME_SEED = 0.03  # launches this close, as a share of what chance allows, have one seed
_NEAR_END = 0.2  # of the steps: the records that launches share must reach this close to the end
_MIN_JUDGED = 8  # records, where a fifth of the curve has that many
_MIN_PAST = 5  # distinct stored curves, to learn their noise from
_MAX_LAUNCHES = 8  # per side: enough to see whether they differ
_MIN_PRINTED = 8  # records, under which the loss that hooks read says more than the printed one

# The loss that the script prints, or the objective that hooks read. They may be scaled or averaged
# differently, so a comparison uses only one of them.
LossSource = Literal["printed", "objective"]


def choose_loss(base: Sequence[Run], head: Sequence[Run], rule: Metric) -> LossSource:
    """The printed loss, unless it is too sparse and both sides have the objective. What a suite
    says of the loss was written for the printed one, if there is any."""
    sides = [
        [run for run in side if not run.ran_on and _objective(run)] for side in (base, head) if side
    ]
    if rule.pattern or not any(sides):
        return "printed"
    if not any(map(_printed, [*base, *head])):
        return "objective"
    if rule.summary or rule.limits or not all(sides):
        return "printed"
    losses = (_printed(run) for side in sides for run in side)
    is_sparse = any(loss is None or len(loss.values) < _MIN_PRINTED for loss in losses)
    return "objective" if is_sparse else "printed"


def with_loss_from(run: Run, source: LossSource) -> Run:
    """The run with that loss alone, under the name `loss`."""
    objective = _objective(run)
    if objective is None and source == "printed":
        return run
    metrics = {name: s for name, s in run.metrics.items() if name != LOSS and s is not objective}
    if source == "printed" and (printed := _printed(run)):
        metrics[LOSS] = printed
    elif source == "objective" and objective:
        value = final_loss(objective) if objective.value is None else objective.value
        metrics[LOSS] = replace(objective, better="lower", value=value, basis="objective")
    return replace(run, metrics=metrics)


def _printed(run: Run) -> Series | None:
    loss = run.metrics.get(LOSS)
    return loss if loss and loss.basis != "objective" else None


def _objective(run: Run) -> Series | None:
    """A series of that name that has a value is the script's own."""
    loss, beside = run.metrics.get(LOSS), run.metrics.get(OBJECTIVE)
    if loss and loss.basis == "objective":
        return loss
    return beside if beside and beside.value is None and len(beside.values) else None


@dataclass(frozen=True)
class Curves:
    """The losses of launches over the steps that all of them reached, a row for each."""

    steps: Ints
    values: Floats

    @staticmethod
    def of(losses: Sequence[Series]) -> "Curves | None":
        """None if they have too few steps in common."""
        finite = [_finite(loss) for loss in losses]
        logged = [steps for steps, _ in finite]
        if min(map(len, logged), default=0) < 2:
            return None
        first, last = max(steps[0] for steps in logged), min(steps[-1] for steps in logged)
        grid = _shared_steps([steps[(steps >= first) & (steps <= last)] for steps in logged])
        if not len(grid) or first - min(steps[0] for steps in logged) > (last - first) / 2:
            return None
        return Curves(grid, np.array([np.interp(grid, *curve) for curve in finite]))

    @property
    def end(self) -> int:
        """How many of the last records are judged: those of a launch's loss, or up to a fifth of
        a sparse curve, where a tenth would be the luck of one or two batches."""
        count = len(self.steps)
        return max(final_records(count), min(math.ceil(count / 5), _MIN_JUDGED))

    def final_losses(self) -> Floats:
        return np.array(
            [final_loss(Series("", None, self.steps, row), self.end) for row in self.values]
        )


def _finite(loss: Series) -> tuple[Ints, Floats]:
    good = np.isfinite(loss.values)
    return loss.steps[good], loss.values[good]


def _shared_steps(logged: list[Ints]) -> Ints:
    """Those that all launches logged, since a loss between two records is another batch's.
    Where they have too few in common, those of the launch that logged least."""
    shared = sparsest = min(logged, key=len)
    for steps in logged:
        shared = shared if np.array_equal(steps, shared) else np.intersect1d(shared, steps)
    if not len(shared) or len(shared) < min(len(sparsest) / 2, _WALK_BATCHES):
        return sparsest
    reaches_end = shared[-1] >= sparsest[-1] - _NEAR_END * (sparsest[-1] - sparsest[0])
    return shared if reaches_end else sparsest


@dataclass(frozen=True)
class LossNoise:
    """The noise of a final loss that its launches do not show, in the loss's own unit."""

    floor: float = 0.0  # a distance that chance can make between launches that repeat each other
    past_deviation: float = 0.0  # the standard deviation of a launch in stored runs
    past_dof: float = 0.0


def loss_noise(
    base: Sequence[Series], head: Sequence[Series], past: Sequence[Series] = ()
) -> LossNoise:
    base, head = base[-_MAX_LAUNCHES:], head[-_MAX_LAUNCHES:]
    curves = Curves.of([*base, *head]) if base and head else None
    if curves is None:
        return LossNoise()
    deviation, dof = _past_noise(curves, past)
    old, new = curves.values[: len(base)], curves.values[len(base) :]
    by_chance = _chance_distance(old.mean(0), new.mean(0), curves.end)
    floor = _SIGMAS * max(by_chance, deviation * 2**0.5)
    late = len(curves.steps) // 2
    apart = max(float(np.sqrt(side[:, late:].var(0).mean())) for side in (old, new))
    return LossNoise(floor) if apart <= _SAME_SEED * floor else LossNoise(0.0, deviation, dof)


def loss_is_worse(
    earlier: Sequence[Series], newest: Sequence[Series], tolerance: float, alpha: float
) -> bool | None:
    """Whether the newest runs end beyond Student's prediction interval from the earlier ones, and
    beyond what their curves allow. None without curves."""
    curves = Curves.of([*earlier, *newest]) if earlier and newest else None
    if curves is None:
        return None
    old, new = np.split(curves.final_losses(), [len(earlier)])
    gap = (new.mean() - old.mean()) * (-1 if newest[0].better == "higher" else 1)
    bound = loss_noise(earlier, newest, earlier).floor
    if len(old) > 1:
        error = old.std(ddof=1) * math.sqrt(1 / len(old) + 1 / len(new))
        critical = Significance(alpha, sequential=False).critical_value(len(old), len(old) - 1)
        bound = max(bound, error * critical)
    return bool(gap > max(bound, tolerance * abs(old.mean())))


def _past_noise(curves: Curves, past: Sequence[Series]) -> tuple[float, float]:
    """A launch's standard deviation and its degrees of freedom, from the successive differences
    of distinct curves, so that a change of level counts only once."""
    grid = curves.steps[-curves.end :]
    levels = [
        float(np.interp(grid, steps, values).mean())
        for steps, values in map(_finite, past)
        if len(steps) > 1 and steps[0] <= grid[0] and steps[-1] >= grid[-1]
    ]
    moves = np.abs(np.diff(list(dict.fromkeys(levels))))
    if len(moves) + 1 < _MIN_PAST:
        return 0.0, 0.0
    # A move far beyond the others was a change of code.
    moves = moves[moves <= 4 * _MAD_TO_SIGMA * np.median(moves)]
    # Neighbouring moves share a run, which costs a third of their degrees of freedom.
    return float(np.sqrt(np.mean(moves**2) / 2)), 2 * len(moves) / 3


def _chance_distance(base: Floats, head: Floats, end: int) -> float:
    """The standard deviation of the distance at which two such curves end by chance.

    Curves that differ by chance drift apart and back; a worse one keeps its distance, or its
    ratio, or falls steadily behind.
    """
    level = abs(float((base + head)[-end:].mean())) / 2
    wander = _wander(head - base, end, _MAX_WALK * level)
    if min(base.min(), head.min()) > 0:
        return min(wander, _wander(np.log(head / base), end, _MAX_WALK) * level)
    return wander


def _wander(gaps: Floats, end: int, max_walk: float) -> float:
    """Over the whole curve, as a random walk; or near the end, if that is more."""
    moves = np.diff(_batch_means(gaps, _WALK_BATCHES))
    if not len(moves):
        return 0.0
    walk = _MAD_TO_SIGMA * np.median(np.abs(moves - np.median(moves))) * math.sqrt(len(moves))
    near_end = _batch_means(gaps[-max(end, _END_BATCHES) :], _END_BATCHES).std()
    return float(max(min(walk, max_walk), near_end))


def _batch_means(values: Floats, count: int) -> Floats:
    return np.array([batch.mean() for batch in np.array_split(values, min(count, len(values)))])

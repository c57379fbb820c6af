"""`memory_growth`: how fast a launch's memory grows once it should have settled.

The constants are choices.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainpace.model.metric import GPU_MEMORY, HOST_MEMORY, MEMORY_GROWTH, STANDARD, STEP_TIME
from trainpace.model.run import Floats, Run, Series
from trainpace.stats.interval import Estimate

_PARTS = 5  # of the steady steps; the first is left to the allocator
_LEAST_STEPS = 30
_LEAST_SAMPLES = 2 * _PARTS
# The slowest growth between two parts, as a share of the mean rate. Between these the rate passes
# smoothly from the slowest to the mean, so that no chance makes it jump.
_LEVELLED_OFF, _KEEPS_ON = 0.3, 0.5
# These are MiB over all the steps of a launch.
_RESOLUTION = 8.0  # heaps and caches move by that much with no leak
_ERROR = 1.5  # whatever the rounds' spread
_PLAIN_IN_ONE_LAUNCH = 32.0

Curve = tuple[Floats, Floats]  # steps, and the MiB that were held after them


def with_memory_growth(run: Run, curves: Sequence[Curve]) -> Run:
    """The fastest among these curves and the run's own samples, if any has enough points."""
    time = run.metrics.get(STEP_TIME)
    if run.status != "ok" or time is None or len(time.steps) <= time.warmup:
        return run
    peaks = (run.metrics.get(name) for name in (HOST_MEMORY, GPU_MEMORY))
    sampled = (series for series in peaks if series and series.origin == "sampled")
    # The last sample of the host's memory is the kernel's record of its peak.
    own = [(series.steps[:-1].astype(float), series.values[:-1]) for series in sampled]
    first, last = int(time.steps[time.warmup]), int(time.steps[-1])
    rates = [rate for c in (*curves, *own) if (rate := growth_rate(*c, first, last)) is not None]
    if not rates:
        return run
    steps, values = np.array([last]), np.array([max(rates)])
    unit = STANDARD[MEMORY_GROWTH].unit or ""
    series = Series(unit, "lower", steps, values, "derived", value=max(rates))
    return replace(run, metrics={**run.metrics, MEMORY_GROWTH: series})


def growth_rate(steps: Floats, sizes: Floats, first: int, last: int) -> float | None:
    """MiB per step. A leak grows in every part of the steps. What grows and then levels off, as a
    caching allocator does, counts at its slowest rate."""
    kept = (steps >= first) & (steps <= last) & np.isfinite(sizes)
    steps, sizes = steps[kept], sizes[kept]
    if len(steps) < _LEAST_SAMPLES or np.ptp(steps) < _LEAST_STEPS:
        return None
    edges = np.linspace(steps[0], steps[-1], _PARTS + 1)[1:]
    parts = [(steps > low) & (steps <= high) for low, high in itertools.pairwise(edges)]
    points = [(np.median(steps[part]), np.median(sizes[part])) for part in parts if part.any()]
    if len(points) < _PARTS - 2:
        return None
    at, levels = np.array(points).T
    slowest, mean = (np.diff(levels) / np.diff(at)).min(), np.polyfit(at, levels, 1)[0]
    if mean <= 0:
        return 0.0
    rate = float(np.interp(slowest / mean, [_LEVELLED_OFF, _KEEPS_ON], [slowest, mean]))
    return rate if rate * (edges[-1] - edges[0]) >= _RESOLUTION else 0.0


def growth_estimate(base: Sequence[float], head: Sequence[float], steps: int) -> Estimate:
    """Of the difference, since a sound job's growth is zero. A launch has no luck that could make
    its memory grow without end, so two rounds can show a leak."""
    count, means = min(len(base), len(head)), (float(np.mean(base)), float(np.mean(head)))
    if count < 2:
        return Estimate(*means, False, count, None, 1)
    spread = sum(float(np.var(side, ddof=1)) / len(side) for side in (base, head))
    floor = _ERROR / max(steps, 1) / math.sqrt(count) if any(means) else 0.0
    return Estimate(*means, False, count, math.sqrt(spread + floor**2), 2 * (count - 1))


def is_slight(difference: float, run: Run) -> bool:
    """Whether this one launch cannot tell such a difference from a heap's drift. A history of
    zeros shows none of that drift, since it lies under the resolution."""
    steps = (run.last_step or 0) - (run.first_step or 0)
    return steps > 0 and abs(difference) * steps < _PLAIN_IN_ONE_LAUNCH

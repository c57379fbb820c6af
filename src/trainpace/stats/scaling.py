"""The speed of all of a job's devices together, and its scaling curve.

A log may print one device's throughput or the total, and seldom says which. Nor does it say
whether the devices share one batch. How time × rate grows with the devices tells both.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trainpace.model.case import Case, Topology, topology_label
from trainpace.model.comparison import Result
from trainpace.model.metric import SPEEDS, SPEEDUP, STEP_TIME, THROUGHPUT, Metric
from trainpace.model.outcomes import CONFIDENCE, Curve, ScalePoint, ScalingMode, ScalingOverrides
from trainpace.model.run import Run, Scope, Series, warnings_of
from trainpace.model.units import Quantity, canonical
from trainpace.stats.interval import (
    MIN_LAUNCHES,
    ONE_LOOK,
    CheckedLimit,
    Significance,
    breaches,
    check_speedup,
    judge_estimate,
    level_interval,
    unpaired,
)
from trainpace.stats.summary import throughput_of

# Time × rate is the work of a step to within this, even across different clocks. A choice.
_SAME_WORK = math.log(1.25)
# Caches make a little more than linear possible. Beyond this, which is a choice, the figures are
# being misread.
_MAX_EFFICIENCY = 1.25
_MAX_WARNINGS = 2  # of the launches' own, for each size
_SIGNIFICANCE = Significance((1 - CONFIDENCE) / 2, sequential=False)
_NO_SPEED = "it shows no speed that its other sizes show too; print a line for each step"

_Growth = Literal["divides", "stays", "multiplies", "other"]
_MIXED = "the work per step is neither fixed nor fixed per device"
_MODES: dict[_Growth, tuple[ScalingMode, str]] = {
    "multiplies": ("weak", "each device does the same work per step at every size"),
    "stays": ("strong", "all devices together do the same work per step at every size"),
    "divides": ("mixed", _MIXED),
    "other": ("mixed", _MIXED),
}


@dataclass(frozen=True)
class SizeSpeeds:
    """The speeds of the launches on one number of devices."""

    world: int
    times: Sequence[float]  # seconds per step
    rates: Sequence[float]  # as printed
    unit: str
    scope: Scope | None

    @staticmethod
    def of(world: int, runs: Sequence[Run]) -> "SizeSpeeds":
        """One launch can only assume a scope, where several sizes together can often tell."""
        times, rates, unit, scope = [], [], "", None
        for run in runs:
            time, rate = run.value(STEP_TIME), run.value(THROUGHPUT)
            time = time and time * canonical(run.metrics[STEP_TIME].unit)[1]
            if rate and rate > 0:
                series = run.without_assumed_scope().metrics[THROUGHPUT]
                kept, factor = canonical(series.unit)
                if kept == "steps/s":  # it says nothing of how much a step does
                    time = time or 1 / (rate * factor)
                else:
                    rates.append(rate * factor)
                    unit, scope = kept or "/s", series.scope
            if time and time > 0:
                times.append(time)
        return SizeSpeeds(world, times, rates, unit, scope)


@dataclass(frozen=True)
class ScalingBasis:
    """How a job's figures become the speed of all its devices together."""

    mode: ScalingMode
    basis: str  # in words
    assumed: bool = False  # neither the logs nor the user settled it
    unit: str = ""  # empty: only step times can be compared
    scope: Scope = "device"  # of rates that do not say
    overrules: bool = False  # and of those that do
    warnings: tuple[str, ...] = ()

    def factor(self, size: SizeSpeeds) -> int:
        if not self.unit:
            return size.world if self.mode == "weak" else 1
        scope = self.scope if self.overrules else size.scope or self.scope
        return size.world if scope == "device" else 1

    def totals(self, size: SizeSpeeds) -> list[float]:
        speeds = size.rates if self.unit else [1 / time for time in size.times]
        return [speed * self.factor(size) for speed in speeds]


def _find_basis(sizes: Sequence[SizeSpeeds], overrides: ScalingOverrides) -> ScalingBasis:
    """`sizes` has the fewest devices first."""
    sizes = [size for size in sizes if size.times or size.rates]
    units = {size.unit for size in sizes}
    if len(units) != 1 or "" in units:
        basis = _basis_by_time([size for size in sizes if size.times], overrides.mode)
        listed = ", ".join(sorted(unit or "none" for unit in units))
        warning = f"its sizes do not share a unit of throughput ({listed}), so step time is used"
        return replace(basis, warnings=(warning,)) if len(units) > 1 else basis
    scope, why, assumed = _find_scope(sizes, overrides)
    basis = ScalingBasis("weak", "", assumed, sizes[0].unit, scope, overrides.scope is not None)
    growth = _growth([replace(size, rates=basis.totals(size)) for size in sizes])
    printed = f"its throughput is {'per device' if scope == 'device' else 'a total'} ({why})"
    if growth is None:
        mode = overrides.mode or "weak"
        how = "as told" if overrides.mode else "assumed, since no step time shows the work per step"
        return replace(basis, mode=mode, basis=f"{printed}; {mode} scaling {how}")
    shown_mode, work = _MODES[growth]
    basis = replace(basis, mode=shown_mode, basis=f"{printed}; {work}")
    warning = f"--{overrides.mode} was not followed, since {work}; --throughput may correct that"
    return basis if overrides.mode in (None, shown_mode) else replace(basis, warnings=(warning,))


def _find_scope(
    sizes: Sequence[SizeSpeeds], overrides: ScalingOverrides
) -> tuple[Scope, str, bool]:
    """The scope, how it is known, and whether that is only an assumption."""
    if overrides.scope:
        return overrides.scope, "as told", False
    if declared := next((s.scope for s in reversed(sizes) if s.world > 1 and s.scope), None):
        return declared, "by the log or the suite", False
    growth, mode = _growth(sizes), overrides.mode
    if growth == "multiplies":
        return "total", "time × rate grows with the devices", False
    if growth == "divides":
        return "device", "time × rate falls with the devices", False
    if growth == "stays" and mode:
        return "device" if mode == "weak" else "total", f"follows from --{mode}", False
    advice = "set the metric's scope, or see `scale --throughput`"
    if _rises([statistics.geometric_mean(size.rates) for size in sizes]):
        return "total", f"assumed, since it rises with the devices; {advice}", True
    return "device", f"assumed, as most logs have it; {advice}", True


def _basis_by_time(sizes: Sequence[SizeSpeeds], mode: ScalingMode | None) -> ScalingBasis:
    if mode:
        return ScalingBasis(mode, f"it shows only a step time; {mode} scaling as told")
    mode, assumption = "weak", "each device is assumed to keep its batch"
    if _rises([1 / statistics.geometric_mean(size.times) for size in sizes]):
        mode, assumption = "strong", "strong scaling is assumed, since steps get shorter"
    advice = "set samples_per_step, or see `scale --weak` and `--strong`"
    return ScalingBasis(mode, f"it shows only a step time; {assumption}; {advice}", assumed=True)


def _growth(sizes: Sequence[SizeSpeeds]) -> _Growth | None:
    """What time × rate does as the devices multiply. None where that cannot be seen."""
    mean = statistics.geometric_mean
    works = [(s.world, mean(s.times) * mean(s.rates)) for s in sizes if s.times and s.rates]
    growths: set[_Growth] = set()
    for world, work in works[1:]:
        devices, grown = math.log(world / works[0][0]), math.log(work / works[0][1])
        misses: dict[_Growth, float] = {
            "divides": abs(grown + devices),
            "stays": abs(grown),
            "multiplies": abs(grown - devices),
        }
        nearest = min(misses, key=misses.__getitem__)
        if devices:
            growths.add(nearest if misses[nearest] <= _SAME_WORK else "other")
    return "other" if len(growths) > 1 else next(iter(growths), None)


def _rises(speeds: Sequence[float]) -> bool:
    return any(speed > _MAX_EFFICIENCY * speeds[0] for speed in speeds[1:])


@dataclass(frozen=True)
class TotalThroughput:
    """Compares sides on different numbers of devices by what all their devices do together."""

    basis: ScalingBasis
    worlds: tuple[int, int]  # the base's devices, and the head's

    @staticmethod
    def needed(worlds: tuple[int, int], base: Run, head: Run) -> "TotalThroughput | None":
        """It is also needed where one side prints its throughput per device, and one a total."""
        sizes = [SizeSpeeds.of(worlds[0], [base]), SizeSpeeds.of(worlds[1], [head])]
        scopes = {size.scope for size in sizes}
        if worlds[0] == worlds[1] and (worlds[0] == 1 or scopes != {"device", "total"}):
            return None
        sizes.sort(key=lambda size: size.world)
        return TotalThroughput(_find_basis(sizes, ScalingOverrides()), worlds)

    def of_run(self, run: Run, is_head: bool) -> Run:
        factor = self.basis.factor(SizeSpeeds.of(self.worlds[is_head], [run]))
        rate = run.metrics.get(THROUGHPUT)
        if self.basis.unit and rate:
            rate = replace(
                rate,
                values=rate.values * factor,
                recovered=None if rate.recovered is None else rate.recovered * factor,
                value=rate.value and rate.value * factor,
            )
        elif self.basis.mode == "weak" and STEP_TIME in run.metrics:
            rate = replace(throughput_of(run.metrics[STEP_TIME], factor), unit="batches/s")
        if rate is None:
            return run
        return replace(run, metrics={**run.metrics, THROUGHPUT: replace(rate, scope="total")})

    def of_case(self, case: Case, head: Run) -> Case:
        """The head's limits were written for its throughput as printed."""
        if (rule := case.metrics.get(THROUGHPUT)) is None:
            return case
        factor = self.basis.factor(SizeSpeeds.of(self.worlds[1], [head]))
        limits = tuple(Quantity(limit.value * factor, limit.unit) for limit in rule.limits)
        return replace(case, metrics={**case.metrics, THROUGHPUT: replace(rule, limits=limits)})

    def of_result(self, result: Result) -> Result:
        """The speed says what it counts. Nothing else is comparable across numbers of devices."""
        base, head = self.worlds
        if result.speed:
            counted = f"{base} against {head}" if base != head else str(head)
            warning = f"speed is that of all devices together ({counted})"
            warning += f": {self.basis.basis}" if self.basis.assumed else ""
            return replace(result, warnings=(*result.warnings, warning))
        stands = result.metric in SPEEDS or breaches(result.limits)
        if base != head and result.verdict == "regression" and not stands:
            cause = "not comparable, since it runs on another number of devices"
            return replace(result, verdict="inconclusive", cause=cause)
        return result


@dataclass(frozen=True)
class SizeRuns:
    """The launches of a job at one of its sizes."""

    case: str
    topology: Topology
    runs: Sequence[Run]


class ScalingSamples:
    """One job's total speed at each of its sizes, launch by launch. The first is the baseline."""

    def __init__(
        self, sizes: Sequence[SizeRuns], overrides: ScalingOverrides | None = None
    ) -> None:
        self._sizes = sizes
        self._speeds = {s.case: SizeSpeeds.of(math.prod(s.topology), s.runs) for s in sizes}
        self.basis = _find_basis(list(self._speeds.values()), overrides or ScalingOverrides())
        self.totals = {case: self.basis.totals(speeds) for case, speeds in self._speeds.items()}
        self._baseline = self.totals[sizes[0].case]

    def speedup(self, case: str) -> float | None:
        if not (self._baseline and self.totals[case]):
            return None
        estimate = unpaired(self._baseline, self.totals[case])
        return estimate.head / estimate.base

    def each_speedup(self, case: str) -> list[Series]:
        """Launch by launch. Each meets another launch of the baseline, so they are independent."""
        pairs = zip(self._baseline, self.totals[case], strict=False)
        step = np.zeros(1, np.int64)
        return [
            Series("", "higher", step, np.array([speedup]), "derived", value=speedup)
            for speedup in (total / baseline for baseline, total in pairs)
        ]

    def limits(self, case: str, rule: Metric, significance: Significance) -> list[CheckedLimit]:
        estimate = unpaired(self._baseline, self.totals[case])
        judgement = judge_estimate(estimate, "higher", 0.0, significance)
        return [check_speedup(limit.value, judgement, "higher") for limit in rule.limits]

    def alone(self, case: str, rule: Metric) -> Result | None:
        """A speed-up with no other to compare it with, where limits still hold."""
        if (speedup := self.speedup(case)) is None:
            return None
        significance = ONE_LOOK
        checks = tuple(check for check, _ in self.limits(case, rule, significance))
        cause = "; ".join(breaches(checks)) or None
        result = Result(case, SPEEDUP, "regression" if cause else "new", "", "higher", cause=cause)
        rounds = len(self.totals[case])
        return replace(result, head=speedup, gate=rule.gates, limits=checks, rounds=rounds)

    def curve(self, name: str) -> Curve:
        points, basis = tuple(map(self._point, self._sizes)), self.basis
        warnings = [*basis.warnings, *_curve_warnings(points)]
        largest = points[-1]
        if basis.assumed and not basis.unit and basis.mode == "weak" and largest.speedup:
            warnings.append(
                f"if the devices share one batch instead, the speed-up on {largest.label} is "
                f"{largest.efficiency:.2f}×"
            )
        for size in self._sizes:
            texts = warnings_of([run.without_assumed_scope() for run in size.runs]).values()
            label = topology_label(size.topology)
            warnings += [f"{label}: {text}" for text in texts][:_MAX_WARNINGS]
        return Curve(name, points, basis.unit, basis.mode, basis.basis, basis.assumed, (*warnings,))

    def _point(self, size: SizeRuns) -> ScalePoint:
        speeds, totals = self._speeds[size.case], self.totals[size.case]
        ideal = speeds.world / math.prod(self._sizes[0].topology)
        point = ScalePoint(size.case, *size.topology, ideal, len(totals))
        if crash := next((run for run in size.runs if run.status != "ok"), None):
            point = replace(point, failed=True, cause=crash.failure_text, tail=crash.tail)
        if not totals:
            return replace(point, cause=point.cause or _NO_SPEED)
        has_interval = len(totals) >= MIN_LAUNCHES
        if speeds.times:
            point = replace(point, step_time=level_interval(speeds.times, _SIGNIFICANCE)[0])
        if self.basis.unit:
            middle, low, high = level_interval(totals, _SIGNIFICANCE)
            point = replace(point, throughput=middle)
            if has_interval:
                point = replace(point, throughput_low=low, throughput_high=high)
        if size is self._sizes[0]:
            exact = 1.0 if has_interval else None
            return replace(point, speedup=1.0, low=exact, high=exact)
        if (speedup := self.speedup(size.case)) is None:
            return point
        if (half_width := unpaired(self._baseline, totals).half_width(_SIGNIFICANCE)) is None:
            return replace(point, speedup=speedup)
        spread = math.exp(min(half_width, 700))
        return replace(point, speedup=speedup, low=speedup / spread, high=speedup * spread)


def without_baseline(first: ScalePoint) -> str:
    trouble = "failed" if first.failed else "has no speed"
    return f"there is no speed-up, since the baseline, {first.label}, {trouble}"


def _curve_warnings(points: Sequence[ScalePoint]) -> list[str]:
    first, *rest = points
    warnings = []
    if first.speedup is None:
        warnings.append(without_baseline(first))
    elif first.world_size > 1:
        warnings.append(
            f"with no run on {topology_label((1, 1))}, speed-up and efficiency are relative to "
            f"{first.label}"
        )
    if any((point.efficiency or 0) > _MAX_EFFICIENCY for point in rest):
        warnings.append(
            "an efficiency this far above 100% is seldom real: check that the throughput is per "
            "device, and that each device keeps its batch"
        )
    return warnings

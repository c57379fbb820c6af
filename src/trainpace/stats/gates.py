"""Which metrics of a case gate, under what rules, and which of them is its speed.

Comparisons, `check`, bisect and the dashboard all ask here, so that they agree.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trainpace.model.case import Case
from trainpace.model.comparison import Result, Role
from trainpace.model.metric import (
    ANY_SPEED,
    COUNTS,
    FALLBACK_SPEEDS,
    LOSS,
    RUN_TIME,
    SPEED_CHECKS,
    SPEEDS,
    STANDARD,
    STEP_TIME,
    THROUGHPUT,
    WALL_STEP_TIME,
    Better,
    Metric,
    declaration,
)
from trainpace.model.run import Origin, Run
from trainpace.model.units import speed_ratio
from trainpace.stats.digits import COARSE

# Time × rate is the work per step. It wobbles when a log rounds or smooths the two differently, so
# within this share it is taken to be equal. A choice.
SAME_WORK = 0.02
_TOO_GOOD = 3.0  # times as fast; a choice


@dataclass(frozen=True)
class MetricFacts:
    """What the runs show of a metric, apart from its values."""

    unit: str
    better: Better | None
    origin: Origin = "log"
    rounding: float = 0.0  # the share of a value that its printed digits leave open


@dataclass(frozen=True)
class Gate:
    """How one metric of one case is judged."""

    rule: Metric  # the suite's entry, or what stands in for one
    better: Better | None
    tolerance: float
    role: Role
    speed: bool  # it is the one metric that stands for the case's speed
    gates: bool  # a change in it can fail the report; a limit can in any role


def gates(
    facts: Mapping[str, MetricFacts],
    case: Case | None,
    tolerance: float | None,
    other_work: bool = False,
    rival: bool = False,
) -> dict[str, Gate]:
    """For each metric that one case has. `case` is None where no suite has it.

    `tolerance` is the command line's. With `other_work`, a step does different work on the two
    sides. Between `rival` frameworks or settings, no change gates.
    """
    case = case or unlisted_case("", facts)
    speed = choose_speed(facts, case, other_work)
    chosen = {}
    for name, known in facts.items():
        rule = _rule(name, case, speed)
        better = rule.better or known.better or declaration(name, known.unit).better
        is_count = name in case.counts and declaration(name, known.unit) is COUNTS[name]
        allowed = rule.count_tolerance(tolerance) if is_count else rule.tolerance_or(tolerance)
        role: Role
        if is_count and not rule.gates_as_count:
            role = "info"
        elif name == speed:
            role = "focus" if rule.gates else "info"
        elif name in SPEEDS:
            role = "twin"
        elif rival or not (better and rule.gates and _can_gate(name, case, other_work)):
            role = "info"
        else:
            role = "guard" if rule.is_guard or name == WALL_STEP_TIME else "focus"
        is_gate = role in ("focus", "guard") and not rival
        chosen[name] = Gate(rule, better, allowed, role, name == speed, is_gate)
    return chosen


def choose_speed(facts: Mapping[str, MetricFacts], case: Case, other_work: bool) -> str | None:
    """One slowdown is one finding: of all the ways to say a speed, only one is judged."""
    asked = {name for name, entry in case.metrics.items() if entry.gates}
    time, rate = facts.get(STEP_TIME), facts.get(THROUGHPUT)
    if time and rate:
        if max(time.rounding, rate.rounding) >= COARSE:
            rate_is_finer = rate.rounding < time.rounding
        else:  # the script's own figure comes before the arrival of its lines
            rate_is_finer = rate.origin == "log" and time.origin == "clock"
        only_rate_asked = THROUGHPUT in asked and STEP_TIME not in asked
        by_rate = other_work or only_rate_asked or (rate_is_finer and STEP_TIME not in case.metrics)
        return THROUGHPUT if by_rate else STEP_TIME
    if time or rate:
        return STEP_TIME if time else THROUGHPUT
    # A suite that gates on figures of its own has no use for one that includes the warm-up.
    usable = (name for name in FALLBACK_SPEEDS if name in facts and (name in asked or not asked))
    return next(usable, None)


def _rule(name: str, case: Case, speed: str | None) -> Metric:
    """Rules that were written for the speed in other units still hold, apart from their limits."""
    if name in case.metrics:
        return case.metrics[name]
    source = None
    if name in SPEED_CHECKS:
        source = _rule(speed or STEP_TIME, case, speed)
    elif name == STEP_TIME:  # to turn the throughput's gate off is not to turn this one off
        source = case.metrics.get(THROUGHPUT) if case.metric(THROUGHPUT).gates else None
    elif name in (THROUGHPUT, speed):
        source = case.metrics.get(STEP_TIME)
    return Metric(name, tolerance=source.tolerance, gate=source.gate) if source else Metric(name)


def _can_gate(name: str, case: Case, other_work: bool) -> bool:
    """Of a metric that is not the speed. Whatever else a script prints is only reported."""
    if name == RUN_TIME or (other_work and name in (LOSS, *SPEED_CHECKS)):
        return False
    return name in STANDARD or name in SPEED_CHECKS or name in case.metrics


def unlisted_case(name: str, facts: Mapping[str, MetricFacts]) -> Case:
    """For stored runs that no suite describes. Other tools name their timings as they like, so a
    case with no standard speed is judged on whatever has a direction."""
    if facts.keys() & set(SPEEDS):
        return Case(name, "")
    directed = (
        m for m, known in facts.items() if known.better or declaration(m, known.unit).better
    )
    return Case(name, "", metrics={metric: Metric(metric) for metric in directed})


def facts_of(runs: Iterable[Run]) -> dict[str, MetricFacts]:
    """Each metric as the last of the runs that has it shows it."""
    return {
        name: MetricFacts(series.unit, series.better, series.origin, series.rounding)
        for run in runs
        for name, series in run.metrics.items()
    }


def too_good(change: float | None, lower_is_better: bool) -> list[str]:
    """A warning about a gain in speed so large that the work was more likely skipped."""
    ratio = speed_ratio(change or 0, lower_is_better)
    if ratio is None or ratio < _TOO_GOOD:
        return []
    return [f"{ratio:.1f}× as fast may be too good to be true: check that it does the same work"]


def gate_only_on(case: Case, metric: str | None, tolerance: float | None) -> Case:
    """For a search: without limits, which say nothing of a change. With a metric, that alone gates.

    A tolerance for the speed is left to the policy, since its metric is chosen from the logs.
    """
    rules = {name: replace(rule, limits=()) for name, rule in case.metrics.items()}
    if metric is None:
        return replace(case, metrics=rules)
    is_speed = _stands_for_speed(metric)
    for name in {*STANDARD, *rules} - set(ANY_SPEED if is_speed else [metric]):
        rules[name] = replace(rules.get(name, Metric(name)), gate=False)
    if is_speed:
        for name in filter(_stands_for_speed, list(rules)):
            kept = rules[name].tolerance if tolerance is None else None
            rules[name] = replace(rules[name], gate=True, tolerance=kept)
    else:
        rule = rules.get(metric, Metric(metric))
        if tolerance is None:  # a loss with no tolerance would be only a guard
            tolerance = rule.tolerance_or(None) if metric == LOSS else rule.tolerance
        rules[metric] = replace(rule, gate=True, tolerance=tolerance)
    return replace(case, metrics=rules)


def result_for_metric(results: Sequence[Result], metric: str) -> Result:
    """Among the results of one case, the one that stands for the metric."""
    first = results[0]
    if first.verdict == "failed":
        return first
    for result in results:
        if result.speed if _stands_for_speed(metric) else result.metric == metric:
            return result
    if metric == WALL_STEP_TIME and first.base is not None:
        return first  # it is shown only where it says more than the speed does
    return Result(first.case, metric, "missing", cause=f"it has no {metric} on both sides")


def _stands_for_speed(metric: str) -> bool:
    """Whether any other speed may answer for it. The wall clock sees more than the others."""
    return metric in ANY_SPEED and metric != WALL_STEP_TIME

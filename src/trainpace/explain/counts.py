"""Exact counts per step, as the metrics of a run and as the results of a comparison."""

from collections.abc import Sequence

import numpy as np

from trainpace.explain.evidence import Evidence
from trainpace.explain.lines import count_causes
from trainpace.model.case import Case
from trainpace.model.causes import Cause
from trainpace.model.comparison import Result, Verdict
from trainpace.model.metric import COUNTS
from trainpace.model.profile import Profile
from trainpace.model.run import Series
from trainpace.model.units import relative_change
from trainpace.stats.interval import (
    ONE_LOOK,
    breaches,
    check_limit,
    with_checks,
)

_DIGITS = 9  # to which sums of MiB are rounded, so that their order does not matter
_BETWEEN_STEPS = "not exact: it varies between steps"
_BETWEEN_LAUNCHES = "not exact: it varies between launches"


def count_series(profile: Profile) -> dict[str, Series]:
    """Each count that the job's framework has. Of several ranks, it is the one with the most."""
    return {name: _series(profile, name, r) for name in COUNTS if (r := _rank(profile, name)) >= 0}


def count_results(
    case: Case, launches: Sequence[Evidence], tolerance: float | None, rival: bool
) -> list[Result]:
    """From one launch of each side, or from more where a difference was checked again."""
    first = launches[0]
    both = count_series(first.base).keys() & count_series(first.head).keys()
    return [_result(case, name, launches, tolerance, rival) for name in COUNTS if name in both]


def _rank(profile: Profile, name: str) -> int:
    """−1 if no rank has counted it."""
    if name == "compiles" and not (profile.ranks("operators") or "jax" in profile.packages):
        return -1
    return max(profile.ranks(name), key=lambda r: _series(profile, name, r).value or 0, default=-1)


def _series(profile: Profile, name: str, rank: int) -> Series:
    windows = profile.amounts[name, rank]
    steps = np.array([profile.windows[number].last for number in sorted(windows)])
    values = np.round([sum(windows[number].values()) for number in sorted(windows)], _DIGITS) * 1.0
    value = float(values[0] if np.ptp(values) == 0 else values.mean())
    unit = COUNTS[name].unit or ""
    return Series(unit, "lower", steps, values, "derived", value=value, basis="hook")


def _result(
    case: Case, name: str, launches: Sequence[Evidence], tolerance: float | None, rival: bool
) -> Result:
    first, rule, unit = launches[0], case.metric(name), COUNTS[name].unit or ""
    rank = _rank(first.head, name)
    every = [costs for launch in launches if (costs := launch.costs(name, rank))]
    if not every:
        return Result(case.name, name, "inconclusive", unit, "lower", gate=False, role="info")
    totals = [np.round([c.base.sum(axis=0), c.head.sum(axis=0)], _DIGITS) for c in every]
    base, head = (float(side[0] if np.ptp(side) == 0 else side.mean()) for side in totals[0])
    repeats = all(np.array_equal(totals[0], other) for other in totals[1:])
    is_exact = repeats and not np.ptp(totals[0], axis=1).any()
    size = every[0].difference()
    ends = (head - base,) * 2 if np.ptp(np.diff(totals[0], axis=0)) == 0 else (size.low, size.high)
    if not repeats and not all(np.allclose(np.diff(t, axis=0), head - base) for t in totals):
        ends = None, None
    elif len(every) > 1:  # the same steps gave the same counts with another seed
        ends = head - base, head - base
    tolerance = rule.count_tolerance(tolerance)
    checks = [check_limit(name, limit, [head], unit, "lower", ONE_LOOK) for limit in rule.limits]
    gates = name in case.metrics and rule.gates_as_count and not rival
    verdict, is_gate = with_checks(
        _verdict(base, head, ends, tolerance), checks, gates, rule.gate is not False
    )
    low, high = (None if end is None else relative_change(base, base + end) for end in ends)
    remarks = breaches(check for check, _ in checks)
    remarks += [] if is_exact else [_BETWEEN_STEPS if repeats else _BETWEEN_LAUNCHES]
    windows = [first.head.windows[number] for number in first.head.amounts[name, rank]]
    return Result(
        case.name,
        name,
        verdict,
        unit,
        "lower",
        base,
        head,
        relative_change(base, head),
        low,
        high,
        gate=is_gate,
        tolerance=tolerance,
        limits=tuple(check for check, _ in checks),
        rounds=len(every),
        cause="; ".join(remarks) or None,
        role="focus" if is_gate else "info",
        steps=(min(window.after for window in windows) + 1, max(w.last for w in windows)),
        limits_only=bool(checks) and not gates,
        exact=is_exact,
        why=_why(first, name, rank, unit, head - base) if repeats or ends[0] else (),
    )


def _verdict(
    base: float, head: float, ends: tuple[float | None, float | None], tolerance: float
) -> Verdict:
    low, high = ends
    if low is None or high is None:
        return "inconclusive"
    if low > 0 and head - base > tolerance * base:
        return "regression"
    if high < 0 and base - head > tolerance * base:
        return "improvement"
    return "unchanged" if high <= tolerance * base else "inconclusive"


def _why(evidence: Evidence, name: str, rank: int, unit: str, extra: float) -> tuple[Cause, ...]:
    if extra < 0:
        causes = count_causes(evidence.reversed(), name, rank, unit)
        return tuple(cause.reversed() for cause in causes)
    return tuple(count_causes(evidence, name, rank, unit)) if extra else ()

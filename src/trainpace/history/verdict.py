"""What `check` says of one series, from its own history alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainpace.history.levels import held_level, step_levels
from trainpace.history.series import RUNS_APART, History, TrackedSeries
from trainpace.model.comparison import HistoryContext, Result
from trainpace.model.errors import first_few
from trainpace.model.history import AcceptedLevel
from trainpace.model.metric import LOSS, MEMORY_GROWTH, declaration
from trainpace.model.packages import packages_alone, unlisted
from trainpace.model.run import Floats, Series
from trainpace.model.units import format_change, format_value, relative_change
from trainpace.stats.changes.newest import NewestVerdict, judge_newest
from trainpace.stats.digits import within_rounding
from trainpace.stats.gates import too_good
from trainpace.stats.growth import is_slight
from trainpace.stats.interval import (
    MIN_LAUNCHES,
    ONE_LOOK,
    breaches,
    check_limit,
)
from trainpace.stats.loss import loss_is_worse

_MAX_CURVES = 10  # of the loss, on each side; a bound on how many whole runs are read
_MOST_LISTED = 12  # differences of the environment, in one warning
_RUNS_UNLIKE = 2  # times as large: more than repeats of a commit differ by. A choice.
_CRASHES = {"timeout": "timed out", "oom": "ran out of memory", "diverged": "diverged"}
_REASONS = {
    "recovered": "back at its baseline",
    "recurring": "a level that it has hopped to before",
    "noisy": "one run cannot tell this from its own noise",
}


@dataclass(frozen=True)
class UnjudgedCommits:
    """Commits that only a machine with no history of its own has run."""

    last_good: str | None
    first: str | None
    level: AcceptedLevel  # accepting this ends the doubt


@dataclass(frozen=True)
class CheckedSeries:
    """A series' result, and what is needed to weigh it against the results of other series."""

    result: Result
    last_run: int  # in microseconds
    measured_points: int
    base_environment: str | None = None
    head_environment: str | None = None
    # Outliers are measured in half-widths of the series' prediction interval.
    outlier: float | None = None  # the newest point, if it alone stands out
    earlier_outlier: tuple[int, float] | None = None  # the time and size of the worst one before
    open_regression: Result | None = None  # as of its last number, even if it then crashed
    too_few_digits: bool = False  # it moved, but by no more than its printed digits leave open
    superseded: bool = False  # another machine has run in this one's stead
    unjudged: UnjudgedCommits | None = None


def check_series(history: History, series: TrackedSeries, alpha: float) -> CheckedSeries:
    """`alpha` is this series' share of the report's false alarms."""
    track, gate, measured, newest = series.track, series.gate, series.measured, len(series) - 1
    statuses = [track.statuses[entry] for entry in series.entries(newest).tolist()]
    result = Result(
        track.case,
        track.metric,
        "new",
        track.unit,
        gate.better,
        gate=gate.gates,
        tolerance=gate.tolerance,
        rounds=len(statuses),
        role=gate.role,
        speed=gate.speed,
        history=HistoryContext(
            track.machine,
            head_commit=series.commits[newest],
            head_time=series.time(newest).isoformat(),
            former_machines=(*sorted(history.machine_names(track.environments) - {track.machine}),),
            basis=track.basis,
        ),
    )
    if 0 < len(measured) <= MIN_LAUNCHES:
        result = _too_short_to_judge(series, result)
    checked = CheckedSeries(
        result, int(series.times.max()), len(measured), head_environment=series.environment(newest)
    )
    if len(measured) > MIN_LAUNCHES:
        checked = _against_baseline(history, series, checked, alpha)
    open_regression = checked.result if checked.result.verdict == "regression" else None
    if series.status(newest) == "ok" and not np.isnan(series.values[newest]):
        result = _with_limits(series, checked.result)
        if crashes := len(statuses) - statuses.count("ok"):
            count = f"{crashes} of this commit's {len(statuses)} runs"
            result = warned(result, f"{count} crashed, though not its last")
        result = warned(result, *_disagreement(series)) if gate.gates else result
    else:
        result = _without_a_number(history, series, checked.result)
    result = warned(result, *too_good_for(series, result.change))
    return replace(checked, result=result, open_regression=open_regression)


def too_good_for(series: TrackedSeries, change: float | None) -> list[str]:
    gate, track = series.gate, series.track
    is_speed = gate.speed or (gate.gates and declaration(track.metric, track.unit).is_timed)
    return too_good(change, gate.better == "lower") if gate.better and is_speed else []


def _disagreement(series: TrackedSeries) -> Iterator[str]:
    """A warning, if the runs of the newest point are too far apart for a median to tell of all."""
    track, entries = series.track, series.entries(-1)
    values = np.sort(track.values[entries[track.usable[entries]]]).tolist()
    low, high = values[(len(values) - 1) // 2], values[len(values) // 2]
    if 0 < low < high / RUNS_APART:
        judged = "the later of the two"
    else:
        low, high, judged = values[0], values[-1], "the median of all"
        if not 0 < low < high / _RUNS_UNLIKE:
            return
    both = " and ".join(format_value(value, track.unit) for value in (low, high))
    yield f"this commit's runs disagree, with {both}; {judged} is judged"


def _too_short_to_judge(series: TrackedSeries, result: Result) -> Result:
    *earlier, last = series.measured.tolist()
    head = float(series.values[last])
    cause = f"a verdict needs {MIN_LAUNCHES} earlier points, and it has {len(earlier) or 'none'}"
    if len(series.track) > len(series):
        cause += "; repeats of one commit are one point"
    result = replace(result, head=head, cause=cause, accepted=last in series.accepted)
    if not earlier:
        return result
    values = series.values[earlier[min(series.accepted_start or 0, len(earlier) - 1) :]]
    base = held_level(float(np.median(values)), values, values[-1])
    result = with_base_point(result, series, earlier[-1])
    return replace(result, base=base, change=relative_change(base, head))


def _against_baseline(
    history: History, series: TrackedSeries, checked: CheckedSeries, alpha: float
) -> CheckedSeries:
    """Judges the last point that has a number."""
    gate, measured = series.gate, series.measured
    accepted = max(series.accepted, default=None)
    oriented = series.oriented(_baseline_start(series))
    values = series.values[measured]
    newest = _at_held_levels(judge_newest(oriented, alpha), values, oriented.start)
    base_point, head = int(measured[newest.base_point]), float(series.values[measured[-1]])
    good, bad = (
        None if at is None else int(measured[at]) for at in (newest.last_good, newest.first_bad)
    )
    # Taking logarithms and back leaves a difference in the last digits.
    base = head if math.isclose(newest.base, head, rel_tol=1e-12) else newest.base
    result = replace(
        with_base_point(checked.result, series, base_point),
        verdict=newest.verdict if gate.better or newest.verdict == "unchanged" else "inconclusive",
        base=base,
        head=head,
        change=relative_change(base, head),
        # The ends may be those of a settled level, which one run can lie outside.
        low=relative_change(base, min(newest.ends[0], head)),
        high=relative_change(base, max(newest.ends[1], head)),
        cause=_cause(series, newest, bad),
    )
    if bad:
        packages, same_code = history.package_changes(series, bad - 1, bad)
        result = with_context(result, packages=packages, same_code=same_code)
    result = warned(result, *_environment_warnings(history, series, result, base_point, bad))
    if good is not None and bad is not None and gate.better:
        result = with_context(
            result,
            last_good=series.commits[good],
            first_bad=series.commits[bad],
            first_bad_time=series.time(bad).isoformat(),
        )
    if accepted is not None and result.verdict == "unchanged" and not oriented.change_points:
        cause = series.accepted[accepted].sentence
        result = replace(result, accepted=True, cause=result.cause or cause)
    good_points = range(accepted or 0, base_point + 1)
    worse_loss = result.metric == LOSS and result.verdict == "regression"
    if worse_loss and bad is not None and _may_be_chance(history, series, good_points, bad, alpha):
        cause = "it ends higher, but by no more than its curves differ by chance"
        result = no_longer_suspect(result, cause)
    if result.metric == MEMORY_GROWTH and result.verdict != "unchanged" and history.store:
        stored = history.store.entry(series.last_run_id(measured[-1]))
        if stored and is_slight(head - base, stored.run):
            result = replace(no_longer_suspect(result, ""), verdict="unchanged", cause=None)
    rounded = None
    if result.verdict in ("regression", "improvement"):
        # The baseline is taken to be printed with the digits of the newest run.
        facts = history.facts(series.track, series.last_run_id(measured[-1]))
        rounded = within_rounding(result, facts.rounding)
    spike = newest.spike if gate.gates else None
    return replace(
        checked,
        result=rounded or result,
        base_environment=series.environment(base_point),
        outlier=newest.oddity,
        earlier_outlier=spike and (int(series.times[measured[spike[0]]]), spike[1]),
        too_few_digits=rounded is not None,
    )


def _at_held_levels(newest: NewestVerdict, values: Floats, start: int) -> NewestVerdict:
    """With a baseline that a point has had since `start`, and a level that one has had since."""
    end = max(newest.first_bad or len(values) - 1, newest.base_point + 1, start + 1)
    good, bad, level = values[start:end], values[newest.first_bad :], newest.level
    if level is None:
        anchor = newest.base_point if newest.last_good is None else newest.last_good
        base = held_level(
            newest.base, good, values[-1 if newest.verdict == "unchanged" else anchor]
        )
    else:
        base, level = step_levels(newest.base, good, level, bad)
    if base == newest.base:
        return replace(newest, level=level)
    point = start + int(np.flatnonzero(good == base)[-1])
    return replace(newest, base=base, base_point=point, level=level)


def _baseline_start(series: TrackedSeries) -> int | None:
    """Among the measured points, the first that may set the baseline. None if any may."""
    start = series.accepted_start
    if series.gate.better is not None:
        return start
    # With no direction no level is the best, so the current one is the baseline.
    level_starts = (change.last for change in series.segmentation.change_points)
    return max([start or 0, *level_starts]) or None


def _cause(series: TrackedSeries, newest: NewestVerdict, first_bad: int | None) -> str | None:
    if series.gate.better is None and newest.verdict != "unchanged":
        return "it is not known which direction is better; the suite's `better` can say"
    if newest.level is None or first_bad is None:
        return _REASONS.get(newest.reason)
    change = format_change(relative_change(newest.base, newest.level))
    level = f"{format_value(newest.level, series.track.unit)} ({change})"
    since = f"{series.time(first_bad):%Y-%m-%d}"
    if newest.reason == "recovering":
        return f"open since {since} at {level}, but may be fixed: more runs will tell"
    if newest.verdict == "inconclusive":
        return f"at about {level} since {since}, which its noise could yet explain"
    how = "has drifted to" if newest.reason == "drift" else "has settled at"
    if newest.reason != "drift" and first_bad == series.measured[-1]:
        how = "is at"  # one point has not settled
    return f"open since {since}: it {how} {level}"


def _environment_warnings(
    history: History, series: TrackedSeries, result: Result, base_point: int, first_bad: int | None
) -> Iterator[str]:
    at_onset = history.environment_changes(series, first_bad - 1, first_bad) if first_bad else ()
    packages = result.standing.packages if result.standing.same_code else ()
    if packages:
        yield packages_alone(packages)
    if others := unlisted(at_onset, packages):
        yield f"the environment changed where this began: {first_few(others, _MOST_LISTED)}"
    if first_bad:
        old, new = (
            history.machine_names([series.environment(at)]) for at in (first_bad - 1, first_bad)
        )
        for name in old - new if new else ():
            shared = "which other hardware may share"
            yield f"the runs before this began were stored as {name}, {shared}"
    since_base = history.environment_changes(series, base_point, len(series) - 1)
    if rest := [text for text in since_base if text not in at_onset]:
        yield f"the environment differs from the baseline's: {first_few(rest, _MOST_LISTED)}"


def _may_be_chance(
    history: History, series: TrackedSeries, good: range, first_bad: int, alpha: float
) -> bool:
    """Whether the stored loss curves show that a higher final loss may be chance.

    A final loss that never varied makes any difference look certain, and the curves know better.
    `good` are the points up to the baseline's newest.
    """

    def curves(start: int, stop: int) -> list[Series]:
        points, track = series.points, series.track
        entries = np.flatnonzero((points >= start) & (points < stop) & track.usable)
        run_ids = track.runs[entries[np.argsort(points[entries], kind="stable")][-_MAX_CURVES:]]
        stored = map(history.store.entry, run_ids.tolist()) if history.store else ()
        return [entry.run.metrics[LOSS] for entry in stored if entry and LOSS in entry.run.metrics]

    level_starts = (
        int(series.measured[change.last]) for change in series.segmentation.change_points
    )
    start = max([good.start, *(point for point in level_starts if point in good)])
    before, after = curves(start, good.stop), curves(first_bad, len(series))
    return loss_is_worse(before, after, series.gate.tolerance, alpha) is False


def _with_limits(series: TrackedSeries, result: Result) -> Result:
    """The suite's limits hold with no history too, and `accept` does not lift them."""
    track, rule = series.track, series.gate.rule
    if not rule.limits:
        return result
    entries = series.entries(-1)
    values = track.values[entries[track.usable[entries]]].tolist()
    checks = tuple(
        check_limit(rule.name, limit, values, result.unit, result.better, ONE_LOOK)[0]
        for limit in rule.limits
    )
    causes = breaches(checks)
    if not causes:
        return replace(result, limits=checks)
    if result.verdict == "regression" and result.cause:
        causes.append(result.cause)
    return replace(
        result,
        verdict="regression",
        limits=checks,
        gate=rule.gate is not False,
        role="focus",
        accepted=False,
        cause="; ".join(causes),
    )


def _without_a_number(history: History, series: TrackedSeries, result: Result) -> Result:
    """The newest run crashed or printed nothing. `result` is that of the last one with a number."""
    status, silence = series.status(-1), "its newest run gave no number"
    warnings: tuple[str, ...] = ()
    if result.verdict == "regression":
        if status == "ok":  # silence fixes nothing
            return with_further_cause(result, silence)
        was = result.cause or "not yet fixed"
        warnings = (f"{result.metric} was a regression before that, {was}",)
    elif len(series.measured):
        result = with_base_point(result, series, int(series.measured[-1]))
        result = replace(result, base=result.head if result.base is None else result.base)
    result = replace(without_head(result), accepted=False, warnings=warnings)
    if status == "ok":
        return replace(result, verdict="missing", cause=silence)
    stored = history.store.entry(series.last_run_id(-1)) if history.store else None
    detail = stored.run.cause if stored else None
    if stored and (value := stored.run.value(result.metric)) is not None:
        detail = f"its {result.metric} is {format_value(value, result.unit)}, so no work was timed"
    cause = ": ".join(filter(None, [_CRASHES.get(status), detail])) or "it crashed"
    first = len(series) - 1
    while first and series.status(first - 1) != "ok":
        first -= 1
    if first < len(series) - 1:
        cause += f"; failing since {series.time(first):%Y-%m-%d}"
    last_good = series.commits[first - 1] if first else None
    result = with_context(
        result,
        last_good=last_good,
        first_bad=series.commits[first],
        first_bad_time=series.time(first).isoformat(),
    )
    if stored:
        result = replace(result, tail=stored.run.tail, log=stored.run.log)
    return replace(result, verdict="failed", cause=cause)


# Small edits of a result, which the later passes of `check` make too.


def breaks_limit(result: Result) -> bool:
    return any(check.state == "broken" for check in result.limits)


def warned(result: Result, *warnings: str) -> Result:
    return replace(result, warnings=(*result.warnings, *warnings)) if warnings else result


def with_further_cause(result: Result, cause: str) -> Result:
    return replace(result, cause="; ".join(filter(None, [result.cause, cause])))


def with_context(result: Result, **fields: Any) -> Result:
    return replace(result, history=replace(result.standing, **fields))


def with_base_point(result: Result, series: TrackedSeries, point: int) -> Result:
    time = series.time(point).isoformat()
    return with_context(result, base_commit=series.commits[point], base_time=time)


def without_head(result: Result) -> Result:
    return replace(result, head=None, change=None, low=None, high=None)


def no_longer_suspect(result: Result, cause: str) -> Result:
    """Inconclusive, and with no range of commits for --confirm to measure."""
    result = with_context(result, last_good=None, first_bad=None, first_bad_time=None)
    return replace(result, verdict="inconclusive", cause=cause)

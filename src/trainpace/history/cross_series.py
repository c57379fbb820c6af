"""What a result of `check` owes to other series.

There are five passes, in this order: over the bases and then the metrics of one case on one
machine, over the machines of one case, and twice over the whole night.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from scipy.special import pdtrc

from trainpace.history.series import DAY, History, TrackedSeries
from trainpace.history.verdict import (
    CheckedSeries,
    UnjudgedCommits,
    breaks_limit,
    no_longer_suspect,
    warned,
    with_base_point,
    with_context,
    with_further_cause,
    without_head,
)
from trainpace.model.comparison import Result
from trainpace.model.history import basis_words, from_microseconds
from trainpace.model.metric import LOSS, SPEEDS, THROUGHPUT, WALL_STEP_TIME
from trainpace.model.units import format_change, format_value, relative_change
from trainpace.stats.changes.newest import WINDOW
from trainpace.stats.gates import SAME_WORK, MetricFacts, too_good
from trainpace.stats.interval import FALSE_ALARM_RATE, MIN_LAUNCHES

OTHER_WORK = "the work per step differs, so speed is judged by throughput"
# These three are choices, not measurements.
_FAR_WORSE = 1.3  # times the earlier level: too much to let pass as the hardware's doing
_RECENT_POINTS = 10  # show how a machine has lately behaved
_MIN_BAD_NIGHTS = 3  # before lone outliers are taken to be common in a history

Checks = Mapping[TrackedSeries, CheckedSeries]


def across_bases(group: Checks) -> tuple[Checks, Checks]:
    """The series of one case on one machine that go on, and those that are retired.

    A regression stays open in a retired series, or a change of basis would hide it.
    """
    current, retired = {}, {}
    for series, checked in group.items():
        if series.retired:
            retired[series] = _as_retired(series, checked)
            continue
        track, result = series.track, checked.result
        earlier = [s.track for s in group if s.retired and s.track.metric == track.metric]
        if result.verdict == "new" and earlier:
            cause = (
                f"it starts anew, since its values are now {basis_words(track.basis)} and cannot "
                f"be compared with those {basis_words(earlier[0].basis)}"
            )
            checked = replace(checked, result=replace(result, cause=f"{cause}; {result.cause}"))
        current[series] = checked
    return current, retired


def _as_retired(series: TrackedSeries, checked: CheckedSeries) -> CheckedSeries:
    last = series.time(int(series.measured[-1]) if len(series.measured) else -1)
    cause = f"it was last measured on {last:%Y-%m-%d}, as {series.retired}"
    if checked.open_regression:
        cause += "; it stays open until `trainpace accept` takes its level"
        return replace(checked, result=with_further_cause(checked.open_regression, cause))
    result = replace(checked.result, cause=cause, gate=False, role="info", speed=False, limits=())
    if result.verdict in ("failed", "regression", "missing"):  # a crash or a limit is past now
        result = replace(result, verdict="inconclusive", tail=(), log=None)
    return replace(checked, result=result, outlier=None)


def across_metrics(history: History, group: Checks) -> Checks:
    """Among the series of one case on one machine, a slowdown gates once and a crash always."""
    results = {series: checked.result for series, checked in group.items()}
    by_age = sorted(group, key=lambda series: group[series].last_run)
    yesterday = group[by_age[-1]].last_run - DAY
    # By metric, the series that still run. A change of unit leaves two of one name.
    live = {s.track.metric: s for s in by_age if group[s].last_run >= yesterday}
    speeds = [live[name] for name in SPEEDS if name in live]
    other_work = (
        len(speeds) == 2
        and _share_a_baseline({series: results[series] for series in speeds})
        and _work_differs(*(results[series] for series in speeds))
    )
    usual = [series for series in group if series.gate.speed]
    if usual and speeds and (other_work or not set(usual) & set(speeds)):
        # The history's usual speed no longer runs or cannot be compared, so it is chosen again.
        facts = {s.track.metric: MetricFacts(s.track.unit, s.track.better) for s in speeds}
        gates = history.gates(speeds[0].track.case, facts, other_work)
        speed, role = next(s for s in speeds if gates[s.track.metric].speed), results[usual[0]]
        results |= {series: _as_twin(results[series]) for series in usual}
        result = _in_role_of(role, results[speed])
        warnings = too_good(result.change, result.better == "lower")
        results[speed] = warned(result, *(text for text in warnings if text not in result.warnings))
    for name in live.keys() & {*SPEEDS, WALL_STEP_TIME, LOSS} if other_work else ():
        results[live[name]] = _with_other_work(results[live[name]])
    timer, wall = next((s for s in speeds if results[s].speed), None), live.get(WALL_STEP_TIME)
    if timer and wall:
        if group[timer].too_few_digits and not other_work and results[wall].verdict != "new":
            # The arrival of the lines stands in for a timer whose digits are too few to judge by.
            results[wall] = _in_role_of(results[timer], results[wall])
            results[timer] = _as_twin(results[timer])
        elif results[timer].fails():
            results[wall] = _as_twin(results[wall])
    crashed = [series for series in live.values() if results[series].verdict == "failed"]
    if crashed and not any(results[series].counts for series in crashed):
        first = max(crashed, key=lambda series: results[series].speed)
        results[first] = replace(results[first], gate=True, role="focus")
    return {series: replace(group[series], result=result) for series, result in results.items()}


def _in_role_of(other: Result, result: Result) -> Result:
    if breaks_limit(result):  # which gates in any role
        return replace(result, speed=other.speed)
    return replace(result, speed=other.speed, gate=other.gate, role=other.role)


def _as_twin(result: Result) -> Result:
    return _in_role_of(replace(result, speed=False, gate=False, role="twin"), result)


def _share_a_baseline(speeds: Mapping[TrackedSeries, Result]) -> bool:
    """A throughput that began with the hooks has not seen a slowdown from before them."""
    if len({series.track.basis for series in speeds}) == 1:
        return True
    start = max(from_microseconds(int(series.times.min())) for series in speeds)
    bases = (result.standing.base_time for result in speeds.values())
    return all(time and datetime.fromisoformat(time) >= start for time in bases)


def _work_differs(time: Result, rate: Result) -> bool:
    """Whether time × rate moved by more than the noise of both."""
    # The same slowdown, read off two clocks, may differ in size. It is still one slowdown.
    verdicts = {time.verdict, rate.verdict}
    if len(verdicts) == 1 or not verdicts & {"regression", "improvement"}:
        return False
    changes = (time.change, time.low, time.high, rate.change, rate.low, rate.high)
    logs = [math.log1p(change) for change in changes if change is not None and change > -1]
    if len(logs) < len(changes):
        return False
    half_width = math.hypot(logs[2] - logs[1], logs[5] - logs[4]) / 2
    return abs(logs[0] + logs[3]) > SAME_WORK + half_width


def _with_other_work(result: Result) -> Result:
    result = warned(result, OTHER_WORK)
    if result.metric == THROUGHPUT or result.verdict != "regression" or breaks_limit(result):
        return result
    return no_longer_suspect(result, "not comparable, since a step does other work")


def across_machines(case: Checks) -> list[CheckedSeries]:
    """For a case that goes on on another machine, as on a hosted runner's new CPU.

    A machine's first points have nothing of its own to be judged by, and then become its baseline.
    A slowdown that came with them would never show. So those commits are unjudged until an older
    machine has run them, `--confirm` has cleared them, or the new level is accepted.
    """
    alike: dict[tuple[str, str], list[TrackedSeries]] = defaultdict(list)
    for series in case:
        alike[series.track.metric, series.track.unit.lower()].append(series)
    weighed = dict(case)
    for same in (same for same in alike.values() if len(same) > 1):
        for series in same:
            others = {other: case[other] for other in same if other is not series}
            superseded = any(_took_over(series, other) for other in others)
            checked = replace(case[series], superseded=superseded)
            comparable = {o: others[o] for o in others if o.track.basis == series.track.basis}
            weighed[series] = _with_unjudged(series, checked, comparable)
    return list(weighed.values())


@dataclass(frozen=True)
class _KnownGood:
    """The last point before a machine's unjudged commits, on that machine or an older one."""

    series: TrackedSeries
    point: int
    level: float
    recent_values: Sequence[float]

    @staticmethod
    def at(series: TrackedSeries, point: int) -> "_KnownGood":
        value = float(series.values[point])
        return _KnownGood(series, point, value, [value])

    def is_passed_by(self, result: Result) -> tuple[bool, bool]:
        """Whether the head is worse than the tolerance and recent values allow, and far worse."""
        sign, head, level = -1 if result.better == "higher" else 1, result.head or 0, self.level
        worse = sign * (head - level) > (result.tolerance or 0) * abs(level) and all(
            sign * (head - value) > 0 for value in self.recent_values
        )
        return worse, worse and min(head, level) > 0 and (head / level) ** sign > _FAR_WORSE


def _took_over(series: TrackedSeries, other: TrackedSeries) -> bool:
    """Whether the other machine ran in this one's stead, and not beside it."""
    nearest = np.abs(series.times[-_RECENT_POINTS:, None] - other.times).min(axis=1)
    return bool(other.times.max() > series.times.max() and np.median(nearest) > DAY / 2)


def _with_unjudged(series: TrackedSeries, checked: CheckedSeries, others: Checks) -> CheckedSeries:
    result = checked.result
    if not result.gate or result.head is None or result.verdict == "regression":
        return checked
    last_unjudged = int(series.measured[:MIN_LAUNCHES][-1])
    good = _known_good(series, last_unjudged, others)
    if good is None:
        return checked
    last_good = good.series.commits[good.point]
    if last_good and last_good == result.standing.head_commit:
        return checked
    worse, far_worse = good.is_passed_by(result)
    first = _KnownGood.at(series, int(series.measured[0]))
    if not far_worse and good.series is not series and all(first.is_passed_by(result)):
        good, worse, far_worse = first, True, True  # a faster machine has only masked it
    if good.series is series:  # its own noise decides, once it is known
        doubted = far_worse or (worse and len(series.measured) <= MIN_LAUNCHES)
    else:  # a faster machine can hide slower code, so its speed is in doubt whatever it is
        doubted = worse or result.speed
    if not doubted:
        return checked
    later = np.flatnonzero(series.times > good.series.times[good.point]).tolist()
    entries = series.entries(last_unjudged)
    level = series.track.level_at(int(entries[series.track.usable[entries]][-1]))
    unjudged = UnjudgedCommits(last_good, series.commits[min(later, default=-1)], level)
    if worse:
        result = with_context(result, last_good=last_good, first_bad=unjudged.first)
        result = _code_or_machine(result, good, far_worse)
    return replace(checked, result=result, unjudged=unjudged)


def _known_good(series: TrackedSeries, last_unjudged: int, others: Checks) -> _KnownGood | None:
    """None where no commit has gone unjudged."""
    older = {
        other: other.times[other.measured].max()
        for other in others
        if len(other.measured) > MIN_LAUNCHES and other.times.min() < series.times.min()
    }
    if not older:
        return None
    previous = max(older, key=older.__getitem__)
    if older[previous] >= series.times[last_unjudged] or others[previous].open_regression:
        return None
    judged = {other.commits[point] for other in older for point in other.measured.tolist()}
    known = [
        point
        for point in series.measured.tolist()
        if point in series.accepted or (series.commits[point] and series.commits[point] in judged)
    ]
    if known:
        return _KnownGood.at(series, known[-1]) if known[-1] < last_unjudged else None
    recent = previous.values[previous.measured[-_RECENT_POINTS:]].tolist()
    baseline = others[previous].result.base
    level = recent[-1] if baseline is None else baseline
    return _KnownGood(previous, int(previous.measured[-1]), level, recent)


def _code_or_machine(result: Result, good: _KnownGood, far_worse: bool) -> Result:
    """The result of a series that is worse than a point which it cannot be soundly judged by."""
    change, machine = relative_change(good.level, result.head or 0), good.series.track.machine
    where = f"on {machine}, which is other hardware"
    if machine == result.standing.machine:
        where = "in an early run on this machine, whose noise was not yet known"
    cause = (
        f"{format_change(change)} against {format_value(good.level, result.unit)} {where}, so the "
        f"code or the machine may be the cause; it {'fails' if far_worse else 'is undecided'} "
        "until `check --confirm` clears the code, or `trainpace accept` takes the level"
    )
    result = with_base_point(result, good.series, good.point)
    return replace(
        with_context(result, needs_confirming=far_worse),
        verdict="inconclusive",
        base=good.level,
        change=change,
        low=None,
        high=None,
        role="focus" if far_worse else result.role,
        accepted=False,
        cause=cause,
    )


def mark_missing(night: Sequence[CheckedSeries], newest_run: int) -> list[CheckedSeries]:
    """A series that did not run within a day of the newest run is missing, unless it is open."""
    machines: dict[tuple[str, str], dict[str, CheckedSeries]] = defaultdict(dict)
    last_runs: dict[tuple[str, str], int] = defaultdict(int)
    for checked in night:
        case, machine = checked.result.case, _machine(checked)
        machines[case, checked.result.metric][machine] = checked
        last_runs[case, machine] = max(checked.last_run, last_runs[case, machine])

    def stopped(checked: CheckedSeries) -> bool:
        return checked.last_run < newest_run - DAY

    def left_open(checked: CheckedSeries) -> Result | None:
        case_went_on = last_runs[checked.result.case, _machine(checked)] > checked.last_run
        return _left_open(checked, case_went_on)

    def marked(checked: CheckedSeries) -> CheckedSeries:
        same = machines[checked.result.case, checked.result.metric].values()
        others = [other for other in same if other is not checked]
        if stopped(checked):
            return _stopped(checked, left_open(checked), [o for o in others if not stopped(o)])
        if any(other.last_run > checked.last_run for other in others):
            return _still_running(checked, others, [])
        retired = [o for o in others if stopped(o) and o.superseded and not left_open(o)]
        return _still_running(checked, others, retired)

    return list(map(marked, night))


def _machine(checked: CheckedSeries) -> str:
    return checked.result.standing.machine


def _still_running(
    checked: CheckedSeries, others: Sequence[CheckedSeries], retired: Sequence[CheckedSeries]
) -> CheckedSeries:
    """`retired` are the series of other machines that this one now stands for."""
    result = checked.result
    longer = [other for other in others if other.measured_points > checked.measured_points]
    if result.verdict == "new" and longer:
        warning = f"its earlier runs were on {', '.join(map(_machine, longer))}"
        warning += ", and are not compared with these"
        if checked.unjudged:
            warning += "; --confirm measures the commits since then"
        result = warned(result, warning)
    if retired:
        former = (*result.standing.former_machines, *map(_machine, retired))
        result = with_context(result, former_machines=former)
    return replace(checked, result=result)


def _left_open(checked: CheckedSeries, case_went_on: bool) -> Result | None:
    """What is still wrong with a series that no longer runs. Any later run ends a crash."""
    result, regression = checked.result, checked.open_regression
    if result.verdict == "failed":
        if not (case_went_on or checked.superseded):
            return result
        return regression and replace(regression, gate=result.gate, role=result.role)
    # A machine that never got a history of its own leaves its unjudged commits to the next one.
    passed_on = checked.superseded and checked.measured_points <= MIN_LAUNCHES
    if result.verdict == "regression" or (result.standing.needs_confirming and not passed_on):
        return result
    return None


def _stopped(
    checked: CheckedSeries, left_open: Result | None, successors: Sequence[CheckedSeries]
) -> CheckedSeries:
    result = checked.result
    cause = f"it last ran on {from_microseconds(checked.last_run):%Y-%m-%d}"
    if result.verdict == "failed" and not left_open:
        cause += ", and failed"
    if successors:
        cause += f"; it now runs on {', '.join(map(_machine, successors))}"
    if left_open:
        if left_open.verdict == "failed":
            cause += "; if it is retired, `trainpace exclude` the runs that failed"
        return replace(checked, result=with_further_cause(left_open, cause))
    missing = replace(
        with_context(without_head(no_longer_suspect(result, cause)), needs_confirming=False),
        verdict="missing",
        base=result.head if result.base is None or checked.unjudged else result.base,
        gate=result.gate and not (checked.superseded and successors),
        limits=(),
        rounds=0,
        warnings=(),
        tail=(),
        log=None,
    )
    return replace(checked, result=missing, outlier=None, unjudged=None)


def doubt_common_outliers(night: Sequence[CheckedSeries]) -> list[CheckedSeries]:
    """Where lone bad nights are common in the whole history, one more proves nothing.

    A series that has never had one cannot know how often they come, but many series together do.
    Tonight's count of outliers is tested against a Poisson distribution with that rate.
    """
    earlier = [
        (*checked.earlier_outlier, min(checked.measured_points, WINDOW))
        for checked in night
        if checked.earlier_outlier
    ]
    tonight = [checked.outlier for checked in night if checked.outlier and checked.result.fails()]

    def weighed(checked: CheckedSeries) -> CheckedSeries:
        size, result = checked.outlier, checked.result
        if not (size and result.fails()) or breaks_limit(result):
            return checked
        bad_days = {time // DAY: points for time, other, points in earlier if other >= size}
        rate = sum(1 / points for points in bad_days.values())
        count = sum(other >= size / 2 for other in tonight)
        if len(bad_days) < _MIN_BAD_NIGHTS or pdtrc(count - 1, rate) <= FALSE_ALARM_RATE:
            return checked
        cause = (
            f"it stands out, but so did some series on {len(bad_days)} earlier days, for "
            "one run only; its next run or --confirm will tell"
        )
        return replace(checked, result=replace(result, verdict="inconclusive", cause=cause))

    return list(map(weighed, night))

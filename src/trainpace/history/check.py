"""The `check` command: the newest stored runs against their history.

Each series is judged alone (verdict.py), then beside the others (cross_series.py). On request,
the suspects are then measured again (confirmation.py).
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainpace.history import cross_series
from trainpace.history.series import Groups, History, TrackedSeries
from trainpace.history.verdict import CheckedSeries, check_series, without_head
from trainpace.model.comparison import (
    HistoryContext,
    Report,
    Result,
    Side,
    apply_acceptance,
    worst_first,
)
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import from_microseconds
from trainpace.model.metric import SPEEDUP, STEP_TIME
from trainpace.model.options import Options
from trainpace.stats.gates import MetricFacts
from trainpace.stats.interval import FALSE_ALARM_RATE


def check(
    options: Options | None = None,
    as_of: str | None = None,
    metric: str | None = None,
    confirm: bool = False,
    bisect: bool = False,
    time_limit: float | None = None,
    image: str | None = None,
) -> Report:
    """`confirm` measures suspects again, side by side; `bisect` then looks for their commits.

    `time_limit` and `image` are those of the cloud cluster, if the options name one.
    """
    options = options or Options()
    if options.cluster or time_limit or image:
        _check_cluster(options, confirm or bisect, time_limit, image)
    history = History(options, as_of, metric)
    night, closed = _check_all(history, history.groups())
    report = _report(history, night)
    if not report.results and (asked := [r for r in closed if r.metric == metric]):
        return replace(
            report, results=tuple(replace(without_head(r), verdict="missing") for r in asked)
        )
    if not report.results:
        raise TrainpaceError(
            f"there is nothing to check: no run is as old as {as_of}"
            if as_of and history.heads
            else "there is nothing to check: the main line has no stored runs; `trainpace run` on "
            "a clean main branch stores some, as does `trainpace import`"
        )
    if confirm or bisect:
        from trainpace.history.confirmation import confirm_suspects  # it loads all that measures

        report = confirm_suspects(report, history, night, bisect, time_limit, image)
        report = replace(report, results=tuple(worst_first(report.results)))
    return report


def _check_cluster(
    options: Options, measures: bool, time_limit: float | None, image: str | None
) -> None:
    """On every night, so that a mistake does not wait for the first one with a suspect."""
    from trainpace.measure.remote import check_cluster_flags

    if options.cluster and not measures:
        raise TrainpaceError(
            "check alone launches nothing; add --confirm or --bisect, or leave out --cluster"
        )
    check_cluster_flags(options, time_limit, image)


def check_history(history: History, groups: Groups) -> tuple[Report, list[Result]]:
    """For series that are already read: the report, and the results of retired series it omits.

    A history with no runs gives a report with no results.
    """
    night, closed = _check_all(history, groups)
    return _report(history, night), closed


def _check_all(history: History, groups: Groups) -> tuple[list[CheckedSeries], list[Result]]:
    alpha = FALSE_ALARM_RATE / max(_count_gated(history), 1)  # the Bonferroni correction
    night: list[CheckedSeries] = []
    retired: list[CheckedSeries] = []
    for _, machines in itertools.groupby(groups, lambda group: group[0].track.case):
        case: dict[TrackedSeries, CheckedSeries] = {}
        for group in machines:
            alone = {series: check_series(history, series, alpha) for series in group}
            current, ended = cross_series.across_bases(alone)
            case |= cross_series.across_metrics(history, current)
            retired += ended.values()
        night += cross_series.across_machines(case)
    newest_run = max([history.newest_left_out(), *(checked.last_run for checked in night)])
    night = cross_series.mark_missing(night, newest_run)
    night += [checked for checked in retired if checked.open_regression]
    night = cross_series.doubt_common_outliers(night)
    closed = [checked.result for checked in retired if not checked.open_regression]
    return [checked for checked in night if history.metric in (None, checked.result.metric)], closed


def _count_gated(history: History) -> int:
    count = 0
    for (case, _), same in itertools.groupby(history.heads, lambda head: (head.case, head.machine)):
        # Of a metric's bases, only one is judged tonight.
        heads = {(head.metric, head.unit.lower()): head for head in same}.values()
        gates = history.gates(case, {h.metric: MetricFacts(h.unit, h.better) for h in heads})
        count += sum(gates[head.metric].gates for head in heads)
    return count


def _report(history: History, night: Sequence[CheckedSeries]) -> Report:
    results = [checked.result for checked in night]
    if any(result.metric == SPEEDUP for result in results):
        from trainpace.stats.speedup import explain_speedups  # it loads all of a comparison

        results = explain_speedups(results)
    if history.all_heads and not (history.end or history.metric):
        results += _never_run(history)
    results, notes = apply_acceptance(results, history.options.accept)
    ran = {checked.head_environment for checked in night if checked.result.verdict != "missing"}
    machines = {known.machine for key, known in history.environments.items() if key in ran}
    return Report(
        tuple(worst_first(results)),
        _sides(history, night) if night else (),
        max(machines, key=repr) if len({machine.name for machine in machines}) == 1 else None,
        history.options.command_line,
        kind="check",
        notes=tuple(notes),
    )


def _never_run(history: History) -> Iterator[Result]:
    stored = {head.case for head in history.all_heads}
    cause = "the suite has it, but the main line has no run of it"
    context = HistoryContext(history.options.machine)
    for case in history.cases:
        if case not in stored and history.options.selects(case):
            yield Result(case, STEP_TIME, "missing", "s", "lower", cause=cause, history=context)


def _sides(history: History, night: Sequence[CheckedSeries]) -> tuple[Side, Side]:
    """The commonest baseline, and the newest run. Each result has its own in `history`."""

    def side(name: str, commit: str | None, key: str | None) -> Side:
        environment = history.environments.get(key or "")
        if environment is None:
            return Side(name, commit)
        return Side(name, commit, software=environment.software, packages=environment.packages)

    bases = Counter(
        (checked.result.standing.base_commit, checked.base_environment)
        for checked in night
        if checked.result.standing.base_time
    )
    base_commit, base_environment = bases.most_common(1)[0][0] if bases else (None, None)
    newest = max(night, key=lambda checked: checked.result.standing.head_time or "")
    day = f"{from_microseconds(newest.last_run):%Y-%m-%d}"
    head = side(day, newest.result.standing.head_commit, newest.head_environment)
    return side("baseline", base_commit, base_environment), head

"""What the overview leads with, and what it can be filtered by."""

from collections import defaultdict
from dataclasses import dataclass

from trainpace.model.comparison import Result
from trainpace.web.explanation import Explanation, current_explanation
from trainpace.web.reports import Reports
from trainpace.web.state import DashboardState, SeriesStatus, axes_of, natural_key, series_id

_PROBLEMS = ("failed", "regression", "inconclusive", "missing")


@dataclass(frozen=True)
class Problem:
    """Something that is wrong now. A case's crash or absence is one, whatever its metrics."""

    result: Result
    status: SeriesStatus | None  # None for a case of the suite that never ran
    metrics: list[str]  # of the case, with this verdict
    explanation: Explanation | None


def problems(state: DashboardState, reports: Reports) -> list[Problem]:
    """The worst first."""
    alike: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in state.check.results:
        if (result.counts or result.is_alarming) and result.verdict in _PROBLEMS:
            metric = result.metric if result.verdict in ("regression", "inconclusive") else ""
            alike[result.case, result.standing.machine, result.verdict, metric].append(result)
    every = []
    for results in alike.values():
        first = max(results, key=lambda result: result.speed)
        status = state.series.get(series_id(first))
        explanation = current_explanation(state, reports, status) if status else None
        every.append(Problem(first, status, [result.metric for result in results], explanation))
    return sorted(every, key=lambda problem: _PROBLEMS.index(problem.result.verdict))


def filters(state: DashboardState) -> list[tuple[str, str, list[str]]]:
    """Each one's name in the URL, its label and its values. One value is no choice."""
    axes: dict[str, set[str]] = defaultdict(set)
    for case, _ in state.cases:
        for axis, value in axes_of(case).items():
            axes[axis].add(value)
    every = [
        ("metric", "metric", {status.track.metric for status in state.series.values()}),
        ("machine", "machine", {machine for _, machine in state.cases}),
        *((f"axis.{axis}", axis, axes[axis]) for axis in sorted(axes)),
    ]
    return [
        (name, label, sorted(values, key=natural_key))
        for name, label, values in every
        if len(values) > 1
    ]

"""Why a series got worse: what was measured across that point, and what else changed there."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainpace.history.series import TrackedSeries
from trainpace.history.verdict import breaks_limit, with_context
from trainpace.history.weighing import weighed
from trainpace.model.case import AS_EDITED
from trainpace.model.comparison import Report, Result, Side
from trainpace.model.history import Change
from trainpace.model.metric import ANY_SPEED, COUNTS
from trainpace.model.packages import PackageChange, unlisted
from trainpace.model.round import StoredReport
from trainpace.model.units import relative_change, short_commit
from trainpace.report.causes import reasons
from trainpace.report.comparison import next_steps, result_table, value_cells
from trainpace.report.page import NextStep, Reason, Table, command
from trainpace.web.reports import Reports, machine_of, narrowed, side_names
from trainpace.web.state import DashboardState, SeriesStatus

# The narrowest pairs of commits whose reports are read. A bisection leaves about ten.
_MAX_PAIRS = 40
_TITLES = {
    "regression": "Why it got worse",
    "inconclusive": "Why it looks worse",
    "failed": "Why it fails",
}


@dataclass(frozen=True)
class CountChange:
    """An exact count on each side of the point."""

    series: SeriesStatus
    before: float
    after: float

    @property
    def cells(self) -> list[str]:
        """As a report's table has them."""
        result = replace(self.series.result, base=self.before, head=self.after)
        return value_cells(replace(result, change=relative_change(self.before, self.after)))


@dataclass(frozen=True)
class Measured:
    """One case of a stored comparison."""

    stored: StoredReport
    report: Report  # with that case alone
    result: Result  # of the metric in question

    @property
    def sides(self) -> list[str]:
        return side_names(self.report)

    @property
    def table(self) -> Table:
        return result_table(self.report, self.report.results)

    @property
    def first_cause(self) -> Reason | None:
        is_worse = self.result.verdict == "regression"
        return next((line for line in reasons(self.result) if line.size and is_worse), None)


class Explanation:
    """Of a series between two of its points, the `good` one and the `bad` one."""

    def __init__(
        self,
        state: DashboardState,
        reports: Reports,
        status: SeriesStatus,
        good: int,
        bad: int,
        change: Change | None = None,
    ) -> None:
        """Without a `change`, it is of what `check` finds wrong now."""
        self._state, self._reports = state, reports
        self.status, self.good, self.bad, self.change = status, good, bad, change
        self.commits = status.series.commits[good], status.series.commits[bad]

    @property
    def title(self) -> str:
        return _TITLES["regression" if self.change else self.status.result.verdict]

    @functools.cached_property
    def bisection(self) -> StoredReport | None:
        """The newest search that named one of the commits in between."""
        searches = (
            stored
            for stored in self._across
            if self._names_one_between(stored) and self._result_in(stored.report.results, True)
        )
        return max(searches, key=lambda stored: stored.time, default=None)

    @functools.cached_property
    def measured(self) -> Measured | None:
        """The narrowest comparison that has causes, or else shows it, or else covers all of it."""
        comparisons = []
        for stored in filter(self._has_no_other_change, self._across):
            results = self._reports.standing(stored)
            if result := self._result_in(results, worse=not self._is_whole(stored)):
                of_case = [other for other in results if other.case == result.case]
                comparisons.append(Measured(stored, narrowed(stored.report, of_case), result))
        search = self.bisection and self.bisection.bisection
        if self.bisection and search and (trial := search.confirmation):
            sides = tuple(Side(short_commit(name), name) for name in (trial.base, trial.head))
            report = Report((trial.result,), sides, flames=trial.flames, packages=trial.packages)
            comparisons.append(Measured(self.bisection, report, trial.result))
        return min(
            comparisons,
            key=lambda each: (not each.first_cause, each.result.verdict != self.verdict),
            default=None,
        )

    @functools.cached_property
    def confirmation(self) -> Result | None:
        """What `check --confirm` made of it, if it has measured the last good commit again."""
        suspect, case = self.status.result, self.status.track.case
        if self.change or self.verdict == "failed" or breaks_limit(suspect):
            return None
        again = (
            stored
            for stored in self._across
            if stored.report.sides[0].commit == self.commits[0]
            and self._is_whole(stored)
            and any(result.case == case for result in self._reports.standing(stored))
        )
        if (newest := max(again, key=lambda stored: stored.time, default=None)) is None:
            return None
        suspect = replace(suspect, cause=None, warnings=())
        result = weighed(suspect, newest.report, self._state.history)
        # What cleared an earlier night's code does not clear today's.
        is_current = newest.report.sides[-1].commit == suspect.standing.head_commit
        return result if is_current or result.standing.confirmed else None

    @functools.cached_property
    def counts(self) -> list[CountChange]:
        """Those that the history has at both points."""
        track, counts = self.status.track, []
        for other in self._state.cases[track.case, track.machine]:
            if other.track.metric in COUNTS and COUNTS[other.track.metric].unit == other.track.unit:
                before, after = (self._value_in(other.series, at) for at in (self.good, self.bad))
                if not (math.isnan(before) or math.isnan(after)):
                    counts.append(CountChange(other, before, after))
        return counts

    @functools.cached_property
    def packages(self) -> tuple[tuple[PackageChange, ...], bool]:
        """Those that changed, and whether the code did not."""
        if self.change:
            return self.change.packages, self.change.same_code
        return self._state.history.package_changes(self.status.series, self.good, self.bad)

    @property
    def environment(self) -> list[str]:
        """What else changed on the machine."""
        history, series = self._state.history, self.status.series
        differences = history.environment_changes(series, self.good, self.bad)
        return unlisted(self.change.environment if self.change else differences, self.packages[0])

    @property
    def next_steps(self) -> list[NextStep]:
        """How to learn what is not known yet, and then those of `check`."""
        search = self.bisection.bisection if self.bisection else None
        trial = search.confirmation if search else None
        good, bad = (trial.base, trial.head) if trial else self.commits
        words = short_commit(good), short_commit(bad), "-k", self.status.track.case
        is_range, steps = good and bad and good != bad, []
        if self.verdict == "failed":
            find = NextStep("To find the commit:", command("bisect", *words))
            return [find] if is_range and not search else []
        if is_range and not (self.measured and self.measured.first_cause):
            steps.append(NextStep("To measure it, and see its cause:", command("compare", *words)))
        if self.change:
            return steps
        result = self.confirmation or self.status.result
        if search:  # which leaves nothing to confirm, or to search
            result = with_context(result, confirmed=True, last_good=None)
        return steps + next_steps(Report((result,), kind="check"))

    @property
    def verdict(self) -> str:
        """What is to be explained."""
        is_crash = self.change is None and self.status.result.verdict == "failed"
        return "failed" if is_crash else "regression"

    @functools.cached_property
    def _across(self) -> list[StoredReport]:
        """The reports whose commits share a stretch of the line with these, the narrowest first."""
        good, bad = map(self._state.commits.places.get, self.commits)
        if good is None or bad is None:
            return []
        pairs = [
            pair
            for first, last, pair in self._reports.of_main_line
            if (first == last == bad if good == bad else first < min(last, bad) and good < last)
        ]
        return [
            stored
            for pair in pairs[:_MAX_PAIRS]
            for stored in self._reports.between(*pair)
            if self._is_of_this_machine(stored) and not stored.occasion.adds_packages
        ]

    def _places(self, stored: StoredReport) -> list[int]:
        """Of the good and the bad commit, and of the base and the head of one of `_across`."""
        commits, sides = self._state.commits, stored.report.sides
        names = (*self.commits, *(commits.by_name[side.commit or ""].name for side in sides))
        return [commits.places[name] for name in names]

    def _is_whole(self, stored: StoredReport) -> bool:
        """Whether it reaches around both points, under the suite's own gates."""
        good, bad, base, head = self._places(stored)
        return base <= good and bad <= head and not stored.occasion.is_trial

    def _has_no_other_change(self, stored: StoredReport) -> bool:
        """Its causes could be another change's. What came later is part of an open regression."""
        places, (_, _, base, head) = self._state.commits.places, self._places(stored)
        return not any(
            base < places.get(other.last_commit, base)
            and places.get(other.previous_commit, head) < head
            for other in self.status.changes
            if other.last_point <= self.good or (self.change and other.first_point >= self.bad)
        )

    def _names_one_between(self, stored: StoredReport) -> bool:
        """A shallow clone cannot place the culprit, but it lies between the search's ends."""
        culprit, places = stored.bisection and stored.bisection.commit, self._state.commits.places
        good, bad, base, head = self._places(stored)
        if culprit and culprit in places:
            return good < places[culprit] <= bad
        return bool(culprit) and good <= base and head <= bad

    def _is_of_this_machine(self, stored: StoredReport) -> bool:
        """An imported history may not know its machine."""
        names = self.status.track.machine, *self.status.result.standing.former_machines
        return machine_of(stored, self.status.track.case) in names or "unknown" in names

    def _result_in(self, results: Sequence[Result], worse: bool) -> Result | None:
        """That of this series. A comparison may have chosen another metric for the speed."""
        track = self.status.track
        for result in sorted(results, key=lambda each: not each.why):
            if self._reports.name(result.case.removesuffix(AS_EDITED)) != track.case:
                continue
            is_same = result.metric == track.metric or (result.speed and track.metric in ANY_SPEED)
            is_same |= result.verdict == self.verdict == "failed"
            if is_same and (result.verdict == self.verdict or not worse):
                return result
        return None

    def _value_in(self, other: TrackedSeries, point: int) -> float:
        """From the runs of that point, since a count is taken from only one of them."""
        series = self.status.series
        shared = np.isin(other.track.runs, series.track.runs[series.entries(point)])
        values = other.track.values[shared & other.track.usable]
        return float(values[-1]) if len(values) else math.nan


def current_explanation(
    state: DashboardState, reports: Reports, status: SeriesStatus
) -> Explanation | None:
    """Of a regression, a suspect or a crash that is open, if it is known where that began."""
    bad, series, result = status.first_bad_point, status.series, status.result
    if not bad or result.verdict not in _TITLES:
        return None
    last_good = result.standing.last_good
    earlier = (point for point in reversed(range(bad)) if series.commits[point] == last_good)
    return Explanation(state, reports, status, next(earlier, bad - 1), bad)


def explanations(
    state: DashboardState, reports: Reports, status: SeriesStatus
) -> Iterator[Explanation]:
    """Of what is wrong now, and then of each other change for the worse, the newest first."""
    if current := current_explanation(state, reports, status):
        yield current
    for change in reversed(status.changes):
        ends = change.first_point, change.last_point
        if change.verdict == "regression" and not (current and (current.good, current.bad) == ends):
            yield Explanation(state, reports, status, *ends, change)

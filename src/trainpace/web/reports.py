"""The stored reports of comparisons and bisections, as the dashboard may show them."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from trainpace.model.comparison import WORKING_TREE, Report, Result, Verdict
from trainpace.model.errors import NotFound
from trainpace.model.history import Annotations
from trainpace.model.round import PullRequest, StoredReport
from trainpace.model.units import short_commit
from trainpace.report.comparison import comparison_page
from trainpace.report.history import bisect_page
from trainpace.report.page import Page, Tone, describe_side
from trainpace.web.commits import Commit
from trainpace.web.state import DashboardState

Kind = Literal["comparison", "pull request", "rivals", "bisection"]
_KEPT_REPORTS = 64  # whole ones, in memory; each may hold flame graphs


@dataclass(frozen=True)
class Summary:
    """A comparison, a pull request's comparison or a bisection, in a list."""

    id: str
    time: datetime
    kind: Kind
    verdict: Verdict  # of a bisection: that of its ends if it names a culprit, or inconclusive
    headline: str
    tone: Tone
    sides: Sequence[str]  # the base first
    commits: Sequence[str]  # of the sides, and a bisection's culprit
    cases: Sequence[str]
    machines: Sequence[str]
    command: str
    branch: str
    pull_request: PullRequest | None

    @property
    def text(self) -> str:
        """What a search looks through, beside its `hashes`."""
        pull = self.pull_request
        words = [f"#{pull.number} !{pull.number} {pull.title}" if pull else "", self.branch]
        words += [self.kind, self.headline, self.command, *self.machines, *self.sides, *self.cases]
        return " ".join(words).lower()

    @property
    def hashes(self) -> str:
        return " ".join([self.id, *self.commits]).lower()


class Reports:
    """Those that -k and --machine leave, newest first.

    A report never changes, so the summaries of an `earlier` state are kept.
    """

    def __init__(self, state: DashboardState, earlier: "Reports | None" = None) -> None:
        self._state, runs = state, state.runs
        self.listed = runs.listed_reports() if runs else []
        self._annotations = runs.annotations if runs else Annotations()
        self.shown = functools.lru_cache(_KEPT_REPORTS)(self._read)
        self._summaries: dict[str, Summary | None] = {}
        if earlier and earlier._annotations.renames == self._annotations.renames:
            self._summaries = earlier._summaries

    def find(self, uid: str) -> StoredReport:
        if (stored := self.shown(uid)) is None:
            raise NotFound("there is no such comparison")
        return stored

    def summaries(self) -> list[Summary]:
        """The steps of a bisection are on its page, and not in the list."""
        for listed in self.listed:
            if listed.uid not in self._summaries:
                stored = self.shown(listed.uid)
                is_listed = stored and not stored.occasion.is_trial
                self._summaries[listed.uid] = summary_of(stored) if stored and is_listed else None
        return [summary for listed in self.listed if (summary := self._summaries[listed.uid])]

    @functools.cached_property
    def pairs(self) -> Mapping[tuple[Commit, Commit], Sequence[str]]:
        """The reports' uids, by their base and head. These may be one commit."""
        pairs: dict[tuple[Commit, Commit], list[str]] = defaultdict(list)
        of_commits = [listed for listed in self.listed if listed.base and listed.head]
        for listed in of_commits:
            base, head = (self._state.commits.by_name.get(name or "") for name in listed[1:3])
            if base and head:
                pairs[base, head].append(listed.uid)
        return dict(pairs)

    @functools.cached_property
    def of_main_line(self) -> list[tuple[int, int, tuple[Commit, Commit]]]:
        """Those of `pairs` that lie on it, each after its two places, the narrowest first."""
        places = self._state.commits.places
        placed = (
            (places[base.name], places[head.name], (base, head))
            for base, head in self.pairs
            if base.name in places and head.name in places
        )
        return sorted(placed, key=lambda each: each[1] - each[0])

    def between(self, base: Commit, head: Commit) -> list[StoredReport]:
        """In this direction, bisections too. Those that say most of the commits alone come first.

        A bisection's step has a tolerance of its own, and added packages have their own effect.
        """
        every = filter(None, map(self.shown, self.pairs.get((base, head), ())))
        return sorted(every, key=lambda each: (each.occasion.adds_packages, each.occasion.is_trial))

    def measured(self, base: Commit, head: Commit) -> StoredReport | None:
        """The first report in this direction that still stands for some case."""
        return next(filter(self.standing, self.between(base, head)), None)

    def measured_pairs(self) -> Iterator[tuple[tuple[Commit, Commit], StoredReport]]:
        """Each two different commits that have such a report, with it, newest first."""
        for base, head in self.pairs:
            if base != head and (stored := self.measured(base, head)):
                yield (base, head), stored

    def of_axis(self, axis: str) -> Iterator[StoredReport]:
        """Those of `compare --by`."""
        return filter(None, (self.shown(each.uid) for each in self.listed if each.axis == axis))

    def name(self, case: str) -> str:
        """What a report's case is called today."""
        return self._annotations.name(case)

    def series_key(self, stored: StoredReport, result: Result) -> tuple[str, str]:
        """Its case and machine, as the history has them."""
        return self.name(result.case), machine_of(stored, result.case)

    def excluded_cases(self, stored: StoredReport) -> set[str]:
        """Those of which a run that it rests on has been excluded since."""
        runs = self._state.runs
        return runs.excluded_from_reports.get(stored.uid, set()) if runs else set()

    def standing(self, stored: StoredReport) -> list[Result]:
        """The results that may stand for a pair of commits or of rivals."""
        excluded = self.excluded_cases(stored)
        return [
            result
            for result in (() if stored.bisection else stored.report.results)
            if excluded.isdisjoint(map(self.name, (result.case, result.against or result.case)))
        ]

    def _read(self, uid: str) -> StoredReport | None:
        """Without the paths of logs, which are of the machine that measured."""
        options, runs = self._state.options, self._state.runs
        stored = runs.report(uid) if runs else None
        if stored is None:
            return None
        results = [
            result
            for result in stored.report.results
            if options.selects(self.name(result.case))
            and options.machine in ("", machine_of(stored, result.case))
        ]
        report = narrowed(stored.report, [replace(result, log=None) for result in results])
        if bisection := stored.bisection:
            trials = (replace(t, result=replace(t.result, log=None)) for t in bisection.trials)
            bisection = replace(bisection, trials=tuple(trials))
        return replace(stored, report=report, bisection=bisection) if results else None


def narrowed(report: Report, results: Sequence[Result]) -> Report:
    """With only these of its results, and their cases' flame graphs."""
    cases = {result.case for result in results}
    flames = tuple(flame for flame in report.flames if flame.case in cases)
    return replace(report, results=tuple(results), flames=flames)


def machine_of(stored: StoredReport, case: str) -> str:
    """Where the case ran last. On a cluster, each has its own."""
    machine = (stored.report.other_machines.get(case) or [stored.report.machine])[-1]
    return machine.name if machine else ""


def side_names(report: Report) -> list[str]:
    return [short_commit(describe_side(side)) for side in report.sides]


def page_of(stored: StoredReport) -> Page:
    """What the terminal showed."""
    return bisect_page(stored.bisection) if stored.bisection else comparison_page(stored.report)


def summary_of(stored: StoredReport) -> Summary:
    report, bisection, occasion = stored.report, stored.bisection, stored.occasion
    page, verdict = page_of(stored), report.verdict
    kind: Kind = "rivals" if report.by else "comparison"
    kind = "pull request" if occasion.pull_request else kind
    commits = [side.commit for side in report.sides]
    if bisection:
        kind, verdict = "bisection", report.results[0].verdict
        verdict = verdict if bisection.culprit else "inconclusive"
        commits += [bisection.commit, *bisection.candidates]
    is_of_checkout = any(side.name.startswith(WORKING_TREE) for side in report.sides)
    return Summary(
        stored.uid,
        stored.time,
        kind,
        verdict,
        page.headline,
        page.tone,
        side_names(report),
        list(dict.fromkeys(filter(None, commits))),
        list(dict.fromkeys(result.case for result in report.results)),
        list(dict.fromkeys(machine_of(stored, result.case) for result in report.results)),
        report.command,
        occasion.branch if occasion.pull_request or is_of_checkout else "",
        occasion.pull_request,
    )

"""The dashboard's pages. They link to each other by relative paths, live or as files."""

import functools
import itertools
import typing
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainpace.model.comparison import WORST_FIRST
from trainpace.model.errors import NotFound
from trainpace.model.history import ListedRun, from_microseconds
from trainpace.model.run import Status
from trainpace.report.charts import (
    change_figures,
    metrics_in_order,
    rival_figures,
    run_charts,
    scaling_charts,
)
from trainpace.report.comparison import comparison_page, headline, headline_tone
from trainpace.report.history import changes_page
from trainpace.report.page import NextStep, Page, command, shown_metrics
from trainpace.report.runs import scaling_page
from trainpace.web import overview, run_page
from trainpace.web.charts import history_chart, point_rows
from trainpace.web.commits import Commit
from trainpace.web.explanation import explanations
from trainpace.web.listing import Listing, Search, page_of_runs, page_of_summaries
from trainpace.web.pairs import (
    CommitComparison,
    compare_commits,
    histories,
    usual_bases,
)
from trainpace.web.rendering import render
from trainpace.web.reports import Kind, Reports, page_of, summary_of
from trainpace.web.rivals import rival_axes, rivalries
from trainpace.web.state import DashboardState, page_id

# These keep each page small enough to load in a second.
LIVE_POINTS = 20_000  # drawn of a series by `serve`
MAX_COMMITS = 1000  # to choose from
MAX_FINDINGS = 200
MAX_PAIRS = 30  # that `compare` measured, under the choice of two commits
MAX_OPEN_PROBLEMS = 6  # the others are folded away
POINT_ROWS = 15  # in the table under a series


@dataclass(frozen=True)
class StaticSite:
    """How the pages of `site` differ from live ones."""

    version: str  # it differs whenever a page may
    runs: Sequence[ListedRun]  # the only ones that have a page, the latest first
    points: int  # that are drawn of a series
    logs: bool


class Pages:
    """The pages of one state, as HTML."""

    def __init__(
        self, state: DashboardState, site: StaticSite | None = None, earlier: "Pages | None" = None
    ) -> None:
        self.state, self._site = state, site
        self.reports: Reports = Reports(state, earlier.reports if earlier else None)
        self._logs = site is None or site.logs
        self._run_pages = {run.id: run.uid for run in site.runs} if site else {}

    @functools.cached_property
    def axes(self) -> dict[str, list[list[str]]]:
        return rival_axes(self.state)

    @functools.cached_property
    def bases(self) -> dict[Commit, Commit]:
        return usual_bases(self.state, self.reports)

    def overview(self) -> str:
        state, statuses = self.state, self.state.series.values()
        verdicts = Counter(status.result.verdict for status in statuses)
        last_run = max((int(status.series.times.max()) for status in statuses), default=0)
        return self._render(
            "overview",
            headline=headline(state.check),
            tone=headline_tone(state.check),
            problems=overview.problems(state, self.reports),
            crashed_runs=self._crashed_runs,
            max_open=MAX_OPEN_PROBLEMS,
            tally={verdict: verdicts[verdict] for verdict in WORST_FIRST if verdicts[verdict]},
            filters=overview.filters(state),
            last_run=from_microseconds(last_run),
        )

    def changes(self) -> str:
        page, findings = changes_page(self.state.changes), self.state.changes.findings
        groups = page.tables[0].groups if page.tables else ()
        shown = list(zip(reversed(findings[-MAX_FINDINGS:]), groups, strict=False))
        return self._render("changes", page=page, findings=shown)

    def series(self, key: str) -> str:
        status = self.state.status(key)
        series, track = status.series, status.track
        first = max(len(series) - (self._site.points if self._site else LIVE_POINTS), 0)
        run_pages = self._run_pages
        if self._site is None:
            shown = (series.points >= first) | track.excluded
            run_pages = self.state.uids(track.runs[shown].tolist())
        return self._render(
            "series",
            "../",
            status=status,
            chart=history_chart(status, first, run_pages),
            explanations=list(explanations(self.state, self.reports, status)),
            crashed_runs=self._crashed_runs,
            rows=list(point_rows(series, range(len(series))[::-1][:POINT_ROWS])),
            excluded=track.take(track.excluded),
            run_pages=run_pages,
        )

    def runs(self, search: Search | None = None) -> str:
        if self._site:
            listing = Listing(self._site.runs, len(self._site.runs))
        else:
            listing = page_of_runs(self.state, search or Search())
        return self._render("runs", listing=listing, choices={"status": typing.get_args(Status)})

    def run(self, uid: str) -> str:
        state, (listed, stored) = self.state, self.state.run(uid)
        run, context, queries = stored.run, stored.context, state.runs
        links = run_page.series_links(state, listed)
        comparison = queries.comparison_of(context.round) if queries and context.round else None
        return self._render(
            "run",
            "../",
            uid=uid,
            run=run,
            context=context,
            exclusion=queries and queries.annotations.excluded.get(uid),
            history=next(iter(links.values()), None),
            histories={status.track.metric: link for status, link in links.items()},
            comparison=comparison and self.reports.shown(comparison),
            metrics=metrics_in_order(shown_metrics(run)),
            charts=run_charts(run),
            ranks=run_page.rank_columns(run),
            launch=list(run_page.launch_facts(run, context)),
            environment=list(run_page.environment_facts(run, context)),
            log=run_page.last_lines(state, run) if self._logs else None,
        )

    def comparisons(self, search: Search | None = None) -> str:
        every = self.reports.summaries()
        if self._site:
            listing = Listing(every, len(every))
        else:
            listing = page_of_summaries(every, search or Search())
        choices = {"kind": typing.get_args(Kind), "verdict": WORST_FIRST}
        return self._render("comparisons", listing=listing, choices=choices)

    def comparison(self, uid: str) -> str:
        """One stored report, as the terminal showed it."""
        reports, stored = self.reports, self.reports.find(uid)
        report, bisection = stored.report, stored.bisection
        figures = (rival_figures if report.by else change_figures)(report.results)
        cases = {r.case: reports.series_key(stored, r) for r in report.results}
        return self._render(
            "comparison",
            "../",
            stored=stored,
            summary=summary_of(stored),
            page=page_of(stored),
            drawn=[] if bisection else figures,
            flames=bisection.flames if bisection else report.flames,
            histories=histories(self.state, cases),
            excluded=sorted(reports.excluded_cases(stored)),
        )

    def as_measured(self, base: Commit, head: Commit) -> tuple[Commit, Commit]:
        """Two commits that were measured only the other way round are shown that way."""
        forward, backward = self.reports.measured(base, head), self.reports.measured(head, base)
        return (head, base) if backward and not forward else (base, head)

    def pair(self, base: Commit, head: Commit) -> str:
        """The part of compare.html that is about two commits, in this direction."""
        reports = self.reports
        sections = [
            (comparison, _comparison_page(comparison), change_figures(comparison.report.results))
            for comparison in compare_commits(self.state, reports, base, head)
        ]
        shown = {comparison.measured.uid for comparison, _, _ in sections if comparison.measured}
        return self._render(
            "pair",
            base=base.name,
            head=head.name,
            sections=sections,
            one_way=self.as_measured(head, base) == (base, head),
            others=[summary_of(s) for s in reports.between(base, head) if s.uid not in shown],
        )

    def compare(self, base: str = "", head: str = "", **shown: Any) -> str:
        """The page that asks for two commits, with what is `shown` of them."""
        commits = self.state.commits.all
        offered = {base, head, *(commit.name for commit in commits[-MAX_COMMITS:])}
        measured = (pair for pair, _ in self.reports.measured_pairs())
        return self._render(
            "compare",
            "",
            base=base,
            head=head,
            commits=[commit for commit in commits if commit.name in offered],
            pairs=list(itertools.islice(measured, MAX_PAIRS)),
            **{"pair": None, "problem": None} | shown,
        )

    def rivals(self, key: str | None = None) -> str:
        axes = {page_id(axis): axis for axis in self.axes}
        if key is not None and key not in axes:
            raise NotFound("no stored cases differ on that axis")
        axis = axes[key] if key else next(iter(self.axes), None)
        every = rivalries(self.state, self.reports, axis, self.axes[axis]) if axis else ()
        sections = [
            (rivalry, rival_figures(rivalry.report.results), comparison_page(rivalry.report))
            for rivalry in every
        ]
        return self._render("rivals", "../" if key else "", axes=axes, axis=axis, sections=sections)

    def scaling(self) -> str:
        scaling = self.state.scaling()
        if not scaling.curves:
            return self._render("scaling", page=None, sections=[])
        page = scaling_page(scaling)
        sections = [
            (replace(page.tables[0], groups=[group]), scaling_charts(curve))
            for group, curve in zip(page.tables[0].groups, scaling.curves, strict=True)
        ]
        return self._render("scaling", page=page, sections=sections)

    @functools.cached_property
    def _crashed_runs(self) -> dict[str, str]:
        """By a series' id, the uid of its run that crashed, if that has a page."""
        crashed = self.state.crashed_runs.items()
        return {key: run.uid for key, run in crashed if not self._site or run.id in self._run_pages}

    def _render(self, template: str, root: str = "", **values: Any) -> str:
        values |= {"state": self.state, "commit_links": self.state.commit_links, "logs": self._logs}
        return render(template, root, self._site.version if self._site else None, **values)


# The pages that take no parameter, by their files. A site's index is written last.
TOP_PAGES: dict[str, Callable[[Pages], str]] = {
    "changes.html": Pages.changes,
    "rivals.html": Pages.rivals,
    "scaling.html": Pages.scaling,
    "index.html": Pages.overview,
}


def _comparison_page(comparison: CommitComparison) -> Page:
    page = comparison_page(comparison.report)
    if comparison.measured:
        return page
    measure = command("compare", *(side.name for side in comparison.report.sides))
    advice = "A verdict needs three launches per side. To measure them side by side:"
    return replace(page, next_steps=[NextStep(advice, measure)], facts=())

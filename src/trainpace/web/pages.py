"""The dashboard's pages. They link to each other by relative paths, live or as files."""

import functools
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import jinja2

from trainpace.model.comparison import WORST_FIRST, Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import ListedRun, short_id
from trainpace.model.metric import STANDARD
from trainpace.model.run import Context, Run
from trainpace.model.secrets import Redactor
from trainpace.model.units import format_duration, format_value, short_commit
from trainpace.report import html
from trainpace.report.charts import (
    change_figures,
    metrics_in_order,
    rival_figures,
    run_charts,
    scaling_charts,
)
from trainpace.report.comparison import comparison_page, headline, verdict_label
from trainpace.report.history import changes_page
from trainpace.report.page import NextStep, Page, command, shown_metrics
from trainpace.report.runs import scaling_page
from trainpace.web.charts import abbreviate, history_chart, point_rows, sparkline
from trainpace.web.comparisons import (
    CommitComparison,
    compare_commits,
    measured_pairs,
    rival_axes,
    rivalries,
    was_measured,
)
from trainpace.web.state import (
    Commit,
    DashboardState,
    Log,
    NotFound,
    axes_of,
    id_of_series,
    natural_key,
    page_id,
    series_id,
)

# BokehJS styles its canvas with inline styles. No script is inline.
CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'self'"
)

# These keep each page small enough to load in a second.
LIVE_POINTS = 20_000  # drawn of a series by `serve`
MAX_COMMITS = 1000  # to choose from
MAX_FINDINGS = 200
MAX_LISTED_RUNS = 200
MAX_PAIRS = 30  # that `compare` measured
MAX_OPEN_PROBLEMS = 6  # the others are folded away
POINT_ROWS = 15  # in the table under a series
LOG_LINES = 200
_LOG_BYTES = 32 << 10

_PROBLEMS = ("failed", "regression", "inconclusive", "missing")
_STOPS = {
    "steps": "at its number of steps",
    "duration": "at its duration",
    "steady": "once its speed was steady",
}


class Pages:
    """The pages of one state, as HTML.

    A static site gives `paged_runs`, the only runs that have a page, and may draw fewer `points`
    and leave out the `logs`.
    """

    def __init__(
        self,
        state: DashboardState,
        paged_runs: Sequence[ListedRun] | None = None,
        points: int = LIVE_POINTS,
        logs: bool = True,
    ) -> None:
        self.state, self._paged_runs, self._points, self._logs = state, paged_runs, points, logs
        self._run_pages = {run.id: run.uid for run in paged_runs or ()}

    @functools.cached_property
    def pairs(self) -> list[tuple[Commit, Commit]]:
        return measured_pairs(self.state, MAX_PAIRS)

    @functools.cached_property
    def axes(self) -> dict[str, list[list[str]]]:
        return rival_axes(self.state)

    def overview(self) -> str:
        state, statuses = self.state, self.state.series.values()
        verdicts = Counter(status.result.verdict for status in statuses)
        return self._render(
            "overview",
            headline=headline(state.check),
            problems=_problems(state),
            max_open=MAX_OPEN_PROBLEMS,
            tally={verdict: verdicts[verdict] for verdict in WORST_FIRST if verdicts[verdict]},
            filters=_filters(state),
            newest=max((status.series.time(-1) for status in statuses), default=None),
        )

    def changes(self) -> str:
        page, findings = changes_page(self.state.changes), self.state.changes.findings
        groups = page.tables[0].groups if page.tables else ()
        shown = list(zip(reversed(findings[-MAX_FINDINGS:]), groups, strict=False))
        return self._render("changes", page=page, findings=shown)

    def series(self, key: str) -> str:
        status = self.state.status(key)
        series, track = status.series, status.track
        first = max(len(series) - self._points, 0)
        run_pages = self._run_pages
        if self._paged_runs is None:
            shown = (series.points >= first) | track.excluded
            run_pages = self.state.uids(track.runs[shown].tolist())
        return self._render(
            "series",
            "../",
            status=status,
            chart=history_chart(status, first, run_pages),
            rows=list(point_rows(series, range(len(series))[::-1][:POINT_ROWS])),
            excluded=track.take(track.excluded),
            run_pages=run_pages,
        )

    def runs(self) -> str:
        if self._paged_runs is None:
            return self._render("runs", listed=self.state.newest_runs(MAX_LISTED_RUNS))
        return self._render("runs", listed=self._paged_runs[:MAX_LISTED_RUNS])

    def run(self, uid: str) -> str:
        state, (_, stored) = self.state, self.state.run(uid)
        run, context = stored.run, stored.context
        log = state.log(run.log, _LOG_BYTES) if self._logs else None
        keys = {
            metric: id_of_series(
                run.source, metric, context.machine.name, series.unit, series.basis
            )
            for metric, series in run.metrics.items()
        }
        return self._render(
            "run",
            "../",
            uid=uid,
            run=run,
            context=context,
            exclusion=state.runs and state.runs.annotations.excluded.get(uid),
            histories={metric: key for metric, key in keys.items() if key in state.series},
            metrics=metrics_in_order(shown_metrics(run)),
            charts=run_charts(run),
            ranks=_rank_columns(run),
            launch=list(_launch_facts(run, context)),
            environment=list(_environment_facts(run, context)),
            log=log and _last_lines(log),
        )

    def compare(self, base: Commit, head: Commit, root: str = "") -> str:
        """Two commits that were measured only the other way round are shown that way."""
        state = self.state
        forward, backward = was_measured(state, base, head), was_measured(state, head, base)
        if backward and not forward:
            base, head = head, base
        sections = [
            (comparison, _comparison_page(comparison), change_figures(comparison.report.results))
            for comparison in compare_commits(state, base, head)
        ]
        return self.choice(
            base.name, head.name, root, sections=sections, one_way=forward != backward
        )

    def choice(self, base: str = "", head: str = "", root: str = "", **shown: Any) -> str:
        """The page that asks for two commits, with what is `shown` of them."""
        commits = self.state.commits.all
        offered = {base, head, *(commit.name for commit in commits[-MAX_COMMITS:])}
        return self._render(
            "compare",
            root,
            base=base,
            head=head,
            commits=[commit for commit in commits if commit.name in offered],
            pairs=self.pairs,
            **{"sections": None, "problem": None} | shown,
        )

    def rivals(self, key: str | None = None) -> str:
        axes = {page_id(axis): axis for axis in self.axes}
        if key is not None and key not in axes:
            raise NotFound("no stored cases differ on that axis")
        axis = axes[key] if key else next(iter(self.axes), None)
        sections = [
            (rivalry, rival_figures(rivalry.report.results), comparison_page(rivalry.report))
            for rivalry in (rivalries(self.state, axis, self.axes[axis]) if axis else ())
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

    def _render(self, template: str, root: str = "", **values: Any) -> str:
        values |= {"state": self.state, "commit_links": self.state.commit_links, "logs": self._logs}
        return render(template, root, live=self._paged_runs is None, **values)


# The pages that take no parameter, by their files. A site's index is written last.
TOP_PAGES: dict[str, Callable[[Pages], str]] = {
    "changes.html": Pages.changes,
    "runs.html": Pages.runs,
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


# The overview.


@dataclass(frozen=True)
class Problem:
    """Something that is wrong now. A case's crash or absence is one, whatever its metrics."""

    result: Result
    series: str | None  # its id; None for a case of the suite that never ran
    other_metrics: list[str]  # of the case, with the same verdict


def _problems(state: DashboardState) -> list[Problem]:
    alike: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in state.check.results:
        if result.counts and result.verdict in _PROBLEMS:
            metric = result.metric if result.verdict in ("regression", "inconclusive") else ""
            alike[result.case, result.standing.machine, result.verdict, metric].append(result)
    problems = []
    for first, *others in alike.values():
        key = series_id(first)
        problems.append(
            Problem(first, key if key in state.series else None, [r.metric for r in others])
        )
    return sorted(problems, key=lambda problem: _PROBLEMS.index(problem.result.verdict))


def _filters(state: DashboardState) -> list[tuple[str, str, list[str]]]:
    """Each one's name in the URL, its label and its values. One value is no choice."""
    axes: dict[str, set[str]] = defaultdict(set)
    for case, _ in state.cases:
        for axis, value in axes_of(case).items():
            axes[axis].add(value)
    filters = [
        ("metric", "metric", {status.track.metric for status in state.series.values()}),
        ("machine", "machine", {machine for _, machine in state.cases}),
        *((f"axis.{axis}", axis, axes[axis]) for axis in sorted(axes)),
    ]
    return [
        (name, label, sorted(values, key=natural_key))
        for name, label, values in filters
        if len(values) > 1
    ]


# The page of one run.


def _rank_columns(run: Run) -> dict[str, list[str]]:
    """Of their table, for the figures that some rank gave."""
    columns = {}
    for metric in metrics_in_order({key for rank in run.ranks for key in rank} & STANDARD.keys()):
        unit = run.metrics[metric].unit if metric in run.metrics else STANDARD[metric].unit or ""
        values = (rank.get(metric) for rank in run.ranks)
        columns[metric] = [format_value(None if isinstance(v, str) else v, unit) for v in values]
    return columns


def _launch_facts(run: Run, context: Context) -> Iterator[tuple[str, str]]:
    why_apart = "uncommitted changes" if context.dirty else "a comparison, or a branch"
    steps = None if run.first_step is None else f"{run.first_step:,} to {run.last_step or 0:,}"
    facts = {
        "history": "the main line" if context.mainline else f"kept apart: {why_apart}",
        "side": None if context.mainline else run.side,
        "schedule": "turns, beside the other side" if run.schedule == "turns" else None,
        "steadied by": ", ".join(run.steadying),
        "steps": steps,
        "stopped": _STOPS.get(run.stop or ""),
        "took": format_duration(run.seconds) if run.seconds else None,
        "exit code": None if run.exit_code is None or run.stop else str(run.exit_code),
        "seed": None if run.seed is None else str(run.seed),
        "format": run.format,
    }
    return ((name, text) for name, text in facts.items() if text)


def _environment_facts(run: Run, context: Context) -> Iterator[tuple[str, str]]:
    machine = context.machine
    facts = {
        "machine": machine.label,
        "CPU": f"{machine.cpus}× {machine.cpu}" if machine.cpus else machine.cpu,
        "memory": format_value(machine.memory_mib, "MiB") if machine.memory_mib else None,
        "GPU": f"{machine.gpus}× {machine.gpu}" if machine.gpus else machine.gpu,
        "driver": machine.driver,
        "system": machine.system,
    }
    imports = ", ".join(map(" ".join, (run.packages or {}).items()))
    facts |= {**context.software, "imports": imports}
    return ((name, text) for name, text in facts.items() if text)


def _last_lines(log: Log) -> Log:
    """As a terminal would show them: of a line that was redrawn, the last drawing."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in log.text.rstrip().split("\n")]
    return Log("\n".join(lines[-LOG_LINES:]), log.whole and len(lines) <= LOG_LINES)


# What all pages share.


def render(template: str, root: str, live: bool = True, **values: Any) -> str:
    """`root` leads from the page to the top of the site."""
    # Not every browser takes a file's neighbours for its own origin.
    policy = None if live else CONTENT_POLICY.replace("'self'", "'self' file:")
    page = _templates().get_template(f"{template}.html")
    return page.render({"commit_links": None} | values, root=root, live=live, policy=policy)


@functools.cache
def assets() -> dict[str, str]:
    """The scripts and style sheets, by their names under assets/."""
    bokeh = html.bokeh_script()
    if bokeh is None:
        raise TrainpaceError(f"the dashboard needs the web extra; {html.INSTALL_HINT}")
    shared = ("style.css", "page.js", "plot.js", "charts.js", "flame.js")
    folder = resources.files(__package__).joinpath("static")
    return {
        html.BOKEH_FILE: bokeh,
        **{name: html.static_file(name) for name in shared},
        **{file.name: file.read_text(encoding="utf-8") for file in folder.iterdir()},
    }


@functools.cache
def assets_version() -> str:
    """Part of each asset's address, so that a browser may keep it until any of them changes."""
    return hashlib.sha256(repr(sorted(assets().items())).encode()).hexdigest()[:10]


@functools.cache
def _templates() -> jinja2.Environment:
    environment, redactor = html.templates(__package__), Redactor()
    printable = environment.finalize or str
    # All that a page prints passes here, but for markup, which is made of what the store gave.
    environment.finalize = lambda value: printable(
        redactor.text(value) if type(value) is str else value
    )
    functions = (abbreviate, axes_of, page_id, series_id, short_commit, sparkline, verdict_label)
    environment.globals |= {function.__name__: function for function in functions}
    environment.globals["assets_version"] = assets_version()
    environment.filters["short_id"] = short_id
    environment.tests["hash"] = re.compile("[0-9a-f]{7,64}").fullmatch
    return environment

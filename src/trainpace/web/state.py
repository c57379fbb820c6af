"""What the dashboard shows: the stored history, with the verdicts of `check` and `changes`."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from urllib.parse import urlencode

import numpy as np

from trainpace.history.changes import find_changes
from trainpace.history.check import check_history
from trainpace.history.series import History, TrackedSeries
from trainpace.measure.scale import stored_curves
from trainpace.model.case import parse_topology, topology_label
from trainpace.model.comparison import Result
from trainpace.model.errors import NotFound
from trainpace.model.history import Change, ListedRun, Track, series_label, to_microseconds
from trainpace.model.options import Options
from trainpace.model.outcomes import Scaling
from trainpace.model.run import Floats
from trainpace.report.charts import abbreviate, point_addresses
from trainpace.stats.changes.segmentation import Segmentation, find_segmentation
from trainpace.store.queries import Queries, RunFilter
from trainpace.store.rows import StoredRun
from trainpace.store.store import open_store
from trainpace.suite.project import Project
from trainpace.web.commits import Commits, commit_links

# The newest runs off the main line that are looked through for commits, cases and machines.
MAX_OFF_MAIN_LINE = 20_000
_AXIS = re.compile(r"(?:^|,)([A-Za-z_][\w-]*)=")


@dataclass(frozen=True, eq=False)
class SeriesStatus:
    """One series, with what `check` and `changes` say of it."""

    id: str  # the same in every store
    series: TrackedSeries
    result: Result
    changes: tuple[Change, ...]
    label: str  # its metric, and its basis if the case has that metric on another too

    @property
    def track(self) -> Track:
        return self.series.track

    @property
    def times(self) -> list[str]:
        """Of its points, to the minute."""
        minutes = np.datetime_as_string(self.series.times.astype("datetime64[us]"), unit="m")
        return [time.replace("T", " ") for time in minutes.tolist()]

    def link(self, point: int | None = None) -> str:
        """To its page, from the top of the site, with that point selected."""
        if point is None:
            return f"series/{self.id}.html"
        commits = self.series.commits
        commit = commits[point]
        is_alone = commit and commits.count(commit) == 1  # as most are, which saves the rest
        address = abbreviate(commit) if is_alone else None
        query = urlencode({"point": address or point_addresses(commits, self.times)[point]})
        return f"{self.link()}?{query}"

    def anchor(self, point: int) -> str:
        """On its page, the id of the explanation that ends at that point."""
        return f"why-{self.series.time(point):%Y%m%d%H%M%S}"

    def first_point_of(self, change: Change) -> int:
        """The first that differs."""
        measured = self.series.measured
        return int(measured[measured.searchsorted(change.first_point, "right")])

    def point_of_run(self, run_id: int) -> int | None:
        """None for a run that is excluded, or is not of this series."""
        points = self.series.points[self.track.runs == run_id]
        return next(iter(points[points >= 0].tolist()), None)

    @property
    def first_bad_point(self) -> int | None:
        """Where its open regression, or its crashes, began."""
        if not (time := self.result.standing.first_bad_time):
            return None
        points = np.flatnonzero(self.series.times == to_microseconds(datetime.fromisoformat(time)))
        commits, commit = self.series.commits, self.result.standing.first_bad
        return next((point for point in points.tolist() if commits[point] == commit), None)


class DashboardState:
    """The history as it stood at one moment, narrowed by -k and --machine, and judged once.

    `earlier_fits` are the `fits` of an earlier state, so that only series that have changed since
    are fitted again.
    """

    def __init__(
        self,
        options: Options,
        repo_url: str | None = None,
        earlier_fits: Mapping[bytes, Segmentation] | None = None,
    ) -> None:
        self.options, self._earlier_fits = options, earlier_fits or {}
        self.fits: dict[bytes, Segmentation] = {}  # by a digest of the values
        self.history = History(options, segment=self._segment)
        self.store = self.history.store
        self.runs = Queries(self.store.database, options.machine) if self.store else None
        self.commit_links = commit_links(self.history.project.repo, repo_url)
        groups = list(self.history.groups())
        self.check, retired = check_history(self.history, groups)
        self.changes = find_changes(self.history, groups)
        results = {series_id(result): result for result in (*self.check.results, *retired)}
        changes: dict[str, list[Change]] = defaultdict(list)
        for change in self.changes.rows:
            changes[series_id(change)].append(change)
        self.series = {
            key: SeriesStatus(key, series, results[key], tuple(changes[key]), _label(series, group))
            for group in groups
            for series in group
            if (key := series_id(series.track)) in results
        }

    def _segment(self, values: Floats) -> Segmentation:
        key = hashlib.sha256(values.tobytes()).digest()
        self.fits[key] = self._earlier_fits.get(key) or find_segmentation(values)
        return self.fits[key]

    @functools.cached_property
    def cases(self) -> dict[tuple[str, str], list[SeriesStatus]]:
        """The series by case and machine, with each case's speed first."""

        def order(status: SeriesStatus) -> tuple[object, ...]:
            case, result = status.track.case, status.result
            place = natural_key(case), case, status.track.machine, bool(status.series.retired)
            return *place, not result.speed, not result.gate

        cases: dict[tuple[str, str], list[SeriesStatus]] = defaultdict(list)
        for status in sorted(self.series.values(), key=order):
            cases[status.track.case, status.track.machine].append(status)
        return dict(cases)

    @functools.cached_property
    def off_main_line(self) -> list[ListedRun]:
        """The newest runs of comparisons, pull requests and dirty trees."""
        runs = self.runs.off_main_line(MAX_OFF_MAIN_LINE) if self.runs else []
        return [run for run in runs if self.options.selects(run.case)]

    @functools.cached_property
    def machines(self) -> list[str]:
        others = {run.machine for run in self.off_main_line}
        return sorted({machine for _, machine in self.cases} | others)

    @functools.cached_property
    def case_names(self) -> list[str]:
        others = (run.case for run in self.off_main_line)
        return list(dict.fromkeys([*(case for case, _ in self.cases), *others]))

    @functools.cached_property
    def stored_cases(self) -> list[str]:
        """Of any run, however old, and whatever -k is."""
        return self.runs.cases() if self.runs else []

    @property
    def chosen_runs(self) -> RunFilter:
        """By -k."""
        selects = self.options.selects
        return RunFilter([*filter(selects, self.stored_cases)] if self.options.keywords else None)

    @functools.cached_property
    def commits(self) -> Commits:
        tracks = (status.track for status in self.series.values())
        return Commits(tracks, self.off_main_line, self.history.order)

    def status(self, key: str) -> SeriesStatus:
        if key not in self.series:
            raise NotFound("there is no such series; it may have been renamed")
        return self.series[key]

    def scaling(self) -> Scaling:
        """Each curve at its newest commit, as `scale --stored` shows it."""
        curves = stored_curves(self.store, self.history.order, self.options) if self.store else ()
        return Scaling(tuple(curves))

    @functools.cached_property
    def crashed_runs(self) -> dict[str, ListedRun]:
        """By the id of each series that `check` calls failed, the run that it quotes."""
        failed = (status for status in self.series.values() if status.result.verdict == "failed")
        ids = {status.id: status.series.last_run_id(-1) for status in failed}
        runs = {run.id: run for run in self.runs.with_ids({*ids.values()})} if self.runs else {}
        return {key: runs[run_id] for key, run_id in ids.items()}

    def uids(self, run_ids: Iterable[int]) -> dict[int, str]:
        return self.store.uids(run_ids) if self.store else {}

    def run(self, uid: str) -> tuple[ListedRun, StoredRun]:
        """Under the name that its machine has today."""
        matches = self.runs.with_uids([uid]) if self.runs else []
        if not (self.runs and matches and self.options.selects(matches[0].case)):
            raise NotFound("there is no such run")
        listed, (stored,) = matches[0], self.runs.whole([matches[0].id])
        if listed.machine != stored.context.machine.name:
            machine = replace(stored.context.machine, label=listed.machine)
            stored = replace(stored, context=replace(stored.context, machine=machine))
        return listed, stored


def _label(series: TrackedSeries, group: Iterable[TrackedSeries]) -> str:
    metric, basis = series.track.metric, series.track.basis
    has_twin = any(other.track.metric == metric and other.track.basis != basis for other in group)
    return series_label(metric, basis) if has_twin else metric


def stamp_of(options: Options, project: Project) -> str:
    """It changes with all that a state rests on: the runs, the suite's rules and git's order."""
    store = open_store(options, project.root)
    parts = (
        store and store.stamp(),
        project.suite_file.read_bytes() if project.suite_file.is_file() else None,
        project.repo and project.repo.ask("show-ref", "--head"),
    )
    return page_id(*map(ascii, parts))


def series_id(of: Track | Change | Result) -> str:
    where = of.standing if isinstance(of, Result) else of
    basis = [] if where.basis == "log" else [where.basis]
    return page_id(of.case, of.metric, where.machine, of.unit.lower(), *basis)


def page_id(*names: str) -> str:
    """Safe in a path whatever the names are."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]


def matrix_of(case: str) -> tuple[str, dict[str, str]]:
    """The benchmark and the axes that a case's name holds."""
    benchmark, _, pairs = case.partition("[")
    before, *parts = _AXIS.split(pairs.removesuffix("]"))
    if before or not parts or not pairs.endswith("]"):
        return case, {}
    return benchmark, dict(zip(parts[::2], parts[1::2], strict=True))


def axes_of(case: str) -> dict[str, str]:
    """To filter by. A name such as resnet_1n8g has its size for an axis."""
    axes = matrix_of(case)[1]
    topology = None if axes.keys() & {"nodes", "devices"} else parse_topology(case)
    return axes | ({"size": topology_label(topology)} if topology else {})


def natural_key(text: str) -> list[tuple[str, int, str]]:
    """A key by which batch=2 comes before batch=16."""
    parts = re.findall(r"([^0-9]*)0*([0-9]*)", text)
    return [(word.lower(), len(digits), digits) for word, digits in parts]

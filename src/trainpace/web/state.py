"""What the dashboard shows: the stored history, with the verdicts of `check` and `changes`."""

import functools
import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from trainpace.execute.logfile import HEAD_BYTES, TAIL_BYTES
from trainpace.history.changes import find_changes
from trainpace.history.check import check_history
from trainpace.history.series import History, TrackedSeries
from trainpace.logs.lines import ANSI_ESCAPE
from trainpace.measure.scale import stored_curves
from trainpace.model.case import parse_topology, topology_label
from trainpace.model.comparison import Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import (
    Change,
    ListedRun,
    Track,
    from_microseconds,
    series_label,
    to_microseconds,
)
from trainpace.model.options import Options
from trainpace.model.outcomes import Scaling
from trainpace.model.run import Basis, Floats
from trainpace.model.secrets import RedactedOutput
from trainpace.repo.git import CommitOrder, Repo
from trainpace.stats.changes.segmentation import Segmentation, find_segmentation
from trainpace.store.queries import Queries
from trainpace.store.rows import StoredRun

# The newest runs off the main line that are looked through for commits, cases and machines.
MAX_OFF_MAIN_LINE = 20_000
# More than is kept of a launch's output.
MAX_LOG_BYTES = HEAD_BYTES + 2 * TAIL_BYTES
# The fewest characters that name a commit, as in git.
_MIN_ABBREVIATION = 4
# A link is not followed, nor a pipe waited for. Windows has neither flag.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_AXIS = re.compile(r"(?:^|,)([A-Za-z_][\w-]*)=")


class NotFound(TrainpaceError):
    """What was asked for is not in the store."""


@dataclass(frozen=True, eq=False)
class SeriesStatus:
    """One series, with what `check` and `changes` say of it."""

    id: str  # the same in every store
    series: TrackedSeries
    result: Result
    changes: tuple[Change, ...]

    @property
    def track(self) -> Track:
        return self.series.track

    @property
    def label(self) -> str:
        return series_label(self.track.metric, self.track.basis)


@dataclass(frozen=True)
class Log:
    """A run's output, or its end."""

    text: str
    whole: bool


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
            key: SeriesStatus(key, series, results[key], tuple(changes[key]))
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

    @property
    def chosen_cases(self) -> list[str] | None:
        """By -k; None for all."""
        return self.case_names if self.options.keywords else None

    @functools.cached_property
    def commits(self) -> "Commits":
        tracks = (status.track for status in self.series.values())
        return Commits(tracks, self.off_main_line, self.history.order)

    def status(self, key: str) -> SeriesStatus:
        if key not in self.series:
            raise NotFound("there is no such series; it may have been renamed")
        return self.series[key]

    def scaling(self) -> Scaling:
        """Each curve at its newest commit, as `scale --stored` shows it."""
        return Scaling(
            tuple(stored_curves(self.store, self.options, None, 1) if self.store else ())
        )

    def newest_runs(self, count: int) -> list[ListedRun]:
        return self.runs.newest(self.chosen_cases, count) if self.runs else []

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

    def log(self, path: object, max_bytes: int = MAX_LOG_BYTES) -> Log | None:
        """The end of a run's log, without secrets, if it is in the store's folder of logs.

        A run may come from someone else's bundle, so its path only names a file of that folder.
        That also finds the log after the store has moved.
        """
        name = PurePosixPath(path).name if isinstance(path, str) else ""
        if not (self.store and name.endswith(".log")):
            return None
        try:
            descriptor = os.open(self.store.location.logs / name, _OPEN_FLAGS)
        except (OSError, ValueError):
            return None
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode):
            os.close(descriptor)
            return None
        with os.fdopen(descriptor, "rb") as file:
            whole = file.seek(max(facts.st_size - max_bytes, 0)) == 0
            data = file.read(max_bytes)
        if not whole:  # what is left of the first line could be the end of a secret
            data = re.split(rb"[\r\n]", data, maxsplit=1)[-1]
        output, plain = RedactedOutput(), ANSI_ESCAPE.sub("", data.decode(errors="replace"))
        return Log((output.feed(plain.encode()) + output.finish()).decode(errors="replace"), whole)


@dataclass(frozen=True)
class Commit:
    """A commit that has stored runs."""

    name: str  # its full hash, where that is known
    time: datetime  # of its first run
    mainline: bool
    spellings: tuple[str, ...]  # as it is stored


class Commits:
    """The commits of these tracks and runs, in git's order."""

    def __init__(
        self, tracks: Iterable[Track], off_main_line: Iterable[ListedRun], order: CommitOrder
    ) -> None:
        first_times: dict[str | None, int] = {}
        for track in tracks:
            if not first_times.keys() >= set(track.commits):
                newest_first = zip(track.commits[::-1], track.times[::-1].tolist(), strict=True)
                first_times = dict(newest_first) | first_times
        on_main_line = set(first_times)
        for run in off_main_line:
            if not run.dirty:
                first_times.setdefault(run.commit, to_microseconds(run.time))
        names = order.names(filter(None, first_times))
        spellings: dict[str, list[str]] = defaultdict(list)
        for spelling in sorted(names, key=lambda spelling: (first_times[spelling], spelling)):
            spellings[names[spelling]].append(spelling)
        by_time = [
            Commit(
                name,
                from_microseconds(first_times[its_spellings[0]]),
                not on_main_line.isdisjoint(its_spellings),
                tuple(its_spellings),
            )
            for name, its_spellings in spellings.items()
        ]
        self._order = order
        self.all = [by_time[index] for index in order.arrange(list(spellings))]
        self.by_name = {name: c for c in self.all for name in (c.name, *c.spellings)}

    def find(self, typed: str) -> Commit:
        """By a hash, its start, or a tag."""
        typed = typed.strip()
        name = typed if typed in self.by_name else self._order.names([typed])[typed]
        if name in self.by_name:
            return self.by_name[name]
        matches = [commit for commit in self.all if commit.name.startswith(typed.lower())]
        if len(typed) < _MIN_ABBREVIATION or not matches:
            raise NotFound(f"no stored run is of the commit '{typed}'")
        if len(matches) > 1:
            raise NotFound(f"'{typed}' starts {len(matches)} stored commits; give more of it")
        return matches[0]

    def newest(self) -> Commit:
        """Of the main line, if it has one with another before it."""
        return ([commit for commit in self.all[1:] if commit.mainline] or self.all)[-1]

    def before(self, commit: Commit) -> Commit | None:
        """The nearest earlier one, of the main line if there is such."""
        earlier = self.all[: self.all.index(commit)]
        return next(reversed([other for other in earlier if other.mainline] or earlier), None)


def commit_links(repo: Repo | None, given: str | None = None) -> str | None:
    """The address that a commit's hash is added to. From `given`, or else from the remote."""
    if given:
        prefix = _link_prefix(given)
        if prefix is None:  # it is not repeated, as it may hold a password
            raise TrainpaceError("--repo-url must be an address like https://HOST/OWNER/PROJECT")
        return prefix
    remotes = (repo.ask("remote") or "").split() if repo else []
    if repo is None or not remotes:
        return None
    name = "origin" if "origin" in remotes else remotes[0]
    return _link_prefix(repo.ask("config", "--get", f"remote.{name}.url") or "")


def _link_prefix(url: str) -> str | None:
    """Rebuilt from the host and the path alone, so that no credential comes along."""
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return None
    path = parts.path.rstrip("/").removesuffix(".git")
    # With a slash left unencoded in a password, the rest of it would pass for the path.
    if "@" in path + parts.query + parts.fragment or not path:
        return None
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[a-z0-9._-]+", host):
        return None
    page = "commits" if host == "bitbucket.org" else "commit"
    return f"{parts.scheme}://{host}{f':{port}' if port else ''}{quote(unquote(path))}/{page}/"


def series_id(of: Track | Change | Result) -> str:
    where = of.standing if isinstance(of, Result) else of
    return id_of_series(of.case, of.metric, where.machine, of.unit, where.basis)


def id_of_series(case: str, metric: str, machine: str, unit: str, basis: Basis) -> str:
    return page_id(case, metric, machine, unit.lower(), *([] if basis == "log" else [basis]))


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

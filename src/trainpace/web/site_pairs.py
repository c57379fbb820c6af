"""The files from which static/pairs.js shows any two commits in a static site.

compare.html?base=&head= is every pair's address, so that no link depends on which were judged.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from trainpace.model.run import Floats
from trainpace.web.commits import Commit
from trainpace.web.pages import MAX_COMMITS, POINT_ROWS, Pages
from trainpace.web.rendering import script, version_of
from trainpace.web.state import DashboardState, page_id

# Pairs of commits that are judged, in both directions, and the rows of all of them. These bound
# the size of a site and the time to write it.
MAX_JUDGED_PAIRS = 100
MAX_JUDGED_ROWS = 10_000
# The newest that were measured are shown with their other cases. The rest lead to their reports.
MAX_MEASURED_PAIRS = 100

_Pair = tuple[Commit, Commit]


def pair_files(pages: Pages) -> dict[str, Callable[[], str]]:
    """What gives each file's text. They must be called in order, since some name the earlier."""
    state = pages.state
    if len(state.commits.all) < 2:
        return {"compare.html": pages.compare}
    valued = [commit for commit in state.commits.all if commit.mainline][-MAX_COMMITS:]
    measured = {pair: f"comparisons/{s.uid}.html" for pair, s in pages.reports.measured_pairs()}
    judged = _judged_pairs(pages, valued, list(measured)[:MAX_MEASURED_PAIRS])
    paths = {pair: f"compare/{page_id(*(commit.name for commit in pair))}.js" for pair in judged}
    values = {commit: f"commits/{page_id(commit.name)}.js" for commit in valued}
    keys = [status.id for statuses in state.cases.values() for status in statuses]
    contents: dict[str, Callable[[], object]] = {
        path: partial(pages.pair, *pair) for pair, path in paths.items()
    }
    for commit, cells in zip(valued, _cells(state, valued), strict=True):
        contents[values[commit]] = partial(_values, keys, cells)
    addresses: dict[str, str] = {}

    def text(path: str) -> str:
        written = script(f'trainpace.files["{path}"]', contents[path]())
        addresses[path] = f"{path}?{version_of(written)}"
        return written

    @functools.cache
    def index() -> str:
        shown = {pair: addresses[path] for pair, path in paths.items()}
        of_commits = {commit: addresses[path] for commit, path in values.items()}
        return script("trainpace.stored", _index(pages, measured | shown, of_commits))

    files: dict[str, Callable[[], str]] = {path: partial(text, path) for path in contents}
    files["commits/index.js"] = index
    files["compare.html"] = lambda: pages.compare(index=f"commits/index.js?{version_of(index())}")
    return files


def _index(pages: Pages, pairs: dict[_Pair, str], values: dict[Commit, str]) -> dict[str, object]:
    state, tags = pages.state, pages.state.history.order.tags
    commits, several_machines = state.commits, len(state.machines) > 1
    known = {*commits.all[-MAX_COMMITS:], *values, *itertools.chain(*pairs)}
    names = {name: commit for name, commit in commits.by_name.items() if name != commit.name}
    names |= {tag: commits.by_name[tags[tag]] for tag in tags if tags[tag] in commits.by_name}
    bases = {commit: base.name for commit, base in pages.bases.items()}
    return {
        "newest": commits.newest().name,
        "commits": [
            {"name": c.name, "base": bases.get(c), "mainline": c.mainline, "values": values.get(c)}
            for c in commits.all
            if c in known
        ],
        "aliases": [[name, commit.name] for name, commit in names.items() if commit in known],
        "pairs": [[base.name, head.name, address] for (base, head), address in pairs.items()],
        "series": [
            [s.id, case + f" on {machine}" * several_machines, s.label, s.track.unit]
            for (case, machine), statuses in state.cases.items()
            for s in statuses
        ],
    }


def _judged_pairs(pages: Pages, commits: Sequence[Commit], measured: list[_Pair]) -> list[_Pair]:
    """With each one's reverse, so that no swap loses a verdict."""
    room = min(MAX_JUDGED_PAIRS, max(MAX_JUDGED_ROWS // max(len(pages.state.series), 1), 1))
    chosen = {frozenset(pair): pair for pair in measured}
    most = len(chosen) + room
    for pair in _linked_pairs(pages, commits):
        chosen.setdefault(frozenset(pair), pair)
        if len(chosen) == most:
            break
    directions = (each for base, head in chosen.values() for each in ((base, head), (head, base)))
    return list(dict.fromkeys(pages.as_measured(*pair) for pair in directions))


def _linked_pairs(pages: Pages, commits: Sequence[Commit]) -> Iterator[_Pair]:
    """Those that the pages link to, the likeliest to be followed first, and then the newest's."""
    state, newest = pages.state, pages.state.commits.newest()
    before = pages.bases.get(newest)
    failures = (result.standing for result in state.check.results if result.fails())
    histories = [status.series.commits for status in state.series.values()]
    names = itertools.chain(
        [(before and before.name, newest.name)],
        ((failure.last_good, failure.first_bad) for failure in failures),
        (
            (history[-back - 1], history[-back])
            for back in range(1, POINT_ROWS + 1)
            for history in histories
            if back < len(history)
        ),
        (finding.ends for finding in reversed(state.changes.findings)),
        ((commit.name, newest.name) for commit in reversed(commits)),
    )
    by_name = state.commits.by_name
    for base, head in names:
        if base and head and base != head and base in by_name and head in by_name:
            yield by_name[base], by_name[head]


def _cells(state: DashboardState, commits: Sequence[Commit]) -> Floats:
    """For each commit and series, the value and the launches: 0 for none, and -1 for a crash."""
    rows: dict[str | None, int] = {commit.name: row for row, commit in enumerate(commits)}
    every = [status.series for statuses in state.cases.values() for status in statuses]
    cells = np.zeros((len(commits) + 1, len(every), 2))  # the last row takes all other commits
    for column, series in enumerate(every):
        counted = series.points >= 0
        launches = np.bincount(series.points[counted], minlength=len(series))
        launches[series.points[counted & (np.array(series.track.statuses) != "ok")]] = -1
        its_rows = [rows.get(name, -1) for name in series.commits]
        cells[its_rows, column] = np.column_stack([series.values, launches])
    return cells[:-1]


def _values(keys: Sequence[str], cells: Floats) -> dict[str, tuple[float | None, int]]:
    """By the id of each series that has the commit, since a browser may mix two sites' files."""
    return {
        key: (float(f"{value:.7g}") if math.isfinite(value) else None, int(launches))
        for key, (value, launches) in zip(keys, cells.tolist(), strict=True)
        if launches
    }

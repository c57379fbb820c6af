"""The `site` command: the dashboard as static files."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainpace import __version__
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import ListedRun
from trainpace.model.options import Options
from trainpace.suite.project import Project
from trainpace.web.pages import TOP_PAGES, Pages, StaticSite
from trainpace.web.rendering import asset_path, assets, script
from trainpace.web.site_pairs import pair_files
from trainpace.web.state import DashboardState, page_id, stamp_of

MANIFEST = "trainpace-site.json"

_FOLDERS = ("assets", "commits", "compare", "comparisons", "rivals", "runs", "series")
# The manifest decides what is deleted, so it may name nothing but what a site is made of.
_SITE_FILE = re.compile(rf"(?:(?:{'|'.join(_FOLDERS)})/)?[\w-][\w.-]*\.(?:html|js|css)", re.ASCII)

# What gives each file's text, by its path in the site.
Files = dict[str, Callable[[], str]]


@dataclass(frozen=True)
class WrittenSite:
    """How much a site holds."""

    series: int
    runs: int
    files: int
    size: int  # bytes


def write_site(
    folder: Path,
    options: Options,
    repo_url: str | None = None,
    points: int = 1000,
    runs: int = 1000,
    logs: bool = True,
) -> WrittenSite:
    """`points` of each series are drawn, and the newest `runs` get a page."""
    files: Files = {f"assets/{name}": partial(str, text) for name, text in assets().items()}
    stamp = stamp_of(options, Project.find(options))
    state = DashboardState(options, repo_url)
    flags = options.keywords, options.machine, options.tolerance, repo_url, points, runs, logs
    version = page_id(__version__, stamp, ascii(flags), *map(asset_path, sorted(assets())))
    paged_runs = _paged_runs(state, runs)
    pages = Pages(state, StaticSite(version, paged_runs, points, logs))
    reports = [listed.uid for listed in pages.reports.listed if pages.reports.shown(listed.uid)]
    files |= {f"series/{key}.html": partial(pages.series, key) for key in state.series}
    files |= {f"runs/{run.uid}.html": partial(pages.run, run.uid) for run in paged_runs}
    files |= {f"comparisons/{uid}.html": partial(pages.comparison, uid) for uid in reports}
    files |= {f"rivals/{key}.html": partial(pages.rivals, key) for key in map(page_id, pages.axes)}
    files |= pair_files(pages) | {"runs.html": pages.runs, "comparisons.html": pages.comparisons}
    files |= {name: partial(page, pages) for name, page in TOP_PAGES.items()}
    # Pages ask for this, to tell whether a browser has kept them from an earlier site.
    files["version.js"] = partial(script, "trainpace.siteVersion", version)
    return WrittenSite(len(state.series), len(paged_runs), len(files), write_files(folder, files))


def _paged_runs(state: DashboardState, count: int) -> list[ListedRun]:
    """The latest, and the crashes that the overview tells of, however old."""
    if not (state.runs and count):
        return []
    latest = state.runs.newest(state.chosen_runs, slice(0, count))
    every = {*latest, *state.crashed_runs.values()}
    return sorted(every, key=lambda run: (run.time, run.id), reverse=True)


def write_files(folder: Path, files: Mapping[str, Callable[[], str]]) -> int:
    """Gives the bytes written. Files of an earlier site go; no other file is touched."""
    if folder.exists() and not folder.is_dir():
        raise TrainpaceError(f"cannot write the site to {folder}: it is not a folder")
    earlier = _read_manifest(folder)
    for name in (*_FOLDERS, MANIFEST, *files):
        path = folder / name
        is_taken = name in files and name not in earlier and path.exists()
        if is_taken or path.is_symlink() or (name in _FOLDERS and path.is_file()):
            raise TrainpaceError(
                f"{path} is in the way, and trainpace did not write it; "
                "move it, or give the site a folder of its own"
            )
    folder.mkdir(parents=True, exist_ok=True)
    _write_manifest(folder, earlier | set(files))  # so that an interrupted site can be rewritten
    size = 0
    for name, render in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        size += (folder / name).write_bytes(render().encode())
    for name in earlier - set(files):
        (folder / name).unlink(missing_ok=True)
        if "/" in name:
            with contextlib.suppress(OSError):  # it is not empty
                (folder / name).parent.rmdir()
    _write_manifest(folder, set(files))
    return size


def _read_manifest(folder: Path) -> set[str]:
    try:
        names = json.loads((folder / MANIFEST).read_bytes())["files"]
        return {name for name in names if _SITE_FILE.fullmatch(name)}
    except FileNotFoundError:
        return set()
    except (ValueError, KeyError, TypeError):
        raise TrainpaceError(
            f"{folder / MANIFEST} is not the list of a trainpace site; use an empty folder"
        ) from None


def _write_manifest(folder: Path, names: set[str]) -> None:
    (folder / MANIFEST).write_text(json.dumps({"schema": 1, "files": sorted(names)}, indent=0))

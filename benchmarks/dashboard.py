"""How long the dashboard's pages take to load in Chromium, on a large history.

    python benchmarks/dashboard.py [--against REVISION] [--series 1000] [--points 1000]

The history is that of history_scale.py. A load lasts from the start of navigation until the page
has been painted with its chart drawn. Warm means that the server has judged the history and the
browser has the scripts; each timed series page is one that was not asked for before. With a
revision, its loads and this tree's alternate, and a ratio under 1 means that this tree is faster.
The exit code is 1 if a median passes the target, or a 95% interval lies wholly above 1.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import psutil
from against_release import ROOT, Side, extract, prepare, ratio
from history_scale import write_history

sys.path.insert(0, str(ROOT / "tests"))
from support.browsing import Tab, chromium
from support.dashboards import serving
from support.project import Project

TARGET = 1.0
LOADS = 41
PAINTED = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  while (document.querySelector("figure.chart:not([data-drawn])")) await frame();
  await frame();
  await frame();
  return performance.now() / 1000;
}"""


def load(tab: Tab, path: str) -> float:
    tab.page.goto(tab.home + path)
    return tab.page.evaluate(PAINTED)


def warmed(browser, home: str, series: int) -> tuple[Tab, list[str]]:
    """A tab that has seen both kinds of page, and the series' addresses."""
    tab = Tab(browser, home, viewport={"width": 1280, "height": 800})
    load(tab, "index.html")
    links = tab.page.eval_on_selector_all("a.line", "all => all.map(a => a.getAttribute('href'))")
    assert len(links) == series, f"the overview lists {len(links)} series"
    for link in links[-2:]:
        load(tab, link)
    return tab, links


def measure(label: str, homes: list[str], series: int) -> bool:
    """The first home is this tree's."""
    met = True
    with chromium() as browser:
        tabs = [warmed(browser, home, series) for home in homes]
        for name in ("overview", "series"):
            seconds: list[list[float]] = [[] for _ in tabs]
            for number in range(LOADS):
                for side in range(len(tabs))[:: -1 if number % 2 else 1]:
                    tab, links = tabs[side]
                    path = links[number % series] if name == "series" else "index.html"
                    seconds[side].append(load(tab, path))
            own, *others = seconds
            met &= (median := statistics.median(own)) < TARGET
            line = f"{label}, {name}: {median:.2f} s, the slowest {max(own):.2f} s"
            for old in others:
                mean, low, high = ratio(old, own)
                met &= low <= 1
                line += f"; then {statistics.median(old):.2f} s, {mean:.2f} [{low:.2f}, {high:.2f}]"
            print(line, flush=True)
        assert not any(tab.trouble for tab, _ in tabs), [tab.trouble for tab, _ in tabs]
    return met


@contextlib.contextmanager
def served(side: Side) -> Iterator[str]:
    began = time.perf_counter()
    with patch.dict(os.environ, PYTHONPATH=str(side.source)), serving(Project(side.folder)) as home:
        seconds = time.perf_counter() - began
        server = max(psutil.Process().children(), key=psutil.Process.create_time)
        yield home
        megabytes = server.memory_info().rss / 1e6
        print(f"{side.folder.name}: serve starts in {seconds:.1f} s and holds {megabytes:.0f} MB")


def written_site(side: Side) -> str:
    cost, site = side.python("-m", "trainpace", "site", "site"), side.folder / "site"
    size = sum(file.stat().st_size for file in site.rglob("*") if file.is_file())
    print(f"{side.folder.name}: site writes {size / 1e6:.0f} MB in {cost.seconds:.1f} s")
    return f"{site.as_uri()}/"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", metavar="REVISION")
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--points", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sides = [prepare(ROOT / "src", scratch / "now")]
        if options.against:
            sides.append(prepare(extract(options.against, scratch / "source"), scratch / "then"))
        write_history(scratch / "history.csv", options.series, options.points)
        for side in sides:
            side.python("-m", "trainpace", "import", str(scratch / "history.csv"))
        print(f"{options.series:,} series of {options.points:,} points; medians of {LOADS} loads")
        with contextlib.ExitStack() as stack:
            homes = [stack.enter_context(served(side)) for side in sides]
            met = measure("serve", homes, options.series)
        met &= measure("site", list(map(written_site, sides)), options.series)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

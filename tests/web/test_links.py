"""A link that was copied, or a page that a browser has kept, never comes to mean something else."""

import html
import re
from dataclasses import replace

import pytest
from support import dashboards as made
from support.browsing import query
from support.dashboards import client, commit, entry, lone, series_page, site_of, store_of

from trainpace.history.accept import accept
from trainpace.history.annotate import Attribution
from trainpace.report.charts import point_addresses
from trainpace.web import site_pairs
from trainpace.web.site import write_site


def both(seconds, loss=2.0):
    return {"step_time": lone(seconds), "loss": lone(loss, "")}


def short(night):
    return commit(night)[:12]


def test_a_points_address_is_its_commit_and_only_then_its_time():
    commits = [commit(0), "v1", "v1", "v1", None]
    times = ["2026-03-01 02:00", *["2026-03-02 02:00"] * 2, *["2026-03-03 02:00"] * 2]
    assert point_addresses(commits, times) == [
        *(short(0), "v1@2026-03-02T02:00", "v1@2026-03-02T02:00@2"),
        *("v1@2026-03-03T02:00", "@2026-03-03T02:00"),
    ]


def test_a_point_and_a_zoom_outlast_a_backfill_an_exclusion_and_a_change_of_metric(tab, project):
    store = store_of(project)
    entries = [entry("a", night, both(1 + night / 1000, night)) for night in range(3, 14)]
    store.add(entries)
    page = (one := tab(site_of(project))).open(series_page("a"))
    page.locator(".plot").focus()
    for key in ("End", "ArrowLeft", "ArrowLeft", "ArrowLeft", "+"):
        page.keyboard.press(key)
    copied = query(page)
    assert copied == {"point": short(10), "zoom": f"{short(8)}..{short(13)}"}

    again = entry("a", 10, both(1.0, 10), seconds=36_000)  # a second point of that commit
    store.add([again, *(entry("a", night, both(1.0)) for night in range(3))])
    store.annotate(made.Exclusion("e" * 32, "ci", "", made.START, (entries[1].uid,)))
    site_of(project)
    page.reload()
    assert "1.010 s" in one.settled().inner_text(".readout")
    one.follow(page.locator(".tabs").get_by_text("loss"))
    assert "10.00" in page.inner_text(".readout")
    page.locator(".plot").focus()
    page.keyboard.press("ArrowRight")
    page.dispatch_event("[aria-label=Later]", "click")  # at the end, it only writes the zoom again
    assert query(page) == copied | {"point": f"{short(10)}@2026-03-11T12:00"}
    one.open(f"{series_page('a')}?point={short(4)}")
    assert f"No point here is of {short(4)}" in page.inner_text(".readout")


def test_a_site_that_is_written_again_under_a_warm_cache(tab, project, monkeypatch):
    monkeypatch.setattr(site_pairs, "MAX_JUDGED_PAIRS", 1)
    store, folder = store_of(project), project / "site"
    store.add(entry("m", night, both(1.0 + night)) for night in range(4))
    write_site(folder, project.options())

    def rows():
        page.locator("#compared table").wait_for()
        return [row.split("\t")[1:4] for row in page.locator("tr:has(td)").all_inner_texts()]

    with made.hosting(folder) as home:
        page = (one := tab(home)).open("index.html")
        one.open("compare.html").locator("#pair").wait_for()
        judged = page.url.removeprefix(home)
        assert query(page) == {"base": short(2), "head": short(3)}
        one.open(f"compare.html?base={short(0)}&head={short(1)}")
        assert rows() == [["step_time", "1.000 s", "2.000 s"], ["loss", "2.000", "2.000"]]

        # The new case comes first in every list.
        store.add(entry("a", night, both(9.0, 729.0)) for night in range(1, 6))
        store.add(entry("m", night, both(1.0 + night)) for night in (4, 5))
        write_site(folder, project.options())
        one.open(f"compare.html?base={short(1)}&head={short(5)}")
        assert rows() == [
            *(["step_time", "9.000 s", "9.000 s"], ["loss", "729.0", "729.0"]),
            *(["step_time", "2.000 s", "6.000 s"], ["loss", "2.000", "2.000"]),
        ]
        one.open(judged)
        assert ["step_time", "3.000 s", "4.000 s"] in rows()
        one.open("index.html").locator("#cases > li").nth(1).wait_for()

        # A browser may also mix the files: here it has the new values, and the old list of series.
        one.open(f"compare.html?base={short(0)}&head={short(1)}")
        rows()
        (folder / "commits/index.js").write_text(
            re.sub(r'\["\w+","a",.*?\],', "", (folder / "commits/index.js").read_text())
        )
        page = tab(home).open(f"compare.html?base={short(1)}&head={short(2)}")
        assert rows() == [["step_time", "2.000 s", "3.000 s"], ["loss", "2.000", "2.000"]]


def test_every_file_that_a_page_loads_is_named_by_its_content(project):
    def addresses():
        site_of(project)
        folder = project / "a site"
        text = (folder / "compare.html").read_text() + (folder / "commits/index.js").read_text()
        loaded = re.findall(r'"([\w/.]+\.(?:js|css))(\?\w+)?"', text)
        return {path: (version, (folder / path).read_text()) for path, version in loaded}

    store_of(project).add(entry("a", night, 1.0) for night in range(3))
    before = addresses()
    store_of(project).add([entry("a", 2, 3.0, seconds=1)])
    after = addresses()
    assert all(version for version, _ in after.values())
    changed = {path for path in before if before[path][1] != after[path][1]}
    assert {path.partition("/")[0] for path in changed} == {"commits", "compare"}
    assert changed == {path for path in before if before[path][0] != after[path][0]}


def test_a_head_alone_has_the_same_base_live_and_in_a_site(tab, project):
    commits = [project.commit({"a": str(number)}) for number in range(4)]
    project.git("tag", "v2", commits[2])
    entries = [entry("a", night, 1.0) for night in range(4)] + [entry("a", 4, 1.0, mainline=False)]
    commits.append(commit(4))
    store_of(project).add(
        replace(one, context=replace(one.context, commit=name))
        for one, name in zip(entries, commits, strict=True)
    )
    sides = tuple(made.Side(name, name) for name in (commits[1], commits[4]))
    report = made.Report((made.Result("a", "step_time", "unchanged"),), sides, made.MACHINE)
    store_of(project).add_report(made.StoredReport("pull", made.START, report))
    api, site = client(project), tab(site_of(project))
    asked = {"": (2, 3), f"head={commits[1][:7].upper()}": (0, 1), "head=v2": (1, 2)}
    asked |= {f"head={commits[4]}": (1, 4), f"base={commits[0]}": (0, 3)}
    for parameters, pair in asked.items():
        base, head = (commits[at][:12] for at in pair)
        live = api.get(f"/compare.html?{parameters}").text
        assert f'data-base="{base}" data-head="{head}"' in live
        site.open(f"compare.html?{parameters}").locator("#compared .banner").wait_for()
        assert query(site.page) == {"base": base, "head": head}


def test_a_site_keeps_the_address_of_an_old_measured_pair(tab, nightly, tmp_path, monkeypatch):
    monkeypatch.setattr(site_pairs, "MAX_MEASURED_PAIRS", 0)
    monkeypatch.setattr(site_pairs, "MAX_JUDGED_PAIRS", 1)
    write_site(tmp_path, nightly.options(keywords=[made.SLOWED]), runs=0)
    page = tab(f"{tmp_path.as_uri()}/").page
    page.goto(f"{tmp_path.as_uri()}/compare.html?base={commit(38)}&head={commit(30)}")
    page.wait_for_url(f"**/comparisons/{made.CONFIRMATION}.html")
    assert "8.0% worse" in page.inner_text(".banner")


@pytest.mark.parametrize("live", [True, False])
def test_back_after_an_accept_shows_the_new_verdict(tab, project, live):
    store_of(project).add(entry("a", night, 1.0 if night < 8 else 1.5) for night in range(12))
    site_of(project)
    with made.serving(project) if live else made.hosting(project / "a site") as home:
        page = (one := tab(home)).open("index.html")
        assert "regression" in page.inner_text(".banner")
        one.open("changes.html")
        accept(project.options(), Attribution("intended"), ["a"], None, None, False)
        site_of(project)
        page.go_back()
        page.locator(".banner", has_text="unchanged").wait_for()
        # Headless Chromium has no back-forward cache, so its event is made here.
        store_of(project).add([entry("a", 12, 3.0)])
        site_of(project)
        page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
        page.locator(".banner", has_text="regression").wait_for()


def test_a_findings_links_are_of_the_commits_that_it_names(project):
    def drifting(night):
        return 1 + 0.004 * min(max(night - 20, 0), 40) + night % 2 / 2000

    entries = [entry("drifts", night, drifting(night)) for night in range(80)]
    # The larger step is seen a night late, since its case skipped the commit.
    entries += [entry("on time", night, 1.0 if night < 70 else 1.1) for night in range(80)]
    entries += [entry("late", n, 1.0 if n < 70 else 2.0) for n in range(80) if n not in (69, 70)]
    store_of(project).add(entries)
    api = client(project)
    changes = html.unescape(api.get("/changes.html").text)
    headings = re.findall(r"<h2>(.*?)</h2>.*?base=(\w+)&head=(\w+)", changes, re.S)
    assert len(headings) == 2
    for heading, *ends in headings:
        assert sorted(re.findall(r"[0-9a-f]{10}", heading)) == sorted(end[:10] for end in ends)
    (drift,) = made.items(api, "changes", q="drifts")
    assert drift["kind"] == "drift"
    link = f'{series_page("drifts")}?point={drift["commit"][:12]}">'
    assert f"{link}{drift['time'][:10]}<" in api.get(f"/{series_page('drifts')}").text
    assert f"{link}drifts<" in changes

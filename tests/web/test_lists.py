"""The lists of comparisons and of runs, searched and paged alike live and in a site."""

import json
import re
from datetime import timedelta

import pytest
from support import dashboards as made
from support.browsing import Tab
from support.dashboards import client, commit, entry, items, site_of, store_of, text_of
from support.measured import SUITE, machine, measure
from support.project import Project

from trainpace import compare_by
from trainpace.history.bisect import bisect
from trainpace.history.sync import export_bundle
from trainpace.importers.importing import import_paths
from trainpace.report.formats import render


def test_comparisons_pull_requests_and_bisections_are_listed(project, tmp_path, monkeypatch):
    ages = ("old", "old 2", "new", "new 2")
    commits = [project.commit({"trainpace.toml": SUITE, "train.py": age}) for age in ages]
    options = project.options(pool=machine(), keywords=["net"], schedule="launches", budget=200)
    rivals = compare_by("precision", options)
    found = bisect(commits[0], commits[3], options)
    assert found.commit == commits[2]
    project.git("switch", "-c", "faster-loader")
    measure(project, commits[0], None, keywords=["bf16"])
    (tmp_path / "event").write_text(json.dumps({"pull_request": {"title": "Fuse <the> norm"}}))
    github = {"GITHUB_REF": "refs/pull/12/merge", "GITHUB_EVENT_PATH": str(tmp_path / "event")}
    gitlab = {"CI_MERGE_REQUEST_IID": "34", "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "topic"}
    for variables in (github, gitlab):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            measure(project, *commits[1:3], keywords=["fp32"])
    project.git("remote", "add", "origin", "https://forge.invalid/a/b.git")

    # They travel in a bundle.
    export_bundle(tmp_path / "all.bundle", project.options(), logs=False, packed=True)
    import_paths([tmp_path / "all.bundle"], project.options(store=str(tmp_path / "copy")))
    api = client(project, store=str(tmp_path / "copy"))
    listed = items(api, "comparisons")
    assert [(each["kind"], each["verdict"], each["branch"]) for each in listed] == [
        ("pull request", "regression", "topic"),
        ("pull request", "regression", ""),
        ("comparison", "improvement", "faster-loader"),
        ("bisection", "regression", ""),
        ("rivals", rivals.verdict, ""),
    ]
    searches = {"#12": [1], "!34": [0], "FUSE norm": [1], "loader": [2], commits[2][:7]: [0, 1, 3]}
    for words, places in searches.items():
        assert items(api, "comparisons", q=words) == [listed[at] for at in places], words
    assert items(api, "comparisons", kind="bisection", verdict="regression") == [listed[3]]
    page = api.get("/comparisons.html").text
    assert 'href="https://forge.invalid/a/b/pull/12">#12</a> Fuse &lt;the&gt; norm' in page
    assert 'href="https://forge.invalid/a/b/-/merge_requests/34">!34' in page

    stored = api.get(f"/api/comparisons/{listed[3]['id']}").json()["report"]
    assert stored | {"schema": 1} == json.loads("".join(render(found).text("json")))
    shown = text_of(api.get(f"/comparisons/{listed[3]['id']}.html").text)
    assert render(found).page().headline in shown
    assert shown.count("narrow down") == sum(trial.purpose == "narrow" for trial in found.trials)
    assert items(client(project, keywords=["job"]), "comparisons") == []
    assert api.get("/comparisons/nope.html").status_code == 404


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("many"))
    store = store_of(project)
    store.add(entry(f"net[batch={n % 2}]", n // 2, 1.0, seconds=n) for n in range(230))
    store.add([entry("100%_other", 0, {}, machine=made.Machine(label="Lab"), status="oom")])
    for number in range(120):
        result = made.Result(f"case {number}", "step_time", "failed" if number % 40 else "new")
        time = made.START + timedelta(hours=number)
        store.add_report(made.StoredReport(f"report{number}", time, made.Report((result,))))
    return project


@pytest.mark.parametrize(
    ("address", "total", "rows"),
    [
        ("runs.html", "1 to 100 of 231", 100),
        ("runs.html?page=3", "201 to 231 of 231", 31),
        ("runs.html?q=NET+batch%3D1&page=99", "101 to 115 of 115", 15),
        (f"runs.html?q={commit(7)[:7]}", "1 to 2 of 2", 2),
        ("runs.html?q=lab+%25&status=oom", "1 to 1 of 1", 1),
        ("runs.html?q=%25%25%25%25%25%25", "Nothing matches.", 0),
        ("runs.html?status=great", "Nothing matches.", 0),
        ("comparisons.html?page=2", "101 to 120 of 120", 20),
        ("comparisons.html?verdict=new&q=case", "1 to 3 of 3", 3),
        ("comparisons.html?kind=bisection", "Nothing matches.", 0),
    ],
)
def test_a_search_and_a_page_give_the_same_rows_live_and_in_a_site(lists, address, total, rows):
    api, site = lists
    live, page = api.get(f"/{address}").text, site.open(address)
    links = re.findall(r'href="((?:runs|comparisons)/[^"]*)"', live)
    in_site = page.locator("#listed tr a").evaluate_all("a => a.map(a => a.getAttribute('href'))")
    assert (in_site, len(links)) == (links, rows)
    assert f">{total}<" in live
    assert page.inner_text(".pager output") == total
    steps = page.locator(".pager a:visible").evaluate_all("all => all.map(a => a.rel)")
    assert steps == re.findall(r'rel="(prev|next)"', live)


@pytest.fixture(scope="module")
def lists(browser, many):
    site = Tab(browser, site_of(many))
    yield client(many), site
    site.context.close()
    assert site.trouble == []


def test_the_form_and_the_pager_keep_the_search(lists):
    api, site = lists
    page = site.open("runs.html")
    page.fill("[name=q]", "batch=0")
    site.follow(page.get_by_role("button", name="Search"))
    site.follow(page.get_by_text("Older"))
    assert page.inner_text(".pager output") == "101 to 115 of 115"
    with page.expect_navigation():
        page.select_option("[name=status]", "oom")
    assert (page.input_value("[name=q]"), page.inner_text("output")) == (
        "batch=0",
        "Nothing matches.",
    )
    assert 'href="?q=batch%3D0&amp;page=2"' in api.get("/runs.html?q=batch=0").text
    assert len(items(api, "runs", q="batch=0", status="ok")) == 115
    for bad in ("page=0", "page=x", "q=" + "a" * 201):
        assert api.get(f"/runs.html?{bad}").status_code == 422

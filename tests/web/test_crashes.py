"""From a failed row to the commit, the run, its cause and its log."""

import re

import pytest
from support import dashboards as made
from support.dashboards import client, commit, entry, items, lone, site_of, store_of, text_of

from trainpace import run_suite
from trainpace.history.check import check
from trainpace.report.formats import render


def test_a_failed_row_leads_to_its_commits_and_its_run_and_back(tab, project):
    store = store_of(project)
    store.location.logs.mkdir()
    (store.location.logs / "a.log").write_text("step 1\nKeyError: 'mask'\n")
    crash = {"status": "failed", "cause": "KeyError: 'mask'", "log": "a.log"}
    store.add(entry("a", night, 1.0) for night in range(5))
    store.add(entry("a", night, {}, **crash) for night in range(5, 9))
    store.add(entry("b", night, 1.0, seconds=9) for night in range(9))
    onset = f"last good {commit(4)[:10]}, first bad {commit(5)[:10]}"
    assert onset in "".join(render(check(project.options())).text("terminal"))

    page = (one := tab(site_of(project, runs=1))).open("index.html")  # b's run is the latest
    assert onset in page.inner_text(".problems")
    one.follow(page.get_by_text("The crashed run"))
    assert commit(8)[:10] in page.inner_text(".byline")
    text = page.inner_text("main")
    assert text.index("✗ KeyError: 'mask'") < text.index("step 1\nKeyError") < text.index("Launch")
    one.follow(page.get_by_text("its series"))
    assert onset in page.inner_text(".standing")
    assert f"trainpace bisect {commit(4)[:10]} {commit(5)[:10]} -k a" in page.inner_text("#why")
    assert commit(8)[:10] in page.inner_text(".readout")


@pytest.mark.parametrize("length", [20_000, 40_000, 3_000_000])
def test_the_log_box_has_the_start_of_a_long_line(project, length):
    store = store_of(project)
    store.location.logs.mkdir()
    (store.location.logs / "a.log").write_text(
        f"    raise it\nValueError: {'x ' * (length // 2)}\n"
    )
    store.add([crash := entry("a", 0, {}, status="failed", cause="ValueError", log="a.log")])
    page = client(project).get(f"/runs/{crash.uid}.html").text
    assert re.search(r"raise it\nValueError: [x ]{900,1000}…</span></pre>", page)


@pytest.mark.parametrize("ran_before", [False, True])
def test_a_crash_with_no_output_says_so_and_is_of_no_metric(project, ran_before):
    store, memory = store_of(project), {"host_memory": lone(9.0, "MiB")}
    store.location.logs.mkdir()
    (store.location.logs / "a.log").touch()
    crash = entry("a", 1, memory, status="failed", cause="exit code 1", log="a.log")
    store.add([crash, *[entry("a", 0, {"step_time": lone(1.0), **memory})] * ran_before])
    api = client(project)
    wrong = text_of(api.get("/").text).partition("What is wrong now")[2].partition("Every case")[0]
    assert "exit code 1" in wrong
    assert "host_memory" not in wrong
    assert items(api, "check")[0]["metric"] == "step_time"
    page = api.get(f"/runs/{crash.uid}.html").text
    assert "The job printed nothing." in page
    assert made.series_page("a") in page


def test_what_was_sampled_of_a_silent_crash_is_not_stored(project):
    suite = "[benchmark.a]\ncommand = 'python t.py'"
    project.commit(
        {"trainpace.toml": suite, "t.py": "import os, time; time.sleep(0.6); os._exit(1)"}
    )
    (run,) = run_suite(project.options()).runs
    assert (run.cause, run.metrics) == ("exit code 1, with no output", {})

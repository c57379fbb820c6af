"""From a regression to its commit and its cause, by what the store has of them."""

import pytest
from support import dashboards as made
from support.dashboards import client, commit, entry, items, lone, store_of, text_of
from support.measured import SUITE, machine
from support.scripted import ScriptedExecutor

from trainpace import run_suite
from trainpace.history.bisect import bisect
from trainpace.history.check import check
from trainpace.model.causes import Cause
from trainpace.model.comparison import Report, Result, Side
from trainpace.model.round import Occasion, StoredReport
from trainpace.model.units import PER_STEP


def test_a_red_row_leads_to_the_commit_that_a_bisection_named(project):
    def night(age, is_run=True):
        name = project.commit({"trainpace.toml": SUITE, "train.py": age})
        if is_run:
            run_suite(options)
        return name

    options = project.options(pool=machine(), keywords=["fp32"], schedule="launches")
    good = [night(f"old {number}") for number in range(6)][-1]
    culprit = [night(age, is_run=False) for age in ("old", "new", "new 1")][1]
    bad, *_ = (night(f"new {number}") for number in range(2, 5))
    api = client(project, keywords=["fp32"])
    (series,) = items(api, "series")
    before = text_of(api.get(f"/series/{series['id']}.html").text)
    assert "It has not been measured side by side" in before
    assert f"trainpace bisect {good[:10]} {bad[:10]}" in before
    assert "Measured again" not in text_of(api.get("/").text)
    (confirmed,) = check(options, confirm=True).results
    again = f"Measured again: ✗ regression {confirmed.cause.partition(';')[0]}"
    assert again in text_of(api.get("/").text)
    bisect(good, bad, options)
    assert f"the commit that did it: {culprit[:10]} change" in text_of(api.get("/").text)
    after = text_of(api.get(f"/series/{series['id']}.html").text)
    assert f"→ {culprit[:10]}" in after.partition("Measured side by side")[2]
    assert "trainpace bisect" not in after


def test_a_suspect_that_was_cleared_is_shown_so_until_the_code_changes(project):
    def night(number, seconds):
        project.commit({"trainpace.toml": SUITE, "train.py": f"old {number}"})
        pool = ScriptedExecutor(lambda job, now: {"step_time": seconds})
        run_suite(project.options(pool=pool, keywords=["fp32"]))

    for number in range(9):
        night(number, 0.02 if number < 6 else 0.03)
    options = project.options(pool=machine(), keywords=["fp32"], schedule="launches")
    (cleared,) = check(options, confirm=True).results
    api = client(project, keywords=["fp32"])
    assert f"Measured again: = unchanged {cleared.cause}" in text_of(api.get("/").text)
    night(9, 0.03)
    assert "Measured again" not in text_of(api.get("/").text)


def test_an_explanation_has_the_counts_and_the_packages_that_changed(project):
    def run(night):
        is_slow = night >= 8
        metrics = {"step_time": lone(1.5 if is_slow else 1.0)}
        metrics["host_syncs"] = lone(12.0 if is_slow else 0.0, PER_STEP)
        return entry("a", night, metrics, packages={"timm": "1.1" if is_slow else "1.0"})

    store_of(project).add(map(run, range(12)))
    why = text_of(client(project).get(f"/{made.series_page('a')}").text).partition("got worse from")
    assert "These packages changed there: timm 1.0 → 1.1." in why[2]
    assert "host_syncs 0/step 12/step +12/step" in why[2]


@pytest.mark.parametrize(
    ("nights", "settings", "explained"),
    [
        ((7, 8), {}, [8]),
        ((15, 17), {}, [16]),
        ((2, 12), {}, [8]),
        ((2, 20), {}, [8]),  # the open regression is both steps, but the second is not all of it
        ((9, 12), {}, []),
        ((8, 7), {}, []),
        ((7, 8), {"occasion": Occasion(adds_packages=True)}, []),
        ((7, 8), {"machine": made.Machine(label="other")}, []),
    ],
)
def test_a_comparison_explains_only_the_change_that_it_measured(
    project, nights, settings, explained
):
    store = store_of(project)
    store.add(entry("a", night, 1.0 + night // 8) for night in range(24))
    why = (Cause("function", "the_cause", "a.py:1", 0.0, 1.0, "s"),)
    result = Result("a", "step_time", "regression", "s", "lower", 1.0, 2.0, 1.0, why=why)
    sides = tuple(Side(str(night), commit(night)) for night in nights)
    report = Report((result,), sides, settings.get("machine", made.MACHINE))
    store.add_report(StoredReport("r", made.START, report, settings.get("occasion", Occasion())))
    page = client(project).get(f"/{made.series_page('a')}").text
    sections = [part.partition("</details>")[0] for part in page.split("<details")[1:]]
    assert len(sections) == 2
    onsets = [
        night
        for night in (8, 16)
        for text in sections
        if f"to {commit(night)[:10]}<" in text and "the_cause" in text
    ]
    assert onsets == explained

"""The dashboard agrees with `compare`, and says so where it shows runs that were not compared."""

import html
import json
import random
import re
from dataclasses import replace

import pytest
from support import dashboards as made
from support.dashboards import client, commit, entry, items, lone, site_of, store_of, text_of
from support.measured import SUITE, machine, measure

from trainpace import compare_by, run_suite
from trainpace.history.bisect import bisect
from trainpace.measure.scale import stored_scaling
from trainpace.publish.github import publish_github
from trainpace.publish.review import PublishSettings
from trainpace.report.comparison import comparison_page, headline
from trainpace.report.documents import load_report
from trainpace.report.formats import render


@pytest.fixture
def commits(project):
    return [project.commit({"trainpace.toml": SUITE, "train.py": age}) for age in ("old", "new")]


def as_in_the_terminal(report):
    results = json.loads("".join(render(report).text("json")))["results"]
    return [{k: v for k, v in r.items() if k != "log"} | {"side_by_side": True} for r in results]


def assert_shows(text, report):
    """Its verdict, and each row of the terminal's table but for the drawing."""
    text, (table,) = " ".join(text.split()), comparison_page(report).tables
    assert headline(report) in text
    for row in (row for group in table.groups for row in group.rows):
        assert " ".join(" ".join(row.cells[:-1]).split()) in text


def comment_on(report, folder):
    """From the saved report, as text without its Markdown."""
    (folder / "report.json").write_text("".join(render(report).text("json")))
    settings = PublishSettings(dry_run=True, env={})
    preview = publish_github(load_report(folder / "report.json"), settings).preview
    return html.unescape(re.sub(r"[`*\\]", "", preview).replace("|", " "))


# Each of these once gave the page another verdict than the terminal.
KNOWN = [
    ({"keywords": ["job"]}, "regression", "speedup"),
    ({"keywords": ["bf16"]}, "improvement", "step_time"),
    ({"keywords": ["fp32"], "tolerance": 0.3}, "unchanged", "step_time"),
    ({"keywords": ["bf16"], "reverse": True}, "regression", "step_time"),
    ({"keywords": ["fp32"], "crash": True}, "failed", "step_time"),
]
VARIED = {
    "keywords": [[], ["net"], ["fp32"], ["job"], ["bf16", "devices=1"]],
    "tolerance": [None, 0.001, 0.095, 0.3],
    "accept": [[], ["net"]],
    "strict": [False, True],
    "rule_out": [None, 0.05],
    "schedule": ["launches", "turns"],
    "budget": [3, 100],
    "reverse": [False, True],
}


def test_the_json_the_comment_the_api_the_page_and_the_site_agree(tab, project, tmp_path):
    chance = random.Random(16)
    drawn = [{name: chance.choice(values) for name, values in VARIED.items()} for _ in range(8)]
    reports = {}
    for number, flags in enumerate([*(flags for flags, _, _ in KNOWN), *drawn]):
        files = ({"trainpace.toml": SUITE, "train.py": f"{age} {number}"} for age in ("old", "new"))
        pair = tuple(map(project.commit, files))[:: -1 if flags.get("reverse") else 1]
        given = {name: value for name, value in flags.items() if name != "reverse"}
        reports[pair] = measure(project, *pair, **given)
    outcomes = [(report.verdict, report.results[0].metric) for report in reports.values()]
    assert outcomes[: len(KNOWN)] == [known[1:] for known in KNOWN]
    assert len({verdict for verdict, _ in outcomes[len(KNOWN) :]}) >= 3

    api, site = client(project), tab(site_of(project, runs=0))
    listed = items(api, "comparisons")[::-1]
    for ((base, head), report), summary in zip(reports.items(), listed, strict=True):
        in_terminal = json.loads(
            "".join(render(report).text("json")).replace('"/var/private/a.log"', "null")
        )
        stored = api.get(f"/api/comparisons/{summary['id']}").json()["report"]
        assert stored | {"schema": 1} == in_terminal
        assert (summary["verdict"], summary["headline"]) == (report.verdict, headline(report))
        answer = api.get("/api/compare", params={"base": base, "head": head}).json()
        assert (answer["items"], answer["verdict"]) == (as_in_the_terminal(report), report.verdict)
        assert_shows(comment_on(report, tmp_path), report)
        own, address = f"comparisons/{summary['id']}.html", f"compare.html?base={base}&head={head}"
        pages = [api.get(f"/{path}").text for path in (own, address)]
        pages.append((project / "a site" / own).read_text())
        for text in (*map(text_of, pages), site.open(address).inner_text("#pair")):
            assert_shows(text, report)
            assert "Measured side by side" in text
            assert "Not measured" not in text
            assert "/var/private" not in text


def test_a_comparison_is_shown_in_the_direction_in_which_it_was_measured(tab, project, commits):
    older, newer = commits
    report = measure(project, newer, older, keywords=["bf16"])
    api, site = client(project), tab(site_of(project, runs=0))
    (link,) = re.findall(r'<li><a href="(compare[^"]*)', api.get("/compare.html").text)
    assert html.unescape(link) == f"compare.html?base={newer[:12]}&head={older[:12]}"
    for base, head in (commits, commits[::-1]):
        address = f"compare.html?base={base}&head={head}"
        for text in (text_of(api.get(f"/{address}").text), site.open(address).inner_text("#pair")):
            assert_shows(text, report)
            assert f"from {newer[:10]} to {older[:10]}" in text
        assert site.page.input_value("[name=head]") == older[:12]
    # A program gets the direction that it asked for.
    answer = api.get("/api/compare", params={"base": older, "head": newer}).json()
    assert [(r["side_by_side"], r["change"] < 0) for r in answer["items"]] == [(False, True)]
    assert "swapped" in answer["notes"][0]


def test_a_bisections_step_does_not_replace_what_compare_reported(project, commits):
    report = measure(project, *commits, keywords=["fp32"], tolerance=0.3)
    bisect(*commits, project.options(pool=machine(), keywords=["fp32"], schedule="launches"))
    api, query = client(project), dict(zip(("base", "head"), commits, strict=True))
    assert items(api, "compare", **query) == as_in_the_terminal(report)
    assert ", bisection" in text_of(api.get("/compare.html", params=query).text)


def test_each_case_has_its_newest_report_and_the_others_are_marked(project, commits):
    for revision in commits:
        project.git("checkout", revision)
        run_suite(project.options(pool=machine(), keywords=["devices=1"]))
    first = measure(project, *commits, keywords=["net"])
    second = measure(project, *commits, keywords=["fp32"], tolerance=0.3)
    api, query = client(project), dict(zip(("base", "head"), commits, strict=True))
    *reported, other = items(api, "compare", **query)
    kept = [result for result in as_in_the_terminal(first) if "bf16" in result["case"]]
    assert reported == as_in_the_terminal(second) + kept
    assert (other["case"], other["side_by_side"]) == ("job[devices=1]", False)
    assert "Not measured side by side" in api.get("/compare.html", params=query).text
    assert items(client(project, keywords=["bf16"]), "compare", **query) == kept


def test_a_report_does_not_stand_for_a_case_with_an_excluded_run(project, commits):
    measure(project, *commits, keywords=["net"])
    store = store_of(project)
    bad = store.find.of_case("net[precision=fp32]")[0]
    store.annotate(made.Exclusion("e" * 32, "ci", "", made.START, (bad.uid,)))
    results = items(client(project), "compare", base=commits[0], head=commits[1])
    measured = {result["case"]: result["side_by_side"] for result in results}
    assert measured == {"net[precision=bf16]": True, "net[precision=fp32]": False}


def test_a_comparison_with_uncommitted_changes_stands_for_no_commit(project, commits):
    run_suite(project.options(pool=machine(), keywords=["fp32"]))
    project.write({"train.py": "edited"})
    measure(project, commits[0], None, keywords=["fp32"])
    (result,) = items(client(project), "compare", base=commits[0], head=commits[1])
    assert (result["side_by_side"], result["change"]) == (False, pytest.approx(0.095, abs=0.02))


def test_rivals_are_shown_as_compare_reported_them(project, commits):
    options = project.options(pool=machine(), keywords=["net"], schedule="launches")
    run_suite(options)
    api = client(project)
    assert [result["side_by_side"] for result in items(api, "rivals", by="precision")] == [False]
    assert "not measured side by side" in api.get("/rivals.html").text
    report = compare_by("precision", options)
    assert report.results[0].speedup()[0] == pytest.approx(1.095 / 0.6, rel=0.02)
    assert items(api, "rivals", by="precision") == as_in_the_terminal(report)
    assert "not measured" not in api.get("/rivals.html").text


def test_rivals_that_took_turns_are_shown(project, commits):
    options = project.options(pool=machine(), keywords=["net"], schedule="turns")
    report = compare_by("precision", options)
    store = store_of(project)
    assert any(run.turns for run in store.find.of_case("net[precision=bf16]"))
    assert items(client(project), "rivals", by="precision") == as_in_the_terminal(report)


@pytest.mark.parametrize("later", ["old commit", "branch", "merged branch", "dirty", "--by"])
def test_rivals_and_scaling_take_the_main_lines_newest_commit(project, commits, later):
    project.git("switch", "-c", "side", commits[0])
    project.commit({"side": ""})
    project.git("switch", "main")
    if later == "merged branch":
        project.git("merge", "side", "-m", "merge")
    options = project.options(pool=machine(), schedule="launches")
    run_suite(options)
    if later == "dirty":
        project.write({"train.py": "old"})
    else:
        project.git("checkout", commits[0] if later == "old commit" else "side")
    compare_by("precision", options) if later == "--by" else run_suite(options)
    api = client(project)
    (rival,) = items(api, "rivals", by="precision")
    assert rival["speedup"] == pytest.approx(1.095 / 0.6, rel=0.02)
    (curve,) = stored_scaling(options).curves
    speedups = [items(api, "scaling")[1]["speedup"], curve.points[1].speedup]
    assert speedups == [pytest.approx(1.0, rel=0.02)] * 2  # at the old commit it is 2


def test_runs_that_share_a_seed_are_not_taken_for_a_round(project):
    runs = [
        entry("a", night, 1.0 + night, mainline=False, seconds=seed, side=str(night), seed=seed)
        for seed in range(5)
        for night in (0, 1)
    ]
    in_turns = entry("a", 1, 9.0, mainline=False, seed=5, schedule="turns")
    (result,) = compared(project, [*runs, in_turns])
    assert (result["side_by_side"], result["schedule"], result["head"]) == (False, None, 2.0)


def compared(project, entries):
    store_of(project).add(entries)
    return items(client(project), "compare", base=commit(0)[:7], head=commit(1)[:7])


def launches(night, values, case="a", **settings):
    return [entry(case, night, value, seconds=at, **settings) for at, value in enumerate(values)]


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        ([1.0], [2.0], "inconclusive"),
        ([1.0], [1.0], "inconclusive"),
        ([1.0, 1.0], [2.0] * 9, "inconclusive"),
        ([1.0, 1.001, 0.999], [1.5, 1.501, 1.499], "regression"),
        ([1.0] * 3, [1.0] * 3, "unchanged"),
    ],
)
def test_a_verdict_needs_three_launches_per_side(project, base, head, verdict):
    (result,) = compared(project, launches(0, base) + launches(1, head))
    assert result["verdict"] == verdict
    assert result["change"] == pytest.approx(head[0] - 1, abs=1e-3)
    assert (result["low"] is None) == (verdict == "inconclusive")


def test_crashes_absences_other_machines_and_other_units(project):
    other = made.Machine(label="other")
    results = compared(
        project,
        [
            *(entry(case, 0, 1.0) for case in ("crashed", "gone", "moved")),
            entry("crashed", 1, {}, status="timeout", cause="hung"),
            entry("moved", 1, 2.0, machine=other),
            entry("units", 0, {"throughput": lone(5.0, "samples/s", "higher")}),
            entry("units", 1, {"throughput": lone(500.0, "tokens/s", "higher")}),
        ],
    )
    assert {result["case"]: result["verdict"] for result in results} == {
        "crashed on a100-nightly": "failed",
        "gone on a100-nightly": "missing",
        "moved on a100-nightly": "missing",
        "moved on other": "new",
        "units on a100-nightly": "inconclusive",
    }
    assert [result["change"] for result in results] == [None] * 5


def test_excluded_and_dirty_runs_do_not_count(project):
    bad, dirty = entry("a", 1, 9.0, seconds=9), entry("a", 1, 9.0, mainline=False, seconds=10)
    store_of(project).annotate(made.Exclusion("e" * 32, "ci", "", made.START, (bad.uid,)))
    dirty = replace(dirty, context=replace(dirty.context, dirty=True))
    (result,) = compared(project, [*launches(0, [1.0] * 3), *launches(1, [1.0] * 3), bad, dirty])
    assert (result["verdict"], result["head"]) == ("unchanged", 1.0)


def test_a_stored_speed_up_is_no_launch(project):
    derived = [
        entry("a", night, {"speedup": lone(2.0, "", "higher")}, format="derived")
        for night in (0, 1)
    ]
    (result,) = compared(project, [*derived, *launches(0, [1.0]), *launches(1, [1.0])])
    assert result["metric"] == "step_time"

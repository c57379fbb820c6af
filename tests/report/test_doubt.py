"""What a report says when it cannot tell, and what --rule-out and --strict make of that."""

import json
from dataclasses import replace

import pytest
from support.publishing import comparison, save, timed

from trainpace import Options, Result, compare_logs
from trainpace.model.comparison import make_report
from trainpace.report.comparison import headline
from trainpace.report.documents import load_report
from trainpace.report.formats import render

DOUBT = timed("a", "inconclusive", 0.46, seconds_to_settle=100)
WARNING = (
    "step_time of a looks 46.0% worse, but that is not confirmed; --budget 3m should settle it"
)
WIDE = replace(timed("a", "inconclusive", 0.03), low=-0.06, high=0.12)
RATE = Result("a", "throughput", "inconclusive", "it/s", "higher", 100, 97, -0.03, -0.12, 0.06)


@pytest.mark.parametrize("name", ["terminal", "markdown", "html"])
def test_a_large_undecided_slowdown_is_a_warning_in_a_saved_report_too(name, tmp_path):
    saved = load_report(save(comparison(DOUBT, seconds=60), tmp_path / "r.json"))
    assert f"warning, inconclusive: {WARNING}" in "".join(render(saved).text(name))
    assert (render(saved).page().tone, saved.exit_code()) == ("doubt", 0)


def test_a_guard_that_looks_far_worse_does_not_hide_behind_an_unchanged_speed():
    leak = replace(DOUBT, metric="host_memory", role="guard", speed=False, tolerance=0.1)
    report = comparison(timed("a", "unchanged"), leak, seconds=60)
    assert headline(report).startswith("! warning: host_memory of a looks 46.0% worse")


def test_an_accepted_regression_leads_though_the_speed_was_left_undecided():
    memory = replace(timed("a"), metric="memory", speed=False)
    report = make_report([WIDE, memory], [], accept=["a"])
    assert headline(report).startswith("✓ accepted: memory of a is 12.0% worse")


def test_it_follows_another_cases_regression():
    page = render(comparison(timed("b"), DOUBT)).page()
    assert page.findings == [f"also: {WARNING.partition(';')[0]}"]


@pytest.mark.parametrize(
    "changes",
    [
        {"change": 0.09},
        {"tolerance": 0.5},
        {"better": "higher"},
        {"gate": False, "accepted": True},
        {"limits_only": True},
        {"metric": "loss", "role": "guard", "low": -0.2},
    ],
    ids=str,
)
def test_what_is_no_warning(changes):
    assert "warning" not in headline(comparison(replace(DOUBT, **changes)))


@pytest.mark.parametrize(
    ("result", "code"),
    [
        (WIDE, 1),
        (replace(WIDE, high=0.1), 0),
        (replace(WIDE, verdict="unchanged", tolerance=0.2), 1),
        (replace(WIDE, low=None, high=None), 1),
        (RATE, 1),
        (replace(RATE, low=-0.06, high=0.3), 0),
        (Result("a", "step_time", "missing"), 1),
        (Result("a", "loss", "missing"), 0),
        (Result("a", "step_time", "new"), 0),
        (replace(WIDE, role="guard"), 0),
        (replace(WIDE, limits_only=True), 0),
    ],
    ids=range(11),
)
def test_every_format_agrees_with_the_exit_code_of_rule_out(result, code, tmp_path):
    report = load_report(save(make_report([result], [], rule_out=0.1), tmp_path / "r.json"))
    page = render(report).page()
    assert report.exit_code() == code
    assert page.headline.startswith("✗ not ruled out") == (page.tone == "bad") == code
    assert f'failures="{code}"' in "".join(render(report).text("junit"))
    assert make_report([result], [], accept=["a"], rule_out=0.1).exit_code() == 0


def test_one_log_a_side_rules_nothing_out(project):
    project.write({"a.log": "".join(f"step {n} step_time 0.1000\n" for n in range(20))})
    report = compare_logs(["a.log", "a.log"], Options(folder=project.folder, rule_out=0.1))
    assert report.exit_code() == 1
    assert "may be more than 10% worse (+0.0%, with no interval)" in headline(report)


@pytest.mark.parametrize(
    ("command", "strict"),
    [("trainpace compare --strict", True), ("trainpace compare --command 'a --strict b'", False)],
)
def test_only_a_report_of_the_first_release_has_strict_in_its_command(command, strict, tmp_path):
    file = save(comparison(WIDE, command=command), tmp_path / "r.json")
    assert load_report(file).exit_code() == 0
    document = json.loads(file.read_text())
    del document["strict"], document["rule_out"]
    file.write_text(json.dumps(document))
    assert load_report(file).exit_code() == strict

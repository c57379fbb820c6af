"""How the budget is kept and shared, and what the user is told. A launch takes 1 s."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from support.project import result
from support.scripted import run_of
from support.simulation import play

from trainpace import Options, Run
from trainpace.measure.comparison import CaseComparison
from trainpace.model.case import Case
from trainpace.model.options import Activity, Progress
from trainpace.report.terminal import TerminalProgress, progress_line
from trainpace.suite.edits import find_edits, for_base_code

A, B = Case("a", ""), Case("b", "")


class Heard(Progress):
    def __init__(self):
        self.sayings, self.rounds = [], []

    def say(self, text):
        self.sayings.append((len(self.rounds), text))

    def show(self, activity):
        if activity.ends_round:
            self.rounds.append(progress_line(activity, activity.spent))


def job_with(slower=None, noise=0.0, seconds=1.0, memory=1.0):
    chance = random.Random(0)

    def script(job, now):
        is_head = job.side == "head"
        factor = (slower or {}).get(job.case.name, 1) if is_head else 1
        values = {"step_time": chance.lognormvariate(0, noise) * factor}
        return run_of(job.case.name, {**values, "memory": memory if is_head else 1.0}, seconds)

    return script


@pytest.mark.parametrize("slower", [1, 1.05, 2])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_no_round_starts_once_the_budget_is_spent(slower, noise):
    for budget in range(4, 24, 3):
        _, executor = play(job_with({"a": slower}, noise), [A, B], budget=budget)
        assert executor.now - 2 < budget


def test_every_case_gets_its_first_round_so_no_crash_is_missed():
    def script(job, now):
        is_broken = (job.side, job.case.name) == ("head", "b")
        return Run("b", "failed", seconds=1) if is_broken else {"step_time": 1}

    heard = Heard()
    report, executor = play(script, [A, B], budget=1, progress=heard)
    assert (report.verdict, executor.now) == ("failed", 4)
    assert result(report, case="a").verdict == "inconclusive"
    assert (1, "the budget of 1s will be passed by about 3s; --budget 5s would hold it") in (
        heard.sayings
    )
    assert "over the budget" in report.notes[0]


def test_a_budget_that_is_too_small_is_told_at_once_with_one_that_does():
    heard, script = Heard(), job_with({"a": 2}, seconds=30)
    report, executor = play(script, [A], budget=100, progress=heard)
    assert (report.verdict, executor.now) == ("inconclusive", 60)
    ((after, text),) = heard.sayings
    assert after == 1
    minutes = text.removeprefix("the budget of 1m40s is too small for a verdict; --budget ")
    budget = 60 * int(minutes.removesuffix("m would do"))
    assert play(script, [A], budget=budget)[0].verdict == "regression"


@pytest.mark.parametrize(("noise", "verdict"), [(0, "regression"), (0.5, "inconclusive")])
def test_the_default_grows_for_the_fewest_rounds_and_no_more(noise, verdict):
    heard = Heard()
    script = job_with({"a": 1 if noise else 2}, noise, seconds=200)
    report, executor = play(script, [A], progress=heard)
    assert report.verdict == verdict
    assert 1200 <= executor.now <= 2000
    ((after, text),) = heard.sayings
    assert (after, "grows to about 20m00s" in text) == (1, True)


def test_a_round_that_does_not_fit_runs_only_if_it_could_decide():
    assert play(job_with(), [A], budget=5)[0].verdict == "unchanged"
    assert play(job_with(noise=0.03), [A], budget=9)[1].now == 8


def test_what_looks_plainly_worse_is_served_before_the_others_have_an_interval():
    cases = [*(Case(f"c{number}", "") for number in range(5)), B]
    report, _ = play(job_with({"b": 2}), cases, budget=24)
    assert result(report, case="b").verdict == "regression"


@pytest.mark.parametrize("options", [{}, {"accept": ["a"]}, {"settle_all": True}])
def test_a_case_that_has_failed_does_not_clear_its_speed(options):
    report, executor = play(job_with(noise=0.04, memory=2), [A], budget=40, **options)
    assert result(report, "memory").verdict == "regression"
    assert (executor.now == 40) if options else (executor.now <= 12)


def test_a_second_gate_that_looks_plainly_worse_gets_only_a_few_more_rounds():
    def rounds(slower):
        noise = iter([0.4, 1.3, 0.75, 1.1] * 100)

        def script(job, now):
            is_head = job.side == "head"
            time = 1 + is_head * slower * next(noise) if is_head else 1
            return {"step_time": time, "memory": 1 + is_head}

        return Counter(job.side for job in play(script, [A])[1].jobs)["head"]

    assert rounds(0) < rounds(1) <= rounds(0) + 3


def test_a_share_is_passed_for_a_verdict_but_the_whole_budget_is_not():
    assert play(job_with(noise=0.03), [A], budget=100, budget_share=0.01)[1].now == 6
    assert play(job_with(), [A], budget=100, budget_spent=98)[1].now == 2


def test_a_round_is_sized_so_that_a_cases_share_holds_five_and_its_running_on(monkeypatch):
    asked, run_round = set(), CaseComparison.run_round

    def spy(self, executor, request, recorder):
        asked.add(request.seconds)
        return run_round(self, executor, request, recorder)

    monkeypatch.setattr(CaseComparison, "run_round", spy)
    play(job_with(), [A, B], budget=80)
    assert asked == {6}


def test_progress_has_an_estimate_from_the_first_round_and_then_its_interval():
    heard = Heard()
    play(job_with({"a": 1.5}), [A], budget=100, progress=heard)
    first, _, third = heard.rounds[:3]
    assert first.startswith("a, round 1: step_time +50.0% so far; about ")
    assert first.endswith(" more, 1m38s of the budget left")
    assert third.startswith("a, round 3: step_time +50.0% [")


def test_a_log_gets_a_line_for_a_round_but_no_flood(capsys, monkeypatch):
    now = 0.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    progress = TerminalProgress()
    for number, now in enumerate([10, 20, 20.1, 20.2, 30], 1):
        activity = Activity(f"{'a' * 80}, round {number}", 1, 0, now, 100, "step_time +1.0%")
        progress.show(replace(activity, ends_round=True))
        progress.show(activity)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[2] for line in lines] == ["1:", "2:", "5:"]
    assert lines[-1].endswith("so far; 1m10s of the budget left")


def test_no_hooks_overrides_the_suite_and_an_edit_gives_both_sides_one_clock():
    unhooked = replace(A, hooks=False)
    assert [Options().adjust(case).hooks for case in (A, unhooked)] == [True, False]
    assert not Options(hooks=False).adjust(A).hooks
    for base, head in ((A, unhooked), (unhooked, A)):
        edit = find_edits([base], [head], None)["a"]
        assert for_base_code(edit.revised, base).hooks == edit.revised.hooks == head.hooks

import random
from collections import Counter

import pytest
from support.project import result
from support.simulation import play

from trainpace import Run
from trainpace.model.case import Case

CRASH = Run("a", "failed", cause="exit code 1", tail=("boom",), seconds=1)


def cases(*names):
    return [Case(name, "") for name in names]


def noisy(spread):
    chance = random.Random(0)
    return lambda job, now: {"step_time": 1 + chance.gauss(0, spread.get(job.case.name, 0))}


def test_order_is_balanced_and_random_and_seeds_are_shared():
    _, executor = play(noisy({"a": 0.2}), cases("a"), budget=80)
    rounds = list(zip(executor.jobs[::2], executor.jobs[1::2], strict=True))
    firsts = [first.side for first, _ in rounds]
    assert all({*firsts[i : i + 2]} == {"base", "head"} for i in range(0, 40, 2))
    assert len(set(firsts[::2])) == 2
    assert all(first.seed == second.seed for first, second in rounds)
    assert len({first.seed for first, _ in rounds}) == 40


def test_time_goes_to_the_undecided_case():
    report, executor = play(noisy({"loud": 0.2}), cases("quiet", "loud"), budget=100)
    assert Counter(job.case.name for job in executor.jobs) == {"quiet": 6, "loud": 94}
    assert result(report, case="quiet").verdict == "unchanged"
    assert result(report, case="loud").verdict == "inconclusive"
    assert executor.now <= 100


def test_inconclusive_says_what_is_ruled_out_and_what_would_settle_it():
    report, _ = play(noisy({"a": 0.02}), cases("a"), budget=12)
    assert "is ruled out; about" in result(report).cause
    assert "more would settle it" in result(report).cause
    assert (report.exit_code(), report.exit_code(strict=True)) == (0, 1)


@pytest.mark.parametrize("budget", [6, 1000])
def test_a_streak_of_luck_is_not_a_regression(budget):
    def script(job, now):
        return {"step_time": 1.1 if job.side == "head" and now < 6 else 1.0}

    assert play(script, cases("a"), budget=budget)[0].verdict != "regression"


def test_a_failed_case_does_not_stop_the_others():
    def script(job, now):
        return CRASH if (job.side, job.case.name) == ("head", "a") else {"step_time": 1}

    report, executor = play(script, cases("a", "b"))
    failed = result(report, case="a")
    assert (failed.verdict, failed.head, failed.change, failed.tail) == (
        "failed",
        None,
        None,
        ("boom",),
    )
    assert failed.cause == "exit code 1; the base ran"
    assert result(report, case="b").verdict == "unchanged"
    assert sum(job.case.name == "a" for job in executor.jobs) == 2


def test_both_sides_failing_is_a_failure():
    report, _ = play(lambda job, now: CRASH, cases("a"))
    assert (report.verdict, report.exit_code()) == ("failed", 1)
    assert "the base failed too" in report.results[0].cause


def test_the_fix_for_a_broken_base_passes():
    report, _ = play(lambda job, now: CRASH if job.side == "base" else {"step_time": 1}, cases("a"))
    assert (report.verdict, report.exit_code(strict=True)) == ("new", 0)
    assert "the base failed" in result(report).warnings[0]


def test_a_flaky_base_does_not_hide_a_regression():
    def script(job, now):
        if job.side == "base":
            return CRASH if 2 <= now < 4 else {"step_time": 1}
        return {"step_time": 1.5}

    found = result(play(script, cases("a"))[0])
    assert found.verdict == "regression"
    assert "the base failed in 1 of" in found.warnings[0]


def test_a_head_that_fails_late_is_failed():
    report, _ = play(
        lambda job, now: CRASH if now >= 4 and job.side == "head" else {"step_time": 1}, cases("a")
    )
    assert report.verdict == "failed"


@pytest.mark.parametrize("metric", ["host_memory", "startup_time", "loss"])
def test_an_ungated_metric_or_the_loss_takes_no_budget(metric):
    chance = random.Random(0)
    report, executor = play(
        lambda job, now: {"step_time": 1, metric: chance.uniform(1, 2)}, cases("a")
    )
    assert (report.verdict, len(executor.jobs)) == ("unchanged", 6)
    assert result(report, metric).verdict == "inconclusive"
    assert report.exit_code(strict=True) == 0


def test_several_heads_share_the_bases_launches():
    times = {"base": 1, "same": 1, "slow": 2}
    report, executor = play(
        lambda job, now: {"step_time": times[job.side]}, cases("a"), sides=times
    )
    assert [one.verdict for one in report.results] == ["unchanged", "regression"]
    assert len(set(Counter(job.side for job in executor.jobs).values())) == 1

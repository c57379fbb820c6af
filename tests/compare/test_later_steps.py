"""Changes that a script's first steady seconds do not show."""

import math
import random
import re

import pytest
from support.project import result
from support.virtual import compare, steps_of

from trainpace.publish.comment import CommentContext, comparison_comment
from trainpace.report.comparison import headline
from trainpace.report.formats import render


def even(seconds=0.05, count=1000, **more):
    return steps_of(lambda step: seconds, count, **more)


def stalling(stall):
    return steps_of(lambda step: 0.03 + stall * (step % 450 == 0))


def waiting(seconds, at=150):
    return steps_of(lambda step: seconds if step == at else 0.02)


def test_a_rare_stall_that_grew_is_a_regression():
    report, _ = compare(stalling(0.2), stalling(4))
    assert (report.verdict, report.exit_code()) == ("regression", 1)
    assert result(report).change == pytest.approx(3.8 / 13.7, abs=0.03)
    assert result(report).steps[1] > 450


@pytest.mark.parametrize(("factor", "start"), [(3, 260), (1.2, 500), (3, 960)])
def test_a_late_slowdown_is_a_regression(factor, start):
    head = steps_of(lambda step: 0.05 * (factor if step >= start else 1), 1000)
    report, _ = compare(even(), head)
    assert report.verdict == "regression"
    assert result(report).steps[1] > start
    assert "new rounds measured up to step" in report.notes[-1]


def test_a_gain_that_later_turns_into_a_loss_is_a_regression():
    report, _ = compare(even(), steps_of(lambda step: 0.04 if step < 400 else 0.1, 1000))
    assert report.verdict == "regression"


def test_a_budget_with_no_room_to_run_on_says_which_steps_are_unseen():
    starts_slowly = steps_of(lambda step: 0.05, startup=10)
    report, executor = compare(starts_slowly, starts_slowly, budget=100)
    assert (report.verdict, len(executor.jobs)) == ("unchanged", 6)
    assert f"unseen: train after step {result(report).steps[1]}; --budget 3m" in report.notes[0]


def test_later_steps_that_the_budget_cannot_measure_again_are_a_warning():
    head = steps_of(lambda step: 0.25 if step >= 260 else 0.05, 1000)
    report, executor = compare(even(), head, budget=105)
    assert (report.verdict, len(executor.jobs)) == ("inconclusive", 8)
    assert headline(report).startswith("! warning, inconclusive: step_time of train looks")
    budget = int(re.search(r"--budget (\d+)m should", headline(report))[1]) * 60
    assert compare(even(), head, budget=budget)[0].verdict == "regression"


def test_a_loss_that_goes_wrong_late_is_a_regression():
    base = even(line=lambda step: f"loss {1 + 1 / step}")
    head = even(line=lambda step: f"loss {1 + 1 / step + 0.1 * (step > 500)}")
    assert result(compare(base, head)[0], "loss").verdict == "regression"


@pytest.mark.parametrize(("factor", "verdict"), [(1.1, "regression"), (1, "unchanged")])
def test_a_loss_that_is_first_logged_after_the_stop_is_judged(factor, verdict):
    def script(factor):
        def line(step):
            return f"\n{{'loss': {factor * (1 + 9 / step)}, 'learning_rate': 0.1, 'epoch': 1.0}}"

        return even(line=lambda step: line(step) if step > 300 and step % 50 == 0 else "")

    report, _ = compare(script(1), script(factor))
    assert report.verdict == verdict
    assert [r.verdict for r in report.results if r.metric == "loss"] == ["regression"] * (
        factor > 1
    )


def crashing(at):
    return even(count=at, line=lambda step: "\nRuntimeError: boom" * (step == at))


def test_a_late_crash_fails():
    report, _ = compare(even(), crashing(700))
    assert (report.verdict, result(report).steps) == ("failed", (1, 700))


def test_a_late_crash_that_the_base_has_too_is_not_the_heads():
    report, _ = compare(crashing(700), crashing(700))
    assert report.verdict == "unchanged"
    assert "the base failed in 1 of 4" in " ".join(result(report).warnings)


def test_a_late_hang_fails():
    report, _ = compare(waiting(0.02), waiting(math.inf, at=900))
    assert result(report).cause == "it stopped making steps after step 899; the base ran"


def test_identical_code_runs_on_once_to_its_end():
    report, executor = compare(even(), even())
    assert (report.verdict, len(executor.jobs)) == ("unchanged", 8)
    assert "ran on to step 1000, its end" in report.method_notes[0]
    first, last = result(report).steps
    assert 200 <= last < 260
    assert f"steps {first}–{last}" in "".join(render(report).text("terminal"))


def test_an_endless_script_runs_on_for_half_the_budget():
    report, executor = compare(even(0.1, 10**6), even(0.1, 10**6), budget=200)
    assert report.verdict == "unchanged"
    assert executor.now - 6 * 11.5 == pytest.approx(100, abs=5)


def test_an_undecided_case_runs_on_within_its_budget():
    chance = random.Random(0)

    def lucky():
        luck = chance.uniform(0.9, 1.1)
        return even(0.1 * luck, 10**6)()

    report, executor = compare(lucky, lucky, budget=300)
    assert report.verdict == "inconclusive"
    assert sum(job.case.duration is not None for job in executor.jobs) == 2
    assert executor.now < 305


def test_a_plain_regression_and_a_suites_steps_need_no_running_on():
    for head, settings in ((even(0.08), {}), (even(), {"steps": 300})):
        _, executor = compare(even(), head, **settings)
        assert all(job.case.duration is None for job in executor.jobs)


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_hang_is_not_hidden_by_the_duration(busy, seed):
    report, executor = compare(
        waiting(0.01), waiting(math.inf, at=140), busy, seed=seed, duration=4
    )
    assert (report.verdict, report.exit_code()) == ("failed", 1)
    assert "stopped making steps after step 139" in result(report).cause
    assert executor.now < 80


def test_a_stall_across_the_end_of_the_duration_counts():
    assert compare(waiting(0.02), waiting(5, at=140), duration=4)[0].verdict == "regression"


@pytest.mark.parametrize(("busy", "seconds"), [(True, 300), (False, 30)])
def test_an_evaluation_across_the_end_of_the_duration_is_no_hang(busy, seconds):
    script = waiting(seconds, at=140)
    assert compare(script, script, busy, duration=4)[0].verdict == "unchanged"


def test_a_grown_warmup_stands_in_the_headline():
    head = steps_of(lambda step: 0.012 if step <= 350 else 0.006, 1000)
    report, _ = compare(even(0.006), head)
    assert headline(report).endswith("but warm-up grew from 0 to 349 steps and costs 2.094 s more")


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (even(0.01, 150, startup=6), "but start-up takes 6.010 s and not 80.00 ms"),
        (even(0.01, 15, startup=0.07), "but the head did fewer steps (15 against 150)"),
    ],
)
def test_a_later_start_or_an_earlier_end_stands_in_the_headline(head, words):
    report, _ = compare(even(0.01, 150, startup=0.07), head)
    assert headline(report).endswith(words)
    title = comparison_comment(report, CommentContext(), 60_000).splitlines()[0]
    assert words in title.replace("\\", "")


def test_an_end_that_only_running_on_shows_stands_in_the_headline():
    assert "fewer steps (400 against 1000)" in headline(compare(even(), even(count=400))[0])


def test_one_cold_start_is_not_in_the_headline():
    startups = iter([6.0])

    def head():
        return even(0.01, 150, startup=next(startups, 1.0))()

    assert headline(compare(even(0.01, 150), head)[0]) == "= unchanged: 1 case unchanged"


@pytest.mark.parametrize(
    ("base", "head", "verdict"), [(4.6, 5.4, "regression"), (5.45, 5.51, "unchanged")]
)
def test_a_finer_clock_replaces_whole_milliseconds(base, head, verdict):
    def script(ms):
        return even(ms / 1000, 300, line=lambda step: f"loss 0.5 step_time {ms:.0f}ms")

    found = result(compare(script(base), script(head), samples_per_step=8)[0])
    assert (found.verdict, found.change) == (verdict, pytest.approx(head / base - 1))

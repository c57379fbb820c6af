"""How soon rounds decide a change, given their own error and a launch's luck."""

from dataclasses import replace

import numpy as np
import pytest
from support.scripted import run_of
from support.simulation import (
    QUIET,
    TURN_NOISES,
    TurnNoise,
    normal_luck,
    run_in_turns,
    stored_rounds,
    two_levels,
)

from trainpace.model.case import Case
from trainpace.model.metric import Metric
from trainpace.model.round import Round
from trainpace.model.units import Quantity
from trainpace.stats.judge import Policy, judge
from trainpace.stats.luck import PastLuck, StepTimes, own_variance
from trainpace.stats.samples import Pair

CASE = Case("job", "")
ONE_CASE, TWENTY_CASES = Policy(0.01), Policy(0.01 / 20)


def in_turns(count, factor, noise=QUIET, seed=0):
    new_round = noise.rounds(seed)
    return [Round(new_round({"base": 1, "head": factor}), schedule="turns") for _ in range(count)]


def launches(count, base, head):
    sides = {"base": base, "head": head}
    runs = tuple(replace(run_of("job", values), side=side) for side, values in sides.items())
    return [Round(runs) for _ in range(count)]


def assess(rounds, policy=ONE_CASE, metric="step_time", case=CASE, past=()):
    assessments = judge(Pair(case, past_rounds=past), rounds, policy)
    return next(each for each in assessments if each.result.metric == metric)


def until_decided(rounds, **how):
    for count in range(1, len(rounds) + 1):
        if not (assessment := assess(rounds[:count], **how)).undecided:
            break
    return assessment.result


def own_error(rounds):
    sides = ([run.metrics["step_time"] for run in round.runs] for round in rounds)
    return own_variance([StepTimes.of(*series) for series in sides]) ** 0.5


@pytest.mark.parametrize("steps", ["no luck", "heavy steps", "autocorrelated steps"])
def test_a_rounds_own_error_is_read_from_its_steps(steps):
    # Batches do not outlast all autocorrelation, but single steps would give only 0.23.
    low = 0.5 if steps == "autocorrelated steps" else 0.85
    assert low < own_error(in_turns(30, 1.5, TURN_NOISES[steps])) / 0.02 < 1.15


@pytest.mark.parametrize("count", [1, 3])
def test_a_stall_that_every_launch_of_one_side_has_is_no_noise(count):
    rounds = in_turns(count, 1, TurnNoise(normal_luck(0), 0.01))
    for round in rounds:
        times = round.runs[1].metrics["step_time"].values
        times[::33] += 0.5
        times[5] = np.nan
    assert own_error(rounds) < 0.015


def test_a_quarter_slower_is_decided_in_two_rounds_among_twenty_cases():
    noise = TurnNoise.with_error(0.015)
    results = [assess(in_turns(2, 1.25, noise, seed), TWENTY_CASES) for seed in range(100)]
    decided = [each.result for each in results if not each.undecided]
    assert len(decided) >= 90
    assert {result.verdict for result in decided} == {"regression"}
    assert all(0 < result.low < 0.07 and result.high > 0.45 for result in decided)


def test_rounds_that_are_noisy_in_themselves_do_not_decide_it():
    rounds = in_turns(2, 1.25, TurnNoise(normal_luck(0), 0.08), seed=1)
    for round in rounds:  # by luck, both have the same mean
        base, head = (run.metrics["step_time"].values for run in round.runs)
        head *= 1.25 * base.mean() / head.mean()
    result = assess(rounds).result
    assert (result.change, result.verdict) == (pytest.approx(0.25), "inconclusive")


def test_an_improvement_waits_for_the_round_that_gives_the_loss_an_interval():
    two, three = (assess(in_turns(count, 0.7)) for count in (2, 3))
    assert (two.result.verdict, two.undecided, three.undecided) == ("improvement", True, False)


def test_what_two_levels_could_do_is_inconclusive_until_the_sign_test():
    one, two, three, four = (assess(in_turns(count, 1.15)) for count in (1, 2, 3, 4))
    assert [each.result.verdict for each in (one, two, three)] == ["inconclusive"] * 3
    assert [each.result.seconds_to_settle for each in (one, two, three)] == [6, 4, 2]
    assert all(each.needs_confirmation and each.alarming for each in (one, two, three))
    assert (two.result.low < 0, three.result.low) == (True, 0)
    assert "could still be a run of luck" in three.result.cause
    assert (four.result.verdict, four.result.low > 0.1) == ("regression", True)


def test_two_rounds_never_say_unchanged():
    policy = replace(ONE_CASE, tolerance=0.5)
    verdicts = [assess(in_turns(count, 1), policy).result.verdict for count in (2, 3)]
    assert verdicts == ["inconclusive", "unchanged"]


@pytest.mark.parametrize(
    ("metric", "factor", "verdict"),
    [
        ("step_time", 1.6, "inconclusive"),
        ("step_time", 2.64, "regression"),
        ("host_memory", 1.4, "regression"),
        ("loss", 3, "inconclusive"),
    ],
)
def test_two_ordinary_rounds_decide_only_what_no_luck_explains(metric, factor, verdict):
    rounds = launches(2, {"step_time": 1, metric: 1}, {"step_time": 1, metric: factor})
    assert assess(rounds, TWENTY_CASES, metric).result.verdict == verdict


def test_a_guard_that_is_not_yet_confirmed_counts():
    rounds = launches(3, *({"step_time": 1, "host_memory": size} for size in (100, 115)))
    memory = assess(rounds, metric="host_memory")
    assert (memory.result.verdict, memory.result.counts) == ("inconclusive", True)
    assert memory.needs_confirmation


@pytest.mark.parametrize(("level", "rounds"), [(1.1, 4), (3, 2)])
def test_a_limit_is_broken_only_once_luck_is_ruled_out(level, rounds):
    case = replace(CASE, metrics={"step_time": Metric("step_time", limits=(Quantity(1, "s"),))})
    all_rounds = launches(6, {"step_time": level}, {"step_time": level})
    result = until_decided(all_rounds, case=case)
    assert (result.verdict, result.rounds) == ("regression", rounds)
    assert assess(all_rounds[: rounds - 1], case=case).result.verdict == "inconclusive"


def test_identical_code_is_cleared_in_about_four_rounds():
    noise = TurnNoise.with_error(0.01)
    results = [until_decided(in_turns(12, 1, noise, seed)) for seed in range(40)]
    assert {result.verdict for result in results} == {"unchanged"}
    assert np.mean([result.rounds for result in results]) < 5  # Student's t alone takes 8


def test_stored_rounds_with_larger_gaps_raise_what_two_rounds_need():
    levels = stored_rounds(TurnNoise(two_levels(0.3), 0.002), 0)
    verdicts = [
        assess(in_turns(2, 1.35), past=past).result.verdict
        for past in ((), levels, [replace(round, schedule="launches") for round in levels])
    ]
    assert verdicts == ["regression", "inconclusive", "regression"]


def test_quiet_stored_rounds_do_not_lower_it():
    assert assess(in_turns(3, 1.15), past=stored_rounds(QUIET, 0)).result.verdict == "inconclusive"


def test_a_change_in_an_earlier_comparison_is_not_luck():
    slower = [replace(round, comparison="slower") for round in in_turns(5, 1.1)]
    past = PastLuck.of([*slower, *stored_rounds(QUIET, 0)], "step_time", "turns")
    assert (past.dof, past.variance**0.5) == (20, pytest.approx(0.002, rel=0.4))


def test_rule_out_asks_for_more_than_a_wide_tolerance_does():
    rounds = in_turns(40, 1, TurnNoise.with_error(0.025), seed=1)
    loose = replace(ONE_CASE, tolerance=0.2)
    strict = replace(loose, rule_out=0.02)
    early = assess(rounds[:3], strict)
    assert (early.result.verdict, early.undecided) == ("unchanged", True)
    assert early.result.seconds_to_settle > 0
    assert until_decided(rounds, policy=loose).rounds == 3
    assert until_decided(rounds, policy=strict).high <= 0.02


def test_steps_that_were_not_timed_are_left_out_on_both_sides():
    times = np.where(np.arange(40) % 4, 0.02, np.nan)
    runs = run_in_turns("base", times), run_in_turns("head", times * 1.5)
    result = assess([Round(runs, schedule="turns") for _ in range(2)]).result
    assert (result.verdict, result.change) == ("regression", pytest.approx(0.5))

import numpy as np
import pytest

from trainpace.stats.growth import growth_estimate, growth_rate
from trainpace.stats.interval import Significance, judge_estimate

STEPS = np.arange(1.0, 201)


def rate(sizes, seed=0):
    return growth_rate(STEPS, 400 + sizes + np.random.default_rng(seed).normal(0, 3, 200), 5, 200)


@pytest.mark.parametrize(
    "sizes",
    [STEPS, STEPS // 10 * 10, STEPS // 32 * 32, STEPS + 80 * (1 - np.exp(-STEPS / 8))],
    ids=["steady", "every tenth step", "in large blocks", "after settling"],
)
def test_a_leak_of_one_mib_per_step_is_found_in_200_steps(sizes):
    assert rate(sizes) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "sizes",
    [
        0 * STEPS,
        500 * (1 - np.exp(-STEPS / 20)),
        np.minimum(5 * STEPS, 500),
        300 * (STEPS > 120),
        100 * (STEPS > 70) + 100 * (STEPS > 170),
        STEPS % 25 * 4,
    ],
    ids=["flat", "settling", "a cache that fills", "one jump", "two", "collected"],
)
def test_what_levels_off_is_none(sizes):
    assert {rate(sizes, seed) for seed in range(20)} == {0}


def test_too_few_steps_have_no_rate():
    assert growth_rate(STEPS, STEPS, 5, 25) is None


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        ([0, 0], [1.02, 0.97], "regression"),
        ([0, 0, 0], [1.1, 0.9, 1], "regression"),
        ([0], [1], "inconclusive"),
        ([0, 0], [0, 0], "unchanged"),
        ([0, 0], [0, 0.3], "inconclusive"),
        ([1, 1.01, 1], [1.01, 1, 1], "unchanged"),
    ],
)
def test_two_rounds_show_a_leak(base, head, verdict):
    estimate = growth_estimate(base, head, 200)
    assert judge_estimate(estimate, "lower", 0.1, Significance(0.002, True)).verdict == verdict


@pytest.mark.parametrize("level", [0, 8, 30, 300])
def test_heaps_that_wander_alike_seldom_pass_for_a_leak(level):
    chance, alarms = np.random.default_rng(level), 0
    for _ in range(1000):
        grown = chance.normal(level, max(level / 2, 8), (2, 5))
        base, head = np.where(grown < 8, 0, grown / 200).tolist()
        estimates = (growth_estimate(base[:n], head[:n], 200) for n in range(2, 6))
        judged = (judge_estimate(e, "lower", 0.25, Significance(0.002, True)) for e in estimates)
        alarms += any(judgement.verdict == "regression" for judgement in judged)
    assert alarms <= 5

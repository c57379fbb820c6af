"""The quick version of benchmarks/error_rates.py."""

import pytest
from scipy.stats import binom
from support.simulation import NOISES, QUIET, TURN_NOISES, simulate, simulate_turns


def most_alarms(reports):
    """At the promised rate of 1%, new random draws pass this 199 times in 200."""
    return binom.ppf(0.995, reports, 0.01)


@pytest.mark.parametrize(("cases", "reports"), [(1, 300), (20, 20)])
def test_identical_code_is_rarely_blamed(cases, reports):
    alarms = {
        noise: sum(
            simulate(noise, cases, 0, (3, 5, 12)[seed % 3], seed)[0].verdict == "regression"
            for seed in range(reports)
        )
        for noise in NOISES
    }
    assert max(alarms.values()) <= most_alarms(reports), alarms
    assert sum(alarms.values()) <= most_alarms(reports * len(NOISES)), alarms


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("cases", "reports", "rounds"), [(1, 40, 200), (20, 1, 100)])
def test_twice_the_tolerance_is_caught(noise, cases, reports, rounds):
    found = [simulate(noise, cases, 0.04, rounds, seed)[0].results[0] for seed in range(reports)]
    assert sum(result.verdict == "regression" for result in found) >= 0.95 * reports


def test_identical_code_in_turns_is_rarely_blamed():
    noises = [noise for name, noise in TURN_NOISES.items() if name != "luck ±15%"]
    verdicts = [
        simulate_turns(noise, 1, 0, (3, 5, 8)[seed % 3], seed, past).verdict
        for noise in noises
        for seed, past in enumerate([None] * 18 + [QUIET] * 3)
    ]
    assert verdicts.count("regression") <= most_alarms(len(verdicts))

"""The loss guard."""

import json

import numpy as np
import pytest
from support.losses import curve, is_blamed, loss_result, share_blamed
from support.project import result

from trainpace import compare_revisions
from trainpace.stats.loss import loss_is_worse


def train(seed=0, rounding=0, rate=2.0, steps=400):
    """A small network in float32. `rounding` changes nothing but the order of a sum."""
    chance = np.random.default_rng(seed)
    inputs = np.random.default_rng(0).normal(size=(256, 8)).astype("f4")
    wanted = np.sin(inputs[:, :1] * 2) * inputs[:, 1:2]
    first, second = (chance.normal(0, 0.3, size).astype("f4") for size in ((8, 32), (32, 1)))
    order, losses = np.random.default_rng(rounding).permutation(32), []
    for _ in range(steps):
        batch = chance.integers(256, size=32)[order]
        hidden = np.maximum(inputs[batch] @ first, 0)
        error = hidden @ second - wanted[batch]
        slope = np.sign(error) * np.float32(rate / 320)
        first -= (inputs[batch].T @ (slope @ second.T * (hidden > 0))).astype("f2")
        second -= (hidden.T @ slope).astype("f2")
        losses.append(np.abs(error).mean())
    return curve(losses)


def fixed(base, head, **how):
    return loss_result([base] * 3, [head] * 3, paired=True, **how).verdict


@pytest.mark.parametrize("paired", [False, True])
def test_real_repeats(shared_data, paired):
    lines = (shared_data / "histories/loss_repeats.jsonl").read_text().splitlines()
    groups = [json.loads(line) for line in lines]
    assert share_blamed(groups, 0, 10, paired) <= 0.01
    assert share_blamed(groups, 0.01, 10, paired) >= 0.9
    assert share_blamed(groups, 0, 5, paired, fixed_seed=True) <= 0.01


def test_rounding_under_a_fixed_seed_is_not_blamed_though_it_is_past_the_tolerance():
    pairs = [(train(seed), train(seed, rounding=1)) for seed in range(30)]
    changes = [loss_result([base] * 3, [head] * 3).change for base, head in pairs]
    assert max(changes) > 0.005
    assert {fixed(*pair) for pair in pairs} <= {"unchanged", "inconclusive"}
    assert not any(loss_is_worse([base] * 5, [head], 0.001, 0.01) for base, head in pairs)


def test_a_loss_that_is_logged_rarely_is_not_judged_on_its_last_batch():
    def sparse(seed, factor):
        loss = train(seed)
        return curve(loss.values[::25] * factor, loss.steps[::25])

    base, head = ([sparse(seed, factor) for seed in range(24)] for factor in (1, 1.5))
    results = [loss_result(base[at : at + 6], head[at + 6 : at + 12]) for at in range(12)]
    assert {result.verdict for result in results} == {"regression"}


def test_a_broken_learning_rate_under_a_fixed_seed_is_caught():
    pairs = [(train(seed), train(seed, rate=0.08)) for seed in range(5)]
    assert {fixed(*pair) for pair in pairs} == {"regression"}
    assert all(loss_is_worse([base] * 5, [head], 0.001, 0.01) for base, head in pairs)


@pytest.mark.parametrize(
    "worse",
    [
        lambda loss, steps: loss + 0.01,
        lambda loss, steps: loss * 1.01,
        lambda loss, steps: loss + 0.02 * steps / 100,
        lambda loss, steps: loss + 0.02 * (steps > 30),
    ],
)
def test_any_shape_of_worsening_is_caught_under_a_fixed_seed(worse):
    steps = np.arange(1, 101)
    loss = 3 + 7 / steps
    assert fixed(curve(loss), curve(worse(loss, steps))) == "regression"
    assert fixed(curve(worse(loss, steps)), curve(loss)) == "improvement"


def test_a_slower_start_that_catches_up_is_not_worse():
    steps = np.arange(1, 101)
    assert fixed(curve(1 + 0.8**steps), curve(1 + 0.9**steps)) != "regression"


def noisy(chance, count, level=3.0, spread=0.01):
    jitter = chance.normal(0, 0.01, (count, 50))
    return [curve(row) for row in level + chance.normal(0, spread, (count, 1)) + jitter]


@pytest.mark.parametrize("stored", [0, 20])
def test_seed_noise_far_beyond_the_tolerance_gives_few_false_alarms(stored):
    chance = np.random.default_rng(1)
    verdicts = [
        loss_result(*(noisy(chance, n, spread=0.1) for n in (3, 3, stored)), paired=True).verdict
        for _ in range(400)
    ]
    assert verdicts.count("regression") <= 6


def test_stored_runs_make_a_small_worsening_certain_sooner():
    def caught(stored):
        chance = np.random.default_rng(2)
        return sum(
            is_blamed(
                loss_result(
                    noisy(chance, 3),
                    noisy(chance, 3, 3.035),
                    noisy(chance, 25)[:stored],
                    paired=True,
                )
            )
            for _ in range(100)
        )

    assert caught(25) > caught(0) + 20


def test_a_change_in_the_fifth_digit_and_a_missing_curve_are_no_alarm():
    loss = 3 + 7 / np.arange(1, 51)
    assert loss_is_worse([curve(loss)] * 5, [curve(loss + 1e-4)], 0.001, 0.01) is False
    assert loss_is_worse([curve([3.0])] * 5, [curve([4.0])], 0.001, 0.01) is None


def test_a_change_that_makes_training_faster_and_worse_fails(project):
    script = """
        import os, random
        luck = random.Random(os.environ["TRAINPACE_SEED"]).gauss(0, 0.2)
        for step in range(1, 41):
            print("step", step, "loss", 3 + luck + 5 / step + {}, "step_time", {})
    """
    suite = '[benchmark.a]\ncommand = "python -S train.py"'
    project.commit({"trainpace.toml": suite, "train.py": script.format(0, 0.2)})
    project.write({"train.py": script.format(0.02, 0.1)})
    report = compare_revisions(options=project.options())
    assert result(report).verdict == "improvement"
    assert (result(report, "loss").verdict, report.exit_code()) == ("regression", 1)

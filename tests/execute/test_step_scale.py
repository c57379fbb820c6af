"""How the updates that hooks count are lined up with a log's steps, on a made-up clock."""

import numpy as np
import pytest

from trainpace.execute.hooked import PrintedSteps, fit_scale
from trainpace.model.run import StepScale

UPDATES = 400


def fit(numbers, after, pace=0.01, late=0.002, numbered=True, keeps_epochs=False, count=UPDATES):
    """Line n has the step `numbers[n]`, and is printed after update `after[n]`."""
    chance = np.random.default_rng(0)
    ends = 5 + pace * np.arange(1, count + 1)
    arrivals = np.sort(5 + pace * np.array(after) + chance.uniform(1e-6, late, len(after)))
    return fit_scale(ends, PrintedSteps(np.array(numbers, float), arrivals, numbered), keeps_epochs)


@pytest.mark.parametrize(("pace", "late"), [(0.01, 0.002), (0.001, 0.02), (1.0, 0.02)])
@pytest.mark.parametrize("every", [1, 7, 100])
@pytest.mark.parametrize("first", [0, 1])
def test_a_log_of_the_optimizers_steps(first, every, pace, late):
    after = np.arange(1, UPDATES, every)
    assert fit(after - 1 + first, after, pace, late) == StepScale(is_logged=True)


@pytest.mark.parametrize("every", [1, 10, 50])
@pytest.mark.parametrize("batches", [2, 3, 16])
def test_a_log_of_batches_under_gradient_accumulation(batches, every):
    numbers = np.arange(every, UPDATES * batches, every)
    assert fit(numbers, numbers / batches) == StepScale(steps=batches, is_logged=True)


def test_a_log_whose_step_has_several_updates():
    numbers = np.arange(1, 80)
    assert fit(numbers, numbers * 5) == StepScale(updates=5, is_logged=True)


def test_lines_that_fall_behind_while_a_device_queues_its_steps_are_no_other_scale():
    numbers, ends = np.arange(1.0, 41), 5 + 0.01 * np.arange(1, 81)
    log = PrintedSteps(numbers, 5.001 + 0.02 * numbers, True)
    assert fit_scale(ends, log, False, is_asynchronous=True) == StepScale(is_logged=True)
    assert fit_scale(ends, log, False) == StepScale(updates=2, is_logged=True)


@pytest.mark.parametrize(("lag", "steps"), [(1, 1), (0, 2)])
def test_lines_that_catch_up_with_its_queue_are_none_either_but_a_faster_count_is(lag, steps):
    updates, ends = np.arange(5, 126, 5), 0.03 * np.arange(1, 127)
    numbers = steps * updates - lag * np.minimum(updates - 1, (125 - updates) // 3)
    log = PrintedSteps(numbers * 1.0, ends[updates - 1] + 0.001, True)
    assert fit_scale(ends, log, False, True) == StepScale(steps=steps, is_logged=True)


def test_a_resumed_count_is_kept():
    after = np.arange(1, UPDATES, 10)
    assert fit(after + 5000, after) == StepScale(offset=5000, is_logged=True)


def test_epochs_are_no_steps_unless_a_suite_or_a_history_counts_them():
    epochs = np.arange(1, 5)
    assert fit(epochs, epochs * 90) == StepScale(restepped=True)
    assert fit(epochs, epochs * 90, keeps_epochs=True) is None
    assert fit(epochs, epochs * 90, numbered=False, keeps_epochs=True) == StepScale(restepped=True)


def test_a_line_for_each_update_needs_no_number():
    after = np.arange(1, UPDATES)
    assert fit(after, after, numbered=False) == StepScale(is_logged=True)


@pytest.mark.parametrize("lines", [0, 1])
def test_too_few_lines_confirm_nothing(lines):
    assert not fit([1][:lines], [1][:lines]).is_logged


def test_the_log_is_the_clock_if_its_steps_are_no_multiple_of_the_updates():
    after = np.arange(2, UPDATES, 2)
    assert fit(after * 1.5, after) is None


def test_the_log_is_the_clock_if_it_goes_on_without_the_hooks():
    after = np.arange(1, UPDATES)
    assert fit(after, after, count=3) is None


@pytest.mark.parametrize("scale", [StepScale(), StepScale(steps=4), StepScale(3, offset=100)])
def test_the_updates_for_a_step_are_the_fewest_that_reach_it(scale):
    for step in range(scale.offset + 1, scale.offset + 20):
        updates = scale.updates_for(step)
        assert scale.step_at(updates - 1) < step <= scale.step_at(updates)

"""Planning and checking the turns that hooks hand over, on the scripted executor."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.project import result
from support.scripted import ScriptedExecutor, run_of
from support.simulation import compare_on, run_in_turns

from trainpace import Options
from trainpace.model.case import Case
from trainpace.model.metric import Metric
from trainpace.model.round import JobTraits, StepBreakdown, TurnRequest, TurnRound
from trainpace.model.run import StepScale
from trainpace.model.units import Quantity
from trainpace.stats.interleaving import (
    PilotRun,
    disagreement,
    may_go_over_to_turns,
    plan_from_openings,
)
from trainpace.stats.turn_times import Turn, decide_sharing, waited_for_own_work

STEP = 0.02
CASE = Case("a", "")
BUSY = JobTraits(StepBreakdown(STEP, 0, 0), scale=StepScale(), hooked_processes=1)


def opening(case=CASE, values=None, origin="clock", seconds=3.0, **traits):
    run = run_of("a", {"step_time": STEP, **(values or {})}, seconds)
    metrics = {**run.metrics, "step_time": replace(run.metrics["step_time"], origin=origin)}
    return PilotRun(case, replace(run, metrics=metrics, hooked=True), replace(BUSY, **traits))


def plan_of(*pilots, seconds=None):
    return plan_from_openings(pilots, TurnRequest(True, False, seconds))


@pytest.mark.parametrize(
    ("side", "may"),
    [
        (opening(), True),
        (opening(ports=frozenset({41234})), True),
        (opening(hooked_processes=8), True),
        (opening(values={"wall_step_time": 3 * STEP}, origin="log"), True),
        (opening(values={"wall_step_time": STEP / 2}, origin="log"), False),
        (opening(ports=frozenset({29500})), False),
        (opening(values={"host_memory": 1000}, free_memory=2000), False),
        (opening(gpu_processes=1, gpu_share=0.1), False),
    ],
)
def test_the_first_side_shows_whether_a_second_may_start_beside_it(side, may):
    assert may_go_over_to_turns([side], 2, insist=False) == may


def test_printed_rates_that_show_other_work_need_whole_launches():
    sides = [opening(values={"throughput": rate}) for rate in (100, 101, 110)]
    assert may_go_over_to_turns(sides[:2], 2, False)
    assert not may_go_over_to_turns(sides[1:], 2, False)


def test_turns_are_single_steps_unless_a_loader_or_a_device_runs_ahead():
    waits = opening(values={"data_time": 0.005}, pace=StepBreakdown(STEP, 0, 0.005), threads=5)
    peers = opening(pace=StepBreakdown(STEP, 0, 0.005), threads=5, hooked_processes=2)
    plans = [
        plan_of(opening(), s) for s in (opening(), waits, peers, opening(is_asynchronous=True))
    ]
    assert [(plan.records, plan.settle) for plan in plans] == [(1, 0), (12, 4), (1, 0), (10, 0)]


def test_a_round_is_sized_to_its_share_of_the_budget_unless_the_suite_sizes_it():
    sides = opening(), opening()
    assert [plan_of(*sides, seconds=share).seconds for share in (None, 12, 1)] == [10, 6, 3]
    bounded = opening(replace(CASE, steps=900))
    assert (plan_of(bounded, bounded, seconds=1).last_step, plan_of(bounded).seconds) == (900, None)
    lasting = opening(replace(CASE, duration=60))
    assert plan_of(lasting, lasting, seconds=1).seconds == 114


@pytest.mark.parametrize(
    ("step", "waiting", "is_hidden"),
    [(0.018, 0.008, True), (0.02, 0.008, False), (0.018, 0.01, False), (0.016, 0.008, False)],
    ids=["caught up", "a timer sets the pace", "its own sleep", "a faster machine"],
)
def test_only_waiting_that_a_pause_took_away_is_a_disagreement(step, waiting, is_hidden):
    moved = disagreement(StepBreakdown(STEP, 0, 0.01), [StepBreakdown(step, 0, waiting)], BUSY)
    assert (moved is not None) == is_hidden


def test_only_lone_threads_may_share_a_cpu():
    limited = replace(CASE, metrics={"step_time": Metric("step_time", limits=(Quantity(1, "s"),))})
    others = opening(), opening(threads=2), opening(is_asynchronous=True), opening(limited)
    assert [plan_of(opening(), side).shares_cpu for side in others] == [None, False, False, False]


@pytest.mark.parametrize(
    ("count", "noise", "change", "shares"),
    [(5, 0.1, 1.04, None), (12, 0.1, 1.04, True), (12, 0.005, 1.04, False), (12, 0.1, 2, False)],
)
def test_they_do_where_turns_are_noisy_and_the_change_is_not_large(count, noise, change, shares):
    chance = np.random.default_rng(1)
    turns = [
        [Turn(n, n + 1, STEP * factor * chance.normal(1, noise), 0, 0, False) for n in range(count)]
        for factor in (1, change)
    ]
    assert decide_sharing(plan_of(opening(), opening()), turns).shares_cpu is shares


def test_shared_turns_of_a_short_launch_are_enough_to_show_a_leak():
    noisy = [
        [Turn(n, n + 1, 0.004 * (1 + side * (n % 3) / 10), 0, 0, False) for n in range(12)]
        for side in (0, 1)
    ]
    plans = (replace(plan_of(opening(), opening()), last_step=last) for last in (200, 2000))
    assert [decide_sharing(plan, noisy).records for plan in plans] == [10, 48]


@pytest.mark.parametrize(
    ("waited", "processor", "is_own"), [(0.2, 1.0, True), (0.2, 0.8, False), (0.0, 1.5, False)]
)
def test_a_wait_for_the_jobs_own_work_is_told_from_a_sleep(waited, processor, is_own):
    assert waited_for_own_work([Turn(0, 50, 2.0, 1.0, waited, True)], processor) == is_own


def compare(head, case=CASE, length=2000, crashes_at=None, first=None, shared=None, **options):
    """`head` gives the head's time for an array of steps, as a multiple of the base's. With
    `shared`, the sides share a CPU, where that is the multiple."""
    noise = np.random.default_rng(1)

    def alone(job, now):
        crashes = job.side == "head" and crashes_at and job.case.duration
        run = replace(opening().run, last_step=300, stop=None if case.steps else "steady")
        return replace(run, status="failed", cause="bad batch") if crashes else run

    def turns(jobs, plan):
        last = min(plan.last_step, length, int((plan.seconds or 1e6) / 2 / STEP))
        if crashes_at and last > crashes_at:
            return TurnRound(9, trouble="head failed under turns (bad batch)")
        steps, runs = np.arange(1, last + 1), []
        for job in jobs:
            factor = shared if plan.shares_cpu else head(steps)
            times = STEP * noise.normal(1, 0.03, last) * (factor if job.side == "head" else 1)
            stop = None if last == length else "steps" if last == plan.last_step else "steady"
            run = run_in_turns(job.side, times)
            runs.append(replace(run, hooked=True, stop=stop, seconds=float(times.sum())))
        return TurnRound(sum(run.seconds for run in runs), tuple(runs), (BUSY.pace,) * len(jobs))

    def opens(jobs, request):
        pilots = [opening(job.case) for job in jobs]
        plan = plan_from_openings(pilots, request)
        plan = replace(plan, shares_cpu=True) if shared else plan
        openings = tuple((pilot.run, pilot.traits) for pilot in pilots)
        return first or replace(turns(jobs, plan), plan=plan, openings=openings)

    executor = ScriptedExecutor(alone, 1.0, lambda job, run: BUSY, turns)
    executor.opens = opens
    return compare_on(executor, [case], Options(seed=1, folder=Path(), **options)), executor


def test_a_large_slowdown_takes_two_rounds_and_no_ordinary_launch():
    report, executor = compare(lambda steps: 1.25)
    assert (report.verdict, result(report).rounds, executor.jobs) == ("regression", 2, [])
    assert [(plan.last_step, plan.seconds) for plan in executor.plans] == [(250, None)]


@pytest.mark.parametrize(
    ("shared", "alone", "verdict", "measured", "checks"),
    [
        (0.96, 1.03, "regression", 1.03, None),
        (1.04, 0.97, "improvement", 0.97, None),
        (0.985, 1.03, "regression", 1.03, None),
        (1.04, 1.05, "regression", 1.04, 2),
        (1.25, 1.25, "regression", 1.25, 0),
        (1.0, 1.0, "unchanged", 1.0, 0),
    ],
)
def test_a_small_change_on_a_shared_cpu_must_show_without_it_too(
    shared, alone, verdict, measured, checks
):
    report, executor = compare(lambda steps: alone, length=200, shared=shared)
    assert report.verdict == verdict
    assert result(report).change == pytest.approx(measured - 1, abs=0.005)
    assert checks in (None, sum(not plan.shares_cpu for plan in executor.plans))


def test_such_a_change_is_undecided_if_the_budget_holds_no_check():
    four_rounds = 4 * 200 * 2 * STEP
    report, _ = compare(
        lambda steps: 1.04, replace(CASE, steps=200), shared=1.04, budget=four_rounds
    )
    assert (report.verdict, "shared a CPU" in result(report).cause) == ("inconclusive", True)


def test_a_script_that_was_cut_short_runs_on_in_turns_before_it_passes():
    report, executor = compare(lambda steps: 1, length=1500)
    assert (report.verdict, executor.jobs) == ("unchanged", [])
    assert "ran on to step 1500, its end" in " ".join(report.method_notes)


def test_a_long_one_runs_on_for_a_quarter_of_the_budget():
    _, executor = compare(lambda steps: 1, length=10**5)
    assert max(plan.seconds or 0 for plan in executor.plans) == 300 / 4


def test_a_script_that_ends_in_its_turns_does_not():
    report, _ = compare(lambda steps: 1, length=200)
    assert (report.verdict, "ran on" in " ".join(report.method_notes)) == ("unchanged", False)


@pytest.mark.parametrize("late", [1.1, 2])
def test_a_late_slowdown_is_found_there(late):
    report, _ = compare(lambda steps: np.where(steps > 400, late, 1), length=1000)
    assert (report.verdict, result(report).steps[1] > 400) == ("regression", True)


def test_a_late_crash_in_turns_is_repeated_alone_before_it_counts():
    report, executor = compare(lambda steps: 1, crashes_at=600)
    assert (report.verdict, [job.side for job in executor.jobs]) == ("failed", ["base", "head"])


def test_trouble_in_the_first_round_leaves_the_decision_to_whole_launches():
    report, executor = compare(lambda steps: 1.25, first=TurnRound(9, trouble="head failed"))
    assert (result(report).schedule, report.verdict, len(executor.jobs)) == (
        "turns",
        "regression",
        2,
    )


def test_a_limit_on_memory_is_held_against_ordinary_launches():
    rule = Metric("host_memory", limits=(Quantity(1, "GiB"),))
    _, executor = compare(
        lambda steps: 1.25, replace(CASE, steps=300, metrics={"host_memory": rule})
    )
    assert len(executor.jobs) == 2
    assert (executor.plans[0].by_hooks, executor.plans[0].samples_memory) == (True, False)

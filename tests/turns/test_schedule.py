"""Choosing turns, checking them and falling back, on the scripted executor."""

from dataclasses import replace

import pytest
from support.project import result
from support.scripted import run_of
from support.simulation import play

from trainpace import Run
from trainpace.model.case import Case
from trainpace.model.metric import Metric
from trainpace.model.round import JobTraits, Steadying, StepBreakdown, TurnRound
from trainpace.model.units import Quantity

STEP = 0.02
CASE = Case("a", "")


def clocked(values, **more):
    run = run_of("a", values)
    metrics = {**run.metrics, "step_time": replace(run.metrics["step_time"], origin="clock")}
    return replace(run, **{"metrics": metrics, "last_step": 400, **more})


def in_turns(jobs, seconds, waiting=lambda job: 0.0):
    runs = [
        clocked({"step_time": seconds(job)}, schedule="turns", steadying=("pinned",))
        for job in jobs
    ]
    return TurnRound(
        2, tuple(runs), tuple(StepBreakdown(seconds(job), 0, waiting(job)) for job in jobs)
    )


def compare(alone=None, habits=None, turns=None, case=CASE, **options):
    """Identical, busy, single-threaded sides, but for what is given."""

    def script(job, now):
        told = alone(job) if alone else {}
        return told if isinstance(told, Run) else clocked({"step_time": STEP, **told})

    def observed(job, run):
        seen = JobTraits(StepBreakdown(run.value("step_time"), 0, 0))
        return replace(seen, **(habits(job) if callable(habits) else habits or {}))

    turns = turns or (lambda jobs, plan: in_turns(jobs, lambda job: STEP))
    return play(script, [case], turns=(observed, turns), **options)


def slower_head(factor):
    return lambda job: STEP * (factor if job.side == "head" else 1)


def test_turns_follow_one_ordinary_round_and_the_report_names_the_steadying():
    report, executor = compare(turns=lambda jobs, plan: in_turns(jobs, slower_head(1.03)))
    found = result(report)
    assert (found.verdict, found.schedule, found.change) == (
        "regression",
        "turns",
        pytest.approx(0.03),
    )
    assert len(executor.jobs) == 2
    assert executor.plans[0].steadying == Steadying(
        1, allocator=True, hash_seed=True, unqueued=True
    )
    assert "steadied under turns: pinned" in report.method_notes[0]


def test_steadying_can_be_turned_off():
    assert compare(steady=False)[1].plans[0].steadying == Steadying()


def test_a_job_keeps_a_cpu_for_each_thread_at_work():
    steadying = (
        compare(habits=lambda job: {"threads": 6 if job.side == "head" else 1})[1]
        .plans[0]
        .steadying
    )
    assert (steadying.cpus, steadying.unqueued) == (6, False)


def test_a_limit_is_not_held_against_a_steadied_heap():
    case = replace(CASE, metrics={"step_time": Metric("step_time", limits=(Quantity(1, "s"),))})
    assert not compare(case=case)[1].plans[0].steadying.allocator


@pytest.mark.parametrize(
    ("habits", "reason"),
    [
        ({"free_memory": 1500}, "host memory"),
        ({"gpu_processes": 1, "gpu_share": 0.3}, "half the GPU's memory"),
        ({"gpu_processes": 1, "gpu_share": None}, "NVML cannot tell"),
        ({"gpu_processes": 2}, "GPU collective"),
        ({"ports": frozenset({29500})}, "same port, 29500"),
        ({"checkpoints": frozenset({"/x/last.pt"})}, "same file, /x/last.pt"),
        ({"bunched": True}, "buffered"),
        ({"pace": StepBreakdown(1e-4, 0, 0)}, "too short"),
        ({"record_steps": 200}, "too few steps"),
        ({"longest_gap": 30.0}, "paused too long"),
    ],
)
@pytest.mark.parametrize("schedule", ["auto", "turns"])
def test_where_turns_are_not_sound_launches_alternate_and_the_report_says_why(
    habits, reason, schedule
):
    report, executor = compare(lambda job: {"host_memory": 1000}, habits, schedule=schedule)
    assert (result(report).schedule, result(report).verdict, executor.plans) == (
        "launches",
        "unchanged",
        [],
    )
    # It is a note on method, unless the user asked for turns.
    assert reason in (report.notes if schedule == "turns" else report.method_notes)[0]


def test_a_gated_metric_that_the_script_times_is_never_taken_under_turns():
    case = replace(CASE, metrics={"latency": Metric("latency", better="lower")})
    report, _ = compare(lambda job: {"latency": 5}, case=case)
    assert "latency gates" in report.method_notes[0]
    report, _ = compare(lambda job: {"latency": 5}, case=case, schedule="turns")
    assert (result(report).schedule, result(report, "latency").schedule) == ("turns", "launches")
    assert result(report, "latency").verdict == "unchanged"


def test_a_printed_time_that_is_not_the_wall_clocks_is_left_to_launches():
    report, _ = compare(
        lambda job: replace(
            run_of("a", {"step_time": STEP, "wall_step_time": 2 * STEP}), last_step=400
        )
    )
    assert "not the time between its steps" in report.method_notes[0]


def test_gpu_turns_are_long_and_start_one_after_the_other():
    habits = {"gpu_processes": 1, "gpu_share": 0.1}
    plan = compare(habits=habits)[1].plans[0]
    assert (plan.records * STEP, plan.settle * STEP, plan.start_together) == (1.5, 0.3, False)


def test_memory_comes_from_ordinary_launches_which_go_on_until_it_is_decided():
    report, _ = compare(lambda job: {"memory": 200 if job.side == "head" else 100}, budget=100)
    assert (result(report, "memory").verdict, result(report, "memory").schedule) == (
        "regression",
        "launches",
    )
    assert result(report).schedule == "turns"


def test_throughput_is_work_over_the_paused_clock():
    report, _ = compare(
        lambda job: {"throughput": 32 / STEP},
        turns=lambda jobs, plan: in_turns(jobs, slower_head(1.25)),
    )
    assert result(report, "throughput").head == pytest.approx(32 / STEP / 1.25)


def hidden_until(records, **options):
    """A head that waits 10% for its loader, unless short turns let the loader catch up."""

    def turns(jobs, plan):
        extra = 0.1 * (plan.records >= records)
        return in_turns(
            jobs, slower_head(1 + extra), lambda job: STEP * extra * (job.side == "head")
        )

    def habits(job):
        return {"pace": StepBreakdown(1.1 * STEP, 0, 0.1 * STEP)} if job.side == "head" else {}

    return compare(lambda job: {"step_time": slower_head(1.1)(job)}, habits, turns, **options)


def test_turns_are_lengthened_until_they_agree_with_an_unpaused_launch():
    report, executor = hidden_until(records=10)
    assert (result(report).schedule, result(report).change) == ("turns", pytest.approx(0.1))
    assert executor.plans[0].records < 10 <= executor.plans[-1].records


def test_waiting_that_steadying_took_away_is_not_blamed_on_the_turns():
    report, executor = compare(habits={"pace": StepBreakdown(1.2 * STEP, 0, 0.1 * STEP)})
    assert result(report).schedule == "turns"
    assert [len(plan.trainers) for plan in executor.plans] == [2, 1, 1, 2, 2]


def test_longer_turns_are_not_begun_past_the_budget():
    report, _ = hidden_until(records=10, budget=5)
    assert (result(report).schedule, result(report).verdict) == ("launches", "inconclusive")


def test_turns_that_never_agree_are_given_up():
    report, _ = hidden_until(records=400)
    assert (result(report).schedule, result(report).change) == ("launches", pytest.approx(0.1))
    assert "pausing changed the step time of head by -9%" in report.method_notes[0]


@pytest.mark.parametrize("alone_too", [False, True])
def test_a_crash_under_turns_is_tried_again_alone_with_the_same_seed(alone_too):
    seeds = []

    def turns(jobs, plan):
        seeds.append(jobs[0].seed)
        return TurnRound(1, trouble="head failed under turns (CUDA out of memory)")

    def alone(job):
        crashes = alone_too and job.side == "head" and job.seed in seeds
        return Run("a", "oom", cause="CUDA out of memory") if crashes else {}

    report, _ = compare(alone, turns=turns)
    assert report.verdict == ("failed" if alone_too else "unchanged")
    assert "failed under turns" in report.method_notes[0]


def test_a_regression_that_steadying_hides_is_caught_by_ordinary_launches():
    report, _ = compare(
        lambda job: {"step_time": slower_head(1.15)(job)},
        lambda job: {"kernel": 0.15 * STEP * (job.side == "head")},
    )
    assert (report.verdict, result(report).verdict) == ("regression", "unchanged")
    assert result(report, "unsteadied_step_time").change == pytest.approx(0.15)


def test_one_unlucky_ordinary_launch_costs_one_more_round():
    unlucky = iter([1.3])
    report, executor = compare(
        lambda job: {"step_time": STEP * (next(unlucky, 1) if job.side == "head" else 1)}
    )
    assert (report.verdict, len(executor.jobs)) == ("unchanged", 4)
    assert {one.metric for one in report.results} == {"step_time"}


@pytest.mark.parametrize(("head_steps", "last_step"), [(400, 400), (40, 39)])
def test_a_step_after_which_only_one_side_exits_is_not_timed(head_steps, last_step):
    def alone(job):
        return clocked({"step_time": STEP}, last_step=head_steps if job.side == "head" else 400)

    assert compare(alone)[1].plans[0].last_step == last_step

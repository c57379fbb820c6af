"""What a command leaves in the store: its rounds, and the report as it was given."""

import itertools
import random
from dataclasses import replace

import pytest
from support.project import result
from support.scripted import ScriptedExecutor, run_of

from trainpace import TrainpaceError, compare_commands, compare_revisions, run_suite
from trainpace.measure.plan import plan_comparison
from trainpace.model.case import Case
from trainpace.model.round import JobTraits, StepBreakdown, TurnRound
from trainpace.stats.interval import FALSE_ALARM_RATE
from trainpace.stats.judge import Policy, judge
from trainpace.stats.samples import Pair
from trainpace.store.store import open_store

SUITE = {"trainpace.toml": '[benchmark.a]\ncommand = "train"\n', "train.py": "old"}


def stored(project):
    return open_store(project.options(), project.folder)


def noisy(slow_side):
    chance = random.Random(0)
    return lambda job, now: {"step_time": chance.gauss(1.2 if job.side == slow_side else 1, 0.02)}


def judged_again(rounds, base, head):
    pair = Pair(Case("command", ""), None, base, head)
    return [assessment.result for assessment in judge(pair, rounds, Policy(FALSE_ALARM_RATE))]


def test_the_stored_rounds_alone_give_the_report_again(project):
    executor = ScriptedExecutor(noisy("b"))
    report = compare_commands(
        ["a", "b"], project.options(pool=executor, accept=["command"], explain=False)
    )
    (kept,) = stored(project).reports()
    assert kept.report == report
    assert result(kept.report).accepted
    rounds = stored(project).rounds(kept.uid)
    assert [round.number for round in rounds] == list(range(result(report).rounds))
    launches = [(run.side, round.seed) for round in rounds for run in round.runs]
    assert launches == [(job.side, job.seed) for job in executor.jobs]
    assert judged_again(rounds, "a", "b") == [replace(result(report), gate=True, accepted=False)]


def test_turns_that_were_set_aside_stay_set_aside_in_the_store(project):
    def clocked(seconds, **fields):
        run = run_of("command", {"step_time": seconds})
        metrics = {"step_time": replace(run.metrics["step_time"], origin="clock")}
        return replace(run, metrics=metrics, last_step=400, **fields)

    def turns(jobs, plan):
        if len(executor.plans) == 3:
            return TurnRound(1, trouble="b failed under turns")
        runs = [clocked(0.022 if job.side == "b" else 0.02, schedule="turns") for job in jobs]
        return TurnRound(2, tuple(runs), (StepBreakdown(0.02, 0, 0),) * 2)

    def traits(job, run):
        return JobTraits(StepBreakdown(0.02, 0, 0))

    executor = ScriptedExecutor(lambda job, now: clocked(0.02), 1.0, traits, turns)
    report = compare_commands(["a", "b"], project.options(pool=executor))
    rounds = stored(project).rounds()
    kinds = [(round.schedule, round.discards) for round in rounds]
    assert kinds[:4] == [("launches", None), ("turns", None), ("turns", None), ("turns", "turns")]
    assert rounds[4].seed == rounds[3].seed
    assert (result(report).verdict, result(report).schedule) == ("unchanged", "launches")
    assert judged_again(rounds, "a", "b") == list(report.results)


def test_run_stores_a_round_for_each_launch_and_no_report(project):
    project.commit(SUITE)
    run_suite(project.options(pool=ScriptedExecutor(noisy(None))), rounds=3)
    assert [len(round.runs) for round in stored(project).rounds()] == [1, 1, 1]
    assert not stored(project).reports()


@pytest.mark.parametrize(("text", "is_same"), [("old", True), ("new", False)])
def test_the_sides_are_the_same_code_only_if_the_working_tree_is(project, text, is_same):
    project.commit(SUITE)
    project.write({"train.py": text})
    report = compare_revisions(options=project.options(pool=ScriptedExecutor(noisy(None))))
    assert ("both sides are the same code" in report.notes) == is_same


def test_planning_finds_mistakes_and_writes_nothing(project):
    commit = project.commit(SUITE)
    plan = plan_comparison("HEAD", None, project.options())
    assert (plan.commits, list(plan.head.cases)) == ({"base": commit}, ["a"])
    with pytest.raises(TrainpaceError, match="no case's name contains b"):
        plan_comparison("HEAD", None, project.options(keywords=["b"]))
    assert not (project / ".trainpace").exists()


def test_commands_learn_of_luck_only_from_their_own_rounds(project):
    def compare(commands, script):
        options = project.options(pool=ScriptedExecutor(script), budget=30, machine="scripted")
        return result(compare_commands(commands, options), "host_memory")

    def on_two_levels(job, now):
        return {"step_time": 1, "host_memory": next(sizes) if job.side == "b" else 2}

    def doubled(job, now):
        return {"step_time": 1, "host_memory": 1 if job.side == "a" else 2}

    sizes = itertools.cycle([1, 4])
    compare(["a", "b"], on_two_levels)
    other, same = compare(["a", "c"], doubled), compare(["a", "b"], doubled)
    assert (other.verdict, same.verdict) == ("regression", "regression")
    assert other.rounds <= 3 < same.rounds

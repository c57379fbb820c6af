"""When profiled launches are made, and what their failure leaves, on a scripted executor."""

from dataclasses import replace

import pytest
from support.profiles import profile
from support.project import result
from support.scripted import ScriptedExecutor, run_of

from trainpace import compare_commands, run_suite
from trainpace.measure import explaining
from trainpace.model.profile import Window

SLOWER = {"a": 1.0, "b": 1.5}


def hooked(job, now=0, times=SLOWER):
    seconds = times.get(job.side, 1.0) / 100
    run = replace(
        run_of(job.case.name, {"step_time": seconds}), hooked=True, is_countable=True, side=job.side
    )
    stacks = {"time": {"main:train()": 5, "main:log() > log:write()": 1000 * seconds - 5}}
    measured = profile(stacks | {"host_syncs": {"main:log() # Tensor.item": 1}})
    return replace(run, profile=measured) if job.profile else run


def compared(project, script=hooked, **options):
    executor = ScriptedExecutor(script)
    report = compare_commands(["a", "b"], project.options(pool=executor, **options))
    return report, [job.side for job in executor.jobs if job.profile]


@pytest.mark.parametrize(
    ("times", "explain", "sides"),
    [(SLOWER, None, ["a", "b"]), (SLOWER, False, []), ({}, None, []), ({}, True, ["a", "b"])],
)
def test_one_launch_per_side_explains_a_regression_or_what_is_asked(project, times, explain, sides):
    report, profiled = compared(project, lambda job, _: hooked(job, 0, times), explain=explain)
    assert profiled == sides
    assert [cause.name for cause in result(report).why] == ["log"] * bool(times and sides)


def test_the_verdict_stands_if_a_profiled_launch_crashes(project):
    def script(job, _):
        crashed = replace(hooked(job), status="failed", cause="no room", profile=None)
        return crashed if job.profile and job.side == "b" else hooked(job)

    speed = result(compared(project, script)[0])
    assert (speed.verdict, speed.why) == ("regression", ())
    assert speed.why_note.startswith("no cause is known: the profiled launch of b failed")
    assert "no room" in speed.why_note


def test_a_crash_before_the_stacks_is_not_taken_for_a_profile_with_no_cause(project):
    def script(job, _):
        early = profile({"first_compiles": {}})
        early = replace(early, windows=[*early.windows, Window("stacks", 12, 13)])
        crashed = replace(hooked(job), status="failed", cause="SIGABRT", profile=early)
        return crashed if job.profile else hooked(job)

    note = result(compared(project, script)[0]).why_note
    assert note.startswith("profiling stacks failed")
    assert "SIGABRT" in note


def test_the_verdict_stands_if_the_search_for_causes_has_a_fault(project, monkeypatch):
    monkeypatch.setattr(explaining, "explain_speed", lambda *_: 1 / 0)
    speed = result(compared(project)[0])
    assert (speed.verdict, "ZeroDivisionError" in speed.why_note) == ("regression", True)


@pytest.mark.parametrize(("counts", "launches"), [(True, 3), (False, 2)])
def test_run_counts_in_one_more_launch_that_is_no_run_of_its_own(project, counts, launches):
    project.write({"trainpace.toml": "[benchmark.net]\ncommand = 'train'"})
    executor = ScriptedExecutor(hooked)
    runs = run_suite(project.options(pool=executor, counts=counts), rounds=2).runs
    assert (len(executor.jobs), len(runs)) == (launches, 2)
    assert runs[0].value("host_syncs") == (1 if counts else None)

"""From rounds to results, with no scheduler."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from trainpace import Run
from trainpace.model.case import Case
from trainpace.model.metric import STANDARD, Declaration, Metric, declaration
from trainpace.model.round import JobTraits, Round, StepBreakdown
from trainpace.model.run import Series, Trace
from trainpace.stats.gates import facts_of, gates
from trainpace.stats.judge import Policy, judge
from trainpace.stats.samples import Pair
from trainpace.stats.summary import summarise

CASE = Case("job", "")
POLICY = Policy(0.01)


def run(side, origins=None, fields=None, **values):
    metrics = {
        name: Series(
            "samples/s" if name == "throughput" else declaration(name).unit or "",
            declaration(name).better,
            np.array([1]),
            np.array([value]),
            (origins or {}).get(name, "log"),
            value=value,
        )
        for name, value in values.items()
    }
    return Run("job", "ok", metrics, side=side, **(fields or {}))


def crash(side, cause="boom"):
    return Run("job", "failed", cause=cause, side=side, log=f"{side}.log")


def rounds_of(count, base, head, schedule="launches", **fields):
    fields["schedule"] = schedule
    runs = run("base", fields=fields, **base), run("head", fields=fields, **head)
    return [Round(runs, schedule=schedule) for _ in range(count)]


def results(rounds, pair=None):
    return {a.result.metric: a.result for a in judge(pair or Pair(CASE), rounds, POLICY)}


def test_a_slowdown_needs_confirming_until_luck_is_ruled_out():
    rounds = rounds_of(4, {"step_time": 1.0}, {"step_time": 1.1})
    assert judge(Pair(CASE), [], POLICY) == []
    seen = [judge(Pair(CASE), rounds[:count], POLICY)[0] for count in (2, 3, 4)]
    assert [a.result.verdict for a in seen] == ["inconclusive", "inconclusive", "regression"]
    assert [a.needs_confirmation for a in seen] == [True, True, False]
    assert seen[-1].result.change == pytest.approx(0.1)


def test_speed_comes_from_turns_and_memory_from_ordinary_rounds():
    ordinary = rounds_of(3, {"step_time": 1.0, "memory": 10}, {"step_time": 2.0, "memory": 20})
    turns = rounds_of(5, {"step_time": 1.0}, {"step_time": 1.0}, "turns")
    speed, memory = results(ordinary + turns).values()
    assert (speed.verdict, speed.rounds, speed.schedule) == ("unchanged", 5, "turns")
    assert (memory.verdict, memory.rounds, memory.schedule) == ("regression", 3, "launches")

    set_aside = Round((), schedule="turns", discards="turns")
    assert results([*ordinary, *turns, set_aside])["step_time"].change == 1.0
    assert results([*ordinary, Round((), discards="all")]) == {}


@pytest.mark.parametrize(("kernel", "verdict"), [(0.0, None), (0.03, "regression")])
def test_ordinary_rounds_are_judged_too_where_the_kernel_explains_their_slowdown(kernel, verdict):
    traits = {
        "base": JobTraits(StepBreakdown(1.0, 0, 0)),
        "head": JobTraits(StepBreakdown(1.03, 0, 0), kernel=2 * kernel),
    }
    ordinary = rounds_of(5, {"step_time": 1.0}, {"step_time": 1.03})
    turns = rounds_of(5, {"step_time": 1.0}, {"step_time": 1.0}, "turns", steadying=("heap",))
    check = results([replace(r, traits=traits) for r in ordinary] + turns).get(
        "unsteadied_step_time"
    )
    assert (check and check.verdict) == verdict


@pytest.mark.parametrize(
    ("base", "base_ran"), [(run("base", step_time=1), True), (crash("base"), False)]
)
def test_a_failure_says_as_data_whether_the_base_ran(base, base_ran):
    (result,) = results([Round((base, crash("head", "no luck")))]).values()
    assert (result.verdict, result.base_ran) == ("failed", base_ran)
    assert (result.head_failure, result.log) == ("no luck", "head.log")


def test_warnings_come_from_discarded_rounds_too():
    flaky = Round((crash("base"), run("head", step_time=1.0)), discards="all")
    result = results([flaky, *rounds_of(3, {"step_time": 1.0}, {"step_time": 1.0})])["step_time"]
    assert result.warnings == ("the base failed in 1 of 4 rounds, which were left out: boom",)


def test_each_head_is_judged_from_its_own_runs_of_shared_rounds():
    sides = {"old": 1.0, "slow": 1.5, "fast": 0.5}
    rounds = [Round(tuple(run(s, step_time=t) for s, t in sides.items())) for _ in range(4)]
    rounds.append(Round(rounds[0].runs[:2]))
    slow, fast = (
        results(rounds, Pair(CASE, None, "old", s))["step_time"] for s in ("slow", "fast")
    )
    assert (slow.change, slow.rounds, fast.change, fast.rounds) == (0.5, 5, -0.5, 4)


def test_rounds_are_judged_afresh_under_other_rules_and_are_not_kept_alive():
    steps = np.array([1, 2])
    runs = [
        Run(
            "job",
            "ok",
            {"acc": Series("", "higher", steps, np.array(values), value=0.9)},
            side=side,
            stop="steps",
        )
        for side, values in (("base", [0.9, 0.8]), ("head", [0.9, 0.4]))
    ]
    rounds = [Round(tuple(runs))]
    best = replace(CASE, metrics={"acc": Metric("acc", summary="max")})
    assert [results(rounds, Pair(case))["acc"].change for case in (CASE, best)] == [-0.5, 0]
    alive = weakref.ref(rounds.pop())
    gc.collect()
    assert alive() is None


def test_sides_on_different_devices_are_compared_by_their_totals():
    base, head = (Case("job", "", {"devices": count}) for count in "14")
    rounds = rounds_of(4, {"step_time": 1.0}, {"step_time": 2.0})
    speed = next(iter(results(rounds, Pair(head, base)).values()))
    assert (speed.metric, speed.change, speed.against) == ("throughput", 1.0, "job[devices=1]")


def test_a_side_with_no_runs_is_missing_or_new():
    some = [run("", step_time=1.0)]
    assert results([Round.unpaired(some, [])])["step_time"].verdict == "missing"
    assert results([Round.unpaired([], some)])["step_time"].verdict == "new"


@pytest.mark.parametrize(
    ("origins", "log_format", "clocks"),
    [
        ({"throughput": "derived"}, "plain", ["log", "log", None]),
        ({"throughput": "derived"}, "probe", ["probe", "probe", None]),
        ({"throughput": "derived", "step_time": "clock"}, "plain", ["lines", "lines", None]),
        ({"step_time": "clock"}, "plain", ["lines", "log", None]),
    ],
)
def test_a_result_names_its_clock(origins, log_format, clocks):
    values = {"step_time": 1.0, "throughput": 8.0, "memory": 5.0}
    runs = [run(side, origins, {"format": log_format}, **values) for side in ("base", "head")]
    by_metric = results([Round(tuple(runs))])
    assert [by_metric[name].clock for name in values] == clocks


def test_one_round_decides_a_metric_that_is_declared_exact(monkeypatch):
    monkeypatch.setitem(STANDARD, "syncs", Declaration("count", "", "lower", exact=True))
    (first,) = rounds_of(1, {"step_time": 1.0, "syncs": 2}, {"step_time": 1.0, "syncs": 3})
    syncs = judge(Pair(CASE), [first], POLICY)[1]
    assert (syncs.result.verdict, syncs.undecided) == ("regression", False)
    varying = rounds_of(1, {"step_time": 1.0, "syncs": 3}, {"step_time": 1.0, "syncs": 3})
    assert results([first, *varying])["syncs"].verdict == "inconclusive"


def test_a_comparison_shows_the_loss_that_the_run_has():
    steps = np.arange(1, 101)
    trace = Trace("plain", steps, {"loss": Series("", "lower", steps, 2 + 50 / steps)})
    launch = Run("job", "ok", summarise(trace).metrics)
    assert results([Round.unpaired([launch], [launch])])["loss"].head == launch.value("loss")
    assert launch.value("loss") == pytest.approx(np.mean(2 + 50 / steps[90:]))


@pytest.mark.parametrize(
    ("metrics", "origins", "entries", "speed"),
    [
        ("step_time throughput", {}, [], "step_time"),
        ("step_time throughput", {"step_time": "clock"}, [], "throughput"),
        ("step_time throughput", {"step_time": "clock"}, ["step_time"], "step_time"),
        ("step_time throughput", {}, ["throughput"], "throughput"),
        ("run_time train_samples_per_second", {}, [], "train_samples_per_second"),
        ("run_time accuracy", {}, [], "run_time"),
        ("run_time accuracy", {}, ["accuracy"], None),
        ("run_time accuracy", {}, ["accuracy", "run_time"], "run_time"),
    ],
)
def test_the_speed_is_the_same_for_stored_runs_and_for_rounds(metrics, origins, entries, speed):
    case = replace(CASE, metrics={name: Metric(name) for name in entries})
    runs = [run(side, origins, **dict.fromkeys(metrics.split(), 1.0)) for side in ("base", "head")]
    stored = [name for name, gate in gates(facts_of(runs), case, None).items() if gate.speed]
    judged = [r.metric for r in results([Round(tuple(runs))], Pair(case)).values() if r.speed]
    assert stored == judged == [speed] * bool(speed)


def test_roles_and_inherited_rules():
    names = "step_time throughput wall_step_time memory host_memory data_time loss latency"
    facts = facts_of([run("", **dict.fromkeys(names.split(), 1.0))])
    case = replace(CASE, metrics={"step_time": Metric("step_time", tolerance=0.3)})
    assert [(gate.role, gate.tolerance) for gate in gates(facts, case, 0.05).values()] == [
        *(("focus", 0.3), ("twin", 0.3), ("guard", 0.3), ("focus", 0.05)),
        *(("guard", 0.1), ("info", 0.05), ("guard", 0.001), ("info", 0.05)),
    ]
    assert not any(gate.gates for gate in gates(facts, case, None, rival=True).values())
    imported = facts_of([run("", latency=1.0, widgets=1.0)])
    assert [gate.gates for gate in gates(imported, None, None).values()] == [True, False]


def test_a_case_whose_only_gate_was_never_measured_is_not_unchanged():
    case = replace(CASE, metrics={"run_time": Metric("run_time")})
    (result,) = results(rounds_of(3, {}, {}), Pair(case)).values()
    assert (result.verdict, result.counts) == ("inconclusive", True)

"""Comparisons whose rounds all took turns, and whose figures hooks read."""

from dataclasses import replace

import numpy as np
import pytest
from support.simulation import run_in_turns

from trainpace.model.case import Case
from trainpace.model.metric import Metric, declaration
from trainpace.model.round import JobTraits, Round, StepBreakdown
from trainpace.model.run import Series
from trainpace.stats.judge import Policy, judge
from trainpace.stats.samples import Pair, samples

CASE = Case("job", "")


def series(name, value, records=1, basis="log", origin="derived"):
    steps = np.linspace(40, 1, records).astype(int)[::-1]
    known = declaration(name)
    values = np.full(records, float(value))
    return Series(known.unit or "", known.better, steps, values, origin, value=value, basis=basis)


def hooked(side, step=0.02, fields=None, **metrics):
    run = run_in_turns(side, np.full(40, step))
    for name, given in metrics.items():
        metrics[name] = given if isinstance(given, Series) else series(name, given, basis="hook")
    return replace(run, metrics={**run.metrics, **metrics}, hooked=True, **(fields or {}))


def rounds_of(count, base, head, **fields):
    runs = hooked("base", **base), hooked("head", **head)
    return [Round(runs, schedule="turns", **fields) for _ in range(count)]


def results(rounds, case=CASE):
    return {each.result.metric: each.result for each in judge(Pair(case), rounds, Policy(0.01))}


def wants_ordinary_round(rounds):
    assessments = judge(Pair(CASE), rounds, Policy(0.01), explain=False)
    return any(a.needs_confirmation and a.result.schedule == "launches" for a in assessments)


def losses(printed=None, records=20, objective=None):
    read = objective and series("loss", objective, 40, "objective")
    if printed is None:
        return {"loss": read} if read else {}
    beside = {"objective": replace(read, value=None)} if read else {}
    return {"loss": series("loss", printed, records, origin="log"), **beside}


def test_memory_and_the_split_come_from_turns():
    base = {"host_memory": 100, "data_time": 0.001}
    head = {"step": 0.03, "host_memory": 140, "data_time": 0.011}
    shown = results(rounds_of(2, base, head))
    assert (shown["host_memory"].verdict, shown["host_memory"].schedule) == ("regression", "turns")
    assert shown["step_time"].split.data == pytest.approx(0.01)


def test_a_later_start_is_confirmed_by_an_ordinary_round():
    first = rounds_of(1, {"startup_time": 2}, {"startup_time": 9})
    turns = first + rounds_of(2, {}, {})
    alone = Round(tuple(replace(run, schedule="launches") for run in first[0].runs))
    assert (wants_ordinary_round(turns), results(turns)["step_time"].caveats) == (True, ())
    assert not wants_ordinary_round([*turns, alone])
    assert "start-up takes 9" in results([*turns, alone])["step_time"].caveats[0]


def test_an_early_end_shows_in_turns():
    rounds = rounds_of(3, {"fields": {"last_step": 90}}, {})
    assert results(rounds)["step_time"].caveats == ("the head did fewer steps (40 against 90)",)


@pytest.mark.parametrize(("step", "asked"), [(0.02, True), (0.026, False)])
def test_a_hint_from_the_unsteadied_start_asks_for_an_ordinary_round(step, asked):
    traits = {
        "base": JobTraits(StepBreakdown(0.02, 0, 0)),
        "head": JobTraits(StepBreakdown(0.04, 0, 0), kernel=0.02),
    }
    steadied = {"fields": {"steadying": ("pinned",)}}
    sides = steadied, {"step": step, **steadied}
    assert wants_ordinary_round(rounds_of(1, *sides, traits=traits) + rounds_of(2, *sides)) == asked


@pytest.mark.parametrize(
    ("base", "head", "rule", "levels"),
    [
        (losses(None, 0, 2), losses(None, 0, 3), {}, (2, 3)),
        (losses(8, 20, 2), losses(9, 20, 3), {}, (8, 9)),
        (losses(8, 20, 2), losses(9, 7, 3), {}, (2, 3)),
        (losses(8, 20, 2), losses(None, 0, 3), {}, (2, 3)),
        (losses(8, 7, 2), losses(9, 7, 3), {"summary": "min"}, (8, 9)),
        (losses(8, 7, 2), losses(9, 7), {}, (8, 9)),
        (losses(8, 20), losses(None, 0, 3), {}, (8, None)),
        (losses(8, 20, 2), losses(None, 0, 3), {"pattern": "(.)"}, (8, None)),
    ],
)
def test_both_sides_are_judged_on_one_loss(base, head, rule, levels):
    case = replace(CASE, metrics={"loss": Metric("loss", **rule)})
    shown = results(rounds_of(3, base, head), case)
    assert (shown["loss"].base, shown["loss"].head) == levels
    assert "objective" not in shown


def test_the_two_losses_are_not_pooled_across_rounds():
    short, long = (losses(8, records, 2) for records in (7, 20))
    loss = results(rounds_of(2, long, long) + rounds_of(1, short, short))["loss"]
    assert (loss.base, loss.rounds) == (2, 3)


@pytest.mark.parametrize("is_same_loss", [True, False])
def test_only_stored_runs_of_the_same_loss_tell_of_its_noise(is_same_loss):
    rounds = [rounds_of(1, *[losses(None, 0, level)] * 2)[0] for level in (2, 3, 4)]
    stored = (losses(9, 20, 2 + n / 9) if is_same_loss else losses(2 + n / 9) for n in range(9))
    pair = Pair(CASE, past=[hooked("", **metrics) for metrics in stored])
    assert bool(samples(pair, rounds).loss_noise().past_dof) == is_same_loss


def test_what_hooks_read_on_one_side_only_is_no_news():
    base = {"throughput": 50, "data_time": 0.001, **losses(None, 0, 2)}
    assert list(results(rounds_of(3, base, {}))) == ["step_time"]


def test_the_logs_step_is_not_held_against_the_optimizers():
    rounds = rounds_of(3, {}, {"step_time": series("step_time", 0.08, 40, "hook", "clock")})
    assert results(rounds)["step_time"].change is None

"""From the rounds of a comparison to its results. There is no other way from runs to a verdict."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trainpace.model.case import Case
from trainpace.model.comparison import PLAINLY_WORSE, LimitCheck, Result
from trainpace.model.metric import (
    CURRENT_DEVICE_MEMORY,
    DATA_TIME,
    GPU_UTILISATION,
    LOSS,
    MEMORY_GROWTH,
    RUN_TIME,
    SPEED_CHECKS,
    SPEEDS,
    STANDARD,
    STARTUP_GPU_MEMORY,
    STARTUP_MEMORY,
    STARTUP_TIME,
    STEP_TIME,
    THROUGHPUT,
    UNSTEADIED_STEP_TIME,
    WALL_STEP_TIME,
)
from trainpace.model.round import Round
from trainpace.model.run import Run
from trainpace.model.units import speed_ratio
from trainpace.stats.gates import Gate, gates
from trainpace.stats.growth import growth_estimate
from trainpace.stats.interval import (
    ONE_LOOK,
    CheckedLimit,
    Estimate,
    Judgement,
    Significance,
    breaches,
    check_limit,
    check_speedup,
    judge_estimate,
    level_interval,
    unconfirmed,
    unpaired,
    with_checks,
)
from trainpace.stats.samples import Pair, PairedSamples, samples
from trainpace.stats.wording import explained, run_warnings, start_needs_confirming

# These three are choices.
_SPEED_SHARE = 0.6  # of a case's alpha, for its speed, where it has other gates too
_PLAIN_ERRORS = 2.0  # standard errors that make a large worsening too costly to leave undecided
_GUARD_ERRORS = 3.0  # standard errors by which a guard must look worse to be given rounds


@dataclass(frozen=True)
class Policy:
    """What holds for all the results of a report."""

    alpha: float  # this pair's Bonferroni share of the report's false alarms
    tolerance: float | None = None  # from the command line
    rival: bool = False  # only limits and the minimum speed-up gate
    rule_out: float | None = None  # measuring goes on until a worsening beyond this is ruled out


@dataclass(frozen=True)
class Assessment:
    """A result, and what it asks of whoever schedules the rounds."""

    result: Result
    undecided: bool = False  # another round could change what it says
    looks_worse: bool = False  # so its rounds come first
    # A verdict needs at least one more round: it gates and has too few for any but a large change,
    # or it would fail the gate if luck were ruled out.
    needs_confirmation: bool = False
    alarming: bool = False  # it gates, is undecided, and looks plainly worse


def judge(
    pair: Pair, rounds: Sequence[Round], policy: Policy, explain: bool = True
) -> list[Assessment]:
    """What would be reported if measuring stopped now, the speed first. Empty with no runs.

    `rounds` are all of the case's, discarded ones too. Without `explain`, what only people need
    is left out, and what only the scheduler needs may be added.
    """
    sampled = samples(pair, rounds, policy.tolerance)
    if not (sampled.base_runs or sampled.head_runs):
        return []
    results = _without_comparison(sampled)
    assessments = list(map(Assessment, results)) or _compared(pair, sampled, policy, explain)
    if sampled.totals:
        assessments = [replace(a, result=sampled.totals.of_result(a.result)) for a in assessments]
    if not explain:
        return assessments
    first = assessments[0].result
    first = replace(first, warnings=(*first.warnings, *run_warnings(pair, rounds)))
    assessments[0] = replace(assessments[0], result=first)
    if pair.base_case and pair.base_case.name != pair.case.name:
        against = pair.base_case.name
        assessments = [replace(a, result=replace(a.result, against=against)) for a in assessments]
    return assessments


def _compared(
    pair: Pair, sampled: PairedSamples, policy: Policy, explain: bool
) -> list[Assessment]:
    """Where both sides ran."""
    other_work = bool(sampled.other_work)
    every = gates(sampled.facts, sampled.case, policy.tolerance, other_work, policy.rival)
    judged = {name: gate for name, gate in every.items() if name != RUN_TIME or gate.speed}
    assessments = [
        _assess_metric(pair, sampled, judged[name], share * policy.alpha, policy, explain)
        for name, share in _shares_of_alpha(judged).items()
        if explain or judged[name].role != "info" or judged[name].rule.limits
    ]
    # A check on the speed is shown only when it finds something that the speed itself does not.
    caught = any(a.result.speed and a.result.verdict == "regression" for a in assessments)
    assessments = [
        a
        for a in assessments
        if a.result.metric not in SPEED_CHECKS or (a.looks_worse and not caught) or a.result.limits
    ]
    if explain:
        assessments += map(Assessment, _unmatched_results(sampled, policy.tolerance))
    elif not (policy.rival or any(a.result.fails() or a.alarming for a in assessments)):
        if start_needs_confirming(sampled):
            assessments.append(_ordinary_round_for(STARTUP_TIME, sampled))
        if sampled.needs_unsteadied and any(g.speed and g.gates for g in judged.values()):
            assessments.append(_ordinary_round_for(UNSTEADIED_STEP_TIME, sampled))
    return sorted(assessments, key=lambda assessment: not assessment.result.speed)


def _shares_of_alpha(judged: Mapping[str, Gate]) -> dict[str, float]:
    """A weighted Bonferroni correction among the metrics that can fail the case."""
    alarms = [gate for gate in judged.values() if gate.gates or gate.rule.limits]
    others = sum(not gate.speed for gate in alarms)
    if not others:
        return dict.fromkeys(judged, 1.0)
    rest = 1 - _SPEED_SHARE if others < len(alarms) else 1.0
    return {
        name: _SPEED_SHARE if gate.speed or name in SPEEDS else rest / others
        for name, gate in judged.items()
    }


def _ordinary_round_for(metric: str, sampled: PairedSamples) -> Assessment:
    """Asks for one more ordinary round."""
    result = Result(
        sampled.case.name,
        metric,
        "inconclusive",
        gate=False,
        role="info",
        schedule="launches",
    )
    return Assessment(result, undecided=True, needs_confirmation=True)


def _assess_metric(
    pair: Pair, sampled: PairedSamples, gate: Gate, alpha: float, policy: Policy, explain: bool
) -> Assessment:
    name, significance = gate.rule.name, Significance(alpha, sampled.paired)
    estimate, min_half_width = sampled.estimate(name), 0.0
    metric, repeats = sampled.metrics[name], estimate.exact  # so more launches rule nothing out
    if name == LOSS:
        estimate, significance, min_half_width = _against_seeds(sampled, gate, estimate, alpha)
        is_constant = len({*metric.base}) == len({*metric.head}) == 1
        repeats = estimate.error is not None and (is_constant or min_half_width > 0)
    if name == MEMORY_GROWTH:
        first, last = metric.steps or (0, 0)
        estimate, repeats = growth_estimate(metric.base, metric.head, last - first), True
    if sampled.paired and not repeats and _has_a_say(gate, estimate):
        estimate = replace(estimate, noise=pair.round_noise(name, metric, alpha))
    judgement = judge_estimate(estimate, gate.better, gate.tolerance, significance, min_half_width)
    as_measured = _checks(sampled, gate, judgement, policy.rival)
    checks = [unconfirmed(c) if _may_be_luck(c[0], estimate, gate) else c for c in as_measured]
    result = _result(sampled, gate, judgement, checks)
    if explain:
        result = explained(result, sampled, judgement, policy.rival, policy.rule_out)

    def stands_out(errors: float) -> bool:
        return abs(estimate.difference) > errors * (estimate.error or 0)

    would_fail = result.gate and checks != as_measured
    would_fail |= gate.gates and judgement.may_be_luck and judgement.worsening > 0
    looks_worse = judgement.worsening > gate.tolerance or result.verdict == "regression"
    is_pursued = gate.role == "focus"
    if gate.role == "guard" and name != LOSS:
        is_pursued = looks_worse = looks_worse and stands_out(_GUARD_ERRORS)
    # Even an improvement waits for the rounds that give the loss an interval.
    lacks_rounds = is_pursued and gate.gates and estimate.error is None
    needs_confirmation = not result.fails() and (lacks_rounds or (would_fail and estimate.is_early))
    undecided = (
        needs_confirmation
        or (would_fail and not result.fails())
        or _is_undecided(result, gate, judgement, policy, is_pursued)
    )
    # Any growth is large beside none.
    is_large = judgement.worsening > max(PLAINLY_WORSE, gate.tolerance) and name != MEMORY_GROWTH
    alarming = undecided and gate.gates and is_large and stands_out(_PLAIN_ERRORS)
    return Assessment(result, undecided, looks_worse or would_fail, needs_confirmation, alarming)


def _has_a_say(gate: Gate, estimate: Estimate) -> bool:
    """Whether it is given the rounds that rule out luck. Others are reported as they stand."""
    if gate.speed or gate.rule.limits or gate.role in ("focus", "twin"):
        return True
    is_better = estimate.difference > 0 if gate.better == "higher" else estimate.difference < 0
    return gate.role == "guard" and not is_better


def _checks(
    sampled: PairedSamples, gate: Gate, judgement: Judgement, rival: bool
) -> list[CheckedLimit]:
    name, min_speedup = gate.rule.name, sampled.case.min_speedup
    metric = sampled.metrics[name]
    checks = [
        check_limit(name, limit, metric.head, metric.unit, gate.better, judgement.significance)
        for limit in gate.rule.limits
    ]
    if gate.speed and rival and min_speedup is not None:
        checks.append(check_speedup(min_speedup, judgement, gate.better))
    return checks


def _may_be_luck(check: LimitCheck, estimate: Estimate, gate: Gate) -> bool:
    """Whether luck could have put these rounds on their side of the bound."""
    if not estimate.is_early:
        return False
    level = estimate.head
    if check.kind == "min_speedup":
        level = speed_ratio(estimate.change or 0.0, gate.better == "lower") or 0.0
    if min(level, check.value) <= 0 or not estimate.noise or estimate.scatter is None:
        return True
    allowance = estimate.noise.early_allowance(estimate.scatter, estimate.count)
    return abs(math.log(level / check.value)) <= allowance


def _result(
    sampled: PairedSamples, gate: Gate, judgement: Judgement, checks: Sequence[CheckedLimit]
) -> Result:
    name, estimate, verdict = gate.rule.name, judgement.estimate, judgement.verdict
    metric = sampled.metrics[name]
    is_incomparable = sampled.other_work and gate.role != "focus" and name in (STEP_TIME, LOSS)
    if is_incomparable and verdict == "regression":
        verdict = "inconclusive"
    verdict, is_gate = with_checks(verdict, checks, gate.gates, gate.rule.gate is not False)
    # A guard that lacks only the rounds to confirm it must keep the report from "unchanged".
    is_doubted = gate.gates and judgement.may_be_luck and judgement.worsening > 0
    return Result(
        sampled.case.name,
        name,
        verdict,
        metric.unit,
        gate.better,
        estimate.base,
        estimate.head,
        estimate.change,
        judgement.low,
        judgement.high,
        gate=is_gate,
        tolerance=gate.tolerance,
        limits=tuple(check for check, _ in checks),
        rounds=estimate.count,
        schedule=metric.schedule if sampled.paired else None,
        role="focus" if is_doubted or (checks and is_gate) else gate.role,
        speed=gate.speed,
        steps=metric.steps,
        clock=metric.clock,
        limits_only=bool(checks) and not (gate.gates and gate.role == "focus"),
    )


def _is_undecided(
    result: Result,
    gate: Gate,
    judgement: Judgement,
    policy: Policy,
    is_pursued: bool,
) -> bool:
    """Whether another round is worth its time. Only a metric that `is_pursued` asks for rounds
    for the sake of its change; any may for a limit."""
    if result.gate and result.limits:
        states = {check.state for check in result.limits}
        if "broken" in states:
            return False
        if "undecided" in states or policy.rival:
            return "undecided" in states
    if not is_pursued:
        return False
    if judgement.estimate.rounding and not result.limits:  # no round adds a digit
        noiseless = replace(judgement.estimate, error=0.0, dof=1, noise=None)
        at_best = judge_estimate(noiseless, gate.better, gate.tolerance, judgement.significance)
        if at_best.verdict == "inconclusive" and not _is_nearer(at_best, result, policy):
            return False
    if judgement.verdict != "regression" and result.leaves_open(policy.rule_out):
        return True
    if judgement.verdict == "unchanged":  # not worse, but it may yet be shown better
        return judgement.worsening < -gate.tolerance
    return judgement.verdict == "inconclusive"


def _is_nearer(at_best: Judgement, result: Result, policy: Policy) -> bool:
    """Whether more rounds could rule out what --rule-out asks for, and these have not."""
    if policy.rule_out is None or at_best.worst is None:
        return False
    return at_best.worst <= policy.rule_out and result.leaves_open(policy.rule_out)


def _against_seeds(
    sampled: PairedSamples, gate: Gate, estimate: Estimate, alpha: float
) -> tuple[Estimate, Significance, float]:
    """The loss's estimate, significance and least half-width, given its curves and its past."""
    stops_rounds = gate.role == "focus" or bool(gate.rule.limits)
    significance = Significance(alpha, sequential=sampled.paired and stops_rounds)
    if estimate.error is None:
        return estimate, significance, 0.0
    loss, noise = sampled.metrics[LOSS], sampled.loss_noise()
    scale = (estimate.base + estimate.head) / 2 if estimate.log_scale else 1.0
    apart = unpaired(loss.base, loss.head)
    if len(loss.base) == len(loss.head):  # Student's dof then holds, even if their noise differs
        apart = replace(apart, dof=2 * apart.count - 2)
    apart = apart.pooled_with(noise.past_deviation / scale, noise.past_dof)
    if not sampled.paired:
        return apart, significance, noise.floor / scale
    # Pairs cancel the seed's luck only if the script uses {seed}, and cost half the degrees of
    # freedom. So the narrower of the two intervals is taken, each at half of alpha.
    half = replace(significance, alpha=alpha / 2)
    narrower = min(estimate, apart, key=lambda candidate: candidate.half_width(half) or 0)
    return narrower, half, noise.floor / scale


# Results that have no two numbers to compare: crashes, and what only one side has.

# These come and go with how a launch could be observed, which is no news about the code.
_INCIDENTAL = (
    WALL_STEP_TIME,
    RUN_TIME,
    STARTUP_TIME,
    GPU_UTILISATION,
    STARTUP_MEMORY,
    STARTUP_GPU_MEMORY,
    CURRENT_DEVICE_MEMORY,
    MEMORY_GROWTH,
)
_NO_SPEED = "no step time or throughput was found on both sides; print one, or give a pattern"


def _without_comparison(sampled: PairedSamples) -> list[Result]:
    """All of a case's results, if the head failed or a side never ran. Otherwise none."""
    case, heads = sampled.case, sampled.head_runs
    bases = [run for run in sampled.base_runs if run.status == "ok"]
    base_failure = next((run for run in sampled.base_runs if run.status != "ok"), None)
    if not heads:
        name = _speed_of(bases, otherwise=min(_measured(bases), default=STEP_TIME))
        result = _single_side_result(case, name, bases, "base")
        return [replace(result, cause="the head has no run of it")]
    if head_failure := next((run for run in heads if run.status != "ok"), None):
        cause = head_failure.failure_text
        if base_failure:
            is_same = base_failure.cause == head_failure.cause
            cause += "; the base failed too" + (
                "" if is_same else f" ({base_failure.failure_text})"
            )
        elif bases:
            cause += "; the base ran"
        steps = None
        if head_failure.ran_on and head_failure.last_step is not None:
            steps = head_failure.first_step or 0, head_failure.last_step
        result = replace(
            _single_side_result(case, _speed_of(bases), bases, "base"),
            verdict="failed",
            gate=True,
            cause=cause,
            tail=head_failure.tail,
            log=head_failure.log,
            rounds=len(heads),
            steps=steps,
            head_failure=head_failure.failure_text,
            base_ran=bool(bases) and not base_failure,
        )
        return [result]
    if bases:
        return []
    result = _single_side_result(case, _speed_of(heads), heads, "head")
    if base_failure:
        warning = "the base failed, so there is nothing to compare with"
        result = replace(result, warnings=(f"{warning}: {base_failure.failure_text}",))
    broken = broken_limits(case, heads) if result.verdict == "new" else []
    return [result, *(other for other in broken if other.metric != result.metric)]


def _unmatched_results(sampled: PairedSamples, tolerance: float | None) -> Iterator[Result]:
    """Where both sides ran, for the metrics that could not be compared."""
    case, speed = sampled.case, sampled.speed_metric
    base, head = _measured(sampled.base_runs), _measured(sampled.head_runs)
    for name in dict.fromkeys([*base, *head, *case.metrics]):
        is_wanted = (name in STANDARD or name in case.metrics) and name not in _INCIDENTAL
        if name in sampled.metrics or not is_wanted:
            continue
        if name not in case.metrics and _only_hooks_gave(name, sampled):
            continue
        if name in head:
            result = _single_side_result(case, name, sampled.head_runs, "head")
        else:
            result = _single_side_result(case, name, sampled.base_runs, "base")
        if name in base and name in head:
            cause = "the launches have no steps in common"
            result = replace(result, verdict="inconclusive", role="guard", cause=cause)
        elif name not in base and name not in head:
            result = replace(result, cause="neither side printed it")
        if name in SPEEDS and speed and not result.limits:
            result = replace(result, gate=False, role="twin")
        yield replace(result, tolerance=case.metric(name).tolerance_or(tolerance))
    gated = [name for name, entry in case.metrics.items() if entry.gates]
    if speed is None and all(name in _INCIDENTAL and name not in sampled.metrics for name in gated):
        yield Result(case.name, STEP_TIME, "inconclusive", "s", "lower", cause=_NO_SPEED)


def _only_hooks_gave(name: str, sampled: PairedSamples) -> bool:
    """What hooks can read of a loop depends on how it is written, so its absence is no news."""
    runs = [run for run in (*sampled.base_runs, *sampled.head_runs) if name in run.metrics]
    return name in (DATA_TIME, THROUGHPUT, LOSS) and all(
        run.hooked and run.metrics[name].basis != "log" and run.metrics[name].origin != "log"
        for run in runs
    )


def _single_side_result(
    case: Case, name: str, runs: Sequence[Run], side: Literal["base", "head"]
) -> Result:
    """A metric that one side has: `new` on the head, where limits still hold, else `missing`."""
    rule = case.metric(name)
    values = [value for run in runs if (value := run.value(name)) is not None]
    result = Result(case.name, name, "new" if side == "head" else "missing", gate=rule.gates)
    if not values:
        return result
    first = next(run for run in runs if name in run.metrics)
    unit, better = first.metrics[name].unit, first.metrics[name].better
    result = replace(result, unit=unit, better=better, rounds=len(values), clock=first.clock(name))
    level = level_interval(values, ONE_LOOK)[0]
    if side == "base":
        return replace(result, base=level)
    checks = tuple(
        check_limit(name, limit, values, unit, better, ONE_LOOK)[0] for limit in rule.limits
    )
    result = replace(result, head=level, limits=checks)
    if causes := breaches(checks):
        return replace(result, verdict="regression", gate=rule.gate is not False, cause=causes[0])
    return result


def broken_limits(case: Case, runs: Sequence[Run]) -> list[Result]:
    """The limits that runs with nothing to compare them with break."""
    results = (_single_side_result(case, name, runs, "head") for name in case.metrics)
    return [result for result in results if result.verdict == "regression"]


def _measured(runs: Sequence[Run]) -> list[str]:
    """The metrics that any of the runs gives a sample of."""
    samples = [run for run in runs if not run.ran_on]
    return list({name: 0 for run in samples for name in run.metrics if run.value(name) is not None})


def _speed_of(runs: Sequence[Run], otherwise: str = STEP_TIME) -> str:
    return next((name for name in SPEEDS if name in _measured(runs)), otherwise)

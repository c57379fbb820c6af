"""Whether a change made a job scale worse: its speed-up on the head against that on the base."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainpace.model.case import Topology, baselines_of, parse_topology, topology_label, topology_of
from trainpace.model.comparison import Result
from trainpace.model.metric import SPEEDUP, Metric, declaration
from trainpace.model.round import Round
from trainpace.model.units import format_change
from trainpace.stats.interval import (
    MIN_LAUNCHES,
    Estimate,
    Judgement,
    RoundNoise,
    Significance,
    breaches,
    judge_estimate,
    min_rounds_for_sign_test,
    unconfirmed,
    with_checks,
)
from trainpace.stats.judge import Assessment, Policy
from trainpace.stats.samples import Pair, PairedSamples, samples
from trainpace.stats.scaling import ScalingSamples, SizeRuns


@dataclass(frozen=True)
class SizeSamples:
    """One size of the job, on both sides."""

    topology: Topology
    level: PairedSamples  # its ordinary launches if it had any, which give the level of its speed
    judged: PairedSamples  # its turns if it took any, which give the change

    @staticmethod
    def of(pair: Pair, rounds: Sequence[Round]) -> "SizeSamples":
        sampled = samples(pair, rounds)
        level = sampled.ordinary if sampled.ordinary.speed else sampled
        return SizeSamples(topology_of(pair.case), level, sampled.turns or sampled)

    @property
    def head_runs_well(self) -> bool:
        return bool(self.level.head_runs) and self.level.head_runs[-1].status == "ok"

    def runs(self, of_head: bool) -> SizeRuns:
        runs = self.level.head_runs if of_head else self.level.base_runs
        return SizeRuns(self.level.case.name, self.topology, runs)

    def speed(self) -> Estimate | None:
        """Higher is faster."""
        name = self.judged.speed_metric
        if name is None or not (estimate := self.judged.estimate(name)).log_scale:
            return None
        if declaration(name).kind == "rate":
            return estimate
        return replace(estimate, base=1 / estimate.base, head=1 / estimate.head)


@dataclass(frozen=True)
class SpeedupAssessment:
    """A speed-up rests on two cases, and may want more rounds of either."""

    assessment: Assessment
    wants: tuple[bool, bool] = (False, False)  # of the baseline, and of the case


def assess_speedup(
    small: SizeSamples, large: SizeSamples, entry: Metric | None, policy: Policy
) -> SpeedupAssessment | None:
    """None while the head has no speed-up. Without the suite's `entry` it is only reported."""
    if not (small.head_runs_well and large.head_runs_well):
        return None
    name, rule = large.level.case.name, entry or Metric(SPEEDUP, gate=False)
    before, after = (ScalingSamples([small.runs(head), large.runs(head)]) for head in (False, True))
    if after.speedup(name) is None:
        return None
    base, of_small, of_large = before.speedup(name), small.speed(), large.speed()
    if not (base and of_small and of_large):
        alone = after.alone(name, rule)
        return SpeedupAssessment(Assessment(alone)) if alone and entry else None

    gates, tolerance = rule.gates and not policy.rival, rule.tolerance_or(policy.tolerance)
    # Bonferroni's correction: the change and each limit are separate chances of a false alarm.
    significance = Significance(policy.alpha / max(gates + len(rule.limits), 1), sequential=True)
    estimate = _change_in_speedup(base, of_small, of_large, significance)
    min_rounds = min_rounds_for_sign_test(significance.alpha / 2)  # either case can have luck
    if rule.gates:
        estimate = replace(estimate, noise=RoundNoise(min_rounds))
    judgement = judge_estimate(estimate, "higher", tolerance, significance)
    as_measured = after.limits(name, rule, significance)
    checks = [unconfirmed(check) if estimate.is_early else check for check in as_measured]
    limits = tuple(check for check, _ in checks)
    verdict, gate = with_checks(judgement.verdict, checks, gates, rule.gates)
    causes = breaches(limits) + ([_why_undecided(judgement)] if verdict == "inconclusive" else [])
    result = Result(
        name,
        SPEEDUP,
        verdict,
        better="higher",
        base=estimate.base,
        head=estimate.head,
        change=estimate.change,
        low=judgement.low,
        high=judgement.high,
        gate=gate,
        tolerance=tolerance,
        limits=limits,
        rounds=estimate.count,
        schedule="launches",
        cause="; ".join(causes) or None,
        warnings=(f"speed-up: {after.basis.basis}",) if limits and after.basis.assumed else (),
        role="focus" if gate else "info",
    )

    may_be_luck = (gates and judgement.may_be_luck) or checks != list(as_measured)
    enough = min_rounds if may_be_luck else MIN_LAUNCHES
    lacks_rounds = rule.gates and bool(gates or limits) and estimate.count < enough
    states = {check.state for check in limits}
    is_open = "undecided" in states or (gates and judgement.verdict == "inconclusive")
    undecided = lacks_rounds or (gate and is_open and "broken" not in states)
    looks_worse = gate and (judgement.worsening > tolerance or verdict == "regression")
    wants = False, False
    if lacks_rounds:
        wants = of_small.count < enough, of_large.count < enough
    elif undecided:  # a case is spared once its interval is under half as wide as the other's
        widths = [speed.half_width(significance) or 0 for speed in (of_small, of_large)]
        wants = 2 * widths[0] >= widths[1], 2 * widths[1] >= widths[0]
    return SpeedupAssessment(Assessment(result, undecided, looks_worse, lacks_rounds), wants)


def _change_in_speedup(
    base: float, small: Estimate, large: Estimate, significance: Significance
) -> Estimate:
    """The two cases are independent, and each may have had any number of rounds. So each brings
    its own half-width, which allows for every look at it, and these add in quadrature."""
    count = min(small.count, large.count)
    head = base * math.exp(large.difference - small.difference)
    of_small, of_large = small.half_width(significance), large.half_width(significance)
    error = None
    if of_small is not None and of_large is not None:
        error = math.hypot(of_small, of_large) / significance.critical_value(count, count - 1)
    return Estimate(base, head, True, count, error, count - 1)


def _why_undecided(judgement: Judgement) -> str:
    if judgement.worst is None:
        return f"no interval from under {MIN_LAUNCHES} launches per side"
    if judgement.verdict != "inconclusive":
        return "the estimate is past its limit, but the interval is not"
    if judgement.may_be_luck:
        return f"{judgement.estimate.count} rounds show it, but they could still be a run of luck"
    return f"a fall beyond {format_change(judgement.worst)[1:]} is ruled out"


def explain_speedups(results: Sequence[Result]) -> list[Result]:
    """A speed-up also moves when only its baseline does. It then says little about scaling, and
    its result says so."""
    baselines = baselines_of(dict.fromkeys(result.case for result in results))
    speeds = {(r.case, r.standing.machine): r.speedup()[0] for r in results if r.speed}

    def explained(result: Result) -> Result:
        if result.metric != SPEEDUP or result.case not in baselines:
            return result
        baseline, machine = baselines[result.case], result.standing.machine
        small, large = speeds.get((baseline, machine)), speeds.get((result.case, machine))
        origin = _origin(result, baseline, small, large) if small and large else None
        if origin and result.counts:
            return replace(result, cause="; ".join(filter(None, [result.cause, origin])))
        if origin:  # the cause of a result that does not count is not shown
            return replace(result, warnings=(*result.warnings, origin))
        return result

    return list(map(explained, results))


def _origin(result: Result, baseline: str, small: float, large: float) -> str | None:
    """`small` and `large` are how many times as fast the baseline and the case itself became."""
    change, tolerance = result.change or 0, result.tolerance or 0
    sign = 1 if change < 0 else -1
    has_moved = abs(change) > tolerance and result.verdict in ("regression", "improvement")
    if not has_moved or sign * (small - 1) <= tolerance / 2:
        return None
    moved, there, here = ("fell", "faster", "slower") if sign > 0 else ("rose", "slower", "faster")
    label = topology_label(parse_topology(baseline) or (1, 1))
    because = f"because the baseline, {label}, got {there}"
    speeds = f"speed is {format_change(small - 1)} there, and {format_change(large - 1)} here"
    if sign * (large - 1) < -tolerance:
        return f"the speed-up {moved} partly {because}: {speeds}"
    return f"the speed-up {moved} {because}, not this case {here}: {speeds}"

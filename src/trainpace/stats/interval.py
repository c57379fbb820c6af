"""Confidence intervals from independent launches, and the verdict that an interval supports.

Rounds get Student's paired t interval on log ratios. Launches in no known order get Welch's, with
the Welch–Satterthwaite degrees of freedom:
https://itl.nist.gov/div898/software/dataplot/refman2/auxillar/welchsat.htm

For rounds in turns the variance is moderated by a prior, as in Smyth's moderated t:
https://rdrr.io/bioc/limma/man/squeezeVar.html
The prior may be wrong, so it never shows a change by itself: the end of the interval that is nearer
to no change stops at zero until the rounds alone have ruled out luck.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from scipy.special import fdtri, nctdtrinc, stdtrit

from trainpace.model.comparison import LimitCheck, Verdict
from trainpace.model.errors import TrainpaceError
from trainpace.model.metric import Better
from trainpace.model.units import Quantity, convert, format_value, relative_change, speed_ratio

# The family-wise error rate: the share of reports on identical code that may say "regression".
# It is a conventional level. Bonferroni's correction divides it among a report's gates:
# https://online.stat.psu.edu/stat505/lesson/7/7.2/7.2.4
FALSE_ALARM_RATE = 0.01
MIN_LAUNCHES = 3  # per side, for an interval; a choice, as two give only one degree of freedom
MAX_ROUNDS = 500  # the looks that the alpha spending below was fitted for
# The look at n rounds is made at 0.8 / n^1.25 of alpha. Both were fitted by simulation, which
# tests/stats/test_interval.py repeats.
_SPENDING_SCALE = 0.8
_SPENDING_POWER = 1.25
# The test that confirms a change under a prior is first made once the sign test allows it. Its
# kth look is made at 0.33 / k^1.1 of alpha. These and the next two were fitted by simulation, which
# benchmarks/error_rates.py repeats.
_CONFIRMING_SCALE = 0.33
_CONFIRMING_POWER = 1.1
_PRIOR_DOF = 20
_MAX_VARIANCE_RATIO = 2.5  # rounds that vary this much more than a prior expects belie it,
_TOO_QUIET = 0.01  # and so do rounds that vary less than this quantile of what it expects
_SIGN_TEST_SHARE = 0.75  # of alpha, which leaves the rest for later looks; a choice
# Standard errors beside the largest gap, before the sign test's rounds. It is the most that lets
# two rounds with an error of 1.5% decide a change of 25%.
_EARLY_ERRORS = 5.0
_POWER = 0.95  # at which a change counts as detectable
_Z_95 = 1.645  # the standard normal's 95th percentile
_MAX_EXPONENT = 700  # math.exp overflows at about 709.8
_FLOAT_SLACK = 1e-12  # converting units must not push an equal value past its limit


@dataclass(frozen=True)
class Significance:
    """The chance, at each end, that an interval misses the truth."""

    alpha: float
    sequential: bool  # the data is looked at after every round

    def critical_value(self, count: int, dof: float) -> float:
        """Standard errors from the estimate to either end, after `count` rounds.

        Sequential looks share alpha out, as in the alpha spending of group sequential trials:
        https://search.r-project.org/CRAN/refmans/gsDesign/html/sfLDOF.html
        The function is trainpace's own. Successive looks mostly share their errors, so all of them
        together stay within alpha, though their levels add up to more.
        """
        share = _SPENDING_SCALE / count**_SPENDING_POWER if self.sequential else 1.0
        return _student_quantile(self.alpha * share, dof)


ONE_LOOK = Significance(FALSE_ALARM_RATE, sequential=False)


@functools.lru_cache(maxsize=65536)
def _student_quantile(tail: float, dof: float) -> float:
    return -float(stdtrit(dof, tail))


@dataclass(frozen=True)
class RoundNoise:
    """What is known of a round's noise apart from the spread of the rounds."""

    min_rounds: int  # of the sign test
    largest_gap: float = math.inf  # that luck can hold open between the sides, on the log scale
    own_error: float = 0.0  # of one round, as its steps show it
    prior: float | None = None  # the standard deviation to expect of a round, with its luck

    def early_allowance(self, scatter: float, count: int) -> float:
        """How far luck can move the mean of fewer rounds than the sign test needs."""
        error = max(scatter, self.own_error) / math.sqrt(count)
        return math.hypot(self.largest_gap, _EARLY_ERRORS * error)

    def confirming_value(self, alpha: float, count: int) -> float:
        """Standard errors that Student's t asks of a change, from the sign test's rounds on."""
        look = count - self.min_rounds + 1
        return _student_quantile(alpha * _CONFIRMING_SCALE / look**_CONFIRMING_POWER, count - 1)


@dataclass(frozen=True)
class Estimate:
    """A difference between two sides, with its standard error."""

    base: float
    head: float
    log_scale: bool  # all values are positive, so the difference is one of logarithms
    count: int  # launches on the side that has fewer
    error: float | None  # None with too few launches
    dof: float  # degrees of freedom
    rounding: float = 0.0  # how far the printed digits may have moved it; no launch reduces that
    exact: bool = False  # the metric has no noise
    scatter: float | None = None  # the standard deviation of two or more rounds' differences
    noise: RoundNoise | None = None  # where rounds can be a run of luck

    @property
    def difference(self) -> float:
        return math.log(self.head / self.base) if self.log_scale else self.head - self.base

    @property
    def change(self) -> float | None:
        return relative_change(self.base, self.head)

    @property
    def deviation(self) -> float | None:
        """The standard deviation of one round's difference."""
        return None if self.error is None else self.error * math.sqrt(self.count)

    def after(self, count: int) -> "Estimate":
        """What to expect from `count` rounds if they go as these did."""
        deviation, dof = self.deviation, self.dof * (count - 1) / max(self.count - 1, 1)
        if deviation is None:
            prior = self.noise.prior if self.noise else None
            deviation, dof = max(self.scatter or 0.0, prior or 0.0), count - 1
        error = deviation / math.sqrt(count) if count >= MIN_LAUNCHES else None
        return replace(self, count=count, error=error, dof=dof, scatter=deviation)

    def pooled_with(self, deviation: float, dof: float) -> "Estimate":
        """With a launch's variance in the past pooled in, unless these launches belie it."""
        expected = deviation * math.sqrt(2 / self.count)
        if self.error is None or not dof or self.error > 2 * expected:
            return self
        total = self.dof + dof
        variance = (self.dof * self.error**2 + dof * expected**2) / total
        return replace(self, error=math.sqrt(variance), dof=total)

    def half_width(self, significance: Significance) -> float | None:
        """From the estimate to either end of the interval."""
        if self.error is None:
            return None
        error, dof = self.error, self.dof
        if self.noise and self.noise.prior:
            expected = self.noise.prior / math.sqrt(self.count)
            ratio = (error / expected) ** 2
            if fdtri(dof, _PRIOR_DOF, _TOO_QUIET) <= ratio <= _MAX_VARIANCE_RATIO:
                error = expected * math.sqrt((dof * ratio + _PRIOR_DOF) / (dof + _PRIOR_DOF))
                dof += _PRIOR_DOF
        return error * significance.critical_value(self.count, dof) + self.rounding

    @property
    def is_early(self) -> bool:
        """Whether it has fewer rounds than the sign test needs."""
        return self.noise is not None and self.count < self.noise.min_rounds

    def luck_allowance(self, significance: Significance) -> float:
        """How much of the difference could be a run of luck, whatever `half_width` says."""
        if self.noise is None:
            return 0.0
        if self.is_early:
            if self.scatter is None or not self.log_scale:
                return math.inf
            return self.noise.early_allowance(self.scatter, self.count) + self.rounding
        if self.noise.prior is None or self.error is None:
            return 0.0
        critical = self.noise.confirming_value(significance.alpha, self.count)
        return self.error * critical + self.rounding

    def as_change(self, difference: float) -> float | None:
        if self.log_scale:
            return math.expm1(min(difference, _MAX_EXPONENT))
        return relative_change(self.base, self.base + difference)


def paired(base: Sequence[float], head: Sequence[float]) -> Estimate:
    """Student's, from rounds in which both sides ran close together, so that drift cancels."""
    logs = min(*base, *head) > 0
    gaps = [math.log(h / b) if logs else h - b for b, h in zip(base, head, strict=True)]
    count = len(gaps)
    variance = _variance(gaps)
    error = math.sqrt(variance / count) if count >= MIN_LAUNCHES else None
    means, scatter = (_mean(base, logs), _mean(head, logs)), math.sqrt(variance)
    return Estimate(*means, logs, count, error, count - 1, scatter=scatter if count > 1 else None)


def unpaired(base: Sequence[float], head: Sequence[float]) -> Estimate:
    """Welch's, from launches with no known order."""
    logs = min(*base, *head) > 0
    count = min(len(base), len(head))
    means = _mean(base, logs), _mean(head, logs)
    if count < MIN_LAUNCHES:
        return Estimate(*means, logs, count, None, 1)
    of_base, of_head = _variance_of_mean(base, logs), _variance_of_mean(head, logs)
    denominator = of_base**2 / (len(base) - 1) + of_head**2 / (len(head) - 1)
    dof = (of_base + of_head) ** 2 / denominator if denominator else count - 1
    return Estimate(*means, logs, count, math.sqrt(of_base + of_head), dof)


def level_interval(
    values: Sequence[float], significance: Significance
) -> tuple[float, float, float]:
    """One side's level with its low and high ends, which equal it if there is no interval."""
    logs, count = min(values) > 0, len(values)
    mean = _mean(values, logs)
    if count < MIN_LAUNCHES:
        return mean, mean, mean
    error = math.sqrt(_variance_of_mean(values, logs))
    half_width = error * significance.critical_value(count, count - 1)
    if logs:
        return mean, mean * math.exp(-half_width), mean * math.exp(min(half_width, _MAX_EXPONENT))
    return mean, mean - half_width, mean + half_width


def min_rounds_for_sign_test(alpha: float) -> int:
    """Rounds needed before a difference can be more than a run of luck.

    Launches often land on one of two levels. The head then draws the slow one and the base the
    fast one in up to a quarter of rounds, and a few such rounds in a row show no variance at all.
    So this is a sign test (https://mathworld.wolfram.com/FisherSignTest.html) with p = 1/4.
    """
    return max(MIN_LAUNCHES, math.ceil(math.log(_SIGN_TEST_SHARE * alpha) / math.log(1 / 4)))


# These two are plain Python, which for a few dozen values is quicker than NumPy. Equal values give
# exactly that value and no variance.


def _mean(values: Sequence[float], geometric: bool) -> float:
    if min(values) == max(values):
        return values[0]
    if geometric:
        return math.exp(math.fsum(map(math.log, values)) / len(values))
    return math.fsum(values) / len(values)


def _variance(values: Sequence[float]) -> float:
    if min(values) == max(values):
        return 0.0
    mean = math.fsum(values) / len(values)
    return math.fsum((value - mean) * (value - mean) for value in values) / (len(values) - 1)


def _variance_of_mean(values: Sequence[float], logs: bool) -> float:
    return _variance([math.log(value) for value in values] if logs else values) / len(values)


@dataclass(frozen=True)
class Judgement:
    """The verdict that an estimate supports at a significance. Its ends are relative changes."""

    estimate: Estimate
    significance: Significance
    verdict: Verdict
    worsening: float  # the change, positive in the bad direction
    low: float | None = None
    high: float | None = None
    worst: float | None = None  # the largest worsening that is not ruled out
    may_be_luck: bool = False  # only the allowance for luck keeps it from being a change
    min_half_width: float = 0.0


def judge_estimate(
    estimate: Estimate,
    better: Better | None,
    tolerance: float,
    significance: Significance,
    min_half_width: float = 0.0,
) -> Judgement:
    """A change must be significant, and its estimate beyond the tolerance. "unchanged" is a claim
    of non-inferiority: a worsening beyond the tolerance is ruled out.

    `min_half_width` allows for noise that the estimate cannot see. Two rounds have only the
    allowance for luck as their interval, and can show a change but not its absence.
    """
    sign = -1 if better == "higher" else 1

    def as_worsening(difference: float) -> float:
        change = estimate.as_change(difference)
        return sign * (math.copysign(math.inf, difference) if change is None else change)

    middle, half_width = estimate.difference, estimate.half_width(significance)
    worsening, luck = as_worsening(middle), estimate.luck_allowance(significance)
    if estimate.is_early and luck < (math.inf if half_width is None else half_width):
        half_width = luck
    if half_width is None:
        return Judgement(estimate, significance, "inconclusive", worsening)
    half_width = max(half_width, min_half_width)
    size, side = abs(middle), math.copysign(1.0, middle)
    near = min(size - half_width, max(size - luck, 0.0))
    may_be_luck = half_width < size <= luck and abs(worsening) > tolerance
    ends = sorted((side * near + 0.0, side * (size + half_width)))  # the sum makes -0.0 plain
    best, worst = sorted(map(as_worsening, ends))
    verdict: Verdict = "inconclusive"
    if better is None:
        verdict = "unchanged" if max(-best, worst) <= tolerance else "inconclusive"
    elif best > 0 and worsening > tolerance:
        verdict = "regression"
    elif worst < 0 and worsening < -tolerance:
        verdict = "improvement"
    elif worst <= tolerance:
        verdict = "unchanged"
    if verdict == "unchanged" and (estimate.error is None or (may_be_luck and estimate.is_early)):
        verdict = "inconclusive"
    low, high = map(estimate.as_change, ends)
    return Judgement(
        estimate, significance, verdict, worsening, low, high, worst, may_be_luck, min_half_width
    )


def rounds_to_settle(
    judgement: Judgement, better: Better, tolerance: float, rule_out: float | None = None
) -> int | None:
    """Rounds in all that would decide it if the estimate holds; None if there are too many.

    A worsening beyond `rule_out` must be ruled out as well, or alone if no more can be done.
    """
    count, ruled_out_at = judgement.estimate.count + 1, None
    bound = math.inf if rule_out is None else rule_out
    is_open = rule_out is not None and (judgement.worst is None or judgement.worst > bound)
    while count <= MAX_ROUNDS:
        estimate, least = judgement.estimate.after(count), judgement.min_half_width
        later = judge_estimate(estimate, better, tolerance, judgement.significance, least)
        is_ruled_out = later.worst is not None and later.worst <= bound
        if later.verdict == "regression" or (later.verdict != "inconclusive" and is_ruled_out):
            return count
        if is_open and is_ruled_out:
            ruled_out_at = ruled_out_at or count
        count += 1 + count // 10
    return ruled_out_at


def min_detectable_change(
    error: float, rounds: int, noise: RoundNoise | None = None
) -> float | None:
    """At a power of 95%, from the error of one round, in a report on one case. None with too few
    rounds for any."""
    noise = noise or RoundNoise(min_rounds_for_sign_test(FALSE_ALARM_RATE))
    rounds = min(rounds, MAX_ROUNDS)
    if rounds < 2 or (rounds < noise.min_rounds and noise.largest_gap == math.inf):
        return None
    error /= math.sqrt(rounds)

    def to_pass(critical: float) -> float:
        """The change at which Student's t passes that value often enough."""
        return float(nctdtrinc(rounds - 1, 1 - _POWER, critical)) * error

    if rounds < noise.min_rounds:
        return math.expm1(math.hypot(noise.largest_gap + _Z_95 * error, to_pass(_EARLY_ERRORS)))
    critical = Significance(FALSE_ALARM_RATE, sequential=True).critical_value(rounds, rounds - 1)
    if noise.prior is not None:
        critical = noise.confirming_value(FALSE_ALARM_RATE, rounds)
    return math.expm1(to_pass(critical))


def rounds_to_detect(error: float, change: float, noise: RoundNoise | None = None) -> int | None:
    """The inverse of `min_detectable_change`."""
    for rounds in range(1, MAX_ROUNDS + 1):
        smallest = min_detectable_change(error, rounds, noise)
        if smallest is not None and smallest <= change:
            return rounds
    return None


# A check, and whether the estimate itself is on the wrong side of the bound.
CheckedLimit = tuple[LimitCheck, bool]


def check_limit(
    name: str,
    limit: Quantity,
    values: Sequence[float],
    unit: str,
    better: Better | None,
    significance: Significance,
) -> CheckedLimit:
    """Whether the head's `values` of the metric `name` keep to a limit."""
    try:
        bound = convert(limit.value, limit.unit, unit) if limit.unit and unit else limit.value
    except TrainpaceError as error:
        raise TrainpaceError(f"the limit of {limit} on {name}: {error}") from None
    sign = -1 if better == "higher" else 1
    middle, *ends = (sign * (value - bound) for value in level_interval(values, significance))
    slack = abs(bound) * _FLOAT_SLACK
    state = _state(broken=min(ends) > slack, met=max(ends) <= slack)
    return LimitCheck("limit", bound, unit or limit.unit, state), middle > slack


def check_speedup(minimum: float, judgement: Judgement, better: Better | None) -> CheckedLimit:
    """Whether the head is at least `minimum` times as fast as the base."""
    change, is_time = judgement.estimate.change or 0.0, better == "lower"
    middle, *ends = (
        speed_ratio(change if end is None else end, is_time) or (math.inf if is_time else 0.0)
        for end in (change, judgement.low, judgement.high)
    )
    bound = minimum * (1 - _FLOAT_SLACK)
    state = _state(broken=max(ends) < bound, met=min(ends) >= bound)
    return LimitCheck("min_speedup", minimum, "×", state), middle < bound


def unconfirmed(checked: CheckedLimit) -> CheckedLimit:
    """The check, undecided where too few rounds have broken it to rule out luck."""
    check, is_past = checked
    return (replace(check, state="undecided"), is_past) if check.state == "broken" else checked


def _state(broken: bool, met: bool) -> Literal["met", "broken", "undecided"]:
    return "broken" if broken else "met" if met else "undecided"


def with_checks(
    verdict: Verdict, checks: Sequence[CheckedLimit], gates: bool, limits_gate: bool
) -> tuple[Verdict, bool]:
    """The verdict once its limits have had their say, and whether it gates."""
    if any(check.state == "broken" for check, _ in checks):
        return "regression", limits_gate
    if any(is_past for _, is_past in checks) and not (gates and verdict == "regression"):
        return "inconclusive", limits_gate
    # A limit that holds passes the gate, unless the change itself gates.
    passes = verdict in ("unchanged", "improvement")
    return verdict, gates or (bool(checks) and limits_gate and passes)


def breaches(checks: Iterable[LimitCheck]) -> list[str]:
    """Each broken limit, in words."""
    return [
        f"below the minimum speed-up of {check.value:g}×"
        if check.kind == "min_speedup"
        else f"past the limit of {format_value(check.value, check.unit)}"
        for check in checks
        if check.state == "broken"
    ]

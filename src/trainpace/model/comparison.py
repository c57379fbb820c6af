"""Results of a comparison, and the report that holds them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from trainpace.model.causes import Cause, Flame
from trainpace.model.machine import Machine, Usage
from trainpace.model.metric import LOSS, MEMORY_GROWTH, Better, Clock, Metric
from trainpace.model.packages import PackageChange, Packages
from trainpace.model.run import Basis
from trainpace.model.units import speed_ratio

Verdict = Literal[
    "failed", "regression", "inconclusive", "missing", "new", "improvement", "unchanged"
]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
# focus: budget is spent until it is decided. guard: counts only once it is shown worse.
# twin: the same speed in other units. info: only reported.
Role = Literal["focus", "guard", "twin", "info"]
# An undecided gate is warned of if its estimate is past this and its tolerance. A choice.
PLAINLY_WORSE = 0.1
WORKING_TREE = "working tree"  # the name of a side that is the checkout as it stands


@dataclass(frozen=True)
class LimitCheck:
    """A fixed bound from the suite, and whether the head keeps to it."""

    kind: Literal["limit", "min_speedup"]
    value: float
    unit: str
    state: Literal["met", "broken", "undecided"]


@dataclass(frozen=True)
class Split:
    """A change in step time, in seconds per step, by where it was spent."""

    data: float
    compute: float


@dataclass(frozen=True)
class HistoryContext:
    """Where a result of `check` stands in its history. Times are ISO 8601, with a zone."""

    machine: str = ""
    base_commit: str | None = None  # the newest point of the baseline
    base_time: str | None = None
    head_commit: str | None = None
    head_time: str | None = None
    last_good: str | None = None  # a regression began after this commit,
    first_bad: str | None = None  # and by this one
    confirmed: bool | None = None  # by measuring side by side; None if that was not tried
    culprit: str | None = None  # found by bisecting
    former_machines: tuple[str, ...] = ()  # whose series this one carries on, or its older names
    needs_confirming: bool = False  # far worse on a new machine: it fails though it is undecided
    basis: Basis = "log"  # a metric has a series for each
    packages: tuple[PackageChange, ...] = ()  # that changed where a regression began
    same_code: bool = False  # and the code did not change there
    first_bad_time: str | None = None  # of the series' first point that is worse, or that failed


@dataclass(frozen=True)
class Result:
    """The verdict on one metric of one case. Its fields are the keys of a result in JSON."""

    case: str
    metric: str
    verdict: Verdict
    unit: str = ""
    better: Better | None = None
    base: float | None = None
    head: float | None = None
    change: float | None = None  # (head − base) / |base|, with its interval from `low` to `high`
    low: float | None = None
    high: float | None = None
    gate: bool = True
    tolerance: float | None = None
    limits: tuple[LimitCheck, ...] = ()
    rounds: int = 0
    schedule: str | None = None
    cause: str | None = None
    warnings: tuple[str, ...] = ()  # they bear on the verdict
    role: Role = "focus"
    speed: bool = False  # the one result that stands for the case's speed
    against: str | None = None  # the base's case, where it has another name
    accepted: bool = False
    split: Split | None = None
    tail: tuple[str, ...] = ()  # the last lines of a launch that failed
    history: HistoryContext | None = None
    steps: tuple[int, int] | None = None  # the first and the last that the verdict covers
    caveats: tuple[str, ...] = ()  # those of the warnings that belong in the headline
    method_notes: tuple[str, ...] = ()  # on how it was measured
    head_failure: str | None = None  # why the head failed, with nothing about the base
    base_ran: bool = False  # the head failed, and every launch of the base ran
    log: str | None = None  # where the output of the launch that failed is kept
    seconds_to_settle: float | None = None  # of further measuring, where that would decide it
    clock: Clock | None = None  # that a time or a rate was read off
    limits_only: bool = False  # it is held to its limits, and its change is no more than a guard
    exact: bool | None = None  # of a count: it was the same in every step and launch
    why: tuple[Cause, ...] = ()  # the largest first
    unexplained: float | None = None  # the share of the change that its causes do not account for
    why_note: str | None = None  # why it has no cause, or what could not be profiled

    @property
    def counts(self) -> bool:
        """Whether the result has a say in the report's verdict."""
        return self.gate and (self.role != "guard" or self.verdict in ("regression", "failed"))

    @property
    def matters(self) -> bool:
        """Whether a reader looks for it: it counts, is the case's speed, or was accepted."""
        return self.counts or self.speed or self.accepted

    @property
    def worsening(self) -> float:
        """The change, positive in the bad direction."""
        return (self.change or 0.0) * (-1 if self.better == "higher" else 1)

    @property
    def standing(self) -> HistoryContext:
        """`history`, or an empty one."""
        return self.history or HistoryContext()

    @property
    def worsening_ends(self) -> tuple[float, float] | None:
        """The least and the greatest worsening in its interval."""
        if self.low is None or self.high is None:
            return None
        return (-self.high, -self.low) if self.better == "higher" else (self.low, self.high)

    @property
    def is_alarming(self) -> bool:
        """Whether it is an undecided gate whose estimate is far on the bad side."""
        if not self.gate or self.verdict != "inconclusive" or self.limits_only or not self.better:
            return False
        # The luck of a seed moves a loss this far, so there the interval has to agree.
        if self.role == "guard" and self.metric == LOSS and (self.worsening_ends or (0, 0))[0] <= 0:
            return False
        return self.worsening > max(PLAINLY_WORSE, self.tolerance or 0)

    def leaves_open(self, worsening: float | None) -> bool:
        """Whether it is a gate on a change that has not ruled out a worsening beyond this."""
        if worsening is None or not self.gate or self.role != "focus" or self.limits_only:
            return False
        if self.verdict in ("new", "improvement", "failed"):
            return False
        if self.verdict == "missing":
            return not Metric(self.metric).is_guard
        return self.worsening_ends is None or self.worsening_ends[1] > worsening

    def fails(self, strict: bool = False, rule_out: float | None = None) -> bool:
        """Whether it fails the gate. Under `strict`, so does what is undecided or missing, and
        under `rule_out` what may be worse by more than that."""
        if self.verdict == "inconclusive" and self.history and self.history.needs_confirming:
            return self.counts
        bad = ("failed", "regression", *(("inconclusive", "missing") if strict else ()))
        return (self.counts and self.verdict in bad) or self.leaves_open(rule_out)

    def is_bad(self, strict: bool = False, rule_out: float | None = None) -> bool:
        """Whether it failed, got worse or looks far worse, be that gated or accepted."""
        is_worse = self.matters and self.verdict in ("failed", "regression")
        return is_worse or self.is_alarming or self.fails(strict, rule_out)

    def rank(
        self, strict: bool = False, rule_out: float | None = None
    ) -> tuple[bool, bool, bool, int, float]:
        """The sort key that puts the worst result first."""
        if self.history and self.verdict == "missing" and self.matters:
            return False, False, False, 0, math.inf  # a night that did not run follows the crashes
        # A sound job's growth is zero, so the least leak would come before any slowdown.
        from_zero = self.change is None and self.verdict == "regression"
        from_zero &= self.metric != MEMORY_GROWTH
        worsening = math.inf if from_zero else self.worsening
        fails, is_bad = self.fails(strict, rule_out), self.is_bad(strict, rule_out)
        return not fails, not is_bad, not self.matters, WORST_FIRST.index(self.verdict), -worsening

    def if_accepted(self, rule_out: float | None = None) -> "Result":
        """What --accept or a label makes of it. It is itself where there is nothing to excuse."""
        is_doubted = self.gate and self.verdict in ("regression", "inconclusive")
        if is_doubted or self.leaves_open(rule_out):
            return replace(self, gate=False, accepted=True)
        return self

    def speedup(self) -> tuple[float | None, float | None, float | None]:
        """How many times as fast the head is, with the low and high ends."""
        is_time = self.better == "lower"
        ratio, at_low, at_high = (
            None if change is None else speed_ratio(change, is_time)
            for change in (self.change, self.low, self.high)
        )
        return (ratio, at_high, at_low) if is_time else (ratio, at_low, at_high)


def worst_first(
    results: Iterable[Result], strict: bool = False, rule_out: float | None = None
) -> list[Result]:
    """The worst case first, with its results together: those that fail, then its speed."""
    cases: dict[tuple[str, str], list[Result]] = {}
    for result in sorted(results, key=lambda result: result.rank(strict, rule_out)):
        cases.setdefault((result.case, result.standing.machine), []).append(result)
    return [
        result
        for case in cases.values()
        for result in sorted(case, key=lambda r: (not r.fails(strict, rule_out), not r.speed))
    ]


def apply_acceptance(
    results: Iterable[Result], texts: Sequence[str], rule_out: float | None = None
) -> tuple[list[Result], list[str]]:
    """The results under --accept, and a note on each text that matches no case."""
    results = [
        result.if_accepted(rule_out) if any(text in result.case for text in texts) else result
        for result in results
    ]
    unused = [text for text in texts if not any(text in result.case for result in results)]
    return results, [f"--accept '{text}' matches no case" for text in unused]


@dataclass(frozen=True)
class Side:
    """One of the things that are compared: a revision, a command, a log or a value of an axis."""

    name: str
    commit: str | None = None
    dirty: bool = False
    software: Mapping[str, str] = field(default_factory=dict)  # installed: Python and frameworks
    packages: Packages = field(default_factory=dict)  # that its jobs imported


@dataclass(frozen=True)
class Report:
    """All that `compare` or `check` concluded."""

    results: tuple[Result, ...]
    sides: tuple[Side, ...] = ()  # the base first
    machine: Machine | None = None
    command: str = ""
    kind: str = "compare"
    by: str | None = None  # the matrix axis that the sides differ on
    notes: tuple[str, ...] = ()  # they bear on the verdict
    seconds: float | None = None  # measuring time
    usage: Usage | None = None
    method_notes: tuple[str, ...] = ()  # on how it was measured: the schedule, and steadying
    strict: bool = False  # what is inconclusive or missing fails too
    rule_out: float | None = None  # so does a gate that may be worse by more than this
    flames: tuple[Flame, ...] = ()
    profiling_seconds: float | None = None  # for causes and counts, beside `seconds`
    packages: tuple[PackageChange, ...] = ()  # that the sides imported differently
    # By case, all that it ran on, if that was not `machine` alone. On a cluster, a case's machine
    # has the processors and devices of its own lease.
    other_machines: Mapping[str, tuple[Machine, ...]] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        """The worst among the results that count."""
        verdicts = {result.verdict for result in self.results if result.counts}
        if not verdicts:  # with no gate to speak of, "can't tell" still must not read as unchanged
            verdicts = {r.verdict for r in self.results if r.role == "focus"} & {"inconclusive"}
        unmatched: set[Verdict] = {"new", "missing"}
        return min(verdicts - unmatched or verdicts or {"unchanged"}, key=WORST_FIRST.index)

    def fails(self, result: Result) -> bool:
        return result.fails(self.strict, self.rule_out)

    def is_bad(self, result: Result) -> bool:
        return result.is_bad(self.strict, self.rule_out)

    def rank(self, result: Result) -> tuple[bool, bool, bool, int, float]:
        return result.rank(self.strict, self.rule_out)

    def under(self, strict: bool) -> "Report":
        """With a later command's --strict, which can only add to the report's own."""
        return replace(self, strict=True) if strict else self

    def exit_code(self, strict: bool = False) -> int:
        return int(any(map(self.under(strict).fails, self.results)))


def make_report(
    results: Iterable[Result],
    sides: Sequence[Side],
    accept: Sequence[str] = (),
    command: str = "",
    notes: Sequence[str] = (),
    strict: bool = False,
    rule_out: float | None = None,
) -> Report:
    """With --accept applied, and the worst case first."""
    results, unused = apply_acceptance(results, accept, rule_out)
    return Report(
        tuple(worst_first(results, strict, rule_out)),
        tuple(sides),
        command=command,
        notes=(*notes, *unused),
        strict=strict,
        rule_out=rule_out,
    )

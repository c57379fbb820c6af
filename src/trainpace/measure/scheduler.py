"""Spends a comparison's budget on rounds until every case is decided.

Every case gets a first round. The budget then goes to the gates that look worse, next to the rounds
that an interval needs, and last to running on and to the cases that are still undecided.
"""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trainpace.measure.budget import Budget
from trainpace.measure.comparison import CaseComparison, Matchup
from trainpace.measure.interleaving import Interleaving
from trainpace.measure.speedups import SpeedupLinks
from trainpace.measure.task import RoundRequest, Scheduler, Variant, not_measured, stop_notes
from trainpace.model.comparison import Result
from trainpace.model.errors import first_few
from trainpace.model.metric import STEP_TIME
from trainpace.model.options import Activity, Options
from trainpace.model.round import Round, counted
from trainpace.model.units import format_change, format_interval
from trainpace.stats.interval import (
    FALSE_ALARM_RATE,
    MAX_ROUNDS,
    MIN_LAUNCHES,
    min_rounds_for_sign_test,
)
from trainpace.stats.judge import Assessment, Policy, judge
from trainpace.stats.speedup import explain_speedups

# These are all choices.
# A case that looks worse gets this many times the time of one that is merely undecided.
_WORSE_WEIGHT = 4
# No verdict needs more rounds at the least: a regression among 10,000 cases is confirmed by then.
_MAX_NEEDED_ROUNDS = 15
# Once a case has failed a gate, another that looks plainly worse gets at most this many rounds.
_ROUNDS_AFTER_FAILING = 3
_ROUNDS_PER_SHARE = 5  # that a case's share of the budget holds, beside its running on
# The share of a case's budget for the round that runs on.
_RUN_ON_SHARE = 0.5
# The same for an undecided case, which needs more for its own rounds, and for turns by hooks, whose
# rounds are short.
_SMALL_RUN_ON_SHARE = 0.25
_SHORTEST_RUN_ON = 1.5  # times an ordinary round; less would show few new steps
_MAX_NOTES = 5  # on cases that ran on


@dataclass(frozen=True)
class _Needs:
    """What a case asks of the budget, as of its last round."""

    first: bool = False  # no launch of it counts yet, so a crash would be missed
    rounds: int = 0  # the fewest further ones that could give a verdict
    urgent: bool = False  # a gate looks worse and needs confirming, or looks plainly worse
    undecided: bool = False
    looks_worse: bool = False
    run_on: bool = False


class BudgetScheduler(Scheduler[CaseComparison]):
    """A round starts only while the budget is not spent, unless it is a case's first."""

    def __init__(
        self,
        matchups: Sequence[Matchup],
        options: Options,
        rival: bool = False,
        baselines: Mapping[str, str] | None = None,
    ) -> None:
        """`baselines` names, for each case that has a speed-up, the case that it is over."""
        self._speedups = SpeedupLinks(matchups, baselines or {})
        pairs = sum(len(matchup.heads) for matchup in matchups)
        # Bonferroni: the report's false alarms are shared equally among its gates.
        alpha = FALSE_ALARM_RATE / max(pairs + self._speedups.gates, 1)
        self._policy = Policy(alpha, options.tolerance, rival, rule_out=options.rule_out)
        self._options, self._budget = options, Budget(options, pairs)
        self._case_budget = self._budget.target / max(len(matchups), 1)
        self._own_part = (1 - _SMALL_RUN_ON_SHARE) * self._case_budget  # beside its running on
        chance = random.Random(options.seed)
        self._first_seed = chance.randrange(1, 2**31 - 3 * MAX_ROUNDS)
        comparisons = [
            CaseComparison(matchup, self._interleaving(matchup, options), self._policy, chance)
            for matchup in matchups
        ]
        super().__init__(comparisons, options.progress)
        self._by_head = {head: task for task in comparisons for head in task.heads}
        self._needs = dict.fromkeys(comparisons, _Needs(True, MIN_LAUNCHES, undecided=True))
        self._assessments: dict[CaseComparison, dict[Variant, list[Assessment]]] = {}
        self._rounds_since_failing: Counter[Variant] = Counter()
        self._run_on_seconds: dict[CaseComparison, float | None] = {}  # of the round that is due
        self._outlooks: dict[CaseComparison, tuple[str, float | None]] = {}

    def due(
        self, among: Iterable[CaseComparison], under_way: Collection[CaseComparison]
    ) -> list[CaseComparison]:
        tasks, needs = list(among), self._needs
        self._run_on_seconds |= dict.fromkeys(tasks)
        if first := [task for task in tasks if needs[task].first]:
            return first
        spent = self.seconds + sum(
            self._run_on_seconds.get(task) or self.cost(task) for task in under_way
        )
        pressing = [task for task in tasks if self._may_press(task, spent)]
        if pressing:
            return [task for task in pressing if needs[task].urgent] or pressing
        # Cases that are under way may need further rounds, and those come first.
        promised = sum(self.cost(task) * max(needs[task].rounds - 1, 0) for task in under_way)
        left = self._budget.target - spent - promised
        waiting = [
            task
            for task in self.open
            if needs[task].run_on and task not in under_way and self._shortest_run_on(task) <= left
        ]
        reserved = sum(self._run_on_share(task, _SMALL_RUN_ON_SHARE) for task in waiting)
        due = []
        for task in tasks:
            fits = needs[task].undecided and self.cost(task) <= left - reserved
            can_run_on = needs[task].run_on and self._shortest_run_on(task) <= left
            if can_run_on and (not fits or self._has_had_its_part(task)):
                share = _run_on_part(task, needs[task].undecided)
                seconds = min(self._run_on_share(task, share), left / max(len(waiting), 1))
                self._run_on_seconds[task] = max(seconds, self._shortest_run_on(task))
            if fits or can_run_on:
                due.append(task)
        return due

    def priority(self, task: CaseComparison) -> tuple[bool, float]:
        needs = self._needs[task]
        if needs.first or (needs.rounds and task.starting):
            return False, task.attempts
        return True, task.seconds / (_WORSE_WEIGHT if needs.looks_worse else 1)

    def next_round(self, task: CaseComparison) -> RoundRequest:
        def announce(what: str) -> None:
            self.progress.show(self._activity(task, f"round {task.attempts + 1}: {what}"))

        # Rounds that begin again have seeds of their own.
        seed = self._first_seed + task.attempts + (2 * MAX_ROUNDS if task.measure_to else 0)
        if run_on_seconds := self._run_on_seconds.get(task):
            return RoundRequest(seed, announce, run_on_seconds)
        if self._needs[task].rounds or self._needs[task].urgent:
            self._budget.expect(self.seconds + self.cost(task))
        return RoundRequest(seed, announce, seconds=self._own_part / _ROUNDS_PER_SHARE or None)

    def review(self, task: CaseComparison, round: Round) -> None:
        super().review(task, round)
        turns = task.interleaving
        restarts = turns.plan and turns.was_lengthened and not task.has_turns
        if restarts and task.starting and self.seconds > self._budget.target:
            task.stop_interleaving(
                "turns had to be lengthened, and the budget left no room for that"
            )
        self._assessments[task] = task.assessments or {
            head: judge(pair, task.rounds, self._policy, explain=False)
            for head, pair in task.pairs.items()
        }
        for head, assessments in self._assessments[task].items():
            failed = any(map(self._ends_case, assessments))
            self._rounds_since_failing[head] = self._rounds_since_failing[head] + 1 if failed else 0
        linked = self._speedups.after_round(task, self._by_head, self._policy)
        for other in (task, *(other for other in linked if other.rounds)):
            needs = self._needs[other] = self._needs_of(other)
            if needs.undecided or needs.run_on:
                self.open[other] = None
            else:
                self.open.pop(other, None)
        if not self.progress.is_silent:
            self._outlooks[task] = self._outlook(task)
            doing = "ran on" if round.ran_on else f"round {task.attempts}"
            self.progress.show(replace(self._activity(task, doing), ends_round=True))
            self._forecast()

    def abandon(self, task: CaseComparison, why: str) -> None:
        super().abandon(task, why)
        self._needs[task] = _Needs()

    def results(self) -> dict[Variant, list[Result]]:
        """Each head's own, without its speed-ups."""
        return {head: self._results(task, head) for task in self.tasks for head in task.heads}

    def with_speedups(self, by_head: Mapping[Variant, Sequence[Result]]) -> list[Result]:
        results = [result for each in by_head.values() for result in each]
        speedups = self._speedups.results(self._by_head, self._policy, self.abandoned)
        return explain_speedups(results + speedups)

    def notes(self) -> list[str]:
        """Those that bear on the verdict."""
        notes = self._budget.notes(self.seconds) + self._unseen_notes()
        notes += _run_on_notes(self.tasks, worse=True)
        return notes + (_fallback_notes(self.tasks) if self._options.schedule == "turns" else [])

    def method_notes(self) -> list[str]:
        stopped = (t for t in self.tasks if t.later is None and not self._needs[t].run_on)
        runs = (run for task in stopped for head in task.heads for run in task.runs[head])
        notes = [] if self._options.schedule == "turns" else _fallback_notes(self.tasks)
        notes += _steadying_notes(self.tasks)
        return notes + _run_on_notes(self.tasks, worse=False) + stop_notes(runs)

    def _interleaving(self, matchup: Matchup, options: Options) -> Interleaving:
        obstacle = None
        if not matchup.same_devices:
            obstacle = "its sides run on different numbers of devices"
        elif self._speedups.gates_on(matchup.heads):
            obstacle = "a gated speed-up needs ordinary launches of every size"
        return Interleaving(options.schedule, options.steady, obstacle)

    # What a case needs.

    def _needs_of(self, task: CaseComparison) -> _Needs:
        if task in self.abandoned or not task.can_continue:
            return _Needs()
        if not (task.measure_to or any(round.runs for round in counted(task.rounds))):
            return _Needs(True, MIN_LAUNCHES, undecided=True)
        if self._gates_only_on_counts(task):
            return _Needs()
        if task.must_check_sharing:
            return _Needs(rounds=1, urgent=True, undecided=True)
        pursued = [item for head in task.heads for item in self._pursued(task, head)]
        has_failed = all(self._rounds_since_failing[head] for head in task.heads)
        starting = (task.starting or self._hides_a_change(task)) and not has_failed
        rounds = max(MIN_LAUNCHES - _samples(task), 1) if starting else 0
        if task.attempts < _MAX_NEEDED_ROUNDS and any(item.needs_confirmation for item in pursued):
            rounds = max(rounds, 1)
        run_on = not (starting or has_failed or self._policy.rival) and task.must_run_on
        if task.attempts >= MAX_ROUNDS:
            return _Needs(run_on=run_on)
        worse = [item for item in pursued if item.looks_worse]
        urgent = any(item.needs_confirmation and item.result.gate for item in worse)
        urgent = urgent or any(item.alarming for item in pursued)
        # A crash in turns may be the code's, and only a launch that runs alone can tell.
        urgent = (urgent and not self._is_accepted(task.name)) or bool(task.rounds[-1].trouble)
        return _Needs(False, rounds, urgent, starting or bool(pursued), bool(worse), run_on)

    def _gates_only_on_counts(self, task: CaseComparison) -> bool:
        """As in a search for one. Counts have launches of their own, which one round can plan."""
        items = (item for items in self._assessments[task].values() for item in items)
        results = [item.result for item in items]
        has_counts = all(head.case.counts for head in task.heads) and not self._policy.rival
        return has_counts and bool(results) and not any(r.gate or r.limits for r in results)

    def _hides_a_change(self, task: CaseComparison) -> bool:
        """Whether a worsening that passes its tolerance is to be told from luck all the same. A
        suspect in a history is judged by today's tolerance, which may be tighter."""
        if not self._options.settle_all:
            return False
        results = (item.result for items in self._assessments[task].values() for item in items)
        is_early = _samples(task) < min_rounds_for_sign_test(self._policy.alpha)
        return is_early and any(r.verdict == "unchanged" and r.worsening > 0 for r in results)

    def _pursued(self, task: CaseComparison, head: Variant) -> list[Assessment]:
        """The head's undecided results that are worth rounds, with the speed-ups that want some."""
        own = [item for item in self._assessments[task][head] if item.undecided]
        speedups = [item for item in self._speedups.wanting([head]) if item.undecided]
        if since_failing := self._rounds_since_failing[head]:
            own = [item for item in own if item.alarming and since_failing <= _ROUNDS_AFTER_FAILING]
            # A speed-up is also a gate of the other size, which has not failed.
            speedups = [item for item in speedups if item.looks_worse]
        return own + speedups

    def _ends_case(self, assessment: Assessment) -> bool:
        """Whether it fails the report beyond doubt, so that no other gate need be cleared."""
        result = assessment.result
        if self._options.settle_all or assessment.needs_confirmation or not result.fails():
            return False
        return result.verdict == "failed" or not self._is_accepted(result.case)

    def _is_accepted(self, case: str) -> bool:
        return any(text in case for text in self._options.accept)

    # What the budget allows.

    def _may_press(self, task: CaseComparison, spent: float) -> bool:
        """Whether it gets a round ahead of running on, and of the cases that are only undecided."""
        needs = self._needs[task]
        if not (needs.rounds or needs.urgent):
            return False
        left = (self._budget.limit if needs.rounds else self._budget.target) - spent
        # A large change is decided by the second round in turns.
        could_decide = needs.rounds <= 1 or (needs.urgent and task.has_turns)
        return left > 0 and (could_decide or self.cost(task) <= left)

    def _shortest_run_on(self, task: CaseComparison) -> float:
        return _SHORTEST_RUN_ON * self.cost(task)

    def _run_on_share(self, task: CaseComparison, share: float) -> float:
        return max(share * self._case_budget, self._shortest_run_on(task))

    def _has_had_its_part(self, task: CaseComparison) -> bool:
        return task.seconds + self.cost(task) > self._own_part

    # What the user is told.

    def _forecast(self) -> None:
        """Says as early as it can be known that the budget will be passed, or is too small."""
        short = [task for task in self.open if self._needs[task].rounds]
        needed = self.seconds + sum(self._needs[task].rounds * self.cost(task) for task in short)
        if not short and self.seconds <= self._budget.limit:
            return
        if short and needed - max(map(self.cost, short)) >= self._budget.limit:
            enough = min_rounds_for_sign_test(self._policy.alpha)  # for a regression too
            rounds = {
                task: max(enough - _samples(task), self._needs[task].rounds) for task in short
            }
            more = sum(count * self.cost(task) for task, count in rounds.items())
            self._budget.falls_short(self.seconds + more, "a verdict")
            needed = self.seconds + sum(self.cost(t) for t in short if self._needs[t].first)
        self._budget.expect(needed)

    def _outlook(self, task: CaseComparison) -> tuple[str, float | None]:
        """The estimate that matters most, and the seconds that the case is likely to need still."""
        assessments = [
            item
            for pair in task.pairs.values()
            for item in judge(pair, task.rounds, self._policy)
            if item.result.change is not None and (item.result.speed or item.result.gate)
        ]
        if not assessments:
            return "", None
        result = max(
            assessments,
            key=lambda item: (item.result.fails(), item.result.is_alarming, item.result.speed),
        ).result
        words = (
            result.metric,
            format_change(result.change),
            format_interval(result.low, result.high),
        )
        needs, more = self._needs[task], 0.0
        if needs.undecided:
            settling = (i.result.seconds_to_settle or 0 for i in assessments if i.undecided)
            more = max([needs.rounds * self.cost(task), *settling])
        if needs.run_on and (more or not needs.undecided):
            more += self._shortest_run_on(task)
        return " ".join(filter(None, words)), more or None

    def _activity(self, task: CaseComparison, doing: str) -> Activity:
        cases, (estimate, more) = len(self.tasks), self._outlooks.get(task, ("", None))
        return Activity(
            f"{task.name}, {doing}",
            cases,
            cases - len(self.open),
            self.seconds,
            self._budget.target,
            estimate,
            more,
        )

    def _unseen_notes(self) -> list[str]:
        """On the cases that would have run on, had the budget lasted."""
        tasks = [
            task
            for task in self.open
            if task.must_run_on and not self._policy.rival and task.later is None
        ]
        unseen = [
            f"{task.name} after step {max(run.last_step or 0 for run in task.runs[task.heads[0]])}"
            for task in tasks
        ]
        if not unseen:
            return []
        more = sum(
            self._shortest_run_on(task) + self._needs[task].rounds * self.cost(task)
            for task in tasks
        )
        return [
            f"the budget left no room to run on, so these steps are unseen: {first_few(unseen)}; "
            f"{self._budget.advice(self.seconds + more)} or more goes further"
        ]

    def _results(self, task: CaseComparison, head: Variant) -> list[Result]:
        assessments = judge(task.pairs[head], task.rounds, self._policy)
        results, why = [assessment.result for assessment in assessments], self.abandoned.get(task)
        if any(run.status != "ok" for run in task.runs[head]):
            return results
        if why is None:
            if task.measure_to and not counted(task.rounds):
                results = self._before_running_on(task, head)
            results = [_with_time_to_run_on(result, task) for result in results]
            if task.must_check_sharing:
                results = [_unchecked(result) if result.speed else result for result in results]
            return _with_trouble(results, task.rounds[-1].trouble)
        # Too few rounds for an interval, or for a regression to be more than luck.
        if not results or task.starting or any(item.needs_confirmation for item in assessments):
            cause = not_measured(why)
            return [Result(head.case.name, STEP_TIME, "failed", "s", "lower", cause=cause)]
        first, *rest = results
        warning = f"it had no more rounds, since {why}"
        return [replace(first, warnings=(warning, *first.warnings)), *rest]

    def _before_running_on(self, task: CaseComparison, head: Variant) -> list[Result]:
        """Where later steps looked worse, and the budget held no round to measure them again."""
        ran_on = next(index for index, round in enumerate(task.rounds) if round.ran_on)
        earlier = judge(task.pairs[head], task.rounds[:ran_on], self._policy)
        results, later = [item.result for item in earlier], (task.later or {}).get(head)
        if not (later and later.metric):
            return results
        known = next((result for result in results if result.metric == later.metric), None)
        rounds = min_rounds_for_sign_test(self._policy.alpha)
        doubt = Result(
            head.case.name,
            later.metric,
            "inconclusive",
            better=known.better if known else "lower",
            change=later.change,
            tolerance=known.tolerance if known else None,
            rounds=1,
            speed=bool(known and known.speed),
            cause=f"one round ran on to step {later.last_step} and looked worse, "
            "and the budget left no room to measure that again",
            seconds_to_settle=rounds * task.rounds[ran_on].seconds,
        )
        return [doubt, *(result for result in results if result is not known)]


def _samples(task: CaseComparison) -> int:
    """Its rounds of the kind that its speed is judged by."""
    in_turns = task.has_turns or task.interleaving.plan
    rounds = (round for round in counted(task.rounds) if not round.ran_on)
    return sum(round.schedule == "turns" or not in_turns for round in rounds)


def _run_on_part(task: CaseComparison, is_undecided: bool) -> float:
    plan = task.interleaving.plan
    return _SMALL_RUN_ON_SHARE if is_undecided or (plan and plan.by_hooks) else _RUN_ON_SHARE


def _with_time_to_run_on(result: Result, task: CaseComparison) -> Result:
    """Under a larger budget, a round that ran on until its time was up would take longer too."""
    ran_on = next((round for round in task.rounds if round.ran_on), None)
    if not (result.seconds_to_settle and ran_on and any(run.stop for run in ran_on.runs)):
        return result
    own_rounds = task.seconds - ran_on.seconds + result.seconds_to_settle
    whole = own_rounds / (1 - _run_on_part(task, is_undecided=not task.measure_to))
    return replace(result, seconds_to_settle=max(result.seconds_to_settle, whole - task.seconds))


def _unchecked(speed: Result) -> Result:
    """It was measured on a shared CPU, and the budget held no rounds to check that."""
    cause = "the sides shared a CPU, and the budget left no room to check the change without that"
    if speed.verdict in ("regression", "improvement"):
        return replace(speed, verdict="inconclusive", cause=cause)
    return speed


def _with_trouble(results: list[Result], trouble: str | None) -> list[Result]:
    """Where the last round went wrong in turns, and the budget held none to try it alone."""
    if not (results and trouble):
        return results
    first, *rest = results
    caveat = f"its last round went wrong, and the budget left no room to find out why: {trouble}"
    first = replace(first, warnings=(*first.warnings, caveat), caveats=(*first.caveats, caveat))
    return [first, *rest]


def _fallback_notes(tasks: Sequence[CaseComparison]) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for task in tasks:
        if task.interleaving.reason:
            reasons.setdefault(task.interleaving.reason, []).append(task.name)
    return [
        f"{cases[0] if len(cases) == 1 else f'{len(cases)} cases'} took alternated launches, "
        f"not turns: {reason}"
        for reason, cases in reasons.items()
    ]


def _steadying_notes(tasks: Sequence[CaseComparison]) -> list[str]:
    runs = (run for task in tasks if task.interleaving.plan for run in task.runs[task.heads[0]])
    controls = ", ".join(dict.fromkeys(control for run in runs for control in run.steadying))
    return [f"steadied under turns: {controls}; --no-steady turns this off"] if controls else []


def _run_on_notes(tasks: Sequence[CaseComparison], worse: bool) -> list[str]:
    """On the heads whose later steps looked worse, or on the others."""
    notes = [
        _run_on_note(task, head)
        for task in tasks
        for head, later in (task.later or {}).items()
        if bool(later.metric) == worse
    ]
    more = [f"{len(notes) - _MAX_NOTES} more cases ran on"] if len(notes) > _MAX_NOTES else []
    return notes[:_MAX_NOTES] + more


def _run_on_note(task: CaseComparison, head: Variant) -> str:
    assert task.later
    later, steps = task.later[head], task.measure_to if task.attempts else None
    ended = all(run.stop is None for run in task.runs[head] if run.ran_on)
    note = (
        f"{head.case.name} was stopped once steady, so one round ran on to step {later.last_step}"
    )
    note += ", its end" if ended else ""
    if later.metric:
        note += f"; its {later.metric} was {format_change(later.change)} up to there"
        return note + (f", so new rounds measured up to step {steps}" if steps else "")
    if later.unseen is not None:
        note += f"; it showed no slowdown beyond {later.unseen:.0%}"
    return note + ("" if ended else "; a larger --budget goes further")

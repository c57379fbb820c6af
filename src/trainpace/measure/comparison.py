"""One case measured on two or more sides, a round at a time.

Where hooks fire, the first round goes over to turns by itself. Elsewhere it is ordinary launches,
one after the other, and the later ones are interleaved if it shows that to be sound. All that is
known about the case is worked out from its rounds.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainpace.execute.job import Executor, Job
from trainpace.measure.interleaving import Interleaving
from trainpace.measure.task import OpenRound, Recorder, RoundRequest, Task, Variant
from trainpace.model.errors import TrainpaceError
from trainpace.model.metric import STEP_TIME, WALL_STEP_TIME
from trainpace.model.round import JobTraits, Round, TurnRound, counted
from trainpace.model.run import HOOKS_ALONE, Run, Schedule, StepScale
from trainpace.stats.interleaving import have_like_steps, needs_ordinary_round
from trainpace.stats.interval import MIN_LAUNCHES
from trainpace.stats.judge import Assessment, Policy, judge
from trainpace.stats.later_steps import LaterSteps, check_later_steps
from trainpace.stats.samples import Pair
from trainpace.stats.summary import steps_covered

# A base that has run before and now fails is flaky. Its round is dropped, up to this many times.
_MAX_BASE_FAILURES = 3
# The base's launches that say how long its pauses are; more would only repeat them.
_RECENT_LAUNCHES = 4


@dataclass(frozen=True)
class Matchup:
    """The variants of one case that are to be compared. A new case has no base."""

    base: Variant | None
    heads: Sequence[Variant]
    past: Sequence[Run] = ()  # stored runs of the case, which know more about its loss's noise
    commands_given: bool = False  # so a command that does not exist is the user's slip
    past_rounds: Sequence[Round] = ()  # stored ones, which know about a launch's luck

    @property
    def variants(self) -> list[Variant]:
        return [*filter(None, [self.base]), *self.heads]

    @property
    def same_devices(self) -> bool:
        return all(self.pair(head).same_devices for head in self.heads)

    def pair(self, head: Variant) -> Pair:
        if self.base is None:
            return Pair(head.case, None, None, head.side, self.past)
        base = self.base
        return Pair(head.case, base.case, base.side, head.side, self.past, self.past_rounds)


class CaseComparison(Task):
    """A matchup, the rounds that it has had, and what they show about each head."""

    def __init__(
        self,
        matchup: Matchup,
        interleaving: Interleaving,
        policy: Policy | None,
        chance: random.Random,
    ) -> None:
        """Without a `policy`, nothing is judged. `chance` orders the sides."""
        super().__init__(matchup.heads[0].case.name, matchup.variants)
        self.matchup, self.base, self.heads = matchup, matchup.base, matchup.heads
        self.pairs = {head: matchup.pair(head) for head in self.heads}
        self.interleaving, self._policy, self._chance = interleaving, policy, chance
        self.assessments: dict[Variant, list[Assessment]] = {}
        self.later: dict[Variant, LaterSteps] | None = None  # once a round has run on
        self.attempts = 0  # rounds since measuring began, or began again
        self._samples: dict[Schedule, list[Round]] = {"launches": [], "turns": []}
        self._steady_at: int | None = None  # where the first launch that was steady was stopped
        # These change only if the sides' steps turn out not to be alike.
        self._hooks = True
        self._scale: StepScale | None = None

    def run_round(self, executor: Executor, request: RoundRequest, recorder: Recorder) -> Round:
        if request.run_on_seconds is not None:
            return self._run_on(executor, request, recorder)
        if self.base and self.must_check_sharing:
            request.announce("checking on separate turns")
            current = OpenRound(self, request, recorder)
            jobs = {variant: variant.job(request.seed) for variant in self._order("turns")}
            worsenings = self._decided_speeds()
            return self.interleaving.check_sharing(executor, jobs, self.base, worsenings, current)
        if self._turns_are_next():
            current = OpenRound(self, request, recorder)
            jobs = {variant: variant.job(request.seed) for variant in self._order("turns")}
            return self.interleaving.run_round(executor, jobs, request, current)
        if self._had_trouble:  # it may be the sharing or the code: the same seed, alone, tells
            request = replace(request, seed=self.rounds[-1].seed or request.seed)
        current, variants = OpenRound(self, request, recorder), self._order("launches")
        if self._may_open(executor, variants):
            return self._open(executor, variants, request, current)
        return self._run_in_sequence(executor, variants, request, current, {})

    def add(self, round: Round) -> None:
        super().add(round)
        self.attempts = 0 if round.discards == "all" else self.attempts + 1
        samples = [round for round in counted(self.rounds) if not round.ran_on]
        for schedule in self._samples:
            self._samples[schedule] = [round for round in samples if round.schedule == schedule]
        if not (round.ran_on or round.discards):
            self._steady_at = self._steady_at or _steady_step(round.runs)

    def judge(self) -> None:
        self.assessments = {}
        if self._policy and any(self._samples.values()):
            for head, pair in self.pairs.items():
                self.assessments[head] = judge(pair, self.rounds, self._policy, explain=False)

    def stop_interleaving(self, reason: str) -> None:
        self.interleaving.give_up(reason)
        self.judge()

    @property
    def can_continue(self) -> bool:
        """False once another round could show nothing more."""
        heads = self._working_heads()
        if not (heads and self.attempts and any(self.runs.values())):
            return bool(heads)
        base_runs = self.runs[self.base] if self.base else []
        failures = sum(run.status != "ok" for run in base_runs)
        if failures == len(base_runs):
            # Nothing to compare with, but a limit still deserves an interval.
            return any(rule.limits for head in heads for rule in head.case.metrics.values())
        return failures < _MAX_BASE_FAILURES

    @property
    def starting(self) -> bool:
        """It has not yet had the rounds that a verdict needs, which for a large change are few."""
        rounds = self._samples["turns" if self.interleaving.plan else "launches"]
        is_early = len(rounds) < MIN_LAUNCHES and (len(rounds) < 2 or self._passing_heads())
        return bool(is_early or self._had_trouble) and self.can_continue

    @property
    def has_turns(self) -> bool:
        return bool(self._samples["turns"])

    @property
    def must_run_on(self) -> bool:
        """Its script was stopped for being steady, and a head would pass on those steps alone."""
        if self._steady_at is None or self.later is not None:
            return False
        return self.base in self._working() and bool(self._passing_heads())

    @property
    def must_check_sharing(self) -> bool:
        """A speed was decided on a shared CPU, by a change that sharing may have made."""
        return self.interleaving.doubts(self._decided_speeds())

    def _decided_speeds(self) -> dict[Variant, float]:
        """The worsening of each head whose turns have shown one, or a gain."""
        return {
            head: item.result.worsening
            for head in self._working_heads()
            for item in self.assessments.get(head, [])
            if item.result.speed and item.result.schedule == "turns" and not item.undecided
        }

    @property
    def measure_to(self) -> int | None:
        """The last step of a launch, once later steps looked worse."""
        if not any(round.ran_on and round.discards == "all" for round in self.rounds):
            return None
        return max(later.measure_to or 0 for later in (self.later or {}).values())

    @property
    def _had_trouble(self) -> bool:
        return bool(self.rounds and self.rounds[-1].trouble)

    def _working_heads(self) -> list[Variant]:
        return [h for h in self.heads if not self.runs[h] or self.runs[h][-1].status == "ok"]

    def _working(self) -> list[Variant]:
        base = self.base
        has_base = base and (not self.runs[base] or self.runs[base][0].status == "ok")
        return [*([base] if base and has_base else []), *self._working_heads()]

    def _passing_heads(self) -> list[Variant]:
        return [
            head
            for head in self._working_heads()
            if not any(assessment.result.fails() for assessment in self.assessments.get(head, []))
        ]

    def _turns_are_next(self) -> bool:
        """Memory and the cross-check need ordinary rounds; where both kinds do, they alternate."""
        if not self.interleaving.plan or len(self._working()) < 2:
            return False
        if self.starting:
            return True
        assessments = [item for items in self.assessments.values() for item in items]
        speeds = [item for item in assessments if item.result.speed and item.undecided]
        if speeds and all(item.looks_worse for item in speeds):
            return True
        wanted = {item.result.schedule for item in assessments if item.needs_confirmation}
        wanted = wanted or {item.result.schedule for item in assessments if item.undecided}
        return "launches" not in wanted or ("turns" in wanted and self.attempts % 2 == 0)

    def _order(self, schedule: Schedule) -> list[Variant]:
        """A random order, then its reverse, so that each side is as often early as late."""
        working, rounds = self._working(), self._samples[schedule]
        if len(rounds) % 2:
            by_side = {variant.side: variant for variant in working}
            return [by_side[run.side] for run in reversed(rounds[-1].runs) if run.side in by_side]
        # Only the base can show whether a long wait at the end of a duration is a hang.
        if not self.attempts and self.base and self.base.case.duration:
            return working
        return self._chance.sample(working, len(working))

    def _may_open(self, executor: Executor, variants: Sequence[Variant]) -> bool:
        """Whether the first round may try to take turns."""
        return (
            not self.attempts
            and self.interleaving.is_possible
            and self._hooks
            and self.base in variants
            and len(variants) > 1
            and all(v.case.hooks and not v.build_failure for v in variants)
            and not any(needs_ordinary_round(variant.case) for variant in variants)
            and executor.why_no_turns() is None
        )

    def _open(
        self,
        executor: Executor,
        variants: Sequence[Variant],
        request: RoundRequest,
        current: OpenRound,
    ) -> Round:
        """If a side goes on as an ordinary launch, the others have theirs after it."""
        jobs = {variant: self._job(variant, request, current) for variant in variants}
        round, turns = self.interleaving.open(executor, jobs, request, current)
        if round:
            return round
        assert turns.alone
        run, traits = turns.alone
        index = [variant.side for variant in variants].index(run.side)
        current.add(variants[index], run)
        for variant in variants[:index]:
            variant.checkout.reset()
        seen = {run.side: traits} if traits and run.value(STEP_TIME) else {}
        others = [*variants[:index], *variants[index + 1 :]]
        round = self._run_in_sequence(executor, others, request, current, seen)
        return replace(round, seconds=round.seconds + max(turns.seconds - run.seconds, 0.0))

    def _run_in_sequence(
        self,
        executor: Executor,
        variants: Sequence[Variant],
        request: RoundRequest,
        current: OpenRound,
        traits: dict[str, JobTraits],
    ) -> Round:
        """Ordinary launches, which are also watched for as long as turns are possible."""
        for variant in variants:
            request.announce(variant.side)
            if variant.build_failure:
                run = variant.build_failure
            elif self.interleaving.is_possible:
                run, seen = executor.observe(self._job(variant, request, current))
                if seen and run.value(STEP_TIME):
                    traits[variant.side] = seen
            else:
                run = executor.launch(self._job(variant, request, current))
            current.add(variant, run)
        round = replace(current.close(), traits=traits)
        if any(self._samples.values()):
            return round
        self._refuse_missing_commands(round.runs)
        ran = [variant for variant, run in current.runs.items() if run.status == "ok"]
        if self._chooses_other_steps([current.runs[variant] for variant in ran]):
            return replace(round, discards="all")
        if self.interleaving.is_possible and self.base in ran and len(ran) > 1:
            self.interleaving.decide(round, ran, executor.why_no_turns())
        return round

    def _chooses_other_steps(self, runs: Sequence[Run]) -> bool:
        """Where the sides' steps are not alike, choose ones that all can show. True if it has."""
        if have_like_steps(runs) or not self._hooks or self._scale:
            return False
        if all(run.hooked for run in runs):
            self._scale = StepScale(restepped=True)
        elif all(run.format != HOOKS_ALONE for run in runs):
            self._hooks = False
        return bool(self._scale) or not self._hooks

    def _run_on(self, executor: Executor, request: RoundRequest, recorder: Recorder) -> Round:
        """One round past the stop. If the later steps look worse, measuring begins again."""
        assert self.base
        heads, current = self._passing_heads(), OpenRound(self, request, recorder)
        turns = self._run_on_in_turns(executor, [self.base, *heads], request, current)
        if not current.runs:  # after trouble in turns, this shows whether the code is to blame
            self._run_on_in_sequence(executor, [self.base, *heads], request, current)
        round = current.close()
        if turns and turns.runs:
            round = replace(round, schedule="turns")
        elif turns:
            round = replace(round, seconds=round.seconds + turns.seconds)
        self.later = {}
        for head in heads:
            results = [assessment.result for assessment in self.assessments[head]]
            if later := check_later_steps(self.pairs[head], [*self.rounds, round], results):
                self.later[head] = later
        looks_worse = any(later.measure_to for later in self.later.values())
        all_work = all(current.runs_so_far(head)[-1].status == "ok" for head in self.heads)
        if not (looks_worse and all_work):  # with a head that failed, the report fails already
            return round
        self.interleaving.start_again()
        return replace(round, discards="all")

    def _run_on_in_turns(
        self,
        executor: Executor,
        variants: Sequence[Variant],
        request: RoundRequest,
        current: OpenRound,
    ) -> TurnRound | None:
        if not (self.interleaving.plan and self.interleaving.plan.by_hooks):
            return None
        request.announce("running on")
        seconds = request.run_on_seconds or 0.0
        jobs = {variant: variant.job(request.seed) for variant in variants}
        turns = self.interleaving.run_on(executor, jobs, seconds)
        for variant, run in zip(variants, turns.runs, strict=False):
            current.add(variant, replace(run, ran_on=True))
        for variant in () if turns.runs else variants:
            variant.checkout.reset()
        return turns

    def _run_on_in_sequence(
        self,
        executor: Executor,
        variants: Sequence[Variant],
        request: RoundRequest,
        current: OpenRound,
    ) -> None:
        """The base comes first. What it leaves of its share goes to the heads."""
        seconds = request.run_on_seconds or 0.0
        for variant in variants:
            request.announce(f"{variant.side}, running on")
            left = seconds - sum(run.seconds for run in current.runs.values())
            share = max(left / (len(variants) - len(current.runs)), seconds / len(variants))
            job = self._job(variant, request, current)
            job = _running_on(job, share, current.runs.get(variants[0]))
            current.add(variant, replace(executor.launch(job), ran_on=True))

    def _job(self, variant: Variant, request: RoundRequest, current: OpenRound) -> Job:
        """It stops where earlier launches did, and knows how the base has fared."""
        case = replace(variant.case, hooks=variant.case.hooks and self._hooks)
        job = replace(
            variant.job(request.seed),
            case=replace(case, steps=self.measure_to or case.steps),
            steady_at=self._steady_at or _steady_step(list(current.runs.values())),
            seconds=request.seconds and request.seconds / len(self.variants),
            scale=self._scale,
        )
        return _with_base_progress(job, current.runs_so_far(self.base)) if self.base else job

    def _refuse_missing_commands(self, runs: Sequence[Run]) -> None:
        missing = [run for run in runs if run.failure == "command_missing"]
        if missing and (self.matchup.commands_given or len(missing) == len(runs)):
            raise TrainpaceError(f"{missing[0].source}: {missing[0].cause}")


def _steady_step(runs: Sequence[Run]) -> int | None:
    return next((run.last_step for run in runs if run.stop == "steady"), None)


def _with_base_progress(job: Job, base: Sequence[Run]) -> Job:
    """The job, knowing how far the base has got and its longest wait on the way."""
    runs = [run for run in base[-_RECENT_LAUNCHES:] if run.schedule == "launches" and run.last_step]
    clocks = (run.metrics.get(WALL_STEP_TIME) or run.metrics.get(STEP_TIME) for run in runs)
    gaps = [
        float((clock.values * steps_covered(clock)).max())
        for clock in clocks
        if clock and clock.origin == "clock"
    ]
    reached = max((run.last_step or 0 for run in runs), default=None)
    return replace(job, base_step=reached, base_gap=max(gaps, default=0.0))


def _running_on(job: Job, seconds: float, base: Run | None) -> Job:
    """The job, going on for about `seconds`. A head goes no further than the `base` could."""
    duration, steps = seconds, None
    if base and base.last_step and (base.stop or base.status != "ok"):
        steps = max(base.last_step - (base.status != "ok"), 1)
    case = replace(job.case, steps=steps, duration=duration, timeout=job.case.timeout + duration)
    return replace(job, case=case)

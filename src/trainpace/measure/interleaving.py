"""Rounds in turns: whether a case can have them, and the check that pausing did not bias them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainpace.execute.job import Executor, Job
from trainpace.measure.task import OpenRound, RoundRequest, Variant
from trainpace.model.metric import STARTUP_TIME, STEP_TIME, THROUGHPUT
from trainpace.model.round import (
    NO_LAST_STEP,
    Round,
    ScheduleChoice,
    StepBreakdown,
    TurnPlan,
    TurnRequest,
    TurnRound,
)
from trainpace.model.run import Run, StepScale
from trainpace.stats import interleaving
from trainpace.stats.gates import SAME_WORK
from trainpace.stats.interleaving import PilotRun
from trainpace.stats.summary import throughput_of
from trainpace.stats.turn_times import has_same_sign, sharing_could_explain


class Interleaving:
    """The plan for one case's turns, which is lengthened or given up if pausing changes a side's
    speed. It is made from a pilot of each side: the opening of the first round where hooks fire,
    and else a whole ordinary launch."""

    def __init__(self, choice: ScheduleChoice, steady: bool, obstacle: str | None = None) -> None:
        """`obstacle` rules turns out from the start."""
        self._insist, self._steady = choice == "turns", steady
        self.reason = None if choice == "launches" else obstacle  # why there are no turns
        self.is_possible = choice != "launches" and obstacle is None
        self.start_again()

    def start_again(self) -> None:
        """Wait for a new pilot. What has ruled turns out still does."""
        self.plan: TurnPlan | None = None
        self.was_lengthened = False
        self._pilots: dict[Variant, PilotRun] = {}
        self._scales: dict[Variant, StepScale] = {}
        self._paused: dict[Variant, list[StepBreakdown]] = {}  # under the present plan
        self._unpaused: dict[Variant, tuple[StepBreakdown, ...]] = {}  # empty after trouble
        self._unshared: dict[Variant, list[float]] = {}  # a head's changes with no CPU shared

    def open(
        self,
        executor: Executor,
        jobs: dict[Variant, Job],
        request: RoundRequest,
        current: OpenRound,
    ) -> tuple[Round | None, TurnRound]:
        """The first round, with no pilot before it. There is none if a job went on alone."""
        request.announce("starting")
        asked = TurnRequest(self._steady, self._insist, request.seconds)
        turns = executor.open_turns(list(jobs.values()), asked)
        if turns.alone:
            return None, turns
        if turns.trouble:  # whole launches show better what the sides can do
            return self._set_aside(list(jobs), turns, current), turns
        if turns.plan:
            self.plan = turns.plan
            self._scales = dict(zip(jobs, turns.plan.scales, strict=True))
            for variant, opening in zip(jobs, turns.openings, strict=True):
                self._pilots[variant] = PilotRun(variant.case, *opening)
        self._unpaused = {v: (pace,) for v, pace in zip(jobs, turns.unpaused, strict=False)}
        traits = {variant.side: pilot.traits for variant, pilot in self._pilots.items()}
        round = self._checked(executor, list(jobs), turns, request, current)
        return replace(round, traits=traits), turns

    def decide(self, pilot: Round, variants: Sequence[Variant], obstacle: str | None) -> None:
        """`obstacle` is the executor's own reason against turns, if it has one."""
        runs = interleaving.pilot_runs(pilot, {variant.side: variant.case for variant in variants})
        for variant in variants:
            run = pilot.runs_of(variant.side)[0]
            obstacle = obstacle or interleaving.why_ranks_cannot_pause(variant.case, run)
        if obstacle or len(runs) < len(variants):
            return self.give_up(
                obstacle or "its steps come too fast, too few or too buffered to time"
            )
        self._pilots = {variant: runs[variant.side] for variant in variants}
        sides = list(self._pilots.values())
        if reason := interleaving.why_cannot_interleave(sides, self._insist):
            return self.give_up(reason)
        plan = interleaving.plan_turns(sides, self._steady)
        self._scales = dict(zip(variants, plan.scales, strict=False))
        return self._adopt(plan)

    def give_up(self, reason: str) -> None:
        self.plan, self.reason, self.is_possible = None, reason, False

    def run_round(
        self,
        executor: Executor,
        jobs: dict[Variant, Job],
        request: RoundRequest,
        current: OpenRound,
    ) -> Round:
        request.announce("taking turns")
        turns = executor.take_turns(list(jobs.values()), self._plan_for(list(jobs)))
        self.plan = turns.plan or self.plan
        return self._checked(executor, list(jobs), turns, request, current)

    def doubts(self, worsenings: Mapping[Variant, float]) -> bool:
        """Whether a head's change was measured on a shared CPU, and has yet to show without."""
        return None in self._signs(worsenings)

    def check_sharing(
        self,
        executor: Executor,
        jobs: dict[Variant, Job],
        base: Variant,
        worsenings: Mapping[Variant, float],
        current: OpenRound,
    ) -> Round:
        """A round on separate turns, which is no sample. If such rounds show a change the other
        way, the shared ones are discarded, and no later round shares."""
        assert self.plan
        plan = replace(_unshared(self._plan_for(list(jobs))), samples_memory=False)
        turns = executor.take_turns(list(jobs.values()), plan)
        times = {v: run.value(STEP_TIME) for v, run in zip(jobs, turns.runs, strict=False)}
        for head in worsenings:
            before, after = times.get(base), times.get(head)
            self._unshared.setdefault(head, []).append(after - before if before and after else 0.0)
        round = self._set_aside(list(jobs), turns, current)
        if turns.trouble:
            self.give_up(turns.trouble)
        elif False in self._signs(worsenings):
            self._adopt(_unshared(self.plan))
        else:
            return replace(round, discards=None)
        return round

    def _signs(self, worsenings: Mapping[Variant, float]) -> list[bool | None]:
        return [
            has_same_sign(worsening, self._unshared.get(head, ()))
            for head, worsening in worsenings.items()
            if self.plan and self.plan.shares_cpu and sharing_could_explain(worsening)
        ]

    def run_on(self, executor: Executor, jobs: dict[Variant, Job], seconds: float) -> TurnRound:
        """Turns by hooks that go on past the plan's last step, for about that long in all."""
        starts = (self._pilots[variant].run.value(STARTUP_TIME) or 0.0 for variant in jobs)
        left = max(seconds - max(starts), 0.0)
        plan = replace(self._plan_for(list(jobs)), last_step=NO_LAST_STEP, seconds=left)
        turns = executor.take_turns(list(jobs.values()), plan)
        runs = map(self._with_throughput, jobs, turns.runs)
        return replace(turns, runs=tuple(runs))

    def profile(
        self, executor: Executor, jobs: dict[Variant, Job], first_step: int, last_step: int
    ) -> TurnRound:
        """Turns by hooks of jobs that are profiled. On a shared CPU each would sample the other's
        slices too."""
        plan = replace(
            _unshared(self._plan_for(list(jobs))),
            first_step=first_step,
            last_step=last_step,
            seconds=None,
            samples_memory=False,
        )
        return executor.take_turns(list(jobs.values()), plan)

    def _checked(
        self,
        executor: Executor,
        variants: Sequence[Variant],
        turns: TurnRound,
        request: RoundRequest,
        current: OpenRound,
    ) -> Round:
        """A round that proves unsound has no runs, and discards the turns before it."""
        seconds, is_sound = turns.seconds, bool(turns.runs)
        if turns.trouble:
            self.give_up(turns.trouble)
        if self.plan and self.plan.by_hooks and turns.runs:  # all later rounds end where it did
            last_step = min(int(run.metrics[STEP_TIME].steps[-1]) for run in turns.runs)
            self.plan = replace(self.plan, last_step=last_step, seconds=None)
        for variant, pace in zip(variants, turns.paces, strict=False):
            self._paused.setdefault(variant, []).append(pace)
            # The pilot was not steadied, and was one launch. So before turns are blamed for a
            # difference from it, a launch that is steadied and not paused is tried.
            if self._bias(variant) is not None and variant not in self._unpaused:
                seconds += self._run_unpaused(executor, variant, request)
            if (bias := self._bias(variant)) is not None:
                self._lengthen(f"pausing changed the step time of {variant.side} by {bias:+.0%}")
                is_sound = False
                break
        if is_sound:
            for variant, run in zip(variants, turns.runs, strict=True):
                current.add(variant, self._with_throughput(variant, run))
            return replace(current.close(), schedule="turns", seconds=seconds)
        return self._set_aside(variants, replace(turns, seconds=seconds), current)

    def _set_aside(
        self, variants: Sequence[Variant], turns: TurnRound, current: OpenRound
    ) -> Round:
        for variant in variants:
            variant.checkout.reset()
        round = replace(current.close(), schedule="turns", seconds=turns.seconds)
        return replace(round, discards="turns", trouble=turns.trouble)

    def _plan_for(self, variants: Sequence[Variant]) -> TurnPlan:
        assert self.plan
        trainers = tuple(self._pilots[variant].traits.trainer for variant in variants)
        scales = tuple(self._scales[variant] for variant in variants if self.plan.by_hooks)
        return replace(self.plan, trainers=trainers, scales=scales)

    def _run_unpaused(self, executor: Executor, variant: Variant, request: RoundRequest) -> float:
        """Gives the seconds that it took."""
        request.announce(f"{variant.side}, unpaused")
        variant.checkout.reset()
        plan = interleaving.unpaused(self._plan_for([variant]))
        alone = executor.take_turns([variant.job(request.seed)], plan)
        self._unpaused[variant] = alone.paces
        return alone.seconds

    def _bias(self, variant: Variant) -> float | None:
        """How far pausing moved the step time; None if it agrees with a launch without pauses."""
        traits = self._pilots[variant].traits
        biases = [
            interleaving.disagreement(pace, self._paused[variant], traits)
            for pace in (traits.pace, *self._unpaused.get(variant, ()))
        ]
        return None if None in biases else biases[-1]

    def _lengthen(self, why: str) -> None:
        assert self.plan
        self.was_lengthened = True
        longer = interleaving.lengthened(self.plan)
        self._adopt(longer, f"{why}, and longer turns do not fit in a launch")

    def _adopt(self, plan: TurnPlan, otherwise: str | None = None) -> None:
        self.plan, self._paused = plan, {}
        if reason := interleaving.why_turns_do_not_fit(plan, list(self._pilots.values())):
            self.give_up(otherwise or reason)

    def _with_throughput(self, variant: Variant, run: Run) -> Run:
        """The script's own rate includes the pauses. The pilot's work per step does not."""
        pilot = self._pilots[variant]
        work = pilot.work_per_step
        if work is None or (run.hooked and not pilot.prints_rate):
            return run
        # The noise of one launch must not become a difference that every round repeats.
        works = filter(None, (pilot.work_per_step for pilot in self._pilots.values()))
        work = next(other for other in works if abs(other / work - 1) <= SAME_WORK)
        printed = pilot.run.metrics[THROUGHPUT]
        rate = replace(
            throughput_of(run.metrics[STEP_TIME], work), unit=printed.unit, scope=printed.scope
        )
        return replace(run, metrics={**run.metrics, THROUGHPUT: rate})


def _unshared(plan: TurnPlan) -> TurnPlan:
    """Turns on a shared CPU are long, which the sides' alternating makes harmless."""
    return replace(plan, shares_cpu=False, records=1 if plan.shares_cpu else plan.records)

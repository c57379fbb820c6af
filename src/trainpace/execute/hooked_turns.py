"""Taking turns by hooks: all sides are alive, and each waits at the end of a step for its turn.

A case's first round needs no launch before it. Each side starts alone and runs unpaused for a
moment, its opening, which shows whether and how the sides can take turns.
"""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainpace.execute import host
from trainpace.execute.gpu import Gpus
from trainpace.execute.hooked_side import HookedSide, take_turn, wait_for
from trainpace.execute.job import Job
from trainpace.execute.outcome import make_run, refuse_full_disk
from trainpace.execute.running import LocalJob
from trainpace.execute.steadying import NoiseControls
from trainpace.execute.traits import TraitSampler
from trainpace.execute.turns import Trouble, next_target
from trainpace.model.metric import HOST_MEMORY, THROUGHPUT
from trainpace.model.round import (
    LONGEST_PAUSE,
    JobTraits,
    Steadying,
    StepBreakdown,
    TurnPlan,
    TurnRequest,
    TurnRound,
)
from trainpace.model.run import Run, Series, StepScale, Stop
from trainpace.stats.interleaving import (
    MIN_TURNS,
    PilotRun,
    disagreement,
    may_go_over_to_turns,
    plan_from_openings,
)
from trainpace.stats.summary import find_warmup
from trainpace.stats.turn_times import (
    TimedSide,
    decide_sharing,
    step_breakdown,
    timed_runs,
)

_HUGE_PAGES = "huge pages asked for"
_SHARED_CPU = "one CPU shared by the sides, each timed without the others' slices"
# All of these are choices.
_OPENING_SECONDS = 0.8  # of steady steps,
_OPENING_RECORDS = 6  # and no fewer than these
_LOOK_EVERY = 0.075  # seconds between two looks at an opening
_OUT_OF_STEP = 0.1  # of their updates, by which ranks that count alike never differ
_AFTER_STEADYING = 2  # records in which the heap grows and threads move, which are not timed
_LONGEST_CATCHING_UP = 0.5  # of the turns' time, for the slower side to reach the other's step
_UNPAUSED_SECONDS = 1.5
_UNPAUSED_PARTS = 6  # whose spread gives its error
_AWAKE = 0.05  # seconds for the watchdogs of a side that has long been paused
_SAMPLING_SHARE = 0.02  # of the turns' time, for sampling memory between them
_OUTLIVES = 1.25  # times the steps of a side that has ended, for which the others go on


class HookedRound:
    """One round. Turns go in the order of `jobs`. `check` may raise, to end it early."""

    def __init__(
        self, jobs: Sequence[Job], logs: Path, gpus: Gpus, check: Callable[[], None]
    ) -> None:
        self._jobs, self._logs, self._gpus, self._check = jobs, logs, gpus, check
        self._sides: list[HookedSide] = []
        self._stack = contextlib.ExitStack()
        self._began = time.perf_counter()

    def open(self, request: TurnRequest) -> TurnRound:
        """With no plan. See `Executor.open_turns`.

        It has no runs if the openings were no guide to the rest, and then no plan either; or if
        they left too few steps for turns.
        """
        return self._guarded(lambda: self._open(request))

    def follow(self, plan: TurnPlan) -> TurnRound:
        return self._guarded(lambda: self._follow(plan))

    def _guarded(self, play: Callable[[], TurnRound]) -> TurnRound:
        try:
            with self._stack:
                turns = play()
        except Trouble as trouble:
            turns = TurnRound(0.0, trouble=str(trouble))
        seconds = time.perf_counter() - self._began
        # Sides that started side by side have clocks that add up to more than the round took.
        share = seconds / (sum(run.seconds for run in turns.runs) or 1.0)
        runs = tuple(replace(run, seconds=run.seconds * share) for run in turns.runs)
        return replace(turns, seconds=seconds, runs=runs)

    def _open(self, request: TurnRequest) -> TurnRound:
        env = self._controls(Steadying(hash_seed=request.steady)).env
        openings: list[PilotRun] = []
        for job in self._jobs:
            side = self._start(job, env, keeps_sampling=True)
            sampler = TraitSampler(side.job, self._gpus, self._logs)
            opening = _Opening(side, sampler).watch()
            sides = len(self._jobs)
            if not (opening and may_go_over_to_turns([*openings, opening], sides, request.insist)):
                return self._go_on_alone(side, sampler)
            wait_for([side])
            if side.job.is_over:
                return self._go_on_alone(side, sampler)
            side.job.processes.stop_sampling()
            openings.append(opening)
        plan = plan_from_openings(openings, request)
        unplayed = TurnRound(0.0, plan=plan, openings=tuple((o.run, o.traits) for o in openings))
        for side, scale in zip(self._sides, plan.scales, strict=True):
            side.scale = scale
        front = max(side.step for side in self._sides)
        behind = (
            (front - side.step) * opening.traits.pace.step
            for side, opening in zip(self._sides, openings, strict=True)
        )
        if max(behind) > _LONGEST_CATCHING_UP * (plan.seconds or math.inf):
            return unplayed
        controls = self._controls(plan.steadying)
        plan, stop = self._play(plan, controls)
        unpaused = (
            self._run_unpaused(plan, openings) if stop == "steady" and self._sides[0].turns else ()
        )
        scales = [_confirmed_scale(*pair) for pair in zip(self._sides, openings, strict=True)]
        if None in scales and not any(side.job.has_failed for side in self._sides):
            return TurnRound(0.0)
        for side, confirmed in zip(self._sides, scales, strict=True):
            side.job.steps.keep_scale(confirmed or side.scale)
        turns = self._finish(plan, controls, stop, [opening.run for opening in openings])
        plan = replace(plan, scales=tuple(filter(None, scales)))
        return replace(turns, plan=plan, openings=unplayed.openings, unpaused=unpaused)

    def _run_unpaused(
        self, plan: TurnPlan, openings: Sequence[PilotRun]
    ) -> tuple[StepBreakdown, ...]:
        """An opening is brief, and not steadied. So where the turns disagree with one, each side
        runs on by itself for a while, which is a better reference and needs no further launch."""
        paces = [step_breakdown(side.turns, side.scale) for side in self._sides]
        pairs = zip(openings, paces, strict=True)
        if all(disagreement(o.traits.pace, [pace], o.traits) is None for o, pace in pairs):
            return ()
        record_seconds = max(pace.step for pace in paces) * plan.record_steps
        steps = math.ceil(_UNPAUSED_SECONDS / _UNPAUSED_PARTS / record_seconds) * plan.record_steps
        unpaused = []
        for side in self._sides:
            in_turns, side.turns = side.turns, []
            side.take_turn(side.step + max(steps, 2 * plan.settle * plan.record_steps), False)
            for _ in range(_UNPAUSED_PARTS):
                side.take_turn(side.step + steps, is_timed=True)
            parts, side.turns = side.turns, in_turns
            if not parts:
                return ()
            unpaused.append(step_breakdown(parts, side.scale))
        return tuple(unpaused)

    def _go_on_alone(self, side: HookedSide, sampler: TraitSampler) -> TurnRound:
        side.release()
        earlier, self._sides = self._sides[:-1], [side]
        for other in earlier:
            other.job.processes.close()
        run = side.job.watch(sampler.sample)
        if earlier and run.status != "ok":  # perhaps for the port or the memory that another had
            raise Trouble(f"{side.name} failed under turns ({run.cause})")
        return TurnRound(0.0, alone=(run, sampler.traits() if run.status == "ok" else None))

    def _follow(self, plan: TurnPlan) -> TurnRound:
        controls = self._controls(plan.steadying)
        for job, scale in zip(self._jobs, plan.scales, strict=True):
            side = self._start(replace(job, scale=scale), controls.env, keeps_sampling=False)
            side.heap = controls.heap_order
            side.allow(scale.updates_for(plan.first_step))
            if not plan.start_together:
                wait_for([side])
        wait_for(self._sides)
        settled, stop = self._play(plan, controls)
        turns = self._finish(settled, controls, stop)
        if not turns.runs and settled.shares_cpu == plan.shares_cpu:
            raise Trouble("a launch had too few steps to take turns")
        return replace(turns, plan=settled)

    def _controls(self, steadying: Steadying) -> NoiseControls:
        return NoiseControls(steadying, self._jobs[0].seed, [job.case.env for job in self._jobs])

    def _start(self, job: Job, env: dict[str, str], keeps_sampling: bool) -> HookedSide:
        running = LocalJob(
            job, self._logs, self._gpus, self._between_polls, env, keeps_sampling, takes_turns=True
        )
        self._sides.append(HookedSide(self._stack.enter_context(running), job.scale))
        return self._sides[-1]

    def _between_polls(self) -> None:
        """A side that is woken still waits for its turn, and only its other threads run."""
        self._check()
        for processes in (side.job.processes for side in self._sides):
            if (processes.paused_for() or 0.0) > LONGEST_PAUSE:
                processes.resume()
                time.sleep(_AWAKE)
                processes.pause()

    def _play(self, plan: TurnPlan, controls: NoiseControls) -> tuple[TurnPlan, Stop | None]:
        """Gives the plan as the turns have settled it, and why they ended, unless a side has."""
        sides, chance = self._sides, random.Random(self._jobs[0].seed)
        first = max(side.step for side in sides) + _AFTER_STEADYING * plan.record_steps
        for side in sides:
            controls.pin(side.job.processes.members())
            side.heap = controls.heap_order
            side.take_turn(min(first, plan.last_step), is_timed=False)
        members = [(process, process.restarts) for side in sides for process in side.trainers]
        self._begin_turns(plan, controls)
        began = sample_at = time.perf_counter()
        stop: Stop | None = None
        while not (stop or any(side.job.is_over for side in sides)):
            self._take_turns(plan, chance)
            if any(process.inherited or process.restarts != count for process, count in members):
                raise Trouble("its steps began again in the middle of the turns")
            now = time.perf_counter()
            if max(side.step for side in sides) >= plan.last_step:
                stop = "steps"
            elif plan.seconds is not None and now - began >= plan.seconds:
                stop = "steady" if len(sides[0].turns) >= MIN_TURNS else None
            if plan.samples_memory and (stop or now >= sample_at):
                sample_at = now + self._sample_memory() / _SAMPLING_SHARE
            if plan.shares_cpu is None and not stop:
                plan = decide_sharing(plan, [side.turns for side in sides])
                if plan.shares_cpu:
                    self._begin_turns(plan, controls)
        if plan.shares_cpu and any(side.has_waited_for_own_work() for side in sides):
            plan = replace(plan, shares_cpu=False, records=1)
            for side in sides:
                side.forget_turns()
        stop = None if any(side.job.is_over for side in sides) else stop
        return replace(plan, shares_cpu=bool(plan.shares_cpu)), stop

    def _begin_turns(self, plan: TurnPlan, controls: NoiseControls) -> None:
        """On a shared CPU, a launch's luck is most of the noise that is left."""
        for side in self._sides:
            if plan.shares_cpu and controls.heap_order:
                side.heap = (*controls.heap_order, "huge")
                side.take_turn(min(side.step + plan.record_steps, plan.last_step), is_timed=False)
            side.forget_turns()

    def _take_turns(self, plan: TurnPlan, chance: random.Random) -> None:
        """One for each side."""
        reached = max(side.step for side in self._sides)
        target = next_target(reached, plan, chance)
        settled = reached + plan.settle * plan.record_steps
        for together in [self._sides] if plan.shares_cpu else [[side] for side in self._sides]:
            if settled < target:
                take_turn(together, settled, is_timed=False)
            take_turn(together, target, is_timed=True)

    def _sample_memory(self) -> float:
        """Of all sides at the same step, while all are alive. Gives the seconds that it took."""
        began = time.perf_counter()
        if not any(side.job.is_over for side in self._sides):
            for side in self._sides:
                side.sample()
        return time.perf_counter() - began

    def _finish(
        self,
        plan: TurnPlan,
        controls: NoiseControls,
        stop: Stop | None,
        openings: Sequence[Run] = (),
    ) -> TurnRound:
        """One at a time, since a job may save a checkpoint as it stops. A crash shows first."""
        runs = {}
        for side in sorted(
            self._sides, key=lambda side: (not side.job.has_failed, not side.job.is_over)
        ):
            if stop is None and not side.job.is_over:  # far enough to show that another ended early
                side.take_turn(round(_OUTLIVES * side.step), is_timed=False)
            elif stop == "steps" and openings:  # it may be about to evaluate, exit or crash
                side.release()
                side.job.run_until()
            side.job.processes.resume()
            runs[side] = side.job.finish(_reason(side, stop), was_paused=True)
            refuse_full_disk(runs[side], side.job.job.site.folder)
            if runs[side].status != "ok":
                raise Trouble(f"{side.name} failed under turns ({runs[side].cause})")
        if self._jobs[0].profile:  # it is not timed, however few its turns were
            return TurnRound(0.0, tuple(runs[side] for side in self._sides))
        steadying = controls.description
        if plan.shares_cpu:
            steadying += (_HUGE_PAGES, _SHARED_CPU) if controls.heap_order else (_SHARED_CPU,)
        timed = [
            TimedSide(
                replace(runs[side], schedule="turns", steadying=steadying),
                side.scale,
                side.turns,
                np.array(lead.seconds),
                lead.data_time(side.scale),
                lead.is_asynchronous,
                openings[index] if openings else None,
                frozenset(lead.compiled),
            )
            for index, side in enumerate(self._sides)
            for lead in side.job.steps.processes[:1]
        ]
        if len(timed) < len(self._sides) or min(len(side.turns) for side in timed) < min(
            len(timed), 2
        ):
            return TurnRound(0.0)
        return TurnRound(0.0, *timed_runs(timed, plan))


def _reason(side: HookedSide, stop: Stop | None) -> Stop | None:
    """Why the job was stopped, in the words of an ordinary launch."""
    case = side.job.job.case
    if side.job.is_over:
        return None
    if stop == "steps" or case.steps:
        return "steps"
    return "duration" if case.duration else "steady"


def _confirmed_scale(side: HookedSide, opening: PilotRun) -> StepScale | None:
    """None if the log has since shown another step, or a rate, which pauses would spoil."""
    side.job.steps.refit()
    trace, assumed = side.job.steps.snapshot(), side.scale
    rate, scale = trace.series.get(THROUGHPUT), trace.scale
    if not scale or (rate and not opening.prints_rate):
        return None
    if (scale.updates, scale.steps) != (assumed.updates, assumed.steps):
        return None
    if assumed.is_logged:
        return assumed
    return scale if scale.offset == assumed.offset else None


class _Opening:
    """Watches a side that has just started, until it has been steady for a moment."""

    def __init__(self, side: HookedSide, sampler: TraitSampler) -> None:
        self._side, self._sampler, self._job = side, sampler, side.job
        self._next_look = 0.0
        self._traits: JobTraits | None = None

    def watch(self) -> PilotRun | None:
        """None if no hook fires, or the launch comes to its end first."""
        job = self._job
        if job.run_until(self._has_seen_enough) or job.is_over or not self._traits:
            return None
        most, least = (extreme(p.updates for p in job.steps.processes) for extreme in (max, min))
        has_changed = any(p.inherited or not p.is_open for p in job.steps.processes)
        if has_changed or most - least > 2 + _OUT_OF_STEP * most:
            return None
        case = job.job.case
        run = replace(make_run(case.name, case, job.trace()), seconds=job.processes.now())
        size = host.memory_in_use(job.processes.members())
        memory = Series("MiB", "lower", np.zeros(1, np.int64), np.array([size]), value=size)
        return PilotRun(
            case, replace(run, metrics={**run.metrics, HOST_MEMORY: memory}), self._traits
        )

    def _has_seen_enough(self) -> bool:
        self._side.keep_ahead()
        self._sampler.sample()
        steps, now = self._job.steps, self._job.processes.now()
        if now < self._next_look or not (scale := steps.scale):
            return False
        self._next_look = now + _LOOK_EVERY
        lead, last_step = steps.processes[0], self._job.job.case.steps
        seconds = scale.per_step(np.array(lead.seconds)) * scale.steps
        seconds = seconds[np.isfinite(seconds)]
        steady = seconds[find_warmup(seconds).records :]
        is_far = last_step is not None and 3 * (steps.step or 0) >= last_step
        if len(steady) >= _OPENING_RECORDS and (steady.sum() >= _OPENING_SECONDS or is_far):
            self._traits = self._sampler.traits(searches_files=False)
        return self._traits is not None

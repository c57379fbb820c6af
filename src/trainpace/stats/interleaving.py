"""Whether jobs can take turns, how, and whether the turns or their steadying changed the speed.

The constants here are choices, unless their comment gives a reason. benchmarks/verdicts measures
what they come to on CPUs; those for GPUs have not been measured.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainpace.model.case import Case
from trainpace.model.metric import (
    DATA_TIME,
    HOST_MEMORY,
    LOSS,
    MEMORY,
    MEMORY_GROWTH,
    SPEEDS,
    STEP_TIME,
    THROUGHPUT,
    WALL_STEP_TIME,
    declaration,
)
from trainpace.model.round import (
    LONGEST_PAUSE,
    NO_LAST_STEP,
    JobTraits,
    Round,
    Steadying,
    StepBreakdown,
    TurnPlan,
    TurnRequest,
)
from trainpace.model.run import Run, Series
from trainpace.stats.digits import on_finest_clock
from trainpace.stats.gates import SAME_WORK

_TURN_RECORDS = 3  # timed in a turn, on average
_TURN_SECONDS = 0.02  # or more records, to fill this
_GPU_TURN_SECONDS = 1.5
_GPU_SETTLE_SECONDS = 0.3  # kernels that were queued before a pause run on in the next turn
MIN_TURNS = 3
# Where hooks hand the turns over.
_HOOKED_TURN_SECONDS = 0.02  # on average, or one step
_HOOKED_GPU_TURN_SECONDS = 0.5
# A turn ends with a wait for the device, which must weigh little beside the steps that overlap.
_ASYNCHRONOUS_RECORDS = 10
_RECORDS_PER_SETTLING = 3
_SIDE_SECONDS = 5.0  # of turns for each side, where the suite does not say how far to run,
_SIDE_RECORDS = 12  # or as long as this many take
_FIRST_EPHEMERAL_PORT = 32768  # Linux's default; a port from here on was the kernel's choice
_MIN_RECORD_SECONDS = 0.001  # lines that come faster cannot be timed from outside
_LENGTHENING = 4  # times, when pausing changed the speed
_MEMORY_MARGIN = 1.3  # a steadied heap is not handed back, so it can outgrow the ordinary one
_MAX_GPU_SHARE = 0.5  # of a device's memory, for all sides; past it, kernels can change
_AGREEMENT = 0.015  # of a step's time: how far turns may be from an ordinary launch
_MAX_TIMER_OFFSET = 0.15  # of a script's own timer from the wall clock
_MAX_TIMER_MISMATCH = 0.03  # between the sides' offsets
_LUCK_BATCHES = 5
_MAX_LUCK = 0.25  # between one pair of ordinary launches, however noisy they look
_MIN_HINTS = 0.75  # the share of ordinary rounds that must hint at a hidden slowdown


@dataclass(frozen=True)
class PilotRun:
    """What an ordinary launch showed of one side, before any turns."""

    case: Case
    run: Run
    traits: JobTraits

    @property
    def prints_rate(self) -> bool:
        rate = self.run.metrics.get(THROUGHPUT)
        return rate is not None and rate.origin == "log"

    @property
    def work_per_step(self) -> float | None:
        rate, time = self.run.value(THROUGHPUT), self.run.value(STEP_TIME)
        return rate * time if rate and time else None


def pilot_runs(round: Round, cases: Mapping[str, Case]) -> dict[str, PilotRun]:
    """By side, for those of `cases` whose traits and step time the round has. The last of the
    cases is a head's, whose rules say which clock is used."""
    runs = [r for r in round.runs if r.side in cases and r.side in round.traits]
    runs = on_finest_clock([r for r in runs if r.value(STEP_TIME)], list(cases.values())[-1])
    return {run.side: PilotRun(cases[run.side], run, round.traits[run.side]) for run in runs}


# Whether turns are sound.


def why_cannot_interleave(pilots: Sequence[PilotRun], insist: bool) -> str | None:
    """If the user insists on turns, what the script times itself is no reason."""
    if not have_like_steps([pilot.run for pilot in pilots]):
        return "a step is not the same thing on all sides"
    return (
        _why_cannot_share(pilots)
        or _why_cannot_time(pilots)
        or (None if insist else _why_own_timer_differs(pilots))
    )


def why_ranks_cannot_pause(case: Case, run: Run) -> str | None:
    if not run.hooked and (case.nodes > 1 or (case.devices > 1 and not case.own_launcher)):
        return "its ranks are separate processes, and no hook stops them at the same step"
    return None


def needs_ordinary_round(case: Case) -> bool:
    """Whether the suite judges something that a launch with pauses may not show rightly."""
    seen_in_turns = (*SPEEDS, LOSS, MEMORY, HOST_MEMORY, MEMORY_GROWTH)
    return any(
        rule.pattern or rule.limits or (rule.gates and name not in seen_in_turns)
        for name, rule in case.metrics.items()
        if name not in case.counts  # they have a launch of their own
    )


def may_go_over_to_turns(openings: Sequence[PilotRun], sides: int, insist: bool) -> bool:
    """From the first seconds of the sides that have started. The rest are taken to be like them.

    On a GPU, memory can be told apart only in ordinary launches, so one of those comes first.
    """
    fixed = frozenset(port for port in openings[-1].traits.ports if port < _FIRST_EPHEMERAL_PORT)
    unseen = replace(openings[-1], traits=replace(openings[-1].traits, ports=fixed))
    pilots = [*openings, *[unseen] * (sides - len(openings))]
    runs = on_finest_clock([pilot.run for pilot in pilots], pilots[-1].case)
    pilots = [replace(pilot, run=run) for pilot, run in zip(pilots, runs, strict=True)]
    works = [pilot.work_per_step or math.inf for pilot in pilots if pilot.prints_rate]
    return not (
        any(pilot.traits.gpu_processes for pilot in pilots)
        or (works and not max(works) / min(works) <= 1 + SAME_WORK)
        or why_cannot_interleave(pilots, insist)
    )


def have_like_steps(runs: Sequence[Run]) -> bool:
    """Whether a step is the same thing in all of them: the log's, or the optimizer's."""
    times = [run.metrics[STEP_TIME] for run in runs if STEP_TIME in run.metrics]
    if len({run.hooked for run in runs}) > 1:
        return False
    return all(time.basis == "log" for time in times) or all(r.updates_per_step == 1 for r in runs)


def _why_cannot_share(pilots: Sequence[PilotRun]) -> str | None:
    jobs = [pilot.traits for pilot in pilots]
    needed = _MEMORY_MARGIN * sum(pilot.run.value(HOST_MEMORY) or 0 for pilot in pilots)
    if needed > min(job.free_memory for job in jobs):
        return "the sides do not fit in host memory together"
    if any(job.gpu_processes > 1 and not job.scale for job in jobs):
        return "a rank could be paused inside a GPU collective"
    shares = [job.gpu_share for job in jobs]
    if None in shares:
        return "NVML cannot tell how much GPU memory the job takes"
    if sum(filter(None, shares)) > _MAX_GPU_SHARE:
        return "together the sides would take over half the GPU's memory, which can change kernels"
    for index, job in enumerate(jobs):
        for other in jobs[:index]:
            if ports := job.ports & other.ports:
                return f"the sides listen on the same port, {min(ports)}; use {{port}}"
            if files := job.checkpoints & other.checkpoints:
                return f"the sides write the same file, {min(files)}; use {{output}}"
    return None


def _why_cannot_time(pilots: Sequence[PilotRun]) -> str | None:
    for job in (pilot.traits for pilot in pilots if not pilot.traits.scale):
        if job.bunched:
            return "its output comes in bursts, too buffered or too fast to time"
        if job.pace.unqueued * job.record_steps < _MIN_RECORD_SECONDS:
            return "its steps are too short to time from outside"
    return None


def _why_own_timer_differs(pilots: Sequence[PilotRun]) -> str | None:
    """Turns are timed from outside, which must measure what the script's own figures do."""
    offsets, works = [], []
    for pilot in pilots:
        metrics = pilot.run.metrics
        for name, rule in pilot.case.metrics.items():
            is_printed = name in metrics and metrics[name].origin == "log" and name not in SPEEDS
            if is_printed and rule.gates and declaration(name, metrics[name].unit).is_timed:
                return f"{name} gates, and the script times it itself"
        if metrics[STEP_TIME].origin != "clock":
            wall, printed = pilot.run.value(WALL_STEP_TIME), pilot.run.value(STEP_TIME)
            offset = printed / wall - 1 if printed and wall else math.inf
            if not _hooks_outrank_timer(pilot, offset):
                offsets.append(offset)
        elif pilot.work_per_step and metrics[THROUGHPUT].origin == "log":
            works.append(pilot.work_per_step)
    if offsets and not (
        max(map(abs, offsets)) <= _MAX_TIMER_OFFSET
        and max(offsets) - min(offsets) <= _MAX_TIMER_MISMATCH
    ):
        return "the step time that the script prints is not the time between its steps"
    if works and max(works) / min(works) > 1 + SAME_WORK:
        return "the throughput that the script prints does not follow the time between its steps"
    return None


def _hooks_outrank_timer(pilot: PilotRun, offset: float) -> bool:
    """They time the whole step, so they see all that a timer of a part of it does."""
    rule = pilot.case.metric(STEP_TIME)
    return pilot.run.hooked and offset <= _MAX_TIMER_OFFSET and not (rule.pattern or rule.limits)


# How to take them.


def plan_turns(pilots: Sequence[PilotRun], steady: bool) -> TurnPlan:
    """Up to the step at which the pilots ended."""
    jobs = [pilot.traits for pilot in pilots]
    if all(job.scale for job in jobs):
        last_step = min(pilot.run.last_step or 0 for pilot in pilots)
        return _fitted(_hooked_plan(pilots, steady, last_step), pilots)
    stride = max(job.record_steps for job in jobs)
    record_seconds = min(job.pace.unqueued for job in jobs) * stride
    on_gpu = any(job.gpu_processes for job in jobs)
    last_step = min(pilot.run.last_step or 0 for pilot in pilots)
    if len({pilot.run.stop is None and pilot.run.last_step == last_step for pilot in pilots}) > 1:
        last_step -= stride  # on a busy machine, the line of a side that then exits is read late
    stalls = frozenset().union(*(job.stalls for job in jobs))
    if len(stalls) * (stride * _TURN_RECORDS + 1) > last_step:
        stalls = frozenset()  # those that come in every turn cannot be avoided, and need not be
    turn_seconds = _GPU_TURN_SECONDS if on_gpu else _TURN_SECONDS
    plan = TurnPlan(
        records=max(_TURN_RECORDS, math.ceil(turn_seconds / record_seconds)),
        settle=max(2, math.ceil(_GPU_SETTLE_SECONDS / record_seconds)) if on_gpu else 1,
        record_steps=stride,
        first_step=max(job.steady_from - job.record_steps for job in jobs),
        last_step=last_step,
        trainers=tuple(job.trainer for job in jobs),
        start_together=not on_gpu,  # a GPU job times kernels as it starts, to choose among them
        steadying=_steadying(pilots) if steady else Steadying(),
        stalls=stalls,
    )
    return plan if on_gpu else _fitted(plan, pilots)


def _fitted(plan: TurnPlan, pilots: Sequence[PilotRun]) -> TurnPlan:
    least = _ASYNCHRONOUS_RECORDS // 2 if any(p.traits.is_asynchronous for p in pilots) else 1
    while plan.records // 2 >= least and why_turns_do_not_fit(plan, pilots):
        plan = replace(plan, records=plan.records // 2)
    return plan


def plan_from_openings(openings: Sequence[PilotRun], request: TurnRequest) -> TurnPlan:
    """For hooked jobs that have only just begun, so that their last step is not yet known."""
    steps = min(pilot.case.steps or NO_LAST_STEP for pilot in openings)
    plan = _hooked_plan(openings, request.steady, steps)
    spent = sum(pilot.run.seconds for pilot in openings)
    if duration := openings[-1].case.duration:
        return replace(plan, seconds=max(duration * len(openings) - spent, 0.0))
    if steps < NO_LAST_STEP:
        return plan
    record_seconds = sum(pilot.traits.pace.step for pilot in openings) * plan.record_steps
    records = max(_SIDE_RECORDS, MIN_TURNS * (plan.records + plan.settle))
    seconds = max(_SIDE_SECONDS * len(openings), records * record_seconds)
    # However small the budget, steps that took a fraction of the start would be a waste of it.
    return replace(
        plan, seconds=min(seconds, max((request.seconds or math.inf) - spent, spent / 2))
    )


def _hooked_plan(pilots: Sequence[PilotRun], steady: bool, last_step: int) -> TurnPlan:
    jobs = [pilot.traits for pilot in pilots]
    scales = tuple(job.scale for job in jobs if job.scale)
    stride = math.lcm(*(scale.steps for scale in scales))
    record_seconds = statistics.fmean(job.pace.step for job in jobs) * stride
    on_gpu = any(job.gpu_processes for job in jobs)
    settle = max(map(_settling_records, pilots))
    records = max(
        round((_HOOKED_GPU_TURN_SECONDS if on_gpu else _HOOKED_TURN_SECONDS) / record_seconds),
        _ASYNCHRONOUS_RECORDS if any(job.is_asynchronous for job in jobs) else 1,
        _RECORDS_PER_SETTLING * settle,
    )
    sizes = (MEMORY, HOST_MEMORY)
    # Sides that are alive together share their libraries' pages, so each seems to need less.
    samples_memory = not (on_gpu or any(p.case.metric(n).limits for p in pilots for n in sizes))
    is_lone_thread = all(job.threads == 1 and not job.is_asynchronous for job in jobs)
    is_limited = any(pilot.case.metric(name).limits for pilot in pilots for name in SPEEDS)
    return TurnPlan(
        records=records,
        settle=settle,
        record_steps=stride,
        first_step=max(job.steady_from for job in jobs),
        last_step=last_step,
        trainers=tuple(job.trainer for job in jobs),
        start_together=not on_gpu,
        steadying=_steadying(pilots) if steady else Steadying(),
        scales=scales,
        shares_cpu=None
        if steady and is_lone_thread and samples_memory and not is_limited
        else False,
        samples_memory=samples_memory,
    )


def _settling_records(pilot: PilotRun) -> int:
    """A loader's worker that is asleep, or reading, gets a batch done while it is paused."""
    job, data_time = pilot.traits, pilot.run.value(DATA_TIME)
    waiting = job.pace.waiting if data_time is None else min(data_time, job.pace.waiting)
    if waiting <= _AGREEMENT * job.pace.step or (data_time is None and job.hooked_processes > 1):
        return 0
    return 0 if job.is_asynchronous and data_time is None else job.threads - 1


def _steadying(pilots: Sequence[PilotRun]) -> Steadying:
    jobs = [pilot.traits for pilot in pilots]
    rivals = any(pilot.case.params != pilots[0].case.params for pilot in pilots)
    limited = any(pilot.case.metric(name).limits for pilot in pilots for name in SPEEDS)
    threads = max(job.threads for job in jobs)
    return Steadying(
        # A GPU job keeps the processors near its device, which only the scheduler knows.
        cpus=None if any(job.gpu_processes for job in jobs) else threads,
        # It helps one framework more than another, and makes times look better against a limit.
        allocator=not rivals and not limited,
        hash_seed=True,
        # With several threads, they queue behind each other too, and that is the job's own cost.
        unqueued=threads == 1 and not any(job.gpu_processes or job.sleeps for job in jobs),
    )


def lengthened(plan: TurnPlan) -> TurnPlan:
    return replace(plan, records=plan.records * _LENGTHENING, settle=max(plan.settle * 2, 1))


def unpaused(plan: TurnPlan) -> TurnPlan:
    """One turn that lasts the whole launch."""
    return replace(
        plan, records=2 * plan.last_step, seconds=None, shares_cpu=False, stalls=frozenset()
    )


def why_turns_do_not_fit(plan: TurnPlan, pilots: Sequence[PilotRun]) -> str | None:
    steps = (plan.records + plan.settle) * plan.record_steps
    if plan.last_step - plan.first_step < MIN_TURNS * steps:
        return f"a launch {'has' if plan.by_hooks else 'prints'} too few steps for several turns"
    if plan.by_hooks:  # a side that waits between two steps can be woken for its watchdogs
        return None
    longest_turn = max(p.traits.longest_gap + 1.5 * steps * p.traits.pace.step for p in pilots)
    if longest_turn * (len(pilots) - 1) > 0.7 * LONGEST_PAUSE:
        return (
            "its steps, or the evaluations between them, would keep the other side paused too long"
        )
    return None


# Whether they changed the speed.


def disagreement(
    alone: StepBreakdown, under_turns: Sequence[StepBreakdown], job: JobTraits
) -> float | None:
    """How far pausing moved the step time, as a share of it; None if it did not.

    The machine's speed differs between two launches by more than the bias that matters, so plain
    step times seldom agree. But a pause can only take away waiting, since a sleep or a read runs
    on through it. So the time spent waiting has to agree, or else the step time itself, which is
    the steady one when a loader sets the pace.
    """
    if job.scale:
        return _hidden_waiting(alone, under_turns)
    step = statistics.fmean(pace.unqueued for pace in under_turns) - alone.unqueued
    waiting = statistics.fmean(pace.waiting for pace in under_turns) - alone.waiting
    error = math.hypot(*(pace.error for pace in under_turns)) / len(under_turns)
    allowed = _AGREEMENT * alone.unqueued + 2 * math.hypot(error, alone.error)
    # Waiting for a GPU is done by spinning, and buffered output can make any step look instant.
    by_step_alone = job.gpu_processes or step < -0.6 * alone.unqueued
    moved = step if by_step_alone else min(step, waiting, key=abs)
    return moved / alone.unqueued if abs(moved) > allowed else None


def _hidden_waiting(alone: StepBreakdown, under_turns: Sequence[StepBreakdown]) -> float | None:
    """`disagreement`, for turns that end with a step. Those can only hide waiting.

    A rank also waits for the work of its peers, which follows the machine's speed. So the waiting
    may agree as a share of the thread's own work, too.
    """
    step = statistics.fmean(pace.unqueued for pace in under_turns)
    waiting = statistics.fmean(pace.waiting for pace in under_turns)
    speed = (step - waiting) / max(alone.unqueued - alone.waiting, _AGREEMENT * alone.unqueued)
    moved = max(step - alone.unqueued, waiting - alone.waiting * min(speed, 1.0))
    error = math.hypot(*(pace.error for pace in under_turns)) / len(under_turns)
    allowed = _AGREEMENT * alone.unqueued + 2 * math.hypot(error, alone.error)
    return moved / alone.unqueued if -moved > allowed else None


def steadying_may_hide_slowdown(
    rounds: Sequence[Round], base: str, head: str, change: float, tolerance: float
) -> bool:
    """Whether the ordinary rounds show a slowdown beyond the `change` that steadied turns found,
    as they do when a change makes the allocator work harder.

    One pair is noisy, so a difference counts only if the kernel's time, where an allocator's page
    faults go, accounts for it, or if it stands out from the launches' own wandering.
    """
    hints = []
    for round in rounds:
        if not (base in round.traits and head in round.traits):
            continue
        runs = [run for run in round.runs if run.side in (base, head)]
        if not all(run.value(STEP_TIME) for run in runs):
            continue
        old, new = round.traits[base], round.traits[head]
        excess = new.pace.unqueued / old.pace.unqueued - 1 - max(change, 0.0)
        in_kernel = (new.kernel - old.kernel) / old.pace.unqueued
        clocks = (run.metrics.get(WALL_STEP_TIME) or run.metrics[STEP_TIME] for run in runs)
        # An opening is too brief for its speed alone to say anything.
        luck = math.inf if round.schedule == "turns" else max(map(launch_luck, clocks))
        stands_out = excess > max(2 * tolerance, luck)
        hints.append(excess > tolerance and (in_kernel > 2 * tolerance or stands_out))
    return bool(hints) and sum(hints) >= _MIN_HINTS * len(hints)


def launch_luck(series: Series) -> float:
    """How far luck may move a launch: three times the range of its batch medians."""
    times = series.values[series.warmup :]
    times = times[np.isfinite(times)]
    medians = [np.median(batch) for batch in np.array_split(times, min(_LUCK_BATCHES, len(times)))]
    return min(_MAX_LUCK, 3 * float(np.ptp(medians) / np.mean(medians)))

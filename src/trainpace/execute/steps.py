"""Where a running job's steps come from, and when it has made enough of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from trainpace.execute.hooked import (
    HookedProcess,
    PrintedSteps,
    fit_scale,
    only_warmed_up,
    updates_reached,
    with_hooks,
)
from trainpace.execute.job import Job
from trainpace.execute.ranks import Rank, RankLogs
from trainpace.logs.read import DIVERGED_AFTER
from trainpace.model.metric import LOSS, STEP_TIME
from trainpace.model.run import StepScale, Stop, Trace
from trainpace.stats.summary import summarise

_REFIT = 1.25  # times as many records or updates, after which their scale is worked out again

# With neither `steps` nor `duration`: (records, seconds) of steady state that are enough.
ENOUGH_STEADY = ((30, 10.0), (5, 120.0))
_LEAST_STEADY = 1 / 3  # of a launch that the budget cuts short; less would waste its start
_SLOWER_SIDE = 3  # times as many seconds let a side stop short of where the first one did
# Seconds of steps that the log gets to show what it calls a step, before hooks alone say that the
# job has made its `steps`: if it has numbered none, and if it has.
_SILENT_LOG = 2.0
_SPARSE_LOG = 120.0
_LINGER = 1.0  # seconds that a script gets to end by itself after its last wanted step

# Past its duration, the seconds that a job gets for its next step before it is said to hang. It
# may be evaluating, unless it is idle or the base went on from that step. With neither sign, it
# has until its timeout.
_HUNG_IF_IDLE_AND_BASE_WENT_ON = 10.0
_HUNG_IF_IDLE = 45.0
_HUNG_IF_BASE_WENT_ON = 60.0
_LONGEST_GAPS = 5  # it also gets this many times the longest wait that ended in a step
_IDLE = 0.01  # of one processor
_RARE_RECORDS = 2.0  # seconds apart; one more of those is not waited for unless it is overdue


class JobSteps:
    """How far a running job has got: by its hooks where they fire, and else by its log.

    All that stops, inspects or interleaves a job asks this.
    """

    def __init__(self, job: Job, logs: RankLogs) -> None:
        self._job, self._logs = job, logs
        self._scale: StepScale | None = None
        self._fitted_at = (0, 0)  # so many records of the log, and updates

    @property
    def processes(self) -> list[HookedProcess]:
        """Those whose hooks have reported, the lowest rank first."""
        return [process for rank in self._logs.ranks for process in rank.hooks.processes]

    @property
    def scale(self) -> StepScale | None:
        """None where the log is the clock."""
        if not (lead := self._lead) or not (process := lead.hooks.lead):
            return None
        if any(process.fault for process in self.processes):
            return None
        counts = zip((self._logs.records, process.updates), self._fitted_at, strict=True)
        if any(not then <= now <= _REFIT * then for now, then in counts):
            self._fit(lead, process)
        return self._scale

    @property
    def step(self) -> int | None:
        """The step that the whole job has reached, on the scale of `Trace.steps`."""
        scale = self.scale
        return scale.step_at(updates_reached(self.processes)) if scale else self._logs.step

    @property
    def records(self) -> int:
        """How often it has reported a step. A line of the log may stand for many."""
        scale = self.scale
        return updates_reached(self.processes) // scale.updates if scale else self._logs.records

    @property
    def numbered_records(self) -> int:
        """Of its log, if that numbers its steps."""
        return self._logs.records if self._logs.lead.log.is_numbered else 0

    @property
    def diverged(self) -> bool:
        """Whether the loss has been NaN or infinite for too long to recover."""
        if any(process.bad_losses >= DIVERGED_AFTER for process in self.processes):
            rule = self._job.case.metric(LOSS)
            if self.scale and rule.gates and not (rule.pattern or self.seen(LOSS)):
                return True
        return self._logs.diverged

    def refit(self) -> None:
        """Have the scale worked out again, from all that is known by now."""
        self._fitted_at = (0, 0)

    def keep_scale(self, scale: StepScale) -> None:
        """From now on, whatever the log shows."""
        self._job, self._scale = replace(self._job, scale=scale), scale

    def seen(self, metric: str) -> bool:
        """Whether the log has had a value of the metric."""
        return self._logs.seen(metric)

    def step_of(self, rank: Rank) -> int | None:
        """The lead's, for a rank that shows none of its own."""
        if (scale := self.scale) and rank.hooks.lead:
            return scale.step_at(updates_reached(rank.hooks.processes))
        return (rank if rank in self._logs.trainers() else self._logs.lead).log.step

    def has_crashed(self, rank: Rank) -> bool:
        """Whether it made steps, and its log shows a crash after the last of them."""
        if not (rank.log.records or rank.hooks.lead):
            return False
        return bool(self._with_hooks({rank: rank.log.snapshot()})[rank].crash)

    def snapshot(self) -> Trace:
        """The records so far, with the time of each on the job's clock."""
        lead = self._lead if self.scale else None
        return (
            self._with_hooks({lead: lead.log.snapshot()})[lead] if lead else self._logs.snapshot()
        )

    def with_hooks(self, logged: Mapping[Rank, Trace], ended_at: float | None) -> dict[Rank, Trace]:
        """Each rank's whole trace, from its log's. `ended_at` is for a job that ended well."""
        self.refit()
        if faults := [process.fault for process in self.processes if process.fault]:
            warning = f"a step hook failed, so the log is the clock: {faults[0]}"
            return {r: replace(t, warnings=(*t.warnings, warning)) for r, t in logged.items()}
        process = self._lead.hooks.lead if self._lead else None
        if process and ended_at is not None and only_warmed_up(process, ended_at):
            return dict(logged)
        return self._with_hooks(logged)

    @property
    def _lead(self) -> Rank | None:
        """The hooked rank whose log says most."""
        hooked = [rank for rank in self._logs.ranks if rank.hooks.lead]
        return max(hooked, key=lambda rank: rank.log.priority, default=None)

    def _fit(self, lead: Rank, process: HookedProcess) -> None:
        job, case = self._job, self._job.case
        has_settings = case.steps or case.samples_per_step or case.metric(STEP_TIME).limits
        printed = PrintedSteps(*lead.log.timeline(), lead.log.is_numbered)
        keeps_epochs = job.for_history or bool(has_settings)
        self._scale = job.scale or fit_scale(
            np.array(process.ends), printed, keeps_epochs, process.is_asynchronous
        )
        self._fitted_at = self._logs.records, process.updates

    def _with_hooks(self, logged: Mapping[Rank, Trace]) -> dict[Rank, Trace]:
        traces, scale = dict(logged), self.scale
        printed = {name for trace in logged.values() for name in trace.series}
        for rank, trace in logged.items():
            if scale and (process := rank.hooks.lead):
                traces[rank] = with_hooks(trace, process, scale, self._job.case, printed)
        return traces


class StopRule:
    """Says when to end a launch that would otherwise train on."""

    def __init__(
        self, job: Job, steps: JobSteps, processor_seconds: Callable[[], float | None]
    ) -> None:
        self._job, self._steps, self._processor_seconds = job, steps, processor_seconds
        self._awaited = [
            metric.name for metric in job.case.metrics.values() if metric.pattern and metric.gates
        ]
        self._overdue: tuple[float, float] | None = None  # since when, and the processor time then
        self._reached_at: float | None = None
        self._next_look = 0.0

    def check(self, now: float) -> Stop | None:
        """`now` is on the job's clock."""
        case, steady_at, step = self._job.case, self._job.steady_at, self._steps.step
        if step is None:
            return None
        if case.duration is not None and now >= case.duration:
            is_done = case.steps is not None and step >= case.steps
            return "duration" if is_done else self._past_duration(case.duration, step, now)
        if case.steps is not None:
            is_past = self._is_past(case.steps, step, now) and self._knows_its_steps(now)
            return "steps" if is_past else None
        if case.duration is not None or not self._has_all_metrics():
            return None
        if steady_at is not None and self._is_past(steady_at, step, now):
            return "steady"
        return "steady" if self._is_steady_enough(now) else None

    def _past_duration(self, duration: float, step: int, now: float) -> Stop | None:
        """The step in progress must end: a wait that is cut off would be in no figure."""
        if now < self._next_look:
            return None
        self._next_look = now + 0.2
        arrivals = self._steps.snapshot().arrivals
        if arrivals is None or not len(arrivals) or arrivals[-1] >= duration:
            return "duration"
        gaps = np.diff(arrivals) if len(arrivals) > 1 else np.zeros(1)
        usual = float(np.median(gaps))
        if usual >= _RARE_RECORDS and now - arrivals[-1] < usual:
            return "duration"
        return "stalled" if self._is_hung(step, now, float(gaps.max())) else None

    def _is_hung(self, step: int, now: float, longest_gap: float) -> bool:
        used = self._processor_seconds()
        since, used_then = self._overdue = self._overdue or (now, used or 0.0)
        is_idle = used is not None and abs(used - used_then) < _IDLE * (now - since)
        if (self._job.base_step or 0) > step:
            allowed = _HUNG_IF_IDLE_AND_BASE_WENT_ON if is_idle else _HUNG_IF_BASE_WENT_ON
        else:
            allowed = _HUNG_IF_IDLE if is_idle else math.inf
        return now - since > max(allowed, _LONGEST_GAPS * max(longest_gap, self._job.base_gap))

    def _knows_its_steps(self, now: float) -> bool:
        """Several updates may make one of the script's steps, which its log has yet to show."""
        scale = self._steps.scale
        if scale is None or scale.is_logged or self._job.scale:
            return True
        first = min(process.ends[0] for process in self._steps.processes if process.updates)
        return now - first >= (_SPARSE_LOG if self._steps.numbered_records == 1 else _SILENT_LOG)

    def _has_all_metrics(self) -> bool:
        return all(map(self._steps.seen, self._awaited))

    def _is_past(self, last: int, step: int, now: float) -> bool:
        """At its last step a script may be about to evaluate, exit or crash: let it."""
        if step != last:
            return step > last
        self._reached_at = now if self._reached_at is None else self._reached_at
        return now - self._reached_at >= _LINGER and self._has_all_metrics()

    def _is_steady_enough(self, now: float) -> bool:
        factor = 1 if self._job.steady_at is None else _SLOWER_SIDE
        allotted = (self._job.seconds or math.inf) * factor
        if now < max(self._next_look, min(ENOUGH_STEADY[0][1] * factor, allotted)):
            return False
        self._next_look = now + max(0.5, now / 30)  # a look costs more as the log grows
        trace = self._steps.snapshot()
        summary = summarise(trace)
        if not summary.steady or summary.steady_from is None or trace.arrivals is None:
            return False
        arrivals = trace.arrivals[trace.steps >= summary.steady_from]
        span = arrivals[-1] - arrivals[0] if len(arrivals) else 0.0
        (many, briefly), (few, at_length) = ENOUGH_STEADY
        is_due = now >= allotted and span >= min(briefly * factor, _LEAST_STEADY * now)
        if len(arrivals) >= few and (span >= at_length * factor or is_due):
            return True
        # The loss and the memory in a history depend on how far a launch goes.
        printed = self._steps.numbered_records if self._job.for_history else 0
        return min(len(arrivals), printed or many) >= many and span >= briefly * factor

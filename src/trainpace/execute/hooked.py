"""The steps that a rank's hooks report, and the one trace that they make with its log.

Hooks count the optimizer's updates. A step stays what the script calls a step, so where the log
numbers its own, the updates are put on that scale.
"""

import math
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainpace.execute.host import ThreadTime
from trainpace.logs.read import DIVERGED_AFTER, with_divergence
from trainpace.model.case import Case
from trainpace.model.metric import DATA_TIME, LOSS, OBJECTIVE, STEP_TIME
from trainpace.model.run import HOOKS_ALONE, Floats, Series, StepScale, Trace

# All of these are choices.
_LATE_LINE = 0.03  # seconds by which a line may be read late
_QUEUED_UPDATES = 64  # by which hooks may run ahead of a device, and of the lines that wait for it
_WHOLE_RATIO = 0.15  # a ratio this close to a whole number, or to one over it, is taken to be that
_MOST_UPDATES = 8  # to one number of the log; more, and it is counting epochs or rollouts
_RESUMED = 10  # times the steps by which a line may be late; a count further ahead was resumed
_OUTLASTS = 3  # records, and times the hooks' own span, by which a log shows that they have stopped
_FEW_UPDATES = 10  # as a script makes before it captures a CUDA graph
_LONG_SILENCE = 10.0  # seconds
_MOSTLY = 0.9  # of the steps must have a count of samples, or a wait, for it to be used


class HookedProcess:
    """What one process has reported. An array has an item for each update."""

    def __init__(self, hello: dict[str, Any]) -> None:
        self.rank: int = hello["rank"] or 0  # as the job itself numbers them
        self.is_countable: bool = hello.get("countable", False)
        self.is_open = True
        self.is_asynchronous = False
        self.fault: str | None = None
        self.restarts = 0
        self.used: ThreadTime | None = None  # in its last turn, while it waits for the next
        self.ends, self.seconds = array("d"), array("d")
        self._samples, self._waits = array("d"), array("d")
        self._loss_updates, self._losses = array("q"), array("d")
        self.compiled: set[int] = set()  # the updates in which it compiled something
        self._memory = array("d")  # for each message: its update, and the MiB on host and devices
        self.inherited = 0  # updates of the processes that it followed

    @property
    def updates(self) -> int:
        return len(self.ends)

    @property
    def bad_losses(self) -> int:
        """How many losses that are not finite it ends with, up to `DIVERGED_AFTER`."""
        last = reversed(self._losses[-DIVERGED_AFTER:])
        finite = (index for index, loss in enumerate(last) if math.isfinite(loss))
        return next(finite, min(len(self._losses), DIVERGED_AFTER))

    def take(self, body: dict[str, Any]) -> None:
        if body["is"] == "steps":
            columns = self.ends, self.seconds, self._samples, self._waits
            for step in body["steps"]:
                for column, value in zip(columns, step, strict=True):
                    column.append(math.nan if value is None else value)
            for update, loss in body["losses"]:
                self._loss_updates.append(self.inherited + update)
                self._losses.append(loss)
            self.compiled.update(self.inherited + update for update in body.get("compiled", ()))
            if body["steps"]:
                sizes = (math.nan if size is None else size for size in body["memory"])
                self._memory.extend([self.updates, *sizes])
            self.is_asynchronous = body["asynchronous"]
            self.used = ThreadTime(*body["used"]) if "used" in body else None
        elif body["is"] == "restart":
            self.restarts += 1
            self.inherited, self.compiled = 0, set()
            del self.ends[:], self.seconds[:], self._samples[:], self._waits[:]
            del self._loss_updates[:], self._losses[:], self._memory[:]
        elif body["is"] == "fault":
            self.fault = body["text"]
        elif body["is"] == "end":
            self.is_open = False

    def carry_on(self) -> None:
        """Another process has taken its place, as when a command runs two scripts in a row."""
        self.is_open, self.inherited = True, self.updates

    def samples_per_step(self, scale: StepScale) -> float | None:
        """Without the first step, which may also have fetched the batches of later ones."""
        samples = scale.per_step(np.array(self._samples))[1:]
        is_known = len(samples) and np.mean(samples > 0) >= _MOSTLY
        return float(samples[samples > 0].mean()) if is_known else None

    def data_time(self, scale: StepScale) -> Series | None:
        waits = np.array(self._waits)
        if len(waits) < scale.updates or np.isnan(waits).mean() > _MOSTLY:
            return None
        values = scale.per_step(np.nan_to_num(waits))
        return Series("s", "lower", scale.steps_of(len(waits)), values, "clock", basis="hook")

    def memory(self, scale: StepScale) -> list[tuple[Floats, Floats]]:
        """Steps and the MiB held after them, on the host and on devices."""
        updates, *sizes = np.array(self._memory).reshape(-1, 3).T
        return [(scale.offset + updates * scale.steps / scale.updates, size) for size in sizes]

    def loss(self, scale: StepScale) -> Series | None:
        """For each step, the mean over its updates."""
        updates = np.array(self._loss_updates)
        whole = updates <= self.updates - self.updates % scale.updates
        records, places = np.unique((updates[whole] - 1) // scale.updates, return_inverse=True)
        if not len(records):
            return None
        values = np.bincount(places, np.array(self._losses)[whole]) / np.bincount(places)
        steps = scale.offset + (records + 1) * scale.steps
        return Series("", "lower", steps, values, "derived", basis="objective")


class RankHooks:
    """The hooked processes of one rank, which are several where it is a launcher."""

    def __init__(self) -> None:
        self._by_number: dict[int, HookedProcess] = {}
        self.processes: list[HookedProcess] = []

    def take(self, number: int, body: dict[str, Any]) -> None:
        if body["is"] != "hello":  # a loader's worker has said none
            return self._by_number[number].take(body) if number in self._by_number else None
        process = HookedProcess(body)
        ended = [old for old in self.processes if not old.is_open and old.rank == process.rank]
        if ended:
            process = ended[0]
            process.carry_on()
        else:
            self.processes.append(process)
            self.processes.sort(key=lambda process: process.rank)
        self._by_number[number] = process
        return None

    def rank_of(self, number: int) -> int | None:
        return self._by_number[number].rank if number in self._by_number else None

    @property
    def lead(self) -> HookedProcess | None:
        """The lowest rank among those that train, so that every launch has the same one's loss."""
        most = max((process.updates for process in self.processes), default=0)
        return next((p for p in self.processes if most and 2 * p.updates >= most), None)


def updates_reached(processes: Iterable[HookedProcess]) -> int:
    """By the one that is furthest behind, and still going."""
    stepping = [process for process in processes if process.updates]
    going = [process.updates for process in stepping if process.is_open]
    return min(going) if going else max((process.updates for process in stepping), default=0)


@dataclass(frozen=True)
class PrintedSteps:
    """The records of a log: their numbers, and when they came."""

    steps: Floats
    arrivals: Floats
    are_numbered: bool  # by the script; if not, they were only counted


def fit_scale(
    ends: Floats, log: PrintedSteps, keeps_epochs: bool, is_asynchronous: bool = False
) -> StepScale | None:
    """How the updates that ended at these times line up with the log. None if the log has to be
    the clock: its steps are no multiple of the updates, or it went on without them.

    With `keeps_epochs`, that also holds for a log whose numbers each stand for many updates.
    """
    if _log_went_on(ends, log):
        return None
    updates = np.searchsorted(ends, log.arrivals, "right")
    during = (updates > 0) & (log.arrivals <= ends[-1] + _LATE_LINE)
    steps, updates = log.steps[during], updates[during]
    # The median slope between records that are half the log apart, as in Theil's method.
    half = (len(steps) + 1) // 2
    rises, runs = steps[half:] - steps[:-half], updates[half:] - updates[:-half]
    if not runs.any():
        return StepScale(restepped=not log.are_numbered)
    rise, run = float(np.median(rises[runs > 0])), float(np.median(runs[runs > 0]))
    ratio = float(np.median(rises[runs > 0] / runs[runs > 0]))
    slack = 1 + _LATE_LINE * (len(ends) - 1) / max(ends[-1] - ends[0], _LATE_LINE)
    queued = _QUEUED_UPDATES if is_asynchronous else 0
    # A device's queue fills and empties, which tilts the slope of a short log either way.
    is_only_queued = (
        is_asynchronous and -slack < min(updates - steps) <= max(updates - steps) <= queued
    )
    if abs(ratio - 1) <= _WHOLE_RATIO or (
        log.are_numbered and (is_only_queued or -slack - queued < rise - run < slack)
    ):
        ratio = 1.0
    if ratio != 1 and not log.are_numbered:
        return StepScale(restepped=True)
    if ratio < 1 / (_MOST_UPDATES + 0.5):
        return None if keeps_epochs else StepScale(restepped=True)
    scale = StepScale(max(round(1 / ratio), 1), max(round(ratio), 1), is_logged=True)
    if abs(ratio * scale.updates / scale.steps - 1) > _WHOLE_RATIO:
        return None
    # A script may count from 0, and print before or after its update.
    offset = round(float(np.median(steps - updates * scale.steps / scale.updates)))
    return (
        scale
        if abs(offset) <= (_RESUMED * slack + queued) * scale.steps
        else replace(scale, offset=offset)
    )


def _log_went_on(ends: Floats, log: PrintedSteps) -> bool:
    later = log.arrivals[log.arrivals > ends[-1]]
    is_most = len(later) >= max(_OUTLASTS, len(log.arrivals) / 2)
    return is_most and later[-1] - later[0] > max(_OUTLASTS * (ends[-1] - ends[0]), _LATE_LINE)


def only_warmed_up(process: HookedProcess, ended_at: float) -> bool:
    """Whether a job that ended well did nearly all of its training out of the hooks' sight."""
    span = process.ends[-1] - process.ends[0]
    silence = ended_at - process.ends[-1]
    return process.updates < _FEW_UPDATES and silence > max(_LONG_SILENCE, _FEW_UPDATES * span)


def with_hooks(
    log: Trace, process: HookedProcess, scale: StepScale, case: Case, printed: Collection[str]
) -> Trace:
    """The log's series on the hooks' steps, with what only the hooks know.

    `printed` names the metrics that any rank's log has. The hooks' do not take their place.
    """
    ends = np.array(process.ends)
    series, warnings = dict(log.series), list(log.warnings)
    if scale.restepped:
        series = _restepped(log, ends, case)
        warnings += _meaning_warnings(log, process, case)
    has_own_wait = DATA_TIME in series or (DATA_TIME in printed and not scale.restepped)
    if not has_own_wait and (data_time := process.data_time(scale)):
        series[DATA_TIME] = data_time
    crash = log.crash
    if crash and crash.status != "diverged" and np.sum(ends > (log.crash_at or math.inf)) > 1:
        crash = None  # it trained on
    if loss := process.loss(scale):
        is_printed = LOSS in printed or case.metric(LOSS).pattern
        series[OBJECTIVE if is_printed else LOSS] = loss
        # One bad batch at the end is no divergence, where every batch is seen.
        is_lost = process.bad_losses >= min(DIVERGED_AFTER, max(process.updates // 2, 2))
        if is_lost and not is_printed and case.metric(LOSS).gates:
            crash = with_divergence(crash, loss, warnings)
    return replace(
        log,
        format=log.format if len(log.steps) else HOOKS_ALONE,
        steps=scale.steps_of(len(ends)),
        arrivals=ends[scale.updates - 1 :: scale.updates],
        series=series,
        crash=crash,
        warnings=tuple(warnings),
        scale=scale,
        samples_per_step=process.samples_per_step(scale),
    )


def _restepped(log: Trace, ends: Floats, case: Case) -> dict[str, Series]:
    """Each record at the update that it followed. A time per record is no time per update."""
    arrivals = np.append(0.0, [] if log.arrivals is None else log.arrivals)
    restepped = {}
    for name, series in log.series.items():
        rule = case.metric(name)
        if name not in (STEP_TIME, DATA_TIME) or rule.pattern or rule.limits:
            printed_at = arrivals[np.searchsorted(log.steps, series.steps, "right")]
            steps = np.searchsorted(ends, printed_at, "right").astype(np.int64)
            restepped[name] = replace(series, steps=steps)
    return restepped


def _meaning_warnings(log: Trace, process: HookedProcess, case: Case) -> list[str]:
    """On the suite's settings that seem to have been written for the log's lines."""
    per_line = process.updates / max(len(log.steps), 1)
    samples = process.samples_per_step(StepScale()) or 0
    settings = {
        "`steps`": case.steps and case.steps < per_line,
        "`samples_per_step`": (case.samples_per_step or 0) > 2 * samples,
        "the limit on step_time": case.metric(STEP_TIME).limits and STEP_TIME not in log.series,
    }
    named = [name for name, is_suspect in settings.items() if is_suspect]
    if not (named and len(log.steps) and per_line >= 2):
        return []
    return [
        f"the log does not number its steps, so for {' and '.join(named)} a step is one update of "
        "the optimizer; with `hooks = false` it is one line of the log"
    ]

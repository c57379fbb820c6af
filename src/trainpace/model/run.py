"""One launch of one case: the series that its log held, and the run that summarises them.

The fields of `Series`, `Run` and `Context` are stored by name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trainpace.model.machine import Machine
from trainpace.model.metric import STEP_TIME, THROUGHPUT, Better, Clock, declaration
from trainpace.model.packages import Packages
from trainpace.model.profile import Profile

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# log: the script printed it. clock: trainpace timed it. sampled: telemetry.
# derived: worked out from other series.
Origin = Literal["log", "clock", "sampled", "derived"]
# What a series' values mean. Those of different bases are never on one scale in a history.
# log: what they would without hooks. hook: its steps are the optimizer's and not the log's, or
# only hooks give it. objective: a loss that the script did not print.
Basis = Literal["log", "hook", "objective"]
Scope = Literal["device", "total"]
Status = Literal["ok", "failed", "timeout", "oom", "diverged"]
# Why trainpace ended a launch: the suite's `steps` or `duration`, a steady speed, or a hang.
Stop = Literal["steps", "duration", "steady", "stalled"]
Schedule = Literal["launches", "turns"]
# "rank", "node", "last_step", "straggler" and "log", and such of step_time, data_time, throughput,
# memory and loss as that rank gave.
RankSummary = Mapping[str, float | str | None]

HOOKS_ALONE = "hooks"  # the format of a run whose log has no records
# The warning of a run whose `scope_is_assumed`.
UNKNOWN_SCOPE = (
    "the log does not say whose throughput it prints, so it is taken to be one device's; "
    'if it is the whole job\'s, set scope = "total" for the metric'
)


@dataclass(frozen=True, eq=False)
class Series:
    """One metric over one launch. Times are in s and memory in MiB."""

    unit: str
    better: Better | None
    steps: Ints  # never decreasing
    values: Floats  # every record, warm-up included
    origin: Origin = "log"
    scope: Scope | None = None  # of a throughput, where it is known
    # True when `values` are running means as printed. A reader that can undo the averaging puts
    # each interval's own value in `recovered`, which the summary then uses.
    cumulative: bool = False
    recovered: Floats | None = None
    warmup: int = 0  # leading records left out of `value`
    value: float | None = None  # the summary, once there is one
    rounding: float = 0.0  # the share of `value` that the printed digits leave open, either way
    smoothed: bool = False  # a progress bar's own estimate, which lags behind the steps
    basis: Basis = "log"
    # For a short constant such as 0.1: its `rounding`, if it was rounded. That it equals another
    # launch's is then no sign that nothing changed.
    unseen: float = 0.0

    @property
    def own_values(self) -> Floats:
        """Each record's own value, with any running mean undone."""
        return self.values if self.recovered is None else self.recovered

    @property
    def is_running_mean(self) -> bool:
        """Whether it has only means since the start, which could not be undone."""
        return self.cumulative and self.recovered is None


@dataclass(frozen=True)
class Crash:
    """Trouble that the log itself shows."""

    status: Literal["failed", "oom", "diverged"]
    cause: str


@dataclass(frozen=True)
class Mark:
    """A field that was read, by its place in the text of an excerpt."""

    start: int
    end: int
    name: str


@dataclass(frozen=True)
class Excerpt:
    """One record as the log has it, which may take several lines."""

    text: str
    marks: tuple[Mark, ...]
    left: tuple[str, ...]  # the labels of the fields that were not read


@dataclass(frozen=True)
class StepScale:
    """How the optimizer's updates, which hooks count, line up with the script's steps.

    So many `updates` make so many `steps`, and one of the two is 1.
    """

    updates: int = 1
    steps: int = 1
    offset: int = 0  # the step before the first, where the log counts on from a checkpoint
    is_logged: bool = False  # the log has shown this; if not, an update is taken for a step
    restepped: bool = False  # the log counts something else, so its records are placed by time

    def step_at(self, updates: int) -> int:
        return self.offset + updates // self.updates * self.steps

    def updates_for(self, step: int) -> int:
        """The fewest that reach the step."""
        return -((self.offset - step) // self.steps) * self.updates

    def steps_of(self, updates: int) -> Ints:
        """The step of each record that so many updates make."""
        return self.offset + self.steps * np.arange(1, updates // self.updates + 1, dtype=np.int64)

    def per_step(self, amounts: Floats) -> Floats:
        """An amount for each update, as an amount per step for each record."""
        whole = amounts[: len(amounts) - len(amounts) % self.updates]
        per_step: Floats = whole.reshape(-1, self.updates).sum(axis=1) / self.steps
        return per_step


@dataclass(frozen=True, eq=False)
class Trace:
    """What a reader found in the log of one launch, before anything is concluded from it."""

    format: str
    steps: Ints  # one for each training record, increasing across epochs
    series: Mapping[str, Series]
    arrivals: Floats | None = None  # for each record of a live log, when it was printed
    crash: Crash | None = None
    warnings: tuple[str, ...] = ()
    tail: tuple[str, ...] = ()  # the last lines, cleaned
    crash_at: float | None = None  # in a live log, when the last sign of a crash was printed
    # Where hooks gave the steps and their arrivals:
    scale: StepScale | None = None
    samples_per_step: float | None = None
    excerpts: tuple[Excerpt, ...] = ()  # of a saved log, if they were asked for
    last_words: str = ""  # of a live log that has ended: its best account of an exit with no crash


@dataclass(frozen=True, eq=False)
class Run:
    """One launch of one case, summarised. It is the sample that intervals come from."""

    source: str  # the case's name, or the path of a log that was read
    status: Status
    metrics: Mapping[str, Series] = field(default_factory=dict)
    format: str = ""
    cause: str | None = None  # why the status is not ok
    tail: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    first_step: int | None = None
    last_step: int | None = None
    stop: Stop | None = None
    exit_code: int | None = None
    seconds: float = 0.0  # machine time spent on it
    seed: int | None = None
    log: str | None = None  # where its output is kept
    side: str = ""  # of a comparison
    schedule: Schedule = "launches"
    steadying: tuple[str, ...] = ()  # what was done to make its speed repeatable
    ranks: tuple[RankSummary, ...] = ()  # of a job with more than one
    ran_on: bool = False  # it went past the other launches of its comparison, and is no sample
    failure: Literal["no_steps", "command_missing"] | None = None  # those that are treated apart
    scope_is_assumed: bool = False  # its throughput is one device's only because nothing said whose
    hooked: bool = False  # its steps were timed by hooks, and not by the arrival of lines
    updates_per_step: float = 1.0  # of the optimizer, as far as hooks and the log have shown
    packages: Packages | None = None  # that it imported; None if no Python of it told
    # These three are never stored.
    excerpts: tuple[Excerpt, ...] = ()  # of a log that was read, if they were asked for
    profile: Profile | None = None  # of a launch that was made for it
    is_countable: bool = field(default=False, compare=False)  # its framework has exact counts

    @property
    def scale(self) -> StepScale:
        """Of a run that hooks timed."""
        ratio = self.updates_per_step
        updates, steps = max(round(ratio), 1), max(round(1 / ratio), 1)
        return StepScale(updates, steps, (self.first_step or steps) - steps)

    @property
    def failure_text(self) -> str:
        """Why it is not ok. An imported run may have a status and no more."""
        if self.status == "failed":
            return self.cause or "no cause was recorded"
        return f"{self.status}: {self.cause}" if self.cause else self.status

    def value(self, metric: str) -> float | None:
        """A metric's summary. A crash is never a number."""
        series = self.metrics.get(metric)
        return series.value if series and self.status == "ok" else None

    def clock(self, metric: str) -> Clock | None:
        """What one of its metrics was timed by. None for one that is not timed."""
        series = self.metrics[metric]
        usual = declaration(metric, series.unit).clock
        if metric == THROUGHPUT and series.origin == "derived":
            series = self.metrics.get(STEP_TIME, series)
        if series.origin == "clock":
            return "hook" if self.hooked else "lines"
        return "probe" if usual == "log" and self.format == "probe" else usual

    def without_assumed_scope(self) -> "Run":
        """For where several sizes together can tell whose throughput it has."""
        if not (self.scope_is_assumed and THROUGHPUT in self.metrics):
            return self
        metrics = {**self.metrics, THROUGHPUT: replace(self.metrics[THROUGHPUT], scope=None)}
        warnings = tuple(text for text in self.warnings if text != UNKNOWN_SCOPE)
        return replace(self, metrics=metrics, warnings=warnings, scope_is_assumed=False)


def warnings_of(runs: Sequence[Run]) -> dict[str, str]:
    """For each warning, its words with how many launches gave it, if that was not all of them.

    One launch's luck, such as a rank that lagged, must not read as the job's habit.
    """
    worded = {}
    for text in dict.fromkeys(text for run in runs for text in run.warnings):
        giving = [run for run in runs if text in run.warnings]
        # Rounds of turns measure less, and so have less to warn of.
        schedules = {run.schedule for run in giving}
        total = sum(run.schedule in schedules for run in runs)
        is_all = len(giving) == total
        worded[text] = text if is_all else f"{text} (in {len(giving)} of {total} launches)"
    return worded


@dataclass(frozen=True)
class Context:
    """What the store keeps beside a run, to place it in a history."""

    time: datetime  # with a zone
    machine: Machine = field(default_factory=Machine)
    commit: str | None = None
    dirty: bool = False
    mainline: bool = False  # False for pull requests, dirty trees and comparisons
    software: Mapping[str, str] = field(default_factory=dict)
    round: str | None = None  # the uid of the round that it was launched for

"""A round: one launch of each side of a case, with one seed; and how its sides take turns."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from trainpace.model.comparison import Report
from trainpace.model.history import Bisection
from trainpace.model.run import Run, Schedule, StepScale

# Taking turns: what is known of a job beforehand, the plan, and what a round of it gave.

ScheduleChoice = Literal["auto", "turns", "launches"]

NO_LAST_STEP = 2**62

# No side is left paused for longer. NCCL's watchdog waits 10 minutes, and torchrun's 30 s or more.
LONGEST_PAUSE = 10.0


@dataclass(frozen=True)
class StepBreakdown:
    """Where a step's time went, in seconds per step, for the thread that trains."""

    step: float
    queued: float  # ready to run while another process, or a virtual machine's host, had the CPU
    waiting: float  # asleep: on I/O, a loader or a lock
    error: float = 0.0  # of `waiting`, where only some of the steps were timed

    @property
    def unqueued(self) -> float:
        return self.step - self.queued

    def with_steal_error(self, stolen: float) -> "StepBreakdown":
        """In a thread that also sleeps, the share of time that a host took looks like sleep."""
        mistaken = min(stolen * (self.unqueued - self.waiting), self.waiting)
        return replace(self, error=self.error + max(mistaken, 0) / 2)


@dataclass(frozen=True)
class JobTraits:
    """How a job behaved in the steady state of an ordinary launch."""

    pace: StepBreakdown
    kernel: float = 0.0  # seconds per step in the kernel, which is where page faults go
    trainer: int = 0  # which process trains, counting from the oldest
    threads: int = 1  # that were at work, in all its processes
    sleeps: bool = False  # the thread that trains does, more than once in a while
    record_steps: int = 1  # steps from one record to the next
    longest_gap: float = 0.0  # seconds between two records
    stalls: frozenset[int] = frozenset()  # steps that took far longer than the rest
    steady_from: int = 1
    bunched: bool = False  # records came several at a time
    ports: frozenset[int] = frozenset()  # that it listened on
    checkpoints: frozenset[str] = frozenset()  # files that it wrote outside {output}
    gpu_processes: int = 0
    gpu_share: float | None = 0.0  # of its fullest device's memory; None if NVML cannot tell
    free_memory: float = float("inf")  # MiB that the host had left afterwards
    scale: StepScale | None = None  # where hooks timed it
    hooked_processes: int = 0
    is_asynchronous: bool = False  # its steps return before its device has finished them


@dataclass(frozen=True)
class Steadying:
    """What is done to every side alike to make its speed repeatable."""

    cpus: int | None = None  # all sides get the same ones
    allocator: bool = False
    hash_seed: bool = False
    unqueued: bool = False  # time lost to other processes is left out


@dataclass(frozen=True)
class TurnPlan:
    """How the sides of a round are to take turns."""

    records: int  # timed in a turn, on average
    settle: int  # at the start of a turn, not timed
    record_steps: int
    first_step: int  # turns begin here, after the warm-up
    last_step: int
    trainers: tuple[int, ...]  # each side's JobTraits.trainer
    start_together: bool = True
    steadying: Steadying = Steadying()
    stalls: frozenset[int] = frozenset()  # of any side
    # The rest is for turns that hooks hand over.
    scales: tuple[StepScale, ...] = ()  # each side's
    seconds: float | None = None  # of turns, after which they end short of `last_step`
    samples_memory: bool = False
    # The sides run a turn at the same time on one CPU, whose scheduler alternates them within a
    # step. None until their first turns have shown whether that is worth it.
    shares_cpu: bool | None = False

    @property
    def by_hooks(self) -> bool:
        return bool(self.scales)


@dataclass(frozen=True)
class TurnRequest:
    """What is asked of a round that has to make its own plan."""

    steady: bool
    insist: bool  # the user has asked for turns
    seconds: float | None = None  # that the round should take at most


@dataclass(frozen=True)
class TurnRound:
    """What the executor gave for a round of turns."""

    seconds: float
    runs: tuple[Run, ...] = ()  # one for each job, or none if there was trouble
    paces: tuple[StepBreakdown, ...] = ()
    trouble: str | None = None
    # From a round that made its own plan: that, and how each job ran before its first pause.
    plan: TurnPlan | None = None
    openings: tuple[tuple[Run, JobTraits], ...] = ()
    unpaused: tuple[StepBreakdown, ...] = ()  # each again, steadied, if the turns differed from it
    # Or else the job that went on as an ordinary launch. Those before it were given up.
    alone: tuple[Run, JobTraits | None] | None = None


BASE, HEAD = "base", "head"


def new_uid() -> str:
    """An id that is the same in every store."""
    return uuid.uuid4().hex


@dataclass(frozen=True, eq=False)
class Round:
    """The launches that were made together, and how they were made.

    A round that was set aside has no runs. It is kept for its time and for what it discards.
    """

    runs: tuple[Run, ...]  # in the order of their launches; each names its side
    case: str = ""  # the name of the first head's case
    comparison: str = ""  # shared by the rounds that one report rests on, and that report's uid
    number: int = 0  # among the rounds of its case in that comparison, from 0
    seed: int | None = None
    schedule: Schedule = "launches"
    seconds: float = 0.0  # machine time, with any launch that only checked on the round
    paired: bool = True  # False for runs that were not measured side by side
    traits: Mapping[str, JobTraits] = field(
        default_factory=dict
    )  # by side, where they were sampled
    # The rounds up to this one that no longer count: those in turns, if pausing proved unsound;
    # or all, if later steps looked worse and measuring began again to reach them.
    discards: Literal["turns", "all"] | None = None
    trouble: str | None = None  # what went wrong in turns
    uid: str = field(default_factory=new_uid)

    @staticmethod
    def unpaired(base: Sequence[Run], head: Sequence[Run]) -> "Round":
        """Saved logs or stored runs, any number a side, as the sides BASE and HEAD."""
        runs = [
            replace(run, side=side) for side, runs in ((BASE, base), (HEAD, head)) for run in runs
        ]
        return Round(tuple(runs), paired=False)

    @property
    def ran_on(self) -> bool:
        """Whether it went past the step at which the other rounds were stopped."""
        return any(run.ran_on for run in self.runs)

    def runs_of(self, side: str | None) -> list[Run]:
        return [run for run in self.runs if run.side == side]


def counted(rounds: Sequence[Round]) -> list[Round]:
    """Those that no round has discarded. One that only checked on the others has no runs."""
    kept: list[Round] = []
    for round in rounds:
        kept += [round] if round.runs else []
        if round.discards == "all":
            kept = []
        elif round.discards == "turns":
            kept = [earlier for earlier in kept if earlier.schedule != "turns"]
    return kept


@dataclass(frozen=True)
class PullRequest:
    """A pull request on GitHub, or a merge request on GitLab."""

    forge: Literal["github", "gitlab"]
    number: int
    title: str = ""


@dataclass(frozen=True)
class Occasion:
    """What a comparison was made for, which its report does not say."""

    branch: str = ""  # that was checked out, or that the pull request comes from
    pull_request: PullRequest | None = None
    is_trial: bool = False  # a step of a bisection, under that search's own gate and tolerance
    adds_packages: bool = False  # --base-with and --head-with set its sides apart too


@dataclass(frozen=True)
class StoredReport:
    """A comparison's report, as it was given; or a bisection, with a report of its two ends."""

    uid: str  # its rounds' `comparison`
    time: datetime  # with a zone
    report: Report
    occasion: Occasion = Occasion()
    bisection: Bisection | None = None

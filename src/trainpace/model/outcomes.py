"""What the commands return, other than a comparison's report or a history, and the flags that
settle what a file leaves open.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from trainpace.model.case import Case, topology_label
from trainpace.model.comparison import Result, Side, Verdict
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Machine, Usage
from trainpace.model.metric import Better
from trainpace.model.run import Basis, Run, Schedule, Scope, Status


@dataclass(frozen=True)
class Measurement:
    """Runs that were measured or read, with nothing to compare them with."""

    runs: tuple[Run, ...]
    broken: tuple[Result, ...] = ()  # limits, and KPIs that did not pass
    side: Side | None = None  # None for logs that were only read
    machine: Machine | None = None
    notes: tuple[str, ...] = ()
    judged: tuple[Result, ...] | None = None  # Paddle CE KPIs against their baselines
    usage: Usage | None = None
    method_notes: tuple[str, ...] = ()  # on how it was measured

    def exit_code(self) -> int:
        failed = any(run.status != "ok" for run in self.runs)
        return int(failed or any(result.gate for result in self.broken))


@dataclass(frozen=True)
class Listing:
    """The cases of a suite, and what could not be made out about it."""

    cases: tuple[Case, ...]
    unreadable: Mapping[str, str] = field(default_factory=dict)  # why, by the case's name
    warnings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # likewise


@dataclass(frozen=True)
class CaseNoise:
    """The noise of one case under one schedule."""

    case: str
    schedule: Schedule
    rounds: int
    error: float  # the root mean square change in one round, which ought to be zero
    round_seconds: float
    # For each budget in seconds, the smallest change that it tells from none 19 times in 20.
    resolves: Mapping[float, float | None]


@dataclass(frozen=True)
class Calibration:
    """What identical code on both sides showed of a machine's noise."""

    machine: Machine
    noise: tuple[CaseNoise, ...]
    advice: tuple[str, ...]


# weak: each device keeps its batch. strong: the devices share one batch. mixed: neither.
ScalingMode = Literal["weak", "strong", "mixed"]

CONFIDENCE = 0.95  # of a curve's intervals; the conventional level


@dataclass(frozen=True)
class ScalingOverrides:
    """What the user says where the logs leave it open."""

    mode: Literal["weak", "strong"] | None = None
    scope: Scope | None = None  # of the throughput that the job prints


@dataclass(frozen=True)
class ScalePoint:
    """One size of one job. Under three launches there are no intervals; after a crash, no value."""

    case: str
    nodes: int
    devices: int  # on each node
    ideal: float = 1.0  # its devices over the baseline's
    launches: int = 0
    step_time: float | None = None
    throughput: float | None = None  # of all devices together, in the curve's unit
    throughput_low: float | None = None
    throughput_high: float | None = None
    speedup: float | None = None  # over the curve's baseline
    low: float | None = None
    high: float | None = None
    failed: bool = False
    cause: str | None = None  # why it has no value
    tail: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices

    @property
    def label(self) -> str:
        return topology_label((self.nodes, self.devices))

    @property
    def efficiency(self) -> float | None:
        return self.of_ideal(self.speedup)

    def of_ideal(self, speedup: float | None) -> float | None:
        return None if speedup is None else speedup / self.ideal


@dataclass(frozen=True)
class Curve:
    """The cases that differ only in their nodes and devices."""

    name: str
    points: tuple[ScalePoint, ...]  # fewest devices first; the first is the baseline
    unit: str = ""  # of the throughput; empty where the job shows only a step time
    mode: ScalingMode = "weak"
    basis: str = ""  # in words, how the mode and the total were arrived at
    assumed: bool = False  # neither the logs nor the user settled that
    warnings: tuple[str, ...] = ()
    source: str = ""  # of stored runs: their commit, date and machine


@dataclass(frozen=True)
class Scaling:
    """How the speed of jobs grows with their devices."""

    curves: tuple[Curve, ...]
    side: Side | None = None  # None where it comes from stored runs
    machine: Machine | None = None
    notes: tuple[str, ...] = ()
    broken: tuple[Result, ...] = ()  # limits
    seconds: float | None = None  # measuring time
    usage: Usage | None = None
    method_notes: tuple[str, ...] = ()  # on how it was measured

    def exit_code(self) -> int:
        """As `run`. Stored runs only inform."""
        failed = any(point.failed for curve in self.curves for point in curve.points)
        breaks_limit = any(result.gate for result in self.broken)
        return int(self.side is not None and (failed or breaks_limit))


@dataclass(frozen=True)
class RecordCounts:
    """How many records of each kind went from one store to another."""

    runs: int = 0
    annotations: int = 0
    logs: int = 0

    def __add__(self, other: "RecordCounts") -> "RecordCounts":
        return RecordCounts(
            self.runs + other.runs, self.annotations + other.annotations, self.logs + other.logs
        )


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    contents: RecordCounts
    file: str
    store: str


@dataclass(frozen=True)
class Synced:
    """What `sync` exchanged with the history branch."""

    pulled: RecordCounts
    pushed: RecordCounts
    unpushed: RecordCounts  # what a pull-only sync left in the store
    remote: str | None  # safe to show; None where the branch is kept in the repository itself
    branch: str
    commit: str | None  # the branch's tip; None if there is no such branch yet
    store: str


@dataclass(frozen=True)
class Post:
    """One thing that `publish` did on GitHub or GitLab."""

    what: str  # comment, status, step summary, monthly issue, regression issue
    action: str  # created, updated, closed, left alone, ...
    where: str = ""


@dataclass
class Published:
    """What `publish` did with a report."""

    verdict: Verdict
    passed: bool  # whether the gate holds, once a label has had its say
    accepted_by: list[str] = field(default_factory=list)  # the labels that accepted something
    url: str = ""  # of the comment
    posts: list[Post] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None  # why publishing stopped short
    preview: str | None = None  # of a dry run: the Markdown that would be posted


@dataclass(frozen=True)
class Cluster:
    """A cloud cluster that trainpace started."""

    name: str
    region: str
    state: Literal["in use", "left over", "removed"]
    instances: tuple[str, ...]
    types: tuple[str, ...]  # one for each instance
    started: datetime
    deadline: datetime | None  # when its nodes end themselves


@dataclass(frozen=True)
class Clusters:
    """The cloud clusters that still have nodes."""

    found: tuple[Cluster, ...]
    regions: tuple[str, ...]  # those that answered
    notes: tuple[str, ...] = ()
    complete: bool = True  # False if something that was to be removed may still be there

    def exit_code(self) -> int:
        return 0 if self.complete else 2


# What the user adds to an import, and what came of it.

DateOrder = Literal["day-first", "month-first"]

ANY = ""  # the key of a unit or a direction that was given without a name
DIRECTIONS: dict[str, Better] = {
    **dict.fromkeys(("lower", "low", "less", "smaller", "min", "down"), "lower"),
    **dict.fromkeys(("higher", "high", "more", "bigger", "larger", "max", "up"), "higher"),
}


@dataclass(frozen=True)
class ImportOverrides:
    """What the flags supply where a file is silent."""

    commit: str | None = None
    time: str | None = None
    case: str | None = None
    units: Mapping[str, str] = field(default_factory=dict)  # by metric or case
    directions: Mapping[str, Better] = field(default_factory=dict)  # likewise
    dates: DateOrder | None = None
    apart: bool = False  # keep it out of the main line's history


class PointSource(NamedTuple):
    """What the points of one run share. Tuples, as a history has millions of these."""

    case: str
    time: datetime
    commit: str | None
    status: Status
    machine: str
    mainline: bool


class PointValue(NamedTuple):
    """What one point has of its own."""

    metric: str
    unit: str
    better: Better | None
    value: float | None
    basis: Basis = "log"


@dataclass(frozen=True)
class ImportedFile:
    """What `import` found in one file."""

    source: str
    format: str
    cases: int
    points: int
    added: int
    notes: tuple[str, ...] = ()

    @property
    def known(self) -> int:
        return self.points - self.added


@dataclass(frozen=True)
class Imported:
    """What `import` added to the store."""

    files: tuple[ImportedFile, ...]
    store: str
    notes: tuple[str, ...] = ()
    dry_run: bool = False

    @property
    def added(self) -> int:
        return sum(file.added for file in self.files)

    @property
    def known(self) -> int:
        return sum(file.known for file in self.files)


def parse_better(text: str) -> Better:
    word = text.strip().lower().replace("_", " ").removesuffix(" is better")
    if word not in DIRECTIONS:
        raise TrainpaceError(f"'{text}' is not a direction; write lower or higher")
    return DIRECTIONS[word]


def by_name(texts: list[str] | None) -> dict[str, str]:
    """From VALUE or NAME=VALUE. A case's name may hold equals signs of its own."""
    return {name.strip(): value for name, _, value in (t.rpartition("=") for t in texts or ())}

"""The main line's history: its series, the changes in them, and what people said of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import ClassVar, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from trainpace.model.causes import Flame
from trainpace.model.comparison import Result, Verdict
from trainpace.model.machine import Machine
from trainpace.model.metric import Better
from trainpace.model.packages import PackageChange, Packages
from trainpace.model.run import Basis, Floats, Ints, Status

# What people say about a history. A record is never changed or deleted: a later one undoes it.


def short_id(uid: str) -> str:
    """What people type. It is the end, since the uids of imported runs start with their time."""
    return uid[-10:]


@dataclass(frozen=True)
class Note:
    """What every record has: who said it, why and when."""

    kind: ClassVar[str]

    uid: str  # the same in every store
    who: str
    why: str
    when: datetime


@dataclass(frozen=True)
class AcceptedLevel:
    """The point of one series that stands for its new level."""

    case: str  # as it was named then
    metric: str
    machine: str
    commit: str | None
    time: datetime
    value: float
    unit: str


@dataclass(frozen=True)
class Acceptance(Note):
    """New levels are fine, so each series' baseline starts again from its own."""

    kind: ClassVar[str] = "accept"

    levels: tuple[AcceptedLevel, ...]


@dataclass(frozen=True)
class Exclusion(Note):
    """Runs that count in no verdict. A later run of the same commit or day does count."""

    kind: ClassVar[str] = "exclude"

    runs: tuple[str, ...]  # uids


@dataclass(frozen=True)
class Rename(Note):
    """The runs of each old name are part of the new one's history."""

    kind: ClassVar[str] = "rename"

    cases: tuple[tuple[str, str], ...]  # the old name and the new


@dataclass(frozen=True)
class Undo(Note):
    """Takes an earlier record back."""

    kind: ClassVar[str] = "undo"

    target: str  # the uid of an acceptance, an exclusion or a rename


Annotation = Acceptance | Exclusion | Rename | Undo


class Annotations:
    """A store's records, oldest first, and what those still in force come to."""

    def __init__(self, records: Iterable[Annotation] = ()) -> None:
        self.records = tuple(sorted(records, key=lambda record: (record.when, record.uid)))
        self.undone = {record.target: record for record in self.records if isinstance(record, Undo)}
        in_force = [record for record in self.records if record.uid not in self.undone]
        self.acceptances = tuple(record for record in in_force if isinstance(record, Acceptance))
        self.renames = tuple(record for record in in_force if isinstance(record, Rename))
        exclusions = (record for record in in_force if isinstance(record, Exclusion))
        self.excluded = {uid: record for record in exclusions for uid in record.runs}
        self._next: dict[str, str] = {}
        for rename in self.renames:
            for old, new in rename.cases:
                # Stores that were apart may bring renames that contradict. The earlier one holds.
                if old not in self._next and self.name(new) != old:
                    self._next[old] = new

    def name(self, case: str) -> str:
        """What the case is called today."""
        while case in self._next:
            case = self._next[case]
        return case

    def names(self, case: str) -> list[str]:
        """Every name that the case's runs may be stored under, today's first."""
        today = self.name(case)
        return [today, *(old for old in self._next if self.name(old) == today)]


# A track: the main line's history of one metric of one case on one machine.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# Where a series' values came from, as it follows "its values are".
_BASIS_WORDS: dict[str, str] = {
    "log": "as the log gives them",
    "hook": "as the step hooks measure them",
    "objective": "of the loss that the step hooks read",
}


def series_label(metric: str, basis: Basis) -> str:
    """Tells apart the series of one metric in a list."""
    return metric if basis == "log" else f"{metric} (hooks)"


def basis_words(basis: Basis) -> str:
    """A newer release may have stored a basis that this one does not know."""
    return _BASIS_WORDS.get(basis, f"of the basis '{basis}'")


def to_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def from_microseconds(count: int) -> datetime:
    return _EPOCH + count * _MICROSECOND


@dataclass(frozen=True)
class Environment:
    """The hardware and software that a run had."""

    machine: Machine
    software: Mapping[str, str]  # Python and the frameworks that were installed
    packages: Packages = field(default_factory=dict)  # that the job imported

    def facts(self) -> dict[str, str]:
        """Those that are known. The size of memory is left out: it varies among like runners."""
        machine = self.machine
        facts = {
            "CPU": f"{machine.cpus}× {machine.cpu}" if machine.cpus else machine.cpu,
            "GPU": f"{machine.gpus}× {machine.gpu}" if machine.gpus else machine.gpu,
            "driver": machine.driver,
            "system": machine.system,
            **dict(sorted(self.software.items())),
        }
        return {name: value for name, value in facts.items() if value}


@dataclass(frozen=True)
class Accepted:
    """An acceptance, as it bears on one track."""

    run: int  # the entry that stands for the new level
    level: AcceptedLevel
    record: Acceptance

    @property
    def sentence(self) -> str:
        record = self.record
        return f"accepted by {record.who} on {record.when:%Y-%m-%d}: {record.why}".rstrip(": ")


@dataclass(frozen=True)
class TrackHead:
    """What is known of a track without reading its entries."""

    case: str
    metric: str
    machine: str
    unit: str
    better: Better | None
    points: int
    newest: datetime
    basis: Basis = "log"


@dataclass(frozen=True, eq=False)
class Track:
    """One entry for each run, as columns of one length. The store gives them oldest first.

    Values of different units or bases are never mixed: a metric has a track for each.
    """

    case: str  # as it is named today
    metric: str
    machine: str
    unit: str
    better: Better | None
    runs: Ints  # ids within one store, for `Store.entry`
    times: Ints  # microseconds since 1970, UTC
    commits: Sequence[str | None]
    values: Floats  # NaN where the run did not finish, or gave no number
    statuses: Sequence[Status]
    environments: Sequence[str]  # keys of `Store.environments`
    excluded: NDArray[np.bool_]
    acceptances: tuple[Accepted, ...] = ()  # in the order they were recorded
    basis: Basis = "log"

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def usable(self) -> NDArray[np.bool_]:
        """The entries that have a number and are not excluded."""
        return ~(np.isnan(self.values) | self.excluded)

    def time(self, index: int) -> datetime:
        return from_microseconds(int(self.times[index]))

    def accepted(self) -> dict[int, Accepted]:
        """By the index of the entry, for those that are still in the track."""
        return {
            index: accepted
            for accepted in self.acceptances
            for index in np.flatnonzero(self.runs == accepted.run).tolist()
        }

    def level_at(self, index: int) -> AcceptedLevel:
        """The entry, as an acceptance would record it."""
        where = self.case, self.metric, self.machine, self.commits[index], self.time(index)
        return AcceptedLevel(*where, float(self.values[index]), self.unit)

    def take(self, which: Ints | NDArray[np.bool_] | Sequence[int] | slice) -> "Track":
        """Some of the entries, or all in another order."""
        index = which if isinstance(which, slice | np.ndarray) else np.array(which, np.int64)
        chosen = np.arange(len(self))[index]
        places = chosen.tolist()
        return replace(
            self,
            runs=self.runs[chosen],
            times=self.times[chosen],
            commits=[self.commits[place] for place in places],
            values=self.values[chosen],
            statuses=[self.statuses[place] for place in places],
            environments=[self.environments[place] for place in places],
            excluded=self.excluded[chosen],
        )


# The lasting changes in a history.


@dataclass(frozen=True)
class Change:
    """A lasting change in one series."""

    case: str
    metric: str
    machine: str
    kind: Literal["step", "drift"]
    verdict: Verdict  # regression, improvement, or inconclusive where neither is known to be so
    commit: str | None  # the first point that differs
    time: datetime
    previous_commit: str | None
    previous_time: datetime
    last_commit: str | None  # where the new level is reached; a step's own commit
    last_time: datetime
    before: float
    after: float
    change: float | None
    unit: str
    better: Better | None
    first_point: int  # `previous_commit` and `last_commit`, among the series' points
    last_point: int
    environment: tuple[str, ...] = ()  # what else changed there, such as "driver 535 to 550"
    accepted: bool = False
    twin: bool = False  # the same change of speed as another row, in other units
    cause: str | None = None
    basis: Basis = "log"
    packages: tuple[PackageChange, ...] = ()  # that the job imported differently from there on
    same_code: bool = False  # and nothing but pins differs between its two commits


@dataclass(frozen=True)
class ChangeGroup:
    """Changes that one commit can account for."""

    commit: str | None
    time: datetime
    previous_commit: str | None
    changes: tuple[Change, ...]

    @property
    def last_drift(self) -> Change | None:
        """Of a group of drifts, the one that ends last."""
        is_drift = self.changes[0].kind == "drift"
        return max(self.changes, key=lambda change: change.last_time) if is_drift else None

    @property
    def ends(self) -> tuple[str | None, str | None]:
        """The two commits that its heading names."""
        drift = self.last_drift
        return (self.commit, drift.last_commit) if drift else (self.previous_commit, self.commit)


@dataclass(frozen=True)
class Handover:
    """A case went on on other hardware. The two histories are not compared."""

    case: str
    previous_machine: str
    machine: str
    previous_commit: str | None
    commit: str | None
    time: datetime


@dataclass(frozen=True)
class Changes:
    """What the `changes` command found."""

    findings: tuple[ChangeGroup, ...]  # oldest first
    series: int = 0  # how many were looked at
    handovers: tuple[Handover, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def rows(self) -> list[Change]:
        return [change for finding in self.findings for change in finding.changes]


# A history as people look it over: its points with what was said of them, and those records.


class Mark(TypedDict):
    """A record, as JSON shows it beside a point."""

    id: str
    who: str
    why: str
    when: str


def mark_of(note: Note) -> Mark:
    return Mark(id=short_id(note.uid), who=note.who, why=note.why, when=note.when.isoformat())


@dataclass(frozen=True)
class StoredPoint:
    """One metric of one stored run. A run that did not finish has no value."""

    case: str
    metric: str
    commit: str | None
    time: datetime
    value: float | None
    unit: str
    status: Status
    better: Better | None
    machine: str
    mainline: bool = True
    run: str = field(default="", compare=False)  # the short id, which may differ between stores
    excluded: Mark | None = None
    accepted: Mark | None = None
    basis: Basis = "log"


@dataclass(frozen=True)
class ListedRun:
    """What is known of a stored run without reading its series."""

    id: int  # within one store; it grows in the order stored
    uid: str
    case: str  # as it is named today
    machine: str  # likewise
    time: datetime
    commit: str | None
    status: Status
    mainline: bool
    dirty: bool
    excluded: bool
    side: str
    turns: bool
    ran_on: bool
    derived: bool  # a figure worked out from launches, such as a speed-up, and no launch itself


@dataclass(frozen=True)
class AnnotationList:
    """Records of one kind: the one that was just made or undone, or else all of them."""

    kind: str
    records: tuple[Annotation, ...]
    undone: Mapping[str, Undo] = field(default_factory=dict)  # by the uid of what it undid
    runs: Mapping[str, ListedRun] = field(default_factory=dict)  # those that exclusions name
    listing: bool = False  # these are all the records, and none was just made
    dry_run: bool = False
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # Paddle CE baselines that were written


# The search for the commit that made a case worse, and what it found.

TrialPurpose = Literal["ends", "narrow", "confirm"]
TrialOutcome = Literal["good", "bad", "skipped"]


@dataclass(frozen=True)
class Trial:
    """One side-by-side comparison, and what it says of its head."""

    purpose: TrialPurpose
    base: str
    head: str
    outcome: TrialOutcome
    result: Result
    seconds: float = 0.0
    others: tuple[str, ...] = ()  # cases and metrics that are worse too
    flames: tuple[Flame, ...] = ()
    packages: tuple[PackageChange, ...] = ()  # that its sides imported differently
    is_left_out: bool = False  # its head turned out to be a release for another Python

    @property
    def sure(self) -> bool:
        return self.result.verdict != "inconclusive"


@dataclass(frozen=True)
class Bisection:
    """What a search found: a commit or a release, or else the reason why none is named."""

    commit: str | None
    reason: str
    trials: tuple[Trial, ...] = ()
    candidates: tuple[str, ...] = ()  # where it is down to commits that cannot be told apart
    subject: str = ""  # of the commit
    notes: tuple[str, ...] = ()
    machine: Machine | None = None
    command: str = ""
    method_notes: tuple[str, ...] = ()  # shown only with --verbose
    package: str | None = None  # whose releases were searched, or that a commit's pins moved
    release: str | None = None  # of that package
    packages: tuple[PackageChange, ...] = ()  # the one that did it, or the smallest set that has it

    @property
    def culprit(self) -> str | None:
        """As its trials name it."""
        return self.commit or self.release

    @property
    def is_of_releases(self) -> bool:
        return self.package is not None and self.commit is None

    @property
    def confirmation(self) -> Trial | None:
        """The comparison of its commit with that one's parent, which has the causes."""
        named = (t for t in reversed(self.trials) if t.purpose == "confirm" and t.outcome == "bad")
        return next(
            (trial for trial in named if self.candidates or trial.head == self.culprit), None
        )

    @property
    def flames(self) -> tuple[Flame, ...]:
        return self.confirmation.flames if self.confirmation else ()

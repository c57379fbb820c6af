"""The main line's summaries, packed by series so that a million of them read in a moment.

They are a second copy, in the table `blocks`, which `BlockWriter` fills and `TrackReader` turns
into tracks. A block holds some entries of one series: fixed-width records, and their commits with a
NUL after each. Both grow by appending. Runs that did not finish have blocks of their own, since
they show in their case's other series too. All of it can be made again from the runs.

A basis other than "log" is part of the values' scale, and follows the unit in its column.
"""

import itertools
import math
import struct
import typing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from trainpace.model.history import (
    Acceptance,
    Accepted,
    AcceptedLevel,
    Track,
    TrackHead,
    from_microseconds,
    to_microseconds,
)
from trainpace.model.metric import (
    GPU_MEMORY,
    GPU_UTILISATION,
    HOST_MEMORY,
    OBJECTIVE,
    STEP_TIME,
    Better,
)
from trainpace.model.run import Basis, Status
from trainpace.store.database import Database, in_batches
from trainpace.store.names import MachineNames, NameFilter, admits, read_annotations
from trainpace.store.rows import DETAILS_TEXT, SUMMARIES, basis_in
from trainpace.store.schema import blocks, environments, runs, series

# Entries that a writer holds in memory, at about 80 bytes each, before it writes them.
MAX_WAITING = 1 << 20
# Storing a run rewrites the last block of each of its series, so only a small one is added to.
_SMALL_BLOCK = 256
# Blocks that are read in one transaction.
_BLOCKS_PER_READ = 500
# Runs that are read at a time, to make their blocks again.
_RUNS_PER_READ = 20_000

_RECORD = np.dtype(
    [("run", "<i4"), ("time", "<i8"), ("value", "<f8"), ("status", "u1"), ("environment", "V16")]
)
_pack_record = struct.Struct("<iqdB16s").pack
_STATUSES: tuple[Status, ...] = typing.get_args(Status)  # a record has the index, so never reorder
_STATUS_CODES: dict[str, int] = {status: code for code, status in enumerate(_STATUSES)}
_NO_METRIC = ""  # of a run that ended before it had any
_SAMPLED = (GPU_MEMORY, GPU_UTILISATION, HOST_MEMORY)  # even a job that prints nothing has these
_BEFORE_BASIS = "\x1f"  # ASCII's unit separator
_KEY = ("case_name", "machine", "metric", "unit", "better", "crashed")

_READ = sa.select(blocks.c.records, blocks.c.commits).where(blocks.c.id == sa.bindparam("block"))
_UPDATE = blocks.update().where(blocks.c.id == sa.bindparam("block"))
_INSERT = blocks.insert()


class BlockWriter:
    """Appends the main line's summaries to their blocks. `flush` ends its work."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._waiting: dict[tuple[Any, ...], tuple[bytearray, bytearray]] = {}  # by _KEY
        self._count = 0

    def add(
        self,
        run: tuple[int, str, int, str | None, str, str, str],
        metric: str = _NO_METRIC,
        unit: str = "",
        better: str | None = None,
        value: float | None = None,
        details: str | None = None,
    ) -> None:
        """`run` is its id, case, time, commit, status, environment and machine.

        `details` are the series', as text.
        """
        run_id, case, time, commit, status, environment, machine = run
        crashed = status != "ok"
        if crashed or value is None:
            if not crashed and metric == _NO_METRIC:
                return
            value = math.nan
        if not crashed and (basis := basis_in(details)) != "log":
            unit += _BEFORE_BASIS + basis
        key = (case, machine, metric, unit, better, crashed)
        if (block := self._waiting.get(key)) is None:
            block = self._waiting[key] = (bytearray(), bytearray())
        records, commits = block
        code = _STATUS_CODES[status]
        records += _pack_record(run_id, time, value, code, bytes.fromhex(environment))
        commits += f"{commit or ''}\0".encode()
        self._count += 1
        if self._count >= MAX_WAITING:
            self.flush()

    def flush(self) -> None:
        small = self._small_blocks() if self._waiting else {}
        while self._waiting:
            key, (records, commits) = self._waiting.popitem()
            if key in small and len(records) < _SMALL_BLOCK * _RECORD.itemsize:
                old = self._connection.execute(_READ, {"block": small[key]}).one()
                grown = _contents(old.records + records, old.commits + commits)
                self._connection.execute(_UPDATE, {"block": small[key], **grown})
            else:
                row = dict(zip(_KEY, key, strict=True)) | _contents(bytes(records), bytes(commits))
                self._connection.execute(_INSERT, row)
        self._count = 0

    def give_direction(self, cases: Sequence[str], metric: str, better: Better) -> None:
        """To the blocks of a metric that have none."""
        same = blocks.c.case_name.in_(cases), blocks.c.metric == metric, blocks.c.better.is_(None)
        self._connection.execute(blocks.update().where(*same).values(better=better))

    def fill_after_upgrade(self) -> None:
        """Make the blocks from the runs, if a migration has added or emptied their table.

        So too where a release that knew no hooks took hooked runs from a bundle, and mixed them in.
        """
        is_hooked = DETAILS_TEXT.contains('"basis"') | (series.c.metric == OBJECTIVE)
        if self._connection.scalar(sa.select(series.c.run_id).where(is_hooked).limit(1)):
            self._connection.execute(blocks.delete())
        elif self._connection.scalar(sa.select(blocks.c.id).limit(1)) is not None:
            return
        query = sa.select(
            *runs.c["id", "case_name", "time_us", "commit_id", "status", "environment_id"],
            environments.c.machine,
            *series.c["metric", "unit", "better", "value"],
            DETAILS_TEXT,
        ).select_from(SUMMARIES)
        last_id = self._connection.scalar(sa.select(sa.func.max(runs.c.id))) or 0
        for first in range(1, last_id + 1, _RUNS_PER_READ):
            batch = query.where(
                runs.c.mainline, runs.c.id.between(first, first + _RUNS_PER_READ - 1)
            )
            for row in self._connection.execute(batch.order_by(runs.c.id)).all():
                self.add(row[:7], *(row[7:] if row.metric is not None else ()))
        self.flush()

    def _small_blocks(self) -> dict[tuple[Any, ...], int]:
        query = sa.select(blocks.c.id, *blocks.c[_KEY]).where(blocks.c.points < _SMALL_BLOCK)
        cases = {key[0] for key in self._waiting}
        if len(cases) < _SMALL_BLOCK:  # a statement takes only so many parameters
            query = query.where(blocks.c.case_name.in_(cases))
        return {row[1:]: row[0] for row in self._connection.execute(query.order_by(blocks.c.id))}


def _contents(records: bytes, commits: bytes) -> dict[str, Any]:
    times = np.frombuffer(records, _RECORD)["time"]
    newest = int(times.max())
    return {"points": len(times), "newest_us": newest, "records": records, "commits": commits}


class _Block(NamedTuple):
    """A row of `blocks`, without its entries."""

    id: int
    case_name: str
    machine: str
    metric: str
    unit: str
    better: Better | None
    crashed: bool
    points: int
    newest_us: int


@dataclass
class _Entries:
    """Those of the blocks of one series, joined."""

    blocks: list[_Block]
    records: NDArray[Any]
    commits: list[str]

    @property
    def metric(self) -> str:
        return _meaning(self.blocks)[0]

    @property
    def basis(self) -> Basis:
        return _meaning(self.blocks)[3]

    def moments(self) -> list[tuple[int, str]]:
        return list(zip(self.records["time"].tolist(), self.commits, strict=True))

    def extend(self, other: "_Entries", indexes: list[int]) -> None:
        self.records = np.concatenate([self.records, other.records[indexes]])
        self.commits = self.commits + [other.commits[index] for index in indexes]


class TrackReader:
    """The chosen tracks, with renames joined, and exclusions and acceptances marked."""

    def __init__(
        self, database: Database, case: NameFilter, metric: NameFilter, machine: NameFilter
    ) -> None:
        self._database, self._metric = database, metric
        self._split_blocks: dict[int, tuple[bytes, bytes]] = {}  # their contents, by negative ids
        groups: dict[tuple[str, str], list[_Block]] = defaultdict(list)  # by case and machine
        query = sa.select(*blocks.c[_Block._fields]).order_by(blocks.c.id)
        with database.reading() as connection:
            annotations = read_annotations(connection)
            self._machines = MachineNames(connection, annotations)
            self._excluded = _run_ids(connection, list(annotations.excluded))
            if isinstance(case, str):
                case = annotations.name(case)
                query = query.where(blocks.c.case_name.in_(annotations.names(case)))
            for block in map(_Block._make, connection.execute(query).all()):
                if admits(case, name := annotations.name(block.case_name)):
                    for heir, part in self._split_by_machine(connection, name, block):
                        groups[name, heir].append(part)
        self._groups = {
            key: self._needed(groups[key]) for key in sorted(groups) if admits(machine, key[1])
        }
        self._levels: dict[tuple[str, ...], list[tuple[AcceptedLevel, Acceptance]]] = {}
        for acceptance in annotations.acceptances:
            for level in acceptance.levels:
                key = (annotations.name(level.case), level.metric, level.unit.lower())
                self._levels.setdefault(key, []).append((level, acceptance))
        # A million entries share a thousand commits, and a few environments.
        self._commits: dict[str, str | None] = {"": None}
        self._environments: dict[bytes, str] = {}

    def tracks(self) -> Iterator[Track]:
        return self._read(list(self._groups))

    def heads(self) -> list[TrackHead]:
        """Only cases with crashes are read, since those decide which series there are."""
        heads, with_crashes = [], []
        for (case, machine), group in self._groups.items():
            if any(block.crashed for block in group):
                with_crashes.append((case, machine))
                continue
            for same in _by_series(group):
                metric, unit, better, basis = _meaning(same)
                newest = from_microseconds(max(block.newest_us for block in same))
                points = sum(block.points for block in same)
                heads.append(TrackHead(case, metric, machine, unit, better, points, newest, basis))
        heads += [
            TrackHead(t.case, t.metric, t.machine, t.unit, t.better, len(t), t.time(-1), t.basis)
            for t in self._read(with_crashes)
        ]
        return sorted(heads, key=lambda h: (h.case, h.machine, h.metric, h.unit.lower(), h.basis))

    def _split_by_machine(
        self, connection: sa.Connection, case: str, block: _Block
    ) -> Iterator[tuple[str, _Block]]:
        """A block under an older name may hold the runs of several of today's machines."""
        names = self._machines.names(case, block.machine)
        if len(names) == 1:
            yield min(names), block
            return
        row = connection.execute(_READ, {"block": block.id}).one()
        records, commits = np.frombuffer(row.records, _RECORD), row.commits.split(b"\0")
        by_machine: dict[str, list[int]] = defaultdict(list)
        for index, key in enumerate(records["environment"].tolist()):
            by_machine[self._machines.name(case, key.hex(), block.machine)].append(index)
        for name, indexes in by_machine.items():
            part = block._replace(
                id=-1 - len(self._split_blocks),
                points=len(indexes),
                newest_us=int(records["time"][indexes].max()),
            )
            its_commits = b"".join(commits[index] + b"\0" for index in indexes)
            self._split_blocks[part.id] = records[indexes].tobytes(), its_commits
            yield name, part

    def _needed(self, group: list[_Block]) -> list[_Block]:
        has_crashes = any(block.crashed for block in group)
        return [block for block in group if has_crashes or admits(self._metric, block.metric)]

    def _read(self, keys: Sequence[tuple[str, str]]) -> Iterator[Track]:
        """A few blocks at a time, with no transaction left open while the caller works."""
        unread = (block.id for key in keys for block in self._groups[key] if block.id > 0)
        contents = dict(self._split_blocks)
        query = sa.select(*blocks.c["id", "records", "commits"])
        for key in keys:
            group = self._groups[key]
            while any(block.id not in contents for block in group):
                ids = list(itertools.islice(unread, _BLOCKS_PER_READ))
                rows = self._database.rows(query.where(blocks.c.id.in_(ids)))
                contents.update((row[0], row[1:]) for row in rows)
            finished = _joined([block for block in group if not block.crashed], contents)
            crashed = _joined([block for block in group if block.crashed], contents)
            for entries in _with_crashes(finished, crashed) if crashed else finished:
                if admits(self._metric, entries.metric):
                    yield self._track(*key, entries)

    def _track(self, case: str, machine: str, entries: _Entries) -> Track:
        metric, unit, better, basis = _meaning(entries.blocks)
        order = np.lexsort((entries.records["run"], entries.records["time"]))
        records, names = entries.records[order], [entries.commits[i] for i in order.tolist()]
        run_ids, times = records["run"].astype(np.int64), records["time"].astype(np.int64)
        commits = list(map(self._commits.setdefault, names, names))
        keys = records["environment"].tolist()
        self._environments.update((key, key.hex()) for key in set(keys) - set(self._environments))
        accepted = []
        for level, acceptance in self._levels.get((case, metric, unit.lower()), ()):
            if level.machine not in self._machines.aliases(machine):
                continue
            at_its_time = np.flatnonzero(times == to_microseconds(level.time)).tolist()
            if candidates := [index for index in at_its_time if commits[index] == level.commit]:
                index = min(candidates, key=lambda index: records["value"][index] != level.value)
                accepted.append(Accepted(int(run_ids[index]), level, acceptance))
        return Track(
            case,
            metric,
            machine,
            unit,
            better,
            run_ids,
            times,
            commits,
            records["value"].astype(np.float64),
            [_STATUSES[code] for code in records["status"].tolist()],
            list(map(self._environments.__getitem__, keys)),
            np.isin(run_ids, self._excluded),
            tuple(accepted),
            basis,
        )


def was_hooked(database: Database, run_id: int) -> bool:
    (row,) = database.rows(sa.select(runs.c.details).where(runs.c.id == run_id))
    return bool(row.details.get("hooked"))


def _run_ids(connection: sa.Connection, uids: list[str]) -> NDArray[np.int64]:
    queries = (sa.select(runs.c.id).where(runs.c.uid.in_(batch)) for batch in in_batches(uids))
    return np.array([id for query in queries for id in connection.scalars(query)], np.int64)


def _by_series(group: list[_Block]) -> list[list[_Block]]:
    by_metric: dict[tuple[str, str, Basis], list[_Block]] = defaultdict(list)
    for block in group:
        unit, basis = _scale(block)
        by_metric[block.metric, unit.lower(), basis].append(block)
    return [by_metric[key] for key in sorted(by_metric)]


def _scale(block: _Block) -> tuple[str, Basis]:
    unit, _, basis = block.unit.partition(_BEFORE_BASIS)
    return unit, typing.cast(Basis, basis or "log")


def _meaning(same: list[_Block]) -> tuple[str, str, Better | None, Basis]:
    """The metric, unit, direction and basis of a series' blocks, as the newest runs have them."""
    newest = max(same, key=lambda block: (block.better is not None, block.newest_us))
    if newest.metric == _NO_METRIC:
        return STEP_TIME, "s", "lower", "log"
    unit, basis = _scale(newest)
    return newest.metric, unit, newest.better, basis


def _joined(group: list[_Block], contents: dict[int, tuple[bytes, bytes]]) -> list[_Entries]:
    """One for each series. The blocks are taken out of `contents`."""
    joined = []
    for same in _by_series(group):
        records, commits = zip(*(contents.pop(block.id) for block in same), strict=True)
        names = b"".join(commits).decode().split("\0")[:-1]
        joined.append(_Entries(same, np.frombuffer(b"".join(records), _RECORD), names))
    return joined


def _with_crashes(finished: list[_Entries], crashed: list[_Entries]) -> list[_Entries]:
    """A crash shows in every series of its case, but those with a result of that very moment.

    A metric that only crashed runs have is no series, unless its crash would then show nowhere.
    If no run has finished, the crash is that of the step time, unless the job printed a figure.
    Of a metric's several bases, only the one that it had at the time shows the crash.
    """
    every = list(finished)
    results = [set(entries.moments()) for entries in finished]
    for crashes in sorted(crashed, key=lambda c: (c.metric != STEP_TIME, c.metric in _SAMPLED)):
        hidden = any(all(moment in moments for moments in results) for moment in crashes.moments())
        is_new = all(entries.metric != crashes.metric for entries in every)
        if is_new and (not every or (hidden and finished)):
            its_blocks = crashes.blocks
            if not finished and crashes.metric in _SAMPLED:
                its_blocks = [block._replace(metric=_NO_METRIC) for block in its_blocks]
            every.append(_Entries(its_blocks, crashes.records[:0], []))
    result_times: dict[str, dict[Basis, list[int]]] = defaultdict(lambda: defaultdict(list))
    for entries in finished:
        result_times[entries.metric][entries.basis] += entries.records["time"].tolist()
    for entries in every:
        metric, bases = entries.blocks[0].metric, result_times[entries.metric]
        for crashes in sorted(crashed, key=lambda crashes: crashes.blocks[0].metric != metric):
            run_ids, moments = set(entries.records["run"].tolist()), set(entries.moments())
            concerns_it = crashes.blocks[0].metric in (metric, _NO_METRIC)
            pairs = zip(crashes.records["run"].tolist(), crashes.moments(), strict=True)
            shown = [
                index
                for index, (run_id, moment) in enumerate(pairs)
                if run_id not in run_ids and (concerns_it or moment not in moments)
            ]
            if len(bases) > 1:
                then = _bases_at(crashes.records["time"], bases)
                shown = [index for index in shown if then[index] == entries.basis]
            entries.extend(crashes, shown)
    return sorted(every, key=lambda entries: entries.metric)


def _bases_at(times: NDArray[np.int64], result_times: dict[Basis, list[int]]) -> list[Basis]:
    """For each time, the basis of the last result up to then, or else of the first."""
    results = sorted((time, basis) for basis in result_times for time in result_times[basis])
    latest = np.searchsorted([time for time, _ in results], times, "right") - 1
    return [results[max(index, 0)][1] for index in latest.tolist()]

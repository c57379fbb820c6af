"""Finds stored runs, points and reports of any branch, under today's names."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from trainpace.model.history import Annotations, ListedRun, Mark, StoredPoint, mark_of, short_id
from trainpace.model.round import Round, StoredReport
from trainpace.model.secrets import redact
from trainpace.store import rows, schema
from trainpace.store.database import Database, in_batches
from trainpace.store.names import MachineNames, NameFilter, admits, read_annotations
from trainpace.store.rows import StoredRun, storable
from trainpace.store.schema import environments, reports, round_runs, runs

# Whole runs or reports that are read in one transaction.
_WHOLE_PER_READ = 100

_LISTED = sa.select(runs, environments.c.machine).join(environments)
_NEWEST_FIRST = runs.c.time_us.desc(), runs.c.id.desc()


class Word(NamedTuple):
    """One word of a search, as the runs that have it: in a name, or in their commit or uid."""

    cases: Collection[str]
    machines: Collection[str]
    of_hash: str = ""


class RunFilter(NamedTuple):
    """What a run must have. A field at its default lets all pass."""

    cases: Collection[str] | None = None
    commits: Collection[str] = ()
    status: str = ""
    words: Sequence[Word] = ()


class ListedReport(NamedTuple):
    """What is known of a stored report without reading it."""

    uid: str
    base: str | None  # these two are set if it is of two clean commits
    head: str | None
    axis: str | None  # of `compare --by`


class Queries:
    """It reads the annotations and the machines' names once, so it is not for keeping long.

    With `machine`, lists of runs have only that machine's.
    """

    def __init__(self, database: Database, machine: str = "") -> None:
        self._database, self._machine = database, machine

    @functools.cached_property
    def annotations(self) -> Annotations:
        with self._database.reading() as connection:
            return read_annotations(connection)

    @functools.cached_property
    def _machines(self) -> MachineNames:
        annotations = self.annotations
        with self._database.reading() as connection:
            return MachineNames(connection, annotations)

    # Names and times.

    def cases(self) -> list[str]:
        return sorted(set(map(self.annotations.name, self._stored_cases())))

    def commits(self) -> list[str]:
        query = sa.select(runs.c.commit_id).distinct().where(runs.c.commit_id.is_not(None))
        return sorted(self._column(query))

    def nearest_time(self, time: datetime) -> datetime | None:
        distance = sa.func.abs(runs.c.time_us - rows.microseconds(time))
        nearest = self._column(sa.select(runs.c.time_us).order_by(distance).limit(1))
        return rows.time_of(nearest[0]) if nearest else None

    def newest_ids(self, count: int) -> list[str]:
        """As people type them."""
        query = sa.select(runs.c.uid).order_by(runs.c.time_us.desc()).limit(count)
        return list(map(short_id, self._column(query)))

    # Lists of runs, oldest first unless they say otherwise.

    def with_uids(self, uids: Iterable[str]) -> list[ListedRun]:
        batches = in_batches(list(map(storable, uids)))
        return self._meeting(*map(runs.c.uid.in_, batches))

    def with_id(self, typed: str) -> list[ListedRun]:
        """`typed` is a uid, or its end."""
        return self._meeting(runs.c.uid.endswith(storable(typed), autoescape=True))

    def at_commits(self, commits: Iterable[str]) -> list[ListedRun]:
        return self._meeting(*(runs.c.commit_id.in_(batch) for batch in in_batches(list(commits))))

    def between(self, start: datetime, end: datetime) -> list[ListedRun]:
        first, last = rows.microseconds(start), rows.microseconds(end) - 1
        return self._meeting(runs.c.time_us.between(first, last))

    def of_case(self, case: str) -> list[ListedRun]:
        return self._meeting(self._of_cases([case]))

    def off_main_line(self, count: int) -> list[ListedRun]:
        """The last to be stored, in that order."""
        query = _LISTED.where(~runs.c.mainline).order_by(runs.c.id.desc()).limit(count)
        return self._listed(query)[::-1]

    def with_ids(self, ids: Iterable[int]) -> list[ListedRun]:
        return self._meeting(*map(runs.c.id.in_, in_batches(list(ids))))

    def count(self, which: RunFilter) -> int:
        return int(self._column(sa.select(sa.func.count(runs.c.id)).where(self._passing(which)))[0])

    def newest(self, which: RunFilter, part: slice) -> list[ListedRun]:
        """Newest first. The ids are sorted alone, which is faster than whole rows."""
        ids = sa.select(runs.c.id).where(self._passing(which)).order_by(*_NEWEST_FIRST)
        chosen = runs.c.id.in_(ids.slice(part.start, part.stop).correlate(None))
        return self._listed(_LISTED.where(chosen).order_by(*_NEWEST_FIRST))

    def page(self, which: RunFilter, part: slice) -> list[ListedRun]:
        """In the order stored, so that pages stay put as runs are added."""
        query = _LISTED.where(self._passing(which)).order_by(runs.c.id)
        return self._listed(query.slice(part.start, part.stop))

    # Whole runs.

    def whole(self, ids: Iterable[int], renamed: bool = True) -> Iterator[StoredRun]:
        """In the order stored. No transaction is left open while the caller works."""
        for batch in in_batches(sorted(set(ids)), _WHOLE_PER_READ):
            query = rows.RUNS.where(runs.c.id.in_(batch))
            annotations = self.annotations if renamed else Annotations()
            with self._database.reading() as connection:
                stored_runs = rows.read_runs(connection, query.order_by(runs.c.id), annotations)
            yield from stored_runs

    def recent(self, case: str, machine: str, count: int, former_name: str) -> list[StoredRun]:
        """The newest runs that finished and are not excluded, newest first."""
        excluded, on_machine = (
            self.annotations.excluded,
            self._machines.ran_on(machine, former_name),
        )
        query = sa.select(runs.c.id, runs.c.uid).order_by(*_NEWEST_FIRST)
        query = query.where(self._of_cases([case]), runs.c.status == "ok", on_machine)
        candidates = self._database.rows(query.limit(count + len(excluded)))
        ids = [id for id, uid in candidates if uid not in excluded][:count]
        return sorted(self.whole(ids), key=lambda stored: stored.context.time)[::-1]

    def recent_rounds(
        self, case: str, machine: str, count: int, former_name: str, sides: Collection[str] = ()
    ) -> list[Round]:
        """The newest that the case ran in, oldest first, less their excluded runs.

        With `sides`, only rounds that had no side but these.
        """
        table = schema.rounds
        query = sa.select(table.c.id, table.c.uid).distinct().order_by(table.c.id.desc())
        query = query.select_from(
            runs.join(round_runs).join(table, table.c.uid == round_runs.c.round_uid)
        )
        query = query.where(self._of_cases([case]), self._machines.ran_on(machine, former_name))
        if sides:
            query = query.where(runs.c.details["side"].as_string().in_(map(storable, sides)))
        uids = [row.uid for row in self._database.rows(query.limit(count))]
        ids = self._column(sa.select(round_runs.c.run_id).where(round_runs.c.round_uid.in_(uids)))
        by_round = defaultdict(list)
        for stored in self.whole(ids):
            if stored.uid not in self.annotations.excluded:
                by_round[stored.context.round].append(stored.run)
        records = self._database.rows(sa.select(table).where(table.c.uid.in_(uids)).order_by("id"))
        return [
            rows.round_of(redact(row.record), by_round[row.uid])
            for row in records
            if not sides or all(run.side in sides for run in by_round[row.uid])
        ]

    def points(self, case: NameFilter = None, everything: bool = False) -> list[StoredPoint]:
        """Oldest first, with what was said of each. Only the main line's, without `everything`."""
        annotations, machines = self.annotations, self._machines
        names = [name for name in self._stored_cases() if admits(case, annotations.name(name))]
        query = rows.POINTS.add_columns(*runs.c["environment_id", "uid", "id"])
        query = query.where(sa.true() if everything else runs.c.mainline)
        point_rows = [
            row
            for batch in in_batches(names)
            for row in self._database.rows(query.where(runs.c.case_name.in_(batch)))
        ]
        point_rows.sort(key=lambda row: (row[2], row[-1], row[5] or ""))  # time, run and metric
        excluded = {uid: mark_of(record) for uid, record in annotations.excluded.items()}
        accepted: dict[tuple[object, ...], Mark] = {}
        for record in annotations.acceptances:
            for level in record.levels:
                key = (annotations.name(level.case), level.metric, level.commit, level.time)
                for machine in machines.aliases(level.machine):
                    accepted[*key, level.value, machine] = mark_of(record)
        points = []
        for stored_case, *columns, stored_machine, environment, uid, _ in point_rows:
            name = annotations.name(stored_case)
            machine = machines.name(name, environment, stored_machine)
            point = rows.point_of((name, *columns, machine), short_id(uid), excluded.get(uid))
            key = (name, point.metric, point.commit, point.time)
            mark = accepted.get((*key, point.value, machine))
            points.append(replace(point, accepted=mark) if mark else point)
        return points

    # Reports.

    def listed_reports(self) -> list[ListedReport]:
        """Newest first."""
        query = sa.select(*reports.c["uid", "base_commit", "head_commit", "axis"])
        order = reports.c.time_us.desc(), reports.c.id.desc()
        return list(map(ListedReport._make, self._database.rows(query.order_by(*order))))

    def report(self, uid: str) -> StoredReport | None:
        records = self._column(sa.select(reports.c.record).where(reports.c.uid == storable(uid)))
        return rows.report_of(records[0]) if records else None

    def comparison_of(self, round_uid: str) -> str | None:
        """The uid that the round's report has, if there is one."""
        table = schema.rounds
        query = sa.select(table.c.comparison).where(table.c.uid == round_uid)
        return next(iter(self._column(query)), None)

    @functools.cached_property
    def excluded_from_reports(self) -> dict[str, set[str]]:
        """By a report's uid, the cases of which a run that it rests on is excluded."""
        query = sa.select(schema.rounds.c.comparison, runs.c.case_name).select_from(
            runs.join(round_runs).join(schema.rounds, schema.rounds.c.uid == round_runs.c.round_uid)
        )
        cases = defaultdict(set)
        for uids in in_batches(list(self.annotations.excluded)):
            for comparison, case in self._database.rows(query.where(runs.c.uid.in_(uids))):
                cases[comparison].add(self.annotations.name(case))
        return dict(cases)

    def _column(self, query: sa.Select[Any]) -> list[Any]:
        return [row[0] for row in self._database.rows(query)]

    def _stored_cases(self) -> list[str]:
        return self._column(sa.select(runs.c.case_name).distinct())

    def _on_machine(self) -> sa.ColumnElement[bool]:
        return self._machines.ran_on(self._machine) if self._machine else sa.true()

    def _of_cases(self, cases: Collection[str] | None) -> sa.ColumnElement[bool]:
        if cases is None:
            return sa.true()
        names = [name for case in cases for name in self.annotations.names(storable(case))]
        return runs.c.case_name.in_(names)

    def _passing(self, which: RunFilter) -> sa.ColumnElement[bool]:
        conditions = [self._on_machine(), self._of_cases(which.cases)]
        conditions += [runs.c.commit_id.in_(which.commits)] if which.commits else []
        conditions += [runs.c.status == storable(which.status)] if which.status else []
        for word in which.words:
            places = [self._of_cases(word.cases), *map(self._machines.ran_on, word.machines)]
            if part := storable(word.of_hash):
                columns = runs.c.commit_id, runs.c.uid
                places += (column.icontains(part, autoescape=True) for column in columns)
            conditions.append(sa.or_(*places))
        return sa.and_(*conditions)

    def _meeting(self, *conditions: sa.ColumnElement[bool]) -> list[ListedRun]:
        listed = [run for condition in conditions for run in self._listed(_LISTED.where(condition))]
        return sorted(listed, key=lambda run: (run.time, run.id))

    def _listed(self, query: sa.Select[Any]) -> list[ListedRun]:
        return list(map(self._listed_run, self._database.rows(query.where(self._on_machine()))))

    def _listed_run(self, row: Sequence[Any]) -> ListedRun:
        id, uid, name, time, commit, dirty, mainline, status, environment, details, machine = row
        case = self.annotations.name(name)
        return ListedRun(
            uid=uid,
            case=case,
            machine=self._machines.name(case, environment, machine),
            time=rows.time_of(time),
            commit=commit,
            status=status,
            id=id,
            mainline=mainline,
            dirty=dirty,
            excluded=uid in self.annotations.excluded,
            side=details.get("side", ""),
            turns=details.get("schedule") == "turns",
            ran_on=details.get("ran_on", False),
            derived=details.get("format") == "derived",
        )

"""Runs, rounds and reports as rows of the tables, and back."""

import functools
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from trainpace.model.history import (
    Annotations,
    Environment,
    Mark,
    StoredPoint,
    from_microseconds,
    to_microseconds,
)
from trainpace.model.machine import Machine
from trainpace.model.metric import OBJECTIVE, STEP_TIME
from trainpace.model.round import Round, StoredReport, new_uid
from trainpace.model.run import Basis, Context, Floats, Ints, Run, Series
from trainpace.model.secrets import redact, remember
from trainpace.store.schema import environments, runs, series
from trainpace.store.serialise import dump_set_fields, load

# The kinds of record that are no annotations, but travel as those do.
ROUND, REPORT = "round", "report"
UID = re.compile(r"[\w-]{1,32}", re.ASCII)

NO_DETAILS = "{}"
# In place of the records of a series that is its value and nothing more, as imported ones are.
NO_RECORDS = b""
# The most that the records of a series from elsewhere may unpack to.
MAX_SERIES_BYTES = 1 << 30
# Packed bytes to unpack at a time. They cannot grow to much more than a thousand times this.
_STRIDE = 1 << 14

_RUN_COLUMNS = ("source", "status", "metrics")
_SERIES_COLUMNS = ("unit", "better", "value", "steps", "values", "recovered")
# Among an environment's software, this marks a package that the job imported. Many runs share the
# list, and a release that knows nothing of it still passes it on.
_IMPORTED = "imported "
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Runs that were stored at revision 0002 have this warning in place of `scope_is_assumed`.
_ASSUMED_SCOPE = "the log does not say whose throughput it prints"

RUNS = sa.select(runs, *environments.c["hardware", "software"]).join(environments)
# As `is_records_only`.
_RECORDS_ONLY = (
    (series.c.metric == OBJECTIVE) & series.c.value.is_(None) & (series.c.records != NO_RECORDS)
)
# Each run with its summaries. Details are read as text, since most are empty or alike.
SUMMARIES = runs.join(environments).outerjoin(
    series, (series.c.run_id == runs.c.id) & ~_RECORDS_ONLY
)
DETAILS_TEXT = sa.cast(series.c.details, sa.Text).label("series_details")
POINTS = sa.select(
    *runs.c["case_name", "commit_id", "time_us", "status", "mainline"],
    *series.c["metric", "unit", "better", "value"],
    DETAILS_TEXT,
    environments.c.machine,
).select_from(SUMMARIES)

microseconds = functools.lru_cache(1 << 12)(to_microseconds)  # a history's points share their times
time_of = functools.lru_cache(1 << 12)(from_microseconds)


@dataclass(frozen=True)
class StoredRun:
    """A run with what places it in a history, and the id that it has in every store."""

    run: Run
    context: Context
    uid: str = field(default_factory=new_uid)


class RunRow(NamedTuple):
    """A run's columns, but for its id, and the round that its details name."""

    uid: str
    case: str
    time_us: int
    commit: str | None
    dirty: bool
    mainline: bool
    status: str
    environment: str
    details: str
    round: str | None


# A series' columns, but for its run's id: metric, unit, better, value, details and records.
SeriesRow = tuple[str, str, str | None, float | None, str, bytes]


def storable(text: str) -> str:
    """For a text column, which cannot hold a NUL or half a surrogate pair. JSON can."""
    return text if text.isprintable() else _UNSTORABLE.sub("\ufffd", text)


def finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def is_records_only(metric: str, value: float | None, has_records: bool) -> bool:
    """Whether a series is kept with its run, but is no point of any history."""
    return metric == OBJECTIVE and value is None and has_records


def basis_in(details: str | None) -> Basis:
    """From the text of a series' details."""
    return json.loads(details).get("basis", "log") if details and "basis" in details else "log"


# To rows.


def run_row(stored: StoredRun, environment: str) -> RunRow:
    run, context = stored.run, stored.context
    details = dump_set_fields(run, (*_RUN_COLUMNS, "packages", "profile", "is_countable"))
    if context.round:
        details[ROUND] = context.round
    return RunRow(
        stored.uid,
        storable(run.source),
        microseconds(context.time),
        context.commit and storable(context.commit),
        context.dirty,
        context.mainline,
        run.status,
        environment,
        details_text(details),
        context.round,
    )


def software_of(stored: StoredRun) -> dict[str, str]:
    """The `software` column of its environment."""
    imported = {_IMPORTED + name: release for name, release in (stored.run.packages or {}).items()}
    return {**stored.context.software, **imported}


def series_row(metric: str, series: Series) -> SeriesRow:
    value = finite(series.value)
    is_only_value = len(series.values) == 1 and series.values[0] == value and series.steps[0] == 0
    records = NO_RECORDS if is_only_value and series.recovered is None else encode_records(series)
    details = details_text(dump_set_fields(series, _SERIES_COLUMNS))
    return metric, storable(series.unit), series.better, value, details, records


def details_text(details: dict[str, Any]) -> str:
    return json.dumps(details, allow_nan=False) if details else NO_DETAILS


def round_record(round: Round) -> dict[str, Any]:
    """Its runs are rows of their own, which name it."""
    return dump_set_fields(round, without=("runs", "uid")) | {"uid": round.uid}


def record_columns(kind: str, record: dict[str, Any]) -> dict[str, Any]:
    """Those by which a round or a report is looked up. Raises ValueError for a faulty record."""
    if kind == ROUND:
        return {"comparison": storable(round_of(record).comparison)}
    stored = load(StoredReport, record, new_words=True)
    report = stored.report
    if stored.bisection and not stored.bisection.trials:
        raise ValueError("a bisection has no trials")
    commits = [storable(side.commit) for side in report.sides if side.commit and not side.dirty]
    is_of_commits = len(commits) == len(report.sides) == 2 and report.by is None
    return {
        "time_us": microseconds(stored.time),
        "base_commit": commits[0] if is_of_commits else None,
        "head_commit": commits[1] if is_of_commits else None,
        "axis": report.by and storable(report.by),
    }


# From rows.


def read_runs(
    connection: sa.Connection, query: sa.Select[Any], annotations: Annotations
) -> list[StoredRun]:
    """From a query on RUNS that gives a few hundred at most. Cases have today's names.

    An older release stored secrets. A side that is a command tells which, in its log too.
    """
    rows = connection.execute(query).all()
    series_rows = read_series(connection, [row.id for row in rows])
    stored_runs = [
        _stored_run(row, annotations.name(row.case_name), series_rows[row.id]) for row in rows
    ]
    for side in {stored.run.side for stored in stored_runs}:
        remember(side)
    return redact(stored_runs)


def read_series(connection: sa.Connection, run_ids: Sequence[int]) -> dict[int, list[sa.Row[Any]]]:
    by_run = defaultdict(list)
    rows = connection.execute(sa.select(series).where(series.c.run_id.in_(run_ids))).all()
    for row in sorted(rows, key=itemgetter(1)):  # by metric, whatever the server's collation
        by_run[row[0]].append(row)
    return by_run


def _stored_run(row: sa.Row[Any], case: str, series_rows: Sequence[sa.Row[Any]]) -> StoredRun:
    environment = environment_of(row)
    context = Context(
        time_of(row.time_us),
        environment.machine,
        row.commit_id,
        row.dirty,
        row.mainline,
        environment.software,
        round_uid_of(row.details),
    )
    metrics = {columns.metric: _series(columns) for columns in series_rows}
    details = row.details | {"packages": environment.packages or None}
    return StoredRun(run_of(details, case, row.status, metrics), context, row.uid)


def run_of(details: dict[str, Any], case: str, status: str, metrics: dict[str, Series]) -> Run:
    fields = details | {"source": case, "status": status, "metrics": metrics}
    if _ASSUMED_SCOPE in str(details.get("warnings")):
        fields.setdefault("scope_is_assumed", True)
    return load(Run, fields, new_words=True)


def round_uid_of(details: dict[str, Any]) -> str | None:
    uid = details.get(ROUND)
    return uid if isinstance(uid, str) and UID.fullmatch(uid) else None


def _series(row: sa.Row[Any]) -> Series:
    if row.records == NO_RECORDS:
        values = np.array([] if row.value is None else [row.value])
        records = np.zeros(len(values), np.int64), values, None
        return series_of(row.details, row.unit, row.better, row.value, *records)
    return series_of(row.details, row.unit, row.better, row.value, *decode_records(row.records))


def series_of(details: dict[str, Any], *columns: Any) -> Series:
    """`columns` are its unit, direction, value, steps, values and recovered values."""
    fields = details | dict(zip(_SERIES_COLUMNS, columns, strict=True))
    return load(Series, fields, new_words=True)


def environment_of(row: sa.Row[Any]) -> Environment:
    software: dict[str, str] = {}
    packages: dict[str, str] = {}
    for key, version in row.software.items():
        (packages if key.startswith(_IMPORTED) else software)[key.removeprefix(_IMPORTED)] = version
    return Environment(load(Machine, row.hardware), software, packages)


def point_of(row: Sequence[Any], run: str = "", excluded: Mark | None = None) -> StoredPoint:
    """From a row of POINTS. A run with no series still has a point, so that its crash shows."""
    case, commit, time, status, mainline, metric, unit, better, value, details, machine = row
    return StoredPoint(
        case,
        metric or STEP_TIME,
        commit,
        time_of(time),
        value if status == "ok" else None,
        unit if metric else "s",
        status,
        better if metric else "lower",
        machine,
        mainline,
        run,
        excluded,
        basis=basis_in(details),
    )


def round_of(record: dict[str, Any], its_runs: Sequence[Run] = ()) -> Round:
    return load(Round, record | {"runs": its_runs}, new_words=True)


def report_of(record: dict[str, Any]) -> StoredReport | None:
    """None for one with a verdict or the like that only a newer release could show."""
    try:
        return redact(load(StoredReport, record))
    except ValueError:
        return None


# A series' raw records as bytes.


def encode_records(series: Series) -> bytes:
    """Without loss.

    One byte gives the number of columns: steps, values, and recovered values if there are any.
    Steps are kept as differences. Each column of 8-byte little-endian numbers is split into its
    byte planes, whose high bytes barely vary, and the whole is deflated.
    """
    floats = [series.values] if series.recovered is None else [series.values, series.recovered]
    columns = [np.diff(series.steps, prepend=0).astype("<i8"), *(f.astype("<f8") for f in floats)]
    planes = b"".join(column.view(np.uint8).reshape(-1, 8).T.tobytes() for column in columns)
    return bytes([len(columns)]) + zlib.compress(planes)


def decode_records(data: bytes) -> tuple[Ints, Floats, Floats | None]:
    planes = np.frombuffer(zlib.decompress(data[1:]), np.uint8)
    steps, values, *recovered = (
        column.reshape(8, len(column) // 8).T.tobytes() for column in np.split(planes, data[0])
    )
    return (
        np.frombuffer(steps, "<i8").cumsum(),
        np.frombuffer(values, "<f8"),
        np.frombuffer(recovered[0], "<f8") if recovered else None,
    )


def unpacked_size(data: bytes) -> int:
    """For bytes from elsewhere. Raises ValueError unless `decode_records` can take them."""
    unpacker, size = zlib.decompressobj(), 0
    try:
        for start in range(1, len(data), _STRIDE):
            size += len(unpacker.decompress(data[start : start + _STRIDE]))
            if size > MAX_SERIES_BYTES:
                raise ValueError(f"a series unpacks to over {MAX_SERIES_BYTES >> 20} MiB")
    except zlib.error:
        raise ValueError("the records of a series are damaged") from None
    if data[0] not in (2, 3) or size % (8 * data[0]) or not unpacker.eof or unpacker.unused_data:
        raise ValueError("the records of a series are damaged")
    return size

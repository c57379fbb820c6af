"""One series as a chart, as a sparkline and as rows."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from trainpace.history.series import TrackedSeries
from trainpace.model.run import Status
from trainpace.model.units import format_change, format_value
from trainpace.report.charts import (
    Band,
    Chart,
    ChartMark,
    Line,
    MarkKind,
    PointLabels,
    title_with_unit,
)
from trainpace.web.state import SeriesStatus

SPARKLINE_POINTS = 60
# With fewer points, a band would say nothing about the noise.
_MIN_BAND_POINTS = 4
_MARK_KINDS: dict[str, MarkKind] = {"regression": "regression", "improvement": "improvement"}


@dataclass(frozen=True)
class PointRow:
    """One point of a series, for a table."""

    point: int
    time: datetime
    commit: str | None
    previous_commit: str | None
    value: float | None
    status: Status
    runs: list[int]  # ids in the store


def point_rows(series: TrackedSeries, points: range) -> Iterator[PointRow]:
    for point in points:
        commit, value = series.commits[point], float(series.values[point])
        earlier = (series.commits[index] for index in range(point - 1, -1, -1))
        yield PointRow(
            point,
            series.time(point),
            commit,
            next((other for other in earlier if other and other != commit), None)
            if commit
            else None,
            None if np.isnan(value) else value,
            series.status(point),
            series.track.runs[series.entries(point)].tolist(),
        )


def sparkline(status: SeriesStatus) -> Chart:
    track, first = status.track, max(len(status.series) - SPARKLINE_POINTS, 0)
    marks = [mark for mark in _marks(status, first) if mark.x >= first]
    return Chart(track.metric, track.unit, "", [_line(status.series, first)], marks=marks)


def history_chart(status: SeriesStatus, first: int, run_pages: Mapping[int, str]) -> Chart:
    """From the point `first` on. `run_pages` has the uid of each run with a page, by its id."""
    series, track, better = status.series, status.track, status.result.better
    labels = PointLabels(
        status.times[first:],
        series.commits[first:],
        [run_pages.get(run) for run in track.runs[series.last_entries[first:]].tolist()],
        first,
    )
    caption = "One point per commit, oldest first; several runs of a commit show their median."
    if first:
        caption += f" The newest {len(series) - first:,} of {len(series):,}."
    return Chart(
        title_with_unit(track.metric, track.unit) + (f", {better} is better" if better else ""),
        track.unit,
        "",
        [_line(series, first)],
        _bands(series, first) if len(series.measured) >= _MIN_BAND_POINTS else [],
        [mark for mark in (*_marks(status, first), *_exclusions(series)) if mark.x >= first],
        stamps=labels,
        caption=caption,
    )


def _line(series: TrackedSeries, first: int) -> Line:
    x = np.arange(first, len(series), 1.0)
    return Line(series.track.metric, x, series.values[first:], "dots")


def _marks(status: SeriesStatus, first: int) -> Iterator[ChartMark]:
    """Failures are looked for only from the point `first` on."""
    series = status.series
    for change in status.changes:
        text = f"{change.kind} of {format_change(change.change)}"
        text += f", with {', '.join(change.environment)}" if change.environment else ""
        text += ", accepted" * change.accepted
        kind = _MARK_KINDS.get(change.verdict, "change")
        if change.kind == "drift":
            yield ChartMark(kind, status.first_point_of(change), f"start of a {text}")
            text = f"end of a {text}"
        yield ChartMark(kind, change.last_point, text)
    for point, accepted in series.accepted.items():
        yield ChartMark("accepted", point, accepted.sentence)
    for point in range(first, len(series)):
        if series.status(point) != "ok":
            yield ChartMark("failed", point, series.status(point))


def _exclusions(series: TrackedSeries) -> Iterator[ChartMark]:
    """At the point that was run last before it, since an excluded run is no point itself."""
    track = series.track
    for entry in np.flatnonzero(track.excluded).tolist():
        before = np.flatnonzero(series.points[:entry] >= 0)
        value = format_value(float(track.values[entry]), track.unit)
        text = f"excluded: a run of {track.time(entry):%Y-%m-%d}, {value}"
        yield ChartMark("excluded", int(series.points[before[-1]]) if len(before) else 0, text)


def _bands(series: TrackedSeries, first: int) -> list[Band]:
    """One for each level. A drift joins the levels at its ends."""
    columns = series.band()
    corners: list[list[tuple[float, int]]] = [[]]  # of each band: an x, and the point it shows
    was_flat, start = False, first
    for _, same_level in itertools.groupby(columns[0][first:].tolist()):
        size = len(list(same_level))
        if size > 1 and was_flat:
            corners.append([])
        ends = (start - 0.5, start + size - 0.5) if size > 1 else (start,)
        corners[-1] += [(x, start) for x in ends]
        was_flat, start = size > 1, start + size
    return [
        Band([x for x, _ in band], *(column[[at for _, at in band]].tolist() for column in columns))
        for band in corners
    ]

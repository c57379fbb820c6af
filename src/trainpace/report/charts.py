"""Figures: their model, their sketch in SVG, and those of each kind of result."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trainpace.model import metric as names
from trainpace.model.causes import Flame
from trainpace.model.comparison import Report, Result
from trainpace.model.history import Bisection, StoredPoint, series_label
from trainpace.model.outcomes import Curve, Measurement, ScalePoint, Scaling
from trainpace.model.run import Floats, Run, Series
from trainpace.model.units import format_change, format_value, short_commit
from trainpace.report.comparison import axis_end, verdict_label
from trainpace.report.page import Tone, shown_metrics
from trainpace.report.runs import has_numbers

# The figure model: what is drawn, as data for the chart library and as a sketch in SVG.

MarkKind = Literal["regression", "improvement", "change", "failed", "accepted", "excluded"]
MARK_NAMES: dict[MarkKind, str] = {
    "regression": "got worse",
    "improvement": "got better",
    "change": "changed",
    "failed": "failed",
    "accepted": "accepted",
    "excluded": "excluded",
}
# An axis spans at least this share of its level, which keeps a steady series looking steady.
MIN_SPAN = 0.04
SIDE = 200  # of the square that a sketch is drawn in, which is then stretched over its box
_SKETCH_POINTS = 300  # of each line; about one for every other pixel
_SKETCH_MARKS = 100
_FLAMES = "Where a step's time goes"
_DIGITS = 7  # of the numbers in a page; more than an axis or a readout shows


@dataclass(frozen=True, eq=False)
class Line:
    """One series of a chart."""

    label: str
    x: Floats  # never decreasing
    y: Floats  # NaN where there is no number
    style: Literal["line", "dots", "guide"] = "line"
    low: Floats | None = None  # an interval at each point
    high: Floats | None = None


@dataclass(frozen=True, eq=False)
class Band:
    """One level of a history, with the range that its noise keeps to."""

    x: Sequence[float]
    level: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]


@dataclass(frozen=True)
class ChartMark:
    """Something that happened at one place on a chart's x axis."""

    kind: MarkKind
    x: float
    text: str = ""


@dataclass(frozen=True)
class PointLabels:
    """What the points of a history are. Its x axis counts them, from `first`."""

    times: Sequence[str]
    commits: Sequence[str | None]
    runs: Sequence[str | None] = ()  # where each has a page
    first: int = 0


@dataclass(frozen=True, eq=False)
class Chart:
    """Lines over steps, commits or devices."""

    title: str
    unit: str
    x_title: str
    curves: Sequence[Line]
    bands: Sequence[Band] = ()
    marks: Sequence[ChartMark] = ()
    warmup: float | None = None  # the x at which the steady state begins
    stamps: PointLabels | None = None
    ticks: Mapping[float, str] = field(default_factory=dict)  # fixed, on a logarithmic axis
    from_zero: bool = False
    caption: str = ""


@dataclass(frozen=True)
class IntervalRow:
    """One estimate with its interval."""

    label: str
    detail: str
    value: float | None
    low: float | None
    high: float | None
    text: str  # the value, written out
    verdict: str
    tone: Tone = "plain"
    tolerance: float | None = None


@dataclass(frozen=True)
class Intervals:
    """Estimates with their intervals: changes around zero, or relative speeds as bars."""

    title: str
    kind: Literal["change", "speed"]
    rows: Sequence[IntervalRow]
    axis: tuple[float, float]  # its ends
    caption: str = ""

    def place(self, value: float) -> float:
        """Where the value is, as a percentage of the axis."""
        low, high = self.axis
        return round(min(max((value - low) / (high - low), 0.0), 1.0) * 100, 2)


@dataclass(frozen=True)
class Gallery:
    """Figures that belong together, such as those of one run."""

    title: str
    figures: Sequence[Chart | Intervals | Flame]


def title_with_unit(metric: str, unit: str) -> str:
    """With the unit, unless the axis shows it."""
    return metric if unit in ("", "s", "MiB", "%") else f"{metric} in {unit}"


def abbreviate(commit: str | None) -> str:
    """A hash that is still long enough to find its commit. Any other name is kept."""
    return short_commit(commit, 12)


def point_addresses(commits: Sequence[str | None], times: Sequence[str]) -> list[str]:
    """What a link calls each point of a history, whatever is added or excluded around it.

    That is its commit. Where that is not enough, its time follows an @, and then a number.
    """
    sizes, seen = Counter(commits), Counter[str]()
    addresses = []
    for commit, time in zip(commits, times, strict=True):
        address = abbreviate(commit)
        address += "" if commit and sizes[commit] == 1 else "@" + time.replace(" ", "T")
        seen[address] += 1
        addresses.append(address if seen[address] == 1 else f"{address}@{seen[address]}")
    return addresses


def thinned(x: Floats, y: Floats, max_points: int) -> tuple[Floats, Floats]:
    """About `max_points` at most. Each stretch keeps its extremes, so that no stall is lost."""
    if len(x) <= max_points:
        return x, y
    size = -(-len(x) // (max_points // 2))
    padded = np.pad(y, (0, -len(y) % size), mode="edge").reshape(-1, size)
    missing = ~np.isfinite(padded)
    starts = np.arange(len(padded)) * size
    lows = starts + np.where(missing, np.inf, padded).argmin(axis=1)
    highs = starts + np.where(missing, -np.inf, padded).argmax(axis=1)
    kept = np.unique(np.minimum(np.concatenate([[0], lows, highs, [len(x) - 1]]), len(x) - 1))
    return x[kept], y[kept]


def chart_data(chart: Chart) -> dict[str, Any]:
    """What static/charts.js draws."""
    return {
        "unit": chart.unit,
        "xTitle": chart.x_title,
        "curves": [
            {
                "label": curve.label,
                "style": curve.style,
                **{key: _numbers(getattr(curve, key)) for key in ("x", "y", "low", "high")},
            }
            for curve in chart.curves
        ],
        "bands": [{key: _numbers(row) for key, row in vars(band).items()} for band in chart.bands],
        "marks": [{**vars(mark), "name": MARK_NAMES[mark.kind]} for mark in chart.marks],
        "warmup": chart.warmup,
        "stamps": chart.stamps and _stamp_data(chart.stamps),
        "ticks": list(chart.ticks.items()),
        "fromZero": chart.from_zero,
        "leastSpan": MIN_SPAN,
    }


def _stamp_data(stamps: PointLabels) -> dict[str, Any]:
    """`addresses` has only those that are more than their commit, by their index."""
    commits = [commit and abbreviate(commit) for commit in stamps.commits]
    addresses = enumerate(point_addresses(stamps.commits, stamps.times))
    longer = {index: address for index, address in addresses if address != commits[index]}
    return {**vars(stamps), "commits": commits, "addresses": longer}


def _numbers(values: Floats | Sequence[float] | None) -> list[float | None] | None:
    return None if values is None else list(map(_rounded, np.asarray(values, float).tolist()))


def _rounded(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.{_DIGITS}g}")


# A chart as inline SVG: for sparklines, and for where no library draws it.


@dataclass(frozen=True)
class Sketch:
    """A chart as SVG paths."""

    lines: Sequence[str]  # a path for each curve
    end: str  # the first curve's last point, as a path
    bands: str
    marks: Sequence[tuple[str, float]]  # the kind, and the percentage of the width
    warmup: float
    low: float
    high: float


def sketch(chart: Chart) -> Sketch | None:
    """None where the chart has no number to draw."""
    xs = [np.log(curve.x) if chart.ticks else curve.x for curve in chart.curves]
    if not any(map(len, xs)):
        return None
    left, right = min(x[0] for x in xs if len(x)), max(x[-1] for x in xs if len(x))
    left, right = (left - 1, right + 1) if left == right else (left, right)
    low, high = _extent(chart)

    def across(x: Floats | Sequence[float] | float) -> Floats:
        share: Floats = np.clip((np.asarray(x, float) - left) / (right - left), 0, 1)
        return share * SIDE

    def down(y: Floats | Sequence[float]) -> Floats:
        share: Floats = np.clip((high - np.asarray(y, float)) / (high - low), -0.1, 1.1)
        return share * SIDE

    lines = []
    for x, curve in zip(xs, chart.curves, strict=True):
        finite = np.isfinite(curve.y)
        kept_x, kept_y = thinned(x[finite], curve.y[finite], _SKETCH_POINTS)
        lines.append(_path(across(kept_x), down(kept_y)))
    bands = "".join(
        _path(across([*band.x, *reversed(band.x)]), down([*band.high, *reversed(band.low)])) + "z"
        for band in chart.bands
    )
    newest_marks = [mark for mark in chart.marks if mark.kind != "excluded"][-_SKETCH_MARKS:]
    marks = [(mark.kind, _percent(across(mark.x))) for mark in newest_marks]
    warmup = 0.0 if chart.warmup is None else _percent(across(chart.warmup))
    last = np.flatnonzero(np.isfinite(chart.curves[0].y))[-1:]
    end = _path(across(xs[0][last]), down(chart.curves[0].y[last]))
    return Sketch(lines, end, bands, marks, warmup, low, high)


def _extent(chart: Chart) -> tuple[float, float]:
    """Scaled to the steady state, which a slow first step would otherwise flatten."""
    start = -np.inf if chart.warmup is None else chart.warmup
    values = np.concatenate(
        [
            *(curve.y[curve.x >= start] for curve in chart.curves),
            *(np.array([*band.low, *band.high]) for band in chart.bands),
        ]
    )
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0, 1.0
    low, high = float(values.min()), float(values.max())
    middle = low / 2 + high / 2
    half_span = 1.15 * max(high / 2 - low / 2, abs(middle) * MIN_SPAN / 2) or 1.0
    return (min(0.0, low) if chart.from_zero else middle - half_span), middle + half_span


def _path(x: Floats, y: Floats) -> str:
    """A lone point is a line of no length, which its round cap shows as a dot."""
    whole = np.nan_to_num(np.column_stack([x, y])).round().astype(int).ravel().tolist()
    return "M" + " ".join(map(str, whole)) + "h0" if whole else ""


def _percent(position: Floats) -> float:
    return round(float(position) / SIDE * 100, 1)


# The figures of each kind of result: changes with their intervals, runs, scaling and history.

_MAX_CHANGES = 25  # rows of one figure, which then fits a screen
_MAX_RUN_CHARTS = 12
_MAX_POINTS = 2000  # of a line; more than a wide screen has pixels
_ROUND_STRETCHES = 40  # means in a chart of one round, few enough that two noisy lines stay apart
_RIVAL_WORDS = {"improvement": "faster", "regression": "slower", "unchanged": "not slower"}
_FIRST_METRICS = (
    names.STEP_TIME,
    names.THROUGHPUT,
    names.LOSS,
    names.MEMORY,
    names.GPU_MEMORY,
    names.HOST_MEMORY,
    names.DATA_TIME,
)


def galleries(result: object) -> list[Gallery]:
    """The figures of any command's result."""
    every: list[Gallery] = []
    match result:
        case Report(by=axis, results=results, flames=flames):
            every = [Gallery("", rival_figures(results) if axis else change_figures(results))]
            every.append(Gallery(_FLAMES, flames))
        case Bisection(flames=flames):
            every = [Gallery(_FLAMES, flames)]
        case Measurement(runs=runs):
            every = [Gallery(r.source, run_charts(r)) for r in runs if has_numbers(r, result)]
        case Scaling(curves=curves):
            every = [Gallery(curve.name, scaling_charts(curve)) for curve in curves]
        case list(points):
            every = _history_galleries(points)
    return [gallery for gallery in every if gallery.figures]


# A comparison.


def change_figures(results: Sequence[Result]) -> list[Intervals]:
    """The results that matter, in the report's order, which has the worst first."""
    changed = [
        result
        for result in results
        if result.change is not None
        and (result.speed or result.accepted or (result.counts and result.change != 0))
    ]
    shown = changed[:_MAX_CHANGES]
    if not shown:
        return []
    caption = "A dot is the estimate, a line its interval, and the shading the tolerance."
    if len(changed) > len(shown):
        caption += f" The first {len(shown)} of {len(changed):,}; the table has them all."
    is_check = any(result.history for result in shown)
    title = "Change from the baseline" if is_check else "Change from base to head"
    end = axis_end(shown)
    return [Intervals(title, "change", list(map(_change_row, shown)), (-end, end), caption)]


def rival_figures(results: Sequence[Result]) -> list[Intervals]:
    """A figure for each base, with the speed of its rivals relative to it."""
    rivals_by_base: dict[str, list[Result]] = {}
    for result in results:
        if result.speed or result.verdict == "failed":
            rivals_by_base.setdefault(result.against or "the base", []).append(result)
    caption = "Longer is faster. A line is the interval, which needs three launches per side."
    figures = []
    for base, rivals in rivals_by_base.items():
        rows = [_base_row(base, rivals), *map(_rival_row, rivals)]
        fastest = max(row.value or 0 for row in rows)
        highest_end = max(row.high or 0 for row in rows)
        axis = 0.0, max(1.0, fastest, min(highest_end, 1.5 * fastest)) * 1.08
        figures.append(Intervals(f"Speed relative to {base}", "speed", rows, axis, caption))
    return figures


def _change_row(result: Result) -> IntervalRow:
    numbers = result.change, result.low, result.high
    words = format_change(result.change), *verdict_label(result)
    return IntervalRow(result.case, result.metric, *numbers, *words, result.tolerance)


def _base_row(name: str, rivals: list[Result]) -> IntervalRow:
    first = next((result for result in rivals if result.base is not None), None)
    if first is None:
        return IntervalRow(name, "", None, None, None, "–", "the base", "quiet")
    detail = f"{first.metric} {format_value(first.base, first.unit)}"
    return IntervalRow(name, detail, 1.0, None, None, "1.00×", "the base", "quiet")


def _rival_row(result: Result) -> IntervalRow:
    ratio, low, high = result.speedup()
    if ratio is None:
        return IntervalRow(result.case, "", None, None, None, "–", *verdict_label(result))
    label: tuple[str, Tone] = _RIVAL_WORDS.get(result.verdict, "undecided"), "plain"
    if any(check.state == "broken" for check in result.limits):
        label = "✗ limit broken", "bad" if result.fails() else "plain"
    detail = f"{result.metric} {format_value(result.head, result.unit)}"
    return IntervalRow(result.case, detail, ratio, low, high, f"{ratio:.2f}×", *label)


# A run.


def run_charts(run: Run) -> list[Chart]:
    shown = shown_metrics(run)
    drawn = [name for name in metrics_in_order(shown) if len(shown[name].values) > 1]
    return [_series_chart(run, name) for name in drawn[:_MAX_RUN_CHARTS]]


def metrics_in_order(metrics: Iterable[str]) -> list[str]:
    return sorted(metrics, key=lambda name: (*_FIRST_METRICS, name).index(name))


def round_charts(base: Run, head: Run) -> list[Chart]:
    """The two launches of one round, over each other."""
    charts = []
    caption = f"Means of up to {_ROUND_STRETCHES} stretches of steps."
    for name in (names.STEP_TIME, names.LOSS):
        before, after = base.metrics.get(name), head.metrics.get(name)
        if before and after and min(len(before.values), len(after.values)) > 1:
            lines = [_averaged("base", before), _averaged("head", after)]
            warmup = max(filter(None, map(_first_steady_step, (before, after))), default=None)
            charts.append(Chart(name, before.unit, "step", lines, warmup=warmup, caption=caption))
    return charts


def _series_chart(run: Run, name: str) -> Chart:
    series, value = run.metrics[name], run.value(name)
    values = series.own_values
    lines = [Line(name, *thinned(series.steps.astype(float), values, _MAX_POINTS))]
    warmup = _first_steady_step(series)
    if value is not None and name in (names.STEP_TIME, names.THROUGHPUT, names.DATA_TIME):
        ends = np.array([series.steps[0] if warmup is None else warmup, series.steps[-1]], float)
        label = f"steady state, {format_value(value, series.unit)}"
        lines.append(Line(label, ends, np.full(2, value), "guide"))
    sentences = []
    if series.cumulative:
        undone = "" if series.recovered is None else ", which is undone here"
        sentences.append(f"The log prints a running mean{undone}.")
    if len(values) > _MAX_POINTS:
        sentences.append(f"{len(values):,} records, drawn as the extremes of each stretch.")
    title = title_with_unit(name, series.unit)
    return Chart(title, series.unit, "step", lines, warmup=warmup, caption=" ".join(sentences))


def _averaged(label: str, series: Series) -> Line:
    """The warm-up stays as it is, so that it does not spill into the steady state."""
    steady = np.linspace(series.warmup, len(series.values), _ROUND_STRETCHES, endpoint=False)
    starts = np.unique([*range(series.warmup), *steady.astype(int)])
    starts = starts[starts < len(series.values)]
    means = np.add.reduceat(series.values, starts) / np.diff(starts, append=len(series.values))
    return Line(label, series.steps[starts].astype(float), means)


def _first_steady_step(series: Series) -> float | None:
    return float(series.steps[series.warmup]) if 0 < series.warmup < len(series.steps) else None


# A scaling curve.


def scaling_charts(curve: Curve) -> list[Chart]:
    """Speed-up and efficiency over devices. Layouts with as many devices get a line each."""
    if all(point.speedup is None for point in curve.points):
        return []
    sizes: dict[float, list[ScalePoint]] = {}
    for point in sorted(curve.points, key=lambda point: (point.world_size, point.nodes)):
        sizes.setdefault(float(point.world_size), []).append(point)
    ticks = {size: " / ".join(point.label for point in points) for size, points in sizes.items()}
    layouts = [
        [points[depth] for points in sizes.values() if depth < len(points)]
        for depth in range(max(map(len, sizes.values())))
    ]
    failed = [point for point in curve.points if point.failed]
    marks = [ChartMark("failed", point.world_size, f"{point.label} failed") for point in failed]
    x = np.array(list(sizes))
    ideal = np.array([points[0].ideal for points in sizes.values()])

    def chart(title: str, unit: str, efficiency: bool) -> Chart:
        lines = [_layout_line(depth, points, efficiency) for depth, points in enumerate(layouts)]
        # Devices are spaced by their logarithm, on which the ideal is no straight line.
        fine = np.geomspace(x[0], x[-1], 40)
        best = np.full(len(fine), 100.0) if efficiency else np.interp(fine, x, ideal)
        lines.append(Line("ideal", fine, best, "guide"))
        return Chart(title, unit, "devices", lines, marks=marks, ticks=ticks, from_zero=True)

    return [
        chart(f"speed-up over {curve.points[0].label}", "×", efficiency=False),
        chart(f"efficiency, {curve.mode} scaling", "%", efficiency=True),
    ]


def _layout_line(depth: int, points: Sequence[ScalePoint], efficiency: bool) -> Line:
    scale = np.array([100 / point.ideal if efficiency else 1.0 for point in points])

    def scaled(values: list[float | None]) -> Floats:
        column: Floats = np.array(values, float) * scale
        return column

    return Line(
        "measured" if depth == 0 else f"on more nodes ({', '.join(p.label for p in points)})",
        np.array([point.world_size for point in points], float),
        scaled([point.speedup for point in points]),
        "dots",
        scaled([point.low for point in points]),
        scaled([point.high for point in points]),
    )


# Stored points.


def _history_galleries(points: Sequence[StoredPoint]) -> list[Gallery]:
    cases: dict[tuple[str, str], dict[tuple[str, ...], list[StoredPoint]]] = {}
    for point in points:
        metrics = cases.setdefault((point.case, point.machine), {})
        metrics.setdefault((point.metric, point.unit, point.basis), []).append(point)
    several_machines = len({machine for _, machine in cases}) > 1
    return [
        Gallery(
            f"{case} on {machine}" if several_machines else case,
            list(map(_history_chart, metrics.values())),
        )
        for (case, machine), metrics in sorted(cases.items())
    ]


def _history_chart(points: list[StoredPoint]) -> Chart:
    metric, unit = series_label(points[0].metric, points[0].basis), points[0].unit
    values = np.array([point.value for point in points], float)
    times = [f"{point.time:%Y-%m-%d %H:%M}" for point in points]
    return Chart(
        title_with_unit(metric, unit),
        unit,
        "",
        [Line(metric, np.arange(len(points), dtype=float), values, "dots")],
        marks=[ChartMark("failed", n, p.status) for n, p in enumerate(points) if p.status != "ok"],
        stamps=PointLabels(times, [point.commit for point in points]),
    )

"""Reads a saved log or a running job's output, and makes a trace of each launch in it.

Bytes become text in `decoding`, and clean lines with labelled numbers in `lines`. `templates` says
what a line means, from the shared `vocabulary` and the declared `dialects`. The `parser` sorts the
lines into `streams`, and notes the `landmarks` between them, such as `crashes` and their
`tracebacks`. Tables, JSON and event files go to the streams through `structured`. Last, `series`
makes each launch's series from its `readings`, and `speed` checks its step time and throughput
against each other and the log's `clocks`.
"""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import AnyStr, BinaryIO

import numpy as np

from trainpace.logs import structured
from trainpace.logs.advice import nearest_lines
from trainpace.logs.crashes import CrashSign
from trainpace.logs.damage import is_rare
from trainpace.logs.decoding import InputFile
from trainpace.logs.excerpts import excerpts
from trainpace.logs.landmarks import TAIL_LINES, shown_tail
from trainpace.logs.lines import MAX_LINE, LineBuffer, clean
from trainpace.logs.parser import LogParser
from trainpace.logs.readings import Span
from trainpace.logs.series import launch_series
from trainpace.logs.speed import Taken
from trainpace.logs.streams import MAX_LAUNCHES, MAX_NAMED, Streams
from trainpace.logs.templates import LineKind
from trainpace.logs.tracebacks import last_words
from trainpace.model.errors import TrainpaceError
from trainpace.model.metric import LOSS, Metric
from trainpace.model.run import Crash, Floats, Series, Trace

# Mixed precision makes a few non-finite losses in a row while it finds its scale.
DIVERGED_AFTER = 20
_WIDEST_REDRAW = 2000  # characters; an unfinished line that is longer is no progress bar
_NEVER_PRINTED = "\x01\x02\x03\x04\x05\x06\x10\x11\x12\x14"  # control codes that terminals lack


def read_log(
    source: Path | BinaryIO,
    metrics: Sequence[Metric] = (),
    name: str = "",
    *,
    with_clock: bool = False,
    with_excerpts: bool = False,
) -> list[Trace]:
    """One trace for each launch in a saved log. `name` is what messages call it.

    `with_clock` adds the log's own clock as the wall step time, which guards a comparison.
    """
    name = name or (str(source) if isinstance(source, Path) else "the input")
    parser = LogParser(metrics, is_live=False)
    _read_file(InputFile(source, name), parser)
    for pattern in parser.patterns:
        if pattern.unit_clash:
            raise TrainpaceError(f"{name}: {pattern.unit_clash}")
    traces: list[Trace] = []
    for start, end in _launches(parser):
        is_shown = with_excerpts and not any(trace.excerpts for trace in traces)
        trace = _trace(parser, start, end, with_clock, is_shown)
        if len(trace.steps) or trace.series or trace.crash:
            traces.append(trace)
    if not traces:
        raise _no_records(name, parser)
    return traces


class LiveLog:
    """The log of a running job. It is always one trace, however the step counter restarts."""

    def __init__(self, metrics: Sequence[Metric] = ()) -> None:
        self._parser = LogParser(metrics, is_live=True)
        self._streams = self._parser.streams
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._buffer = LineBuffer()
        self._pending_at = 0.0
        self._crash_line = 0  # of the last sign of a crash,
        self._crash_at: float | None = None  # and when it came

    def feed(self, data: bytes, at: float) -> None:
        """Take raw output, which arrived at `at` seconds on the caller's clock."""
        text = self._decoder.decode(data)
        if not text:
            return
        buffer = self._buffer
        # A redraw is ended by the next one, but it was printed when its own text came.
        ends_redraw = text[0] in "\r\x08" or (buffer.is_redraw and text[0] == "\n")
        line_at = self._pending_at if buffer.pending and ends_redraw else at
        for line in buffer.push(text).split("\n")[:-1]:
            self._parser.take(line, line_at)
            line_at = at
        self._pending_at = at
        signs = self._parser.landmarks.crashes.signs
        if signs and signs[-1].line > self._crash_line:
            self._crash_line, self._crash_at = signs[-1].line, at
        if buffer.is_redraw and 0 < len(buffer.pending) <= _WIDEST_REDRAW:
            self._parser.preview(clean(buffer.pending).rstrip("\n").rpartition("\n")[2], at)

    @property
    def records(self) -> int:
        """Training records so far. It starts afresh if a better kind of line takes over."""
        return self._streams.primary.count if self._streams.primary else 0

    @property
    def step(self) -> int | None:
        """The newest record's step, on the scale of `Trace.steps`."""
        return self._streams.primary.tracker.step if self._streams.primary else None

    @property
    def priority(self) -> tuple[bool, int]:
        """How surely its records are those of training, to weigh against another rank's."""
        return (True, self._streams.primary.priority[0]) if self._streams.primary else (False, 0)

    @property
    def family(self) -> str | None:
        """The same for two logs whose records are the same kind of line."""
        streams = (*self._streams.families.items(), *self._streams.named.items())
        return next((name for name, stream in streams if stream is self._streams.primary), None)

    @property
    def counts_steps(self) -> bool:
        """Whether its records are a step with a measurement, and no mere bar or counter."""
        return self._streams.primary is not None and self._streams.primary.kind >= LineKind.STEP

    @property
    def is_numbered(self) -> bool:
        """Whether its records print a step, and are not merely counted."""
        return self._streams.primary is not None and self._streams.primary.is_counted

    def timeline(self) -> tuple[Floats, Floats]:
        """Each record's step and arrival, for far less than a snapshot costs."""
        records = self._streams.primary.records if self._streams.primary else None
        steps, arrivals = (records.steps, records.arrivals) if records else ((), ())
        return np.array(steps, np.float64), np.array(arrivals, np.float64)

    @property
    def diverged(self) -> bool:
        """Whether the loss has been NaN or infinite for too long to recover."""
        stream = self._streams.named.get(LOSS) or self._streams.primary
        if stream is not None and LOSS not in stream.rules:
            stream = stream.losses
        return stream is not None and stream.bad_losses >= DIVERGED_AFTER

    def seen(self, metric: str) -> bool:
        """Whether the metric has had a value."""
        streams = self._streams
        if metric in streams.named:
            return True
        if streams.primary is None or any(p.metric.name == metric for p in self._parser.patterns):
            return False
        return any(metric in stream.rules for stream in streams.families.values())

    def snapshot(self) -> Trace:
        """The trace so far."""
        trace = _trace(self._parser, 0, self._parser.position.line + 2)  # past an unended redraw
        return replace(trace, crash_at=self._crash_at)

    def finish(self) -> Trace:
        """The whole trace, with a last line that has no newline."""
        for line in self._buffer.flush():
            self._parser.take(line, self._pending_at, is_whole=False)
        self._parser.take("", self._pending_at)  # ends a line that the probe wrote into
        return replace(self.snapshot(), last_words=self._last_words())

    def _last_words(self) -> str:
        """Another thread or a late flush can print a few records after a fatal exception."""
        landmarks, line = self._parser.landmarks, self._parser.position.line
        primary = self._streams.primary
        ends_with_record = primary is not None and primary.tracker.line == line
        sign = landmarks.crashes.between(line - TAIL_LINES, line) if ends_with_record else None
        return sign.crash.cause if sign else last_words(landmarks.tail)


# Saved logs.


def _read_file(file: InputFile, parser: LogParser) -> None:
    """Read a file of whichever kind its start shows it to be."""
    first, chunks = _peek(file.chunks(), b"")
    if structured.is_event_file(first):
        structured.read_event_file(chunks, file, parser)
        return
    head, texts = _peek(file.texts(chunks), "")
    if structured.is_json_steps(head):
        structured.read_json_steps(texts, file, parser)
    elif structured.is_step_table(clean(head[: 8 * MAX_LINE])):
        structured.read_step_table(_table_lines(texts, parser), file.name, parser)
    else:
        buffer = LineBuffer()
        for text in texts:
            parser.take_block(buffer.push(text))
            if parser.streams.primary is None and _is_binary(text):
                raise file.unreadable("it is neither text nor TensorBoard events")
        for line in buffer.flush():
            parser.take(line, is_whole=False)
        parser.take("")  # ends a line that the probe wrote into


def _peek(pieces: Iterator[AnyStr], default: AnyStr) -> tuple[AnyStr, Iterator[AnyStr]]:
    first = next(pieces, default)
    return first, chain([first], pieces)


def _table_lines(texts: Iterable[str], parser: LogParser) -> Iterator[str]:
    buffer = LineBuffer()
    for text in chain(texts, ["\n"]):
        for line in buffer.push(text).split("\n")[:-1]:
            if len(line) <= MAX_LINE:
                yield line + "\n"
            else:
                parser.too_long += 1


def _is_binary(text: str) -> bool:
    """Whether over 1% of it is control codes that no terminal output has."""
    return 100 * sum(map(text.count, _NEVER_PRINTED)) > len(text) > 64


def _no_records(name: str, parser: LogParser) -> TrainpaceError:
    sentences = [
        f"no training records in {name}. Looked for lines with a step, a loss, a step time or "
        "a rate (such as 'step 12 loss 0.53'), JSON lines, progress bars, kpis lines, a table "
        "of steps and TensorBoard events."
    ]
    for pattern in parser.patterns:
        outcome = f", but {pattern.first_problem}" if pattern.unreadable else " nothing"
        sentences.append(f"The pattern of '{pattern.metric.name}' matched{outcome}.")
    if parser.evaluations:
        sentences.append(f"Lines left out as evaluation: {parser.evaluations:,}.")
    if parser.too_long:
        sentences.append(f"Lines skipped as over {MAX_LINE:,} characters: {parser.too_long:,}.")
    sentences.append(
        "To read another format, give a pattern: --pattern 'NAME=REGEX', or `pattern` in the suite."
    )
    return TrainpaceError("\n".join([" ".join(sentences), *nearest_lines(parser.unread)]))


def _launches(parser: LogParser) -> Iterator[tuple[int, int]]:
    """The first line of each launch, and the line after its last."""
    primary, crashes = parser.streams.primary, parser.landmarks.crashes
    first_records = primary.tracker.launches if primary else []
    starts, end = [0], parser.position.line + 2
    for previous, first in pairwise([0, *first_records, end]):
        last = 0  # the line of the last record before `first`
        if primary and previous:
            last = primary.records.lines[max(0, primary.records.rows_between(0, first).stop - 1)]
        openings = [line for line in parser.landmarks.openings if last < line < first]
        # Between two runs of records there may be launches that died before their first.
        has_ended = bool(previous)
        for opening, following in pairwise([*openings, first]):
            has_ended = has_ended or crashes.between(starts[-1], opening) is not None
            has_content = crashes.between(opening, following) or following == first < end
            if has_ended and has_content:
                starts.append(opening)
                has_ended = False
        if previous and not openings and first < end:
            starts.append(first)
    return pairwise([*starts, end])


# The trace of the launch from line `start` to just before line `end`.


@np.errstate(all="ignore")  # overflow and NaN are values here, and are reported as such
def _trace(
    parser: LogParser, start: int, end: int, with_clock: bool = False, is_shown: bool = False
) -> Trace:
    streams = parser.streams
    records = Span.of(streams.primary, start, end) if streams.primary else None
    if records and not streams.is_live:
        records = records.without_echoes().renumbered()
    if records and not len(records.steps):
        records = None
    warnings: list[str] = []
    taken = launch_series(parser, records, start, end, warnings, with_clock)
    series = {name: source.series for name, source in taken.items()}
    sign = _crash_sign(parser, records, start, end)
    crash = sign.crash if sign else None
    if LOSS in series:
        crash = with_divergence(crash, _telling_loss(taken), warnings)
    warnings += _what_was_left_out(parser, start, end)
    if streams.is_live:
        arrivals = np.array(streams.primary.records.arrivals if streams.primary else [], np.float64)
        tail = tuple(parser.landmarks.tail)
    else:
        arrivals = None
        tail = parser.landmarks.tail_of(start, end, int(records.lines[-1]) if records else start)
    return Trace(
        records.format if records else "unknown",
        records.steps if records else np.empty(0, dtype=np.int64),
        series,
        arrivals,
        crash,
        tuple(dict.fromkeys(warnings)),
        shown_tail(tail, sign),
        excerpts=excerpts(parser, taken) if is_shown and taken else (),
    )


def _crash_sign(parser: LogParser, records: Span | None, start: int, end: int) -> CrashSign | None:
    """A crash that records follow was survived."""
    crashes, after = parser.landmarks.crashes, start
    if records:
        lines = [start, *records.lines[-2:].tolist()]
        after = lines[-2] if records.stream.dialect.logs_after_crash else lines[-1]
    sign = crashes.between(after, end)
    return crashes.behind(sign, start) if sign else None


def _telling_loss(taken: Mapping[str, Taken]) -> Series:
    """Where only parts of the loss are printed, any that has turned NaN shows a divergence."""
    loss = taken[LOSS]
    for name, part in (
        taken.items() if loss.reading.rule.score <= 1 and loss.reading.rule.label else ()
    ):
        values = part.series.values
        if "loss" in name and np.isfinite(values[0]) and not np.isfinite(values[-2:]).any():
            return part.series
    return loss.series


def with_divergence(crash: Crash | None, loss: Series, warnings: list[str]) -> Crash | None:
    """A loss that ends NaN or infinite outranks any crash but running out of memory."""
    finite = np.isfinite(loss.values)
    if finite[-1]:
        if not finite.all():
            warnings.append(
                f"the loss was not finite in {_count(int(np.sum(~finite)), 'record')}, first at "
                f"step {loss.steps[np.argmin(finite)]}, and recovered"
            )
        return crash
    if crash and crash.status == "oom":
        return crash
    first = len(finite) - int(np.argmax(finite[::-1])) if finite.any() else 0
    value = "NaN" if np.isnan(loss.values[-1]) else "infinite"
    return Crash("diverged", f"the loss is {value} from step {loss.steps[first]} on")


def _what_was_left_out(parser: LogParser, start: int, end: int) -> Iterator[str]:
    """Warnings, so that nothing is lost in silence."""
    streams, primary = parser.streams, parser.streams.primary
    if damaged := _count_damaged(parser, start, end):
        yield f"skipped {_count(damaged, 'record')} cut off or broken midway"
    yield from _other_formats(streams)
    yield from parser.notes
    if parser.too_long:
        yield f"skipped {_count(parser.too_long, 'line')} of over {MAX_LINE:,} characters"
    for pattern in sorted(parser.patterns, key=lambda pattern: not pattern.unreadable):
        name, unreadable = pattern.metric.name, pattern.unreadable
        if unreadable:
            yield f"skipped {_count(unreadable, 'value')} of '{name}': {pattern.first_problem}"
        elif not streams.is_live and name not in streams.named:
            yield f"the pattern of '{name}' matched nothing"
    if primary and primary.dialect.sums_up_a_launch and primary.count > 1:
        yield "each speed line is a measurement of its own, and may be of another case"
    if any(stream.records.thinned for stream in (primary, *streams.named.values()) if stream):
        yield "there were too many records to keep; the earlier ones are a sample"
    if streams.dropped_names:
        yield f"kept only the first {MAX_NAMED} named metrics"
    if primary and len(primary.tracker.launches) >= MAX_LAUNCHES and end > parser.position.line:
        yield f"launches after the first {MAX_LAUNCHES:,} were read as one"


def _count_damaged(parser: LogParser, start: int, end: int) -> int:
    """A kind of line that has gone on recurring is no cut record, though it first looked it."""
    usual = parser.streams.primary.template if parser.streams.primary else None
    return sum(
        not (template and usual) or is_rare(template, usual) or template.family == usual.family
        for line, template in parser.damaged
        if start <= line < end
    )


def _other_formats(streams: Streams) -> Iterator[str]:
    """Warnings about training lines that lie outside the records, as another script's do."""
    if streams.primary is None or streams.primary.kind is LineKind.PROBE:
        return
    lines = streams.primary.records.lines
    for stream in streams.families.values():
        within = stream.records.rows_between(lines[0], lines[-1] + 1)
        outside = len(stream.records) - (within.stop - within.start)
        if stream.kind >= LineKind.STEP and outside >= max(5, 0.8 * len(stream.records)):
            yield (
                f"left out {_count(outside, 'line')} with steps in another format, before or "
                "after the records; to read them, save them as a log of their own"
            )


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

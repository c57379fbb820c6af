"""Takes a log's lines, one by one or in bulk, and sorts their values into streams."""

import json
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from trainpace.logs import bulk, damage, layouts
from trainpace.logs.dialects import Dialect
from trainpace.logs.landmarks import TAIL_LINES, Landmarks
from trainpace.logs.layouts import Box, PrintedHeader
from trainpace.logs.lines import (
    MAX_LINE,
    Field,
    as_number,
    find_fields,
    is_binary,
    split_numbers,
    to_number,
    words,
)
from trainpace.logs.streams import EXAMPLES, LogPosition, Stream, Streams
from trainpace.logs.templates import MAX_STEP, Counters, LineKind, LineTemplate
from trainpace.logs.tracebacks import KEPT_WIDTH
from trainpace.logs.vocabulary import FieldRule, Values, rule_in_unit
from trainpace.model.errors import TrainpaceError
from trainpace.model.metric import DATA_TIME, MEMORY, STANDARD, STEP_TIME, THROUGHPUT, Metric
from trainpace.model.run import Excerpt, Mark
from trainpace.model.units import canonical, convert

PROBE_MARK = "::trainpace::"

# These bound the memory that a log of ever new lines can take.
_MAX_TEMPLATES = 4096
_MAX_TEMPLATE_TEXT = 4 << 20  # characters, of all templates together
_MAX_DAMAGED = 10_000
_MAX_UNREAD = 2000  # the first lines that were no records, from which a pattern is suggested
_UNREAD_WIDTH = 200  # characters kept of each
_FIRST_BLOCK = 1 << 17  # characters that are read line by line, to learn the usual record

# A line with none of these cannot be a record, and is spared the work of taking it apart.
_HINTS = (
    r"loss|step|it(?:er|r|\b)|epoch|batch|time|/ ?s|per.?s|[ifwtsq]ps|throughput|speed|mem|update"
    r"|\d/\s*\d|cost|xent|nll|entropy|tput|episode|\d ?m?s\b|elaps|took|dur|token|sample|\d ?sec"
)
_KPI = re.compile(r"(?:^|\W)kpis(?:\t| +)(\S+)\s+(\S+)\s*$")
_METRICS_DATA = re.compile(r"(?<![\w.-])([\w.-]+)\s*=\s*([^,\s]+)")
_PROBE = Dialect("probe")
_PROBE_UNITS = {STEP_TIME: "s", DATA_TIME: "s", MEMORY: "MiB"}
_PROBE_RATE = FieldRule(THROUGHPUT, 0, "samples/s", scope="device")
_DECODER = json.JSONDecoder()


class LogParser:
    """The state of one log that is being read: its streams, and what was left out of them."""

    def __init__(self, metrics: Sequence[Metric], is_live: bool) -> None:
        self.metrics = metrics
        self.patterns = [MetricPattern(metric) for metric in metrics if metric.pattern is not None]
        self.position = LogPosition()
        self.landmarks = Landmarks(self.position)
        self.streams = Streams(self.position, is_live)
        self.damaged: list[tuple[int, LineTemplate | None]] = []  # each with its line
        self.too_long = 0  # lines
        self.evaluations = 0  # lines
        self.unread: list[str] = []
        self.notes: list[str] = []  # warnings about the whole file
        self._units = {metric.name: metric.unit for metric in metrics if metric.unit}
        names = [words(m.name) for m in metrics if m.pattern is None and m.name not in STANDARD]
        self._hint = re.compile("|".join([_HINTS, *(n.split()[0][:3] for n in names if n)]))
        self._wants_every_line = bool(names or self.patterns)
        self._templates: dict[str, LineTemplate] = {}
        self._template_text = 0
        self._latest: deque[Sequence[str]] = deque(maxlen=3)  # the parts of the newest records
        self._interrupted = ""  # the start of a line that the probe wrote into
        self._previewed = False
        self._header: PrintedHeader | None = None
        self._header_has_rows = False
        self._box = Box()

    def take(self, text: str, at: float | None = None, is_whole: bool = True) -> None:
        """Read a clean line that arrived at `at`. A last line with no newline is not whole."""
        if len(text) > MAX_LINE:
            self._take_too_long(text[:KEPT_WIDTH])
            return
        if PROBE_MARK in text:
            self._take_probe(text, at)
            return
        if self._interrupted:
            text, self._interrupted = self._interrupted + text, ""
        labelled = self._header.label(text) if self._header else None
        is_boxed = labelled is None and text[:1] in ("|", "│") and self._box.takes(text)
        if self._box.rows and not is_boxed:
            self._take_fields(*self._box.close(), at, is_whole=True)
        if not text or text.isspace() or is_binary(text):
            return
        self.position.line += 1
        if self.patterns:
            self.match_patterns(text, at)
        printed, lowered = text, (labelled or text).lower()
        if self._header and labelled:
            printed, self._header_has_rows = f"{self._header.line}\n{text}", True
        kind = LineKind.OTHER
        if "kpis" in text or "**metrics_data:" in text:
            kind = self._take_kpis(text, at)
        has_words = lowered.islower() or self._wants_every_line
        if self.landmarks.crashes.unfinished and self._is_in_message(text):
            has_words = False
        if kind is LineKind.OTHER and has_words and not is_boxed and self._hint.search(lowered):
            kind = self._take_fields(labelled or text, printed, at, is_whole)
        elif self._header and not labelled and self._header.is_ended_by(text):
            self._header = None
        self._previewed = False
        self._note_line(text, lowered, kind)

    def _take_too_long(self, start: str) -> None:
        """It is no record, but its start may be an error's."""
        self.too_long += 1
        if not (start.isspace() or is_binary(start) or PROBE_MARK in start):
            self.position.line += 1
            self.landmarks.see(start, start.lower(), LineKind.OTHER)

    def _is_in_message(self, text: str) -> bool:
        """An error's reason may name a step or a loss. Only the usual record interrupts it."""
        if not self.landmarks.crashes.expects(text):
            return False
        usual = self.streams.primary.template if self.streams.primary else None
        return usual is None or usual.family != self.parse_template(split_numbers(text)).family

    def _note_line(self, text: str, lowered: str, kind: LineKind) -> None:
        primary = self.streams.primary
        if primary is None:
            if len(self.unread) < _MAX_UNREAD:
                self.unread.append(text[:_UNREAD_WIDTH])
        elif primary.tracker.launches[-1] == self.position.line:
            self.landmarks.keep_tail()
        self.landmarks.see(text, lowered, kind)

    def take_block(self, block: str) -> None:
        """Read many clean lines of a saved log, with the result that `take` would give.

        Long runs of like records are taken a column at a time, which is several times quicker.
        """
        if not self.position.line and (cut := block.find("\n", _FIRST_BLOCK) + 1):
            for line in block[:cut].split("\n")[:-1]:
                self.take(line)
            block = block[cut:]
        lines, done = block.split("\n")[:-1], 0
        stream = None if self._wants_every_line else self.streams.primary
        template = stream.template if stream else None
        if stream and template and (columns := bulk.block_columns(block, stream, template)):
            steps = columns[template.counters.step]
            # The two ends of a run go through `take`, which alone decides about restarts and gaps.
            for start, end in bulk.plain_runs(columns, template):
                for line in lines[done : start + 1]:
                    self.take(line)
                done = start + 1
                if self._has_just_recorded(stream, steps[start]):
                    run = slice(done, end - 1)
                    values = bulk.values_in(columns, template, run)
                    stream.extend(steps[run].astype(np.int64), values)
                    added, done = run.stop - run.start, run.stop
                    self.position.line += added
                    template.seen += added
                    self.streams.bound_memory(added)
                    self.landmarks.tail.extend(lines[run][-TAIL_LINES:])
        for line in lines[done:]:
            self.take(line)

    def preview(self, text: str, at: float) -> None:
        """Count a redraw that has no line end yet, if it is plainly the next record."""
        if is_binary(text):
            return
        text = (self._header.label(text) if self._header else None) or text
        parts = split_numbers(text)
        template = self.parse_template(parts)
        if template.kind is LineKind.OTHER or template.counters.step is None or template.is_doubled:
            return
        try:
            counters, values = template.counters_in(parts), template.values_in(parts)
        except (ValueError, OverflowError):
            return
        primary = self.streams.primary
        is_next = (
            primary is not None
            and primary.template is not None
            and primary.template.outline == template.outline
            and (counters.step or 0) + primary.tracker.offset > primary.tracker.step
        )
        if is_next or (template.dialect.is_bar and text.rstrip().endswith("]")):
            self.position.line += 1
            self._previewed |= self.streams.add_line(template, counters, values, at)
            self.position.line -= 1  # the line is counted when it ends

    def parse_template(self, parts: Sequence[str]) -> LineTemplate:
        """The template of a line, which is remembered for the next line like it."""
        key = "\0".join(parts[::2])
        template = self._templates.get(key)
        if template is None:
            if len(self._templates) >= _MAX_TEMPLATES or self._template_text > _MAX_TEMPLATE_TEXT:
                earliest = list(self._templates.items())[:256]
                self._templates = {text: known for text, known in earliest if known.seen > 1}
                self._template_text = 0
            template = LineTemplate(parts, self.metrics, stamps=not self.streams.is_live)
            self._templates[key] = template
            self._template_text += len(key)
        return template

    def match_patterns(self, text: str, at: float | None) -> None:
        for pattern in self.patterns:
            for rule, value, place in pattern.read(text):
                self.streams.add_value(rule, value, LineKind.PATTERN, at)
                _keep_example(self.streams.named[rule.name], text, [Mark(*place, rule.name)])

    def note_damage(self, template: LineTemplate | None = None) -> None:
        """Count a broken record. Give its template if it may yet prove to be an ordinary line."""
        if len(self.damaged) < _MAX_DAMAGED:
            self.damaged.append((self.position.line, template))

    def _take_fields(self, text: str, printed: str, at: float | None, is_whole: bool) -> LineKind:
        """`printed` is what the log has, where `text` was put together from several lines."""
        parts = split_numbers(text)
        if len(parts) == 1:
            self._see_header(text, has_prefix=False)
            return LineKind.OTHER
        template = self.parse_template(parts)
        template.seen += 1
        if template.seen <= EXAMPLES and not self.streams.is_live:
            template.examples.append((printed, text))
            self._template_text += 2 * len(printed)
        if template.kind is LineKind.OTHER and len(parts) <= 7:
            rest = layouts.without_prefix(text)
            if len(rest) < len(text) and len(split_numbers(rest)) == 1:
                self._see_header(rest, has_prefix=True)
        if template.is_doubled:
            self._take_doubled(text, parts, at)
            return template.kind
        usual = self.streams.primary.template if self.streams.primary else None
        is_unusual = usual is not template and usual and damage.is_rare(template, usual)
        if usual and is_unusual and damage.is_damaged(template, usual):
            self.note_damage(template)
            return LineKind.OTHER
        if not is_whole and damage.is_cut_number(parts, template, self._latest):
            self.note_damage()
            return LineKind.OTHER
        try:
            self._take_values(template, parts, at)
        except (ValueError, OverflowError):
            if template is usual:
                self.note_damage()
            return LineKind.OTHER
        if template is usual:
            self._latest.append(parts)
        return template.kind

    def _see_header(self, text: str, has_prefix: bool) -> None:
        """A line without numbers may begin a table, or end one. A sentence ends none."""
        header = layouts.find_header(text, has_prefix)
        if header and not (self._header_has_rows and header.separator.pattern == " +"):
            self._header, self._header_has_rows = header, False
        elif self._header and not header and self._header.is_ended_by(text):
            self._header = None

    def _take_values(self, template: LineTemplate, parts: Sequence[str], at: float | None) -> None:
        counters = template.counters_in(parts)
        self.evaluations += template.is_evaluation
        if template.kind is not LineKind.OTHER:
            values = template.values_in(parts)
            self.streams.add_line(template, counters, values, at, corrects=self._previewed)
        for rule in template.requested:
            number = to_number(parts[2 * rule.index + 1])
            self.streams.add_value(rule, rule.value(number), LineKind.DETAIL, at)
        if counters.epoch is not None and counters.step is None:
            self.position.epoch, self.position.epoch_line = counters.epoch, self.position.line

    def _take_doubled(self, text: str, parts: Sequence[str], at: float | None) -> None:
        """Ranks that print at once can share a line, as can a cut record and the next."""
        for record in damage.split_doubled(text, parts):
            if record is None or self.parse_template(split_numbers(record)).is_doubled:
                self.note_damage()
            else:
                self.position.line += 1
                self._take_fields(record, record, at, is_whole=True)

    def _take_probe(self, text: str, at: float | None) -> None:
        before, *entries = text.split(PROBE_MARK)
        self._interrupted = (self._interrupted + before)[-MAX_LINE:]
        for entry in entries:
            self.position.line += 1
            if record := _probe_record(entry, self._units):
                stream = self.streams.add_record(_PROBE, LineKind.PROBE, *record, at)
                pairs = (
                    re.finditer(r'"(\w+)": ?([^,}]+)', entry) if stream.count <= EXAMPLES else ()
                )
                _keep_example(stream, entry, (Mark(*pair.span(2), pair[1]) for pair in pairs))
            else:
                self.note_damage()

    def _take_kpis(self, text: str, at: float | None) -> LineKind:
        """Paddle CE's lines: `kpis NAME VALUE`, and `**metrics_data: NAME=VALUE, ...`."""
        _, mark, rest = text.partition("**metrics_data:")
        kind = LineKind.OTHER
        for name, printed in _METRICS_DATA.findall(rest) if mark else _KPI.findall(text):
            if mark and name in ("pass", "batch", "iter", "step", "epoch"):
                continue
            kind = LineKind.KPI
            if (number := as_number(printed.strip("[]"))) is None:
                self.note_damage()
            elif all(pattern.metric.name != name for pattern in self.patterns):
                rule = named_rule(name, self._units.get(name, ""))
                self.streams.add_value(rule, rule.value(number), LineKind.KPI, at)
                if stream := self.streams.named.get(name):
                    start = text.index(printed, text.index(name) + len(name))
                    _keep_example(stream, text, [Mark(start, start + len(printed), name)])
        return kind

    def _has_just_recorded(self, stream: Stream, printed_step: float) -> bool:
        tracker = stream.tracker
        is_newest = tracker.line == self.position.line and self.streams.primary is stream
        return is_newest and tracker.last is not None and tracker.last.step == printed_step


# Values that name themselves: the probe's, Paddle CE's, and the matches of a suite's patterns.


def _keep_example(stream: Stream, text: str, marks: Iterable[Mark]) -> None:
    if len(stream.examples) < EXAMPLES:
        stream.examples.append(Excerpt(text, tuple(marks), ()))


@lru_cache(maxsize=1024)
def named_rule(name: str, unit: str) -> FieldRule:
    """The rule for a value that is printed alone, in `unit` or else in its standard one."""
    if not unit and name in STANDARD:
        unit = "/s" if name == THROUGHPUT else STANDARD[name].unit or ""
    return rule_in_unit(name, Field(0, name, name), unit)


def _probe_record(text: str, units: Mapping[str, str]) -> tuple[Counters, Values] | None:
    """The record in the text after the probe's mark; None if it is damaged."""
    try:
        entry, _ = _DECODER.raw_decode(text.lstrip())
        numbers = {key: as_number(value) for key, value in entry.items()}
        step, rank = numbers.pop("step"), numbers.pop("rank", None)
        if step is None or not 0 <= step < MAX_STEP:
            return None
        counters = Counters(int(step), rank=None if rank is None else int(rank))
    except (ValueError, AttributeError, KeyError, OverflowError, RecursionError):
        return None
    samples, step_time = numbers.pop("samples", None), numbers.get(STEP_TIME)
    values = []
    for name, number in numbers.items():
        if number is not None:
            rule = named_rule(name, _PROBE_UNITS.get(name) or units.get(name, ""))
            values.append((rule, rule.value(number)))
    if samples is not None and step_time and THROUGHPUT not in numbers:
        values.append((_PROBE_RATE, samples / step_time))
    return counters, values


class MetricPattern:
    """A suite's regular expression for one metric, and what went wrong with its matches."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.unreadable = 0  # matches
        self.first_problem = ""  # why the first of those was unreadable
        self.unit_clash = ""  # set if two matches have units that cannot be converted
        try:
            self._regex = re.compile(metric.pattern or "")
        except re.error as error:
            raise TrainpaceError(
                f"the pattern of '{metric.name}' is not a regular expression: {error}"
            ) from error
        expected = named_rule(metric.name, metric.unit or "").unit
        # None leaves the unit to the first match.
        self._unit = expected if expected or metric.name in STANDARD else None

    def read(self, text: str) -> Iterator[tuple[FieldRule, float, tuple[int, int]]]:
        group = min(1, self._regex.groups)
        for match in self._regex.finditer(text):
            if not match[group]:
                continue
            try:
                after = text[match.end(group) :][:40]
                yield *self._value(match[group], after), match.span(group)
            except (ValueError, TrainpaceError) as error:
                if isinstance(error, TrainpaceError):
                    self.unit_clash = f"the values of '{self.metric.name}' differ in kind: {error}"
                self.unreadable += 1
                self.first_problem = self.first_problem or str(error)

    def _value(self, captured: str, after: str) -> tuple[FieldRule, float]:
        parts = split_numbers(captured)
        if len(parts) < 3:
            raise ValueError(f"'{captured[:40]}' is not a number")
        name, field = self.metric.name, find_fields(["", parts[2]])[0]
        if not parts[2].strip() and len(parts) == 3:
            # A unit just after the group counts too, if it is of the kind that is expected.
            beyond = find_fields(["", parts[2] + after])[0]
            unit = canonical(beyond.unit)[0]
            if self._unit in (None, "/s", unit) or (name == STEP_TIME and unit == "steps/s"):
                field = beyond
        rule = named_rule(name, field.unit or self.metric.unit or "")
        value = rule.value(to_number(parts[1])) * field.multiple
        if name == STEP_TIME and rule.unit == "steps/s":
            return named_rule(name, "s"), 1 / value if value else math.inf
        if self._unit is None or self._unit == "/s":
            self._unit = rule.unit
        if rule.unit != self._unit:
            value = convert(value, rule.unit, self._unit)
        return named_rule(name, canonical(self._unit)[0]), value

"""The table model: what people read, before it is given a format.

Every command's result becomes a `Page`, which the terminal, Markdown and HTML write alike.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trainpace.model.comparison import Side, Verdict
from trainpace.model.machine import Machine, Usage
from trainpace.model.metric import OBJECTIVE
from trainpace.model.run import Run, Series
from trainpace.model.units import format_duration, short_commit

Tone = Literal["bad", "doubt", "good", "plain", "quiet"]
Fact = tuple[str, str]  # a label and its text

# A verdict is never told by colour alone.
MARKS: dict[Verdict, tuple[str, Tone]] = {
    "failed": ("✗", "bad"),
    "regression": ("✗", "bad"),
    "inconclusive": ("?", "doubt"),
    "missing": ("-", "doubt"),
    "new": ("+", "plain"),
    "improvement": ("✓", "good"),
    "unchanged": ("=", "plain"),
}
ACCEPTED: tuple[str, Tone] = "! accepted", "doubt"
_CONTROL = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


@dataclass(frozen=True)
class Column:
    """A table's column. A `name` may be copied, and a `drawing` needs a fixed-width font."""

    title: str
    kind: Literal["text", "name", "number", "drawing"] = "text"


@dataclass(frozen=True)
class Reason:
    """One cause of a row's change. One with no size is a remark on the others."""

    size: str
    subject: str
    where: str = ""
    details: Sequence[str] = ()
    code: str = ""
    is_minor: bool = False  # the terminal leaves it out

    @property
    def sentence(self) -> str:
        details = f" ({'; '.join(self.details)})" if self.details else ""
        return "  ".join(filter(None, [self.size, self.subject, self.where])) + details


@dataclass(frozen=True)
class Row:
    """One cell for each column, and the sentences that go under them."""

    cells: Sequence[str]
    tone: Tone = "plain"
    remarks: Sequence[str] = ()
    reasons: Sequence[Reason] = ()


@dataclass(frozen=True)
class Group:
    """The rows of one case or run."""

    title: str
    rows: Sequence[Row]
    remarks: Sequence[str] = ()
    warnings: Sequence[str] = ()
    log: Sequence[str] = ()  # lines to quote as they are
    details: Sequence[str] = ()  # short phrases that follow the title

    @property
    def heading(self) -> str:
        return self.title + (f" ({', '.join(self.details)})" if self.details else "")


@dataclass(frozen=True)
class Table:
    """Groups of rows that share their columns."""

    columns: Sequence[Column]
    groups: Sequence[Group]
    group_column: Column = Column("case", "name")
    caption: str = ""

    def filled_columns(self, drawings: bool = True) -> list[tuple[int, Column]]:
        """The columns that have something in them, each with its place in a row."""
        rows = [row for group in self.groups for row in group.rows]
        return [
            (index, column)
            for index, column in enumerate(self.columns)
            if (drawings or column.kind != "drawing")
            and any(row.cells[index].strip() for row in rows)
        ]


@dataclass(frozen=True)
class NextStep:
    """What the reader can do about the verdict: a sentence, which may lead up to text to copy."""

    text: str
    code: str = ""


@dataclass(frozen=True)
class Page:
    """A result as people read it: the headline, findings, next steps, tables, notes and facts."""

    headline: str
    tables: Sequence[Table] = ()
    tone: Tone = "plain"
    findings: Sequence[str] = ()  # further bad news, for which the headline has no room
    next_steps: Sequence[NextStep] = ()
    notes: Sequence[str] = ()
    method_notes: Sequence[str] = ()  # how it was measured; --verbose adds them to the notes
    facts: Sequence[Fact] = ()


def number_columns(*titles: str) -> list[Column]:
    return [Column(title, "number") for title in titles]


def one_line(text: str) -> str:
    """Users' text with nothing in it that could move a cursor, start a line or reorder one."""
    return _CONTROL.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def command(*words: str) -> str:
    """A trainpace command, as a shell takes it."""
    return shlex.join(["trainpace", *words])


def shown_metrics(run: Run) -> dict[str, Series]:
    """Without the hooks' own loss beside a printed one, which is kept only to be compared."""
    return {
        name: series
        for name, series in run.metrics.items()
        if name != OBJECTIVE or series.value is not None or series.origin == "log"
    }


def describe_side(side: Side) -> str:
    is_named_by_commit = (side.commit or "").startswith(side.name)
    details = ["" if is_named_by_commit else short_commit(side.commit)]
    details += ["with uncommitted changes"] if side.dirty else []
    detail = " ".join(filter(None, details))
    return f"{side.name} ({detail})" if detail else side.name


def measuring_facts(
    machine: Machine | None,
    sides: Sequence[Side] = (),
    seconds: float | None = None,
    usage: Usage | None = None,
    command_line: str = "",
) -> list[Fact]:
    """Where, for how long and by which command it was measured, as far as that is known."""
    facts = []
    if machine:
        driver = [f"driver {machine.driver}"] if machine.driver else []
        by_name: dict[str, dict[str, None]] = {}
        for name, version in (item for side in sides for item in side.software.items()):
            by_name.setdefault(name, {})[version] = None
        versions = (f"{name} {' and '.join(each)}" for name, each in by_name.items())
        facts.append(("machine", ", ".join([machine.name, *driver, *versions])))
    if seconds is not None:
        facts.append(("measured", format_duration(seconds)))
    if usage:
        facts.append(
            ("node-minutes", f"{usage.measuring:,.1f} measuring, {usage.setup:,.1f} set-up")
        )
    facts.append(("command", command_line))
    return [(label, text) for label, text in facts if text not in ("", Machine().name)]

"""The terminal: a page as lines of text, and the progress of a long command."""

import math
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from trainpace.model.options import Activity, Progress
from trainpace.model.secrets import redact
from trainpace.model.units import format_duration
from trainpace.report.causes import brief
from trainpace.report.page import Column, Page, Table, Tone, one_line

if TYPE_CHECKING:
    from rich.live import Live

FILE_WIDTH = 120  # of the text, where it goes to a file or a pipe
_STYLES: dict[Tone, str] = {
    "bad": "red",
    "doubt": "yellow",
    "good": "green",
    "plain": "",
    "quiet": "dim",
}
_INDENT = "  "
_WHY = _INDENT * 3 + "why  "
_PLAIN_PROGRESS_SECONDS = 15.0  # between lines of progress in a CI log
_PLAIN_ROUND_SECONDS = 2.0  # between its lines on rounds, where those are very short


def show(page: Page) -> None:
    """Print a page on standard output, in colour if that is a terminal."""
    console = Console(highlight=False, soft_wrap=True)
    for line in terminal_lines(page, console.width if console.is_terminal else FILE_WIDTH):
        if console.is_terminal:
            console.print(line)
        else:
            print(line.plain)


def terminal_lines(page: Page, width: int = FILE_WIDTH) -> Iterator[Text]:
    """Users' text goes into Text objects only, so it is never read as markup."""
    yield Text(one_line(page.headline), f"bold {_STYLES[page.tone]}")
    for finding in page.findings:
        yield Text(_wrapped(finding, _INDENT, width), _STYLES[page.tone])
    if page.next_steps:
        yield Text()
    for step in page.next_steps:
        # What is to be copied stays on one line.
        fits = cell_len(f"{step.text} {step.code}") <= width
        gap = "" if not step.code else " " if fits else f"\n{_INDENT}"
        yield Text.assemble(_wrapped(step.text, "", width), gap, (one_line(step.code), "bold"))
    for table in page.tables:
        yield from _table_lines(table, width)
    if page.notes or page.facts:
        yield Text()
    for note in page.notes:
        yield Text(_wrapped(f"note: {note}", "", width))
    for label, text in page.facts:
        yield Text(f"{label:<9} {one_line(text)}", "dim")


def _table_lines(table: Table, width: int) -> Iterator[Text]:
    widths = _column_widths(table, drawings=True)
    if sum(len(_INDENT) + cells for cells in widths.values()) > width:
        widths = _column_widths(table, drawings=False)
    if table.groups:
        yield Text()
    if widths:
        titles = [column.title for column in table.columns]
        yield Text(_aligned(titles, table.columns, widths), "dim")
    for group in table.groups:
        yield Text(one_line(group.heading), "bold")
        for row in group.rows:
            yield Text(_aligned(row.cells, table.columns, widths), _STYLES[row.tone])
            for remark in row.remarks:
                yield Text(_wrapped(remark, _INDENT * 3, width))
            for number, reason in enumerate(brief(row.reasons)):
                text = _wrapped(reason.sentence, " " * len(_WHY), width)
                yield Text(text if number else _WHY + text[len(_WHY) :])
        for remark in (*group.remarks, *(f"warning: {text}" for text in group.warnings)):
            yield Text(_wrapped(remark, _INDENT, width), "yellow")
        for line in group.log:
            yield Text(f"{_INDENT * 2}| {one_line(line)}", "dim")
    if table.caption:
        yield Text(_wrapped(table.caption, "", width), "dim")


def _column_widths(table: Table, drawings: bool) -> dict[int, int]:
    """The width of each column that is shown, by its place in a row."""
    rows = [row.cells for group in table.groups for row in group.rows]
    return {
        index: max(cell_len(column.title), *(cell_len(one_line(cells[index])) for cells in rows))
        for index, column in table.filled_columns(drawings)
    }


def _aligned(cells: Sequence[str], columns: Sequence[Column], widths: dict[int, int]) -> str:
    padded = []
    for index, width in widths.items():
        cell = one_line(cells[index])
        space = " " * (width - cell_len(cell))
        padded.append(space + cell if columns[index].kind == "number" else cell + space)
    return (_INDENT + _INDENT.join(padded)).rstrip()


def _wrapped(text: str, indent: str, width: int) -> str:
    return textwrap.fill(
        one_line(text),
        max(width, 40),
        initial_indent=indent,
        subsequent_indent=indent + _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


class TerminalProgress(Progress):
    """Progress on standard error: one live line on a terminal, occasional plain ones elsewhere."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._activity: Activity | None = None
        self._spent_at = time.monotonic()  # when the activity's `spent` was last right
        self._printed_at = self._round_printed_at = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Take the live line away, so that a result can be printed."""
        if self._live:
            self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(Text(one_line(redact(text))))

    def show(self, activity: Activity) -> None:
        now = time.monotonic()
        if self._activity is None or activity.spent != self._activity.spent:
            self._spent_at = now
        self._activity = redact(activity)
        if self._console.is_interactive:
            self._live = self._live or self._live_line()
            self._live.start(refresh=True)
        elif activity.ends_round:
            if now - self._round_printed_at > _PLAIN_ROUND_SECONDS:
                self._printed_at = self._round_printed_at = now
                self._console.print(self._line())
        elif now - self._printed_at > _PLAIN_PROGRESS_SECONDS:
            self._printed_at = now
            self._console.print(self._line())

    def _live_line(self) -> "Live":
        from rich.live import Live  # slow to load, and of no use in a pipe

        # Drawing takes processor time from the job, so it is done once a second.
        return Live(
            console=self._console,
            get_renderable=self._line,
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def _line(self) -> Text:
        activity = self._activity
        if activity is None:
            return Text()
        spent = activity.spent + time.monotonic() - self._spent_at
        is_short = not activity.estimate  # an estimate and the time left may need a second line
        text = one_line(progress_line(activity, spent))
        return Text(text, no_wrap=is_short, overflow="ellipsis" if is_short else "fold")


def progress_line(activity: Activity, spent: float) -> str:
    """`spent` is the measuring time by now, which may be later than the activity."""
    parts = [f"{activity.decided} of {activity.cases} cases done"] if activity.cases > 1 else []
    left = (activity.budget or 0) - spent
    if not activity.estimate:
        if left > 0:
            parts.append(f"up to {format_duration(left)} left")
        elif spent >= 1:
            parts.append(f"{format_duration(spent)} so far")
        return " · ".join([*parts, activity.doing])
    more = (activity.more or 0) - (spent - activity.spent)
    times = [f"about {format_duration(more)} more"] if more > 0 else []
    times.append(
        f"{format_duration(left)} of the budget left" if left > 0 else "the budget is spent"
    )
    doing = activity.doing + (":" if activity.ends_round else ";")
    return " · ".join([*parts, f"{doing} {activity.estimate} so far; {', '.join(times)}"])

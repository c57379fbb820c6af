"""A report as a comment: the same page as in the terminal, cut to the size that a service takes.

A comment is known again by its marker, a hidden last line of fields.
"""

import bisect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard
from urllib.parse import quote, unquote

from trainpace.model.comparison import WORST_FIRST, Report, Result, worst_first
from trainpace.model.units import short_commit
from trainpace.report import markdown
from trainpace.report.comparison import headline, method_notes, report_facts, result_table
from trainpace.report.markdown import bullet, escape, fenced, paragraphs
from trainpace.report.page import Fact, Group, NextStep, Reason, Row, Table, clip, count

Marker = Mapping[str, str]

COMMENT_BYTES = 60_000  # GitHub's limit is 65,536 characters
# For the marker, the folds and the sentences that say what was left out.
_FRAME_BYTES = 3_000
_MIN_ROW_BYTES = 20  # no row of a table is shorter
_OPEN_ROWS = 20  # more would bury the conversation; the others go first in the fold
_OPEN_LOGS = 3
# A report may come from a fork, so nothing in it may crowd out the rest. These are characters.
_MAX_CELL = 200
_MAX_SENTENCE = 500
_MAX_LOG_LINE = 240
_MAX_COMMAND = 2_000
_MAX_LOG_LINES = 15  # all of a run's tail, which may begin with its exception
_MAX_REMARKS = 8  # of one row or case
# A whole line: a quotation starts with ">", and no line that trainpace writes starts with a
# user's text.
_MARKER_LINE = re.compile(r"^<!-- trainpace((?: \w+=[^\s>]*)+) -->(?=[ \r]*$)", re.MULTILINE)


@dataclass(frozen=True)
class CommentContext:
    """What a comment says that its report does not know."""

    name: str = ""  # of the job
    next_steps: Sequence[NextStep] = ()
    pushed_commit: str | None = None  # the pull request's own
    run_url: str = ""


def comparison_comment(report: Report, context: CommentContext, max_bytes: int) -> str:
    """The verdict, the next steps and the bad news are open, and all the rest is folded."""
    budget = SizeBudget(report, max_bytes)
    title = budget.heading(context.name)
    is_other_commit = all(side.commit != context.pushed_commit for side in report.sides)
    pushed = [("pushed commit", short_commit(context.pushed_commit))] if is_other_commit else []
    head = report.sides[-1] if report.sides else None
    fetchable = head.commit if head and not head.dirty and is_full_commit(head.commit) else None
    footer = budget.footer(pushed, context.run_url, fetchable)
    advice, notes = budget.next_steps(context.next_steps), budget.notes(report.notes)

    results = sorted(report.results, key=report.rank)
    top, top_table = budget.table(list(filter(report.is_bad, results))[:_OPEN_ROWS])
    top_remarks = budget.remarks(top, share=0.4, logs=_OPEN_LOGS)
    reasons = budget.reasons(results, share=0.4)
    rest, rest_table = budget.table(results[len(top) :])
    rest_remarks = budget.remarks(rest, share=1.0, logs=len(rest))
    return paragraphs(
        title,
        advice,
        top_table,
        top_remarks + notes,
        folded("Why", reasons),
        folded(_fold_title(rest, after_others=bool(top)), rest_table, rest_remarks),
        left_out(results, len(top) + len(rest), report.is_bad),
        folded("How it was measured", budget.notes(method_notes(report))),
        footer,
    )


class SizeBudget:
    """Writes the parts of a comment within its size, cutting only between whole rows and items.

    Parts get room in the order in which they are asked for, which is that of their importance.
    A `share` is the most that one may take of what is left.
    """

    def __init__(self, report: Report, max_bytes: int) -> None:
        self._report = report
        self._bytes_left = max_bytes - _FRAME_BYTES

    def heading(self, name: str) -> str:
        text = heading(headline(self._report), name)
        self._take([text], 1.0)
        return text

    def next_steps(self, steps: Iterable[NextStep]) -> str:
        whole = (step for step in steps if len(step.code) <= _MAX_SENTENCE)
        quoted = self._take((f"> {markdown.next_step(step)}" for step in whole), 0.2)
        return ">\n".join(quoted)

    def notes(self, notes: Iterable[str]) -> str:
        return self.items((bullet(f"note: {clip(n, _MAX_SENTENCE)}") for n in notes), "note", 0.1)

    def table(self, results: Sequence[Result]) -> tuple[Sequence[Result], str]:
        """As many of these as fit, from the first, and their table."""

        def text_of(number: int) -> str:
            return markdown.table_text(self._clipped_table(results[:number], logs=0))

        number = min(len(results), max(self._bytes_left // _MIN_ROW_BYTES, 0))
        text = text_of(number)
        if _size(text) > self._bytes_left:
            sizes = range(1, number)
            number = bisect.bisect(sizes, self._bytes_left, key=lambda n: _size(text_of(n)))
            text = text_of(number)
        self._bytes_left -= _size(text)
        return results[:number], text

    def remarks(self, results: Sequence[Result], share: float, logs: int) -> str:
        """Causes and warnings, and the ends of the first `logs` logs."""
        return self.items(
            markdown.remark_items(self._clipped_table(results, logs)), "remark", share
        )

    def reasons(self, results: Sequence[Result], share: float) -> str:
        explained = [result for result in results if result.why or result.why_note]
        table = self._clipped_table(explained, logs=0)
        return self.items(markdown.reason_items(table), "explanation", share)

    def items(self, items: Iterable[str], noun: str, share: float) -> str:
        """A Markdown list, which counts the items that do not fit."""
        every = list(items)
        taken = self._take(every, share)
        rest = len(every) - len(taken)
        return "".join(taken) + (f"- and {count(rest, f'more {noun}')}\n" if rest else "")

    def footer(self, more: Iterable[Fact], run_url: str, fetchable: str | None = None) -> str:
        """The machine first, then the other facts, and last how to reproduce it."""
        facts = [fact for fact in (*report_facts(self._report), *more) if fact[0] != "command"]
        facts.sort(key=lambda fact: fact[0] != "machine")
        lines = [bullet(f"{label}: {clip(text, _MAX_SENTENCE)}") for label, text in facts if text]
        listed = self.items([*lines, *run_item(run_url)], "fact", 0.1)
        commands = self._take([_reproduction(self._report.command, fetchable)], 0.2)
        body = paragraphs(listed, *commands)
        return body and f"---\n\n{body}"

    def _take(self, parts: Iterable[str], share: float) -> list[str]:
        taken, floor = [], self._bytes_left * (1 - share)
        for part in parts:
            if self._bytes_left - _size(part) < floor:
                break
            self._bytes_left -= _size(part)
            taken.append(part)
        return taken

    def _clipped_table(self, results: Sequence[Result], logs: int) -> Table:
        table, groups = result_table(self._report, worst_first(results)), []
        for group in table.groups:
            groups.append(_clipped_group(group, with_log=logs > 0))
            logs -= bool(group.log)
        return replace(table, groups=groups)


def _clipped_group(group: Group, with_log: bool) -> Group:
    def cells(texts: Sequence[str]) -> list[str]:
        return [clip(text, _MAX_CELL) for text in texts]

    def sentences(texts: Sequence[str]) -> list[str]:
        return [clip(text, _MAX_SENTENCE) for text in texts[:_MAX_REMARKS]]

    def reasons(row: Row) -> list[Reason]:
        return [
            replace(r, where=clip(r.where, _MAX_CELL), details=cells(r.details))
            for r in row.reasons[:_MAX_REMARKS]
        ]

    return Group(
        clip(group.title, _MAX_CELL),
        [
            Row(cells(row.cells), row.tone, sentences(row.remarks), reasons(row))
            for row in group.rows
        ],
        sentences(group.remarks),
        sentences(group.warnings),
        [clip(line, _MAX_LOG_LINE) for line in group.log[-_MAX_LOG_LINES:] if with_log],
        cells(group.details),
    )


def _size(text: str) -> int:
    return len(text.encode())


def heading(text: str, name: str = "") -> str:
    tool = f"trainpace, {escape(name)}" if name else "trainpace"
    return f"### {escape(clip(text, _MAX_SENTENCE))} ({tool})\n"


def folded(title: str, *blocks: str) -> str:
    body = paragraphs(*blocks)
    return f"<details><summary>{title}</summary>\n\n{body}\n</details>\n" if body else ""


def left_out(
    results: Sequence[Result], shown: int, is_bad: Callable[[Result], bool] = Result.is_bad
) -> str:
    """Says what was cut, if only the first `shown` results are."""
    rest = results[shown:]
    if not rest:
        return ""
    cases = len({result.case for result in rest} - {result.case for result in results[:shown]})
    bad = sum(map(is_bad, rest))
    rows = count(len(rest), "more row")
    rows += f" ({count(cases, 'whole case')})" if 0 < cases < len(rest) else ""
    return (
        f"**{rows} left out** to fit, the least bad; {f'{bad:,}' if bad else 'none'} of them "
        "failed or got worse. The JSON report has every row.\n"
    )


def link(text: str, url: str) -> str:
    """Nothing, unless the address is a plain one."""
    is_plain = url.startswith(("https://", "http://")) and not set(url) & set(' <>()"\\\n\r')
    return f"[{text}]({url})" if is_plain and len(url) < _MAX_SENTENCE else ""


def run_item(url: str) -> list[str]:
    """The list item that leads to the CI run, if there is one."""
    return [f"- run: {run}\n"] if (run := link("logs and report", url)) else []


def is_commit(text: str | None) -> TypeGuard[str]:
    return bool(text and re.fullmatch("[0-9a-f]{7,64}", text))


def is_full_commit(text: str | None) -> TypeGuard[str]:
    return is_commit(text) and len(text) in (40, 64)


def _fold_title(results: Sequence[Result], after_others: bool) -> str:
    tally = Counter(result.verdict for result in results if result.matters)
    parts = [f"{tally[verdict]:,} {verdict}" for verdict in WORST_FIRST if tally[verdict]]
    if informing := len(results) - tally.total():
        parts.append(f"{informing:,} for information")
    title = (
        f"{count(len(results), 'more result' if after_others else 'result')}: {', '.join(parts)}"
    )
    warnings = {(result.case, text) for result in results for text in result.warnings}
    return title + (f"; <b>{count(len(warnings), 'warning')}</b>" if warnings else "")


def _reproduction(command: str, commit: str | None) -> str:
    if not command:
        return ""
    if not command.startswith("trainpace") or len(command) > _MAX_COMMAND:
        return f"Command: {escape(clip(command, _MAX_SENTENCE))}\n"
    fetch = [f"git fetch origin {commit} && git switch --detach FETCH_HEAD"] if commit else []
    return "To reproduce it:\n\n" + fenced([*fetch, command], "sh")


def marked(body: str, marker: Marker) -> str:
    """The body with this marker in place of any that it had."""
    fields = "".join(f" {key}={quote(value, safe=':')}" for key, value in marker.items() if value)
    return f"{_MARKER_LINE.sub('', body).rstrip()}\n\n<!-- trainpace{fields} -->"


def marker_of(body: str | None) -> dict[str, str]:
    lines = _MARKER_LINE.findall(body or "")
    fields = (field.partition("=") for field in lines[-1].split()) if lines else ()
    return {key: unquote(value) for key, _, value in fields}


def has_marker(body: str | None, key: Marker) -> bool:
    """Whether the body has a marker with these fields. One that it lacks counts as empty."""
    marker = marker_of(body)
    return bool(marker) and all(marker.get(name, "") == value for name, value in key.items())

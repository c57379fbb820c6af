"""A page and its parts as Markdown, for a file, a pull request or a job's summary.

No line starts with users' text, so none can be taken for a command such as GitLab's /close.
"""

import re
from collections.abc import Iterable, Iterator

from trainpace.report.page import Column, Group, NextStep, Page, Table, one_line

_PUNCTUATION = re.compile(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# GitHub and GitLab find mentions, references, emoji and links in the rendered text, where an escape
# is gone; a word joiner, which has no width, keeps them from matching.
_ACTIVE = re.compile(
    r"""@(?=[\w\\.])|#(?=\d)|%(?=[\w"])|:(?=//|[\w+\\-]{1,50}:)|(?<=www)\.|(?<=\bGH)-(?=\d)""", re.I
)
_BLOCK_MARK = re.compile(r"^(\d{1,9}(?=[.)](?:\s|$))|(?=[-+#/]))")
_PLAIN_NAME = re.compile(r"\w[\w.,=+/:\[\] -]*(?<! )")


def markdown(page: Page) -> Iterator[str]:
    blocks = [f"### {escape(page.headline)}\n", "".join(map(bullet, page.findings))]
    blocks += map(next_step, page.next_steps)
    for table in page.tables:
        blocks += [table_text(table), "".join([*remark_items(table), *reason_items(table)])]
    footer = [*(("note", note) for note in page.notes), *page.facts]
    if footer:
        blocks += ["---\n", "".join(bullet(f"{label}: {text}") for label, text in footer)]
    yield paragraphs(*blocks)


def table_text(table: Table) -> str:
    """A group's title stands in the first column of its first row. Remarks are left out."""
    columns = table.filled_columns(drawings=False)
    if not columns:
        return ""
    every_column = [table.group_column, *(column for _, column in columns)]
    lines = [
        [escape(column.title) for column in every_column],
        ["--:" if column.kind == "number" else "---" for column in every_column],
    ]
    for group in table.groups:
        for number, row in enumerate(group.rows):
            cells = [_cell(row.cells[index].strip(), column) for index, column in columns]
            if row.tone == "bad" and cells[0]:
                cells[0] = f"**{cells[0]}**"
            lines.append(["" if number else _heading(group, table), *cells])
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return paragraphs(text, f"{escape(table.caption)}\n" if table.caption else "")


def remark_items(table: Table) -> Iterator[str]:
    """A list item for all that a table's cells have no room for, each naming its row or group."""
    label = _label_column(table)
    for group in table.groups:
        title = name(group.title)
        for row in group.rows:
            if row.remarks:
                remarks = "; ".join(map(escape, row.remarks))
                yield f"- {title}, {name(row.cells[label].strip())}: {remarks}\n"
        for remark in group.remarks:
            yield f"- {title}: {escape(remark)}\n"
        for warning in group.warnings:
            yield f"- {title}: **warning:** {escape(warning)}\n"
        if group.log:
            lines = fenced(f"| {line}" for line in group.log).split("\n")[:-1]
            yield f"- {title}: the end of its log\n" + "".join(f"  {line}\n" for line in lines)


def reason_items(table: Table) -> Iterator[str]:
    """A list item for each row that has causes, with those in a list of their own."""
    label = _label_column(table)
    for group in table.groups:
        for row in (row for row in group.rows if row.reasons):
            lines = [f"- {name(group.title)}, {name(row.cells[label].strip())}: why\n"]
            for reason in row.reasons:
                parts = [f"**{escape(reason.size)}**"] if reason.size else []
                parts += [_leading(reason.subject), *[_code(reason.where)] * bool(reason.where)]
                parts += [f"({escape('; '.join(reason.details))})"] if reason.details else []
                code = f": {_code(reason.code)}" if reason.code else ""
                lines.append(f"  - {' '.join(parts)}{code}\n")
            yield "".join(lines)


def _label_column(table: Table) -> int:
    return next((n for n, column in enumerate(table.columns) if column.kind == "name"), 0)


def next_step(step: NextStep) -> str:
    return f"{escape(step.text)} {_code(step.code) if step.code else ''}".rstrip() + "\n"


def paragraphs(*blocks: str) -> str:
    """Each block ends its own last line. Empty ones are left out."""
    return "\n".join(filter(None, blocks))


def escape(text: str) -> str:
    plain = re.sub("[&<>]", lambda match: _ENTITIES[match[0]], one_line(text))
    return _ACTIVE.sub("\\g<0>\u2060", _PUNCTUATION.sub(r"\\\g<0>", plain))


def bullet(text: str) -> str:
    return f"- {_leading(text)}\n"


def name(text: str) -> str:
    """An ordinary name is set as code, to be copied exactly; any other is escaped."""
    return f"`{text}`" if _PLAIN_NAME.fullmatch(text) else _leading(text)


def fenced(lines: Iterable[str], language: str = "text") -> str:
    text = "".join(f"{one_line(line)}\n" for line in lines)
    fence = _backticks_around(text, at_least=3)
    return f"{fence}{language}\n{text}{fence}\n"


def _heading(group: Group, table: Table) -> str:
    details = f" ({escape(', '.join(group.details))})" if group.details else ""
    return _cell(group.title, table.group_column) + details


def _cell(text: str, column: Column) -> str:
    return name(text) if text and column.kind == "name" else escape(text)


def _leading(text: str) -> str:
    """For the start of a list item, where text could also open a heading, a list or a rule."""
    return _BLOCK_MARK.sub(r"\1\\", escape(text).strip(), count=1)


def _code(text: str) -> str:
    quote = _backticks_around(text, at_least=1)
    space = " " if len(quote) > 1 else ""
    return f"{quote}{space}{one_line(text)}{space}{quote}"


def _backticks_around(text: str, at_least: int) -> str:
    """More than any run of them in the text, which therefore cannot end the quotation."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])

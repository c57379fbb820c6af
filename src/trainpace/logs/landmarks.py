"""What lies between the records: crashes, resumes, the start of a launch and the last lines."""

import re
from collections import deque
from collections.abc import Sequence

from trainpace.logs.crashes import CrashSign, CrashWatch
from trainpace.logs.dialects import TRAINER_SUMMARY
from trainpace.logs.streams import MAX_LAUNCHES, LogPosition
from trainpace.logs.templates import LineKind
from trainpace.logs.tracebacks import KEPT_WIDTH, shortened

TAIL_LINES = 15  # enough for the end of a traceback
_TAIL_WIDTH = 400  # characters shown of each
# Where later output has pushed a crash out of the last lines, so many of each are shown.
_MESSAGE_LINES = 5
_LATER_LINES = 6
_EVALUATING = ("evaluating", "validating", "testing", "evaluation", "validation")
# What follows one of these is another launch, even if its steps carry on from the last.
_RESUME = re.compile(
    r"resum(?:e|ed|ing) (?:\w+ ){0,3}(?:from|at) (?!none|scratch)|starting training from iteration"
    r"|continuing training from (?:global step|checkpoint)"
)
_CLOSING = re.compile(TRAINER_SUMMARY)
_BARS = (LineKind.BAR, LineKind.BAR_WITH_LOSS)
_DIGITS = re.compile(r"\d+")
# An opening line that could as well come in the middle of a launch marks nothing.
_RECURRING = re.compile(r"epoch|step|iter|eval|val|test|sav|lr|warn|loss|error|traceback|%")
_OPENING_WIDTH = 200  # characters of it that are compared


class Landmarks:
    """Sees every line, and notes those that show where a launch begins and how it ends."""

    def __init__(self, position: LogPosition) -> None:
        self.crashes = CrashWatch()
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self.openings: list[int] = []  # lines that repeat the log's first line
        self._position = position
        self._tails: dict[int, tuple[str, ...]] = {}  # as they were just before some lines
        self._opening: str | None = None  # without its digits; empty if it marks nothing
        self._opening_word = ""
        self._ends_with_bar = False

    def see(self, text: str, lowered: str, kind: LineKind) -> None:
        position, text = self._position, text[:KEPT_WIDTH]
        if self.crashes.unfinished:
            self.crashes.continue_messages(text, position.line, is_record=kind >= LineKind.BAR)
        if self._opening is None:
            self._choose_opening(lowered, kind)
        elif self._opening and self._opening_word in lowered and kind is LineKind.OTHER:
            is_again = _DIGITS.sub("", lowered[:_OPENING_WIDTH]) == self._opening
            if is_again and len(self.openings) < MAX_LAUNCHES:
                self.openings.append(position.line)
                position.restart_line = position.line
                self.keep_tail()
        # A dying job may write into the middle of a bar, but not into a whole record.
        if kind < LineKind.STEP and lowered.islower():
            if self.crashes.see(text, lowered, position.line):
                position.restart_line = position.line
            may_resume = "resum" in lowered or "ing training from" in lowered
            has_closed = "'train_runtime': " in lowered and _CLOSING.match(lowered)
            if has_closed or (may_resume and _RESUME.search(lowered)):
                position.resume_line = position.line
            if kind is LineKind.OTHER and lowered.rstrip(" .:!*=-…").endswith(_EVALUATING):
                position.evaluation_line = position.line
        is_bar = kind in _BARS
        if is_bar and self._ends_with_bar:
            self.tail.pop()
        self._ends_with_bar = is_bar
        self.tail.append(text)

    def keep_tail(self) -> None:
        """Remember the last lines, since a launch may end here."""
        if len(self._tails) < 2 * MAX_LAUNCHES:
            self._tails[self._position.line] = tuple(self.tail)

    def tail_of(self, start: int, end: int, last_record: int) -> tuple[str, ...]:
        """A launch's last lines, not those of a later one that left no trace of its own."""
        sign = self.crashes.between(start, end)
        after = max(last_record, sign.line if sign else start)
        tails = (tail for line, tail in self._tails.items() if after < line <= end)
        return next(tails, tuple(self.tail))

    def _choose_opening(self, lowered: str, kind: LineKind) -> None:
        words = re.findall(r"[a-z]{3,}", lowered[:_OPENING_WIDTH])
        if kind is not LineKind.OTHER or _RECURRING.search(lowered):
            self._opening = ""
        elif len(words) >= 2:
            self._opening = _DIGITS.sub("", lowered[:_OPENING_WIDTH])
            self._opening_word = max(words, key=len)


def shown_tail(lines: Sequence[str], sign: CrashSign | None) -> tuple[str, ...]:
    """The last lines, shortened, and always with those that name the crash."""
    if sign and sign.message.printed[0] not in lines:
        lines = [*sign.message.printed[:_MESSAGE_LINES], "…", *lines[-_LATER_LINES:]]
    return tuple(shortened(line.rstrip(), _TAIL_WIDTH) for line in lines)

"""The parts of a traceback: its frames, which name no cause, and its exception's message."""

import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, pairwise
from typing import NamedTuple

from trainpace.model.secrets import redact

MAX_CAUSE = 300  # characters; PyTorch takes about 200 to report one mismatch of sizes
KEPT_WIDTH = 2000  # characters of a line; those past a cut show whether it is within a secret
_MAX_REASONS = 8  # lines of a message after its first

# PyTorch's '[rank0]: ', torchrun's '[default0]:' and srun's '0: ', then an exception group's bar.
_MARGIN = re.compile(r"((?:\[[a-z]{1,20}\d{1,6}\]: ?| {0,4}\d{1,6}: ){0,3})(?: {2,40}[|+] )?")
_FRAME = re.compile(r'File ".*", line \d|\S+:\d+: \w*Warning: ')  # source is indented below each
# Headers, carets, rules, Rich's box, and the frames of C++ as PyTorch and Paddle print them.
_SCAFFOLDING = re.compile(
    r".*\(most recent call (?:last|first)\)|[\W_]*$|[-+]{4,} \d+ -+$|\[Previous line repeated"
    r"|[│╭╰]|.*<--- HERE$|frame #\d|Exception raised from |\d+ {2,}\S+::|Error Message Summary:"
    r"|Not support stack backtrace"
)
_CARETS = re.compile(r"[~^]+$")
_GROUP = re.compile(r"sub-exceptions?\)$")
# Nothing marks the end of a message, so it is taken to go on only where it says that it does.
_GOES_ON = re.compile(
    r"[:：,({\[]$|Exception encountered when calling |^Node: '"  # noqa: RUF001
    rf"|NCCL version [\d.]+$|{_GROUP.pattern}"
)
# The first line of a message, and the one far below it that has the reason.
_BURIED = (
    ("ChildFailedError", re.compile(r"exitcode +: (?!-15)")),  # torchrun ends the rest by SIGTERM
    ("Weights only load failed", re.compile("WeightsUnpickler error")),
)
# What loggers, warnings, bars and the next traceback print, and advice that comes with any error.
_NO_REASON = re.compile(
    r"\[?(?:[DIWEF]\d{3,4} |\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|(?:DEBUG|INFO|WARNING)\b)|wandb: "
    r"|\S+ \w*Warning: |Exception ignored|During handling of|The above exception"
    r"|CUDA kernel errors might|Search for `cuda|For debugging consider|For simplicity, JAX"
    r"|.*%\|"
)


class Line(NamedTuple):
    """A line of output, taken apart."""

    label: str  # of the rank that printed it, if it has one
    indent: str
    words: str

    @classmethod
    def of(cls, text: str) -> "Line":
        margin = _MARGIN.match(text)
        label, rest = (margin[1].strip(), text[margin.end() :]) if margin else ("", text)
        return cls(label, rest[: len(rest) - len(rest.lstrip())], rest.strip())


class Frames:
    """Follows each rank's lines, to tell the source that a traceback quotes from other text."""

    def __init__(self) -> None:
        self._depths: dict[str, int] = {}  # the indent of each rank's frame, until its source ends

    def takes(self, line: Line) -> bool:
        """Whether the line names a frame or is its source."""
        if _FRAME.match(line.words):
            self._depths[line.label] = len(line.indent)
        elif len(line.indent) <= self._depths.get(line.label, -1):
            del self._depths[line.label]
        return line.label in self._depths


class Message:
    """An error's first line, and the lines after it that give its reason."""

    def __init__(self, first: str, printed: str, goes_on: bool = False) -> None:
        """`first` is the telling part of the line `printed`."""
        self.printed = [printed]
        self._parts = [first.strip()]
        self._awaited = next((reason for start, reason in _BURIED if start in first), None)
        self._goes_on = goes_on or bool(_GOES_ON.search(self._parts[0]))
        self._indent = "\t"  # of the lines that belong to it even if it seems complete
        self._frames = Frames()

    def expects(self, line: Line) -> bool:
        """Whether the message is sure to go on, and the line could be the next of it."""
        goes_on = self._goes_on or line.indent.startswith(self._indent)
        return goes_on and not self._awaited and not _NO_REASON.match(line.words)

    def add(self, line: Line, printed: str) -> bool:
        """Take its rank's next line. False once the message is over."""
        if len(self._parts) > _MAX_REASONS:
            return False
        if self._awaited:
            if is_reason := self._awaited.match(line.words):
                self._append(line, printed)
            return not is_reason
        if line.words.startswith("Traceback ("):
            return bool(_GROUP.search(self._parts[-1]))
        if _NO_REASON.match(line.words):
            return False
        if self._frames.takes(line) or _SCAFFOLDING.match(line.words):
            return self._goes_on
        if not self.expects(line):
            return False
        self._append(line, printed)
        self._goes_on, self._indent = bool(_GOES_ON.search(line.words)), line.indent or "\t"
        return True

    def _append(self, line: Line, printed: str) -> None:
        self._parts.append(line.words)
        self.printed.append(printed)

    def __str__(self) -> str:
        return _in_one_line(self._parts)


def last_words(lines: Sequence[str]) -> str:
    """The last line that is no part of a traceback. Of an indented list, its heading too."""
    frames, parsed = Frames(), [Line.of(text) for text in lines]
    if any(_FRAME.match(line.words) for line in parsed):  # they may start within a frame
        parsed = list(dropwhile(lambda line: line.indent and not _FRAME.match(line.words), parsed))
    said = [
        line
        for line, below in pairwise([*parsed, Line.of("")])
        if not (frames.takes(line) or _SCAFFOLDING.match(line.words) or _CARETS.match(below.words))
    ]
    heading = max((at for at, line in enumerate(said[:-1]) if not line.indent), default=0)
    is_list = len(said) > 1 and said[heading].words.endswith(":")
    is_list = is_list and bool(said[-1].indent or heading == len(said) - 2)
    return _in_one_line(line.words for line in said[heading if is_list else -1 :])


def shortened(text: str, width: int) -> str:
    """At most `width` characters. Secrets go first, since a part of one may pass for a word."""
    if len(text) > width:
        text = redact(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def _in_one_line(lines: Iterable[str]) -> str:
    """Each is redacted alone, since some secrets are known by filling a line."""
    return shortened(" ".join(" ".join(redact(list(lines))).split()), MAX_CAUSE)

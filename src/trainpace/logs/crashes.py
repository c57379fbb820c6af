"""Lines that say why a job died."""

import re
from collections import deque
from typing import Literal, NamedTuple

from trainpace.logs.tracebacks import MAX_CAUSE, Frames, Line, Message, shortened
from trainpace.model.run import Crash

_MAX_SIGNS = 2000  # the newest are kept
_SEARCHED = 1000  # characters of a line that are searched
_TRACEBACK_GAP = 12  # lines from one frame to the next, with other ranks writing between
_MESSAGE_LINES = 500  # in which a message must come to its reason, past the frames that it quotes
_FRAME_LINES = 3  # its place, its source and the carets below

# Looking for these words is several times quicker than trying the patterns on every line.
_CRASH_HINTS = (
    *("traceback", "error", "exception", "exhausted", "memory", "oom", "fault", "killed", "nan"),
    *("cancel", "timeout", "abort", "interrupt", "terminate", "check failed", "alloc", "illegal"),
)
_HARMLESS = re.compile(
    r"warn(?:ing)?\b|retry|recover|not a failure|ignor|skipping|falling back|if you|to avoid"
    r"|^\s*(?:raise|except|file|print|#)\b"
)
_CHAINED = re.compile(r"during handling of the above|was the direct cause")
_HARMLESS_TRACEBACK = re.compile(r"exception ignored|--- logging error|error in atexit")
_PREFIX = r"(?:\[[^\]]{0,60}\]:? ?|[\w.:+-]{1,40}: |[\d:.,-]{8,30} | {2,40}\| ){0,4}?"
# 'MeanAbsoluteError: 0.5' is a metric. After a traceback, an exception may have any name.
_RAISED = re.compile(
    rf"{_PREFIX}((?!Error)[\w.]*(?:Error|Exception|Interrupt)(?:: (?![\d.]+$).*|$))"
)
_ANY_RAISED = re.compile(rf"{_PREFIX}((?:\w+\.)*_?[A-Z][a-z]\w*(?:: .*|:?$))")
_ODDLY_RAISED = re.compile(r"(?:\[\w+\]: ?)?([A-Za-z_][\w.<>]*: .*)")  # as socket.gaierror is
_NAMED = re.compile(r"[\w.<>]*(?:Error|Exception|Interrupt)\b")
_RAISES_LINES = re.compile(r"\b(?:raise|assert) .*\\n")  # source, with a line break in its message
_IN_GROUP = re.compile(r"(?:\[\w+\]:)* {4,40}\| ")  # a line of one of a group's exceptions
_UNCAUGHT = re.compile(r"(?:\[default\d+\]:)?\[rank\d+\]: ")

_CrashStatus = Literal["failed", "oom", "diverged"]

# A status, a title for the cause, and a pattern.
# The most telling come first: a job that runs out of memory also times out on its other ranks.
_SIGNS: tuple[tuple[_CrashStatus, str, str], ...] = (
    (
        "oom",
        "out of memory",
        r"(?:CUDA|HIP|XPU|MPS|NPU)(?: backend| error:)? out of memory.*|Out of memory error.*"
        r"|\b\w*MemoryError(?::.*|$)|ResourceExhausted(?:Error)?:.*|RESOURCE_EXHAUSTED.*"
        r"|\b\w+(?:_ALLOC_FAILED|_ERROR_OUT_OF_MEMORY|ErrorMemoryAllocation).*|std::bad_alloc"
        r"|(?:can't|[Cc]annot|[Cc]an not) allocate memory.*|oom[-_]kill(?: event|ed|:).*"
        r"|Out [Oo]f [Mm]emory\b.*"
        r"|(?:[Ee]rror|[Ff]ailed).{0,120}out of memory.*",
    ),
    (
        "diverged",
        "NaN loss",
        r"(?i:loss is nan, stopping|loss became infinite or nan|model diverged with loss = nan"
        r"|NanLossDuringTrainingError|match nan in local (?:forward loss|grad norm)).*",
    ),
    ("failed", "NCCL timeout", r"Watchdog caught collective operation timeout.*"),
    ("failed", "", r"CUDA error\b[:(].*|HIP error: .*|NCCL error.*"),
    ("failed", "cancelled by Slurm", r"(?:JOB|STEP) \S+ ON \S+ CANCELLED.*"),
    ("failed", "", r"Segmentation fault.*|Fatal Python error.*|Bus error.*|Illegal instruction.*"),
    # Any other exception comes here. These last only report that something else went wrong.
    (
        "failed",
        "",
        r"ChildFailedError.*|SignalException.*|Process\w+Exception.*|FatalError: .*|Check failed.*"
        r"|terminate called.*|Aborted\b.{0,30}core dumped.*|(?:^|\d )Killed(?:$|  .*)"
        r"|srun: error: .*(?:Killed|Exited with exit code).*"
        r"|\b\w+: (?:Caught \w+ in |The following operation failed in the TorchScript).*",
    ),
)
_EXCEPTION_ORDER = len(_SIGNS) - 1
_COMPILED = [(status, title, re.compile(pattern)) for status, title, pattern in _SIGNS]


class CrashSign(NamedTuple):
    """A line that shows a crash. Its message may yet grow by the lines that follow."""

    line: int
    order: int  # the lowest says most
    status: _CrashStatus
    title: str
    message: Message
    is_guess: bool = False  # only its place in a traceback makes it an exception

    @property
    def crash(self) -> Crash:
        cause = str(self.message)
        if self.title.lower() not in cause.lower():
            cause = shortened(f"{self.title}: {cause}", MAX_CAUSE)
        return Crash(self.status, cause)


class CrashWatch:
    """Collects the signs of a crash, apart from tracebacks that the job survives."""

    def __init__(self) -> None:
        self.signs: deque[CrashSign] = deque(maxlen=_MAX_SIGNS)
        self.unfinished: dict[str, Message] = {}  # by the label of their rank
        # The last lines that can still belong to a traceback, and to one that was not fatal.
        self._traceback_until = 0
        self._harmless_until = 0
        self._guess_until = 0  # and the last that can show a guess to be wrong
        self._frames = Frames()
        self._frame_line = self._sign_line = 0  # of the newest
        self._has_header = False  # the frames are an exception's, and no mere dump of the stack
        self._source = ""  # of the newest frame

    def see(self, text: str, lowered: str, line: int) -> bool:
        """Note the line if it is a sign of a crash."""
        if line > self._traceback_until and line > self._guess_until:
            for hint in _CRASH_HINTS:  # a third quicker than any()
                if hint in lowered:
                    break
            else:
                return False
            self._has_header = False
        is_header = "traceback (most recent call last)" in lowered
        if is_header or 'file "' in lowered:
            self._traceback_until = line + _TRACEBACK_GAP
            self._has_header |= is_header
        is_in_group = bool(_IN_GROUP.match(text))
        if _HARMLESS_TRACEBACK.search(lowered):
            self._harmless_until = line + _TRACEBACK_GAP
        elif _CHAINED.search(lowered) and not is_in_group:
            self._withdraw_caught()
        parts, in_traceback = Line.of(text), line <= self._traceback_until
        follows_frame = in_traceback and self._has_header and line <= self._frame_line + 2
        is_frame = in_traceback and self._take_frame(parts, line)
        if line <= self._harmless_until:
            self._harmless_until = max(self._harmless_until, self._traceback_until)
        if is_frame:
            return False
        goes_on = follows_frame and bool(_RAISES_LINES.search(self._source))
        sign = _find_sign(text, line, in_traceback, follows_frame, goes_on)
        if sign is None:
            return False
        is_harmless = line <= self._harmless_until
        self._traceback_until = self._harmless_until = 0
        self._has_header = False
        if is_harmless or (is_in_group and sign.order >= _EXCEPTION_ORDER):
            return False
        if not (follows_frame or sign.is_guess) and sign.order <= _EXCEPTION_ORDER:
            self._withdraw_guess(parts, line)
        self._add(sign, parts.label)
        return True

    def expects(self, text: str) -> bool:
        """Whether the line seems to belong to an error's message."""
        parts = Line.of(text)
        message = self.unfinished.get(parts.label)
        return message is not None and message.expects(parts)

    def continue_messages(self, text: str, line: int, is_record: bool) -> None:
        """Give the line to the unfinished message of the rank that printed it."""
        parts = Line.of(text)
        message = self.unfinished.get(parts.label)
        if line > self._sign_line + _MESSAGE_LINES:
            self.unfinished.clear()
        elif message and (is_record or not message.add(parts, text)):
            del self.unfinished[parts.label]

    def between(self, start: int, end: int) -> CrashSign | None:
        """The most telling sign after line `start` and before line `end`."""
        signs = (sign for sign in self.signs if start < sign.line < end)
        return min(signs, key=lambda sign: sign.order, default=None)

    def behind(self, sign: CrashSign, start: int) -> CrashSign:
        """Where torchrun only reports that a rank failed, the exception that ended the rank.

        The other ranks may have printed records since. PyTorch labels only an uncaught exception.
        """
        if "ChildFailedError" not in sign.message.printed[0]:
            return sign
        uncaught = (
            other
            for other in self.signs
            if start < other.line < sign.line and _UNCAUGHT.match(other.message.printed[0])
        )
        return min([*uncaught, sign], key=lambda sign: sign.order)

    def _take_frame(self, parts: Line, line: int) -> bool:
        if line > self._frame_line + _TRACEBACK_GAP:
            self._frames = Frames()
        if not (self._frames.takes(parts) or parts.words.startswith("│")):
            return False
        self._has_header = self._has_header or self._withdraw_guess(parts, line)
        self._frame_line, self._source = line, parts.words
        self._traceback_until = line + _TRACEBACK_GAP
        return True

    def _withdraw_caught(self) -> None:
        """Of chained exceptions, the one that follows is the one that was not caught."""
        if self.signs and self.signs[-1].order == _EXCEPTION_ORDER:
            self.signs.pop()

    def _withdraw_guess(self, parts: Line, line: int) -> bool:
        """Its traceback has gone on, so it was other output that came between the frames."""
        last = self.signs[-1] if self.signs and parts.label not in self.unfinished else None
        is_wrong = last is not None and last.is_guess and line <= self._guess_until
        if is_wrong:
            self.signs.pop()
        return is_wrong

    def _add(self, sign: CrashSign, label: str) -> None:
        is_next, self._sign_line = sign.line == self._sign_line + 1, sign.line
        # A long list of errors must not push out the exception at its head.
        if is_next and len(self.signs) == _MAX_SIGNS and self.signs[-1].order <= sign.order:
            return
        self.signs.append(sign)
        self._guess_until = sign.line + _FRAME_LINES if sign.is_guess else 0
        if len(self.unfinished) < _MAX_SIGNS:
            self.unfinished.setdefault(label, sign.message)


def _find_sign(
    printed: str, line: int, in_traceback: bool, follows_frame: bool, goes_on: bool
) -> CrashSign | None:
    text = printed[:_SEARCHED]
    raised = _RAISED.match(text)
    if not raised and in_traceback:
        raised = _ANY_RAISED.match(text) or (_ODDLY_RAISED.match(text) if follows_frame else None)
    if not raised and _HARMLESS.search(text.lower()):
        return None
    for order, (status, title, pattern) in enumerate(_COMPILED):
        is_exception = raised and order == _EXCEPTION_ORDER and not pattern.search(text)
        match = raised if is_exception else pattern.search(text)
        if match:
            start, end = match.span(1 if is_exception else 0)
            message = Message(printed[start : end if end < len(text) else None], printed, goes_on)
            is_secondary = order == _EXCEPTION_ORDER and not is_exception
            is_guess = bool(is_exception) and not _NAMED.match(text, start)
            return CrashSign(line, order + is_secondary, status, title, message, is_guess)
    return None

"""Terminal output to clean lines, and each line to numbers with their labels and units."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache

MAX_LINE = 16_384  # characters; a longer line is a dump of something, and no record

# ECMA-48's control sequences (colours, cursor moves), titles and links, and character sets.
ANSI_ESCAPE = re.compile(
    r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[()][A-Z0-9])"
)
_REDRAW = re.compile(r"\x1b\[\d{0,4}[AFG]")  # the cursor goes up, or back to a column
_SPELLED_ESCAPES = ("\\x1b[", "\\033[", "#033[", "\u241b[")  # by repr(), syslog and web pages
_LOOKALIKES = {"\0": "", "\ufeff": "", "\u00a0": " ", "\u202f": " ", "\u2212": "-"}
# "µs" as it looks in the wrong encoding. Taken for no unit, it would be read as seconds.
_GARBLED_MICRO = re.compile("(?:(?<=\\d)|(?<=\\d ))(?:\u00c2\u00b5|\u00ce\u00bc|\ufffd)(?=s\\b)")
# What GitHub Actions, GitLab, Jenkins and Kubernetes put before each line.
_CI_STAMP = re.compile(r"\n\[?\d{4}-\d\d-\d\dT[\d:]{8}(?:\.\d{1,9})?Z\]? (?:\d\d[OE][ +])?")
# A bar leaves the cursor at its end, so whatever is printed next shares its line.
_BAR_END = re.compile(
    r"\[\d[\d:]{4,9}(?:<[\d:?]{1,10})?, +[\d.?]+ ?\w*/\w+[^][\n]{0,400}\](?= *[^ \n])"
)
_BACKSPACES = re.compile("(\x08+)")
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a]")
_WORD = re.compile("[A-Za-z]{4}")


def clean(text: str) -> str:
    """`text` without terminal codes, and with a newline wherever a line or a redraw ends."""
    # Each step is guarded by a search for one character, which is far quicker than any pattern.
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    for spelled in _SPELLED_ESCAPES:
        if spelled[0] in text:
            text = text.replace(spelled, "\x1b[")
    if "\x1b" in text:
        text = ANSI_ESCAPE.sub("", _REDRAW.sub("\n", text))
    for odd, plain in _LOOKALIKES.items():
        if odd in text:
            text = text.replace(odd, plain)
    if "\u00c2" in text or "\u00ce" in text or "\ufffd" in text:
        text = _GARBLED_MICRO.sub("\u00b5", text)
    if "Z" in text:
        text = _CI_STAMP.sub("\n", f"\n{text}")[1:]
    if "<" in text or "it [" in text:
        text = _BAR_END.sub("\\g<0>\n", text)
    if "\x08" in text:
        text = "\n".join(_without_backspaces(line) for line in text.split("\n"))
    return text


def _without_backspaces(line: str) -> str:
    """A few backspaces correct the text. Enough to cross most of it start a redraw."""
    drawn: list[str] = []
    text, *rest = _BACKSPACES.split(line)
    for erased, typed in zip(rest[::2], rest[1::2], strict=True):
        if 2 * len(erased) >= len(text) or len(text) > MAX_LINE:
            drawn.append(text)
            text = typed
        elif typed:
            text = text[: -len(erased)] + typed
    return "\n".join([*drawn, text])


def is_binary(line: str) -> bool:
    """Whether a line is stray bytes, as opposed to text with some in another encoding."""
    return "\ufffd" in line and bool(_CONTROL.search(line) or not _WORD.search(line))


class LineBuffer:
    """Cuts a stream of text into clean lines. It holds back at most `MAX_LINE` characters.

    Of a longer line it may give only the start, which is still too long to pass for a record.
    """

    def __init__(self) -> None:
        self.pending = ""
        self.is_redraw = False  # the pending text came after a carriage return
        self._skipping = False

    def push(self, text: str) -> str:
        """The clean lines that `text` completes, each with its newline."""
        if self._skipping:
            ends = [at for at in (text.find("\n"), text.find("\r")) if at >= 0]
            if not ends:
                return ""
            text, self._skipping = text[min(ends) :], False
        text = self.pending + text
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > MAX_LINE:  # bars that are redrawn with no carriage return
            end = max(end, text.rfind("\x08") + 1, *(m.end() for m in _REDRAW.finditer(text, end)))
        if end:
            self.is_redraw = text[end - 1] != "\n"
        self.pending = text[end:]
        done = clean(text[:end])
        if done and not done.endswith("\n"):
            done += "\n"
        if len(self.pending) > MAX_LINE:
            *bars, start = clean(self.pending[:MAX_LINE]).split("\n")
            done += "\n".join([*bars, start.ljust(MAX_LINE + 1), ""])
            self.pending, self._skipping = "", True
        return done

    def flush(self) -> list[str]:
        """What is left when the stream ends with no newline."""
        lines, self.pending = clean(self.pending).split("\n"), ""
        return [line for line in lines if line]


# Numbers, as logs print them.

_CLOCK = r"\d{1,4}:\d\d(?::\d\d)?(?:[.,]\d+)?(?!\d)"
_DATE = r"\d{1,4}[-/]\d\d(?:[-/]\d{2,4})?[ T_,:-]\d\d:\d\d:\d\d(?:[.,]\d+)?"
# '1m 36s', '2 hours and 5 minutes', '1 day, 2:03:04'. A unit of seconds at the end stays in the
# text, so that such a line has the same template as one with '42s'.
_LONG_UNIT = r"(?:d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?)(?:\(s\))?(?![A-Za-z/])"
_AND = r"(?:,? and |[,:]? {0,2})"
_DURATION = (
    rf"\d++(?:\.0)? ?{_LONG_UNIT}(?:{_AND}(?:\d++(?:\.\d+)? ?{_LONG_UNIT}"
    rf"|\d++(?:\.\d+)?(?= ?s(?:ec(?:ond)?s?)?\b)|(?<=[ys], ){_CLOCK})){{1,3}}"
)
_DURATION_PART = re.compile(r"([\d.:]*\d) ?([dhm]?)")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "": 1}
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?"
_DECIMAL_COMMA = r"(?<![\[(,])\d+,\d+(?![\d.]|,\d)"
_NOT_FINITE = r"(?i:nan|inf(?:inity)?)(?=(?:ms|s|z)?(?![A-Za-z_]))"
# A digit after a letter is part of a name (top1, Acc@5, fp16), except after these few words.
_STARTS = r"(?:(?<![\w@.])|(?<=[Ss]tep)|(?<=[Ii]ter)|(?<=poch)|(?<=[Rr]ank)|(?<=[Ll]oss)(?=\d+\.))"
_NUMBER = re.compile(
    rf"(?=[-+.\dnNiI])(?![nNiI][^aAnN]){_STARTS}("
    rf"(?=\d++(?:[-/:dhm]| [dhm]|\.0 ?[dhm]))"
    rf"(?:{_DATE}|{_CLOCK}|{_DURATION})|[-+]?(?:{_NOT_FINITE}|"
    rf"(?:{_GROUPED}|{_DECIMAL_COMMA}|\d+(?:\.\d+|\.(?=[eE][-+]\d))?|\.\d+)(?:[eE][-+]?\d+)?))",
    re.ASCII,
)
_IS_GROUPED = re.compile(rf"[-+]?{_GROUPED}")
_STAMP = re.compile(r"(?:(.+)[ T_,:-])?(\d\d?):(\d\d):(\d\d)(?:[.,](\d{1,6})\d*)?")
_IS_DURATION = re.compile(rf"{_CLOCK}|{_DURATION}(?: ?s\w*)?")
_TQDM_DRAWING = re.compile(r"%\|[^|]*\|")
_KERAS_DRAWING = re.compile(r"\[[=>.]{10,}\]|(?<=% )[━╸─]{12}(?= )|[━╸╺]{5,}(?: ?[━╸╺]+)*")


def split_numbers(line: str) -> list[str]:
    """Text, number, text, ..., text. The drawing of a progress bar is made constant."""
    if "%|" in line:
        line = _TQDM_DRAWING.sub("%||", line)
    elif "━" in line or "% ─" in line or "==" in line or ".." in line:
        line = _KERAS_DRAWING.sub("[=]", line)
    return _NUMBER.split(line)


def number_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _NUMBER.finditer(text)]


def to_number(token: str) -> float:
    """The value of a number from `split_numbers`; a duration is seconds. ValueError for a date."""
    try:
        return float(token)
    except ValueError:
        if _IS_GROUPED.fullmatch(token):
            return float(token.replace(",", ""))
    if "m" in token or "h" in token or "d" in token:
        return sum(to_number(part) * _SECONDS[unit] for part, unit in _DURATION_PART.findall(token))
    seconds = 0.0
    for part in token.replace(",", ".").split(":"):
        seconds = seconds * 60 + float(part)
    return seconds


def is_duration(text: str) -> bool:
    """Whether it is a time in several parts, with colons or with units."""
    return _IS_DURATION.fullmatch(text) is not None


def is_stamp(token: str) -> bool:
    return _STAMP.fullmatch(token) is not None


def is_date(token: str) -> bool:
    return is_stamp(token) and not is_duration(token)


def stamp_seconds(token: str) -> float:
    """A time stamp's value. It starts again at midnight unless its date has the year first."""
    if not (match := _STAMP.fullmatch(token)):
        raise ValueError(token)
    day, hour, minute, second, fraction = match.groups("")
    whole = _start_of(day) + 3600 * int(hour) + 60 * int(minute) + int(second)
    return (whole * 1_000_000 + int(fraction.ljust(6, "0"))) / 1e6


@lru_cache(maxsize=64)
def _start_of(day: str) -> int:
    try:
        return (date.fromisoformat(day.replace("/", "-")) - date(1970, 1, 1)).days * 86400
    except ValueError:
        return 0


def as_number(value: object) -> float | None:
    """A number from JSON, where some scripts write it as text; None for anything else."""
    try:
        return float(value) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def is_count(token: str) -> bool:
    return token.removesuffix(".0").replace(",", "").isdecimal()


# Fields: each number with the label before it and the unit after it.

_TIME = r"[nuµμm]s|[mu]?secs?|(?:milli)?seconds?|s|mins?|minutes?|hours?|hrs?|(?-i:[mh])"
_SIZE = r"[kmgt]i?b|bytes"
_STEP = r"it|itr|iters?|iterations?|steps?|batch(?:es)?|updates?"
_PER = r" ?/ ?| per "
_DEVICE = r"(?:(?:/| per )(?:gpu|device|chip|card|rank))?"
# After a number: perhaps 'k' or 'M', then a time per step, a rate, a time, a size or '%'.
_UNIT = re.compile(
    rf"(?:(?: (?=[KM](?:,|$)))?(?P<times>(?-i:[kKMB]))"
    rf"(?= ?[a-z]{{3,}}(?:{_PER})|/s| *(?:[,|'\"]|$)| +[a-z_/]+[:=]))?"
    rf"\s?(?P<unit>(?:{_TIME})(?:{_PER})(?:{_STEP}|epoch|sample|k?img|image|token)"
    rf"|[a-z]*{_DEVICE}(?:{_PER})(?:{_TIME}){_DEVICE}|{_TIME}|{_SIZE}|%|[ift]ps|(?-i:[MG]))?"
    r"(?![\w/])",
    re.IGNORECASE,
)
# At the end of a label: 'time (ms)', 'step_time_ms', 'memory in GB'.
_LABEL_UNIT = re.compile(
    rf"[(\[]([a-z/ ]*(?:{_PER})(?:{_TIME}){_DEVICE}"
    rf"|(?:{_TIME})(?:/(?:{_STEP}))?|{_SIZE}|%)[)\]]$"
    r"|(?<!per)(?<!samples)(?<!tokens)(?<!images)"
    rf"(?<=[\w)])(?:[_ ]in)?[_ ](?![mh]$)({_TIME}|{_SIZE})$",
    re.IGNORECASE,
)
_FULL_WIDTH_BRACKETS = str.maketrans("\uff08\uff09\uff3b\uff3d", "()[]")
_IN_BRACKETS = re.compile(r"(?:^|(?<= ))\[([a-z_ ]+)\] ?[:=] *$")  # '[loss]: 0.5'
_WRAPPER = re.compile(r"(?:tf\.)?(?:tensor|array|(?:np\.)?float\d*)\(\[?$", re.IGNORECASE)
# In '"key": "loss", "value": 0.5' the label is itself a value.
_KEYED_VALUE = re.compile(r"""["'](?:key|name|tag|metric)["']: ?["']([^"']{1,80})["']""")
_LABEL = re.compile(r"(?:[\w@/.%-]+ ){0,5}[\w@/.%-]+(?: ?\([\w /-]*\))?$")
_NESTING = re.compile(r"""(?:["']([\w/ ]+)["']: ?)?\{|\}""")
_TAKES_NO_UNIT = re.compile(r"(?:loss|lr|step|iter|iteration|epoch|batch|norm|ppl|acc)$")
_NOT_A_RATE = re.compile(r"\b(?:time|dt|cost|data|mem|memory|elapsed|latency|mfu|top\d)$")
# 'Loss after iteration 3: 0.5' names the second number before the first.
_SUBJECT = re.compile(r"((?:\w+ )?loss) (?:at|after|for|on) (?:step|iter|iteration|batch|epoch)$")
# In '0.5 avg loss, 0.001 rate' each label follows its number.
_TRAILING = re.compile(r" ((?:[a-z]+ )?loss), ")
# Likewise in 'after 100 steps, loss 0.5', unless the word is the label of the next number.
_TRAILING_COUNTER = re.compile(
    r"(?i)(?:th)? ?(epoch|batch|step|iter(?:ation)?|update)(?:e?s)?(?=[:,|\])] ?[ |]*[a-z]{2})"
)
_BEFORE_A_COUNT = re.compile(r"|after|at|train|training|info")
# In 'time (data): 0.7 (0.1)' the word in brackets names the number in brackets.
_BRACKETED_LABEL = re.compile(r"(.+?) ?\((\w+)\)")
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=Loss)")
# The slash in 'perf/step_ms' does not mean 'per'.
_NAMESPACE = re.compile(r"\b(perf|performance|timing|stats|metrics|charts)/", re.IGNORECASE)
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
# In "'global_step/max_steps': '5/300'" the label names two numbers.
_PAIRED_LABEL = re.compile(r"(?i)(.*(?:step|iter|epoch|batch)\w*)/((?:max|total|num)\w*)")


@dataclass(frozen=True)
class Field:
    """One number of a line, or one column of a table, by its label and its unit."""

    index: int  # among the numbers of the line
    name: str  # the last word of the label, as lower-case words: 'batch cost'
    phrase: str  # the whole label, likewise: 'elapsed time per iteration'
    unit: str = ""
    multiple: float = 1.0  # 1.2k
    label: str = ""  # as printed
    usual_unit: str = ""  # that its framework has in mind, where it prints none
    is_mean: bool = False  # its framework prints the mean since the start


def words(label: str) -> str:
    """A label as plain words: 'SamplesPerSec' and 'samples/sec' give 'samples per sec'."""
    label = _NAMESPACE.sub(r"\1 ", label)
    spaced = re.sub(r"(?i)/ ?(?=s\b|sec|it|step|batch|gpu|dev)", " per ", _CAMEL.sub(" ", label))
    return re.sub(r"[\W_]+", " ", spaced.replace("@", "")).strip().lower()


def named_field(index: int, label: str) -> Field:
    """The field of a column or a key, whose whole label is its name."""
    label, unit = _split_unit(label.strip()[:200])
    return Field(index, words(label), words(label), unit, label=label)


def find_fields(texts: Sequence[str]) -> list[Field]:
    """One field for each number, from the texts around the numbers."""
    fields: list[Field] = []
    parents: list[str] = []  # the keys of the dictionaries that are open
    before = texts[0]
    for index, after in enumerate(texts[1:]):
        label, label_unit = _label(before[-160:])
        label, after = _first_of_pair(label, after)
        for brace in _NESTING.finditer(before):
            parents = parents[:-1] if brace[0] == "}" else [*parents[-8:], brace[1] or ""]
        if label == "value" and (keyed := _KEYED_VALUE.search("".join(texts))):
            label, label_unit = _label(keyed[1])
        elif label in ("mean", "avg") and parents and parents[-1]:  # {"loss": {"mean": 0.5}}
            label, label_unit = _split_unit(parents[-1])
        phrase = words(label)
        name = words(re.split(r" (?!\()", label)[-1])
        if label and parents and label != parents[-1] and re.match("train|e?val|test", parents[-1]):
            label = f"{parents[-1]}/{label}"
            name = phrase = words(label)
        if not label and fields and (subject := _SUBJECT.search(fields[-1].phrase)):
            name = phrase = label = subject[1]
        elif not label and (trailing := _TRAILING.fullmatch(after)):
            name = phrase = label = trailing[1]
            after = ", "
        elif _BEFORE_A_COUNT.fullmatch(name) and (counter := _TRAILING_COUNTER.match(after)):
            name = phrase = label = counter[1].lower()
            after = after[counter.end() :]
        elif not label and before.strip() == "#" and not index:
            name = phrase = label = "step"
        unit, multiple, before = _unit(after, phrase, is_last=index == len(texts) - 2)
        unit = unit or _unit_past_brackets(texts[index + 1 : index + 6], phrase)
        if fields and texts[index].strip() == "/" and re.fullmatch(_SIZE, unit, re.IGNORECASE):
            fields[-1] = replace(fields[-1], unit=fields[-1].unit or unit)  # 0.5/80 GB
        fields.append(Field(index, name, phrase, unit or label_unit, multiple, label))
    return fields


def _unit_past_brackets(texts: Sequence[str], phrase: str) -> str:
    """The unit of the first number in '0.7 (0.6 + 0.1) s/it', from the texts that follow it."""
    closing = next((text for text in texts[1:] if ")" in text), None)
    if not (phrase and closing and texts[0].lstrip().startswith("(")) or ")" in texts[0]:
        return ""
    if _TAKES_NO_UNIT.search(phrase):
        return ""
    return _unit(closing.partition(")")[2] or " ", phrase, is_last=False)[0]


def _first_of_pair(label: str, after: str) -> tuple[str, str]:
    """A label that names two numbers leaves its second name to the text before the next."""
    if after.strip() == "/" and (pair := _PAIRED_LABEL.fullmatch(label)):
        return pair[1], after
    if after.strip() == "(" and (pair := _BRACKETED_LABEL.fullmatch(label)):
        return pair[1], f" {pair[2]} "
    return label, after


def _split_unit(label: str) -> tuple[str, str]:
    match = _LABEL_UNIT.search(label.translate(_FULL_WIDTH_BRACKETS))
    if not match:
        return label, ""
    return label[: match.start()].rstrip(), match[1] or match[2]


def _label(text: str) -> tuple[str, str]:
    """The label that `text` ends with, and any unit in it."""
    text = _WRAPPER.sub("", _IN_BRACKETS.sub(r" \1:", text)).rstrip(" \t:=,\"'[(#>~-：")  # noqa: RUF001
    if text.endswith("|") and text[:-1].rstrip().lower().endswith("loss"):
        text = text[:-1].rstrip()
    text, unit = _split_unit(text.removesuffix(" is").removesuffix(" of"))
    match = _LABEL.search(text[-80:])
    return (match[0].rpartition(" - ")[2].strip("- ") if match else ""), unit


def _unit(text: str, phrase: str, is_last: bool) -> tuple[str, float, str]:
    """The unit that `text` starts with, a multiple, and the text that is left."""
    match = _UNIT.match(text)
    if not match or not (match["unit"] or match["times"]):
        return "", 1.0, text
    unit, rest = match["unit"] or "", text[match.end() :]
    # In 'loss 0.5 tok/s 1200' the words belong to the next number.
    if not is_last and text[0].isspace():
        is_rate = re.search("/| per |ps$", unit)
        takes_no_rate = (
            _TAKES_NO_UNIT.search(phrase)
            or " per " in phrase
            or (unit in phrase.split() and re.match(r" [a-z]", rest))
            or (not rest.strip() and _NOT_A_RATE.search(phrase))
        )
        if rest.lstrip(" ")[:1] in (":", "=") or (is_rate and takes_no_rate and rest[:1] == " "):
            return "", 1.0, text
    if not unit and match["times"] in ("M", "B") and "mem" in phrase:
        return match["times"], 1.0, rest
    return unit, _MULTIPLES.get(match["times"], 1.0), rest

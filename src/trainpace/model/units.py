"""Units: parsing, converting and printing quantities, and the one definition of a change."""

import math
import re
from dataclasses import dataclass

from trainpace.model.errors import TrainpaceError

_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanosecond", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "\u00b5s", "\u03bcs", "usec", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
# Training frameworks print "MB" and "GB" for powers of two, so both spellings mean the same.
_MEBIBYTES = {
    **dict.fromkeys(("b", "byte", "bytes"), 2.0**-20),
    **dict.fromkeys(("kb", "kib", "kilobyte", "kilobytes", "kibibyte", "kibibytes"), 2.0**-10),
    **dict.fromkeys(("mb", "mib", "megabyte", "megabytes", "mebibyte", "mebibytes"), 1.0),
    **dict.fromkeys(("gb", "gib", "gigabyte", "gigabytes", "gibibyte", "gibibytes"), 2.0**10),
    **dict.fromkeys(("tb", "tib"), 2.0**20),
}
_WORK = {
    **dict.fromkeys(("sample", "samples", "example", "examples"), "samples"),
    **dict.fromkeys(("image", "images", "img", "imgs"), "samples"),
    **dict.fromkeys(("tok", "toks", "token", "tokens"), "tokens"),
    **dict.fromkeys(("it", "itr", "iter", "iters", "step", "steps", "batch", "batches"), "steps"),
}
PER_STEP = "/step"
MIB_PER_STEP = "MiB/step"
_SMALLER = {
    "s": (1000, ("ms", "\u00b5s", "ns")),
    "MiB": (1024, ("KiB", "B")),
    MIB_PER_STEP: (1024, ("KiB/step", "B/step")),
}
_RATE_NAMES = {"tps": "tokens/s", "wps": "words/s", "ips": "samples/s"}
_HUGE_CHANGE = 100.0  # past this, an interval's end says only that it is wide
_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d\s,.].*?)?\s*")
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*")


@dataclass(frozen=True)
class Quantity:
    """A number with its unit, as a suite writes a limit."""

    value: float
    unit: str

    def __str__(self) -> str:
        return f"{self.value:g} {self.unit}".strip()


def canonical(unit: str) -> tuple[str, float]:
    """The unit that `unit` is kept in (s, MiB, work/s or itself), and the factor to get there."""
    text = unit.strip()
    if text == "M":  # megabytes or millions, never minutes
        return text, 1.0
    word = _RATE_NAMES.get(text.lower(), text.lower())
    if word in ("percent", "percentage", "pct"):
        return "%", 1.0
    if word in _SECONDS:
        return "s", _SECONDS[word]
    if word in _MEBIBYTES:
        return "MiB", _MEBIBYTES[word]
    top, slash, bottom = (
        part.strip() for part in re.sub(r"[ _]?per[ _]?(?=[smh])", "/", word).rpartition("/")
    )
    if slash and bottom in _SECONDS:
        return f"{_WORK.get(top, top)}/s", 1 / _SECONDS[bottom]
    if slash and top in _SECONDS and (_WORK.get(bottom) == "steps" or bottom == "op"):
        return "s", _SECONDS[top]
    if slash and top in _MEBIBYTES and _WORK.get(bottom) == "steps":
        return MIB_PER_STEP, _MEBIBYTES[top]
    return text, 1.0


def is_rate(unit: str) -> bool:
    return canonical(unit)[0].endswith("/s")


def is_timed(unit: str) -> bool:
    """Whether a value in this unit was read off a clock: a time or a rate."""
    return canonical(unit)[0] == "s" or is_rate(unit)


def convert(value: float, unit: str, to: str) -> float:
    """`value` in another unit. A rate that names no work ("/s") converts to any rate."""
    (have, have_factor), (want, want_factor) = canonical(unit), canonical(to)
    unnamed_rate = "/s" in (have, want) and is_rate(have) and is_rate(want)
    if have != want and not unnamed_rate and (have, want) != ("MiB", MIB_PER_STEP):
        raise TrainpaceError(f"cannot convert '{unit or 'no unit'}' to '{to or 'no unit'}'")
    return value * have_factor / want_factor


def relative_change(base: float, head: float) -> float | None:
    """(head − base) / |base|. From a base of zero there is no ratio, unless nothing changed."""
    if base == 0:
        return 0.0 if head == 0 else None
    return (head - base) / abs(base)


def speed_ratio(change: float, lower_is_better: bool) -> float | None:
    """How many times as fast the head is, from the change in a time or in a rate."""
    if change <= -1:
        return None
    return 1 / (1 + change) if lower_is_better else 1 + change


def parse_quantity(text: str) -> Quantity:
    match = _QUANTITY.fullmatch(text)
    if not match or not math.isfinite(float(match[1])):
        raise TrainpaceError(f"'{text}' is not a number with a unit, such as '136.3 ms'")
    return Quantity(float(match[1]), match[2] or "")


def parse_duration(text: str) -> float:
    """Seconds from '90', '90s', '10m' or '1h30m'."""
    word = text.strip().lower()
    word += "s" if word[-1:].isdigit() and not re.search("[a-z]", word) else ""
    parts = _DURATION_PART.findall(word)
    if not parts or _DURATION_PART.sub("", word) or any(u not in _SECONDS for _, u in parts):
        raise TrainpaceError(f"'{text}' is not a length of time; write it like 90s, 10m or 1h30m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds <= 0:
        raise TrainpaceError(f"'{text}' must be longer than zero")
    return seconds


def parse_tolerance(text: str) -> float:
    return _parse_share(text, "a tolerance", "2%")


def parse_rule_out(text: str) -> float:
    if share := _parse_share(text, "a worsening", "10%"):
        return share
    raise TrainpaceError(f"'{text}' must be more than zero, since no interval rules out all noise")


def _parse_share(text: str, noun: str, example: str) -> float:
    """A fraction from '2%' or '0.02'. A bare '2' could be either, so it is refused."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] not in (None, "%") or not 0 <= float(match[1]) < math.inf:
        raise TrainpaceError(f"'{text}' is not {noun}; write it like {example}")
    number = float(match[1])
    if match[2] is None and number >= 1:
        raise TrainpaceError(f"'{text}' is ambiguous as {noun}; write '{number:g}%'")
    return number / 100 if match[2] else number


def format_value(value: float | None, unit: str) -> str:
    """Four significant digits; small times and sizes move to a unit that keeps the number short."""
    if value is None or not math.isfinite(value):
        return "–"
    if unit == PER_STEP:
        return _count(value, 4) + unit
    factor, smaller = _SMALLER.get(unit, (1, ()))
    for name in smaller:
        if 0 < abs(value) < 1:
            value, unit = value * factor, name
    number = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")
    return f"{number if value else 0} {unit}".strip()


def _count(value: float, digits: int) -> str:
    """Whole from a hundred on, and with an SI prefix from a million on."""
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M")):
        if abs(value) >= 10**power:
            return _count(value / 10**power, digits) + prefix
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{digits}g}"


def format_difference(value: float, unit: str, beside: float | None = None) -> str:
    """With its sign and three digits. One that stands `beside` another is a bare number in that
    one's unit."""
    size, scale = abs(value if beside is None else beside), 1.0
    factor, smaller = _SMALLER.get(unit, (1, ()))
    for name in smaller:
        if 0 < size * scale < 1:
            scale, unit = scale * factor, name
    shown = abs(value * scale)
    number = _count(shown, 3 if beside is None else 2)
    gap = "" if unit in ("", PER_STEP) else " "
    return f"{'-' if value < 0 else '+'}{number}{gap}{unit}" if beside is None else number


def format_change(change: float | None) -> str:
    if change is None or not math.isfinite(change):
        return "–"
    digits = 0 if abs(change) >= 10 else 2 if 0 < abs(change) < 0.005 else 1
    return f"{change:+,.{digits}%}"


def format_interval(low: float | None, high: float | None) -> str:
    """The ends of a change; nothing if it has none."""
    if low is None or high is None:
        return ""
    return f"[{format_change(low)}, {'…' if high >= _HUGE_CHANGE else format_change(high)}]"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g}s" if seconds >= 0.1 else "0.1s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_budget(seconds: float) -> str:
    """As --budget takes it, and rounded up."""
    return f"{math.ceil(seconds / 60)}m" if seconds > 55 else f"{5 * math.ceil(seconds / 5) or 5}s"


def short_commit(commit: str | None, length: int = 10) -> str:
    """The start of a hash. Any other name, as of a tag or a release, stays whole."""
    return commit[:length] if commit and re.fullmatch("[0-9a-f]+", commit) else commit or ""

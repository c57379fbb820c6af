"""A result's causes in words, and its flame graphs for speedscope."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainpace.model.causes import Cause, Flame, short_name
from trainpace.model.comparison import Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.units import format_difference, format_value
from trainpace.report.page import Reason, clip

_SHOWN_CAUSES = 3  # in the terminal
_WORTH_SAYING = 0.25  # of a change, that is unexplained
_MAX_NAME = 90
_MAX_CODE = 120


def reasons(result: Result) -> list[Reason]:
    """A line for each cause, then one for the packages, and last what is left unexplained."""
    causes = [cause for cause in result.why if cause.kind != "package"]
    lines = list(map(_reason, causes))
    named = {cause.package for cause in causes[:_SHOWN_CAUSES]}
    upgrades = (f"{c.name} {c.base} → {c.head}" for c in result.why if c.kind == "package")
    remarks = [result.why_note] if result.why_note else []
    if (result.unexplained or 0) >= _WORTH_SAYING:
        remarks.append(f"{result.unexplained:.0%} of the change is unexplained")
    if others := [text for text in upgrades if text not in named]:
        remarks.append(f"{'also ' * any(named)}upgraded: {', '.join(others)}")
    return lines + ([Reason("", "; ".join(remarks))] if remarks else [])


def brief(lines: Sequence[Reason]) -> list[Reason]:
    """The first causes, and the remarks."""
    lines = [line for line in lines if not line.is_minor]
    return [line for number, line in enumerate(lines) if number < _SHOWN_CAUSES or not line.size]


def _reason(cause: Cause) -> Reason:
    size = format_difference(cause.extra, cause.unit)
    if cause.low is not None and cause.high is not None and cause.low != cause.high:
        size += f" ± {format_difference(cause.high - cause.extra, cause.unit, cause.extra)}"
    base, head = (v if isinstance(v, int | float) else None for v in (cause.base, cause.head))
    costs = f"{format_value(base, cause.unit)} → {format_value(head, cause.unit)}"
    name = clip(short_name(cause.name), _MAX_NAME)
    is_own_line = cause.changed and cause.kind == "function"
    subject = "your changed line" + f" in {name}" * (name[:1] != "<") if is_own_line else name
    details = [costs, f"in {cause.process}" if cause.process else "", cause.detail, cause.package]
    details += ["a line that you changed"] if cause.changed and not is_own_line else []
    return Reason(
        size, subject, cause.where or "", list(filter(None, details)), clip(cause.code, _MAX_CODE)
    )


def save_profiles(flames: Sequence[Flame], folder: Path) -> list[Path]:
    """A file for each side of each flame graph, in https://www.speedscope.app/file-format-schema.json"""
    files: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, flame in enumerate(flames):
            stem = re.sub(r"[^\w=,-]+", "_", f"{flame.case} {flame.process}".strip())[:100]
            stem += f"-{number}" if any(file.name.startswith(f"{stem}.") for file in files) else ""
            for side in ("base", "head"):
                files.append(folder / f"{stem}.{side}.speedscope.json")
                files[-1].write_text(json.dumps(_speedscope(flame, side)), encoding="utf-8")
    except OSError as error:
        raise TrainpaceError(f"cannot write profiles to {folder}: {error.strerror}") from None
    return files


def _speedscope(flame: Flame, side: str) -> dict[str, object]:
    frames: dict[tuple[str, str], int] = {}
    samples, weights = [], []
    for stack, seconds in _own_times(flame, side):
        samples.append([frames.setdefault(frame, len(frames)) for frame in stack])
        weights.append(seconds)
    name = " ".join(filter(None, [flame.case, flame.process, f"({side}, per step)"]))
    profile = {"type": "sampled", "name": name, "unit": "seconds", "startValue": 0}
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "trainpace",
        "name": name,
        "shared": {"frames": [{"name": function, "file": file} for function, file in frames]},
        "profiles": [profile | {"endValue": sum(weights), "samples": samples, "weights": weights}],
    }


def _own_times(flame: Flame, side: str) -> Iterator[tuple[list[tuple[str, str]], float]]:
    """Each stack, with the seconds that none of its callees has."""
    own: list[float] = [getattr(node, side) for node in flame.nodes]
    stacks, path = [], list[int]()
    for number, node in enumerate(flame.nodes):
        del path[max(node.depth, 0) :]
        if path:
            own[path[-1]] -= getattr(node, side)
        path.append(number)
        callers = (flame.nodes[each] for each in path)
        stacks.append([(each.function, each.where.rpartition(":")[0]) for each in callers])
    return ((stack, seconds) for stack, seconds in zip(stacks, own, strict=True) if seconds > 1e-7)

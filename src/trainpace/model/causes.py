"""Why a result changed: its causes, and the flame graph that shows where the time went."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

CauseKind = Literal["function", "operator", "memory", "compile", "package"]


def short_name(function: str) -> str:
    """Of a nested function, only itself and the one around it."""
    parts = function.split(".<locals>.")
    return ".".join(".".join(parts).split(".")[-2:]) if len(parts) > 1 else function


@dataclass(frozen=True)
class Cause:
    """One part of a change. Its fields are the keys of an item of `why` in JSON."""

    kind: CauseKind
    name: str
    where: str | None = None  # file:line
    base: float | str | None = None  # its cost on each side, or a package's version
    head: float | str | None = None
    unit: str = ""
    low: float | None = None  # the interval of head − base
    high: float | None = None
    code: str = ""  # the line at `where`
    changed: bool = False  # that line is the user's own, and the base does not have it
    detail: str = ""
    process: str = ""  # where it is not the training thread of every rank
    package: str = ""  # that it lies in, with both versions, if they differ

    @property
    def extra(self) -> float:
        """head − base; 0 for a package."""
        if isinstance(self.base, int | float) and isinstance(self.head, int | float):
            return self.head - self.base
        return 0.0

    def reversed(self) -> "Cause":
        """One that was found with the sides swapped, as seen from the base again."""
        low, high = (None if end is None else -end for end in (self.high, self.low))
        package = re.sub(r"(\S+) → (\S+)", r"\2 → \1", self.package)
        return replace(
            self,
            base=self.head,
            head=self.base,
            low=low,
            high=high,
            changed=False,
            detail="",
            package=package,
        )


class FlameNode(NamedTuple):
    """A function under one chain of callers, with the seconds per step in it and below it."""

    depth: int
    function: str
    where: str
    base: float
    head: float


@dataclass(frozen=True)
class Flame:
    """The call trees of both sides of a case, merged. A node is followed by its descendants."""

    case: str
    process: str
    nodes: tuple[FlameNode, ...]

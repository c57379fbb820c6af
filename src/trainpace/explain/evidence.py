"""What a search for causes starts from, and what it finds."""

import zlib
from dataclasses import dataclass, replace

from trainpace.explain.costs import Costs, Difference
from trainpace.model.causes import Cause, CauseKind
from trainpace.model.profile import Frame, Profile

# These are choices.
_SMALLEST_SHARE = 0.15  # of a change, for a cause of it
_SMALLEST_OF_STEP = 0.01


@dataclass(frozen=True)
class Evidence:
    """Two profiles, and what the timed rounds have shown."""

    base: Profile
    head: Profile
    step: float  # seconds, of the base
    extra: float | None  # seconds per step; None unless a change was shown
    luck: float  # the share of any cost by which two launches of the same code may differ

    @property
    def faults(self) -> dict[str, str]:
        """Of either side, by instrument."""
        return {**self.base.faults, **self.head.faults}

    def costs(self, measure: str, rank: int) -> Costs | None:
        return Costs.of(self.base, self.head, measure, rank)

    def reversed(self) -> "Evidence":
        extra = self.extra and -self.extra
        return Evidence(self.head, self.base, self.step + (self.extra or 0.0), extra, self.luck)

    def matters(self, seconds: float) -> bool:
        if self.extra is None:
            return seconds >= _SMALLEST_OF_STEP * self.step
        return seconds >= _SMALLEST_SHARE * self.extra

    def is_changed(self, frame: Frame) -> bool:
        """Whether the line is the user's, and nowhere in the base's code."""
        if frame.package or not (frame.code and self.base.own_lines):
            return False
        return zlib.crc32(frame.code.encode(errors="replace")) not in self.base.own_lines

    def cause(
        self, kind: CauseKind, name: str, frame: Frame | None, size: Difference, unit: str
    ) -> Cause:
        cause = Cause(kind, name, None, size.base, size.head, unit, size.low, size.high)
        if frame is None:
            return cause
        return replace(
            cause,
            where=frame.where,
            code=frame.code,
            changed=self.is_changed(frame),
            package=self.upgrade_of(frame.package),
        )

    def upgrade_of(self, package: str) -> str:
        old, new = self.base.packages.get(package), self.head.packages.get(package)
        return f"{new[0]} {old[1]} → {new[1]}" if old and new and old != new else ""


@dataclass(frozen=True)
class Finding:
    """A cause, with what ranks it among the others."""

    cause: Cause
    seconds: float  # per step, that it accounts for
    rank: int
    # It is where time passes while the work is done elsewhere: in the backward pass, on a device,
    # by a loader or by another rank.
    is_wait: bool = False
    is_caller: bool = False  # of another cause, whose seconds these are too

"""One measure on both sides, paired by window, and the interval of any part's difference."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from trainpace.model.profile import Frame, Profile, Site
from trainpace.model.run import Floats

Mask = NDArray[np.bool_]

# At each end. A cause is the most striking of some dozens of candidates, so this is a Bonferroni
# share of the 5% of reports on identical code that may name one.
_ALPHA = 0.001
_PLAIN_ALPHA = 0.025
_LUCK_OF_EXTRA = 0.04  # what one side alone has varies between launches too; a choice
MIN_WINDOWS = 4  # for an interval; a choice


def identity(frame: Frame) -> tuple[str, str, str]:
    return frame.module, frame.function, frame.code


@dataclass(frozen=True)
class Difference:
    """A part's cost on each side, and the interval of head − base."""

    base: float
    head: float
    low: float | None = None
    high: float | None = None

    @property
    def extra(self) -> float:
        return self.head - self.base

    @property
    def is_shown(self) -> bool:
        return self.low is not None and self.low > 0


@dataclass(frozen=True, eq=False)
class Costs:
    """A row for each site, and a column for each window that both sides measured."""

    sites: list[Site]  # with the head's line numbers, where it has the site
    base: Floats
    head: Floats
    base_frames: frozenset[Frame]

    @staticmethod
    def of(base: Profile, head: Profile, measure: str, rank: int) -> "Costs | None":
        old, new = (profile.amounts.get((measure, rank), {}) for profile in (base, head))
        windows = sorted(old.keys() & new.keys())
        if not windows:
            return None
        rows: dict[Hashable, int] = {}
        sites: list[Site] = []
        cells = []
        for side, amounts in enumerate((new, old)):
            for column, window in enumerate(windows):
                for site, amount in amounts[window].items():
                    row = rows.setdefault((*map(identity, site.stack), site.operator), len(rows))
                    sites += [site] * (row == len(sites))
                    cells.append((side, row, column, amount))
        table = np.zeros((2, len(sites), len(windows)))
        for side, row, column, amount in cells:
            table[side, row, column] += amount
        frames = (frame for window in windows for site in old[window] for frame in site.stack)
        return Costs(sites, table[1], table[0], frozenset(frames))

    @property
    def windows(self) -> int:
        return int(self.base.shape[1])

    @property
    def gains(self) -> Floats:
        """For each site, its mean head − base."""
        gains: Floats = (self.head - self.base).mean(axis=1)
        return gains

    def where(self, test: Callable[[Site], bool]) -> Mask:
        return np.array(list(map(test, self.sites)), bool)

    def only(self, rows: Mask) -> "Costs":
        return replace(self, base=self.base * rows[:, None], head=self.head * rows[:, None])

    def difference(
        self, rows: Mask | None = None, luck: float = 0.0, is_known: bool = False
    ) -> Difference:
        """By Student's t over the windows. All of them share one pair of launches, so the interval
        is widened by `luck`, as a share of the cost that the sides have in common. With
        `is_known`, counts have shown the difference, and only its size is in question."""
        base, head = (
            (side if rows is None else side[rows]).sum(0) for side in (self.base, self.head)
        )
        means = float(base.mean()), float(head.mean())
        if self.windows < MIN_WINDOWS:
            return Difference(*means)
        error = float((head - base).std(ddof=1)) / math.sqrt(self.windows)
        extra = means[1] - means[0]
        by_luck = luck * min(means), min(luck, _LUCK_OF_EXTRA) * extra
        reach = math.hypot(
            -stdtrit(self.windows - 1, _PLAIN_ALPHA if is_known else _ALPHA) * error, *by_luck
        )
        return Difference(*means, max(extra - reach, -means[0]), extra + reach)

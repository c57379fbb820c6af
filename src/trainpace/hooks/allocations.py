"""The lines that hold memory: Python's and NumPy's by tracemalloc, and a framework's tensors."""

from __future__ import annotations

import collections
import tracemalloc
from typing import Any

from . import frames
from .frames import Amounts, Site
from .profiler import Instrument

_DEPTH = 8  # frames of each allocation; every one more slows all imports down
_LEAST = 64 << 10  # bytes; lines that hold less are left out
MIB = float(1 << 20)


class HeldMemory(Instrument):
    """It traces from the moment that it is made, which is before the script builds anything."""

    def __init__(self) -> None:
        self._tensors: dict[Site, float] = collections.defaultdict(float)  # bytes that are alive
        self._at_peak: dict[Site, float] = {}
        self._total = self._peak = 0
        tracemalloc.start(_DEPTH)

    def add(self, site: Site, size: int) -> None:
        """A tensor's memory has been allocated, or with a negative size freed."""
        if size < 0 and self._total > self._peak:
            self._peak, self._at_peak = self._total, dict(self._tensors)
        self._tensors[site] += size
        self._total += size

    def start(self) -> None:
        self._peak = 0

    def stop(self) -> Amounts:
        now, objects = dict(self._tensors), _traced()
        at_peak = self._at_peak if self._peak > self._total else now
        return {"held": _in_mib(now, objects), "peak": _in_mib(at_peak, objects)}


def _traced() -> dict[Site, float]:
    by_stack: dict[Any, int] = collections.defaultdict(int)
    # A snapshot's own statistics would make several objects for each of millions of traces.
    for trace in tracemalloc._get_traces():  # type: ignore[attr-defined]
        by_stack[trace[2]] += trace[1]
    sites: dict[Site, float] = collections.defaultdict(float)
    for stack, size in by_stack.items():  # the innermost frame is first
        if not frames.is_ours(stack[0][0]):
            places = [place for place in stack if not frames.is_ours(place[0])]
            own = (place for place in places if not frames.locate(place[0])[1])
            sites[(next(own, places[0]),), ""] += size
    return sites


def _in_mib(*parts: dict[Site, float]) -> dict[Site, float]:
    return {site: size / MIB for part in parts for site, size in part.items() if size >= _LEAST}

"""The lines that hold memory.

A framework tells of its tensors throughout. Python's and NumPy's memory is traced by tracemalloc,
but only from the first step on, since that makes imports 25 times as slow. Until then, what the
process gains is charged to the line that is running, which covers native libraries too.
"""

from __future__ import annotations

import collections
import sys
import tracemalloc
from typing import Any

from . import frames
from .frames import Amounts, Site
from .profiler import Instrument
from .sampler import Sampler

_DEPTH = 4  # frames of each allocation; every one more slows the steps down
_LEAST = 64 << 10  # bytes; lines that hold less are left out
MIB = float(1 << 20)
ON_HOST, ON_DEVICE = "tensors", "tensors on the device"
_OBJECTS, _START_UP = "Python objects and arrays", "memory taken at the start"


class HeldMemory(Instrument):
    """It watches from the moment that it is made, which is before the script builds anything."""

    def __init__(self) -> None:
        self._tensors: dict[Site, float] = collections.defaultdict(float)  # bytes that are alive
        self._at_peak: dict[Site, float] = {}
        self._total = self._peak = 0
        self._start_up: dict[Site, float] = collections.defaultdict(float)
        self._sampler = Sampler(_START_UP)
        if sys.platform == "linux":
            self._sampler.weigh_memory()
            self._sampler.watch_threads("")
            self._sampler.resume()

    def add(self, site: Site, size: int) -> None:
        """A tensor's memory has been allocated, or with a negative size freed."""
        if size < 0 and self._total > self._peak:
            self._peak, self._at_peak = self._total, dict(self._tensors)
        self._tensors[site] += size
        self._total += size

    def pause(self) -> None:
        self._sampler.pause()

    def _end_start_up(self) -> None:
        """What tensors took is theirs."""
        self.pause()
        for (stack, _), size in self._sampler.take()[_START_UP].items():
            self._start_up[frames.own_and_library(stack[::-1])[:1], _START_UP] += size
        for (stack, name), size in self._tensors_at_peak().items():
            self._start_up[stack[:1], _START_UP] -= size * (name == ON_HOST)

    def start(self) -> None:
        if not tracemalloc.is_tracing():
            self._end_start_up()
            tracemalloc.start(_DEPTH)
        self._peak = 0

    def stop(self) -> Amounts:
        rest = {**self._start_up, **_traced()}
        sizes = {"held": self._tensors, "peak": self._tensors_at_peak()}
        return {name: _in_mib({**tensors, **rest}) for name, tensors in sizes.items()}

    def _tensors_at_peak(self) -> dict[Site, float]:
        return self._at_peak if self._peak > self._total else dict(self._tensors)


def _traced() -> dict[Site, float]:
    by_stack: dict[Any, int] = collections.defaultdict(int)
    # A snapshot's own statistics would make several objects for each of millions of traces.
    for trace in tracemalloc._get_traces():  # type: ignore[attr-defined]
        by_stack[trace[2]] += trace[1]
    sites: dict[Site, float] = collections.defaultdict(float)
    for stack, size in by_stack.items():  # the innermost frame is first
        if not frames.is_ours(stack[0][0]):
            sites[frames.own_and_library(stack) or stack[:1], _OBJECTS] += size
    return sites


def _in_mib(sizes: dict[Site, float]) -> dict[Site, float]:
    """A line may give back what another has taken."""
    return {site: size / MIB for site, size in sizes.items() if abs(size) >= _LEAST}

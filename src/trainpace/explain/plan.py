"""Which steps of a profiled launch each instrument watches. The constants are choices."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainpace.model.profile import Instrument, Window

# These are all in records.
_WARM_UP = 10  # by which Dynamo has met its limit of eight recompilations
_COUNTED = 20  # so that what is done every tenth step shows
_FEWEST_COUNTED = 3
_STACK_WINDOWS = 12
_OPERATOR_WINDOWS = 8
_MOST_OPERATOR_RECORDS = 2  # in a window
_MEMORY_RECORDS = 40  # or a third of the timed ones, in whole tens

_SLOW_RECORD = 0.5  # seconds, past which the fewest records are counted
_OPERATOR_SECONDS = 0.2
_STACK_SHARE = 0.85  # of the timed steps, where the script goes on after them


@dataclass(frozen=True)
class TimedSteps:
    """What the timed rounds have shown of a case's steps."""

    offset: int  # the step before the first
    stride: int  # steps in a record, which on every side is whole updates
    steady_from: int
    last: int
    goes_on: bool  # the script has steps after that
    seconds: float  # of a step

    @property
    def records(self) -> int:
        return (self.last - self.offset) // self.stride

    def windows(self, instrument: Instrument, edges: list[int]) -> Iterator[Window]:
        for after, last in itertools.pairwise(edges):
            yield Window(instrument, *(self.offset + edge * self.stride for edge in (after, last)))


def count_windows(steps: TimedSteps, counts_all_compiles: bool) -> list[Window]:
    """Exact counts alone. Compilations are rare, and may be counted over all the timed steps."""
    windows, counted_to = _opening(steps)
    end = steps.records if counts_all_compiles else min(steps.records, counted_to + _COUNTED)
    return [*windows, *steps.windows("compiles", _equal_parts(counted_to, end, _STACK_WINDOWS))]


def time_windows(steps: TimedSteps) -> list[Window]:
    """Counts, stacks and then operators, whose profiler slows a process even after it stops."""
    windows, first = _opening(steps)
    first = max(first, min((steps.steady_from - steps.offset) // steps.stride, steps.records // 2))
    each = math.ceil(_OPERATOR_SECONDS / _OPERATOR_WINDOWS / (steps.seconds * steps.stride))
    for_operators = _OPERATOR_WINDOWS * min(each, _MOST_OPERATOR_RECORDS)
    if steps.goes_on:
        last = max(round(_STACK_SHARE * steps.records), first + _STACK_WINDOWS)
    else:
        for_operators = min(for_operators, (steps.records - first) // 3)
        last = steps.records - for_operators
    stacks = _equal_parts(first, last, _STACK_WINDOWS)
    operators = _equal_parts(stacks[-1], stacks[-1] + for_operators, _OPERATOR_WINDOWS)
    return [*windows, *steps.windows("stacks", stacks), *steps.windows("operators", operators)]


def memory_windows(steps: TimedSteps, may_leak: bool) -> list[Window]:
    """What is held after the warm-up, and some steps later."""
    first = min(_WARM_UP // 2, steps.records // 4 + 2)
    traced = max(min(_MEMORY_RECORDS, steps.records // 30 * 10) * may_leak, _FEWEST_COUNTED)
    last = max(min(first + traced, steps.records), first + 1)
    return list(steps.windows("memory", [1, first, last]))


def _opening(steps: TimedSteps) -> tuple[list[Window], int]:
    """The warm-up and the counts, and the record at which they end."""
    is_slow = steps.seconds * steps.stride > _SLOW_RECORD
    warm = max(min(_WARM_UP, steps.records // 5), 2)
    end = warm + max(min(0 if is_slow else _COUNTED, steps.records // 5), _FEWEST_COUNTED)
    counts = steps.windows("counts", list(range(warm, end + 1)))
    return [*steps.windows("warm_up", [1, warm]), *counts], end


def _equal_parts(after: int, last: int, most: int) -> list[int]:
    """The edges of up to `most` windows of one length, which reach nearly to `last`."""
    length = max(math.ceil((last - after) / (most + most // 3)), (last - after) // most, 1)
    return list(range(after, max(last, after) + 1, length))

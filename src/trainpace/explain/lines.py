"""The lines that changed a count, or that hold the extra memory."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from trainpace.explain.costs import Costs, Mask, identity
from trainpace.explain.evidence import Evidence
from trainpace.explain.excess import excess_of
from trainpace.model.causes import Cause, CauseKind
from trainpace.model.comparison import Result
from trainpace.model.metric import COMPILES, HOST_MEMORY, MEMORY_GROWTH
from trainpace.model.units import MIB_PER_STEP

# These are choices.
_MOST_LINES = 5
_MOST_OPERATORS = 3  # that a line is named by
_SMALLEST_SHARE = 0.05  # of the difference in a count
_SMALLEST_MEMORY_SHARE = 0.1
_MOSTLY = 0.6
_STEPS_OF_A_LEAK = 10  # the fewest whose growth is extrapolated


def count_causes(evidence: Evidence, metric: str, rank: int, unit: str) -> list[Cause]:
    costs = evidence.costs(metric, rank)
    if costs is None:
        return []
    kind: CauseKind = "compile" if metric == COMPILES else "operator"
    return _by_line(evidence, costs, kind, unit, _SMALLEST_SHARE * costs.gains.sum())


def memory_causes(evidence: Evidence, result: Result) -> list[Cause]:
    by_rank = [_memory_causes(evidence, result, rank) for rank in evidence.head.ranks("held")]
    return max(by_rank, key=lambda causes: sum(cause.extra for cause in causes), default=[])


def _memory_causes(evidence: Evidence, result: Result, rank: int) -> list[Cause]:
    held, peak = evidence.costs("held", rank), evidence.costs("peak", rank)
    if not (held and peak and held.windows == 2):
        return []
    held, peak = (costs.only(_measured_by(result.metric, costs)) for costs in (held, peak))
    window = evidence.head.windows[-1]
    base, head = (np.diff(side) / (window.last - window.after) for side in (held.base, held.head))
    growth = replace(held, base=base, head=head)
    least = _SMALLEST_MEMORY_SHARE * ((result.head or 0.0) - (result.base or 0.0))
    if result.metric == MEMORY_GROWTH:
        return _by_line(evidence, growth, "memory", MIB_PER_STEP, least)
    # Tracing is slow and so ends early. A line that leaks has gone on by the last timed step.
    further = max((result.steps or (0, 0))[1] - window.last, 0)
    leaks = []
    if window.last - window.after >= _STEPS_OF_A_LEAK:
        leaks = _by_line(evidence, growth, "memory", "MiB", least / (window.last + further))
    last = replace(peak, base=peak.base[:, -1:], head=peak.head[:, -1:])
    least = min(least, max(_SMALLEST_MEMORY_SHARE * last.gains.sum(), least / 4))
    causes = {cause.where: cause for cause in _by_line(evidence, last, "memory", "MiB", least)}
    for leak in leaks:
        cause = causes.get(leak.where) or replace(leak, base=0.0, head=leak.extra * window.last)
        size = float(cause.head or 0.0) + leak.extra * further
        causes[leak.where] = replace(cause, head=size, detail="it keeps growing")
    return sorted(causes.values(), key=lambda cause: -cause.extra)


def _measured_by(metric: str, costs: Costs) -> Mask:
    on_device = costs.where(lambda site: site.operator.endswith("on the device"))
    if metric == HOST_MEMORY:
        return ~on_device
    return on_device if metric != MEMORY_GROWTH and on_device.any() else on_device | True


def _by_line(
    evidence: Evidence, costs: Costs, kind: CauseKind, unit: str, least: float
) -> list[Cause]:
    excess, lines = excess_of(costs), defaultdict[Hashable, list[int]](list)
    for row, site in enumerate(costs.sites):
        lines[tuple(map(identity, site.stack[:1]))].append(row)
    causes = []
    for rows in sorted(lines.values(), key=lambda rows: -excess[rows].sum())[:_MOST_LINES]:
        if excess[rows].sum() <= max(least, 0.0):
            break
        rows.sort(key=lambda row: -excess[row])
        stack = costs.sites[rows[0]].stack
        frame = stack[0] if stack else None
        size = costs.difference(np.isin(np.arange(len(excess)), rows))
        operators = [costs.sites[row].operator for row in rows[:_MOST_OPERATORS] if excess[row]]
        cause = evidence.cause(kind, ", ".join(dict.fromkeys(operators)), frame, size, unit)
        if len(stack) > 1 and excess[rows[0]] >= _MOSTLY * excess[rows].sum():
            inside = f"mostly in {stack[1].function or 'a library'}, {stack[1].where}"
            cause = replace(cause, detail=inside, package=evidence.upgrade_of(stack[1].package))
        causes.append(cause)
    return causes

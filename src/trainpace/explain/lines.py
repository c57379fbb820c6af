"""The lines that changed a count, or that hold the extra memory."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from trainpace.explain.costs import Costs, Difference, identity
from trainpace.explain.evidence import Evidence
from trainpace.explain.excess import excess_of
from trainpace.model.causes import Cause, CauseKind
from trainpace.model.metric import COMPILES, MEMORY_GROWTH
from trainpace.model.units import MIB_PER_STEP

# These are choices.
_MOST_LINES = 5
_MOST_OPERATORS = 3  # that a line is named by
_SMALLEST_SHARE = 0.05  # of the difference in a count
_SMALLEST_MEMORY_SHARE = 0.1


def count_causes(evidence: Evidence, metric: str, rank: int, unit: str) -> list[Cause]:
    costs = evidence.costs(metric, rank)
    if costs is None:
        return []
    kind: CauseKind = "compile" if metric == COMPILES else "operator"
    return _by_line(evidence, costs, kind, unit, _SMALLEST_SHARE * costs.gains.sum())


def memory_causes(evidence: Evidence, metric: str, extra: float) -> list[Cause]:
    """`extra` is the metric's difference. A peak that rises by a leak has few steps to do so in."""
    by_rank = [_memory_causes(evidence, metric, extra, r) for r in evidence.head.ranks("held")]
    return max(by_rank, key=lambda causes: sum(cause.extra for cause in causes), default=[])


def _memory_causes(evidence: Evidence, metric: str, extra: float, rank: int) -> list[Cause]:
    held, peak = evidence.costs("held", rank), evidence.costs("peak", rank)
    if not (held and peak):
        return []
    least = _SMALLEST_MEMORY_SHARE * extra
    if metric != MEMORY_GROWTH:
        last = replace(peak, base=peak.base[:, -1:], head=peak.head[:, -1:])
        least = min(least, max(_SMALLEST_MEMORY_SHARE * last.gains.sum(), least / 4))
        return _by_line(evidence, last, "memory", "MiB", least)
    if held.windows < 2:
        return []
    window = evidence.head.windows[-1]
    base, head = (np.diff(side) / (window.last - window.after) for side in (held.base, held.head))
    return _by_line(evidence, replace(held, base=base, head=head), "memory", MIB_PER_STEP, least)


def _by_line(
    evidence: Evidence, costs: Costs, kind: CauseKind, unit: str, least: float
) -> list[Cause]:
    excess, lines = excess_of(costs), defaultdict[Hashable, list[int]](list)
    for row, site in enumerate(costs.sites):
        lines[tuple(map(identity, site.stack))].append(row)
    causes = []
    for rows in sorted(lines.values(), key=lambda rows: -excess[rows].sum())[:_MOST_LINES]:
        if excess[rows].sum() <= max(least, 0.0):
            break
        rows.sort(key=lambda row: -excess[row])
        stack = costs.sites[rows[0]].stack
        frame = stack[-1] if stack else None
        size = costs.difference(np.isin(np.arange(len(excess)), rows))
        if costs.windows == 1:
            size = Difference(size.base, size.head)
        operators = [costs.sites[row].operator for row in rows[:_MOST_OPERATORS] if excess[row]]
        name = ", ".join(operator or "Python objects and arrays" for operator in operators)
        causes.append(evidence.cause(kind, name, frame, size, unit))
    return causes

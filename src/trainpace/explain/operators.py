"""The operators that are new, more frequent or slower, and the compilations that are new."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainpace.explain.costs import MIN_WINDOWS, Costs, Difference, Mask
from trainpace.explain.evidence import Evidence, Finding
from trainpace.explain.excess import excess_of
from trainpace.model.profile import Frame, Site

_MOST_CAUSES = 3
_COLLECTIVES = ("gloo:", "nccl:", "xccl:", "_c10d_functional::")
_ROUNDING = 1e-9
_SAME_CALLS = 0.02  # a choice
_LUCK = 3  # times a function's, as the profiler's few steps are no longer those that were timed


def operator_findings(evidence: Evidence, rank: int) -> list[Finding]:
    """An operator's shapes are taken together, so that a new shape is set against the old one."""
    times, calls = (evidence.costs(f"operator_{what}", rank) for what in ("time", "calls"))
    if not (times and calls):
        return []
    times = _least_disturbed(times, evidence.costs("time", rank))
    gains: defaultdict[str, float] = defaultdict(float)
    for site, gain in zip(times.sites, times.gains.tolist(), strict=True):
        gains[_name(site)] += gain
    findings = []
    for name in sorted(
        filter(lambda n: evidence.matters(gains[n]), gains), key=lambda n: -gains[n]
    ):
        rows, called = _named(times, name), _named(calls, name)
        number = calls.difference(called)
        is_more = number.extra > _SAME_CALLS * number.base
        is_reshaped = bool(calls.gains[called].max() > _SAME_CALLS * number.base)
        is_other_work = is_more or is_reshaped
        size = times.difference(rows, evidence.luck * (1 if is_other_work else _LUCK), is_more)
        # More calls are a fact, however noisy their times are.
        if not (size.is_shown or (evidence.extra is not None and is_other_work and number.high)):
            continue
        detail = "slower, with other inputs" if is_reshaped else "slower"
        if is_more:
            counts = f"{number.base:.3g} → {number.head:.3g} calls per step"
            detail = f"{'more frequent' if number.base else 'new'}, {counts}"
        site = times.sites[int(np.argmax(np.where(rows, times.gains, -np.inf)))]
        cause = evidence.cause("operator", site.operator, _line(evidence, name, rank), size, "s")
        is_wait = name.startswith(_COLLECTIVES) and not is_other_work
        findings.append(Finding(replace(cause, detail=detail), size.extra, rank, is_wait))
        if len(findings) == _MOST_CAUSES:
            break
    return findings


def compile_findings(evidence: Evidence, rank: int) -> Iterator[Finding]:
    counts, times = (evidence.costs(name, rank) for name in ("compiles", "compile_time"))
    if counts and times and counts.gains.sum() > 0:
        size = _compile_time(times, counts, evidence.luck)
        if evidence.matters(size.extra):
            number, frame = counts.difference(), _most_excess(counts)
            cause = evidence.cause("compile", "recompilation", frame, size, "s")
            detail = f"{number.base:.3g} → {number.head:.3g} compilations per step"
            yield Finding(replace(cause, detail=detail), size.extra, rank)
    first = evidence.costs("first_compiles", rank)
    if first and evidence.extra and 0 < first.base.sum() < first.head.sum():
        size, frame = first.difference(), _most_excess(first)
        cause = evidence.cause("compile", "compilations in the warm-up", frame, size, "")
        detail = "graph breaks and failed guards add to them"
        yield Finding(replace(cause, detail=detail), 0.0, rank)


def _compile_time(times: Costs, counts: Costs, luck: float) -> Difference:
    """Where the head alone compiles, it is certain in which windows. Only their cost varies."""
    size, number = times.difference(), counts.head.sum(axis=0)
    if counts.base.any():
        return size
    each = times.head[:, number > 0] / number[number > 0]
    scaled = each * size.head / (each.sum(axis=0).mean() or 1.0)
    return replace(times, base=0 * scaled, head=scaled).difference(luck=luck, is_known=True)


def _least_disturbed(times: Costs, steps: Costs | None) -> Costs:
    """The profiler's records break the heap up, until each new tensor needs fresh pages. That
    shows in windows whose operators take longer than a whole step did before."""
    if steps is None:
        return times
    inline = times.only(~times.where(lambda site: site.operator.startswith(_COLLECTIVES)))
    sides = ((inline.base, steps.base), (inline.head, steps.head))
    shares = np.max([own.sum(0) / (whole.sum(0).mean() or 1.0) for own, whole in sides], axis=0)
    kept = np.argsort(shares)[: max(int((shares <= 1).sum()), MIN_WINDOWS)]
    return replace(times, base=times.base[:, kept], head=times.head[:, kept])


def _name(site: Site) -> str:
    return site.operator.partition(" on ")[0]


def _named(costs: Costs, name: str) -> Mask:
    return costs.where(lambda site: _name(site) == name)


def _line(evidence: Evidence, name: str, rank: int) -> Frame | None:
    """Where the operator does the most extra work; or else its only line. Many small calls
    elsewhere must not hide a large one, so their number comes last."""
    is_collective = name.startswith(_COLLECTIVES)
    measures = ["collectives"] if is_collective else ["flops", "allocated", "operators"]
    every = [costs for measure in measures if (costs := evidence.costs(measure, rank))]
    every = every if is_collective else [costs.only(_named(costs, name)) for costs in every]
    if not every:
        return None
    used = [site for site, row in zip(every[-1].sites, every[-1].head, strict=True) if row.any()]
    only = used[0].stack[-1] if len(used) == 1 and used[0].stack else None
    return next(filter(None, map(_most_excess, every)), only)


def _most_excess(costs: Costs) -> Frame | None:
    excess = excess_of(costs)
    stack = costs.sites[int(excess.argmax())].stack if excess.max(initial=0) > _ROUNDING else ()
    return stack[-1] if stack else None

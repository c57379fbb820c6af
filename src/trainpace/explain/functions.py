"""The functions and lines that hold the head's extra time.

Each candidate is scored as a search result is, by recall times precision: its share of the extra
time, and the share of its own time that is extra. Of those that score nearly the best, the deepest
is named. The constants are choices.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trainpace.explain.costs import Costs, Difference, Mask, identity
from trainpace.explain.evidence import Evidence, Finding
from trainpace.explain.excess import excess_of
from trainpace.model.causes import short_name
from trainpace.model.profile import Frame, Site
from trainpace.model.run import Floats

_MOST_CAUSES = 3
_LEAST_RECALL = 0.2
_NEARLY_BEST = 0.7
_GOOD_CALLER = 0.5  # of the best score, for changed code that leads to the cause
_MOSTLY = 0.6
_STANDS_OUT = 1.3  # times its share of the base's time, which its share of the extra must be
_AS_MEASURED = 0.75  # a function's excess over its gain; under this, much of the gain only moved
HELPERS = {"worker_time": "loader workers", "thread_time": "another thread"}
_BACKWARD = re.compile(r"torch/autograd/(graph|__init__)\.py|paddle/.*tensor_patch_methods\.py")
_WAITS = re.compile(
    r"(threading|queue|selectors|multiprocessing/\w+|concurrent/futures/\w+)\.py"
    r"|torch/utils/data/dataloader\.py|torch/distributed/(distributed_c10d|c10d_logger)\.py"
)
_SLEEPS = re.compile(r"\b(sleep|wait|poll|select|accept|recv\w*|read\w*)\(")


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A function, or one line of one."""

    frame: Frame  # its line with the most excess
    rows: Mask
    is_line: bool
    excess: float
    depth: float  # of its outermost call, on average over the excess
    score: float


def function_findings(evidence: Evidence, rank: int) -> list[Finding]:
    """Those of the thread that trains, and of the workers and threads beside it."""
    costs = evidence.costs("time", rank)
    findings = list(_findings(evidence, costs, rank)) if costs else []
    waits_for_helper = any(_WAITS.match(finding.cause.where or "") for finding in findings)
    # Unless the loop waits for a helper, that can hold no more of a change than the loop has left.
    held = sum(each.seconds for each in findings if not (each.is_wait or each.is_caller))
    room = math.inf if waits_for_helper or evidence.extra is None else evidence.extra - held
    for measure, process in HELPERS.items() if evidence.matters(room) else ():
        if not (costs := evidence.costs(measure, rank)):
            continue
        if not waits_for_helper:  # a thread that sleeps does so for as long as a step takes
            costs = costs.only(
                ~costs.where(lambda s: bool(s.stack and _SLEEPS.search(s.stack[-1].code)))
            )
        for finding in _findings(evidence, costs, rank):
            cause = replace(finding.cause, process=process)
            findings.append(
                replace(finding, cause=cause, seconds=min(finding.seconds, room), is_wait=False)
            )
    return findings


def _findings(evidence: Evidence, costs: Costs, rank: int) -> Iterator[Finding]:
    excess = excess_of(costs)
    for _ in range(_MOST_CAUSES):
        candidates = _candidates(evidence, costs, excess)
        if not candidates:
            return
        best = max(candidate.score for candidate in candidates)
        good = [each for each in candidates if each.score >= _NEARLY_BEST * best]
        chosen = max(good, key=lambda each: (each.depth, each.is_line))
        callers = [
            each
            for each in candidates
            if each.score >= _GOOD_CALLER * best
            and each.depth < chosen.depth
            and excess[each.rows & chosen.rows].sum() >= _MOSTLY * chosen.excess
        ]
        own = max((c for c in callers if c.is_line), key=lambda c: c.depth, default=None)
        named = own if own and not chosen.is_line else chosen
        if finding := _finding(evidence, costs, named, rank):
            is_wait = not named.is_line and _is_wait(costs, excess * named.rows)
            inside = f"mostly in {short_name(chosen.frame.function)}, {chosen.frame.where}"
            detail = inside if named is not chosen else _remark(costs, excess, named)
            yield replace(finding, cause=replace(finding.cause, detail=detail), is_wait=is_wait)
            caller = None if named.is_line or is_wait else _changed_caller(costs, chosen, callers)
            if caller and (via := _finding(evidence, costs, caller, rank)):
                detail = f"it leads to {short_name(chosen.frame.function)}"
                yield replace(via, cause=replace(via.cause, detail=detail), is_caller=True)
        excess = excess * ~(named.rows | chosen.rows)
        costs = costs.only(~(named.rows | chosen.rows))


def _candidates(evidence: Evidence, costs: Costs, excess: Floats) -> list[_Candidate]:
    """Every function, and every line that the user has changed, that holds much of the excess."""
    total, held = float(excess.sum()), defaultdict[tuple[str, ...], float](float)
    depths, lines = defaultdict[tuple[str, ...], float](float), defaultdict[Frame, float](float)
    for row in np.flatnonzero(excess).tolist():
        outermost: dict[tuple[str, ...], int] = {}
        for depth, frame in enumerate(costs.sites[row].stack):
            outermost.setdefault(identity(frame)[:2], depth)
            if evidence.is_changed(frame):
                outermost.setdefault(identity(frame), depth)
        for key, depth in outermost.items():
            held[key] += excess[row]
            depths[key] += excess[row] * depth
        for frame in set(costs.sites[row].stack):
            lines[frame] += excess[row]
    rows = _rows_of(costs.sites, [key for key in held if held[key] >= _LEAST_RECALL * total])
    head, candidates = costs.head.mean(axis=1), []
    for key, mask in rows.items():
        if evidence.matters(held[key]):
            frame = max((f for f in lines if identity(f)[: len(key)] == key), key=lines.__getitem__)
            score = held[key] / total * held[key] / head[mask].sum()
            level = round(depths[key] / held[key], 1)
            candidates.append(_Candidate(frame, mask, len(key) > 2, held[key], level, score))
    return [each for each in candidates if _stands_out(costs, each, total)]


def _rows_of(sites: list[Site], keys: list[tuple[str, ...]]) -> dict[tuple[str, ...], Mask]:
    rows = {key: np.zeros(len(sites), bool) for key in keys}
    for row, site in enumerate(sites):
        for line in map(identity, site.stack):
            for key in rows.keys() & {line, line[:2]}:
                rows[key][row] = True
    return rows


def _stands_out(costs: Costs, candidate: _Candidate, total: float) -> bool:
    """Where everything is slower alike, the loop holds all of the extra time and explains none."""
    base, function = costs.base.mean(axis=1), identity(candidate.frame)[:2]
    share = base[candidate.rows].sum() / (base.sum() or 1.0)
    if candidate.excess / total >= _STANDS_OUT * share:
        return True
    is_leaf = costs.where(
        lambda site: bool(site.stack) and identity(site.stack[-1])[:2] == function
    )
    return bool(share > _MOSTLY and costs.gains[is_leaf & candidate.rows].sum() >= _MOSTLY * total)


def _finding(evidence: Evidence, costs: Costs, candidate: _Candidate, rank: int) -> Finding | None:
    """None if it could be noise."""
    size = costs.difference(candidate.rows, evidence.luck)
    if candidate.excess < _AS_MEASURED * size.extra and size.low is not None and size.high:
        moved = size.extra - candidate.excess
        reach = np.hypot(size.high - size.extra, evidence.luck * moved)
        ends = float(candidate.excess - reach), float(candidate.excess + reach)
        size = Difference(size.base + moved, size.head, *ends)
    # What comes once in many steps varies too much between windows for an interval to show it.
    is_the_change = evidence.extra is not None and size.extra >= _MOSTLY * evidence.extra
    if not (size.is_shown or (is_the_change and size.base <= size.head / 4)):
        return None
    cause = evidence.cause("function", candidate.frame.function, candidate.frame, size, "s")
    return Finding(cause, size.extra, rank)


def _is_wait(costs: Costs, excess: Floats) -> bool:
    def waits(site: Site) -> bool:
        file = site.stack[-1].file if site.stack else ""
        return bool(_BACKWARD.match(file) or _WAITS.match(file))

    return bool(excess[costs.where(waits)].sum() >= _MOSTLY * excess.sum())


def _remark(costs: Costs, excess: Floats, candidate: _Candidate) -> str:
    """A library's function is easier to find from the user's line that calls it."""
    if _BACKWARD.match(candidate.frame.file):
        return "in the backward pass"
    callers: defaultdict[Frame | None, float] = defaultdict(float)
    for row in np.flatnonzero(candidate.rows * excess).tolist():
        own = (frame for frame in reversed(costs.sites[row].stack) if not frame.package)
        callers[next(own, None)] += excess[row]
    caller = max(callers, key=callers.__getitem__)
    is_plain = caller and candidate.frame.package and callers[caller] >= _MOSTLY * candidate.excess
    return f"called from {caller.where}" if caller and is_plain else ""


def _changed_caller(
    costs: Costs, chosen: _Candidate, callers: list[_Candidate]
) -> _Candidate | None:
    """Where the cause's own code is as it was, the nearest caller that is new or was edited."""
    known = {(frame.module, frame.function, frame.digest) for frame in costs.base_frames}
    seen = {(module, function) for module, function, _ in known}

    def is_edited(frame: Frame) -> bool:
        return (frame.module, frame.function, frame.digest) not in known

    if identity(chosen.frame)[:2] in seen and is_edited(chosen.frame):
        return None
    others = [c for c in callers if is_edited(c.frame) and c.frame.package != "python"]
    edited = [each for each in others if identity(each.frame)[:2] in seen]
    is_new = identity(chosen.frame)[:2] not in seen
    return max(edited if is_new else others, key=lambda each: each.depth, default=None)

"""A result with its causes, the largest first, and how much of its change they leave open."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trainpace.explain.evidence import Evidence, Finding
from trainpace.explain.flame import flame_nodes
from trainpace.explain.functions import HELPERS, function_findings
from trainpace.explain.lines import memory_causes
from trainpace.explain.operators import compile_findings, operator_findings
from trainpace.model.causes import Cause, Flame
from trainpace.model.comparison import Result

# These are choices.
_MOST_CAUSES = 6
_MOST_PACKAGES = 5
_ENOUGH = 0.6  # of a change; once other causes hold that, no place of waiting is named
_INSTRUMENTS = ("stacks", "operators", "memory")


def explain_speed(result: Result, evidence: Evidence) -> tuple[Result, list[Flame]]:
    """The causes of an improvement are those that would be named for its undoing."""
    is_faster = evidence.extra is not None and evidence.extra < 0
    findings = _ranked(evidence.reversed() if is_faster else evidence)
    causes = [finding.cause.reversed() if is_faster else finding.cause for finding in findings]
    unexplained = None
    if evidence.extra:
        unexplained = min(max(1 - _accounted(findings) / abs(evidence.extra), 0.0), 1.0)
    result = _with_causes(result, evidence, causes, unexplained)
    return result, _flames(result.case, evidence, findings)


def explain_memory(result: Result, evidence: Evidence) -> Result:
    extra = (result.head or 0.0) - (result.base or 0.0)
    causes = memory_causes(evidence, result) if extra > 0 else []
    held = sum(cause.extra for cause in causes)
    return _with_causes(result, evidence, causes, max(1 - held / extra, 0.0) if extra > 0 else None)


def _with_causes(
    result: Result, evidence: Evidence, causes: Sequence[Cause], unexplained: float | None
) -> Result:
    faults = evidence.faults
    notes = [f"profiling {name} failed: {faults[name]}" for name in _INSTRUMENTS if name in faults]
    packages = _packages(evidence, causes) if causes or unexplained else []
    return replace(
        result,
        why=(*causes, *packages),
        unexplained=unexplained,
        why_note=notes[0] if notes else None if causes else "no cause stands out",
    )


def _ranked(evidence: Evidence) -> list[Finding]:
    ranks = sorted({*evidence.head.ranks("time"), *evidence.head.ranks("operator_time")})
    findings = []
    for rank in ranks:
        operators = operator_findings(evidence, rank)
        # A device runs behind, so its time passes in whichever line waits for it.
        is_behind = evidence.head.is_asynchronous and bool(operators)
        for finding in function_findings(evidence, rank):
            findings.append(replace(finding, is_wait=finding.is_wait or is_behind))
        findings += [*operators, *compile_findings(evidence, rank)]
    findings = _across_ranks(findings, len(ranks))
    working = [finding for finding in findings if not finding.is_wait]
    if working and _accounted(working) >= _ENOUGH * (evidence.extra or 0.0):
        findings = working
    ranked = sorted(findings, key=lambda finding: (finding.is_wait, -_weight(finding, findings)))
    return ranked[:_MOST_CAUSES]


def _weight(finding: Finding, findings: Sequence[Finding]) -> float:
    """A caller follows the largest function. An operator's time is a part of some function's, and
    comes after a function that is nearly as large."""
    if finding.is_caller:
        functions = (f for f in findings if f.cause.kind == "function" and not f.is_caller)
        largest = max((f.seconds for f in functions), default=finding.seconds)
        return min(finding.seconds, largest * 0.999)
    return finding.seconds * (_ENOUGH if finding.cause.kind == "operator" else 1.0)


def _across_ranks(findings: Iterable[Finding], ranks: int) -> list[Finding]:
    """Each cause once, as on its worst rank, and with its ranks unless all of them have it."""
    alike: defaultdict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        cause = finding.cause
        line = cause.where if cause.changed else ""
        alike[cause.kind, cause.name.partition(" on ")[0], line or "", cause.process].append(
            finding
        )
    merged = []
    for group in alike.values():
        worst, numbers = max(group, key=lambda f: f.seconds), sorted({f.rank for f in group})
        which = f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}"
        parts = [worst.cause.process, which + ", …" * (len(numbers) > 8)]
        process = " of ".join(filter(None, parts[: 1 + (len(numbers) < ranks)]))
        merged.append(replace(worst, cause=replace(worst.cause, process=process)))
    return merged


def _accounted(findings: Iterable[Finding]) -> float:
    """Functions, operators and compilations are three views of the same seconds."""
    totals: defaultdict[str, float] = defaultdict(float)
    for finding in findings:
        if not (finding.is_caller or finding.is_wait):
            totals[finding.cause.kind] += finding.seconds
    return max(totals.values(), default=0.0)


def _packages(evidence: Evidence, causes: Sequence[Cause]) -> list[Cause]:
    """Those that the job imports and whose versions differ; first the ones that hold a cause."""
    old, new = (dict(profile.packages.values()) for profile in (evidence.base, evidence.head))
    holding = {cause.package.partition(" ")[0] for cause in causes}
    names = [name for name in sorted(old.keys() & new.keys()) if old[name] != new[name]]
    names.sort(key=lambda name: name not in holding)
    return [Cause("package", name, None, old[name], new[name]) for name in names[:_MOST_PACKAGES]]


def _flames(case: str, evidence: Evidence, findings: Sequence[Finding]) -> list[Flame]:
    """Of the rank with the first cause, and of its workers or threads if one lies there."""
    ranks = evidence.head.ranks("time")
    if not ranks:
        return []
    rank = findings[0].rank if findings else ranks[0]
    of_rank = [f"rank {rank}"] * (len(ranks) > 1)
    shown = {"": "time"} | {
        process: measure
        for measure, process in HELPERS.items()
        if any(finding.cause.process.startswith(process) for finding in findings)
    }
    return [
        Flame(case, " of ".join(filter(None, [process, *of_rank])), flame_nodes(costs))
        for process, measure in shown.items()
        if (costs := evidence.costs(measure, rank))
    ]

"""`check --confirm` and `--bisect`: measure a suspect again, beside its last good commit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from trainpace.history.annotate import AnnotationLog, Attribution
from trainpace.history.bisect import bisect
from trainpace.history.series import History
from trainpace.history.verdict import (
    CheckedSeries,
    UnjudgedCommits,
    breaks_limit,
    warned,
    with_context,
)
from trainpace.measure.revisions import compare_revisions
from trainpace.model.case import AS_EDITED
from trainpace.model.comparison import Report, Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import Acceptance
from trainpace.model.machine import Machine
from trainpace.model.metric import LOSS, SPEED_CHECKS, SPEEDS
from trainpace.model.options import Options
from trainpace.model.packages import DEPENDENCIES
from trainpace.model.units import format_change, short_commit

_NEW_NORMAL = (
    "a slower machine is a suspect every night: `trainpace accept` its level, "
    "or `trainpace exclude` its runs"
)
_CLEARED = "on the new machine, the code is within the tolerance of its last good commit"


def confirm_suspects(
    report: Report, history: History, night: Sequence[CheckedSeries], find_culprits: bool
) -> Report:
    """The report, with each suspect confirmed, cleared, or left as it was with the reason."""
    results = {_series_of(result): result for result in report.results}
    unjudged = {
        key: checked.unjudged
        for checked in night
        if checked.unjudged and results[key := _series_of(checked.result)].gate
    }
    results |= {key: _as_suspect(results[key], unjudged[key], history) for key in unjudged}
    # Suspects with the same two commits share a comparison, if they share a schedule too.
    comparisons: dict[tuple[str, str, bool], list[Result]] = defaultdict(list)
    for result in filter(_is_suspect, list(results.values())):
        if obstacle := _obstacle(result, history):
            results[_series_of(result)] = _not_measured(result, obstacle)
        else:
            ends = result.standing.last_good or "", result.standing.head_commit or ""
            comparisons[*ends, _is_speed(result.metric)].append(result)
    seconds, waiting, budget = 0.0, sum(map(len, comparisons.values())), history.options.budget
    measured: list[Report] = []
    for (good, head, is_speed), suspects in comparisons.items():
        if budget and seconds >= budget:
            why = "the budget was spent on other suspects; give a larger --budget"
            results |= {_series_of(s): _not_measured(s, why) for s in suspects}
            continue
        options = replace(
            _options_for(suspects, history.options),
            budget_spent=seconds,
            budget_share=len(suspects) / waiting if budget else 1.0,
            settle_all=True,  # the suspect need not be the first gate to fail
        )
        waiting -= len(suspects)
        if not is_speed:  # memory and loss are measured in whole launches, as the history's were
            options = replace(options, schedule="launches")
        options.progress.say(
            f"confirming {short_commit(head)} against {short_commit(good)}, its last good commit"
        )
        try:
            again = compare_revisions(good, head, options)
        except TrainpaceError as error:
            results |= {_series_of(s): _not_measured(s, str(error)) for s in suspects}
            continue
        seconds += again.seconds or 0
        measured.append(again)
        machines = _names_of(again.machine or Machine(), history)
        for suspect in suspects:
            key = _series_of(suspect)
            results[key] = _weighed(suspect, again, machines, new_machine=key in unjudged)
    if find_culprits:
        results = {key: _with_culprit(result, history.options) for key, result in results.items()}
    cleared = {key for key, result in results.items() if result.standing.confirmed is False}
    notes = [_NEW_NORMAL] if cleared - unjudged.keys() else []
    if levels := tuple(unjudged[key].level for key in unjudged if key in cleared):
        # Without a record of it, they would be measured again every night.
        log = AnnotationLog(history.options, Attribution(_CLEARED, "check --confirm"))
        log.write(Acceptance(*log.heading(), levels))
        notes.append(f"{_CLEARED}, so its level is accepted; `trainpace accept --list` shows it")
    return replace(
        report,
        results=tuple(results.values()),
        notes=(*report.notes, *notes),
        flames=tuple(flame for each in measured for flame in each.flames),
        profiling_seconds=sum(each.profiling_seconds or 0 for each in measured) or None,
        seconds=seconds if comparisons else None,
    )


def _series_of(result: Result) -> tuple[str, ...]:
    return result.case, result.metric, result.unit, result.standing.machine, result.standing.basis


def _is_speed(metric: str) -> bool:
    return metric in SPEEDS or metric in SPEED_CHECKS


def _is_suspect(result: Result) -> bool:
    doubted = result.verdict == "inconclusive" and bool(result.standing.first_bad)
    return result.gate and (result.verdict == "regression" or doubted)


def _as_suspect(result: Result, unjudged: UnjudgedCommits, history: History) -> Result:
    """Unjudged commits are measured even where nothing looks worse, if they can be."""
    if result.verdict == "inconclusive" and result.standing.last_good == unjudged.last_good:
        return result
    suspect = with_context(result, last_good=unjudged.last_good, first_bad=unjudged.first)
    if _obstacle(suspect, history):
        return result
    cause = "its first commits on this machine were compared with nothing"
    return replace(suspect, verdict="inconclusive", cause=cause)


def _obstacle(suspect: Result, history: History) -> str | None:
    """Why it cannot be measured again."""
    repo = history.project.repo
    good, head = suspect.standing.last_good, suspect.standing.head_commit
    if breaks_limit(suspect):
        return "a limit holds whatever the last good commit does"
    if suspect.case not in history.cases:
        return "the suite has no such case" if history.cases else "there is no suite"
    if repo is None:
        return "this is not a git repository"
    if not (good and head):
        return "its runs name no commit"
    for commit in (good, head):
        if not repo.commit(commit):
            return f"this repository lacks the commit {short_commit(commit)}{repo.shallow_hint()}"
    return None


def _not_measured(suspect: Result, why: str) -> Result:
    return warned(suspect, f"not measured again: {why}")


def _options_for(suspects: Sequence[Result], options: Options) -> Options:
    cases = tuple(dict.fromkeys(suspect.case for suspect in suspects))
    return replace(options, cases=cases, accept=(), strict=False)


def _names_of(here: Machine, history: History) -> list[str]:
    """What the history may call this machine: by its hardware, by any label, or not at all."""
    hardware = replace(here, label="").name
    stored = [environment.machine for environment in history.environments.values()]
    same = [machine.name for machine in stored if replace(machine, label="").name == hardware]
    present = {machine.name for machine in stored if machine.former_name}
    former = [m.name for m in stored if here.was(m) and m.name not in present]
    return [here.name, Machine().name, *same, *former]


def _weighed(suspect: Result, again: Report, machines: Sequence[str], new_machine: bool) -> Result:
    """Only a comparison that rules the regression out, on one of these machines, clears it."""
    measured = _counterpart(suspect, again)
    if measured is None or measured.verdict in ("failed", "new", "missing"):
        why = measured and (measured.cause or next(iter(measured.warnings), None))
        return _not_measured(suspect, why or f"the two commits did not both give {suspect.metric}")
    summary = f"side by side with {short_commit(suspect.standing.last_good)}, "
    summary += f"{measured.metric} is {format_change(measured.change)}"
    if measured.low is not None:
        summary += f" [{format_change(measured.low)}, {format_change(measured.high)}]"
    # Judged here by today's tolerance: the comparison took the last good commit's.
    tolerance, (least, worsening, most) = suspect.tolerance or 0, _worsening(measured)
    # On a new machine the history has no sound figures, so the comparison's stand.
    settled = _with_figures_of(measured, suspect) if new_machine else suspect
    from_zero = measured.verdict == "regression" and measured.change is None
    is_luck = measured.verdict == "inconclusive" and worsening > (measured.tolerance or 0)
    if from_zero or (least > 0 and worsening > tolerance and not is_luck):
        cause = f"confirmed: {summary}"
        if suspect.verdict == "regression" and suspect.cause:
            cause += f"; {suspect.cause}"
        settled = with_context(settled, confirmed=True, needs_confirming=False)
        causes = {name: getattr(measured, name) for name in ("why", "unexplained", "why_note")}
        return replace(settled, verdict="regression", cause=cause, **causes)
    if measured.verdict in ("inconclusive", "regression") or most > tolerance:
        why = measured.cause or "a larger --budget may settle it"
        return warned(suspect, f"not settled: {summary}; {why}")
    for result in again.results:
        if (result.case, result.metric) == (measured.case, DEPENDENCIES):
            return warned(suspect, f"not settled: {summary}, but without {result.cause}")
    if suspect.standing.machine not in machines:
        return warned(
            suspect,
            f"{summary}, but that was on {machines[0]}, not on {suspect.standing.machine}; "
            "if they are one machine, say so with --machine",
        )
    if suspect.metric == LOSS and not _at_the_same_loss(suspect, measured):
        return warned(suspect, f"not settled: {summary}, but at another point of training")
    code = "and the code is within the tolerance" if least > 0 else "not the code"
    cause = f"the machine or its environment changed, {code}: {summary}"
    settled = with_context(settled, confirmed=False, needs_confirming=False)
    return replace(settled, verdict="unchanged", cause=cause)


def _counterpart(suspect: Result, again: Report) -> Result | None:
    """The comparison's result that answers for the suspect, or that says why none does."""
    # Where the suite was edited in between, the history holds each commit's own version.
    results = [result for result in again.results if result.case == suspect.case + AS_EDITED]
    results = results or [result for result in again.results if result.case == suspect.case]
    wanted = [result for result in results if result.metric == suspect.metric]
    if _is_speed(suspect.metric):  # the comparison makes its own choice among them
        wanted = [r for r in results if r.speed or (r.gate and _is_speed(r.metric))]
        wanted.sort(key=lambda result: (not result.fails(), not result.speed))
    failed, new = ([r for r in results if r.verdict == verdict] for verdict in ("failed", "new"))
    return next(iter(failed + wanted + new), None)


def _worsening(result: Result) -> tuple[float, float, float]:
    """The estimate between its ends, positive for the worse. Zeros where there is no interval."""
    if result.worsening_ends is None or result.change is None:
        return 0, 0, 0
    least, most = result.worsening_ends
    return least, result.worsening, most


def _with_figures_of(measured: Result, suspect: Result) -> Result:
    if (measured.metric, measured.unit) != (suspect.metric, suspect.unit):
        return replace(suspect, base=None, change=None, low=None, high=None)
    figures = ("base", "head", "change", "low", "high")
    return replace(suspect, **{name: getattr(measured, name) for name in figures})


def _at_the_same_loss(suspect: Result, measured: Result) -> bool:
    """A launch that was stopped early says nothing of where a whole one's loss ends."""
    if suspect.base is None or suspect.head is None or measured.base is None:
        return False
    room = max(2 * abs(suspect.head - suspect.base), 0.1 * abs(suspect.base))
    return abs(measured.base - suspect.base) <= room


def _with_culprit(result: Result, options: Options) -> Result:
    context = result.standing
    if not (context.confirmed and context.last_good):
        return result
    reason = ""
    # A step is known to lie before its first bad point. A drift is wherever it has got to.
    for bad in dict.fromkeys(filter(None, (context.first_bad, context.head_commit))):
        try:
            chosen = replace(_options_for([result], options), explain=False)
            answer = bisect(context.last_good, bad, chosen, result.metric)
        except TrainpaceError as error:
            reason = str(error)
            continue
        if answer.commit:
            return with_context(result, culprit=answer.commit)
        reason = answer.reason
        if any(trial.outcome == "bad" for trial in answer.trials):
            break
    return warned(result, f"no commit is named: {reason}")

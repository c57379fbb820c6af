"""`check --confirm` and `--bisect`: measure a suspect again, beside its last good commit.

Here the suspects are chosen. remeasuring.py launches them, and weighing.py reads the outcome.
"""

from collections.abc import Sequence
from dataclasses import replace

from trainpace.history.annotate import AnnotationLog, Attribution
from trainpace.history.remeasuring import Finding, remeasure
from trainpace.history.series import History
from trainpace.history.verdict import (
    CheckedSeries,
    UnjudgedCommits,
    breaks_limit,
    warned,
    with_context,
)
from trainpace.history.weighing import not_measured, weighed
from trainpace.model.comparison import Report, Result
from trainpace.model.history import Acceptance
from trainpace.model.units import short_commit

_NEW_NORMAL = (
    "a slower machine is a suspect every night: `trainpace accept` its level, "
    "or `trainpace exclude` its runs"
)
_CLEARED = "on the new machine, the code is within the tolerance of its last good commit"


def confirm_suspects(
    report: Report,
    history: History,
    night: Sequence[CheckedSeries],
    find_culprits: bool,
    time_limit: float | None = None,
    image: str | None = None,
) -> Report:
    """The report, with each suspect confirmed, cleared, or left as it was with the reason."""
    results = {_series_of(result): result for result in report.results}
    unjudged = {
        key: checked.unjudged
        for checked in night
        if checked.unjudged and results[key := _series_of(checked.result)].gate
    }
    results |= {key: _as_suspect(results[key], unjudged[key], history) for key in unjudged}
    suspects: dict[str, Result] = {}
    for key, result in list(results.items()):
        if _is_suspect(result) and (obstacle := _obstacle(result, history)):
            results[key] = not_measured(result, obstacle)
        elif _is_suspect(result):
            suspects[key] = result
    done = remeasure(suspects, find_culprits, history.options, time_limit, image)
    answers = {(key, each.is_search): each for each in done.findings for key in each.suspects}
    unreached = Finding((), reason=done.cut_short)
    for key, suspect in suspects.items():
        comparison = answers.get((key, False), unreached)
        if comparison.report is None:
            results[key] = not_measured(suspect, comparison.reason)
            continue
        results[key] = weighed(suspect, comparison.report, history, new_machine=key in unjudged)
        if find_culprits and results[key].standing.confirmed:
            results[key] = _with_culprit(results[key], answers.get((key, True), unreached))
    measured = [each.report for each in done.findings if each.report]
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
        notes=(*report.notes, *notes, *done.notes),
        flames=tuple(flame for each in measured for flame in each.flames),
        profiling_seconds=sum(each.profiling_seconds or 0 for each in measured) or None,
        seconds=sum(each.seconds or 0.0 for each in measured) if suspects else None,
        usage=done.usage,
    )


def _series_of(result: Result) -> str:
    standing = result.standing
    return repr((result.case, result.metric, result.unit, standing.machine, standing.basis))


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


def _with_culprit(result: Result, search: Finding) -> Result:
    if search.culprit:
        return with_context(result, culprit=search.culprit)
    return warned(result, f"no commit is named: {search.reason}")

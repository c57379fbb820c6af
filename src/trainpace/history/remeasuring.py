"""The launches of `check --confirm` and `--bisect`, here or on one cloud cluster.

They need the suspects and their commits, and no history. confirmation.py chooses the suspects.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from trainpace.history.bisect import bisect
from trainpace.history.weighing import confirms, is_speed
from trainpace.measure.plan import RevisionsPlan, plan_comparison
from trainpace.measure.revisions import compare_revisions
from trainpace.model.comparison import Report, Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Usage
from trainpace.model.options import Options
from trainpace.model.units import short_commit
from trainpace.repo.git import Repo
from trainpace.suite.load import Suite

Suspects = Mapping[str, Result]  # by any key that tells them apart


@dataclass(frozen=True)
class Finding:
    """What one comparison, or one search, found of some suspects."""

    suspects: tuple[str, ...]  # their keys
    is_search: bool = False
    report: Report | None = None  # of a comparison
    culprit: str | None = None  # of a search
    reason: str = ""  # why there is neither


@dataclass(frozen=True)
class Remeasured:
    """All the findings. A cluster that ends early leaves some suspects without one."""

    findings: Sequence[Finding]
    usage: Usage | None = None
    notes: Sequence[str] = ()
    cut_short: str = ""  # why, in one line


def remeasure(
    suspects: Suspects,
    find_culprits: bool,
    options: Options,
    time_limit: float | None,
    image: str | None,
) -> Remeasured:
    """A cluster, if the options name one, comes up only if there is something to launch on it."""
    if options.cluster is None:
        return Remeasured(list(findings(suspects, find_culprits, options)))
    from trainpace.cloud.payload import RemoteCall  # they need an extra
    from trainpace.cloud.remote_run import work_on_cluster

    plans, refused = _plans(suspects, options)
    if not plans:
        return Remeasured(refused)
    unfit = {key for finding in refused for key in finding.suspects}
    suspects = {key: suspect for key, suspect in suspects.items() if key not in unfit}
    project = plans[0].project
    commits = [commit for plan in plans for commit in plan.commits.values()]
    commits += _searchable(project.require_repo(), suspects) if find_culprits else []
    suite = Suite(
        tuple(case for plan in plans for case in plan.head.cases.values()),
        link=tuple(dict.fromkeys(path for plan in plans for path in plan.suite.link)),
    )
    arguments = {"suspects": suspects, "find_culprits": find_culprits}
    options = _options_for(suspects, options)
    call = RemoteCall[Finding](findings, arguments, options, project, suite, more_commits=commits)
    work = work_on_cluster(call, time_limit, image)
    error = str(work.error or "")
    notes = [*work.notes, error] if "\n" in error else work.notes
    return Remeasured([*refused, *work.parts], work.usage, notes, error.partition("\n")[0])


def findings(suspects: Suspects, find_culprits: bool, options: Options) -> Iterator[Finding]:
    """Every comparison comes before any search, since the verdict rests on those."""
    confirmed: dict[str, Result] = {}
    seconds, waiting = 0.0, len(suspects)
    for good, head, group in _comparisons(suspects):
        if options.budget and seconds >= options.budget:
            why = "the budget was spent on other suspects; give a larger --budget"
            yield Finding(tuple(group), reason=why)
            continue
        chosen = replace(
            _options_for(group, options),
            budget_spent=seconds,
            budget_share=len(group) / waiting if options.budget else 1.0,
            settle_all=True,  # the suspect need not be the first gate to fail
        )
        waiting -= len(group)
        # Memory and loss are measured in whole launches, as the history's were.
        if not any(is_speed(suspect.metric) for suspect in group.values()):
            chosen = replace(chosen, schedule="launches")
        options.progress.say(
            f"confirming {short_commit(head)} against {short_commit(good)}, its last good commit"
        )
        try:
            again = compare_revisions(good, head, chosen)
        except TrainpaceError as error:
            yield Finding(tuple(group), reason=str(error))
            continue
        seconds += again.seconds or 0
        confirmed |= {key: suspect for key, suspect in group.items() if confirms(again, suspect)}
        yield Finding(tuple(group), report=again)
    for key, suspect in confirmed.items() if find_culprits else ():
        yield _search(key, suspect, options)


def _comparisons(suspects: Suspects) -> list[tuple[str, str, Suspects]]:
    """Suspects with the same two commits share a comparison, if they share a schedule too."""
    groups: dict[tuple[str, str, bool], dict[str, Result]] = defaultdict(dict)
    for key, suspect in suspects.items():
        ends = suspect.standing.last_good or "", suspect.standing.head_commit or ""
        groups[*ends, is_speed(suspect.metric)][key] = suspect
    return [(good, head, group) for (good, head, _), group in groups.items()]


def _options_for(suspects: Suspects, options: Options) -> Options:
    cases = tuple(dict.fromkeys(suspect.case for suspect in suspects.values()))
    return replace(options, cases=cases, accept=(), strict=False)


def _bad_ends(suspect: Result) -> list[str]:
    """A step is known to lie before its first bad point. A drift is wherever it has got to."""
    ends = suspect.standing.first_bad, suspect.standing.head_commit
    return list(dict.fromkeys(filter(None, ends)))


def _search(key: str, suspect: Result, options: Options) -> Finding:
    chosen, reason = replace(_options_for({key: suspect}, options), explain=False), ""
    for bad in _bad_ends(suspect):
        try:
            answer = bisect(suspect.standing.last_good or "", bad, chosen, suspect.metric)
        except TrainpaceError as error:
            reason = str(error)
            continue
        if answer.commit:
            return Finding((key,), is_search=True, culprit=answer.commit)
        reason = answer.reason
        if any(trial.outcome == "bad" for trial in answer.trials):
            break
    return Finding((key,), is_search=True, reason=reason)


def _plans(suspects: Suspects, options: Options) -> tuple[list[RevisionsPlan], list[Finding]]:
    """The comparisons that can be made, and why the others cannot. Here that is free to learn."""
    plans, refused = [], []
    for good, head, group in _comparisons(suspects):
        try:
            plans.append(plan_comparison(good, head, _options_for(group, options)))
        except TrainpaceError as error:
            refused.append(Finding(tuple(group), reason=str(error)))
    return plans, refused


def _searchable(repo: Repo, suspects: Suspects) -> list[str]:
    """The commits between each search's ends, on merged branches too, and the parents of those."""
    ranges = {f"{s.standing.last_good}..{bad}" for s in suspects.values() for bad in _bad_ends(s)}
    listed = (repo.ask("rev-list", "--boundary", ends, "--") or "" for ends in sorted(ranges))
    return [commit.removeprefix("-") for commits in listed for commit in commits.split()]

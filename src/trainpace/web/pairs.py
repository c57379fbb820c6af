"""Two stored commits, side by side.

What `compare` measured is shown from its stored report. Their other runs are judged as unpaired.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainpace.model.case import AS_EDITED
from trainpace.model.comparison import Report, Side, make_report
from trainpace.model.history import ListedRun
from trainpace.model.round import StoredReport
from trainpace.model.units import short_commit
from trainpace.web.commits import Commit
from trainpace.web.reports import Reports, narrowed
from trainpace.web.state import DashboardState
from trainpace.web.unpaired import NOT_SIDE_BY_SIDE, Match, judge_matches, samples


@dataclass(frozen=True)
class CommitComparison:
    """A report on some cases: one that `compare` gave, or one that was made from stored runs."""

    report: Report
    measured: StoredReport | None  # that it is all or part of
    histories: dict[str, str]  # by the name of a case in the report, the id of its first series


def compare_commits(
    state: DashboardState, reports: Reports, base: Commit, head: Commit
) -> list[CommitComparison]:
    """For each case its newest report in this direction, and one comparison of the other cases.

    A case is compared only with itself on the same machine.
    """
    comparisons = []
    reported: set[tuple[str, str]] = set()  # cases, by today's names, with their machines
    for stored in reports.between(base, head):
        keys = {r.case: reports.series_key(stored, r) for r in stored.report.results}
        if results := [r for r in reports.standing(stored) if keys[r.case] not in reported]:
            cases = {result.case: keys[result.case] for result in results}
            report = narrowed(stored.report, results)
            comparisons.append(CommitComparison(report, stored, histories(state, cases)))
            # A report leaves out an edited version of a case that says the same as the original.
            for case, machine in cases.values():
                reported |= {(case, machine), (case + AS_EDITED, machine)}

    sides: dict[tuple[str, str], tuple[list[ListedRun], ...]] = defaultdict(lambda: ([], []))
    for run in state.runs.at_commits([*base.spellings, *head.spellings]) if state.runs else ():
        if state.options.selects(run.case) and not run.dirty:
            sides[run.case, run.machine][run.commit in head.spellings].append(run)
    matches = [Match(*key, *map(samples, sides[key])) for key in sorted(sides.keys() - reported)]
    # What `compare -k` left out of a pull request's runs is not missing from it.
    needed = any if (base.mainline and head.mainline) or not comparisons else all
    if matches := [match for match in matches if needed((match.base, match.head))]:
        comparisons.append(_unpaired_comparison(state, matches, base, head))
    return comparisons


def usual_bases(state: DashboardState, reports: Reports) -> dict[Commit, Commit]:
    """For a head alone: the commit before it; or off the main line, its last comparison's base."""
    oldest_first = reversed(list(reports.pairs))
    measured = {head: base for base, head in oldest_first if base != head and not head.mainline}
    return state.commits.before | measured


def histories(state: DashboardState, cases: dict[str, tuple[str, str]]) -> dict[str, str]:
    """From each title's case and machine to the id of their first series, if they have one."""
    return {title: state.cases[key][0].id for title, key in cases.items() if key in state.cases}


def _unpaired_comparison(
    state: DashboardState, matches: Sequence[Match], base: Commit, head: Commit
) -> CommitComparison:
    several_machines = len({match.machine for match in matches}) > 1
    titles = [match.case + f" on {match.machine}" * several_machines for match in matches]
    results = [
        replace(result, case=title)
        for its_results, title in zip(judge_matches(state, matches), titles, strict=True)
        for result in its_results
    ]
    notes = [NOT_SIDE_BY_SIDE]
    if not any(match.base and match.head for match in matches):
        notes = ["no case ran at both commits on one machine, and machines are never compared"]
    sides = [Side(short_commit(commit.name), commit.name) for commit in (base, head)]
    cases = {title: (m.case, m.machine) for m, title in zip(matches, titles, strict=True)}
    return CommitComparison(make_report(results, sides, notes=notes), None, histories(state, cases))

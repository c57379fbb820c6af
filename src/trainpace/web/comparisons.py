"""Two stored commits, or rival cases, side by side.

What `compare` measured is shown from its stored report. Any other runs go through the same judge
as unpaired samples, as saved logs do.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from trainpace.history.series import environment_differences
from trainpace.model.case import AS_EDITED, case_name
from trainpace.model.comparison import Report, Result, Side, make_report
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import Environment, ListedRun, basis_words
from trainpace.model.metric import STEP_TIME
from trainpace.model.round import Round, StoredReport
from trainpace.model.run import Basis, Run
from trainpace.model.units import short_commit
from trainpace.stats.gates import facts_of, unlisted_case
from trainpace.stats.interval import FALSE_ALARM_RATE
from trainpace.stats.judge import Policy, judge
from trainpace.stats.samples import Pair
from trainpace.store.queries import Queries
from trainpace.store.rows import StoredRun
from trainpace.web.state import Commit, DashboardState, matrix_of, natural_key

NOT_SIDE_BY_SIDE = (
    "these runs were not measured side by side, or no report of that is stored, so they also "
    "differ by whatever happened to the machine in between; they are judged under today's suite"
)
# Stored reports that are looked through, the newest first, for a list of pairs or for rivals.
_MAX_REPORTS = 1000
# Runs of each rival that are looked through: as many as the longest comparison leaves.
_MAX_RIVAL_RUNS = 1000
_SIZE_AXES = ("nodes", "devices")  # these make a scaling curve, and no rivals


@dataclass(frozen=True)
class CommitComparison:
    """A report on some cases: one that `compare` gave, or one that was made from stored runs."""

    report: Report
    measured: datetime | None  # when `compare` gave it
    histories: dict[str, str]  # by the name of a case in the report, the id of its first series


@dataclass(frozen=True)
class _Match:
    """The launches of a base and of a head on one machine, oldest first."""

    case: str  # the head's
    machine: str
    base: Sequence[ListedRun]
    head: Sequence[ListedRun]


def compare_commits(state: DashboardState, base: Commit, head: Commit) -> list[CommitComparison]:
    """For each case its newest report in this direction, and one comparison of the other cases.

    A case is compared only with itself on the same machine.
    """
    runs = state.runs
    if runs is None:
        return []
    comparisons = []
    reported: set[tuple[str, str]] = set()  # cases, by today's names, with their machines
    for stored in runs.reports_of_commits(base.spellings, head.spellings):
        machine, name = _machine_of(stored), runs.annotations.name
        results = [
            r for r in _shown(state, runs, stored) if (name(r.case), machine) not in reported
        ]
        if results:
            report = replace(stored.report, results=tuple(results))
            cases = {result.case: (name(result.case), machine) for result in results}
            comparisons.append(CommitComparison(report, stored.time, _histories(state, cases)))
        # A report leaves out an edited version of a case that says the same as the original.
        reported.update((name(r.case) + end, machine) for r in results for end in ("", AS_EDITED))

    sides: dict[tuple[str, str], tuple[list[ListedRun], ...]] = defaultdict(lambda: ([], []))
    for run in runs.at_commits([*base.spellings, *head.spellings]):
        if state.options.selects(run.case) and not run.dirty:
            sides[run.case, run.machine][run.commit in head.spellings].append(run)
    matches = [_Match(*key, *map(_samples, sides[key])) for key in sorted(sides.keys() - reported)]
    # What `compare -k` left out of a pull request's runs is not missing from it.
    needed = any if (base.mainline and head.mainline) or not comparisons else all
    if matches := [match for match in matches if needed((match.base, match.head))]:
        comparisons.append(_unpaired_comparison(state, runs, matches, base, head))
    return comparisons


def measured_pairs(state: DashboardState, count: int) -> list[tuple[Commit, Commit]]:
    """The base and the head of the newest comparisons that have a report to show."""
    pairs: dict[tuple[Commit, Commit], None] = {}
    if runs := state.runs:
        for stored in itertools.islice(runs.reports_of_commits(), _MAX_REPORTS):
            base, head = (state.commits.by_name.get(s.commit or "") for s in stored.report.sides)
            if base and head and base != head and _shown(state, runs, stored):
                pairs[base, head] = None
            if len(pairs) == count:
                break
    return list(pairs)


def was_measured(state: DashboardState, base: Commit, head: Commit) -> bool:
    """Whether there is a report to show in this direction."""
    runs = state.runs
    return runs is not None and any(
        _shown(state, runs, stored)
        for stored in runs.reports_of_commits(base.spellings, head.spellings)
    )


def _machine_of(stored: StoredReport) -> str:
    return stored.report.machine.name if stored.report.machine else ""


def _shown(state: DashboardState, runs: Queries, stored: StoredReport) -> list[Result]:
    """A report's results, but those that -k or --machine hide or that rest on an excluded run."""
    if state.options.machine not in ("", _machine_of(stored)):
        return []
    name, excluded = runs.annotations.name, runs.excluded_from_reports.get(stored.uid, set())
    return [
        replace(result, log=None)  # a path of the machine that measured
        for result in stored.report.results
        if state.options.selects(name(result.case))
        and excluded.isdisjoint({name(result.case), name(result.against or result.case)})
    ]


def _samples(side: Iterable[ListedRun]) -> list[ListedRun]:
    """The ordinary launches, since turns are steadied; and the main line's, if it has any."""
    launches = [run for run in side if not (run.excluded or run.derived or run.turns or run.ran_on)]
    return [run for run in launches if run.mainline] or launches


def _unpaired_comparison(
    state: DashboardState, runs: Queries, matches: Sequence[_Match], base: Commit, head: Commit
) -> CommitComparison:
    policy = Policy(FALSE_ALARM_RATE / len(matches), state.options.tolerance)
    whole = _read_runs(runs, matches)
    several_machines = len({match.machine for match in matches}) > 1
    titles = [match.case + f" on {match.machine}" * several_machines for match in matches]
    results = [
        replace(result, case=title)
        for match, title in zip(matches, titles, strict=True)
        for result in _judge_unpaired(state, match, whole, policy)
    ]
    notes = [NOT_SIDE_BY_SIDE]
    if not any(match.base and match.head for match in matches):
        notes = ["no case ran at both commits on one machine, and machines are never compared"]
    sides = [Side(short_commit(commit.name), commit.name) for commit in (base, head)]
    cases = {title: (m.case, m.machine) for m, title in zip(matches, titles, strict=True)}
    return CommitComparison(
        make_report(results, sides, notes=notes), None, _histories(state, cases)
    )


def _histories(state: DashboardState, cases: dict[str, tuple[str, str]]) -> dict[str, str]:
    return {title: state.cases[key][0].id for title, key in cases.items() if key in state.cases}


def _read_runs(runs: Queries, matches: Iterable[_Match]) -> dict[str, StoredRun]:
    ids = (run.id for match in matches for run in (*match.base, *match.head))
    return {stored.uid: stored for stored in runs.whole(ids)}


def _judge_unpaired(
    state: DashboardState, match: _Match, whole: Mapping[str, StoredRun], policy: Policy
) -> list[Result]:
    base, head = ([whole[run.uid].run for run in side] for side in (match.base, match.head))
    base, head, restarted = _on_one_basis(base, head)
    case = state.history.cases.get(match.case) or unlisted_case(match.case, facts_of(base + head))
    try:
        assessments = judge(Pair(case), [Round.unpaired(base, head)], policy)
        results = [replace(assessment.result, log=None) for assessment in assessments]
    except TrainpaceError as error:  # such as units that cannot be converted
        results = [Result(match.case, STEP_TIME, "inconclusive", cause=str(error))]
    results = list(_with_restarts(results, restarted))
    if results and base and head and not policy.rival:  # rivals are meant to differ in software
        old, new = (
            Environment(each.context.machine, each.context.software, each.run.packages or {})
            for each in (whole[side[-1].uid] for side in (match.base, match.head))
        )
        if changed := environment_differences(old, new, state.history.project.package):
            warning = f"the environment changed too: {', '.join(changed)}"
            results[0] = replace(results[0], warnings=(*results[0].warnings, warning))
    return results


def _on_one_basis(
    base: Sequence[Run], head: Sequence[Run]
) -> tuple[list[Run], list[Run], dict[str, Basis]]:
    """The runs with only the series that have the basis of the head's newest.

    Also gives that basis, for each metric of which the base has then no series left.
    """
    finished = [run for run in (*base, *head) if run.status == "ok"]
    bases = {name: series.basis for run in finished for name, series in run.metrics.items()}

    def kept(run: Run) -> Run:
        same = {name: s for name, s in run.metrics.items() if bases.get(name, s.basis) == s.basis}
        return run if len(same) == len(run.metrics) else replace(run, metrics=same)

    kept_base = list(map(kept, base))
    lost = facts_of(base).keys() - facts_of(kept_base).keys()
    return kept_base, list(map(kept, head)), {name: bases[name] for name in lost}


def _with_restarts(results: Sequence[Result], restarted: Mapping[str, Basis]) -> Iterator[Result]:
    """A metric that starts anew has one result, which says why."""
    new = {result.metric for result in results if result.verdict == "new"} & restarted.keys()
    for result in results:
        if result.metric not in new:
            yield result
        elif result.verdict == "new":
            words = basis_words(restarted[result.metric])
            yield replace(result, cause=f"the head's values are {words}, and the base's are not")


@dataclass(frozen=True)
class Rivalry:
    """One base with its rivals, on one machine, at the newest commit that ran both of a pair."""

    base: str
    machine: str
    commit: str | None
    dirty: bool
    side_by_side: bool  # the results are those that `compare --by` gave
    time: datetime
    report: Report


def rival_axes(state: DashboardState) -> dict[str, list[list[str]]]:
    """For each axis, the groups of cases that differ on it alone.

    The first of a group is the base: the suite's first value, where the suite has the case.
    """
    places = {name: place for place, name in enumerate(state.history.cases)}
    cases = sorted(state.case_names, key=lambda c: (places.get(c, len(places)), natural_key(c)))
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        benchmark, params = matrix_of(case)
        for axis in params.keys() - set(_SIZE_AXES):
            groups[axis][case_name(benchmark, {**params, axis: ""})].append(case)
    axes = sorted(groups, key=lambda axis: (axis != "framework", axis))
    rivals = {axis: [group for group in groups[axis].values() if len(group) > 1] for axis in axes}
    return {axis: rivals[axis] for axis in axes if rivals[axis]}


def rivalries(state: DashboardState, axis: str, groups: Sequence[Sequence[str]]) -> list[Rivalry]:
    runs = state.runs
    if runs is None:
        return []
    matches: list[_Match] = []
    for base, *heads in groups:
        base_runs = runs.newest([base], _MAX_RIVAL_RUNS)
        for head in heads:
            matches += _newest_matches(base_runs, runs.newest([head], _MAX_RIVAL_RUNS))
    reported, whole = _reported_rivals(state, runs, axis), _read_runs(runs, matches)
    policy = Policy(FALSE_ALARM_RATE / max(len(matches), 1), state.options.tolerance, rival=True)
    results: dict[tuple[str, str, str | None, bool, bool], list[Result]] = defaultdict(list)
    times = {}
    for match in matches:
        base, last = match.base[0].case, match.head[-1]
        stored = reported.get((base, match.case, *_code_of(last)))
        key = (base, match.machine, last.commit, last.dirty, bool(stored))
        results[key] += (
            replace(result, case=match.case, against=base)
            for result in stored or _judge_unpaired(state, match, whole, policy)
        )
        times[key] = last.time
    return [Rivalry(*key, times[key], Report(tuple(results[key]), by=axis)) for key in results]


def _code_of(run: ListedRun) -> tuple[object, ...]:
    """Where it ran and what. Runs with no commit are taken for one code if they are of one day."""
    return run.machine, run.commit or run.time.date(), run.dirty


def _newest_matches(base: Sequence[ListedRun], head: Sequence[ListedRun]) -> Iterator[_Match]:
    """One for each machine, from runs that come newest first."""
    by_code: dict[tuple[object, ...], tuple[list[ListedRun], ...]] = defaultdict(lambda: ([], []))
    for side, side_runs in ((1, head), (0, base)):  # so the codes are in the head's order
        for run in side_runs:
            by_code[_code_of(run)][side].append(run)
    machines = set()
    for sides in by_code.values():
        bases, heads = (_samples(reversed(side)) for side in sides)
        if bases and heads and heads[0].machine not in machines:
            machines.add(heads[0].machine)
            yield _Match(heads[0].case, heads[0].machine, bases, heads)


def _reported_rivals(
    state: DashboardState, runs: Queries, axis: str
) -> dict[tuple[object, ...], list[Result]]:
    """The results of the newest report on each pair, by its base, its head and their code."""
    reported: dict[tuple[object, ...], list[Result]] = {}
    name = runs.annotations.name
    for stored in itertools.islice(runs.reports_by_axis(axis), _MAX_REPORTS):
        side = next(iter(stored.report.sides), Side(""))
        code = _machine_of(stored), side.commit or stored.time.date(), side.dirty
        by_pair: dict[tuple[object, ...], list[Result]] = defaultdict(list)
        for result in _shown(state, runs, stored):
            by_pair[name(result.against or ""), name(result.case), *code].append(result)
        reported = by_pair | reported
    return reported

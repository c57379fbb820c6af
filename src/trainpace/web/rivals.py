"""Cases that differ on one axis, at the main line's newest commit that ran both of a pair."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import NamedTuple

from trainpace.model.case import case_name
from trainpace.model.comparison import Report, Result, Side
from trainpace.model.history import ListedRun
from trainpace.web.reports import Reports, machine_of
from trainpace.web.state import DashboardState, matrix_of, natural_key
from trainpace.web.unpaired import Match, judge_matches, samples

_SIZE_AXES = ("nodes", "devices")  # these make a scaling curve, and no rivals


class _Code(NamedTuple):
    """What ran, and where. Runs with no commit are taken for one code if they are of one day."""

    machine: str
    version: str | date
    dirty: bool


class _Reported(NamedTuple):
    """What `compare --by` said of one pair."""

    uid: str
    time: datetime
    results: list[Result]


class _Pairing(NamedTuple):
    """A base and one rival, at one code."""

    base: str
    code: _Code
    match: Match
    reported: _Reported | None
    on_main: bool

    @property
    def time(self) -> datetime:
        return self.reported.time if self.reported else self.match.head[-1].time


@dataclass(frozen=True)
class Rivalry:
    """One base with its rivals, on one machine and at one commit."""

    machine: str
    commit: str | None
    dirty: bool
    on_main: bool
    measured: str | None  # the uid of the report, if the results are those of `compare --by`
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


def rivalries(
    state: DashboardState, reports: Reports, axis: str, groups: Sequence[Sequence[str]]
) -> list[Rivalry]:
    reported, chosen = _reported(state, reports, axis), list[_Pairing]()
    for base, *heads in groups:
        base_runs = _runs_by_code(state, base)
        for head in heads:
            by_machine: dict[str, list[_Pairing]] = defaultdict(list)
            for pairing in _pairings(state, base, head, base_runs, reported[base, head]):
                by_machine[pairing.code.machine].append(pairing)
            chosen += (_newest(state, pairings) for pairings in by_machine.values())
    judged = iter(judge_matches(state, [p.match for p in chosen if not p.reported], rival=True))
    together: dict[object, Rivalry] = {}
    for pairing in chosen:
        machine, version, dirty = pairing.code
        uid, _, results = pairing.reported or (None, None, next(judged))
        commit = version if isinstance(version, str) else None
        key = pairing.base, pairing.code, uid
        earlier = together[key].report.results if key in together else ()
        named = (replace(r, case=pairing.match.case, against=pairing.base) for r in results)
        report = Report((*earlier, *named), by=axis)
        together[key] = Rivalry(machine, commit, dirty, pairing.on_main, uid, pairing.time, report)
    return list(together.values())


def _code(state: DashboardState, machine: str, of: ListedRun | Side, time: datetime) -> _Code:
    commit = state.commits.by_name.get(of.commit or "")
    return _Code(machine, commit.name if commit else of.commit or time.date(), of.dirty)


def _runs_by_code(state: DashboardState, case: str) -> dict[_Code, list[ListedRun]]:
    """In the order of their first runs."""
    by_code = defaultdict(list)
    for run in state.runs.of_case(case) if state.runs else ():
        by_code[_code(state, run.machine, run, run.time)].append(run)
    return by_code


def _pairings(
    state: DashboardState,
    base: str,
    head: str,
    base_runs: Mapping[_Code, list[ListedRun]],
    reported: Mapping[_Code, _Reported],
) -> Iterator[_Pairing]:
    for code, head_runs in _runs_by_code(state, head).items():
        match = Match(head, code.machine, samples(base_runs.get(code, ())), samples(head_runs))
        on_main = all(side and side[0].mainline for side in (match.base, match.head))
        if code in reported:  # a comparison's runs are in no history, whatever its commit
            is_commit = isinstance(code.version, str) and not code.dirty
            on_main |= is_commit and state.history.order.is_on_main(str(code.version))
        if code in reported or (match.base and match.head):
            yield _Pairing(base, code, match, reported.get(code), on_main)


def _newest(state: DashboardState, pairings: Sequence[_Pairing]) -> _Pairing:
    """By git, among the main line's. If it has none, the one that was run last."""
    if on_main := [pairing for pairing in pairings if pairing.on_main]:
        versions = [str(pairing.code.version) for pairing in on_main]
        return on_main[state.history.order.arrange(versions)[-1]]
    return max(pairings, key=lambda pairing: pairing.time)


def _reported(
    state: DashboardState, reports: Reports, axis: str
) -> dict[tuple[str, str], dict[_Code, _Reported]]:
    """The newest report on each pair of a base and a head, at each code."""
    reported: dict[tuple[str, str], dict[_Code, _Reported]] = defaultdict(dict)
    for stored in reports.of_axis(axis):
        side = next(iter(stored.report.sides), Side(""))
        for result in reports.standing(stored):
            code = _code(state, machine_of(stored, result.case), side, stored.time)
            of_pair = reported[reports.name(result.against or ""), reports.name(result.case)]
            newest = of_pair.setdefault(code, _Reported(stored.uid, stored.time, []))
            if newest.uid == stored.uid:
                newest.results.append(result)
    return reported

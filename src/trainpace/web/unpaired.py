"""Stored runs that were not measured side by side, through the judge of `compare --log`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from trainpace.history.series import environment_differences
from trainpace.model.comparison import Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import Environment, ListedRun, basis_words
from trainpace.model.metric import STEP_TIME
from trainpace.model.round import Round
from trainpace.model.run import Basis, Run
from trainpace.stats.gates import facts_of, unlisted_case
from trainpace.stats.interval import FALSE_ALARM_RATE
from trainpace.stats.judge import Policy, judge
from trainpace.stats.samples import Pair
from trainpace.store.rows import StoredRun
from trainpace.web.state import DashboardState

NOT_SIDE_BY_SIDE = (
    "these runs were not measured side by side, or no report of that is stored, so they also "
    "differ by whatever happened to the machine in between; they are judged under today's suite"
)


@dataclass(frozen=True)
class Match:
    """The launches of a base and of a head on one machine, oldest first."""

    case: str  # the head's
    machine: str
    base: Sequence[ListedRun]
    head: Sequence[ListedRun]


def samples(side: Iterable[ListedRun]) -> list[ListedRun]:
    """The ordinary launches, since turns are steadied; and the main line's, if it has any."""
    launches = [run for run in side if not (run.excluded or run.derived or run.turns or run.ran_on)]
    return [run for run in launches if run.mainline] or launches


def judge_matches(
    state: DashboardState, matches: Sequence[Match], rival: bool = False
) -> list[list[Result]]:
    """The results of each. They share one report's false alarms."""
    policy = Policy(FALSE_ALARM_RATE / max(len(matches), 1), state.options.tolerance, rival=rival)
    ids = (run.id for match in matches for run in (*match.base, *match.head))
    whole = {stored.uid: stored for stored in (state.runs.whole(ids) if state.runs else ())}
    return [_judge_match(state, match, whole, policy) for match in matches]


def _judge_match(
    state: DashboardState, match: Match, whole: Mapping[str, StoredRun], policy: Policy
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

"""compare [BASE [HEAD]].

Where the head edited a benchmark, the base's version is measured first, on both sides. The head's
suite follows, with each edited case under a name of its own.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainpace.dependencies.installer import NotInstalled
from trainpace.execute.outcome import OutOfDisk
from trainpace.measure.checkouts import Checkouts, working_tree
from trainpace.measure.compare import Comparison
from trainpace.measure.comparison import Matchup
from trainpace.measure.plan import (
    RevisionsPlan,
    plan_comparison,
    refuse_paths_into_checkout,
)
from trainpace.measure.session import Session, open_session
from trainpace.measure.task import Checkout
from trainpace.measure.upgrades import Upgrade, Wanted
from trainpace.model.case import Case, Command
from trainpace.model.comparison import Report, Result
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.metric import SPEEDS, STEP_TIME, WALL_STEP_TIME
from trainpace.model.options import Options
from trainpace.model.run import Run
from trainpace.repo.worktree import Snapshot, with_content
from trainpace.suite.edits import CaseEdit, as_edited, for_base_code, under_base_gates

RECALLED = 30  # stored runs of a case, to learn its loss's noise from
SUITE = "suite"  # the metric of a result that is about the edit itself
_OWN_VERSIONS = (
    "each side ran as its own suite says, under the base's gates, so a change here includes "
    "what the edit did"
)


def compare_revisions(
    base: str | None = None, head: str | None = None, options: Options | None = None
) -> Report:
    """By default, the merge base with the main branch against the working tree."""
    plan = plan_comparison(base, head, options or Options())
    with open_session(plan.project, plan.options) as session:
        return _Revisions(plan, session).compare()


class _Revisions:
    """Carries out a plan: builds each side when it is first needed, and measures both suites."""

    def __init__(self, plan: RevisionsPlan, session: Session) -> None:
        self._plan, self._session = plan, session
        self._checkouts = Checkouts(session, plan.suite)
        options = plan.options
        apart = options.base_env != options.head_env
        base = Wanted(plan.base_with, plan.base.files, apart and bool(options.base_env))
        head = Wanted(
            plan.head_with, with_content(plan.head.files), apart and bool(options.head_env)
        )
        self._comparison = Comparison(session, options, Upgrade(session, base, head))
        # A speed-up takes several cases of a benchmark, so they are measured together.
        edited = {edit.base.benchmark for edit in plan.edits.values()}
        self._first = [case for case in plan.base.cases.values() if case.benchmark in edited]
        self._ran: set[str] = set()  # the base's own cases that were measured on the base
        self._as_edited: dict[str, str] = {}  # the name of each head's version, and the base's
        self._notes = list(plan.notes)

    def compare(self) -> Report:
        plan = self._plan
        results = self._by_base_suite() if self._first and not self._head_is_unbuilt else []
        removed = plan.base.cases.keys() - plan.head.cases.keys()
        results += map(_removed, sorted(removed - {result.case for result in results}))
        results += self._by_head_suite()
        if redundant := _redundant_cases(results, self._as_edited):
            cases = first_few(redundant)
            self._notes.append(f"not listed, as the base's version says the same: {cases}")
            results = [result for result in results if result.case not in redundant]
        same_files = plan.base.files.files == plan.head.files.files
        same_asks = plan.base_with == plan.head_with
        if same_files and same_asks and plan.options.base_env == plan.options.head_env:
            self._notes.append("both sides are the same code")
        return self._comparison.report(results, [plan.base.side, plan.head.side], self._notes)

    def _by_base_suite(self) -> list[Result]:
        plan, variant = self._plan, self._session.variant
        try:
            refuse_paths_into_checkout(self._first, plan.head.files)
            head, base = self._as_the_base_builds
            matchups = [Matchup(variant(case, base), [variant(case, head)]) for case in self._first]
            baselines = plan.base_suite.suite.speedup_baselines
            measured = self._measure(matchups, baselines, self._first_share)
        except (OutOfDisk, NotInstalled):
            raise
        except TrainpaceError as error:
            # The edit may be the fix for this error, so it must not end the comparison.
            changed = [name for name, edit in plan.edits.items() if edit.changes_the_run]
            if not changed:
                raise
            return [_unjudged(name, str(error)) for name in changed]
        results = []
        for case, matchup in zip(self._first, matchups, strict=True):
            of_case = [result for result in measured if result.case == case.name]
            edit = plan.edits.get(case.name)
            base_runs, head_runs = map(self._comparison.runs_of, matchup.variants)
            if edit and edit.changes_the_run and (cause := _why_all_failed(base_runs)):
                instead = ", so the head's version of it ran on both sides" if edit.head else ""
                self._notes.append(f"{case.name} fails on the base ({cause}){instead}")
                continue
            self._ran.add(case.name)
            results += _of_base_version(edit, base_runs, head_runs, of_case) if edit else of_case
        return results

    def _by_head_suite(self) -> list[Result]:
        plan = self._plan
        matchups = list(filter(None, map(self._head_matchup, plan.head.cases.values())))
        # A smaller size that the head adds does not become the baseline of the base's cases.
        baselines = plan.suite.speedup_baselines | plan.base_suite.suite.speedup_baselines
        return [
            _of_head_version(result) if result.case in self._as_edited else result
            for result in self._measure(matchups, baselines)
        ]

    def _head_matchup(self, case: Case) -> Matchup | None:
        """None if the base's version has measured all that there is to this case."""
        plan, variant = self._plan, self._session.variant
        if case.name in self._ran:
            edit = plan.edits.get(case.name)
            if edit is None or edit.revised is None:
                return None
            case, (head, base) = as_edited(edit.revised), self._as_the_base_builds
            self._as_edited[case.name] = edit.base.name
            head = self._head if plan.builds_differ else head
            return Matchup(variant(for_base_code(case, edit.base), base), [variant(case, head)])
        if old := plan.base.cases.get(case.name):
            case = under_base_gates(case, old, plan.options.tolerance)
        if self._head_is_unbuilt or case.benchmark not in plan.base_suite.suite.matrices:
            return Matchup(None, [variant(case, self._head)])
        head, base = self._as_the_head_builds
        return Matchup(variant(as_base(case, plan.base.cases), base), [variant(case, head)])

    @property
    def _first_share(self) -> float:
        """The first pass's share of the budget, of which every case has an equal part."""
        plan = self._plan
        revised = sum(edit.revised is not None for edit in plan.edits.values())
        cases = len(plan.base.cases.keys() | plan.head.cases.keys()) + revised
        return len(self._first) / cases if plan.options.budget else 1.0

    def _measure(
        self, matchups: Sequence[Matchup], baselines: Mapping[str, str], share: float = 1.0
    ) -> list[Result]:
        matchups = [replace(each, past=self._past(each.heads[0].case)) for each in matchups]
        return self._comparison.measure(matchups, baselines, share)

    def _past(self, case: Case) -> list[Run]:
        store, machine = self._session.store, self._session.machine
        recent = store.recent(case.name, machine.name, RECALLED, machine.former_name)
        return [stored.run for stored in recent]

    @property
    def _head_is_unbuilt(self) -> bool:
        """The head is built first: if it cannot be, the base's build would be of no use."""
        return bool(self._plan.head.cases and self._head.build_failure)

    @functools.cached_property
    def _head(self) -> Checkout:
        return self._prepare_head(self._checkouts, self._plan.head.files, self._plan.suite.setup)

    @functools.cached_property
    def _as_the_head_builds(self) -> tuple[Checkout, Checkout]:
        """The head and the base, which borrows the head's `setup` if it has none."""
        setup = self._plan.base_suite.suite.setup or self._plan.suite.setup
        return self._with_base(self._head, self._checkouts, setup)

    @functools.cached_property
    def _as_the_base_builds(self) -> tuple[Checkout, Checkout]:
        """The head and the base."""
        plan = self._plan
        if not plan.builds_differ:
            return self._as_the_head_builds
        suite, project = plan.base_suite.suite, plan.base_suite.project
        checkouts = Checkouts(self._session, suite, project)
        is_commit = "head" in plan.commits  # a working tree's files depend on the suite's links
        files = plan.head.files if is_commit else working_tree(project, suite, plan.options)
        head = self._prepare_head(checkouts, files, suite.setup)
        return self._with_base(head, checkouts, suite.setup)

    def _prepare_head(
        self, checkouts: Checkouts, files: Snapshot, setup: Command | None
    ) -> Checkout:
        head = checkouts.isolated(self._plan.head.name, files, setup, self._plan.options.head_env)
        self._notes += head.notes
        return head

    def _with_base(
        self, head: Checkout, checkouts: Checkouts, setup: Command | None
    ) -> tuple[Checkout, Checkout]:
        plan = self._plan
        base = checkouts.isolated(plan.base.name, plan.base.files, setup, plan.options.base_env)
        self._notes += base.notes
        return checkouts.alike(head, base)


def as_base(case: Case, base_cases: Mapping[str, Case]) -> Case:
    """A batch size changed in the code comes with a new samples_per_step; the base keeps its."""
    old = base_cases.get(replace(case, edited=False).name)
    if old and old.samples_per_step and (old.command, old.env) == (case.command, case.env):
        return replace(case, samples_per_step=old.samples_per_step)
    return case


def _unjudged(case: str, why: str, tail: tuple[str, ...] = ()) -> Result:
    """A gate that an edit put out of action. As a regression, it fails until it is accepted."""
    cause = (
        "the suite was edited and the base's version cannot judge this head, so the edit must be "
        f"accepted (--accept, or the pull request's label): {why}"
    )
    return Result(case, SUITE, "regression", cause=cause, tail=tail)


def _removed(case: str) -> Result:
    cause = "the head's suite no longer has it"
    return Result(case, STEP_TIME, "missing", "s", "lower", cause=cause)


def _why_all_failed(runs: Sequence[Run]) -> str | None:
    if not runs or any(run.status == "ok" for run in runs):
        return None
    return runs[0].cause or runs[0].status


def _of_base_version(
    edit: CaseEdit, base: Sequence[Run], head: Sequence[Run], results: list[Result]
) -> list[Result]:
    """What the base's version showed on both sides. Where the head no longer works with it, that
    is no crash or measurement of the head's, since the edit may be meant to follow the code."""
    name = edit.base.name
    if failure := next((result for result in results if result.verdict == "failed"), None):
        if not edit.changes_the_run:
            return results
        return [_unjudged(name, failure.cause or failure.verdict, failure.tail)]
    gated = [result.metric for result in results if result.gate or result.speed]
    lost = [metric for metric in gated if _is_lost(edit, metric, base, head)]
    if not lost:
        return results
    speeds = {*SPEEDS, WALL_STEP_TIME}
    void = {*lost, *(speeds if speeds.intersection(lost) else ())}
    why = f"the head does not print {' or '.join(lost)} as the base's suite reads it"
    return [_unjudged(name, why), *(result for result in results if result.metric not in void)]


def _is_lost(edit: CaseEdit, metric: str, base: Sequence[Run], head: Sequence[Run]) -> bool:
    """Whether the base prints a metric whose entry was edited, and the head does not."""

    def prints(run: Run) -> bool:
        return run.value(metric) is not None and run.metrics[metric].origin == "log"

    if edit.head and edit.head.metric(metric) == edit.base.metric(metric):
        return False
    return any(map(prints, base)) and not any(map(prints, head))


def _of_head_version(result: Result) -> Result:
    """An edited case can fail the change. It cannot praise it: the edit may ask for less work."""
    return replace(
        result,
        gate=result.gate and result.verdict != "improvement",
        warnings=(*result.warnings, *[_OWN_VERSIONS] * result.speed),
    )


def _redundant_cases(results: Sequence[Result], base_names: Mapping[str, str]) -> list[str]:
    """The edited cases that only say again what the base's version says."""
    plain = {(result.case, result.metric): result for result in results}
    edited = [result for result in results if result.case in base_names]
    differing = {
        result.case
        for result in edited
        if (result.matters or result.limits)
        and not _agree(result, plain.get((base_names[result.case], result.metric)))
    }
    return list(dict.fromkeys(result.case for result in edited if result.case not in differing))


def _agree(edited: Result, base: Result | None) -> bool:
    if base is None or (base.verdict, base.limits) != (edited.verdict, edited.limits):
        return False
    if edited.low is None or edited.high is None or base.low is None or base.high is None:
        return False
    overlap = edited.low <= base.high and base.low <= edited.high
    return overlap and edited.fails() == base.fails()

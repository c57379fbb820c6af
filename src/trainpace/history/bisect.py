"""The `bisect` command: the commit, or the release of a package, that made a case worse.

`search.py` has the search itself. Here its two ends are found, and each step is made ready to run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainpace.dependencies.installer import NotInstalled
from trainpace.history.package_steps import PackageSteps, Releases, releases_of, split_upgrade
from trainpace.history.search import BisectJournal, Search, StraightLine, Target, Trials
from trainpace.measure.checkouts import Checkouts, in_place
from trainpace.measure.compare import compare_cases
from trainpace.measure.comparison import Matchup
from trainpace.measure.plan import refuse_paths_into_checkout, requirements_of
from trainpace.measure.revisions import as_base
from trainpace.measure.session import Session, open_session
from trainpace.measure.task import Checkout, Variant
from trainpace.measure.upgrades import Upgrade, Wanted
from trainpace.model import metric as names
from trainpace.model.case import Case, Command
from trainpace.model.comparison import WORKING_TREE, Report, Side
from trainpace.model.errors import TrainpaceError, did_you_mean, first_few
from trainpace.model.history import Bisection, Trial
from trainpace.model.options import Options
from trainpace.model.packages import PackageChange
from trainpace.model.units import short_commit
from trainpace.repo.conditions import fingerprint
from trainpace.repo.git import Repo
from trainpace.repo.pin_files import PROJECT_FILE, is_pin_file
from trainpace.repo.worktree import Snapshot, snapshot_commit
from trainpace.suite.edits import CaseEdit, as_edited, find_edits
from trainpace.suite.load import Suite
from trainpace.suite.project import Project, suite_at


def bisect(
    good: str,
    bad: str,
    options: Options | None = None,
    metric: str | None = None,
    command: Command | None = None,
    restart: bool = False,
) -> Bisection:
    """Every commit runs both ends' benchmarks, or `command`. It hunts `metric`, or any gate."""
    options = options or Options()
    asked = requirements_of(options.head_with, options)
    project = Project.find(options)
    repo = project.require_repo()
    good, bad = _resolve_ends(repo, good, bad)
    if command:
        suite = Suite((Case("command", command),))
    else:
        suite = suite_at(project, bad) or project.suite()

    @functools.cache
    def suite_of(commit: str) -> Suite | None:
        try:
            return None if command else suite_at(project, commit)
        except TrainpaceError:
            return None

    cases, edits = _cases_of_both_ends(suite_of(good), suite, options)
    _refuse_unknown_metric(metric, cases)
    refuse_paths_into_checkout(cases, snapshot_commit(repo, bad))
    with _searching(project, options) as session:
        journal = _journal(session, (good, bad, cases, metric), restart)
        commits = _Commits(session, suite, suite_of, edits, (good, bad), Wanted(asked))
        trials = Trials(commits.measure, cases, metric, options, journal)
        search = Search(repo, trials)
        answer = search.find(good, bad)
        if answer.commit and answer.confirmation:
            answer, search = _with_package(answer, answer.confirmation, commits, trials, search)
        if not search.is_unfinished:
            journal.delete()
        subject = repo.subject(answer.commit) if answer.commit else ""
        ends = [Side(short_commit(commit), commit) for commit in (good, bad)]
        return _stored(replace(answer, subject=subject, machine=commits.machine), ends, session)


def bisect_package(
    package: str,
    good: str,
    bad: str,
    options: Options | None = None,
    metric: str | None = None,
    command: Command | None = None,
    restart: bool = False,
) -> Bisection:
    """Every release runs this checkout's benchmarks, or `command`."""
    options = options or Options()
    releases = Releases.parse(package, good, bad)
    asked = requirements_of(options.head_with, options)
    project = Project.find(options)
    suite = Suite((Case("command", command),)) if command else project.suite()
    cases = options.select(suite.cases)
    _refuse_unknown_metric(metric, cases)
    with _searching(project, options) as session:
        if command:
            checkout = in_place(Side(WORKING_TREE), options.folder, options.head_env)
        else:
            checkout = Checkouts(session, suite).here()
        if checkout.build_failure:
            raise TrainpaceError(checkout.build_failure.failure_text)
        steps = releases_of(releases, session, checkout, cases[0], asked)
        # Unlike a commit, a script may have been edited since the search began.
        code = checkout.side.commit, fingerprint(_named_files(cases, checkout.environment.folder))
        journal = _journal(session, (releases, cases, metric, code), restart)
        measure = functools.partial(steps.measure, baselines=suite.speedup_baselines)
        trials = Trials(measure, cases, metric, options, journal)
        search = Search(StraightLine(steps.names), trials, "release")
        answer = search.find(steps.names[0], steps.names[-1])
        if not search.is_unfinished:
            journal.delete()
        answer = _of_releases(replace(answer, machine=steps.machine), releases.package)
        ends = [Side(f"{releases.package} {steps.names[at]}") for at in (0, -1)]
        return _stored(answer, ends, session)


@contextlib.contextmanager
def _searching(project: Project, options: Options) -> Iterator[Session]:
    with open_session(project, options) as session:
        # Here --head-with serves both sides.
        session.occasion = replace(session.occasion, is_trial=True, adds_packages=False)
        yield session


def _stored(answer: Bisection, ends: Sequence[Side], session: Session) -> Bisection:
    answer = replace(answer, command=session.options.command_line)
    of_ends = Report((answer.trials[0].result,), tuple(ends), answer.machine, answer.command)
    session.recorder().add_report(of_ends, replace(session.occasion, is_trial=False), answer)
    return answer


def _of_releases(answer: Bisection, package: str) -> Bisection:
    """The search took each release for a commit."""
    answer = replace(answer, commit=None, package=package, release=answer.commit)
    if not (answer.release and (trial := answer.confirmation)):
        return answer
    others = [
        str(each) for each in trial.packages if each.name != package and each.is_on_both_sides
    ]
    notes = [f"it came with {first_few(others)}"] if others else []
    change = PackageChange(package, trial.base, trial.head)
    return replace(answer, packages=(change,), notes=(*answer.notes, *notes))


def _journal(session: Session, question: tuple[object, ...], restart: bool) -> BisectJournal:
    options = session.options
    question += (options.tolerance, options.on, session.machine.name, *options.head_with)
    question += () if options.pins else ("no pins",)
    journal = BisectJournal(session.store.location.logs, question, restart)
    if journal.trials:
        options.progress.say(f"resuming after comparison {len(journal.trials)}")
    return journal


def _named_files(cases: Sequence[Case], folder: Path) -> list[Path]:
    words = (word for case in cases for word in case.path_words)
    return [folder / word for word in words if word.endswith((".py", ".sh", ".yaml", ".json"))]


def _with_package(
    answer: Bisection, culprit: Trial, commits: "_Commits", trials: Trials, search: Search
) -> tuple[Bisection, Search]:
    """If the commit changed pins, go on to the package that did it. Gives the last search too."""
    try:
        split = commits.split(culprit, trials.case_of(culprit.result))
    except NotInstalled as error:
        note = f"it changes pins, but no package is named: {error.in_one_line}"
        return replace(answer, notes=(*answer.notes, note)), search
    if split is None:
        return answer, search
    steps, has_other_changes = split
    found = Bisection(steps.names[-1], "")
    if len(steps.names) > 2 or has_other_changes:
        trials.measure = steps.measure_unexplained
        search = Search(StraightLine(steps.names), trials, "upgrade")
        target = Target.of(culprit.result)
        found = search.follow(steps.names[0], steps.names[-1], target, has_other_changes)
    suspects = [found.commit] if found.commit else found.candidates
    packages = tuple(change for name in suspects for change in steps.moves[name])
    listed = first_few(list(map(str, packages)))
    answer = replace(answer, trials=tuple(trials.done), packages=packages)
    if not packages:
        moved = first_few([str(change) for changes in steps.moves.values() for change in changes])
        last = trials.done[-1]
        is_whole = (last.base, last.head) == (steps.names[0], steps.names[-1])
        if is_whole and last.outcome == "good" and last.sure:
            note = f"it also moves {moved}, but it is as bad with the old releases"
        else:
            note = f"it moves {moved}, but no package is named: {found.reason}"
        return replace(answer, notes=(*answer.notes, note)), search
    if found.candidates:
        blame = f"the cause is among {listed}, which could not be measured apart"
    elif len(packages) > 1:
        blame = f"the cause is {listed}, which only install together"
    else:
        blame = f"the cause is {listed}"
        answer = replace(answer, package=packages[0].name, release=packages[0].head)
    notes = (*answer.notes, *found.notes)
    return replace(answer, reason=f"{answer.reason}; {blame}", notes=notes), search


def _resolve_ends(repo: Repo, good: str, bad: str) -> tuple[str, str]:
    first, last = repo.resolve(good), repo.resolve(bad)
    if first == last:
        raise TrainpaceError(f"{good} and {bad} are the same commit")
    if repo.is_ancestor(last, first):
        raise TrainpaceError(f"{bad} is older than {good}; the order is: trainpace bisect GOOD BAD")
    if not repo.is_ancestor(first, last):
        fork = repo.common_ancestor(first, last)
        hint = f"; their merge base is {short_commit(fork)}" if fork else repo.shallow_hint()
        raise TrainpaceError(f"{good} is not an ancestor of {bad}{hint}")
    return first, last


def _cases_of_both_ends(
    good: Suite | None, bad: Suite, options: Options
) -> tuple[list[Case], dict[str, CaseEdit]]:
    """GOOD's version of an edited case is measured too, so that the edit hides no slowdown."""
    new = options.select(bad.cases)
    old = (
        [options.adjust(case) for case in good.cases if options.selects(case.name)] if good else []
    )
    edits = find_edits(old, new, options.tolerance)
    cases = [case for case in new if case.name not in edits]
    for edit in edits.values():
        # A built environment is no part of a commit, and GOOD's may be long gone.
        cases.append(replace(edit.base, venv=(edit.head or edit.base).venv))
        cases += [as_edited(edit.revised)] if edit.revised else []
    return cases, edits


def _refuse_unknown_metric(metric: str | None, cases: Sequence[Case]) -> None:
    known = dict.fromkeys(
        [*names.STANDARD, *names.COUNTS, *(name for case in cases for name in case.metrics)]
    )
    if metric is not None and metric not in (*known, *names.ANY_SPEED):
        raise TrainpaceError(
            f"'{metric}' is neither a standard metric nor one of the suite's. "
            + did_you_mean(metric, known)
        )


class _Commits:
    """Measures pairs of commits. Each has a work tree of its own, and is built once."""

    def __init__(
        self,
        session: Session,
        suite: Suite,
        suite_of: Callable[[str], Suite | None],
        edits: dict[str, CaseEdit],
        ends: tuple[str, str],
        wanted: Wanted,
    ) -> None:
        """`wanted` is what every commit gets besides its pins."""
        self._ends, self._wanted = ends, wanted
        self._files: Callable[[str], Snapshot] = functools.cache(
            functools.partial(snapshot_commit, session.project.require_repo())
        )
        self._session, self._suite, self._suite_of, self._edits = session, suite, suite_of, edits
        self._checkouts = Checkouts(session, suite)
        self._ready: dict[str, Checkout] = {}
        self.machine = session.machine  # where the last comparison ran

    def measure(self, base: str, head: str, cases: Sequence[Case], options: Options) -> Report:
        after, before = self._checkouts.alike(self._checkout(head), self._checkout(base))
        self._ready |= {head: after, base: before}
        matchups = [Matchup(self._variant(c, base), [self._variant(c, head)]) for c in cases]
        sides, baselines = [before.side, after.side], self._suite.speedup_baselines
        upgrade = self._upgrade(base, head)
        report = compare_cases(self._session, matchups, sides, options, upgrade, baselines)
        self.machine = report.machine or self.machine
        # GOOD's version of a case may not run on both commits, as after a script's renaming.
        unfit = {name for name, edit in self._edits.items() if edit.changes_the_run}
        unfit -= {result.case for result in report.results if result.change is not None}
        results = tuple(result for result in report.results if result.case not in unfit)
        return replace(report, results=results or report.results)

    def split(self, culprit: Trial, case: Case) -> tuple[PackageSteps, bool] | None:
        """The steps from the parent's packages to the commit's, if it changed pins that the job
        imports; and whether it changed anything else."""
        paths = self._files(culprit.base).paths_unlike(self._files(culprit.head))
        changes = culprit.packages
        if not (any(map(is_pin_file, paths)) and any(each.is_on_both_sides for each in changes)):
            return None
        base, head = (self._variant(case, commit) for commit in (culprit.base, culprit.head))
        has_new_code = any(not is_pin_file(path) or path.endswith(PROJECT_FILE) for path in paths)
        upgrade = self._upgrade(culprit.base, culprit.head)
        steps = split_upgrade(changes, self._session, upgrade, base, head, has_new_code)
        return steps, has_new_code or not all(each.is_on_both_sides for each in changes)

    def _upgrade(self, base: str, head: str) -> Upgrade:
        """A package that the ends pin differently is pinned for every commit between them."""
        old, new = (replace(self._wanted, files=self._files(commit)) for commit in (base, head))
        return Upgrade(
            self._session, old, new, (self._files(self._ends[0]), self._files(self._ends[1]))
        )

    def _checkout(self, commit: str) -> Checkout:
        if commit not in self._ready:
            files = self._files(commit)
            setup = (self._suite_of(commit) or self._suite).setup or self._suite.setup
            env = self._session.options.head_env
            self._ready[commit] = self._checkouts.isolated(short_commit(commit), files, setup, env)
        return self._ready[commit]

    def _variant(self, case: Case, commit: str) -> Variant:
        if case.name not in self._edits:
            suite = self._suite_of(commit) or self._suite
            case = as_base(case, {original.name: original for original in suite.cases})
        return self._session.variant(case, self._checkout(commit))

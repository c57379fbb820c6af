"""The binary search of `bisect`, along commits, releases or sets of packages.

`Search` decides which two to compare next. `Trials` gives each comparison its gate and its share
of the budget, and `BisectJournal` keeps the outcomes, so that a search can be resumed.
"""

import contextlib
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from pydantic import TypeAdapter, ValidationError

from trainpace.dependencies.installer import NotInstalled
from trainpace.model import metric as names
from trainpace.model.case import Case
from trainpace.model.comparison import Report, Result
from trainpace.model.files import warn_not_kept
from trainpace.model.history import Bisection, Trial, TrialOutcome, TrialPurpose
from trainpace.model.options import Options
from trainpace.model.packages import DEPENDENCIES
from trainpace.model.secrets import redact
from trainpace.model.units import format_change, short_commit
from trainpace.repo.files import replacing
from trainpace.stats.gates import gate_only_on, result_for_metric
from trainpace.stats.interval import MIN_LAUNCHES

# A crash that comes and goes hits the head and spares its parent at most one time in four, so
# four times in a row has a chance under 1%.
_CRASH_REPEATS = 4
# Characters that tell two crashes apart: about an exit code and an exception's first line.
_CRASH_WIDTH = 90
# Of the ends' difference: a culprit that explains less has a note that others add to it. A choice.
_MOST_OF_THE_CHANGE = 0.7
# Telling a change from none takes more rounds than telling which end a commit is like. A choice.
_DECISIVE_SHARE = 3
_NOT_COMPARED = ("failed", "new", "missing")

Measure = Callable[[str, str, Sequence[Case], Options], Report]  # the base and the head


class Line(Protocol):
    """What is searched, in git's terms. A repository is one."""

    def first_parents_between(self, older: str, newer: str) -> list[str]: ...

    def parents(self, commit: str) -> list[str]: ...

    def common_ancestor(self, first: str, second: str) -> str | None: ...


class StraightLine:
    """Named steps, oldest first. Each is confirmed against the last good one before it."""

    def __init__(self, steps: Sequence[str]) -> None:
        self._steps = list(steps)

    def first_parents_between(self, older: str, newer: str) -> list[str]:
        return self._steps[self._steps.index(older) + 1 : self._steps.index(newer) + 1]

    def parents(self, commit: str) -> list[str]:
        return []

    def common_ancestor(self, first: str, second: str) -> str | None:
        return min(first, second, key=self._steps.index)


@dataclass(frozen=True)
class Target:
    """What is being hunted: one metric of one case, or the way that it crashes."""

    at_ends: Result  # what BAD showed against GOOD
    tolerance: float  # a commit is bad if it is worse by more

    @staticmethod
    def of(ends: Result) -> "Target":
        """A commit counts as bad from halfway between the ends, which takes the fewest rounds.

        An estimate that stopped early tends to be too large, so its near end has an equal say.
        """
        if ends.change is None or ends.low is None or ends.high is None:
            return Target(ends, ends.tolerance or 0.0)
        return Target(ends, (abs(ends.change) + min(abs(ends.low), abs(ends.high))) / 4)

    @property
    def is_crash(self) -> bool:
        return self.at_ends.verdict == "failed"

    def over_its_steps(self, case: Case) -> Case:
        """A commit is measured as far as the ends were, so it need not run on to look for more."""
        if self.at_ends.steps is None or case.steps or case.duration:
            return case
        last = self.at_ends.steps[1]
        if self.is_crash:  # it may come a little later in another commit
            return replace(case, steps=last + last // 4 + 10)
        return replace(case, steps=last) if self.at_ends.speed and last > 1 else case

    def outcome(self, result: Result) -> TrialOutcome:
        if self.is_crash:
            if result.verdict != "failed":
                return "good"
            return "bad" if _crash_kind(result) == _crash_kind(self.at_ends) else "skipped"
        if result.verdict in _NOT_COMPARED or result.base is None:
            return "skipped"
        if result.verdict == "inconclusive":
            return "bad" if result.worsening > self.tolerance else "good"
        return "bad" if result.verdict == "regression" else "good"


def _crash_kind(failure: Result) -> str:
    """The job's own error, without the steps, sizes and paths that differ between launches.

    Only its start counts. A list of missing keys grows with the model, and a long one is cut.
    """
    error = (failure.head_failure or "").removesuffix(", with no output")
    return " ".join(re.sub(r"\S*[\d/…]\S*", "", error).split())[:_CRASH_WIDTH]


class _OutOfBudget(Exception):
    """The search cannot go on within its budget."""


class Search:
    """Narrows a range of commits to one. Only a fresh comparison with its parent can name it.

    On another line than a repository's, `noun` says what stands in a commit's place.
    """

    def __init__(self, line: Line, trials: "Trials", noun: str = "commit") -> None:
        self._line, self._compare, self._done = line, trials.compare, trials.done
        self._noun = noun
        self._suspects: Sequence[str] = ()  # the commits that are not yet cleared
        self.is_unfinished = False  # the budget ran out

    def find(self, good: str, bad: str) -> Bisection:
        steps = _halvings(len(self._line.first_parents_between(good, bad)))
        ends = self._compare("ends", good, bad, None, steps + 1)
        if ends.outcome == "bad":
            answer = self.follow(good, bad, Target.of(ends.result))
        else:
            answer = Bisection(None, _why_not_worse(ends.result))
        notes = answer.notes
        if ends.others:
            notes += (f"also worse; choose with -k and --metric: {', '.join(ends.others)}",)
        trials = tuple(trial for trial in self._done if not trial.is_left_out)
        return replace(answer, trials=trials, notes=notes)

    def follow(self, good: str, bad: str, target: Target, check_ends: bool = False) -> Bisection:
        """Hunt what is known to be worse. With `check_ends`, it may not be so between these two."""
        self._suspects = self._line.first_parents_between(good, bad)
        try:
            if check_ends and len(self._suspects) > 1:
                ends = self._compare("ends", good, bad, target, _halvings(len(self._suspects)) + 1)
                if ends.outcome != "bad":
                    return Bisection(None, _why_not_worse(ends.result))
            return self._within(good, bad, target)
        except _OutOfBudget:
            self.is_unfinished = True
            return Bisection(None, _why_unfinished(self._suspects, self._noun))

    def _within(self, good: str, bad: str, target: Target) -> Bisection:
        commits = [good, *self._line.first_parents_between(good, bad)]
        known: dict[int, TrialOutcome] = {0: "good", len(commits) - 1: "bad"}
        edge = self._narrow(commits, known, target)
        answer = self._settle(commits[edge[0] : edge[1] + 1], target)
        if answer.commit or answer.candidates or self._done[-1].outcome != "good":
            return answer
        # One wrong step leads to an innocent commit, and that step is always at the edge.
        for doubted in set(edge) - {0, len(commits) - 1}:
            del known[doubted]
        low, high = self._narrow(commits, known, target)
        return answer if (low, high) == edge else self._settle(commits[low : high + 1], target)

    def _narrow(
        self, commits: list[str], known: dict[int, TrialOutcome], target: Target
    ) -> tuple[int, int]:
        """The places of the last good commit and the first bad one.

        Each commit meets the first, so that small errors and small steps do not add up.
        """
        while True:
            low = max(place for place, outcome in known.items() if outcome == "good")
            high = min(place for place, outcome in known.items() if outcome == "bad")
            self._suspects = commits[low + 1 : high + 1]
            untried = [place for place in range(low + 1, high) if place not in known]
            if not untried:
                return low, high
            middle = _next_to_try(untried, [place for place in known if low < place < high])
            to_go = _halvings(len(untried) + 1)
            trial = self._compare("narrow", commits[0], commits[middle], target, to_go)
            known[middle] = trial.outcome

    def _settle(self, commits: list[str], target: Target) -> Bisection:
        """From the last good commit, over any that were skipped, to the first bad one."""
        left_out = {trial.head for trial in self._done if trial.is_left_out}
        last_good, *suspects = (commit for commit in commits if commit not in left_out)
        suspect = suspects[-1]
        parents = self._line.parents(suspect) if len(suspects) == 1 else []
        base, *merged = parents or [last_good]
        trial = self._confirm(base, suspect, target)
        if trial is None:
            return Bisection(None, self._why_unconfirmed(suspect))
        if len(suspects) > 1:
            reason = (
                f"it is one of the {len(suspects)} {self._noun}s from {short_commit(suspects[0])} "
                f"to {short_commit(suspect)}, of which only the last can be measured"
            )
            return Bisection(None, reason, candidates=tuple(suspects))
        if len(merged) == 1 and (inner := self._in_branch(base, merged[0], target)):
            return replace(inner, notes=(*inner.notes, f"it was merged by {short_commit(suspect)}"))
        notes = _notes_on_share(trial.result, target.at_ends, self._noun)
        if merged:
            notes += ("it is a merge, and no one commit of its branch was confirmed",)
        before = "its parent" if parents else base
        return Bisection(suspect, _blame(trial.result, self._noun, before), notes=notes)

    def _confirm(self, base: str, head: str, target: Target) -> Trial | None:
        """At the metric's own tolerance. A crash must come at the first launch, every time."""
        target = replace(target, tolerance=min(target.tolerance, target.at_ends.tolerance or 0.0))
        for _ in range(_CRASH_REPEATS if target.is_crash else 1):
            trial = self._compare("confirm", base, head, target, 0)
            at_once = trial.result.base_ran and trial.result.rounds == 1
            if trial.outcome != "bad" or not trial.sure or (target.is_crash and not at_once):
                return None
        return trial

    def _in_branch(self, parent: str, tip: str, target: Target) -> Bisection | None:
        fork = self._line.common_ancestor(parent, tip)
        commits = self._line.first_parents_between(fork, tip) if fork else []
        if not (fork and commits):
            return None
        if self._compare("narrow", fork, tip, target, _halvings(len(commits)) + 1).outcome != "bad":
            return None
        inner = self._within(fork, tip, target)
        return inner if inner.commit else None

    def _why_unconfirmed(self, suspect: str) -> str:
        last = self._done[-1]
        start = f"the search led to {short_commit(suspect)}, but against {short_commit(last.base)}"
        if last.outcome == "skipped":
            return f"{start} it could not be measured: {_trouble(last.result)}"
        if self._done[0].result.verdict == "failed":
            return f"{start} it was not the only one to fail, or not every time"
        if not last.sure:
            return f"{start} it is undecided: {last.result.cause}; give a larger --budget"
        if not all(trial.sure for trial in self._done):
            return f"{start} it is no worse; undecided steps misled it, so give a larger --budget"
        spread = f"the change is spread over many {self._noun}s, or comes and goes"
        return f"{start} it is no worse; {spread}"


def _halvings(count: int) -> int:
    return math.ceil(math.log2(max(count, 1)))


def _next_to_try(untried: list[int], skipped: list[int]) -> int:
    """Near the middle. Broken commits come in runs, so it keeps away from those it has met."""
    if not skipped:
        return untried[len(untried) // 2]
    inner = untried[len(untried) // 4 : len(untried) - len(untried) // 4]
    return max(inner, key=lambda place: min(abs(place - other) for other in skipped))


def _trouble(result: Result) -> str:
    return result.cause or "; ".join(result.warnings) or f"it has no {result.metric} on both sides"


def _why_unfinished(suspects: Sequence[str], noun: str) -> str:
    first, last = short_commit(suspects[0]), short_commit(suspects[-1])
    left = f"{len(suspects)} {noun}s left, from {first} to {last}"
    left = left if len(suspects) > 1 else f"{last} still to be confirmed"
    return f"the budget ran out with {left}; the same command goes on from there"


def _why_not_worse(result: Result) -> str:
    what = f"{result.metric} of {result.case}"
    if result.verdict in _NOT_COMPARED:
        return f"the ends cannot be compared on {result.case}: {_trouble(result)}"
    if result.verdict == "inconclusive":
        return f"the ends were not shown to differ in {what}: {result.cause}"
    if result.verdict == "improvement":
        return f"BAD is better than GOOD: {what} is {format_change(result.change)}"
    return f"the ends do not differ: {what} is {format_change(result.change)}, within tolerance"


def _blame(result: Result, noun: str, before: str) -> str:
    if result.verdict == "failed":
        return f"{result.case} fails from this {noun} on: {result.head_failure}"
    if result.change is None:
        return f"{result.metric} of {result.case} is worse than at {before}"
    change, low, high = map(format_change, (result.change, result.low, result.high))
    return f"{result.metric} of {result.case} is {change} [{low}, {high}] against {before}"


def _notes_on_share(part: Result, whole: Result, noun: str) -> tuple[str, ...]:
    if part.low is None or part.high is None or whole.low is None or whole.high is None:
        return ()
    at_most, at_least = max(abs(part.low), abs(part.high)), min(abs(whole.low), abs(whole.high))
    if at_most >= at_least or part.worsening > _MOST_OF_THE_CHANGE * whole.worsening:
        return ()
    return (
        f"the ends differ by {format_change(whole.change)}, so other {noun}s add to it; "
        "bisect the ranges before and after this one",
    )


class Trials:
    """The comparisons of one search: what each gates on, its share of the budget, its outcome."""

    def __init__(
        self,
        measure: Measure,
        cases: Sequence[Case],
        metric: str | None,
        options: Options,
        journal: "BisectJournal",
    ) -> None:
        self.measure, self._cases, self._metric = measure, cases, metric
        self._options, self._journal = options, journal
        self._spent = 0.0  # seconds, without those of the trials that were replayed
        self._ran_out = False
        self.done: list[Trial] = []

    def compare(
        self, purpose: TrialPurpose, base: str, head: str, target: Target | None, to_go: int
    ) -> Trial:
        """`to_go` is how many comparisons are still expected after this one."""
        trial = next(iter(self._journal.trials[len(self.done) :]), None)
        if trial is None or (trial.purpose, trial.base, trial.head) != (purpose, base, head):
            if self._ran_out:
                raise _OutOfBudget
            trial = self._measured(purpose, base, head, target, to_go)
            self._spent += trial.seconds
            self._ran_out = self._spent >= (self._options.budget or math.inf)
            # A comparison that the budget cut short must not steer the search, now or later.
            is_cut_short = self._ran_out or trial.result.rounds < MIN_LAUNCHES
            is_doubtful = target and not target.is_crash and not trial.sure
            if is_doubtful and is_cut_short and self._options.budget:
                self.done.append(trial)
                raise _OutOfBudget
            self._journal.save([*self.done, trial])
        self.done.append(trial)
        news = f"{short_commit(head)} against {short_commit(base)}: {trial.outcome}"
        self._options.progress.say(f"{news}; about {to_go} to go" if to_go else news)
        return trial

    def case_of(self, result: Result) -> Case:
        return next(case for case in self._cases if case.name == result.case)

    def _measured(
        self, purpose: TrialPurpose, base: str, head: str, target: Target | None, to_go: int
    ) -> Trial:
        options, cases, metric = self._options, self._cases, self._metric
        tolerance = options.tolerance if metric == names.LOSS else None
        if target:
            metric, tolerance = target.at_ends.metric, target.tolerance
            cases = [target.over_its_steps(self.case_of(target.at_ends))]
        is_crash = target is not None and target.is_crash
        can_take_turns = (
            metric in (None, *names.SPEEDS, names.DATA_TIME, *names.COUNTS) and not is_crash
        )
        options = replace(
            options,
            accept=(),
            explain=options.explain if purpose == "confirm" else False,
            budget_spent=self._spent,
            # A share of nothing buys the fewest rounds that a verdict needs.
            budget_share=0.0 if is_crash else self._share(purpose, to_go),
            tolerance=options.tolerance if tolerance is None else tolerance,
            schedule=options.schedule if can_take_turns else "launches",
            # With the same seeds, the confirmation would repeat the luck that it is there to test.
            seed=None if options.seed is None else options.seed + len(self.done) + 1,
        )
        cases = [gate_only_on(case, metric, tolerance) for case in cases]
        try:
            report = self.measure(base, head, cases, options)
        except NotInstalled as error:
            if target is None:  # the ends are what the user asked for
                raise
            result = Result(cases[0].name, DEPENDENCIES, "missing", cause=error.in_one_line)
            is_left_out = error.is_for_another_python and purpose == "narrow"
            return Trial(purpose, base, head, "skipped", result, is_left_out=is_left_out)
        return _trial_of(purpose, base, head, report, target, metric)

    def _share(self, purpose: TrialPurpose, to_go: int) -> float:
        """Of what is left of the budget. By default, each comparison has one of its own."""
        if self._options.budget is None:
            return 1.0
        share = 1 if purpose == "narrow" else _DECISIVE_SHARE
        later = to_go - 1 + _DECISIVE_SHARE if to_go else 0
        return share / (share + later)


def _trial_of(
    purpose: TrialPurpose,
    base: str,
    head: str,
    report: Report,
    target: Target | None,
    metric: str | None,
) -> Trial:
    results = [result for result in report.results if result.metric != DEPENDENCIES]
    others: tuple[str, ...] = ()
    if target:
        result = result_for_metric(results, target.at_ends.metric)
        outcome = target.outcome(result)
    else:
        outcome, result, others = _read_ends(results, metric)
    unmeasured = [result for result in report.results if result.metric == DEPENDENCIES]
    if unmeasured and outcome == "good":  # its pins may be what is bad
        outcome, result = "skipped", replace(unmeasured[0], verdict="missing")
    seconds = report.seconds or 0.0
    return Trial(
        purpose, base, head, outcome, result, seconds, others, report.flames, report.packages
    )


def _read_ends(
    results: Sequence[Result], metric: str | None
) -> tuple[TrialOutcome, Result, tuple[str, ...]]:
    """The outcome, the result to hunt, and what else is worse.

    The largest worsening is the cheapest to find. A crash is hunted if nothing is slower.
    """
    worse = [result for result in results if result.verdict == "regression" and result.gate]
    worse.sort(key=lambda result: -result.worsening / max(result.tolerance or 0, 1e-9))
    worse += [result for result in results if result.verdict == "failed" and result.base_ran]
    if worse:
        return "bad", worse[0], tuple(f"{other.metric} of {other.case}" for other in worse[1:])
    result = results[0]
    # A case whose base did not run has one result, which answers for any speed.
    if metric and not (result.verdict == "new" and metric in names.ANY_SPEED):
        result = result_for_metric([r for r in results if r.case == result.case], metric)
    return "skipped" if result.verdict in _NOT_COMPARED else "good", result, ()


class BisectJournal:
    """The trials of a search that has not ended, in a file that is named after its question.

    A search is the same given the same outcomes, so replaying them in order resumes it.
    """

    _TRIALS = TypeAdapter(list[Trial])

    def __init__(self, folder: Path, question: object, restart: bool = False) -> None:
        # A field that `Case` gains must not change the name, or an upgrade would lose the search.
        text = re.sub(", (hooks=True|edited=False)", "", repr(question))
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        self._file = folder / f"bisect-{digest[:16]}.json"
        self.trials: list[Trial] = []
        if not restart:
            with contextlib.suppress(FileNotFoundError, ValidationError):
                saved = self._TRIALS.validate_json(self._file.read_bytes())
                self.trials = list(map(_upgraded, saved))

    def save(self, trials: list[Trial]) -> None:
        self.trials = trials
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._file) as file:
                file.write(self._TRIALS.dump_json(redact(trials)))
        except OSError as error:
            warn_not_kept(f"cannot keep the search in {self._file.parent}: {error.strerror}")

    def delete(self) -> None:
        with contextlib.suppress(OSError):  # `save` has warned of it
            self._file.unlink()


def _upgraded(trial: Trial) -> Trial:
    """A journal of release 0.1.0 holds a crash only as a sentence, in that release's wording."""
    result = trial.result
    if result.verdict != "failed" or result.head_failure or not result.cause:
        return trial
    failure, _, base = result.cause.partition("; the base ")
    return replace(trial, result=replace(result, head_failure=failure, base_ran=base == "ran"))

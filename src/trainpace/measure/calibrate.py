"""calibrate: identical code on both sides, to learn the machine's noise."""

import math
import random
import statistics
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from trainpace.execute.host import cpu_governors
from trainpace.execute.job import Executor
from trainpace.measure.budget import BUDGET_PER_CASE
from trainpace.measure.checkouts import Checkouts
from trainpace.measure.comparison import CaseComparison, Matchup
from trainpace.measure.interleaving import Interleaving
from trainpace.measure.loop import measure
from trainpace.measure.session import open_session
from trainpace.measure.task import Checkout, Recorder, RoundRequest, Scheduler, Task, Variant
from trainpace.model.case import Case
from trainpace.model.comparison import Side
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import RunEnvironment
from trainpace.model.metric import DEFAULT_TOLERANCE, STARTUP_TIME
from trainpace.model.options import Activity, Options
from trainpace.model.outcomes import Calibration, CaseNoise
from trainpace.model.round import Round, ScheduleChoice
from trainpace.model.run import Schedule
from trainpace.model.units import format_duration
from trainpace.stats.interval import (
    FALSE_ALARM_RATE,
    MIN_LAUNCHES,
    RoundNoise,
    min_detectable_change,
    rounds_to_detect,
)
from trainpace.stats.samples import MetricSamples, samples
from trainpace.suite.project import Project

_DEFAULT_BUDGET = 120.0
_MAX_ROUNDS = 30  # these give the noise to about an eighth of itself
_BUDGETS = (60.0, BUDGET_PER_CASE, 1200.0)  # for which the report says what can be detected
_SIDES = ("one side", "the other side")


def calibrate(command: str | None = None, options: Options | None = None) -> Calibration:
    """On the command; else on the suite's first case, or those of -k; else on a built-in job."""
    options = options or Options()
    project = Project.find(options)
    has_suite = not command and (options.suite or project.suite_file.exists())
    suite = project.suite() if has_suite else None
    if suite:
        cases = options.select(suite.cases)[: None if options.keywords else 1]
    else:
        cases = [options.adjust(Case("command", command) if command else _built_in(options))]
    with open_session(project, options) as session:
        here = Checkout(Side(""), RunEnvironment(options.folder))
        here = Checkouts(session, suite).here() if suite else here
        if failure := here.build_failure:
            raise TrainpaceError(f"{cases[0].name} must run to be calibrated on: {failure.cause}")
        sides = [replace(here, side=replace(here.side, name=name)) for name in _SIDES]
        chance, recorder = random.Random(options.seed), session.recorder()
        budget = (options.budget or _DEFAULT_BUDGET) / len(cases)
        tasks = [
            _SelfComparison([session.variant(case, s) for s in sides], options, budget, chance)
            for case in cases
        ]
        scheduler = _OneAfterAnother(tasks, options, chance)
        measure(scheduler, session.pool, recorder)
    noise: list[CaseNoise] = []
    advice: list[str] = []
    for task in tasks:
        if why := scheduler.abandoned.get(task):
            advice.append(f"the cluster could not run {task.name}: {why}")
            continue
        of_case = [_noise(comparison, options) for comparison in task.comparisons]
        noise += of_case
        best = min(of_case, key=_at_default_budget)
        advice += _advice(task.comparisons[0], options)
        advice.append(_budget_needed(task.comparisons[of_case.index(best)], best, options))
    if not noise:
        raise TrainpaceError(advice[0])
    if options.on == "local" and (slow := cpu_governors() - {"performance"}):
        advice.append(f"set the CPU frequency governor to performance; it is {min(slow)}")
    machine = recorder.machine_of(variant for task in tasks for variant in task.variants)
    return Calibration(machine, tuple(noise), tuple(dict.fromkeys(advice)))


def _built_in(options: Options) -> Case:
    python = sys.executable if options.on == "local" else "python"  # a node has its own
    return Case(
        "built-in",
        (python, "-m", "trainpace.workloads.arithmetic"),
        env={"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        steps=100,
    )


class _SelfComparison(Task):
    """A case against itself under the chosen schedule and, if that takes turns, under ordinary
    launches too, a round of each in turn."""

    def __init__(
        self, variants: Sequence[Variant], options: Options, budget: float, chance: random.Random
    ) -> None:
        super().__init__(variants[0].case.name, variants)
        self._options, self.budget, self._chance = options, budget, chance
        self.comparisons = [self._comparison(options.schedule)]
        self._executor: Executor | None = None

    @property
    def due(self) -> CaseComparison | None:
        spent = sum(comparison.seconds for comparison in self.comparisons)

        def wants_more(comparison: CaseComparison) -> bool:
            fits = spent + comparison.last_round_seconds <= self.budget
            if comparison.starting and not (self._options.budget and _has_sample(comparison)):
                return True
            return comparison.attempts < _MAX_ROUNDS and fits

        due = filter(wants_more, self.comparisons)
        return min(due, key=lambda comparison: comparison.attempts, default=None)

    def run_round(self, executor: Executor, request: RoundRequest, recorder: Recorder) -> Round:
        if executor is not self._executor:  # noise belongs to the nodes, so new ones start afresh
            self._executor, self.rounds = executor, []
            self.comparisons = [self._comparison(self._options.schedule)]
        comparison = self.due
        assert comparison
        round = comparison.run_round(executor, request, recorder)
        if failed := next((run for run in round.runs if run.status != "ok"), None):
            raise TrainpaceError(f"{self.name} must run to be calibrated on: {failed.cause}")
        comparison.add(round)
        if self.comparisons[0].interleaving.plan is None:
            del self.comparisons[1:]
        elif len(self.comparisons) == 1:
            self.comparisons.append(self._comparison("launches"))
        return replace(round, number=len(self.rounds))

    def _comparison(self, schedule: ScheduleChoice) -> CaseComparison:
        matchup = Matchup(self.variants[0], self.variants[1:], commands_given=True)
        interleaving = Interleaving(schedule, self._options.steady)
        return CaseComparison(matchup, interleaving, None, self._chance)


class _OneAfterAnother(Scheduler[_SelfComparison]):
    """Each case keeps its nodes until its own budget is spent."""

    def __init__(
        self, tasks: Sequence[_SelfComparison], options: Options, chance: random.Random
    ) -> None:
        super().__init__(tasks, options.progress)
        self._chance = chance

    def due(
        self, among: Iterable[_SelfComparison], under_way: Collection[_SelfComparison]
    ) -> list[_SelfComparison]:
        return [] if under_way else list(among)[:1]

    def priority(self, task: _SelfComparison) -> tuple[bool, float]:
        return False, 0.0

    def next_round(self, task: _SelfComparison) -> RoundRequest:
        def announce(what: str) -> None:
            doing = f"{task.name}: {what}"
            self.progress.show(Activity(doing, spent=task.seconds, budget=task.budget))

        # Each of the two schedules gets the rounds that an interval needs.
        seconds = task.budget / (2 * MIN_LAUNCHES)
        return RoundRequest(self._chance.randrange(1, 2**31), announce, seconds=seconds)

    def review(self, task: _SelfComparison, round: Round) -> None:
        super().review(task, round)
        if task.due is None:
            del self.open[task]


def _has_sample(comparison: CaseComparison) -> bool:
    """Whether it has had a round of the kind that its noise is to be given for."""
    return comparison.has_turns or bool(comparison.attempts and not comparison.interleaving.plan)


def _speed(comparison: CaseComparison) -> tuple[MetricSamples, RoundNoise]:
    """Its speed in each round, and what a comparison would know of that speed's noise."""
    (pair,) = comparison.pairs.values()
    sampled = samples(pair, comparison.rounds)
    sampled = sampled.turns or sampled.ordinary
    if (name := sampled.speed_metric) is None:
        raise TrainpaceError(f"{comparison.name} shows no speed; print a line for each step")
    speed = sampled.metrics[name]
    return speed, pair.round_noise(name, speed, FALSE_ALARM_RATE)


def _opening_rounds(comparison: CaseComparison, schedule: Schedule) -> int:
    """The ordinary round that turns began with, if they did."""
    return int(comparison.rounds[0].schedule != schedule)


def _noise(comparison: CaseComparison, options: Options) -> CaseNoise:
    speed, noise = _speed(comparison)
    changes = [math.log(head / base) for base, head in zip(speed.base, speed.head, strict=True)]
    error = math.sqrt(statistics.fmean(change**2 for change in changes))
    seconds = comparison.seconds / comparison.attempts
    opening = _opening_rounds(comparison, speed.schedule)
    detects = {
        budget: min_detectable_change(error, int(budget / seconds) - opening, noise)
        for budget in sorted({*_BUDGETS, options.budget or BUDGET_PER_CASE})
    }
    return CaseNoise(comparison.name, speed.schedule, len(changes), error, seconds, detects)


def _at_default_budget(noise: CaseNoise) -> float:
    change = noise.resolves[BUDGET_PER_CASE]
    return math.inf if change is None else change


def _advice(comparison: CaseComparison, options: Options) -> Iterator[str]:
    if comparison.interleaving.reason:
        yield f"turns would cancel the machine's drift, but {comparison.interleaving.reason}"
    elif comparison.interleaving.plan and not options.steady:
        yield "steadying, which --no-steady turned off, takes away luck that lasts a whole launch"
    paces = [traits.pace for round in comparison.rounds for traits in round.traits.values()]
    queued = max((pace.queued / pace.step for pace in paces), default=0.0)
    if queued > 0.02:
        yield f"the job spent {queued:.0%} of its time waiting for a processor; give it its own"
    first = comparison.runs[comparison.heads[0]][0]
    starting = (first.value(STARTUP_TIME) or 0) / first.seconds
    if starting > 0.5:
        yield f"{starting:.0%} of a launch is start-up; more steps would measure more in each"


def _budget_needed(comparison: CaseComparison, noise: CaseNoise, options: Options) -> str:
    speed, known = _speed(comparison)
    tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    needed = rounds_to_detect(noise.error, tolerance, known)
    if needed is None:
        return f"no budget resolves {tolerance * 100:g}%; raise --tolerance, or use another machine"
    budget = format_duration(
        (needed + _opening_rounds(comparison, speed.schedule)) * noise.round_seconds
    )
    return f"{noise.case} needs a budget of about {budget} to resolve {tolerance * 100:g}%"

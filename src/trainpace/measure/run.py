"""run and scale: launch the suite at this checkout a set number of times, and store the runs."""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from trainpace.execute.job import Executor, Job
from trainpace.measure.budget import Budget
from trainpace.measure.checkouts import Checkouts
from trainpace.measure.explaining import wanted_counts, with_counts
from trainpace.measure.loop import measure
from trainpace.measure.plan import LaunchPlan, plan_run, plan_scale
from trainpace.measure.scale import stored_scaling
from trainpace.measure.session import Session, open_session
from trainpace.measure.speedups import MeasuredSpeedups
from trainpace.measure.task import (
    OpenRound,
    Recorder,
    RoundRequest,
    Scheduler,
    Task,
    Variant,
    described,
    hardware_notes,
    not_measured,
    stop_notes,
)
from trainpace.model.comparison import Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Activity, Options
from trainpace.model.outcomes import Measurement, Scaling, ScalingOverrides
from trainpace.model.round import Round
from trainpace.model.run import Run
from trainpace.paddle_ce import launching, tasks
from trainpace.stats.judge import broken_limits
from trainpace.suite.load import Suite
from trainpace.suite.project import Project

SCALE_ROUNDS = 5  # by default


class Launches(Task):
    """A case that is compared with nothing. Its round is one launch."""

    def __init__(self, variant: Variant, counts: bool = False) -> None:
        """With `counts`, its first run gets the exact counts of one more launch."""
        super().__init__(variant.case.name, [variant])
        self.variant, self._counts = variant, counts

    def run_round(self, executor: Executor, request: RoundRequest, recorder: Recorder) -> Round:
        request.announce(self.name)
        current = OpenRound(self, request, recorder)
        job = replace(self.variant.job(request.seed), for_history=True)
        current.add(self.variant, self._launch(executor, job))
        return current.close()

    def _launch(self, executor: Executor, job: Job) -> Run:
        run = executor.launch(job)
        if run.failure == "command_missing":
            raise TrainpaceError(f"{run.source}: {run.cause}")
        is_wanted = wanted_counts(job.case, [run]) or (self._counts and run.is_countable)
        is_counted = is_wanted and not self.rounds and run.status == "ok"
        return with_counts(run, executor, job) if is_counted else run


class CeLaunches(Launches):
    """A Paddle CE task, which writes its KPIs to files and is judged by its own baselines."""

    def __init__(self, variant: Variant, task: tasks.CeTask) -> None:
        super().__init__(variant)
        self._task = task
        self._launches: list[launching.TaskLaunch] = []

    def results(self) -> list[Result]:
        return launching.task_results(self._task, self._launches)

    def _launch(self, executor: Executor, job: Job) -> Run:
        self._launches.append(launching.launch_task(self._task, job, executor))
        return self._launches[-1].run


class CountScheduler(Scheduler[Launches]):
    """A set number of launches for each case, within the budget. A failure ends a case."""

    def __init__(self, launches: Sequence[Launches], plan: LaunchPlan) -> None:
        super().__init__(launches, plan.options.progress)
        self._plan, self._budget = plan, Budget(plan.options, len(launches))
        self._first_seed = random.Random(plan.options.seed).randrange(1, 2**30)

    def due(self, among: Iterable[Launches], under_way: Collection[Launches]) -> list[Launches]:
        if self._plan.budget is None:
            return list(among)
        spent = self.seconds + sum(map(self.cost, under_way))
        promised = sum(
            self.cost(task) * max(self._lacking(task) - (task in under_way), 0)
            for task in self.open
        )

        def is_due(task: Launches) -> bool:
            if not self._lacking(task):
                return self.cost(task) <= self._budget.target - spent - promised
            left = self._budget.limit - spent
            is_last = self._lacking(task) == 1
            return not task.rounds or (left > 0 and (is_last or self.cost(task) <= left))

        return list(filter(is_due, among))

    def priority(self, task: Launches) -> tuple[bool, float]:
        # With no budget to run out, every launch is one that the case is sure to get.
        plan, rounds = self._plan, len(task.rounds)
        return plan.budget is not None and rounds >= plan.min_rounds, rounds

    def next_round(self, task: Launches) -> RoundRequest:
        def announce(name: str) -> None:
            rounds, cases = self._plan.rounds, len(self.tasks)
            doing = name + (f", round {len(task.rounds) + 1}" if rounds > 1 else "")
            expected = self.usual_round * rounds * cases or None
            done = cases - len(self.open)
            self.progress.show(Activity(doing, cases, done, self.seconds, expected))

        if self._plan.budget is not None and self._lacking(task):
            self._budget.expect(self.seconds + self.cost(task))
        return RoundRequest(self._first_seed + len(task.rounds), announce)

    def review(self, task: Launches, round: Round) -> None:
        super().review(task, round)
        if round.runs[0].status != "ok" or len(task.rounds) >= self._plan.rounds:
            del self.open[task]
        if self._plan.budget is not None:
            self._forecast()

    def runs(self) -> dict[Variant, list[Run]]:
        """A case that the cluster never ran gets a failure that is shown, and not stored."""
        runs = {task.variant: task.runs[task.variant] for task in self.tasks}
        for task, why in self.abandoned.items():
            if not task.rounds:
                runs[task.variant] = [Run(task.name, "failed", cause=not_measured(why))]
        return runs

    def notes(self) -> list[str]:
        return [
            f"{task.name} had {len(task.rounds)} of {self._plan.rounds} launches, since {why}"
            for task, why in self.abandoned.items()
            if task.rounds
        ]

    def _lacking(self, task: Launches) -> int:
        return max(self._plan.min_rounds - len(task.rounds), 0)

    def _forecast(self) -> None:
        """Says as early as it can be known that the budget will be passed, or is too small."""
        plan, budget = self._plan, self._budget

        def seconds_for(launches: int) -> float:
            more = (self.cost(task) * max(launches - len(task.rounds), 0) for task in self.open)
            return self.seconds + sum(more)

        if self.open and plan.rounds > 1 and seconds_for(plan.rounds) > budget.limit:
            budget.falls_short(seconds_for(plan.rounds), f"{plan.rounds} launches of each case")
        budget.expect(seconds_for(1 if plan.options.budget else plan.min_rounds))


def run_suite(options: Options | None = None, rounds: int = 1) -> Measurement:
    """Launch each case `rounds` times, and add the runs to the history."""
    options = options or Options()
    project = Project.find(options)
    if project.tasks:
        return _run_ce_tasks(project, options, rounds)
    plan = plan_run(project, options, rounds)
    with open_session(project, options) as session:
        measurement, speedups, _ = _launch_suite(plan, session, counts=options.counts)
    return replace(measurement, notes=(*measurement.notes, *speedups.assumptions()))


def scale_suite(
    options: Options | None = None,
    rounds: int = SCALE_ROUNDS,
    overrides: ScalingOverrides | None = None,
) -> Scaling:
    """Launch each size of the suite's benchmarks. With no suite, the stored runs are shown."""
    options = options or Options()
    project = Project.find(options)
    if not (options.suite or project.suite_file.exists()):
        return stored_scaling(options, overrides, instead_of=project.suite_file)
    plan = plan_scale(project, options, rounds)
    with open_session(project, options) as session:
        measurement, speedups, scheduler = _launch_suite(plan, session, overrides)
    notes = measurement.notes
    if scheduler.open:
        notes += (f"the budget left room for fewer than {rounds} launches of some sizes",)
    return Scaling(
        tuple(speedups.curves()),
        measurement.side,
        measurement.machine,
        notes,
        measurement.broken,
        scheduler.seconds,
        method_notes=measurement.method_notes,
    )


def _launch_suite(
    plan: LaunchPlan,
    session: Session,
    overrides: ScalingOverrides | None = None,
    counts: bool = False,
) -> tuple[Measurement, MeasuredSpeedups, CountScheduler]:
    here, recorder = Checkouts(session, plan.suite).here(), session.recorder()
    apart = plan.project.why_not_mainline(here.side)
    variants = [Variant(case, here, mainline=apart is None) for case in plan.cases]
    scheduler = CountScheduler([Launches(variant, counts) for variant in variants], plan)
    measure(scheduler, session.pool, recorder)
    speedups = MeasuredSpeedups(scheduler.runs(), plan.suite.speedup_baselines, overrides)
    speedups.store(recorder)
    runs = tuple(speedups.runs())
    broken = [
        result
        for task in scheduler.tasks
        for result in broken_limits(task.variant.case, task.runs[task.variant])
    ]
    notes = [*plan.notes, *here.notes, *scheduler.notes(), *speedups.notes()]
    measurement = Measurement(
        runs,
        (*broken, *speedups.broken_limits()),
        described(here.side, variants),
        recorder.machine_of(variants),
        (*notes, *hardware_notes(variants), *_apart_notes(apart)),
        method_notes=tuple(stop_notes(runs)),
    )
    return measurement, speedups, scheduler


def _run_ce_tasks(project: Project, options: Options, rounds: int) -> Measurement:
    if options.on != "local":
        raise TrainpaceError(f"Paddle CE tasks run on this machine only, not --on {options.on}")
    if options.steps or options.duration:
        raise TrainpaceError(
            "a Paddle CE task writes its KPIs at its end, so --steps and --duration cannot stop "
            "it early; bound it with --timeout"
        )
    chosen = tasks.chosen_tasks(tasks.tasks_of(project), options)
    plan = LaunchPlan(
        project=project,
        options=options,
        suite=Suite(()),
        cases=[options.adjust(task.case()) for task in chosen],
        rounds=rounds,
        budget=options.budget,
    )
    with open_session(project, options) as session:
        here = Checkouts(session, plan.suite).here()
        apart = project.why_not_mainline(here.side)
        launches = [
            CeLaunches(Variant(case, here.in_folder(task.folder), mainline=apart is None), task)
            for case, task in zip(plan.cases, chosen, strict=True)
        ]
        scheduler = CountScheduler(launches, plan)
        measure(scheduler, session.pool, session.recorder())
    runs = scheduler.runs()
    results = tuple(result for task in launches for result in task.results())
    return Measurement(
        tuple(run for of_task in runs.values() for run in of_task),
        tuple(result for result in results if result.verdict in ("regression", "failed")),
        described(here.side, runs),
        session.machine,
        _apart_notes(apart),
        results,
    )


def _apart_notes(why: str | None) -> tuple[str, ...]:
    return (f"stored apart from the main line's history: {why}",) if why else ()

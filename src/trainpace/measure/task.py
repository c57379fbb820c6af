"""The nouns of the measuring loop: a variant, a task, its scheduler, and the recorder."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from trainpace.execute.job import Executor, Job
from trainpace.model.case import Case
from trainpace.model.comparison import Report, Side
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import Bisection
from trainpace.model.machine import Machine, RunEnvironment
from trainpace.model.options import Progress
from trainpace.model.round import Occasion, Round, StoredReport, new_uid
from trainpace.model.run import Context, Run
from trainpace.model.secrets import remember
from trainpace.repo.worktree import WorkTree
from trainpace.store.rows import StoredRun

_USE_OUTPUT = "have it write checkpoints to {output}, which starts empty"


@dataclass(frozen=True)
class Checkout:
    """One side's code, ready to run."""

    side: Side
    environment: RunEnvironment
    suite_folder: Path = Path()  # what a case's `venv` is relative to
    reset: Callable[[], None] = lambda: None  # undoes what a launch wrote
    build_failure: Run | None = None
    notes: tuple[str, ...] = ()
    # Lends a work tree like this one, which nothing else is using.
    borrow: Callable[[], contextlib.AbstractContextManager[WorkTree]] | None = None

    def in_folder(self, folder: Path) -> "Checkout":
        return replace(self, environment=replace(self.environment, folder=folder))

    def in_tree(self, tree: WorkTree) -> "Checkout":
        environment, root = self.environment, self.environment.root
        assert root

        def moved(path: Path) -> Path:
            return tree.folder / path.relative_to(root) if path.is_relative_to(root) else path

        packages = {name: moved(folder) for name, folder in environment.packages.items()}
        environment = replace(
            environment, folder=moved(environment.folder), root=tree.folder, packages=packages
        )
        return replace(self, environment=environment, reset=tree.reset)


def built_environment(path: Path) -> Path:
    folder = path.expanduser().absolute()
    if not (folder / "bin").is_dir():
        raise TrainpaceError(f"{folder} is not a built environment: it has no bin folder")
    return folder


class Variant:
    """One case on one side's checkout, and what the nodes that ran it are like."""

    def __init__(
        self, case: Case, checkout: Checkout, caches: Path | None = None, mainline: bool = False
    ) -> None:
        """`caches` is a folder for the side's compilers."""
        remember(case.command, {**case.params, **case.env})
        if case.venv:
            venv = built_environment(checkout.suite_folder / case.venv)
            checkout = replace(checkout, environment=replace(checkout.environment, venv=venv))
        self.case, self.checkout, self.mainline = case, checkout, mainline
        self.side = checkout.side.name
        self.machines: list[Machine] = []  # of its leases, the present one last
        self.software: Mapping[str, str] = {}
        self.check: Callable[[Run], None] = lambda run: None  # raises if it ran the wrong thing
        self._caches = caches

    def job(self, seed: int) -> Job:
        checkout = self.checkout
        return Job(
            self.case,
            checkout.environment,
            seed,
            self.side,
            caches=self._caches,
            reset=checkout.reset,
        )

    @property
    def build_failure(self) -> Run | None:
        """The run that stands for each of its launches, if it cannot be launched."""
        failure = self.checkout.build_failure
        return failure and replace(failure, source=self.case.name)

    def detect_environment(self, executor: Executor) -> None:
        """Learn about new nodes now, so that losing them after a run cannot lose the run."""
        machine = executor.machine()
        self.software = {} if self.build_failure else executor.software(self.job(0))
        self.machines = [*(earlier for earlier in self.machines if earlier != machine), machine]

    @contextlib.contextmanager
    def in_own_tree(self) -> Iterator[None]:
        """Beside other cases, whose files it must not see, and whose reset must not reach it."""
        shared = self.checkout
        if shared.borrow is None:
            yield
            return
        with shared.borrow() as tree:
            self.checkout = shared.in_tree(tree)
            try:
                yield
            finally:
                self.checkout = shared


class Recorder:
    """Stores the runs and rounds that one report rests on, and then the report."""

    def __init__(
        self, store: Callable[[StoredRun | Round | StoredReport], None], machine: Machine
    ) -> None:
        """`machine` is this one. It stands in for the nodes of a variant that never got any."""
        self._store, self._machine = store, machine
        self.comparison = new_uid()

    def add_run(self, variant: Variant, run: Run, round_uid: str | None = None) -> None:
        side, machine = variant.checkout.side, self.machine_of([variant])
        context = Context(
            datetime.now(UTC),
            machine,
            side.commit,
            side.dirty,
            variant.mainline,
            variant.software,
            round_uid,
        )
        self._store(StoredRun(run, context))

    def add_round(self, round: Round) -> None:
        self._store(round)

    def add_report(
        self, report: Report, occasion: Occasion, bisection: Bisection | None = None
    ) -> None:
        self._store(StoredReport(self.comparison, datetime.now(UTC), report, occasion, bisection))

    def machine_of(self, variants: Iterable[Variant]) -> Machine:
        machines = (variant.machines[-1] for variant in variants if variant.machines)
        return next(machines, self._machine)


@dataclass(frozen=True)
class RoundRequest:
    """What a scheduler asks of a task's next round."""

    seed: int
    announce: Callable[[str], None]  # shows what is being launched
    run_on_seconds: float | None = None  # go on past the stop, for about this long
    # What the round should take at most, start-up included, where the suite leaves its length open.
    seconds: float | None = None
    uid: str = field(default_factory=new_uid)


class Task(ABC):
    """One case that wants rounds. All its variants run on the nodes of one lease."""

    def __init__(self, name: str, variants: Sequence[Variant]) -> None:
        self.name, self.variants = name, list(variants)
        self.rounds: list[Round] = []
        self.runs: dict[Variant, list[Run]] = {variant: [] for variant in variants}
        self.seconds = 0.0

    @abstractmethod
    def run_round(self, executor: Executor, request: RoundRequest, recorder: Recorder) -> Round:
        """Launch one round. If NodeLost is raised, the task is as it was before."""

    @property
    def last_round_seconds(self) -> float:
        """What its next round is likely to take. A round that ran on is no guide to that."""
        return next((round.seconds for round in reversed(self.rounds) if not round.ran_on), 0.0)

    @property
    def can_launch(self) -> bool:
        return not all(variant.build_failure for variant in self.variants)

    def record_build_failure(self, request: RoundRequest, recorder: Recorder) -> Round:
        """In place of a round, where no variant can be launched."""
        current = OpenRound(self, request, recorder)
        for variant in self.variants:
            assert variant.build_failure
            current.add(variant, variant.build_failure)
        return current.close()

    def add(self, round: Round) -> None:
        self.rounds.append(round)
        self.seconds += round.seconds
        for variant, runs in self.runs.items():
            runs += round.runs_of(variant.side)

    def judge(self) -> None:  # noqa: B027
        """Bring up to date what the rounds show. Plain launches have nothing to judge."""


class OpenRound:
    """A round that is being launched. Each run is stored as soon as it ends."""

    def __init__(self, task: Task, request: RoundRequest, recorder: Recorder) -> None:
        self._task, self._request, self._recorder = task, request, recorder
        self.runs: dict[Variant, Run] = {}

    def runs_so_far(self, variant: Variant) -> list[Run]:
        """Those of earlier rounds, and of this one."""
        return [*self._task.runs[variant], *filter(None, [self.runs.get(variant)])]

    def add(self, variant: Variant, run: Run) -> None:
        variant.check(run)
        run = self.runs[variant] = self._checked(variant, replace(run, side=variant.side))
        self._recorder.add_run(variant, run, self._request.uid)
        variant.checkout.reset()

    def close(self) -> Round:
        runs = tuple(self.runs.values())
        return Round(
            runs,
            self._task.name,
            self._recorder.comparison,
            len(self._task.rounds),
            self._request.seed,
            seconds=sum(run.seconds for run in runs),
            uid=self._request.uid,
        )

    def _checked(self, variant: Variant, run: Run) -> Run:
        """With a word on any sign that it did not start clean."""
        if run.failure == "no_steps" and self._folder_was_used(variant):
            hint = f"it may have resumed from an earlier launch's checkpoint; {_USE_OUTPUT}"
            return replace(run, cause=f"printed no steps: {hint}")
        if _starts_late(run, self._task.runs[variant]):
            hint = f"it started past its first step, as if resumed from a checkpoint; {_USE_OUTPUT}"
            return replace(run, warnings=(*run.warnings, hint))
        return run

    def _folder_was_used(self, variant: Variant) -> bool:
        return any(
            run.status == "ok"
            for other in self._task.variants
            if other.checkout.environment.folder == variant.checkout.environment.folder
            for run in self.runs_so_far(other)
        )


def _starts_late(run: Run, earlier: Sequence[Run]) -> bool:
    """Whether it began later than the first launch did. A script may count from any step."""
    first = next((other.first_step for other in earlier if other.first_step is not None), None)
    if run.first_step is None or first is None or run.first_step <= first:
        return False
    recorded = [series.steps for series in run.metrics.values() if series.origin != "sampled"]
    gaps = [int(np.diff(steps).max()) for steps in recorded if len(steps) > 1]
    return run.first_step > first + max(gaps, default=0)


T = TypeVar("T", bound=Task)


class Scheduler(ABC, Generic[T]):
    """Decides which tasks get another round. The dispatcher finds nodes for them."""

    def __init__(self, tasks: Sequence[T], progress: Progress) -> None:
        self.tasks, self.progress = list(tasks), progress
        self.open = dict.fromkeys(tasks)  # those that want another round
        self.abandoned: dict[T, str] = {}  # with why the cluster gave each no more rounds
        self.seconds = 0.0  # of all tasks together, even where they ran side by side
        self._timed_rounds = 0

    @abstractmethod
    def due(self, among: Iterable[T], under_way: Collection[T]) -> list[T]:
        """Those that may have a round, once the budget has paid for the ones under way."""

    @abstractmethod
    def priority(self, task: T) -> tuple[bool, float]:
        """Whether it has had the rounds that every task gets, and how much it has been served.
        The least goes first."""

    @abstractmethod
    def next_round(self, task: T) -> RoundRequest: ...

    def review(self, task: T, round: Round) -> None:
        """Charge the round to the budget. A subclass also closes the task if it is done."""
        self.seconds += round.seconds
        self._timed_rounds += round.seconds > 0

    @property
    def usual_round(self) -> float:
        """The mean seconds of a round, which is the guess for a task that has had none."""
        return self.seconds / max(self._timed_rounds, 1)

    def cost(self, task: T) -> float:
        """The seconds that its next round is likely to take."""
        return task.last_round_seconds if task.rounds else self.usual_round

    def abandon(self, task: T, why: str) -> None:
        """It can have no more rounds, through no fault of its code."""
        if task in self.open:
            self.abandoned[task] = why
            del self.open[task]


def not_measured(why: str) -> str:
    return f"not measured, through no fault of the code: {why}"


def described(side: Side, variants: Iterable[Variant]) -> Side:
    """With the software that the first of its variants to get nodes found there."""
    software = (v.software for v in variants if v.side == side.name and v.machines)
    return replace(side, software=next(software, side.software))


def hardware_notes(variants: Iterable[Variant]) -> list[str]:
    """How many processors a lease has goes with its case. Their model should not."""
    machines = (machine for variant in variants for machine in variant.machines)
    models = {", ".join(filter(None, [machine.cpu, machine.gpu])): None for machine in machines}
    if len(models) < 2:
        return []
    return [
        f"the nodes differ in hardware ({'; '.join(models)}): the sides of a round always shared "
        "theirs, but a speed-up, a limit or a level may mix them"
    ]


def stop_notes(runs: Iterable[Run]) -> list[str]:
    stopped = {run.source: run.last_step for run in runs if run.stop == "steady"}
    if not stopped:
        return []
    name, step = next(iter(stopped.items()))
    which = f"{name} was" if len(stopped) == 1 else f"{len(stopped)} cases, such as {name}, were"
    return [
        f"{which} stopped at step {step}, once steady long enough; "
        "set `steps` or `duration` to measure more"
    ]

"""Gets nodes from a pool for each task in turn, or for several at once.

The pool places the tasks. Only their order is chosen here, and what happens when nodes are lost.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic

from trainpace.execute.job import Executor, Job, NodeLost, Pool, Unplaceable, WorkerThreads
from trainpace.measure.task import Scheduler, T, Task
from trainpace.model.case import Topology
from trainpace.model.machine import Machine
from trainpace.model.round import JobTraits, TurnPlan, TurnRequest, TurnRound
from trainpace.model.run import Run

# A task is given up after losing its nodes this often without getting any further.
_MAX_LOSSES = 3
# Nodes take time to get, so a task has this many rounds on them before it makes way.
_ROUNDS_PER_LEASE = 3


def dispatcher_for(pool: Pool, scheduler: Scheduler[T]) -> "Dispatcher[T]":
    if pool.side_by_side() > 1:
        return ParallelDispatcher(pool, scheduler)
    return SerialDispatcher(pool, scheduler)


def _topology(task: Task) -> Topology:
    cases = [variant.case for variant in task.variants]
    return max(case.nodes for case in cases), max(case.devices for case in cases)


class Dispatcher(ABC, Generic[T]):
    """Lends nodes to the tasks that a scheduler says are due."""

    def __init__(self, pool: Pool, scheduler: Scheduler[T]) -> None:
        self._pool, self._scheduler = pool, scheduler
        self._losses: Counter[T] = Counter()
        self._furthest: Counter[T] = Counter()  # the most rounds that it had at any loss

    @abstractmethod
    def run(self, work: Callable[[T], None]) -> None:
        """Call `work` for each task that is due, until none is. It takes the task's lease."""

    @abstractmethod
    def lease(self, task: T) -> contextlib.AbstractContextManager[Executor]: ...

    @abstractmethod
    def keeps_lease(self, task: T) -> bool:
        """Whether the task's next round is to run on the nodes that it holds."""

    def _nodes(self, task: T) -> contextlib.AbstractContextManager[Executor]:
        cases = (variant.case for variant in task.variants)
        largest = max(cases, key=lambda case: case.nodes * case.devices)
        return self._pool.lease(*_topology(task), largest)

    def _recover(self, task: T, error: NodeLost | Unplaceable) -> None:
        if isinstance(error, Unplaceable):
            return self._scheduler.abandon(task, f"there is no place for it: {error}")
        if len(task.rounds) > self._furthest[task]:
            self._furthest[task], self._losses[task] = len(task.rounds), 0
        self._losses[task] += 1
        if self._losses[task] >= _MAX_LOSSES:
            why = f"the cluster lost its nodes {_MAX_LOSSES} times in a row: {error}"
            return self._scheduler.abandon(task, why)
        return self._scheduler.progress.say(f"{task.name}: lost its nodes ({error}); trying again")


class SerialDispatcher(Dispatcher[T]):
    """One task at a time, in the caller's thread, where signals reach the launch."""

    def run(self, work: Callable[[T], None]) -> None:
        while task := self._next():
            try:
                work(task)
            except (NodeLost, Unplaceable) as error:
                self._recover(task, error)

    @contextlib.contextmanager
    def lease(self, task: T) -> Iterator[Executor]:
        with self._nodes(task) as executor:
            for variant in task.variants:
                variant.detect_environment(executor)
            try:
                yield executor
            except NodeLost:
                for variant in task.variants:
                    variant.checkout.reset()
                raise

    def keeps_lease(self, task: T) -> bool:
        return self._next() is task

    def _next(self) -> T | None:
        due = self._scheduler.due(self._scheduler.open, ())
        return min(due, key=self._scheduler.priority, default=None)


class ParallelDispatcher(Dispatcher[T]):
    """As many tasks at once as the pool allows, with a thread for each lease."""

    def __init__(self, pool: Pool, scheduler: Scheduler[T]) -> None:
        super().__init__(pool, scheduler)
        self._workers, self._room = pool.workers(), pool.side_by_side()
        self._topologies = {task: _topology(task) for task in scheduler.tasks}
        self._under_way: dict[T, int] = {}  # with the rounds that it has begun on this lease
        self._waiting: dict[T, int] = {}  # oldest first, with how many later requests were served
        self._errors: list[BaseException] = []

    def run(self, work: Callable[[T], None]) -> None:
        self._work = work
        try:
            self._start(lambda: None)
            self._workers.join()
        except BaseException:
            self._stop()
            self._workers.join()
            raise
        if self._errors:
            raise self._errors[0]

    @contextlib.contextmanager
    def lease(self, task: T) -> Iterator[Executor]:
        workers = self._workers
        with workers.unlocked(), self._nodes(task) as nodes, contextlib.ExitStack() as trees:
            for variant in task.variants:
                trees.enter_context(variant.in_own_tree())
            with workers.lock:
                self._served(task)
                executor = _LockReleasingExecutor(nodes, workers)
                for variant in task.variants:
                    variant.detect_environment(executor)
                yield executor

    def keeps_lease(self, task: T) -> bool:
        rounds = self._under_way[task]
        self._under_way[task] += 1
        if not rounds:
            return True
        self._request_more()
        if self._workers.stopping or task not in self._scheduler.open:
            return False
        wanted = self._waiting or len(self._under_way) >= self._room
        if wanted and rounds >= _ROUNDS_PER_LEASE and self._scheduler.priority(task)[0]:
            return False
        others = [other for other in self._under_way if other is not task]
        return bool(self._scheduler.due([task], others))

    def _stop(self) -> None:
        self._workers.stopping = True
        self._pool.interrupt()

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
                self._request_more()
            except BaseException as error:
                self._errors.append(error)
                with self._workers.unlocked():
                    self._stop()

        self._workers.start(guarded)

    def _request_more(self) -> None:
        while len(self._under_way) < self._room and not (self._workers.stopping or self._starving):
            idle = (task for task in self._scheduler.open if task not in self._under_way)
            if not (due := self._scheduler.due(idle, self._under_way)):
                return
            task = self._first(due)
            self._under_way[task] = self._waiting[task] = 0
            self._start(functools.partial(self._serve, task))

    def _first(self, due: list[T]) -> T:
        """Largest first, so that small cases are left to fill the gaps and the end.

        One topology gets at most half of the requests, or what it leaves free would stay idle.
        """
        queued = Counter(self._topologies[task] for task in self._waiting)

        def order(task: T) -> tuple[bool, bool, float, float]:
            served, amount = self._scheduler.priority(task)
            nodes, devices = topology = self._topologies[task]
            size = 0 if served else nodes * devices
            return served, 2 * queued[topology] >= self._room, -size, amount

        return min(due, key=order)

    @property
    def _starving(self) -> bool:
        """A pool may serve whatever fits, so a large case gets its nodes only if requests stop."""
        return next(iter(self._waiting.values()), 0) >= self._room

    def _serve(self, task: T) -> None:
        try:
            self._work(task)
        except (NodeLost, Unplaceable) as error:
            if not self._workers.stopping:
                self._recover(task, error)
        finally:
            self._waiting.pop(task, None)
            del self._under_way[task]

    def _served(self, task: T) -> None:
        for earlier in self._waiting:
            if earlier is task:
                break
            self._waiting[earlier] += 1
        del self._waiting[task]
        self._request_more()


class _LockReleasingExecutor:
    """An executor whose caller leaves the lock to the other tasks during each call."""

    def __init__(self, executor: Executor, workers: WorkerThreads) -> None:
        self._executor, self._workers = executor, workers

    def launch(self, job: Job) -> Run:
        with self._unlocked():
            run = self._executor.launch(job)
        return self._unless_interrupted(run)

    def observe(self, job: Job) -> tuple[Run, JobTraits | None]:
        with self._unlocked():
            run, traits = self._executor.observe(job)
        return self._unless_interrupted(run), traits

    def why_no_turns(self) -> str | None:
        with self._unlocked():
            return self._executor.why_no_turns()

    def take_turns(self, jobs: Sequence[Job], plan: TurnPlan) -> TurnRound:
        with self._unlocked():
            return self._executor.take_turns(jobs, plan)

    def open_turns(self, jobs: Sequence[Job], request: TurnRequest) -> TurnRound:
        with self._unlocked():
            return self._executor.open_turns(jobs, request)

    def machine(self) -> Machine:
        with self._unlocked():
            return self._executor.machine()

    def software(self, job: Job) -> Mapping[str, str]:
        with self._unlocked():
            return self._executor.software(job)

    def _unlocked(self) -> contextlib.AbstractContextManager[None]:
        if self._workers.stopping:
            raise NodeLost("interrupted")
        return self._workers.unlocked()

    def _unless_interrupted(self, run: Run) -> Run:
        """Ctrl-C may reach a job before the pool hears of it. That is no crash of the code."""
        if self._workers.stopping and run.status != "ok":
            raise NodeLost("interrupted")
        return run

"""What to launch, the interfaces of what launches it and lends it nodes, and their threads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from trainpace.model.case import Case
from trainpace.model.machine import Machine, RunEnvironment
from trainpace.model.profile import Window


class WorkerThreads:
    """Only the thread that holds `lock` runs trainpace's own code, which so needs no other lock.

    A thread gives it up while it waits for nodes or for a job.
    """

    def __init__(self) -> None:
        self.stopping = False
        self.lock = threading.Lock()
        self._changed = threading.Condition()
        self._working = 0

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                with self.lock:
                    work()
            finally:
                with self._changed:
                    self._working -= 1
                    self._changed.notify_all()

        with self._changed:
            # A daemon, so that a second Ctrl-C need not wait for a cluster that does not answer.
            threading.Thread(target=run, name="trainpace-case", daemon=True).start()
            self._working += 1

    def join(self) -> None:
        """Wait for all that was started, and for all that it started. Signals get through."""
        with self._changed:
            while self._working > 0:
                self._changed.wait(0.2)

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()


if TYPE_CHECKING:  # these need NumPy, which a node may lack
    from trainpace.model.round import JobTraits, TurnPlan, TurnRequest, TurnRound
    from trainpace.model.run import Run, StepScale

NOT_FOUND = 127  # a shell's exit code for a command that it cannot find


@dataclass(frozen=True)
class Job:
    """One launch of one case, with all that is needed to start it and to know when to stop it."""

    case: Case
    site: RunEnvironment
    seed: int
    side: str = ""
    # Where an earlier launch of the case was stopped for being steady. Stopping there again
    # makes every launch measure the same steps.
    steady_at: int | None = None
    caches: Path | None = None  # for this side's compilers; None leaves them where they are
    # How far the base has got, and its longest wait for a step. They tell a hang from a pause.
    base_step: int | None = None
    base_gap: float = 0.0
    # False where the results are in files. The job then runs to its end, whatever it prints, and
    # its run has no metrics.
    reads_steps: bool = True
    # Undoes what the job has written, before it is started again after Ctrl-Z.
    reset: Callable[[], None] = field(default=lambda: None, compare=False)
    # Its run joins a history, so it runs as far as its log alone would have needed, and keeps any
    # step that the log numbers.
    for_history: bool = False
    seconds: float | None = None  # after which a few steady steps are enough, to keep the budget
    scale: StepScale | None = None  # of its hooks' steps, in place of what its log would show
    profile: Sequence[Window] = ()  # they need a `scale`, and spoil its timing

    @property
    def has_hooks(self) -> bool:
        return self.case.hooks and self.reads_steps


class Executor(Protocol):
    """Runs jobs on one machine, or on the nodes of one lease."""

    def launch(self, job: Job) -> Run:
        """Run the job alone. Whatever the job does, no process of it is left afterwards."""

    def observe(self, job: Job) -> tuple[Run, JobTraits | None]:
        """Run it alone, and also learn what taking turns needs to know, if that can be seen."""

    def why_no_turns(self) -> str | None:
        """Why nothing can take turns here, if so."""

    def take_turns(self, jobs: Sequence[Job], plan: TurnPlan) -> TurnRound:
        """Keep all the jobs alive, and let one run at a time."""

    def open_turns(self, jobs: Sequence[Job], request: TurnRequest) -> TurnRound:
        """Start the jobs one by one, and go over to turns if their hooks show that to be sound.

        The first job that cannot take turns goes on as an ordinary launch, `TurnRound.alone`.
        """

    def machine(self) -> Machine:
        """The hardware that the jobs get."""

    def software(self, job: Job) -> Mapping[str, str]:
        """Versions of Python and the frameworks, as the job would find them."""


class Pool(Protocol):
    """The nodes that jobs run on, each lent to one case at a time."""

    def side_by_side(self) -> int:
        """How many leases may be held or awaited at once. With 1, no thread is needed."""

    def workers(self) -> WorkerThreads:
        """The threads that hold leases side by side."""

    def lease(self, nodes: int, devices: int, case: Case) -> AbstractContextManager[Executor]:
        """Wait for these nodes, with that many devices each, that no other lease holds.

        Every launch of the executor runs on the same ones. Any thread may call this.
        """

    def interrupt(self) -> None:
        """End every launch and every wait, which then raise NodeLost. Any thread may call this."""


class NodeLost(Exception):
    """A node went away under a job. It is no fault of the code, and the lease is of no more use."""


class Unplaceable(Exception):
    """The pool can never hold the case, or did not make room for it in time."""

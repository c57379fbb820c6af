"""Runs jobs on this machine."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

from trainpace.execute import host
from trainpace.execute.cleanup import Suspended, noticing_suspension
from trainpace.execute.environment import ranks_on_node, site_environment
from trainpace.execute.gpu import Gpus
from trainpace.execute.hooked_turns import HookedRound
from trainpace.execute.job import Executor, Job, WorkerThreads
from trainpace.execute.logfile import LogFile
from trainpace.execute.processes import ProcessTree
from trainpace.execute.running import LocalJob
from trainpace.execute.traits import TraitSampler
from trainpace.execute.turns import take_turns
from trainpace.model.case import Case, Command
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Machine, RunEnvironment
from trainpace.model.round import JobTraits, TurnPlan, TurnRequest, TurnRound
from trainpace.model.run import Run
from trainpace.model.secrets import remember

T = TypeVar("T")

_MOST_PROCESSES = 128  # each takes up to five descriptors, and select() stops at 1,024
ONE_MACHINE = (
    "its nodes all ran on this one machine, so its speed is not that of a cluster; "
    "use --on ray or --on slurm"
)


class LocalPool:
    """This machine as a `Pool`, which one case has to itself. Use it from the main thread."""

    def __init__(self, logs: Path, label: str) -> None:
        self.executor = LocalExecutor(logs, label)

    def side_by_side(self) -> int:
        return 1

    def workers(self) -> WorkerThreads:
        return WorkerThreads()

    @contextlib.contextmanager
    def lease(self, nodes: int, devices: int, case: Case) -> Iterator[Executor]:
        yield self.executor.for_case(case)

    def interrupt(self) -> None:
        """Nothing to do: an exception in the main thread ends the launch that it is in."""


class LocalExecutor:
    """The `Executor` of this machine. `label` is the user's name for the machine."""

    def __init__(self, logs: Path, label: str = "") -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs, self._label = logs.resolve(), label
        self._gpus = Gpus()
        self._software: dict[object, Mapping[str, str]] = {}

    def for_case(self, case: Case) -> Self:
        """For launches like this case's."""
        _require_fit(case, self._gpus)
        executor = copy.copy(self)
        executor._gpus = self._gpus.for_case(case)
        return executor

    def launch(self, job: Job) -> Run:
        return _undisturbed([job], lambda check: self._launch(job, check, observe=False))[0]

    def observe(self, job: Job) -> tuple[Run, JobTraits | None]:
        return _undisturbed([job], lambda check: self._launch(job, check, observe=True))

    def why_no_turns(self) -> str | None:
        if not host.threads_are_visible():
            return "this system lacks Linux's scheduler statistics"
        return None

    def take_turns(self, jobs: Sequence[Job], plan: TurnPlan) -> TurnRound:
        logs, gpus = self._logs, self._gpus
        if not plan.by_hooks:
            return _undisturbed(jobs, lambda check: take_turns(jobs, plan, logs, gpus, check))
        turns = _undisturbed(jobs, lambda check: HookedRound(jobs, logs, gpus, check).follow(plan))
        return replace(turns, runs=tuple(_with_warning(jobs[0], run) for run in turns.runs))

    def open_turns(self, jobs: Sequence[Job], request: TurnRequest) -> TurnRound:
        logs, gpus = self._logs, self._gpus
        for job in jobs:
            _require_fit(job.case, gpus)
        turns = _undisturbed(jobs, lambda check: HookedRound(jobs, logs, gpus, check).open(request))
        alone = turns.alone and (_with_warning(jobs[0], turns.alone[0]), turns.alone[1])
        runs = tuple(_with_warning(jobs[0], run) for run in turns.runs)
        return replace(turns, runs=runs, alone=alone)

    def machine(self) -> Machine:
        return host.describe_machine(self._gpus, self._label)

    def software(self, job: Job) -> Mapping[str, str]:
        env = site_environment(job.site, job.case.env)
        python = host.python_of(job.case.command, job.site.folder, env)
        key = python, job.site.layer
        if key not in self._software:
            self._software[key] = host.describe_software(python, env) if python else {}
        return self._software[key]

    def _launch(
        self, job: Job, check: Callable[[], None], observe: bool
    ) -> tuple[Run, JobTraits | None]:
        _require_fit(job.case, self._gpus)
        with LocalJob(job, self._logs, self._gpus, check) as running:
            sampler = TraitSampler(running, self._gpus, self._logs) if observe else None
            run = running.watch(sampler.sample if sampler else None)
            traits = sampler.traits() if sampler and run.status == "ok" else None
        return _with_warning(job, run), traits


def _with_warning(job: Job, run: Run) -> Run:
    return replace(run, warnings=(*run.warnings, ONE_MACHINE)) if job.case.nodes > 1 else run


def run_to_end(
    command: Command, site: RunEnvironment, log: Path, extra: Mapping[str, str] | None = None
) -> int:
    """Run a command that is not measured, such as a build, and give its exit code."""
    remember(command)
    env = site_environment(site, {"TERM": "dumb", **(extra or {})})  # its log is for people to read
    with contextlib.closing(LogFile(log)) as file, ProcessTree(command, site.folder, env) as tree:
        while (data := tree.read(1.0)) is not None:
            file.write(data)
            file.flush()
        file.write((tree.start_error or "").encode())
        return tree.exit_code or 0


def _undisturbed(jobs: Sequence[Job], measure: Callable[[Callable[[], None]], T]) -> T:
    """Ctrl-Z ends what is being measured before trainpace stops; `fg` starts it afresh."""
    while True:
        try:
            with noticing_suspension() as check:
                return measure(check)
        except Suspended as suspended:
            for job in jobs:
                job.reset()
            suspended.obey()


def _process_count(case: Case) -> int:
    return case.nodes * len(ranks_on_node(case, 0))


def _require_fit(case: Case, gpus: Gpus) -> None:
    wanted, visible = case.nodes * case.devices, gpus.for_case(case).visible
    if visible and wanted > len(visible):
        raise TrainpaceError(
            f"{case.name} needs {wanted} GPUs, and this machine has {len(visible)} for it; leave "
            'it out with -k, use --on ray or --on slurm, or give it CUDA_VISIBLE_DEVICES = "" in '
            "`env` to run on CPUs"
        )
    if _process_count(case) > _MOST_PROCESSES:
        raise TrainpaceError(
            f"{case.name} needs {_process_count(case):,} processes, and the most on one machine "
            f"is {_MOST_PROCESSES}; use --on ray or --on slurm"
        )

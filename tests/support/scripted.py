"""An executor that starts nothing, for testing scheduling and statistics without a clock."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainpace.execute.job import Job
from trainpace.model.machine import Machine
from trainpace.model.metric import STANDARD, declaration
from trainpace.model.round import JobTraits, TurnPlan, TurnRequest, TurnRound
from trainpace.model.run import Run, Series

# Given the job and the seconds that have passed: a whole run, or each metric's value.
Script = Callable[[Job, float], Run | Mapping[str, float]]
TurnScript = Callable[[Sequence[Job], TurnPlan], TurnRound]

_ONE_STEP = np.ones(1, np.int64)


def run_of(source: str, values: Mapping[str, float], seconds: float = 1.0) -> Run:
    """A finished run with one record."""
    metrics = {}
    for name, value in values.items():
        unit = STANDARD[name].unit if name in STANDARD else ""
        unit = "samples/s" if unit is None else unit
        metrics[name] = Series(
            unit, declaration(name).better, _ONE_STEP, np.array([value]), value=value
        )
    return Run(source, "ok", metrics, "scripted", first_step=1, last_step=1, seconds=seconds)


class ScriptedExecutor:
    def __init__(
        self,
        script: Script,
        seconds: float = 1.0,
        habits: Callable[[Job, Run], JobTraits] | None = None,
        turns: TurnScript | None = None,
    ) -> None:
        """Turns need both `habits` and `turns`."""
        self._script, self._seconds, self._habits, self._turns = script, seconds, habits, turns
        self.opens: Callable[[Sequence[Job], TurnRequest], TurnRound] | None = None
        self.plans: list[TurnPlan] = []
        self.now = 0.0
        self.jobs: list[Job] = []

    def launch(self, job: Job) -> Run:
        self.jobs.append(job)
        told = self._script(job, self.now)
        run = told if isinstance(told, Run) else run_of(job.case.name, told, self._seconds)
        self.now += run.seconds
        return replace(run, seed=job.seed)

    def observe(self, job: Job) -> tuple[Run, JobTraits | None]:
        run = self.launch(job)
        return run, self._habits(job, run) if self._habits and run.status == "ok" else None

    def why_no_turns(self) -> str | None:
        return None if self._turns else "no turns were scripted"

    def take_turns(self, jobs: Sequence[Job], plan: TurnPlan) -> TurnRound:
        assert self._turns
        self.plans.append(plan)
        played = self._turns(jobs, plan)
        self.now += played.seconds
        return played

    def open_turns(self, jobs: Sequence[Job], request: TurnRequest) -> TurnRound:
        """No hook fires, unless `opens` is set."""
        if self.opens:
            played = self.opens(jobs, request)
            self.now += played.seconds
            return played
        run, traits = self.observe(jobs[0])
        return TurnRound(run.seconds, alone=(replace(run, side=jobs[0].side), traits))

    def machine(self) -> Machine:
        return Machine(label="scripted")

    def software(self, job: Job) -> Mapping[str, str]:
        return {}

    # It is also a pool of one machine, itself.

    def side_by_side(self):
        return 1

    def lease(self, nodes, devices, case):
        return contextlib.nullcontext(self)

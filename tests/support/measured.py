"""A suite on a scripted machine, for tests that need what the real commands store."""

import random
from dataclasses import replace

from support.scripted import ScriptedExecutor, run_of
from trainpace import Run, compare_revisions
from trainpace.model.round import JobTraits, StepBreakdown, TurnRound

SUITE = """
[benchmark.net]
command = "python train.py {precision}"
matrix = { precision = ["fp32", "bf16"] }

[benchmark.job]
command = "python train.py"
matrix = { devices = [1, 2] }
metric.speedup.tolerance = "5%"
"""
# What the newer commit does to each case's step time.
FACTORS = {"net[precision=fp32]": 1.095, "net[precision=bf16]": 0.6, "job[devices=1]": 0.5}


def machine(crash=False):
    """A scripted one, with seeded noise. The work tree says which commit a job is of."""
    chance = random.Random(0)

    def launch(job, now=0):
        is_new = (job.site.folder / "train.py").read_text().startswith("new")
        if crash and is_new:
            return Run(job.case.name, "oom", cause="no memory", log="/var/private/a.log", seconds=1)
        seconds = 0.02 * (FACTORS.get(job.case.name, 1) if is_new else 1) * chance.gauss(1, 0.004)
        run = run_of(job.case.name, {"step_time": seconds})
        clocked = replace(run.metrics["step_time"], origin="clock")
        return replace(run, metrics={"step_time": clocked}, last_step=400)

    def pace(run):
        return StepBreakdown(run.value("step_time"), 0, 0)

    def take_turns(jobs, plan):
        runs = [replace(launch(job), schedule="turns") for job in jobs]
        return TurnRound(2, tuple(runs), tuple(map(pace, runs)))

    return ScriptedExecutor(launch, 1.0, lambda job, run: JobTraits(pace(run)), take_turns)


def measure(project, base, head, crash=False, **flags):
    flags = {"schedule": "launches", "budget": 100, **flags}
    return compare_revisions(base, head, project.options(pool=machine(crash), **flags))

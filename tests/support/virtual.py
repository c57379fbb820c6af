"""Scripts that run on a made-up clock, through the real reader, stop rule and summary."""

import math
from dataclasses import replace

from support.simulation import play
from trainpace.execute.outcome import ExitStatus, make_run, until_step
from trainpace.execute.steps import StopRule
from trainpace.logs.read import LiveLog
from trainpace.model.case import Case

POLL = 0.25


def steps_of(seconds, count=10**6, line=lambda step: "", startup=1.0):
    """A script: each line with the time that it takes. `seconds` is a function of the step."""

    def script():
        yield startup, "starting"
        for step in range(1, count + 1):
            yield seconds(step), f"step {step} {line(step)}"

    return script


class LogSteps(LiveLog):
    """The steps of a job in which no hook fires."""

    scale, numbered_records = None, 0


def launch(job, script, busy=True):
    log, now, stop, timed_out = LogSteps(tuple(job.case.metrics.values())), 0.0, None, False
    rule = StopRule(job, log, lambda: now if busy else 0.0)
    for seconds, line in script():
        due = now + seconds
        while now < due and not (stop or timed_out):
            now = min(due, now + POLL)
            if now == due:
                log.feed(f"{line}\n".encode(), now)
            stop, timed_out = rule.check(now), now > job.case.timeout
        if stop or timed_out:
            break
    trace = until_step(log.finish(), job.case.steps or math.inf)
    run = make_run(job.case.name, job.case, trace, ExitStatus(0, stop, timed_out))
    return replace(run, seconds=now)


def compare(base, head, busy=True, budget=None, seed=1, **settings):
    """Gives the report and the executor, whose `now` is the time that it all took."""

    def script(job, now):
        return launch(job, base if job.side == "base" else head, busy)

    return play(script, [Case("train", "", **settings)], budget=budget, seed=seed)

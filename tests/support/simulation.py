"""Comparisons on the scripted executor, with seeded noise. benchmarks/error_rates.py shares it."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from support.scripted import ScriptedExecutor
from trainpace import Options, Report
from trainpace.measure.comparison import Matchup
from trainpace.measure.loop import measure
from trainpace.measure.scheduler import BudgetScheduler
from trainpace.measure.task import Checkout, Recorder, Variant
from trainpace.model.case import Case, baselines_of
from trainpace.model.comparison import Side
from trainpace.model.machine import Machine, RunEnvironment
from trainpace.model.metric import Metric
from trainpace.model.round import JobTraits, Round, StepBreakdown, TurnRound
from trainpace.model.run import Run, Series


def normal(chance):
    return lambda now: chance.gauss(0, 0.03)


def heavy_tailed(chance):
    """Student's t with three degrees of freedom."""
    return lambda now: 0.02 * chance.gauss(0, 1) / math.sqrt(chance.gammavariate(1.5, 2) / 3)


def two_humped(chance):
    """Half of all launches are 8% slower, with almost no noise about either level."""
    return lambda now: 0.08 * (chance.random() < 0.5) + chance.gauss(0, 0.002)


def drifting(chance):
    """A machine that warms up steadily and also wanders."""
    level = 0.0

    def draw(now):
        nonlocal level
        level += 0.002 + chance.gauss(0, 0.02)
        return level + chance.gauss(0, 0.01)

    return draw


NOISES = {noise.__name__: noise for noise in (normal, heavy_tailed, two_humped, drifting)}


def compare_on(pool, cases, options, sides=("base", "head"), rival=False, stored=None):
    """The measuring loop on a scripted pool, with no files and no store.

    `stored` gives a case's earlier rounds.
    """
    matchups = []
    for case in cases:
        checkouts = (Checkout(Side(side), RunEnvironment(Path(side))) for side in sides)
        base, *heads = (Variant(case, checkout) for checkout in checkouts)
        matchups.append(Matchup(base, heads, past_rounds=stored(case) if stored else ()))
    scheduler = BudgetScheduler(matchups, options, rival, baselines_of(case.name for case in cases))
    measure(scheduler, pool, Recorder(lambda item: None, Machine()))
    return Report(
        tuple(scheduler.with_speedups(scheduler.results())),
        notes=tuple(scheduler.notes()),
        method_notes=tuple(scheduler.method_notes()),
        seconds=scheduler.seconds,
    )


def play(script, cases, rival=False, sides=("base", "head"), turns=(), stored=None, **options):
    """Compare the sides on these cases. Gives the report and the executor; a launch takes 1 s."""
    executor = ScriptedExecutor(script, 1.0, *turns)
    options = {"schedule": "auto" if turns else "launches", **options}
    settings = Options(**{"seed": 1, "folder": Path(), **options})
    return compare_on(executor, cases, settings, sides, rival, stored), executor


def simulate(noise, count, slowdown, rounds, seed):
    """One report on `count` cases, the first of them slowed, with a budget of `rounds` a case."""
    draw = NOISES[noise](random.Random(f"{noise} {count} {seed}"))

    def script(job, now):
        slowed = job.side == "head" and job.case.benchmark == "case0"
        return {"step_time": math.exp(draw(now)) * (1 + slowdown * slowed)}

    cases = [Case(f"case{number}", "") for number in range(count)]
    return play(script, cases, budget=2 * rounds * count, seed=seed)


def simulate_speedup(noise, fall, rounds, seed):
    """One report on a job at three sizes with a gated speed-up, which falls on the largest."""
    draw = NOISES[noise](random.Random(f"{noise} speed-up {seed}"))

    def script(job, now):
        slowed = job.side == "head" and job.case.devices == 4
        return {"step_time": math.exp(draw(now)) / (1 - fall * slowed)}

    rules = {"speedup": Metric("speedup")}
    cases = [Case("job", "", {"devices": count}, metrics=rules) for count in "124"]
    return play(script, cases, budget=6 * rounds, seed=seed)[0]


# Rounds in turns, with a time for each step.

STEPS = np.arange(1, 101)
STEP_SECONDS = 0.02


def white(numbers):
    return numbers.standard_normal(len(STEPS))


def heavy(numbers):
    """Student's t with three degrees of freedom, at unit variance."""
    return numbers.standard_t(3, len(STEPS)) / math.sqrt(3)


def autocorrelated(numbers):
    """AR(1) with a coefficient of 0.9, whose mean varies about as much as that of white noise."""
    return lfilter([0.1], [1, -0.9], numbers.standard_normal(2 * len(STEPS)))[len(STEPS) :]


def normal_luck(deviation):
    return lambda chance: lambda now: chance.gauss(0, deviation)


def uniform_luck(most):
    return lambda chance: lambda now: chance.uniform(0, most)


def two_levels(gap):
    return lambda chance: lambda now: gap * (chance.random() < 0.5)


@dataclass(frozen=True)
class TurnNoise:
    """A launch's luck, and the noise of its steps."""

    luck: object
    own_error: float  # of a round
    steps: object = white
    stall: float = 0.0  # steps' worth of time, on every 25th step of both sides

    @staticmethod
    def with_error(error):
        """For a round's whole error, a quarter of whose variance is luck."""
        return TurnNoise(normal_luck(error / math.sqrt(8)), error * math.sqrt(3 / 4))

    def rounds(self, seed):
        """A function that gives each side's run in a new round, from how much slower each is."""
        luck = self.luck(random.Random(seed))
        numbers = np.random.default_rng(random.Random(f"{seed} steps").getrandbits(64))
        jitter = self.own_error * math.sqrt(len(STEPS) / 2)
        usual = STEP_SECONDS * (1 + self.stall * (STEPS % 25 == 0))

        def run(side, factor):
            times = usual * np.maximum(1 + jitter * self.steps(numbers), 0.05)
            return run_in_turns(side, times * factor * math.exp(luck(0)))

        return lambda factors: tuple(run(side, factor) for side, factor in factors.items())


def run_in_turns(side, times, schedule="turns"):
    steps = np.arange(1, len(times) + 1)
    time = Series("s", "lower", steps, times, "clock", value=float(np.nanmean(times)))
    fields = {"first_step": 1, "last_step": len(times), "seconds": 1.0}
    return Run("job", "ok", {"step_time": time}, side=side, schedule=schedule, **fields)


TURN_NOISES = {
    **{name: TurnNoise(noise, 0.01) for name, noise in NOISES.items()},
    "no luck": TurnNoise(normal_luck(0), 0.02),
    **{f"luck ±{size:.0%}": TurnNoise(normal_luck(size), 0.002) for size in (0.02, 0.05, 0.15)},
    "luck up to 15%": TurnNoise(uniform_luck(0.15), 0.002),
    **{f"levels {gap:.0%}": TurnNoise(two_levels(gap), 0.005) for gap in (0.03, 0.08, 0.15)},
    "heavy steps": TurnNoise(normal_luck(0.005), 0.02, heavy),
    "autocorrelated steps": TurnNoise(normal_luck(0.005), 0.02, autocorrelated),
    "periodic stall": TurnNoise(normal_luck(0.005), 0.01, stall=10),
}
QUIET = TurnNoise(normal_luck(0), 0.002)


def stored_rounds(noise, seed, comparisons=4, each=5):
    """Earlier comparisons of identical code."""
    new_round = noise.rounds(f"stored {seed}")
    return [
        Round(new_round({"base": 1, "head": 1}), comparison=str(number), schedule="turns")
        for number in range(comparisons)
        for _ in range(each)
    ]


def simulate_turns(noise, count, slowdown, rounds, seed, past=None):
    """As `simulate`, in turns. `past` is the noise of each case's stored rounds, if it has any."""
    new_round, pace = noise.rounds(f"{count} {seed}"), StepBreakdown(STEP_SECONDS, 0, 0)

    def alone(job, now):
        return run_in_turns(job.side, np.full(len(STEPS), STEP_SECONDS), "launches")

    def turns(jobs, plan):
        slowed = slowdown * (jobs[0].case.benchmark == "case0")
        runs = new_round({job.side: 1 + slowed * (job.side == "head") for job in jobs})
        return TurnRound(2, runs, (pace,) * len(jobs))

    return play(
        alone,
        [Case(f"case{number}", "") for number in range(count)],
        turns=(lambda job, run: JobTraits(pace), turns),
        stored=past and (lambda case: stored_rounds(past, f"{count} {seed} {case.name}")),
        budget=2 * (rounds + 1) * count,
        seed=seed,
    )[0]

"""Launches that are made only to be profiled, once the timed rounds have given their verdict.

Nothing of them is stored but the causes and counts that they add to the results, and whatever goes
wrong in them leaves the verdict as it was.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from trainpace.execute.job import Executor, Job, NodeLost, Pool, Unplaceable
from trainpace.explain import plan
from trainpace.explain.causes import explain_memory, explain_speed
from trainpace.explain.counts import count_results, count_series
from trainpace.explain.evidence import Evidence
from trainpace.measure.comparison import CaseComparison
from trainpace.measure.loop import measure
from trainpace.measure.task import Recorder, RoundRequest, Scheduler, Task, Variant
from trainpace.model.case import Case
from trainpace.model.causes import Flame
from trainpace.model.comparison import Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Machine
from trainpace.model.metric import (
    ANY_SPEED,
    COMPILES,
    DATA_TIME,
    MEMORIES,
    MEMORY_GROWTH,
    STEP_TIME,
)
from trainpace.model.options import Activity, Options, Progress
from trainpace.model.profile import Profile, Window
from trainpace.model.round import Round, counted
from trainpace.model.run import Run

# The share of any cost by which two launches of the same code may differ. All are choices. Where
# no change was shown, a part has to differ by far more to be named.
_LUCK_IN_TURNS = 0.04
_LUCK_OF_LAUNCHES = 0.25
_LUCK_UNSHOWN = 0.5
_NO_HOOKS = "only a job whose steps hooks have timed can be profiled"


class ProfilingFailed(Exception):
    """With why there is no profile."""


def wanted_counts(case: Case, runs: Sequence[Run]) -> list[str]:
    """Those that the suite names. A metric of such a name that the script prints is its own."""
    printed = {name for run in runs for name in run.metrics}
    return [name for name in case.counts if name not in printed]


def timed_steps(case: Case, runs: Sequence[Run]) -> plan.TimedSteps:
    """From the last run of each side."""
    if not all(run.hooked and run.value(STEP_TIME) for run in runs):
        raise ProfilingFailed(_NO_HOOKS)
    times = [run.metrics[STEP_TIME] for run in runs]
    return plan.TimedSteps(
        offset=max(run.scale.offset for run in runs),
        stride=max(run.scale.steps for run in runs),
        steady_from=max(int(time.steps[time.warmup]) for time in times),
        last=min(int(time.steps[-1]) for time in times),
        goes_on=case.steps is None and all(run.stop for run in runs),
        seconds=max(time.value or 0.0 for time in times),
    )


def profiled(job: Job, timed: Run, windows: Sequence[Window]) -> Job:
    case = replace(job.case, steps=windows[-1].last, duration=None, metrics={})
    return replace(job, case=case, scale=timed.scale, profile=windows)


def with_counts(run: Run, executor: Executor, job: Job) -> Run:
    """A run of the history, with the counts of one more launch. It loses nothing if that fails."""
    try:
        windows = plan.count_windows(timed_steps(job.case, [run]), COMPILES in job.case.counts)
        job.reset()
        launch = executor.launch(profiled(job, run, windows))
        counts = count_series(_profile_of(launch))
    except (NodeLost, Unplaceable):
        raise
    except Exception as error:
        return replace(run, warnings=(*run.warnings, f"no counts: {_text_of(error)}"))
    return replace(run, metrics=counts | dict(run.metrics), seconds=run.seconds + launch.seconds)


def _text_of(error: Exception) -> str:
    is_foreseen = isinstance(error, ProfilingFailed | TrainpaceError)
    return str(error) if is_foreseen else f"trainpace has a fault ({type(error).__name__}: {error})"


def _profile_of(run: Run) -> Profile:
    """What was measured before a crash still counts."""
    why = run.failure_text if run.status != "ok" else "its hooks sent no profile"
    failure = f"the profiled launch of {run.side or run.source} failed ({why})"
    if not (run.profile and run.profile.amounts):
        raise ProfilingFailed(failure)
    if run.status == "ok":
        return run.profile
    reached = max(max(windows) for windows in run.profile.amounts.values())
    lost = {window.instrument: failure for window in run.profile.windows[reached + 1 :]}
    return replace(run.profile, faults=lost | dict(run.profile.faults))


class Explaining(Task):
    """One head against its base. Its one round is all the launches that it needs."""

    def __init__(
        self,
        timed: CaseComparison,
        head: Variant,
        results: Sequence[Result],
        options: Options,
        is_rival: bool,
    ) -> None:
        assert timed.base
        super().__init__(head.case.name, [timed.base, head])
        self._timed, self._case, self._options = timed, head.case, options
        self.results, self._is_rival = list(results), is_rival
        self.flames: list[Flame] = []
        rounds = [r for r in counted(timed.rounds) if len(self._good_runs(r)) == 2]
        samples = [round for round in rounds if not round.ran_on] or rounds
        in_turns = [round for round in samples if round.schedule == "turns"]
        self._last = next(reversed(in_turns or samples), None)
        self._runs = self._good_runs(self._last) if self._last else []
        self._counts = wanted_counts(head.case, self._runs)
        worse = [r for r in results if r.verdict == "regression" and (r.gate or r.speed)]
        # Rivals differ everywhere, so they are profiled only when that is asked for.
        worse = worse if (not is_rival if options.explain is None else options.explain) else []
        is_asked = options.explain or any(result.metric == DATA_TIME for result in worse)
        speed = [result for result in results if result.speed and is_asked]
        self._speed = next(iter([r for r in worse if r.metric in ANY_SPEED] + speed), None)
        self._memories = [result for result in worse if result.metric in MEMORIES]

    @property
    def is_wanted(self) -> bool:
        return bool(self._last and (self._speed or self._memories or self._counts))

    def run_round(self, executor: Executor, request: RoundRequest, recorder: Recorder) -> Round:
        self._executor, self._request, self._seconds = executor, request, 0.0
        timed = [result.metric for result in (self._speed,) if result] + self._counts
        self._attempt(self._explain_time, timed)
        self._attempt(self._explain_memory, [result.metric for result in self._memories])
        return Round((), self.name, seconds=self._seconds)

    def give_up(self, why: str, metrics: Collection[str] | None = None) -> None:
        asked = [r.metric for r in (self._speed, *self._memories) if r] + self._counts
        self._update(
            replace(result, cause=f"it was not counted: {why}")
            if result.metric in self._counts
            else replace(result, why_note=f"no cause is known: {why}")
            for result in self.results
            if result.metric in (asked if metrics is None else metrics)
        )

    def _good_runs(self, round: Round) -> list[Run]:
        runs = (run for variant in self.variants for run in round.runs_of(variant.side))
        return [run for run in runs if run.status == "ok"]

    def _attempt(self, explain: Callable[[], None], metrics: Sequence[str]) -> None:
        try:
            if metrics:
                explain()
        except (NodeLost, Unplaceable):
            raise
        except Exception as error:
            self.give_up(_text_of(error), metrics)

    def _explain_time(self) -> None:
        steps, counts_compiles = timed_steps(self._case, self._runs), COMPILES in self._counts
        if self._speed:
            first = self._evidence(plan.time_windows(steps))
            result, self.flames = explain_speed(self._speed, first)
            self._update([result])
        else:
            first = self._evidence(plan.count_windows(steps, counts_compiles))
        counts = self._count_results([first])
        # A count that differs may do so between any two launches. A slower step bears it out.
        is_borne_out = first.extra is not None
        if any(r.base != r.head and (r.gate or r.limits or not is_borne_out) for r in counts):
            kept = ("warm_up", "counts", *["stacks", "compiles"] * counts_compiles)
            windows = [window for window in first.head.windows if window.instrument in kept]
            counts = self._count_results([first, self._evidence(windows, again=1)])
        self._update(counts)
        if lacking := set(self._counts) - {result.metric for result in counts}:
            self.give_up(first.faults.get("counts", "hooks count it only in PyTorch"), lacking)

    def _count_results(self, launches: Sequence[Evidence]) -> list[Result]:
        """Without those whose names the script prints figures of its own under."""
        printed = {name for run in self._runs for name in run.metrics}
        results = count_results(self._case, launches, self._options.tolerance, self._is_rival)
        return [result for result in results if result.metric not in printed]

    def _explain_memory(self) -> None:
        may_leak = self._runs[1].value(MEMORY_GROWTH) != 0
        windows = plan.memory_windows(timed_steps(self._case, self._runs), may_leak)
        evidence = self._evidence(windows)
        self._update(explain_memory(result, evidence) for result in self._memories)

    def _evidence(self, windows: Sequence[Window], again: int = 0) -> Evidence:
        """Both sides get the seed of a timed round, or with `again` another."""
        assert self._last
        seed = (self._last.seed or self._request.seed) + again
        jobs = {
            variant: profiled(variant.job(seed), run, windows)
            for variant, run in zip(self.variants, self._runs, strict=True)
        }
        self._request.announce(self.name)
        in_turns = self._in_turns(jobs, windows)
        base, head = map(_profile_of, in_turns or [self._launch(job) for job in jobs.values()])
        old = self._runs[0].value(STEP_TIME) or 0.0
        speed, extra = self._speed, None
        if speed and speed.verdict in ("regression", "improvement") and speed.change:
            ratio = 1 + speed.change if speed.better == "lower" else 1 / (1 + speed.change)
            old = speed.base if speed.metric == STEP_TIME and speed.base else old
            extra = old * (ratio - 1)
        luck = _LUCK_UNSHOWN if extra is None else _LUCK_IN_TURNS if in_turns else _LUCK_OF_LAUNCHES
        return Evidence(base, head, old, extra, luck)

    def _in_turns(self, jobs: dict[Variant, Job], windows: Sequence[Window]) -> Sequence[Run]:
        """Nothing, if the case takes no turns or they went wrong."""
        interleaving = self._timed.interleaving
        if not (interleaving.plan and interleaving.plan.by_hooks):
            return ()
        # From the first record on, since sides that train at once can stall each other's threads.
        turns = interleaving.profile(self._executor, jobs, windows[0].after, windows[-1].last)
        self._seconds += turns.seconds
        for variant in jobs:
            variant.checkout.reset()
        return turns.runs

    def _launch(self, job: Job) -> Run:
        run = self._executor.launch(job)
        self._seconds += run.seconds
        job.reset()
        return run

    def _update(self, changed: Iterable[Result]) -> None:
        """A count that the suite does not name is added."""
        results = {result.metric: result for result in self.results}
        for result in list(changed):
            known = results.get(result.metric)
            results[result.metric] = replace(result, against=known.against) if known else result
        self.results = list(results.values())


class _OnceEach(Scheduler[Explaining]):
    def due(
        self, among: Iterable[Explaining], under_way: Collection[Explaining]
    ) -> list[Explaining]:
        return list(among)

    def priority(self, task: Explaining) -> tuple[bool, float]:
        return False, 0.0

    def next_round(self, task: Explaining) -> RoundRequest:
        def announce(name: str) -> None:
            cases = len(self.tasks)
            done = cases - len(self.open)
            self.progress.show(Activity(f"{name}, profiling", cases, done, self.seconds))

        return RoundRequest(1, announce)

    def review(self, task: Explaining, round: Round) -> None:
        super().review(task, round)
        del self.open[task]


def explain(tasks: Sequence[Explaining], pool: Pool, progress: Progress) -> float:
    """Gives the seconds that it took."""
    scheduler = _OnceEach([task for task in tasks if task.is_wanted], progress)
    try:
        if scheduler.tasks:
            measure(scheduler, pool, Recorder(lambda _: None, Machine()))
    except TrainpaceError as error:  # as when the cluster has gone
        scheduler.abandoned |= dict.fromkeys(scheduler.open, str(error))
    for task, why in scheduler.abandoned.items():
        task.give_up(why)
    return scheduler.seconds

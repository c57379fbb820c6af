"""What a result says in words: its cause, its warnings and its caveats.

The thresholds here decide only what is mentioned, never a verdict. All of them are choices.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainpace.model import metric as names
from trainpace.model.comparison import Result, Split
from trainpace.model.metric import DATA_TIME, LOSS, SPEEDS, STARTUP_TIME, STEP_TIME
from trainpace.model.round import Round
from trainpace.model.run import Run, warnings_of
from trainpace.model.units import format_change, format_duration, format_value
from trainpace.stats.gates import too_good
from trainpace.stats.interval import MIN_LAUNCHES, Judgement, breaches, rounds_to_settle
from trainpace.stats.samples import Pair, PairedSamples
from trainpace.stats.summary import seconds_per_work, steps_covered

_MAX_RUN_WARNINGS = 8
_MUCH_FASTER = 0.85  # a steadied step time, as a share of the ordinary one
_HOPELESS = 10  # a worsening of this many times is not worth calling ruled out
# A slow start must pass all of these, which keep a busy machine's drift out of the headline.
_LONGER = 1.25  # times the base's
_MIN_SECONDS = 1.0
_MIN_SHARE = 0.05  # of the time that the base's steps took
_MIN_STEPS = 10
_FEWER_STEPS = 0.9  # of the base's, under which the head ended early

# These metrics appear only when something is amiss.
_WHY_SHOWN = {
    names.WALL_STEP_TIME: "steps came further apart than the script's own timer shows",
    names.UNSTEADIED_STEP_TIME: "ordinary launches were slower than steadied ones show, "
    "as when a change makes the allocator work harder",
    names.RUN_TIME: "the output came all at once, so this is the whole launch, start-up included; "
    "flush each line or print a step time",
    names.TRAINER_RATE: "the log has only Trainer's closing figure, which includes the warm-up",
}


def explained(
    result: Result,
    sampled: PairedSamples,
    judgement: Judgement,
    rival: bool,
    rule_out: float | None,
) -> Result:
    """The result with its cause, warnings, caveats and notes on method."""
    causes, seconds_to_settle = breaches(result.limits), None
    split = _split(sampled) if result.speed and not sampled.other_work else None
    if split and judgement.verdict in ("regression", "improvement"):
        data, compute = _signed(split.data), _signed(split.compute)
        causes.append(f"per step: {data} waiting for data, {compute} computing")
    is_left_open = result.verdict == "unchanged" and result.leaves_open(rule_out)
    if result.verdict == "inconclusive" or is_left_open:
        why, seconds_to_settle = _why_undecided(result, sampled, judgement, rule_out)
        causes.append(why)
    caveats = tuple(_caveats(sampled)) if result.speed and not rival else ()
    is_slowdown = result.speed and result.verdict == "regression"
    return replace(
        result,
        cause="; ".join(causes) or None,
        warnings=(*_warnings(result, sampled, rival), *caveats),
        split=split,
        caveats=caveats,
        method_notes=tuple(_steadying_effect(sampled)) if is_slowdown else (),
        seconds_to_settle=seconds_to_settle,
    )


def run_warnings(pair: Pair, rounds: Sequence[Round]) -> list[str]:
    """Each of the launches' own warnings once, with its side unless both had it; and the base's
    failures, where others of its launches ran."""
    base, head = (
        [run for round in rounds for run in round.runs_of(side)] for side in (pair.base, pair.head)
    )
    of_base, of_head, of_both = warnings_of(base), warnings_of(head), warnings_of(base + head)
    labelled = {text: f"base: {words}" for text, words in of_base.items()}
    labelled |= {text: f"head: {words}" for text, words in of_head.items()}
    labelled |= {text: of_both[text] for text in of_base if text in of_head}
    warnings = list(labelled.values())[:_MAX_RUN_WARNINGS]
    failures = [run for run in base if run.status != "ok"]
    if len(failures) in (0, len(base)):
        return warnings
    if all(round.paired for round in rounds):
        share = f"{len(failures)} of {len(base)} rounds"
        return [*warnings, f"the base failed in {share}, which were left out: {failures[-1].cause}"]
    return warnings + [
        f"{run.source} is left out of the base: {run.cause or run.status}" for run in failures
    ]


def _warnings(result: Result, sampled: PairedSamples, rival: bool) -> Iterator[str]:
    if (work := sampled.other_work) and result.metric in (*SPEEDS, LOSS):
        yield (
            f"the work per step differs ({work.base:.3g} against {work.head:.3g}), "
            "so speed is judged by throughput"
        )
    if result.speed and not rival:
        yield from too_good(result.change, result.better == "lower")
    if result.metric in _WHY_SHOWN and (result.speed or result.metric != names.TRAINER_RATE):
        yield _WHY_SHOWN[result.metric]


def _why_undecided(
    result: Result, sampled: PairedSamples, judgement: Judgement, rule_out: float | None
) -> tuple[str, float | None]:
    """The reason, and the seconds of further measuring that would settle it, if any would."""
    estimate, known = judgement.estimate, _what_is_known(judgement)
    if judgement.worst is None and not (sampled.paired and result.better):
        return known, None
    if result.better is None:
        return "the suite does not say which direction is better", None
    if judgement.verdict == "regression" and sampled.other_work and not result.speed:
        return "not comparable, since a step does other work", None
    tolerance, needed = result.tolerance or 0, None
    is_open = any(check.state == "undecided" for check in result.limits)
    if result.verdict == "inconclusive" and judgement.verdict != "inconclusive":
        if not (is_open and estimate.noise and estimate.is_early):
            return "the estimate is past its limit, but the interval is not", None
        known = "the estimate is past its limit, but that could still be a run of luck"
        needed = estimate.noise.min_rounds
    is_pursued = result.role == "guard" and result.metric != LOSS and result.worsening > tolerance
    if result.role != "focus" and not is_pursued:
        return known, None
    rule_out = rule_out if result.leaves_open(rule_out) else None
    needed = needed or rounds_to_settle(judgement, result.better, tolerance, rule_out)
    if needed is None and 2 * estimate.rounding > tolerance:
        return f"{known}; it is printed with too few digits to tell more", None
    if needed is None and estimate.error is not None:
        return f"{known}; more time is unlikely to settle it at this tolerance and noise", None
    if needed is None:  # one or two rounds say too little about the noise to give up on it
        needed = max(estimate.noise.min_rounds if estimate.noise else 0, MIN_LAUNCHES)
    more = needed - estimate.count
    if not sampled.paired:
        return f"{known}; about {more} more logs per side would settle it", None
    seconds = more * _round_seconds(sampled, result.schedule)
    return f"{known}; about {format_duration(seconds)} more would settle it", seconds


def _what_is_known(judgement: Judgement) -> str:
    if judgement.worst is None:
        return f"no interval from under {MIN_LAUNCHES} launches per side"
    if judgement.may_be_luck:
        return f"{judgement.estimate.count} rounds show it, but they could still be a run of luck"
    if judgement.estimate.error is None:
        return "two rounds can decide only a change beyond any launch's luck"
    if judgement.worst < _HOPELESS:
        return f"a worsening beyond {format_change(judgement.worst)[1:]} is ruled out"
    return "too noisy to rule anything out yet"


def _round_seconds(sampled: PairedSamples, schedule: str | None) -> float:
    """What the last round of that kind took, or else the last of any kind."""
    return sum(
        max(reversed(runs), key=lambda run: (not run.ran_on, run.schedule == schedule)).seconds
        for runs in (sampled.base_runs, sampled.head_runs)
    )


def _split(sampled: PairedSamples) -> Split | None:
    """The change in step time as waiting for data and computing, where both were timed."""
    time, data = sampled.metrics.get(STEP_TIME), sampled.metrics.get(DATA_TIME)
    if not (time and data):
        return None
    mean = statistics.fmean
    if mean(data.base) > mean(time.base) or mean(data.head) > mean(time.head):
        return None  # this log's step time leaves the waiting out
    whole = sampled.estimate(STEP_TIME)
    waiting = mean(data.head) - mean(data.base)
    return Split(data=waiting, compute=whole.head - whole.base - waiting)


def _signed(seconds: float) -> str:
    return ("-" if seconds < 0 else "+") + format_value(abs(seconds), "s")


def _steadying_effect(sampled: PairedSamples) -> Iterator[str]:
    """Steadying changes what is measured, which is worth a word where it changes it much."""
    steadied = [run.value(STEP_TIME) for run in sampled.base_runs if run.steadying]
    ordinary = [run.value(STEP_TIME) for run in sampled.base_runs if run.schedule == "launches"]
    if not (any(steadied) and any(ordinary)):
        return
    short, long = (statistics.median(filter(None, times)) for times in (steadied, ordinary))
    if short <= _MUCH_FASTER * long:
        yield (
            f"the base took {format_value(long, 's')} per step in an ordinary launch, where a "
            "fixed extra cost would weigh less than it does in these steadied ones"
        )


# Caveats: what a steady speed leaves out. A later start, a costlier warm-up, and an earlier end.


def _caveats(sampled: PairedSamples) -> list[str]:
    """The first launch of a comparison meets cold caches, so one round alone shows no start."""
    base, head = _runs_that(_started_alone, sampled)
    is_confirmed = not sampled.paired or min(len(base), len(head)) > 1
    early_end = None if sampled.other_work else _early_end(*_runs_that(_shows_its_end, sampled))
    return [*(_slow_start(base, head) if is_confirmed else ()), *filter(None, [early_end])]


def start_needs_confirming(sampled: PairedSamples) -> bool:
    """Whether the only round that timed a start showed a slow one."""
    base, head = _runs_that(_started_alone, sampled)
    return sampled.paired and min(len(base), len(head)) == 1 and bool(_slow_start(base, head))


def _started_alone(run: Run) -> bool:
    return run.schedule == "launches" or (run.hooked and run.value(STARTUP_TIME) is not None)


def _shows_its_end(run: Run) -> bool:
    """Turns without hooks stop where the shorter side's ordinary launch did."""
    return run.schedule == "launches" or run.hooked


def _runs_that(test: Callable[[Run], bool], sampled: PairedSamples) -> tuple[list[Run], list[Run]]:
    base, head = (
        [run for run in runs if run.status == "ok" and test(run)]
        for runs in (sampled.base_runs, sampled.head_runs)
    )
    return base, head


def _slow_start(base: list[Run], head: list[Run]) -> list[str]:
    """Every launch of the head must be worse than every launch of the base."""
    warmups = (list(filter(None, map(_warmup_cost, side))) for side in (base, head))
    return list(filter(None, [_costlier_warmup(*warmups), _later_start(base, head)]))


@dataclass(frozen=True)
class _WarmupCost:
    steps: int
    excess: float  # over the same steps at the steady pace
    total: float  # of all steps
    pace: float
    in_seconds: bool  # a log with only a rate has times of no known unit


def _warmup_cost(run: Run) -> _WarmupCost | None:
    speeds = map(run.metrics.get, (STEP_TIME, names.WALL_STEP_TIME, names.THROUGHPUT))
    series = next((s for s in speeds if s and s.value and not s.is_running_mean), None)
    if series is None or series.value is None:
        return None
    pace = 1 / series.value if series.better == "higher" else series.value
    times, steps = seconds_per_work(series), steps_covered(series)
    steps = steps * ((times > 0) & (times < float("inf")))
    early = zip(times[: series.warmup], steps, strict=False)
    excess = sum(float((time - pace) * count) for time, count in early if count)
    count = int(steps[: series.warmup].sum())
    if series.warmup and not count and run.schedule == "turns":
        return None  # its warm-up was not timed
    if excess < (_LONGER - 1) * pace * count:
        excess = 0.0
    return _WarmupCost(count, excess, excess + pace * float(steps.sum()), pace, series.unit == "s")


def _costlier_warmup(base: list[_WarmupCost], head: list[_WarmupCost]) -> str | None:
    if not base or not head or len({warmup.in_seconds for warmup in base + head}) > 1:
        return None
    old, new = (sorted(side, key=lambda w: w.excess)[len(side) // 2] for side in (base, head))
    # A head that is slower throughout has a warm-up that costs more in proportion.
    expected = max(warmup.excess for warmup in base) * max(new.pace / old.pace, 1.0)
    least = min(warmup.excess for warmup in head)
    cost, has_grown = new.excess - old.excess, new.steps >= _LONGER * old.steps + _MIN_STEPS
    is_large = least > max(_LONGER * expected, expected + _MIN_SHARE * old.total)
    if not is_large or not (has_grown or not new.in_seconds or cost >= _MIN_SECONDS):
        return None
    price = (
        format_value(cost, "s") if new.in_seconds else f"the time of {cost / old.pace:,.0f} steps"
    )
    growth = f" grew from {old.steps} to {new.steps} steps and" if has_grown else ""
    return f"warm-up{growth} costs {price} more"


def _later_start(base: list[Run], head: list[Run]) -> str | None:
    """Apart from the warm-up, which `startup_time` includes."""
    old, new = ([run for run in side if run.value(STARTUP_TIME)] for side in (base, head))
    if not old or not new:
        return None
    latest = max(map(_seconds_before_warmup, old))
    if min(map(_seconds_before_warmup, new)) <= max(_LONGER * latest, latest + _MIN_SECONDS):
        return None
    was, now = (statistics.median(run.value(STARTUP_TIME) or 0 for run in s) for s in (old, new))
    if now < _LONGER * was:  # the time only moved out of the warm-up
        return None
    return f"start-up takes {format_value(now, 's')} and not {format_value(was, 's')}"


def _seconds_before_warmup(run: Run) -> float:
    warmup = _warmup_cost(run)
    spent = warmup.excess + warmup.steps * warmup.pace if warmup and warmup.in_seconds else 0.0
    return max((run.value(STARTUP_TIME) or 0.0) - spent, 0.0)


def _early_end(base_runs: list[Run], head_runs: list[Run]) -> str | None:
    base, head = (
        max(runs, key=lambda run: run.last_step or 0, default=None)
        for runs in (base_runs, head_runs)
    )
    if not (base and base.last_step and head and head.last_step) or head.stop:
        return None
    if head.last_step >= _FEWER_STEPS * base.last_step:
        return None
    more = " or more" if base.stop else ""
    return f"the head did fewer steps ({head.last_step} against {base.last_step}{more})"

"""From a log and the way that its process ended to a run."""

import contextlib
import re
import shutil
import signal
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainpace.execute.job import NOT_FOUND
from trainpace.model.case import Case
from trainpace.model.errors import TrainpaceError
from trainpace.model.metric import LOSS, RUN_TIME, STARTUP_TIME, STEP_TIME, THROUGHPUT
from trainpace.model.run import Run, Series, Status, StepScale, Stop, Trace
from trainpace.model.secrets import redact
from trainpace.model.units import format_duration
from trainpace.stats.summary import Summarised, summarise

_NO_STEPS = "printed no steps (a line like 'step 12 loss 0.53' is enough)"
# How shells word a missing command. A loader also exits with 127 for a missing shared library,
# which is the code's failure.
_NO_SUCH_COMMAND = re.compile(r"(?s)(?!.*shared).*(?:not found|: No such file or directory)$")
# ENOSPC and EDQUOT as the C library words them, with the path that Python adds.
_NO_ROOM = re.compile(
    r"(?:No space left on device|Dis[ck] quota exceeded)(?:: ['\"]([^'\"]+)['\"])?", re.IGNORECASE
)
_FULL_BELOW = 1 << 20  # bytes that are free; a failed write can leave a few blocks


@dataclass(frozen=True)
class ExitStatus:
    """How a launch ended, apart from what its log says."""

    exit_code: int | None = None  # negative for a signal; None if it did not end by itself
    stop: Stop | None = None
    timed_out: bool = False
    killed_for_memory: bool = False  # the kernel killed something for memory meanwhile
    start_error: str | None = None
    reads_steps: bool = True  # if not, a log without steps is no failure


class OutOfDisk(TrainpaceError):
    """A job ran out of disk. No change to the code or to the suite is to blame for it."""


def make_run(source: str, case: Case, trace: Trace, ending: ExitStatus | None = None) -> Run:
    """A log that was only read has no `ending`; what it says itself decides its status."""
    ending = ending or ExitStatus()
    summary = summarise(trace, case.metrics, case.samples_per_step or trace.samples_per_step)
    has_steps = len(trace.steps) > 0
    run = Run(
        source,
        "ok",
        summary.metrics | _launch_times(trace, summary),
        trace.format,
        warnings=trace.warnings + summary.warnings,
        first_step=int(trace.steps[0]) if has_steps else None,
        last_step=int(trace.steps[-1]) if has_steps else None,
        stop=ending.stop,
        exit_code=ending.exit_code,
        excerpts=trace.excerpts,
    )
    if trace.scale:
        run = _as_hooked(run, case, trace.scale)
    if failure := _failure(case, trace, ending):
        status, cause = failure
        # With nothing else, what was sampled of its start would pass for the metric that failed.
        metrics = run.metrics if has_steps or _printed_a_value(trace) else {}
        run = replace(run, status=status, cause=redact(cause), metrics=metrics)
        if ending.start_error or (ending.exit_code == NOT_FOUND and _NO_SUCH_COMMAND.match(cause)):
            run = replace(run, failure="command_missing")
    elif ending.reads_steps and not (has_steps or _printed_a_value(trace)):
        run = replace(run, status="failed", cause=_NO_STEPS, failure="no_steps")
    # Whoever reads a job's results from files may yet find that it failed.
    return replace(run, tail=redact(trace.tail)) if run.cause or not ending.reads_steps else run


def _as_hooked(run: Run, case: Case, scale: StepScale) -> Run:
    """With a basis on each series that does not mean what it would have without hooks."""
    changed = {STARTUP_TIME}
    rate = run.metrics.get(THROUGHPUT)
    if rate and rate.origin == "derived" and not (case.samples_per_step and scale.is_logged):
        changed.add(THROUGHPUT)
    if not scale.is_logged:
        changed |= {name for name, series in run.metrics.items() if series.origin == "clock"}
        # The loss is on other steps, and the rest depends on how far the launch went.
        changed |= {LOSS, *(run.metrics if run.stop else ())}
    metrics = {
        name: replace(series, basis="hook") if name in changed and series.basis == "log" else series
        for name, series in run.metrics.items()
    }
    return replace(run, metrics=metrics, hooked=True, updates_per_step=scale.updates / scale.steps)


def _failure(case: Case, trace: Trace, ending: ExitStatus) -> tuple[Status, str] | None:
    crash = trace.crash
    if ending.start_error:
        return "failed", ending.start_error
    if crash and crash.status != "failed":
        return crash.status, crash.cause
    if ending.stop == "stalled":
        where = f" after step {trace.steps[-1]}" if len(trace.steps) else ""
        return "failed", f"it stopped making steps{where}" + (f": {crash.cause}" if crash else "")
    if ending.timed_out:
        where = f"after step {trace.steps[-1]}" if len(trace.steps) else "before its first step"
        return "timeout", f"still running after {format_duration(case.timeout)}, {where}"
    if (code := ending.exit_code) and not ending.stop:
        # A shell reports a child's signal as 128 plus its number.
        number = -code if code < 0 else code - 128
        if number == signal.SIGKILL and ending.killed_for_memory:
            return "oom", "the kernel killed it for lack of host memory"
        is_signal = number in set(signal.Signals)
        how = f"killed by {signal.Signals(number).name}" if is_signal else f"exit code {code}"
        last_words = "" if is_signal else trace.last_words
        if detail := crash.cause if crash else last_words:
            return "failed", f"{how}: {detail}"
        has_printed = trace.tail or trace.format == "probe"
        return "failed", how if has_printed else f"{how}, with no output"
    # A pipe or a wrapper script hides the exit code.
    return ("failed", crash.cause) if crash else None


def _printed_a_value(trace: Trace) -> bool:
    return any(len(series.values) for series in trace.series.values() if series.origin != "sampled")


def _launch_times(trace: Trace, summary: Summarised) -> dict[str, Series]:
    """The time to reach the steady state, or with no speed to be seen, the whole launch's time."""
    if trace.arrivals is None or not len(trace.steps):
        return {}

    def single(record: int, seconds: float) -> Series:
        step = trace.steps[[record]]
        return Series("s", "lower", step, np.array([seconds]), "clock", value=seconds)

    if summary.steady_from is None:
        return {RUN_TIME: single(-1, float(trace.arrivals[-1]))}
    # The steady state began when the record before its first one was printed.
    first = min(int(np.searchsorted(trace.steps, summary.steady_from)), len(trace.steps) - 1)
    began = float(trace.arrivals[max(first - 1, 0)])
    time = summary.metrics.get(STEP_TIME)
    if first == 0 and time and time.value and time.value < began:
        began -= time.value
    return {STARTUP_TIME: single(first, began)}


def until_step(trace: Trace, last: float | None) -> Trace:
    """Without the records that came after step `last`, while the job was being stopped."""
    count = 0 if last is None else int(np.searchsorted(trace.steps, last, side="right"))
    if last is None or count in (0, len(trace.steps)):
        return trace
    series = {name: _series_until(series, last) for name, series in trace.series.items()}
    # A crash among the later records would have been missed had the stop come a moment sooner.
    loss = series.get(LOSS)
    diverged = loss is not None and len(loss.values) > 0 and not np.isfinite(loss.values[-1])
    return replace(
        trace,
        crash=trace.crash if diverged else None,
        steps=trace.steps[:count],
        arrivals=None if trace.arrivals is None else trace.arrivals[:count],
        series=series,
    )


def _series_until(series: Series, last: float) -> Series:
    count = int(np.searchsorted(series.steps, last, side="right")) or len(series.steps)
    recovered = None if series.recovered is None else series.recovered[:count]
    return replace(
        series, steps=series.steps[:count], values=series.values[:count], recovered=recovered
    )


def refuse_full_disk(run: Run, folder: Path) -> None:
    """Raise if the run failed for lack of room. Some writers, as torch.save, do not say so."""
    if run.status != "failed":
        return
    signs = [sign for line in (run.cause or "", *run.tail) if (sign := _NO_ROOM.search(line))]
    places = [folder, *([Path(run.log).parent] if run.log else []), Path(tempfile.gettempdir())]
    full = [place for place in places if _is_full(place)]
    if signs or full:
        named = [folder / sign[1] for sign in signs if sign[1]]
        where = f"at {(named or full)[0]}" if named or full else f"while it ran in {folder}"
        raise OutOfDisk(
            f"{run.source} ran out of disk {where}, so it was not judged; make room and try "
            f"again. It ended with: {run.cause}"
        )


def _is_full(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free < _FULL_BELOW < usage.total  # some file systems report no size at all
    return False

"""What the page of one run shows: its launch, its ranks, its log, and where it belongs."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from trainpace.execute.logfile import HEAD_BYTES, TAIL_BYTES
from trainpace.logs.lines import ANSI_ESCAPE
from trainpace.model.history import ListedRun
from trainpace.model.metric import STANDARD
from trainpace.model.run import Context, Run
from trainpace.model.secrets import RedactedOutput
from trainpace.model.units import format_duration, format_value
from trainpace.report.charts import metrics_in_order
from trainpace.report.page import clip
from trainpace.web.state import DashboardState, SeriesStatus

# More than is kept of a launch's output.
MAX_LOG_BYTES = HEAD_BYTES + 2 * TAIL_BYTES
LOG_LINES = 200
_LONGEST_LINE = 1000  # characters that are shown
# The end of a log is read in these sizes, until it has so many lines: one line may be megabytes.
_LOG_BYTES, _ENOUGH_LINES = (32 << 10, TAIL_BYTES, MAX_LOG_BYTES), 20
# A link is not followed, nor a pipe waited for. Windows has neither flag.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_STOPS = {
    "steps": "at its number of steps",
    "duration": "at its duration",
    "steady": "once its speed was steady",
}


@dataclass(frozen=True)
class Log:
    """A run's output, or its end."""

    text: str
    whole: bool


def read_log(state: DashboardState, path: object, max_bytes: int = MAX_LOG_BYTES) -> Log | None:
    """The end of a run's log, without secrets, if it is in the store's folder of logs.

    A run may come from someone else's bundle, so its path only names a file of that folder.
    That also finds the log after the store has moved.
    """
    name = PurePosixPath(path).name if isinstance(path, str) else ""
    if not (state.store and name.endswith(".log")):
        return None
    try:
        descriptor = os.open(state.store.location.logs / name, _OPEN_FLAGS)
    except (OSError, ValueError):
        return None
    facts = os.fstat(descriptor)
    if not stat.S_ISREG(facts.st_mode):
        os.close(descriptor)
        return None
    with os.fdopen(descriptor, "rb") as file:
        whole = file.seek(max(facts.st_size - max_bytes, 0)) == 0
        data = file.read(max_bytes)
    if not whole:  # what is left of the first line could be the end of a secret
        data = b"".join(re.split(rb"[\r\n]", data, maxsplit=1)[1:])
    output, plain = RedactedOutput(), ANSI_ESCAPE.sub("", data.decode(errors="replace"))
    return Log((output.feed(plain.encode()) + output.finish()).decode(errors="replace"), whole)


def last_lines(state: DashboardState, run: Run) -> Log | None:
    """As a terminal would show them: of a line that was redrawn, the last drawing."""
    for size in _LOG_BYTES:
        log = read_log(state, run.log, size)
        if not log or log.whole or log.text.count("\n") + log.text.count("\r") >= _ENOUGH_LINES:
            break
    if log is None:
        return None
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in log.text.rstrip().split("\n")]
    text = "\n".join(clip(line, _LONGEST_LINE) for line in lines[-LOG_LINES:])
    return Log(text, log.whole and text == "\n".join(lines))


def series_links(state: DashboardState, run: ListedRun) -> dict[SeriesStatus, str]:
    """For each series that has the run, excluded or not, its page at that point."""
    statuses: Sequence[SeriesStatus] = state.cases.get((run.case, run.machine), ())
    return {
        status: status.link(status.point_of_run(run.id))
        for status in statuses
        if run.id in status.track.runs
    }


def rank_columns(run: Run) -> dict[str, list[str]]:
    """Of their table, for the figures that some rank gave."""
    columns = {}
    for metric in metrics_in_order({key for rank in run.ranks for key in rank} & STANDARD.keys()):
        unit = run.metrics[metric].unit if metric in run.metrics else STANDARD[metric].unit or ""
        values = (rank.get(metric) for rank in run.ranks)
        columns[metric] = [format_value(None if isinstance(v, str) else v, unit) for v in values]
    return columns


def launch_facts(run: Run, context: Context) -> Iterator[tuple[str, str]]:
    why_apart = "uncommitted changes" if context.dirty else "a comparison, or a branch"
    steps = None if run.first_step is None else f"{run.first_step:,} to {run.last_step or 0:,}"
    facts = {
        "history": "the main line" if context.mainline else f"kept apart: {why_apart}",
        "side": None if context.mainline else run.side,
        "schedule": "turns, beside the other side" if run.schedule == "turns" else None,
        "steadied by": ", ".join(run.steadying),
        "steps": steps,
        "stopped": _STOPS.get(run.stop or ""),
        "took": format_duration(run.seconds) if run.seconds else None,
        "exit code": None if run.exit_code is None or run.stop else str(run.exit_code),
        "seed": None if run.seed is None else str(run.seed),
        "format": run.format,
    }
    return ((name, text) for name, text in facts.items() if text)


def environment_facts(run: Run, context: Context) -> Iterator[tuple[str, str]]:
    machine = context.machine
    facts = {
        "machine": machine.label,
        "CPU": f"{machine.cpus}× {machine.cpu}" if machine.cpus else machine.cpu,
        "memory": format_value(machine.memory_mib, "MiB") if machine.memory_mib else None,
        "GPU": f"{machine.gpus}× {machine.gpu}" if machine.gpus else machine.gpu,
        "driver": machine.driver,
        "system": machine.system,
    }
    imports = ", ".join(map(" ".join, (run.packages or {}).items()))
    facts |= {**context.software, "imports": imports}
    return ((name, text) for name, text in facts.items() if text)

"""The logs of a job's ranks: how far they have got together, and the one run that they make.

The slowest rank sets the speed, and the first to fail gives the cause.
"""

import contextlib
import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainpace.execute.environment import ranks_on_node
from trainpace.execute.hook_server import HookMessage
from trainpace.execute.hooked import RankHooks
from trainpace.execute.job import Job
from trainpace.execute.logfile import LogFile, log_stem
from trainpace.execute.outcome import ExitStatus, make_run, until_step
from trainpace.execute.processes import Exit, NodeSamples, Output
from trainpace.execute.profiles import ProfileReader
from trainpace.logs.read import LiveLog, read_log
from trainpace.model.case import Case
from trainpace.model.errors import TrainpaceError
from trainpace.model.metric import (
    DATA_TIME,
    LOSS,
    MEMORY,
    STANDARD,
    STEP_TIME,
    THROUGHPUT,
    declaration,
)
from trainpace.model.run import UNKNOWN_SCOPE, RankSummary, Run, Scope, Series, Trace
from trainpace.stats.straggler import find_straggler
from trainpace.stats.summary import summarise

_LATE = 2.0  # seconds that the others wait for a rank that has printed nothing yet
_QUIET = 3.0  # seconds that they wait, at least, for one that has gone quiet
_SAME_RATE = 1.3  # a printed rate and a step time need not come from the same clock
_SUMMARISED = (STEP_TIME, DATA_TIME, THROUGHPUT, MEMORY, LOSS)  # for each rank
# What gloo, NCCL, the stores of torch.distributed, torchrun and plain sockets say of a lost peer.
_LOST_PEER = re.compile(
    r"(?i)connection (?:closed|reset|refused)|by (?:remote )?peer|broken ?pipe|socket closed"
    r"|ConnectionResetError|ConnectionRefusedError|EOFError|ncclRemoteError|remote process exit"
    r"|DistNetworkError|DistStoreError|Rendezvous\w*Error|failed to recv|gloo.*(?:read|write) error"
    r"|collective operation timeout|timed out waiting \d+ms for|communicator was aborted"
)
# `[rank3]`, `rank 3` and the probe's `"rank": 3`; or torchrun's `[default3]`, within one node.
_RANK_LABEL = re.compile(
    rb'(?i)(?<!local.)(?<![a-z])rank"?[ :=]{0,2}(\d{1,6})\b|^\[default(\d{1,4})\]', re.ASCII
)


@dataclass(eq=False)
class Rank:
    """One process. With the command's own launcher, it stands for all the ranks of its node."""

    number: int
    node: int
    name: str  # as messages call it
    log: LiveLog
    file: LogFile
    hooks: RankHooks = field(default_factory=RankHooks)
    exit: Exit | None = None
    # Where its last output and its exit came among all events, since nodes' clocks differ.
    output_order: int = 0
    exit_order: int = 0
    first_record_at: float | None = None
    last_record_at: float = 0.0
    longest_gap: float = 0.0


class RankLogs:
    """Keeps and reads the output of every rank of a job, and what their hooks send."""

    def __init__(self, job: Job, folder: Path, now: Callable[[], float]) -> None:
        case, stem = job.case, log_stem(job.case.name, job.side)
        places = [(rank, node) for node in range(case.nodes) for rank in ranks_on_node(case, node)]
        self.path = folder / f"{stem}.log"  # the run's log, whose name the other ranks' begin with
        self.ranks: list[Rank] = []
        for number, node in places:
            name = f"node {node}" if case.own_launcher else f"rank {number}"
            path = self.path.with_stem(f"{stem}-{name.replace(' ', '')}")
            file = LogFile(path if len(places) > 1 else self.path)
            log = LiveLog(tuple(case.metrics.values()))
            self.ranks.append(Rank(number, node, name, log, file))
        self._by_number = {rank.number: rank for rank in self.ranks}
        self._order = itertools.count(1)
        self._now = now
        self.profiles = ProfileReader(job.profile, job.scale) if job.profile and job.scale else None

    def add_output(self, output: Output, is_read: bool) -> None:
        rank = self._by_number[output.rank]
        rank.file.write(output.data)
        if not is_read:
            return
        rank.output_order = next(self._order)
        records = rank.log.records
        rank.log.feed(output.data, output.at)
        if rank.log.records != records:
            if rank.first_record_at is None:
                rank.first_record_at = output.at
            else:
                rank.longest_gap = max(rank.longest_gap, output.at - rank.last_record_at)
            rank.last_record_at = output.at

    def add_hook_message(self, message: HookMessage) -> None:
        hooks, body = self._by_number[message.rank].hooks, message.body
        if body["is"] != "profile":
            hooks.take(message.process, body)
        elif self.profiles:
            self.profiles.take(hooks.rank_of(message.process) or body.get("rank") or 0, body)

    def add_exit(self, event: Exit) -> Rank:
        rank = self._by_number[event.rank]
        rank.exit, rank.exit_order = event, next(self._order)
        return rank

    def flush(self) -> None:
        for rank in self.ranks:
            rank.file.flush()

    def close(self) -> None:
        for rank in self.ranks:
            rank.file.close()

    @property
    def lead(self) -> Rank:
        """The one whose lines are most surely training records; the lowest of equals."""
        if len(self.ranks) == 1:
            return self.ranks[0]
        return max(self.ranks, key=lambda rank: rank.log.priority)

    def trainers(self) -> list[Rank]:
        """Those that report on training. Others may be silent, or show a download's bar."""
        family = self.lead.log.family
        return [
            rank
            for rank in self.ranks
            if rank.log.records
            and (rank.log.family == family or (rank.log.counts_steps and rank.log.records > 2))
        ]

    @property
    def step(self) -> int | None:
        """The step of the one that is furthest behind, and still going."""
        if len(self.ranks) == 1:  # in turns, this lies between a line and the pause
            return self.ranks[0].log.step
        trainers, first, now = self.trainers(), self.lead.first_record_at, self._now()
        if not trainers or first is None:
            return None
        if now < first + _LATE and any(not rank.exit for rank in {*self.ranks} - {*trainers}):
            return None
        going = [
            rank
            for rank in trainers
            if not rank.exit and now - rank.last_record_at < max(_QUIET, 3 * rank.longest_gap)
        ]
        steps = [rank.log.step or 0 for rank in going or trainers]
        return min(steps) if going else max(steps)

    @property
    def records(self) -> int:
        return self.lead.log.records

    @property
    def diverged(self) -> bool:
        if len(self.ranks) == 1:
            return self.ranks[0].log.diverged
        return any(rank.log.diverged for rank in self.ranks)

    def seen(self, metric: str) -> bool:
        return any(rank.log.seen(metric) for rank in self.ranks)

    def snapshot(self) -> Trace:
        return self.lead.log.snapshot()


def _trainers(logs: RankLogs, traces: Mapping[Rank, Trace]) -> list[Rank]:
    """Those whose steps hooks have timed, or else those that print them. The lead comes first."""
    hooked = [rank for rank, trace in traces.items() if trace.scale]
    return sorted(hooked, key=lambda rank: rank is not logs.lead) or logs.trainers()


def lost_a_peer(trace: Trace) -> bool:
    """Whether a rank's last lines say that it failed for having lost another."""
    lines = [*([trace.crash.cause] if trace.crash else []), *trace.tail[-3:]]
    return any(map(_LOST_PEER.search, lines))


def find_culprit(
    logs: RankLogs, traces: Mapping[Rank, Trace], failed: Sequence[Rank], timed_out: bool
) -> Rank | None:
    """The rank that failed first. `failed` has those whose exit was a failure."""
    # One that prints no steps cannot show that it got over an error, so its errors count only
    # when the launch has gone wrong.
    suspects = logs.ranks if failed or timed_out else _trainers(logs, traces)

    def order(rank: Rank) -> tuple[bool, int]:
        """A rank that raised an exception may be slow to exit, so its last output is its end."""
        trace = traces[rank]
        return lost_a_peer(trace), rank.output_order if trace.crash else rank.exit_order

    guilty = [rank for rank in suspects if rank in failed or traces[rank].crash]
    return min(guilty, key=order, default=None)


def merge_ranks(
    case: Case,
    logs: RankLogs,
    traces: Mapping[Rank, Trace],
    culprit: Rank | None,
    status: ExitStatus,
    nodes: Sequence[NodeSamples],
    reads_labels: bool,
) -> Run:
    """One run from all ranks. `status` is that of the job as a whole.

    With `reads_labels`, the ranks under a command's own launcher are told apart by their lines.
    """
    trainers = _trainers(logs, traces) or [logs.lead]
    lead = trainers[0] if traces[trainers[0]].scale else logs.lead
    chief = culprit or lead
    chief.file.rename(logs.path)
    if len(logs.ranks) == 1 and nodes:
        traces = {chief: _with_samples(traces[chief], nodes[0])}
    runs = {
        rank: replace(
            make_run(case.name, case, trace, _status_of(rank, rank is culprit, status)),
            log=str(rank.file.path),
        )
        for rank, trace in traces.items()
    }
    run, timed = runs[chief], [chief]
    if len(logs.ranks) > 1:
        timed = trainers if traces[lead].scale else _past_warm_up(trainers, traces)
        metrics = _worst_costs(runs[rank] for rank in timed)
        for rank in dict.fromkeys([*timed, *trainers, *runs]):
            # The loss and the scores are always the same rank's, which keeps launches comparable.
            for name, series in runs[rank].metrics.items():
                if rank in trainers or name not in STANDARD or case.metric(name).pattern:
                    metrics.setdefault(name, series)
        metrics |= _worst_samples(case, traces[lead], nodes)
        warnings = [text for rank in trainers for text in runs[rank].warnings]
        warnings += [text for node in nodes for text in node.warnings]
        run = replace(run, metrics=metrics, warnings=tuple(dict.fromkeys(warnings)))
    run = _with_scope(case, run)

    if reads_labels and len(labelled := _labelled_ranks(case, run, logs)) > 1:
        return _with_summaries(run, labelled, labelled)
    if len(logs.ranks) == 1:
        return run
    if culprit:
        run = replace(run, cause=f"{culprit.name}: {run.cause}")
    # A rank that exits quietly, with fewer batches than the rest, leaves them waiting.
    if lost_a_peer(traces[culprit]) if culprit else status.timed_out:
        gone = [rank.name for rank in logs.ranks if rank is not culprit and _ended_well(rank)]
        if gone:
            run = replace(run, cause=f"{run.cause}; {gone[0]} had already ended, with exit code 0")
    each = {rank: _RankRun(rank.name, rank.number, rank.node, runs[rank]) for rank in logs.ranks}
    return _with_summaries(run, list(each.values()), [each[rank] for rank in timed])


def _status_of(rank: Rank, is_culprit: bool, job: ExitStatus) -> ExitStatus:
    """How a rank took being stopped, or losing another, says nothing about the code."""
    if is_culprit and (end := rank.exit) and end.by_itself:
        return ExitStatus(
            end.code, None, False, end.killed_for_memory, end.start_error, job.reads_steps
        )
    return replace(job, exit_code=0) if _ended_well(rank) else job


def _ended_well(rank: Rank) -> bool:
    return bool(rank.exit and rank.exit.by_itself and not rank.exit.code)


def _past_warm_up(trainers: list[Rank], traces: Mapping[Rank, Trace]) -> list[Rank]:
    """Without those that printed only their first steps."""
    last_steps = {rank: traces[rank].steps.max(initial=0) for rank in trainers}
    furthest = max(last_steps.values())
    first = min(rank.first_record_at or 0.0 for rank in trainers)
    middle = (first + max(rank.last_record_at for rank in trainers)) / 2
    return [
        rank
        for rank in trainers
        if rank.last_record_at >= middle or 2 * last_steps[rank] >= furthest
    ]


def _worst_costs(runs: Iterable[Run]) -> dict[str, Series]:
    """Each time, rate and size is one rank's whole series.

    Taking the slowest rank of each step instead would add up the ranks' jitter: one that starts
    a step late has a long step and then a short one, and its neighbour the reverse.
    """
    costs: defaultdict[str, list[Series]] = defaultdict(list)
    for run in runs:
        for name, series in run.metrics.items():
            is_cost = series.better and (
                series.unit == "MiB" or declaration(name, series.unit).is_timed
            )
            if series.value is not None and (name == THROUGHPUT or is_cost):
                costs[name].append(series)
    return {name: max(_comparable(rivals), key=_badness) for name, rivals in costs.items()}


def _comparable(rivals: list[Series]) -> list[Series]:
    """Where some rank printed the figure, another's stand-in for it does not compete."""
    printed = [series for series in rivals if series.origin == "log"] or rivals
    kind = printed[0].unit, printed[0].scope
    return [series for series in printed if (series.unit, series.scope) == kind]


def _badness(series: Series) -> float:
    return (series.value or 0.0) * (-1 if series.better == "higher" else 1)


def _with_samples(trace: Trace, node: NodeSamples) -> Trace:
    """Each sample belongs to the last step that had been reported when it was taken."""
    steps = np.append(0, trace.steps)
    arrivals = np.empty(0) if trace.arrivals is None else trace.arrivals
    series = dict(trace.series)
    for name, samples in node.metrics.items():
        times, values = np.array(samples).T.copy()
        unit, better = STANDARD[name].unit or "", STANDARD[name].better
        at_steps = steps[np.searchsorted(arrivals, times)]
        series[name] = Series(unit, better, at_steps, values, origin="sampled")
    return replace(trace, series=series, warnings=(*trace.warnings, *node.warnings))


def _worst_samples(case: Case, lead: Trace, nodes: Sequence[NodeSamples]) -> dict[str, Series]:
    """For each sampled metric, the series of the node that is worst off."""
    sampled: defaultdict[str, list[Series]] = defaultdict(list)
    for node in nodes:
        for name, series in summarise(_with_samples(lead, node), case.metrics).metrics.items():
            if series.origin == "sampled":
                sampled[name].append(series)
    return {name: max(rivals, key=_badness) for name, rivals in sampled.items()}


def _with_scope(case: Case, run: Run) -> Run:
    """Mark its throughput as one device's or the whole job's."""
    rate = run.metrics.get(THROUGHPUT)
    if rate is None or rate.origin == "derived":
        return run
    scope = case.throughput_scope or rate.scope or _evident_scope(case, run)
    if scope is None and case.is_distributed:
        scope = "device"
        if case.nodes * case.devices > 1:
            run = replace(run, scope_is_assumed=True, warnings=(*run.warnings, UNKNOWN_SCOPE))
    return replace(run, metrics={**run.metrics, THROUGHPUT: replace(rate, scope=scope)})


def _evident_scope(case: Case, run: Run) -> Scope | None:
    """From the work of a step, where the suite says how much one device does."""
    rate, time = run.value(THROUGHPUT), run.value(STEP_TIME)
    if not (rate and time and case.samples_per_step and case.is_distributed):
        return None
    shares: dict[Scope, int] = {"device": 1, "total": case.nodes * case.devices}
    for scope, devices in shares.items():
        if 1 / _SAME_RATE < rate * time / (devices * case.samples_per_step) < _SAME_RATE:
            return scope
    return None


class _RankRun(NamedTuple):
    name: str
    number: int
    node: int
    run: Run


def _labelled_ranks(case: Case, run: Run, logs: RankLogs) -> list[_RankRun]:
    """The ranks of a command that starts its own, as far as its lines say whose they are."""
    world_size = case.nodes * case.devices
    if not case.own_launcher or world_size == 1 or run.status != "ok":
        return []
    lines: defaultdict[int, list[bytes]] = defaultdict(list)
    for launcher in logs.ranks:
        with contextlib.suppress(OSError):  # a log that could not be kept has had its warning
            for line in launcher.file.path.read_bytes().splitlines(keepends=True):
                if label := _RANK_LABEL.search(line):
                    number = int(label[1]) if label[1] else launcher.number + int(label[2])
                    lines[number].append(line)
    ranks = []
    for number in sorted(number for number in lines if number < world_size):
        with contextlib.suppress(TrainpaceError):  # its lines are no records
            trace = read_log(io.BytesIO(b"".join(lines[number])), tuple(case.metrics.values()))[0]
            # Whatever it printed on being stopped is no failure.
            trace = replace(until_step(trace, run.last_step or 0), crash=None)
            if len(trace.steps) > 1:
                node = number // case.devices
                log = str(logs.ranks[node].file.path)
                rank_run = replace(make_run(case.name, case, trace), log=log)
                ranks.append(_RankRun(f"rank {number}", number, node, rank_run))
    return ranks


def _with_summaries(run: Run, ranks: Sequence[_RankRun], timed: Sequence[_RankRun]) -> Run:
    """Add each rank's own figures, and name a straggler among those that are `timed`."""
    compared = {rank.name: rank.run.metrics for rank in timed}
    straggler = find_straggler(compared) if run.status == "ok" else None
    summaries: list[RankSummary] = []
    for rank in ranks:
        values = {name: rank.run.value(name) for name in _SUMMARISED}
        figures = {
            name: value
            for name, value in values.items()
            if value is not None and math.isfinite(value)
        }
        is_straggler = straggler is not None and straggler.name == rank.name
        about = {"last_step": rank.run.last_step, "straggler": is_straggler, "log": rank.run.log}
        summaries.append({"rank": rank.number, "node": rank.node, **figures, **about})
    warnings = [f"{straggler.name} is a straggler: {straggler.sign}"] if straggler else []
    return replace(run, ranks=tuple(summaries), warnings=(*run.warnings, *warnings))

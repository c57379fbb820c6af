"""One running job, of any number of ranks, from its start to its run.

Every launch goes through `RunningJob`: one process or many, here or on a cluster, alone or in
turns. Where the processes are is hidden by `Processes`, and where the steps come from by
`JobSteps`.
"""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from trainpace.execute.cleanup import scratch_folder
from trainpace.execute.environment import (
    NodeInfo,
    compile_caches,
    free_ports,
    rank_commands,
    site_environment,
)
from trainpace.execute.gpu import VISIBLE_DEVICES, Gpus, suite_gpus
from trainpace.execute.hook_server import HookMessage, HookServer
from trainpace.execute.job import Job
from trainpace.execute.outcome import ExitStatus, refuse_full_disk, until_step
from trainpace.execute.processes import Event, LocalProcesses, NodeCommands, Output, Processes
from trainpace.execute.ranks import Rank, RankLogs, find_culprit, lost_a_peer, merge_ranks
from trainpace.execute.steps import JobSteps, StopRule
from trainpace.model.metric import declaration
from trainpace.model.run import Run, Stop, Trace
from trainpace.stats.growth import with_memory_growth

POLL = 0.25  # seconds between two looks at a job; looking more often costs it more
_FLUSH_EVERY = 1.0  # seconds; redacting a batch of output costs much the same for any size
_LAST_WORDS = 3.0  # seconds for the rank that the others have lost to say why it went


class RunningJob:
    """A job that has started. It keeps the ranks' output, and knows when the job is over.

    `watch` sees it through alone. Whoever interleaves jobs calls `poll` and `finish` instead.
    """

    def __init__(
        self, job: Job, processes: Processes, logs: Path, check: Callable[[], None] = lambda: None
    ) -> None:
        """`check` is called after every wait, and may raise to give the launch up."""
        self.job, self.processes = job, processes
        self._check = check
        self._logs = RankLogs(job, logs, processes.now)
        self.steps = JobSteps(job, self._logs)
        self._rule = StopRule(job, self.steps, processes.processor_seconds)
        self._stop: Stop | None = None
        self._running = len(self._logs.ranks)
        self._is_listening = True  # output is always kept, but is not always read
        self.has_failed = self._timed_out = False
        self._give_up_at = math.inf
        self._flush_at = 0.0
        self.output_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._logs.close()

    @property
    def is_over(self) -> bool:
        """Whether it has ended, failed, diverged or run out of time."""
        return (
            not self._running
            or self._timed_out
            or (self.has_failed and self.processes.now() >= self._give_up_at)
            or (self.job.reads_steps and self.steps.diverged)
        )

    def watch(self, on_output: Callable[[], None] | None = None) -> Run:
        """Let it run until it is over or has run far enough, and finish it.

        `on_output` is called as soon as each piece of output is read, which costs the job more.
        """
        run = self.finish(self.run_until(on_output))
        refuse_full_disk(run, self.job.site.folder)  # while its {output} still takes up room
        return run

    def run_until(self, on_output: Callable[[], bool | None] | None = None) -> Stop | None:
        """Until it is over, `on_output` gives True, or it has run far enough, for this reason."""
        while not (self._stop or self.is_over):
            self.poll(POLL, gather=on_output is None)
            if on_output and on_output():
                break
            if self.job.reads_steps and not self.has_failed:
                self._stop = self._rule.check(self.processes.now())
        return self._stop

    def poll(self, seconds: float, gather: bool = False) -> None:
        """Take in what happens next, or with `gather` all that happens in `seconds`."""
        events = self.processes.poll(seconds, gather)
        self._take(events)
        now = self.processes.now()
        if (gather or not events) and now >= self._flush_at:  # never while a line awaits its timing
            self._logs.flush()
            self._flush_at = now + _FLUSH_EVERY
        self._check()
        if self._running and not self.has_failed:
            self._timed_out = now > self.job.case.timeout

    def finish(self, stop: Stop | None = None, was_paused: bool = False) -> Run:
        """End what is left of it, and make its run. `stop` says why, if it would have gone on."""
        job, logs = self.job, self._logs
        # After a failure the other ranks' last lines may say why. Else what follows is no record.
        self._is_listening = self.has_failed
        if self._running:
            self.processes.stop()
        while self._running:
            self._take(self.processes.poll(POLL, gather=True))
        seconds = self.processes.now()
        samples = self.processes.finish()
        logs.close()

        # A line that was cut short by the stop is not a record.
        traces = {rank: rank.log.snapshot() if stop else rank.log.finish() for rank in logs.ranks}
        ended_well = not (stop or self.has_failed or self._timed_out)
        traces = self.steps.with_hooks(traces, seconds if ended_well else None)
        traces = {rank: self._what_counts(trace, was_paused) for rank, trace in traces.items()}
        status = ExitStatus(None, stop, self._timed_out and not stop, reads_steps=job.reads_steps)
        failed = [rank for rank in logs.ranks if self.has_failed and self._is_failure(rank)]
        culprit = find_culprit(logs, traces, failed, status.timed_out)
        run = merge_ranks(job.case, logs, traces, culprit, status, samples, not was_paused)
        if not job.reads_steps:
            run = replace(run, metrics={}, warnings=(), first_step=None, last_step=None)
        elif scale := self.steps.scale:
            curves = [curve for process in self.steps.processes for curve in process.memory(scale)]
            is_countable = any(process.is_countable for process in self.steps.processes)
            run = replace(with_memory_growth(run, curves), is_countable=is_countable)
        else:
            run = with_memory_growth(run, [])
        if (modules := self.processes.imported()) is not None:
            run = replace(
                run, packages=dict(sorted({m.package: m.release for m in modules}.items()))
            )
        if logs.profiles:
            is_asynchronous = any(process.is_asynchronous for process in self.steps.processes)
            run = replace(run, profile=logs.profiles.profile(is_asynchronous, modules or ()))
        return replace(run, seconds=seconds, seed=job.seed, side=job.side)

    def trace(self) -> Trace:
        """Its records up to the last step that was wanted."""
        return until_step(self.steps.snapshot(), self.job.case.steps)

    def _take(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Output):
                self.output_bytes += len(event.data)
                self._logs.add_output(event, is_read=self._is_listening and not event.is_late)
                continue
            if isinstance(event, HookMessage):
                if self._is_listening:
                    self._logs.add_hook_message(event)
                continue
            rank = self._logs.add_exit(event)
            self._running -= 1
            if self._is_listening and self._is_failure(rank):
                self.has_failed = True
                wait = _LAST_WORDS if lost_a_peer(rank.log.snapshot()) else 0.0
                self._give_up_at = min(self._give_up_at, self.processes.now() + wait)

    def _is_failure(self, rank: Rank) -> bool:
        """Whether the rank has ended by itself, in a way that fails the job."""
        if not (rank.exit and rank.exit.by_itself):
            return False
        last_step = self.job.case.steps
        if last_step is not None and (self.steps.step_of(rank) or 0) > last_step:
            return False  # it would have been missed, had the stop come a moment sooner
        # A pipe or a wrapper script hides the exit code.
        return bool(rank.exit.code or self.steps.has_crashed(rank))

    def _what_counts(self, trace: Trace, was_paused: bool) -> Trace:
        trace = until_step(trace, self.job.case.steps)
        if not was_paused:
            return trace
        # What the script timed itself includes the pauses. Hooks leave them out.
        kinds = ("score", "size") if trace.scale else ("score",)
        series = {
            name: series
            for name, series in trace.series.items()
            if declaration(name, series.unit).kind in kinds or series.basis != "log"
        }
        return replace(trace, series=series, arrivals=trace.arrivals if trace.scale else None)


class LocalJob(RunningJob):
    """A running job on this machine, whose processes can also be inspected and paused.

    Leaving the `with` block kills what is left of them, and removes the job's {output} folders.
    """

    processes: LocalProcesses

    def __init__(
        self,
        job: Job,
        logs: Path,
        gpus: Gpus,
        check: Callable[[], None],
        env: Mapping[str, str] | None = None,
        keeps_sampling: bool = True,
        takes_turns: bool = False,
    ) -> None:
        """With `takes_turns`, its hooks wait until they are allowed to go on."""
        self.ports = free_ports(2)  # for {port} and {master_port}
        extra = {**compile_caches(job.caches), **(env or {})}
        with contextlib.ExitStack() as stack:
            nodes = []
            for number in range(job.case.nodes):
                output = str(stack.enter_context(scratch_folder(logs)))
                has_threads = "OMP_NUM_THREADS" in os.environ
                node = NodeInfo(number, output, self.ports[0], self.ports[1], has_threads)
                nodes.append(_commands_here(job, node, extra, gpus))
            hooks = HookServer(takes_turns) if job.has_hooks else None
            processes = LocalProcesses(job.site.folder, nodes, gpus, hooks, keeps_sampling)
            stack.callback(processes.close)
            super().__init__(job, processes, logs, check)
            self._cleanup = stack.pop_all()

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()
        super().__exit__(*details)


def _commands_here(job: Job, node: NodeInfo, extra: Mapping[str, str], gpus: Gpus) -> NodeCommands:
    case, commands = job.case, rank_commands(job, node, extra)
    visible = gpus.for_case(case).visible
    # Each node gets its own devices. CUDA has no numbers for MIG slices, so there too a rank's
    # number has to be turned into a UUID.
    if visible and (case.nodes > 1 or (len(commands) > 1 and visible[0].is_slice)):
        first = node.number * case.devices
        share = ",".join(device.word for device in visible[first : first + case.devices])
        # A value of the suite's that is the same for all ranks names what is being shared out.
        is_by_rank = VISIBLE_DEVICES in case.env and suite_gpus(case) is None
        for _, env in commands.values():
            env[VISIBLE_DEVICES] = gpus.within(share, env[VISIBLE_DEVICES]) if is_by_rank else share
    return {
        rank: (command, site_environment(job.site, env))
        for rank, (command, env) in commands.items()
    }

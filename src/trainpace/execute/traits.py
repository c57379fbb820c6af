"""Watches a job that is not paused, to learn whether and how it can take turns."""

import contextlib
import itertools
import math
import os
import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from trainpace.execute import host
from trainpace.execute.gpu import GpuMonitor, Gpus
from trainpace.execute.running import LocalJob
from trainpace.model.round import JobTraits, StepBreakdown
from trainpace.stats.summary import clock_of, find_warmup

_SHORTEST_INTERVAL = 0.02  # seconds between samples: two of the kernel's ticks
_SAMPLING_SHARE = 0.002  # of one core, the same as sampling memory may take
# Whatever it costs, a sample is taken when the records have grown by this factor, so that even a
# short launch has two in its second half.
_GROWTH = 1.3
_AT_WORK = 0.01  # of the time, for a thread to count
_TRAINS = 0.1  # of the tree's processor time, for a process to be the one that trains
_STALL = 0.5  # of the usual step, on top of it
_SLEEPS_EVERY = 50  # records; a thread that sleeps less often is taken not to sleep
_BUNCHED = 0.8  # if a smaller share of the records came alone, the output is buffered

_LIKE_A_CHECKPOINT = re.compile(
    r"ckpt|checkpoint|snapshot|\.(pt|pth|bin|safetensors|pdparams|pdopt|h5|keras|npz|pkl|tar)$|"
    r"(^|[/_])(model|state|weights|latest|last|best)\b[^/]*$",
    re.IGNORECASE,
)
_PATH_OUTSIDE = re.compile(r"(?<![\w.}])(?:/|\.\./)[^\s'\";&|]+")  # in a command
_SKIPPED_FOLDERS = {".git", ".trainpace", "__pycache__", "node_modules", "site-packages"}
_MOST_FILES = 20_000  # looked at under one path, which may be a data set
_CLOCK_SLACK = 0.01  # seconds; file times come from a coarser clock


@dataclass(frozen=True)
class _Sample:
    """What the job's threads had used at one record."""

    record: int
    step: int
    at: float
    pids: list[int]  # the oldest first
    threads: dict[tuple[int, int], host.ThreadTime]  # by process and thread
    processor: float  # seconds used by the whole tree, ended children included
    kernel: float

    def since(self, earlier: "_Sample") -> dict[tuple[int, int], host.ThreadTime]:
        return {
            thread: used.since(earlier.threads.get(thread, host.ThreadTime()))
            for thread, used in self.threads.items()
        }


class TraitSampler:
    """Looks at a job's threads, ports, files and GPUs while it runs, to give its `JobTraits`."""

    def __init__(self, job: LocalJob, gpus: Gpus, logs: Path) -> None:
        self._job, self._logs = job, logs
        self._began = time.time()
        self._monitor = GpuMonitor(gpus)
        self._steal_time = host.StealTime()
        self._samples: list[_Sample] = []
        self._next_at = 0.0
        self._records = 0
        self._ports: set[int] = set()
        self._open_files: set[Path] = set()
        self._gpu_processes = 0
        self._gpu_share: float | None = 0.0

    def sample(self) -> None:
        """Call after every read. It looks right after a record, so that whole steps lie between."""
        steps, now = self._job.steps, self._job.processes.now()
        is_fresh, self._records = steps.records != self._records, steps.records
        has_grown = not self._samples or self._records >= _GROWTH * self._samples[-1].record
        if not is_fresh or steps.step is None or not (has_grown or now >= self._next_at):
            return
        began = time.thread_time()
        members = self._job.processes.members()
        pids = [member.pid for member in members]
        threads = {
            (pid, thread): used
            for pid in pids
            for thread in host.threads_of(pid)
            if (used := host.thread_time(pid, thread))
        }
        user, kernel = host.processor_times(members)
        sample = _Sample(self._records, steps.step, now, pids, threads, user + kernel, kernel)
        self._samples.append(sample)
        cost = time.thread_time() - began
        self._next_at = now + max(_SHORTEST_INTERVAL, cost / _SAMPLING_SHARE)
        if len(self._samples).bit_count() == 1:  # the costlier questions, ever more rarely
            self._inspect(members)

    def traits(self, searches_files: bool = True) -> JobTraits | None:
        """None if its steady state was too brief to see. Searching is too slow for a live job."""
        trace = self._job.trace()
        clock = clock_of(trace)
        if clock is None or trace.arrivals is None:
            return None
        steady_from = int(clock.steps[find_warmup(clock.values).records])
        begin = max(int(np.searchsorted(trace.steps, steady_from)) - 1, 0)
        steady_steps = range(trace.steps[begin], trace.steps[-1])
        samples = [sample for sample in self._samples if sample.step in steady_steps]
        if len(samples) < 2 or samples[-1].step <= samples[0].step:
            return None
        first, last = samples[0], samples[-1]
        trainer = _find_trainer(first, last)
        if trainer is None:
            return None
        used = last.since(first)[trainer, trainer]
        excess = clock.values - np.median(clock.values)
        stalls = (excess > _STALL * np.median(clock.values)) & (clock.steps >= steady_from)
        stall_seconds = float(np.median(excess[stalls])) if stalls.any() else 0.0
        breakdown = _step_breakdown(samples, trainer, stall_seconds)
        hooked = self._job.steps.processes if trace.scale else []
        return JobTraits(
            pace=breakdown.with_steal_error(self._steal_time.share()),
            kernel=(last.kernel - first.kernel) / (last.step - first.step),
            trainer=first.pids.index(trainer),
            threads=_threads_at_work(first, last, used.running),
            sleeps=used.sleeps > (last.record - first.record) / _SLEEPS_EVERY,
            record_steps=max(int(np.median(np.diff(trace.steps[begin:]))), 1),
            longest_gap=float(np.diff(trace.arrivals[begin:]).max()),
            stalls=frozenset(clock.steps[stalls].tolist()),
            steady_from=steady_from,
            bunched=len(clock.steps) < _BUNCHED * (len(trace.steps) - 1),
            ports=frozenset(self._ports - {*self._job.ports}),
            checkpoints=self._checkpoints() if searches_files else frozenset(),
            gpu_processes=self._gpu_processes,
            gpu_share=self._gpu_share,
            free_memory=host.free_memory(),
            scale=trace.scale,
            hooked_processes=len(hooked),
            is_asynchronous=any(process.is_asynchronous for process in hooked),
        )

    def _inspect(self, members: list[psutil.Process]) -> None:
        for member in members:
            with contextlib.suppress(psutil.Error):
                sockets, files = member.net_connections("tcp"), member.open_files()
                self._ports |= {tcp.laddr.port for tcp in sockets if tcp.status == "LISTEN"}
                self._open_files |= {Path(file.path) for file in files if file.mode != "r"}
        gpu = self._monitor.sample({member.pid for member in members})
        self._gpu_processes = max(self._gpu_processes, gpu.processes)
        if self._gpu_share is not None:
            self._gpu_share = None if gpu.share is None else max(self._gpu_share, gpu.share)

    def _checkpoints(self) -> frozenset[str]:
        """Those that it wrote where another side could also write.

        It looks under the job's folder, under paths that its command names, and at open files.
        """
        case, folder = self._job.job.case, self._job.job.site.folder
        words = [case.command] if isinstance(case.command, str) else case.command
        named = _PATH_OUTSIDE.findall(" ".join([*words, *case.env.values()]))
        written = {path for path in self._open_files if _LIKE_A_CHECKPOINT.search(path.name)}
        since = self._began - _CLOCK_SLACK
        for top in (folder, *(folder / path for path in named)):
            for path in itertools.islice(_files_under(top), _MOST_FILES):
                name = str(path.relative_to(top.parent if top != folder else top))
                with contextlib.suppress(OSError):
                    if _LIKE_A_CHECKPOINT.search(name) and path.stat().st_mtime > since:
                        written.add(path)
        real_paths = {path.resolve() for path in written}
        # Its {output}, which is its own, lies among the logs.
        return frozenset(str(path) for path in real_paths if not path.is_relative_to(self._logs))


def _find_trainer(first: _Sample, last: _Sample) -> int | None:
    """The oldest process that does real work: not a launcher above it, nor a loader below."""
    busy: Counter[int] = Counter()
    for (pid, _), used in last.since(first).items():
        busy[pid] += round(used.running * 1e6)
    lasting = [pid for pid in first.pids if (pid, pid) in first.threads.keys() & last.threads]
    return next((pid for pid in lasting if busy[pid] >= _TRAINS * busy.total()), None)


def _step_breakdown(samples: list[_Sample], trainer: int, stall_seconds: float) -> StepBreakdown:
    steps = samples[-1].step - samples[0].step
    parts = [
        after.since(before)[trainer, trainer].lost_and_waited(after.at - before.at)
        for before, after in itertools.pairwise(samples)
    ]
    lost, waiting = (sum(column) / steps for column in zip(*parts, strict=True))
    step = (samples[-1].at - samples[0].at) / steps
    # The samples span a whole number of stalls, which is up to one off their true share.
    return StepBreakdown(step, lost, waiting, stall_seconds / steps / 2 if waiting else 0.0)


def _threads_at_work(first: _Sample, last: _Sample, trainer_seconds: float) -> int:
    seconds, records = last.at - first.at, last.record - first.record
    working = sum(
        used.running > _AT_WORK * seconds or used.sleeps > records / 4
        for used in last.since(first).values()
    )
    # Threads and processes that came and went between two samples show only in the totals, which
    # the kernel rounds to hundredths of a second.
    others = last.processor - first.processor - trainer_seconds
    unseen = math.ceil(others / seconds) if others > 0.03 + _AT_WORK * seconds else 0
    return max(working, 1 + unseen)


def _files_under(top: Path) -> Iterator[Path]:
    """Shallow ones first, so that a large data set does not hide the rest. Links are followed."""
    yield top
    folders = deque([top])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in itertools.islice(entries, _MOST_FILES // 10):
                if entry.name not in _SKIPPED_FOLDERS:
                    yield Path(entry.path)
                    if entry.is_dir():
                        folders.append(Path(entry.path))

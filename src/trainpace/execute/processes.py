"""The processes of a job on this machine: starting and pausing them, their output, what they use.

Nothing here reads the output, so a node can run this without NumPy.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import psutil

from trainpace.execute import host
from trainpace.execute.gpu import VISIBLE_DEVICES, GpuMonitor, Gpus
from trainpace.execute.hook_server import HookMessage, HookServer
from trainpace.execute.imports import ImportLog
from trainpace.execute.job import NOT_FOUND
from trainpace.model.case import Command
from trainpace.model.metric import GPU_MEMORY, GPU_UTILISATION, HOST_MEMORY
from trainpace.model.packages import ImportedModule

_GRACE = 5.0  # seconds between SIGTERM and SIGKILL, in which a job may save a checkpoint
_CHUNK = 1 << 16  # the capacity of a pipe on Linux
_MOST_PIECES = 64  # of output at a time, in case it never stops coming
_MOST_STARTING = 32  # ranks at a time, each of which takes nine descriptors while it starts
_TERMINAL_SIZE = (50, 240)  # wide, so that progress bars leave out none of their figures

_SAMPLING_SHARE = 0.002  # of one core: a fifth of the 1% that watching a job may cost
_SHORTEST_INTERVAL = 0.2  # seconds between samples
_LONGEST_INTERVAL = 10.0
_LONE_INTERVAL = 2.0  # the longest for one process without a GPU


class Output(NamedTuple):
    """What a rank printed, and when, in seconds on the job's clock."""

    rank: int
    data: bytes
    at: float
    is_late: bool  # the rank had been told to stop


class Exit(NamedTuple):
    """The end of a rank, and of every process that it started. No output of it follows."""

    rank: int
    code: int | None  # negative for a signal
    by_itself: bool  # it ended before it was told to
    start_error: str | None
    killed_for_memory: bool  # the kernel killed something for memory meanwhile


Event = Output | HookMessage | Exit


class NodeSamples(NamedTuple):
    """What the ranks on one node used. Each metric has pairs of a time and a value."""

    metrics: Mapping[str, Sequence[tuple[float, float]]]
    warnings: Sequence[str]


class Processes(Protocol):
    """The ranks of a job that has started, here or on a cluster."""

    def now(self) -> float:
        """The job's clock: the seconds for which it has run."""

    def poll(self, seconds: float, gather: bool) -> list[Event]:
        """Wait up to `seconds` for events. With `gather`, output alone need not end the wait."""

    def processor_seconds(self) -> float | None:
        """What all ranks have used so far, if that is known."""

    def stop(self) -> None:
        """Tell every rank to end. Keep polling until they have, or they may block on output."""

    def finish(self) -> list[NodeSamples]:
        """Call it once all ranks have ended."""

    def imported(self) -> list[ImportedModule] | None:
        """Call it after `finish`. None if no Python of the job told what it imports."""


# The command and the whole environment of each rank on one node, by the rank's number.
NodeCommands = Mapping[int, tuple[Command, Mapping[str, str]]]


class LocalProcesses:
    """A job's ranks on this machine, grouped into the nodes that they stand for."""

    def __init__(
        self,
        folder: Path,
        nodes: Sequence[NodeCommands],
        gpus: Gpus,
        hooks: HookServer | None,
        keeps_sampling: bool = True,
    ) -> None:
        """It closes `hooks` when it is done. Unless it `keeps_sampling`, no thread disturbs the
        job, and its memory is known only if `sample` is called."""
        self.hooks = hooks
        self._is_sampled = keeps_sampling
        self._trees: dict[int, ProcessTree] = {}
        self._events: list[Event] = []
        self._is_stopping = False
        self._paused_at: float | None = None
        self._oom_kills = host.oom_kills()
        self._imports = ImportLog()
        self._samplers = [self._sampler(node, gpus) for node in nodes]
        self._start(folder, {rank: node[rank] for node in nodes for rank in node})
        self._zero = time.perf_counter()
        self._running = dict(self._trees)
        self._ranks = {tree.output: rank for rank, tree in self._trees.items()}
        self._list_sources()
        for sampler in self._samplers if keeps_sampling else ():
            sampler.start()

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def now(self) -> float:
        """The clock stands still during a pause."""
        return (self._paused_at or time.perf_counter()) - self._zero

    def poll(self, seconds: float, gather: bool = False) -> list[Event]:
        """Hooks time their own steps, so with `gather` they wake nobody."""
        if seconds > 0 and not self._events:
            sources = self._sources if gather else self.sources(with_hooks=True)
            self._time_output(sources, seconds, _MOST_PIECES if gather else 1)
        if gather or not self._events:
            self._read_waiting()
        events, self._events = self._events, []
        return events

    def sources(self, with_hooks: bool = False) -> list[int]:
        """Descriptors that become readable when `poll` has output or an exit to give."""
        return self._sources + self.hooks.sources() if with_hooks and self.hooks else self._sources

    def stop_sampling(self) -> None:
        """End the thread that samples memory, and forget what it found."""
        for sampler in self._samplers:
            sampler.stop()
            sampler.forget()

    def sample(self) -> None:
        self._is_sampled = True
        for sampler in self._samplers:
            sampler.sample()

    def members(self) -> list[psutil.Process]:
        """Every process, each rank's oldest first."""
        return [member for tree in self._trees.values() for member in tree.members()]

    def processor_seconds(self) -> float:
        """Used by the processes that are alive, and by the children that they waited for."""
        return sum(host.processor_times(self.members()))

    def pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.perf_counter()
            for tree in self._trees.values():
                tree.pause()

    def paused_for(self) -> float | None:
        return None if self._paused_at is None else time.perf_counter() - self._paused_at

    def resume(self) -> None:
        self._zero += self.paused_for() or 0.0
        self._paused_at = None
        for tree in self._trees.values():
            tree.resume()

    def stop(self) -> None:
        for sampler in self._samplers:
            sampler.stop()
        self._read_waiting()
        self._is_stopping = True
        self._imports.note_libraries(member.pid for member in self.members())
        for tree in self._running.values():
            tree.end()
        if self.hooks:  # a script that handles SIGTERM at the end of a step must get there
            self.hooks.close()

    def finish(self) -> list[NodeSamples]:
        self.close()
        return [sampler.samples() for sampler in self._samplers if self._is_sampled]

    def imported(self) -> list[ImportedModule] | None:
        return self._imports.modules()

    def close(self) -> None:
        """Kill whatever is left."""
        for sampler in self._samplers:
            sampler.stop()
        for tree in self._trees.values():
            tree.close()
        self._imports.close()
        if self.hooks:
            self.hooks.close()

    def _sampler(self, node: NodeCommands, gpus: Gpus) -> "_Sampler":
        visible = gpus.under(env.get(VISIBLE_DEVICES) for _, env in node.values())
        return _Sampler(lambda: [self._trees[rank] for rank in node], self.now, visible)

    def _start(self, folder: Path, commands: NodeCommands) -> None:
        """Side by side, since nobody times the lines of the first while the last is starting."""

        def start(rank: int) -> None:
            command, env = commands[rank]
            hooked = self.hooks.variables(rank) if self.hooks else {}
            env = {**env, **hooked, **self._imports.variables}
            self._trees[rank] = ProcessTree(command, folder, env)

        try:
            with ThreadPoolExecutor(_MOST_STARTING) as threads:
                list(threads.map(start, commands))
        except BaseException:
            self.close()
            raise

    def _time_output(self, sources: list[int], seconds: float, most: int) -> None:
        """Take output for `seconds`, or until there are `most` pieces or anything else happens.

        This loop runs once per line, on caches that the job has emptied, where every call costs
        several times more than usual. So it only notes the time, and lines are parsed in batches.
        """
        pieces: list[tuple[int, bytes, float]] = []
        ranks = self._ranks
        now = time.perf_counter()
        until = now + seconds
        try:
            while now < until and len(pieces) < most:
                if not (ready := select.select(sources, (), (), until - now)[0]):
                    break
                for source in ready:
                    rank = ranks[source]
                    if not (data := os.read(source, _CHUNK)):
                        raise EOFError
                    pieces.append((rank, data, now := time.perf_counter()))
        except (KeyError, OSError, EOFError):
            pass  # an exit, a closed output or a hook, which `_read_waiting` meets again
        for rank, data, at in pieces:
            self._events.append(Output(rank, data, at - self._zero, self._is_stopping))

    def _read_waiting(self) -> None:
        if ready := select.select(self._sources, (), (), 0)[0]:
            for rank, tree in list(self._running.items()):
                if any(source in ready for source in tree.sources()):
                    self._read(rank, tree)
            self._list_sources()
        self._read_hooks()

    def _read_hooks(self) -> None:
        if self.hooks:
            self._events += self.hooks.read(self.now())

    def _list_sources(self) -> None:
        self._sources = [source for tree in self._running.values() for source in tree.sources()]

    def _read(self, rank: int, tree: "ProcessTree") -> None:
        for _ in range(_MOST_PIECES):
            if not (data := tree.read(0)):
                break
            self._events.append(Output(rank, data, self.now(), self._is_stopping))
        if data is None:
            self._read_hooks()
            del self._running[rank]
            killed = host.oom_kills() > self._oom_kills
            self._events.append(
                Exit(rank, tree.exit_code, tree.by_itself, tree.start_error, killed)
            )


class ProcessTree:
    """A command under a supervisor. Leaving the `with` block kills whatever is left of it."""

    def __init__(self, command: Command, cwd: Path, env: Mapping[str, str]) -> None:
        self.exit_code: int | None = None  # negative for a signal
        self.by_itself = True  # it ended before it was told to
        self.peak_mib = 0.0  # of the largest single process
        self.start_error: str | None = None
        self.output, theirs = _open_output()
        os.set_blocking(self.output, False)
        self._is_open = True
        self._members: list[psutil.Process] = []
        self._groups: set[int] = set()
        self._listed_at: bytes | None = None
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[theirs],
            start_new_session=True,
            bufsize=0,
        )
        os.close(theirs)
        assert self._supervisor.stdin
        assert self._supervisor.stdout
        self._requests, self._replies = self._supervisor.stdin, self._supervisor.stdout
        shell = shutil.which("bash") or "/bin/sh"
        argv = [shell, "-c", command] if isinstance(command, str) else list(command)
        spec = {
            "argv": argv,
            "cwd": str(cwd),
            "env": dict(env),
            "output": theirs,
            "grace": _GRACE,
            "psutil": str(Path(psutil.__file__).parent.parent),
        }
        try:
            self._requests.write(json.dumps(spec).encode() + b"\n")
            started = self._read_reply()
        except BaseException:
            self.close()
            raise
        if "pid" in started:
            self._groups.add(started["pid"])  # so that even the first pause need not look for it
        else:
            self.exit_code = NOT_FOUND
            self.start_error = f"cannot run '{argv[0]}': {started.get('error', 'no reason given')}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, timeout: float) -> bytes | None:
        """Output as soon as there is some; empty after `timeout`; None when all has ended."""
        if self.exit_code is None:
            ready, _, _ = select.select(self.sources(), [], [], max(timeout, 0))
            if self.output in ready or not ready:
                return self._read_output() if ready else b""
            ended = self._read_reply()
            self.exit_code = -signal.SIGKILL.value if ended.get("exit") is None else ended["exit"]
            self.peak_mib = ended.get("peak_mib", 0.0)
            self.by_itself = ended.get("by_itself", True)
        return self._read_output() or None

    def sources(self) -> list[int]:
        """Descriptors that become readable when `read` has something to give."""
        return [self._replies.fileno(), *([self.output] if self._is_open else [])]

    def members(self) -> list[psutil.Process]:
        """Oldest first. Some may have ended: they are listed again only if any process started."""
        newest = host.newest_pid()
        if newest is None or newest != self._listed_at:
            try:
                members = psutil.Process(self._supervisor.pid).children(recursive=True)
                members.sort(key=lambda member: (member.create_time(), member.pid))
            except psutil.Error:
                return []
            self._members, self._listed_at = members, newest
        return self._members

    def pause(self) -> None:
        """Stop every process group in the tree: workers may have sessions of their own."""
        stopped: set[int] = set()
        # The known groups first, at once. One that is found later may have started yet another.
        while True:
            _signal_groups(self._groups - stopped, signal.SIGSTOP)
            stopped |= self._groups
            self._groups = self._current_groups()
            if self._groups <= stopped:
                return

    def resume(self) -> None:
        _signal_groups(self._groups, signal.SIGCONT)

    def end(self) -> None:
        """SIGTERM now, SIGKILL after the grace. Keep reading, or the tree may block on output."""
        with contextlib.suppress(OSError):
            self._requests.write(b"end\n")

    def close(self) -> None:
        if self._requests.closed:
            return
        self._requests.close()
        self._supervisor.wait()
        self._replies.close()
        os.close(self.output)

    def _current_groups(self) -> set[int]:
        groups = set()
        for member in self.members():
            with contextlib.suppress(OSError):
                groups.add(os.getpgid(member.pid))
        return groups - {self._supervisor.pid}

    def _read_output(self) -> bytes:
        try:
            data = os.read(self.output, _CHUNK)
        except BlockingIOError:
            return b""
        except OSError:  # a terminal reports its end as EIO
            data = b""
        self._is_open = bool(data)
        return data

    def _read_reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self._replies.readline() or "{}")
        return reply


def _open_output() -> tuple[int, int]:
    """A terminal where there is one, since C programs buffer a pipe by the block."""
    import termios  # only Unix has these
    import tty

    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, _TERMINAL_SIZE)
    return ours, theirs


def _signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, number)


class _Sampler:
    """A thread that samples the memory of one node's ranks, and their use of its GPUs."""

    def __init__(
        self, trees: Callable[[], list[ProcessTree]], now: Callable[[], float], gpus: Gpus
    ) -> None:
        self._trees, self._now = trees, now
        self._has_gpus = bool(gpus.devices)
        self._monitor = GpuMonitor(gpus)
        self._metrics: dict[str, list[tuple[float, float]]] = {}
        self._warning_with_memory: str | None = None
        self._warning_without_memory: str | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def samples(self) -> NodeSamples:
        """The last is the kernel's own peak for the largest process, which no spike escapes."""
        self._add(HOST_MEMORY, max(tree.peak_mib for tree in self._trees()) or None)
        has_memory = GPU_MEMORY in self._metrics
        warning = self._warning_with_memory if has_memory else self._warning_without_memory
        return NodeSamples(self._metrics, [warning] if warning else [])

    def forget(self) -> None:
        self._metrics.clear()

    def sample(self) -> int:
        """Gives the number of processes."""
        members = [member for tree in self._trees() for member in tree.members()]
        self._add(HOST_MEMORY, host.memory_in_use(members) or None)
        gpu = self._monitor.sample({member.pid for member in members})
        self._add(GPU_MEMORY, gpu.memory_mib)
        self._add(GPU_UTILISATION, gpu.utilisation)
        if gpu.warning and members:
            if gpu.memory_mib is None:
                self._warning_without_memory = gpu.warning
            else:
                self._warning_with_memory = gpu.warning
        return len(members)

    def _run(self) -> None:
        wait, is_lone = _SHORTEST_INTERVAL, not self._has_gpus
        while not self._done.wait(wait):
            began = time.thread_time()
            is_lone &= self.sample() <= 1
            wait = sampling_interval(time.thread_time() - began, self._now(), is_lone)

    def _add(self, metric: str, value: float | None) -> None:
        if value is not None:
            self._metrics.setdefault(metric, []).append((self._now(), value))


def sampling_interval(cost: float, age: float, is_lone: bool) -> float:
    """Seconds until the next sample, after one that took `cost` of a launch that is `age` old.

    The kernel keeps the peak of a lone process without a GPU. Its samples only draw the curve and
    look for new processes, so a tenth of the time so far is often enough.
    """
    wanted = min(age / 10, _LONE_INTERVAL) if is_lone else 0.0
    return min(max(_SHORTEST_INTERVAL, wanted, cost / _SAMPLING_SHARE), _LONGEST_INTERVAL)

"""What the Ray and Slurm pools share: waiting for nodes, lending them, and running jobs on them."""

import base64
import contextlib
import os
import re
import resource
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainpace.cluster.connection import PARTING, Agents, Message
from trainpace.cluster.file_sync import Delivered, FileSync
from trainpace.execute.environment import LOOPBACK, NodeInfo, compile_caches, rank_commands
from trainpace.execute.hook_server import HookMessage
from trainpace.execute.job import Executor, Job, NodeLost, Unplaceable, WorkerThreads
from trainpace.execute.processes import Event, Exit, NodeCommands, NodeSamples, Output
from trainpace.execute.running import RunningJob
from trainpace.model.case import Case
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Machine
from trainpace.model.packages import ImportedModule
from trainpace.model.round import JobTraits, TurnPlan, TurnRequest, TurnRound
from trainpace.model.run import Run
from trainpace.model.units import format_duration, parse_duration

_SAY_AFTER = 15.0  # seconds of waiting for nodes, before the user is told
_SAY_EVERY = 300.0
_MOST_LEASES = 64  # by default; each has a thread
_MANY_FILES = 1 << 18  # more than the ranks of the largest job: 1,024 nodes of 128
_NO_TURNS = "jobs on a cluster's nodes are not paused"
_MOST_NAMED = 5  # paths in a warning
# SIGTERM and SIGKILL, as Python and as a shell report them.
_KILLED = {code for number in (15, 9) for code in (-number, 128 + number)}
_DYING = 1.0  # seconds: a node that is taken away kills its ranks a moment before its agent


@dataclass(frozen=True)
class NodeSize:
    """What one node has, or what a case needs of one."""

    cpus: int
    gpus: int = 0
    cpus_per_core: int = field(default=1, compare=False)  # more where a CPU is a hyper-thread

    def holds(self, need: "NodeSize") -> bool:
        return self.cpus >= need.cpus and self.gpus >= need.gpus

    def __str__(self) -> str:
        parts = ((self.gpus, "GPU"), (self.cpus, "CPU"))
        return " and ".join(f"{n} {what}{'s' * (n > 1)}" for n, what in parts if n) or "nothing"


class ClusterPool(ABC):
    """A `Pool` of a cluster's nodes. A subclass says which there are, and starts agents on them."""

    def __init__(self, logs: Path, label: str, say: Callable[[str], None], wait: str) -> None:
        """`wait` is how long to wait for nodes, unless TRAINPACE_WAIT says."""
        self._logs, self._label, self._say = logs, label, say
        try:
            self._longest_wait = parse_duration(os.environ.get("TRAINPACE_WAIT") or wait)
        except TrainpaceError as error:
            raise TrainpaceError(f"TRAINPACE_WAIT: {error}") from None
        self._cpus_per_device = _count_from_env("TRAINPACE_CPUS_PER_DEVICE")
        self._most_leases = _count_from_env("TRAINPACE_SIDE_BY_SIDE")
        _allow_many_files()
        self._interrupted = threading.Event()
        self._changed = threading.Condition()
        self._open = 0  # leases that were asked for
        self._held = 0  # those of them that have their nodes
        self._freed_at = self._said_at = float("-inf")

    @abstractmethod
    def _node_sizes(self) -> Sequence[NodeSize]:
        """Every node that the cluster has or could start."""

    @abstractmethod
    def _occupy(
        self, count: int, need: NodeSize, is_whole: bool, waiting: Callable[[], None]
    ) -> contextlib.AbstractContextManager[Agents]:
        """Start agents on so many nodes, calling `waiting` until they have answered."""

    def side_by_side(self) -> int:
        sizes = self._node_sizes()
        devices = sum(size.gpus for size in sizes) or sum(size.cpus for size in sizes)
        return max(min(devices, self._most_leases or _MOST_LEASES), 1)

    def workers(self) -> WorkerThreads:
        return WorkerThreads()

    @contextlib.contextmanager
    def lease(self, nodes: int, devices: int, case: Case) -> Iterator[Executor]:
        with self._counted(held=False):
            self._check()
            need, is_whole = self._need(nodes, devices, case)
            waiting = self._waiting(nodes, need, case)
            waiting()
            with self._occupy(nodes, need, is_whole, waiting) as agents, self._counted(held=True):
                yield ClusterExecutor(agents, self._logs, self._label)

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self.interrupt()
        with self._changed:
            self._changed.wait_for(lambda: not self._open, PARTING)

    def _check(self) -> None:
        if self._interrupted.is_set():
            raise NodeLost("interrupted")

    def _need(self, nodes: int, devices: int, case: Case) -> tuple[NodeSize, bool]:
        """What it needs on each node, and whether that is meant to be all of the node."""
        sizes = [size for size in self._node_sizes() if size.cpus or size.gpus]
        if not case.avoids_gpus and any(size.gpus for size in sizes):
            share = min(size.cpus // size.gpus for size in sizes if size.gpus)
            return NodeSize(devices * (self._cpus_per_device or share), devices), False
        if case.counts_devices or devices > 1 or self._cpus_per_device:
            core = max((size.cpus_per_core for size in sizes), default=1)
            return NodeSize(devices * (self._cpus_per_device or core)), False
        # A plain script takes every core that it sees, so it gets a node of the usual size.
        counts = Counter(size.cpus for size in sizes)
        enough = [cpus for cpus in counts if sum(size.cpus >= cpus for size in sizes) >= nodes]
        return NodeSize(max(enough, key=lambda cpus: (counts[cpus], cpus), default=1)), True

    def _waiting(self, nodes: int, need: NodeSize, case: Case) -> Callable[[], None]:
        """A function to call while the nodes are awaited. It raises when that is of no use."""
        began, next_look = time.monotonic(), 0.0
        wanted = f"{nodes} node{'s' * (nodes > 1)} with {need}{' each' * (nodes > 1)}"

        def waiting() -> None:
            nonlocal next_look
            self._check()
            now = time.monotonic()
            if now >= next_look:  # the nodes that it waits for may be lost meanwhile
                next_look = now + _SAY_AFTER
                _require_fit(self._node_sizes(), nodes, need, wanted)
            # Waiting for this command's own cases is no sign that room will never come.
            waited = 0.0 if self._held else now - max(began, self._freed_at)
            if waited > self._longest_wait:
                raise Unplaceable(
                    f"it needs {wanted}, and the cluster made no room in "
                    f"{format_duration(self._longest_wait)}; TRAINPACE_WAIT sets how long to wait"
                )
            if waited > _SAY_AFTER and now > self._said_at + _SAY_EVERY:
                self._said_at = now
                self._say(f"{case.name}: waiting for {wanted}")

        return waiting

    @contextlib.contextmanager
    def _counted(self, held: bool) -> Iterator[None]:
        with self._changed:
            self._held += held
            self._open += not held
        try:
            yield
        finally:
            with self._changed:
                self._held -= held
                self._open -= not held
                self._freed_at = time.monotonic() if held else self._freed_at
                self._changed.notify_all()


def _require_fit(sizes: Sequence[NodeSize], nodes: int, need: NodeSize, wanted: str) -> None:
    if sum(size.holds(need) for size in sizes) < nodes:
        kinds = Counter(size for size in sizes if size.cpus or size.gpus)
        has = ", ".join(f"{count} with {size}" for size, count in kinds.most_common(4))
        least = NodeSize(need.gpus or 1, need.gpus)
        is_choice = need.cpus > least.cpus and sum(size.holds(least) for size in sizes) >= nodes
        advice = "; TRAINPACE_CPUS_PER_DEVICE sets how many CPUs a device gets" * is_choice
        raise Unplaceable(
            f"it needs {wanted}, and the most there can be is {has or 'none'}{advice}"
        )


def _allow_many_files() -> None:
    """Every rank's log is open at once, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MANY_FILES if hard == resource.RLIM_INFINITY else min(hard, _MANY_FILES)
    if 0 < soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _count_from_env(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise TrainpaceError(f"{variable} must be a whole number from 1 to 9999, not '{text}'")
    return int(text) if text else None


class ClusterExecutor:
    """The `Executor` of one lease. `label` is the user's name for the machine."""

    def __init__(self, agents: Agents, logs: Path, label: str) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._agents, self._logs = agents, logs.resolve()
        self._machines = [
            Machine(**{**greeting["machine"], "label": label}) for greeting in agents.greetings
        ]
        self._files = FileSync(agents, self._logs)
        self._software: dict[object, Mapping[str, str]] = {}

    def launch(self, job: Job) -> Run:
        # Asked for now, so that the run can be stored even if a node is lost just after it.
        self.software(job)
        files = self._files.deliver(job)
        with RunningJob(job, self._start(job, files), self._logs) as running:
            run = running.watch()
        return replace(run, warnings=(*run.warnings, *self._warnings(job, files, run)))

    def observe(self, job: Job) -> tuple[Run, JobTraits | None]:
        return self.launch(job), None

    def why_no_turns(self) -> str | None:
        return _NO_TURNS

    def take_turns(self, jobs: Sequence[Job], plan: TurnPlan) -> TurnRound:
        return TurnRound(0.0, trouble=_NO_TURNS)

    def open_turns(self, jobs: Sequence[Job], request: TurnRequest) -> TurnRound:
        return TurnRound(0.0, trouble=_NO_TURNS)

    def machine(self) -> Machine:
        return self._machines[0]

    def software(self, job: Job) -> Mapping[str, str]:
        case, site = job.case, job.site
        key = site.folder, site.venv, site.layer, case.command
        if key not in self._software:
            self._enter(self._files.deliver(job), 1)
            (self._software[key],) = self._agents.ask(
                "software", [0], command=case.command, variables=dict(case.env)
            )
        return self._software[key]

    def _enter(self, files: Delivered, count: int) -> list[Message]:
        sites = {node: {"site": files.sites[node], "mirror": files.mirror} for node in range(count)}
        return self._agents.ask_each("enter", sites)

    def _start(self, job: Job, files: Delivered) -> "RemoteProcesses":
        greetings, places = self._agents.greetings, self._enter(files, job.case.nodes)
        address = greetings[0]["address"] if job.case.nodes > 1 else LOOPBACK
        port, master_port = places[0]["ports"]
        commands = []
        for number, place in enumerate(places):
            has_threads = greetings[number]["threads_are_set"]
            node = NodeInfo(number, place["output"], port, master_port, has_threads, address)
            caches = job.caches and Path(place["scratch"], f"caches-{job.caches.name}")
            commands.append(rank_commands(job, node, compile_caches(caches)))
        return RemoteProcesses(self._agents, commands, job.has_hooks)

    def _warnings(self, job: Job, files: Delivered, run: Run) -> Iterator[str]:
        count = job.case.nodes
        kinds = dict.fromkeys(replace(machine, label="").name for machine in self._machines[:count])
        if len(kinds) > 1:
            yield f"its nodes are not alike: {'; '.join(kinds)}"
        if any(greeting["shares_cpus"] for greeting in self._agents.greetings[:count]):
            yield "Ray counts more CPUs than a node has, so other cases may have shared them"
        if files.absent and (job.site.root or run.status != "ok"):
            yield (
                f"the nodes cannot see {', '.join(files.absent[:_MOST_NAMED])}: what git ignores "
                "or the suite links is not sent, and has to be at the same path there; "
                "credentials and decrypted files are sent only if TRAINPACE_SEND names them"
            )


class RemoteProcesses:
    """A job's `Processes` on a cluster. Its clock is the latest time that any node has sent."""

    def __init__(self, agents: Agents, commands: Sequence[NodeCommands], hooks: bool) -> None:
        """Starts the ranks. `commands` has those of each node, with their variables."""
        self._agents, self._nodes = agents, range(len(commands))
        self._running = {rank: node for node in self._nodes for rank in commands[node]}
        self._now = 0.0
        self._was_killed = False
        requests = {
            node: {
                "ranks": [(rank, *commands[node][rank]) for rank in commands[node]],
                "hooks": hooks,
            }
            for node in self._nodes
        }
        agents.ask_each("start", requests)

    def now(self) -> float:
        return self._now

    def poll(self, seconds: float, gather: bool) -> list[Event]:
        """Lines are timed on their node, so it does not matter how long this waits."""
        events: list[Event] = []
        for message in self._agents.events(set(self._running.values())):
            self._now = max(self._now, message["at"])
            if message["is"] == "output":
                data = base64.b64decode(message["data"])
                events.append(Output(message["rank"], data, message["at"], message["is_late"]))
            elif message["is"] == "hook":
                events.append(HookMessage(*message["message"]))
            elif message["is"] == "exit":
                events.append(end := Exit(*message["exit"]))
                del self._running[end.rank]
                self._was_killed |= end.by_itself and end.code in _KILLED
        return events

    def processor_seconds(self) -> None:
        """Nodes do not say."""

    def stop(self) -> None:
        self._agents.ask("stop", self._nodes)

    def finish(self) -> list[NodeSamples]:
        """The replies also show that the nodes are still there, and so are not to blame."""
        if self._was_killed:
            time.sleep(_DYING)
        return [NodeSamples(*reply) for reply in self._agents.ask("finish", self._nodes)]

    def imported(self) -> list[ImportedModule] | None:
        """The first node's come last, so theirs count where the nodes differ."""
        replies = [r for r in self._agents.ask("imported", self._nodes) if r is not None]
        return [ImportedModule(*row) for r in reversed(replies) for row in r] if replies else None

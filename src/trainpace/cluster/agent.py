"""What runs on a node: it takes requests on standard input, and runs this node's ranks.

It is sent there, and needs only Python 3.11, psutil and pynvml. Lines are timed here, as they are
printed, and read on trainpace's machine. When the input ends, for any reason, the agent ends, and
the supervisors kill whatever is running.
"""

import base64
import contextlib
import json
import os
import queue
import select
import shutil
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from trainpace.cluster.connection import POLL, Message, encode_message
from trainpace.cluster.mirror import Entries, Mirror, adapt_venv
from trainpace.execute import host
from trainpace.execute.environment import free_ports, site_environment
from trainpace.execute.gpu import VISIBLE_DEVICES, Gpus
from trainpace.execute.hook_server import HookMessage, HookServer
from trainpace.execute.processes import LocalProcesses, NodeSamples, Output
from trainpace.model.case import Command
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import RunEnvironment
from trainpace.model.packages import ImportedModule

_TICK = 0.2  # seconds between signs of life, which also keep trainpace's copy of the clock going
_MOST_UNSENT = 256  # messages of up to 64 KiB. Beyond that, a job that floods has to wait
_SLURM_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_HARMLESS = ("SLURM_CONF", "SLURM_TMPDIR")


def serve(scratch: Path, settings_text: str) -> None:
    """Greet trainpace, and carry out its requests until there can be no more."""
    settings = json.loads(settings_text)
    node = int(settings["node"] if "node" in settings else os.environ["SLURM_PROCID"])
    name = settings.get("name") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    if settings.get("slurm"):
        # Slurm's task is the agent. Lightning and others would take its number for their rank.
        for variable in list(os.environ):
            if variable.startswith(_SLURM_PREFIXES) and variable not in _HARMLESS:
                del os.environ[variable]
    send, gpus = _start_sender(node), Gpus()
    greeting = {
        "is": "reply",
        "name": name,
        "address": settings.get("address"),
        "machine": asdict(host.describe_machine(gpus)),
        "threads_are_set": "OMP_NUM_THREADS" in os.environ,
    }
    with claim_cpus(settings.get("cpus"), settings.get("of_cpus")) as is_shared:
        send({**greeting, "shares_cpus": is_shared})
        with contextlib.closing(Agent(scratch, gpus, send)) as agent:
            agent.run(node)


class Agent:
    """One node's side of a lease. From `offer` on, each public method is a request."""

    def __init__(self, scratch: Path, gpus: Gpus, send: Callable[[Message], None]) -> None:
        self._scratch, self._gpus, self._send = scratch, gpus, send
        self._mirrors: dict[str, Mirror] = {}
        self._site = RunEnvironment(scratch)
        self._imports: list[str] = []
        self._job: LocalProcesses | None = None
        self._ticked_at = 0.0

    def run(self, node: int) -> None:
        unended: list[bytes] = []
        while True:
            job = self._job if self._job and self._job.is_running else None
            sources, timeout = (job.sources(), POLL) if job else ([], None)
            ready = select.select([0, *sources], [], [], timeout)[0]
            if job:
                self._pass_on(job)
            if 0 not in ready:
                continue
            if not (data := os.read(0, 1 << 20)):
                return
            *ends, rest = data.split(b"\n")
            for end in ends:
                request, unended = json.loads(b"".join([*unended, end])), []
                if node in request["nodes"]:
                    self._send(self._reply(request))
            unended.append(rest)

    def close(self) -> None:
        if self._job:
            self._job.close()

    def offer(self, name: str, origin: str, entries: Entries) -> Message:
        """Begin a copy of a folder, and say which of its files have to be sent."""
        mirror = self._mirrors[name] = Mirror(self._scratch / name, Path(origin), entries)
        return {"path": str(mirror.folder), "wanted": mirror.wanted, "absent": mirror.absent}

    def receive(self, name: str, pieces: list[tuple[str, int, str]]) -> None:
        for path, offset, text in pieces:
            self._mirrors[name].write(path, offset, base64.b64decode(text))

    def complete(self, name: str, is_venv: bool) -> None:
        """Lay out a copy whose files have all come."""
        mirror = self._mirrors[name]
        mirror.restore()
        if is_venv:
            adapt_venv(mirror.folder, mirror.origin)

    def enter(self, site: Message, mirror: str) -> Message:
        """Make ready for a launch there, which is to find nothing of any launch before."""
        venv = site["venv"] and Path(site["venv"])
        if venv and not (venv / "bin").is_dir():
            raise TrainpaceError(
                f"it has no environment at {venv}. One that is already built is not sent to "
                "nodes: put it on a shared disk or in their image, or build it with `setup`"
            )
        folder, root = Path(site["folder"]), Path(site["root"])
        packages = {name: Path(home) for name, home in site["packages"].items()}
        foreign, layer = tuple(map(Path, site["foreign"])), site["layer"] and Path(site["layer"])
        self._site = RunEnvironment(folder, venv, root, foreign, packages, layer)
        self._imports = site["imports"]
        self._mirrors[mirror].restore()
        output = self._scratch / "output"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(exist_ok=True)
        return {"output": str(output), "scratch": str(self._scratch), "ports": free_ports(2)}

    def software(self, command: Command, variables: dict[str, str]) -> Message:
        env = self._environment(variables)
        python = host.python_of(command, self._site.folder, env)
        return host.describe_software(python, env) if python else {}

    def start(self, ranks: list[tuple[int, Command, dict[str, str]]], hooks: bool) -> None:
        """Events follow, until each rank has had its exit."""
        self.close()
        commands = {rank: (command, self._environment(env)) for rank, command, env in ranks}
        server = HookServer(takes_turns=False) if hooks else None
        self._job = LocalProcesses(self._site.folder, [commands], self._gpus, server)
        self._ticked_at = 0.0

    def stop(self) -> None:
        assert self._job
        self._job.stop()
        self._pass_on(self._job)

    def finish(self) -> NodeSamples:
        assert self._job
        return self._job.finish()[0]

    def imported(self) -> list[ImportedModule] | None:
        assert self._job
        return self._job.imported()

    def _reply(self, request: Message) -> Message:
        try:
            return {"is": "reply", "value": getattr(self, request["do"])(**request["with"])}
        except TrainpaceError as error:
            return {"is": "refusal", "text": str(error)}
        except OSError as error:
            return {"is": "fault", "text": str(error)}

    def _pass_on(self, job: LocalProcesses) -> None:
        for event in job.poll(0):
            if isinstance(event, Output):
                text = base64.b64encode(event.data).decode()
                self._send({"is": "output", **event._asdict(), "data": text})
            elif isinstance(event, HookMessage):
                self._send({"is": "hook", "at": job.now(), "message": event})
            else:
                self._send({"is": "exit", "at": job.now(), "exit": event})
        if job.is_running and job.now() >= self._ticked_at + _TICK:
            self._ticked_at = job.now()
            self._send({"is": "tick", "at": self._ticked_at})

    def _environment(self, variables: dict[str, str]) -> dict[str, str]:
        if VISIBLE_DEVICES in os.environ and VISIBLE_DEVICES in variables:
            share, asked = os.environ[VISIBLE_DEVICES], variables[VISIBLE_DEVICES]
            variables[VISIBLE_DEVICES] = self._gpus.within(share, asked)
        if self._imports:
            path = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*self._imports, path]))
        return site_environment(self._site, variables)


def _start_sender(node: int) -> Callable[[Message], None]:
    """Messages are sent by a thread, so that a slow link does not delay the timing of lines."""
    unsent: queue.Queue[Message] = queue.Queue(_MOST_UNSENT)

    def keep_sending() -> None:
        while True:
            data = encode_message(node, unsent.get())
            with contextlib.suppress(OSError):  # nobody listens; the end of the input follows
                while data:
                    data = data[os.write(1, data) :]

    threading.Thread(target=keep_sending, daemon=True).start()
    return unsent.put


@contextlib.contextmanager
def claim_cpus(count: int | None, of: int | None) -> Iterator[bool]:
    """Keep to `count` CPUs that no other agent has. Gives True if there are not so many left.

    Ray counts CPUs but does not say which. A node that it has fewer of than can be seen is a
    container under a quota, whose neighbours would choose the same ones, so there none are chosen.
    """
    usable = host.usable_cpus()
    if not count or not of or of < len(usable) or sys.platform != "linux":
        yield False
        return
    with contextlib.ExitStack() as stack:
        claimed: list[int] = []
        for cpu in host.across_cores(usable):
            if len(claimed) < count:
                # An abstract socket's name is a lock that needs no file, and dies with its holder.
                claim = stack.enter_context(socket.socket(socket.AF_UNIX))
                with contextlib.suppress(OSError):
                    claim.bind(f"\0trainpace-cpu-{cpu}")
                    claimed.append(cpu)
        if len(claimed) == count:
            os.sched_setaffinity(0, claimed)
        yield len(claimed) < count

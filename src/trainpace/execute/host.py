"""What this machine says of its hardware, its software, its memory and a job's threads."""

import contextlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse, pairwise
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import psutil

from trainpace.execute.gpu import Gpus
from trainpace.model.case import Command
from trainpace.model.machine import Machine

# Read from package metadata: importing a framework takes seconds.
_VERSIONS = """
import importlib.metadata as metadata, json, platform, re
wanted = re.compile(r"torch|paddlepaddle(-gpu)?|oneflow|tensorflow(-cpu)?|jax|jaxlib|keras|mxnet"
    r"|lightning|transformers|deepspeed|triton|numpy|nvidia-(cudnn|nccl|cuda-runtime)(-cu\\d+)?")
versions = {"python": platform.python_version()}
for package in metadata.distributions():
    name = (package.metadata["Name"] or "").lower().replace("_", "-")
    if wanted.fullmatch(name):
        versions.setdefault(name, package.version)
print(json.dumps(versions))
"""
# By the controller that /proc/self/cgroup lists, which is none in version 2 (cgroups(7)): the top
# folder, the limit's file, and the figure in memory.stat that cannot be reclaimed.
_CGROUP_FILES = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
_BEFORE_PROGRAM = re.compile(r"\w+=.*|env|exec|nice|nohup|time", re.DOTALL)
# These are Python programs that start another environment's.
_MANAGER = re.compile(r"(?:.*/)?(?:conda|mamba|poetry|pipenv|pdm|hatch|tox|nox)")
# The second form is how pip starts a script when the path is long or has a space.
_PYTHON_SHEBANG = re.compile(rb"""#!(?:/bin/sh\n'''exec' ["']?)?(/[^\n"']*/python[\d.]*)["'\s]""")
_SLEEPS = b"\nvoluntary_ctxt_switches:"  # in /proc/PID/task/TID/status


def describe_machine(gpus: Gpus, label: str = "") -> Machine:
    """`former_name` is what earlier releases called it, under which its history may be."""
    cpuinfo, cpus = _kernel_file("/proc/cpuinfo"), len(usable_cpus())
    model = _cpu_model(cpuinfo)
    former = Machine(cpu=model, cpus=cpus, gpu=_joined(gpus.installed), gpus=len(gpus.installed))
    return Machine(
        cpu=_arm_model(cpuinfo) or model,
        cpus=cpus,
        memory_mib=psutil.virtual_memory().total >> 20,
        gpu=_joined(gpus.names),
        gpus=len(gpus.names),
        driver=gpus.driver,
        system=f"{platform.system()} {platform.release()}",
        label=label,
        former_name=former.name,
    )


def _joined(models: Iterable[str]) -> str:
    return " + ".join(sorted(set(models)))


def _cpu_model(cpuinfo: str) -> str:
    if match := re.search(r"^model name\s*:(.+)", cpuinfo, re.MULTILINE):
        return " ".join(match[1].split())
    return platform.processor() or platform.machine()


def _arm_model(cpuinfo: str) -> str:
    """Each kind of core by its implementer and part, such as 0x41:0xd4f for Neoverse V2.

    A table of names would rename a machine whenever it learnt a new part.
    """
    makers, parts = (
        re.findall(rf"^CPU {key}\s*:\s*(\w+)", cpuinfo, re.MULTILINE)
        for key in ("implementer", "part")
    )
    cores = _joined(map(":".join, zip(makers, parts, strict=False)))
    return cores and f"{platform.machine()} {cores}"


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def across_cores(cpus: list[int]) -> list[int]:
    """In their order, but with one thread of every core before the second of any."""
    cores = [_core_of(cpu) for cpu in cpus]
    order = sorted(range(len(cpus)), key=lambda index: cores[:index].count(cores[index]))
    return [cpus[index] for index in order]


def _core_of(cpu: int) -> str:
    siblings = _kernel_file(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings or str(cpu)


def cpu_governors() -> set[str]:
    files = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cpufreq/scaling_governor")
    with contextlib.suppress(OSError):
        return {file.read_text().strip() for file in files}
    return set()


def python_of(command: Command, cwd: Path, env: Mapping[str, str]) -> str | None:
    """The interpreter that the command names, or that of the console script which it starts, such
    as torchrun; or else the first on its PATH."""
    words = list(command)
    if isinstance(command, str):
        try:
            words = shlex.split(command)
        except ValueError:
            words = []

    def program(word: str) -> str | None:
        word = os.path.expanduser(Template(word).safe_substitute(env))  # noqa: PTH111
        return shutil.which(str(cwd / word) if "/" in word else word, path=env["PATH"])

    named = [word for word in words if re.fullmatch(r"(.*/)?python[\d.]*", word)]
    if named and (python := program(named[0])):
        return python
    words = [word for word in words if not _BEFORE_PROGRAM.fullmatch(word)]
    started = [word for before, word in pairwise(["&&", *words]) if before.endswith(("&&", ";"))]
    for script in filter(None, map(program, filterfalse(_MANAGER.fullmatch, started))):
        with contextlib.suppress(OSError), Path(script).open("rb") as file:
            if shebang := _PYTHON_SHEBANG.match(file.read(1000)):
                return os.fsdecode(shebang[1])
    return program("python") or program("python3")


def describe_software(python: str, env: Mapping[str, str]) -> dict[str, str]:
    return ask_python(python, env, _VERSIONS) or {}


def ask_python(python: str, env: Mapping[str, str], script: str, *arguments: str) -> Any:
    """The JSON that the script prints last, or None if it fails."""
    command = [python, "-c", script, *arguments]
    try:
        done = subprocess.run(
            command, env=env, cwd="/", capture_output=True, timeout=60, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None


def free_memory() -> float:
    """MiB that jobs could still take, within the limit of every cgroup that they are in."""
    free = psutil.virtual_memory().available
    for folder, limit, held in _cgroups():
        with contextlib.suppress(OSError, ValueError, KeyError):
            stat = dict(
                line.split() for line in Path(folder, "memory.stat").read_text().splitlines()
            )
            free = min(free, int(Path(folder, limit).read_text()) - int(stat[held]))
    return max(free, 0) / 2**20


def _cgroups() -> Iterator[tuple[Path, str, str]]:
    """This process's group and those above it: Slurm and systemd set the limit on any of them.

    A container may list a path of the host's that it cannot see. Its own group is then the top.
    """
    listed = re.findall(r"^\d+:([^:]*):/(.*)", _kernel_file("/proc/self/cgroup"), re.MULTILINE)
    paths = {name: path for names, path in listed for name in names.split(",")}
    for controller, (top, limit, held) in _CGROUP_FILES.items():
        ours = Path(paths.get(controller, ""))
        yield from ((top / group, limit, held) for group in (ours, *ours.parents))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, in any cgroup."""
    match = re.search(r"^oom_kill (\d+)", _kernel_file("/proc/vmstat"), re.MULTILINE)
    return int(match[1]) if match else 0


def memory_in_use(members: Sequence[psutil.Process]) -> float:
    """In MiB. Forked workers share pages, so several processes are counted by their PSS."""
    total = 0
    for member in members:
        with contextlib.suppress(psutil.Error):
            is_shared = len(members) > 1 and psutil.LINUX
            total += member.memory_full_info().pss if is_shared else member.memory_info().rss
    return total / 2**20


def processor_times(members: Iterable[psutil.Process]) -> tuple[float, float]:
    """Seconds outside the kernel and in it, with those of the children that they waited for."""
    user = kernel = 0.0
    for member in members:
        with contextlib.suppress(psutil.Error):
            used = member.cpu_times()
            user += used.user + used.children_user
            kernel += used.system + used.children_system
    return user, kernel


class ThreadTime(NamedTuple):
    """What Linux's scheduler has counted for one thread."""

    running: float = 0.0  # seconds on a processor
    queued: float = 0.0  # seconds waiting for one
    sleeps: int = 0  # times that it gave one up

    def since(self, before: "ThreadTime") -> "ThreadTime":
        return ThreadTime._make(now - then for now, then in zip(self, before, strict=True))

    def lost_and_waited(self, seconds: float) -> tuple[float, float]:
        """Of `seconds` of wall time: what others took from the thread, and what it slept.

        A virtual machine's host takes time that shows as neither running nor queued. It can be
        told from sleep wherever the thread never slept.
        """
        rest = seconds - self.running - self.queued
        return (self.queued, rest) if self.sleeps else (self.queued + rest, 0.0)


def thread_time(pid: int, thread: int) -> ThreadTime | None:
    """None for a thread that has ended, or a kernel that does not keep these figures."""
    folder = f"/proc/{pid}/task/{thread}"
    try:
        running, queued, _ = _read_quickly(f"{folder}/schedstat").split()
        sleeps = _read_quickly(f"{folder}/status").partition(_SLEEPS)[2].split(None, 1)[0]
        return ThreadTime(int(running) / 1e9, int(queued) / 1e9, int(sleeps))
    except (OSError, ValueError, IndexError):
        return None


def threads_of(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(entry.name) for entry in Path(f"/proc/{pid}/task").iterdir()]
    return []


def threads_are_visible() -> bool:
    used = thread_time(os.getpid(), os.getpid())
    return used is not None and used.running > 0


def newest_pid() -> bytes | None:
    """It changes whenever any process or thread starts, and costs far less than listing them."""
    with contextlib.suppress(OSError, IndexError):
        return _read_quickly("/proc/loadavg").split()[4]
    return None


class StealTime:
    """Measures how much of its processors' time a virtual machine's host takes."""

    def __init__(self) -> None:
        self._before = psutil.cpu_times()

    def share(self) -> float:
        """Of the busy time since this was made."""
        now, before = psutil.cpu_times(), self._before
        stolen = float(getattr(now, "steal", 0) - getattr(before, "steal", 0))
        return stolen / max(now.user + now.system - before.user - before.system + stolen, 0.5)


def _read_quickly(path: str) -> bytes:
    """A small file of the kernel's. In turns this lies between a job's line and its pause."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


def _kernel_file(path: str) -> str:
    """Empty on a system that has no such file."""
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""

"""Steadying: what is done to every side of a round in turns, to make its speed repeatable."""

import contextlib
import os
import platform
import random
import time
from collections.abc import Iterable, Mapping

import psutil

from trainpace.execute import host
from trainpace.model.round import Steadying

# By default glibc adapts its thresholds to the order of early allocations, so one launch hands
# its buffers back to the kernel on every step and the next does not. Its setting for huge pages
# is left alone: a process would get as many as happen to be free, which adds luck.
_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # the most that glibc takes
    "MALLOC_TRIM_THRESHOLD_": str((2 << 30) - 1),
}
_USERS_ALLOCATOR = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")
_IDLE_WINDOW = 0.03  # seconds: three of the ticks in which the kernel counts idle time


class NoiseControls:
    """Takes away luck that lasts for a whole process: its processors, its heap and its hash seed.

    They are the same on every side of a round. What the user has set is left as it is.
    """

    def __init__(self, asked: Steadying, seed: int, envs: Iterable[Mapping[str, str]]) -> None:
        already_set = {name for env in (os.environ, *envs) for name in env}
        self.env: dict[str, str] = {}
        self.heap_env: dict[str, str] = {}  # hooks do the same from within, once they are asked to
        self.cpus: list[int] = []
        done = []
        if asked.cpus and asked.cpus < len(host.usable_cpus()):
            self.cpus = _idlest_cpus(asked.cpus, seed)
            done.append(f"pinned to the same {f'{asked.cpus} CPUs' if asked.cpus > 1 else 'CPU'}")
        has_allocator = any(name.startswith(_USERS_ALLOCATOR) for name in already_set)
        if asked.allocator and not has_allocator and platform.libc_ver()[0] == "glibc":
            self.heap_env = _ALLOCATOR
            done.append("glibc's heap never handed back")
        if asked.hash_seed and "PYTHONHASHSEED" not in already_set:
            # One seed for all rounds would turn its luck into a bias.
            self.env["PYTHONHASHSEED"] = str(seed % 2**32)
            done.append("the same hash seed")
        if asked.unqueued:
            done.append("time lost to other processes left out")
        self.description = tuple(done)

    @property
    def heap_order(self) -> tuple[str, ...]:
        """What hooks are asked for in place of `heap_env`."""
        return ("keep",) if self.heap_env else ()

    def pin(self, members: Iterable[psutil.Process]) -> None:
        """Done after start-up, so that libraries size their thread pools as they always do."""
        for member in members if self.cpus else ():
            for thread in host.threads_of(member.pid):
                with contextlib.suppress(OSError):
                    if os.sched_getaffinity(thread).issuperset(self.cpus):  # or it chose its own
                        os.sched_setaffinity(thread, self.cpus)


def _idlest_cpus(count: int, seed: int) -> list[int]:
    """On different physical cores as far as they go, as the scheduler would place them."""
    before = psutil.cpu_times(percpu=True)
    time.sleep(_IDLE_WINDOW)
    after = psutil.cpu_times(percpu=True)
    idle = [now.idle - then.idle for then, now in zip(before, after, strict=False)]
    cpus = host.usable_cpus()
    random.Random(seed).shuffle(cpus)
    cpus.sort(key=lambda cpu: cpu < len(idle) and idle[cpu] < _IDLE_WINDOW / 2)
    return host.across_cores(cpus)[:count]

"""The training loop of this process, as the frameworks' hooks report it."""

from __future__ import annotations

import atexit
import functools
import os
import resource
import sys
from time import CLOCK_MONOTONIC, clock_gettime, thread_time
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from . import heap
from .channel import Channel, launched_rank, own_rank

if TYPE_CHECKING:
    from .allocations import HeldMemory
    from .profiler import Profiler

T = TypeVar("T")

# Sending costs more than all the rest, so steps go several at a time. Those of the last moment are
# lost if the process is killed or hangs.
_SEND_EVERY = 0.5  # seconds,
_UNSENT_SHARE = 0.05  # or this share of the training so far, if that is less
_SEND_EVERY_BEFORE_TURNS = 0.02  # trainpace has to allow more steps before they are due
_SHORTEST_COMPILATION = 0.05  # seconds, by Dynamo, which is asked only after a longer step


class Framework:
    """What the loop asks of the framework whose steps it counts."""

    name = ""
    # Where two report steps, the higher one is believed. Keras runs on top of the others.
    precedence = 0

    def is_asynchronous(self) -> bool:
        """Whether the device may still be at work when a step returns."""
        return False

    def wait_for_device(self) -> None:
        """Return once all queued work is done. It is called only at the end of a turn."""

    def take_losses(self, has_waited: bool) -> list[tuple[int, float]]:
        """Each step and its loss, once, as far as they can be read with no wait for the device.

        With `has_waited`, the device is idle, and all of them are due.
        """
        return []

    def device_memory(self) -> float | None:
        """The MiB that live tensors take on devices, without what an allocator only caches."""
        return None

    def rank(self) -> int | None:
        """This process's rank, where the framework knows it better than the environment does."""
        return None


class Loop:
    """Counts and times steps, sends them, and waits between turns. There is one, `loop`."""

    def __init__(self) -> None:
        self.is_on = True  # False after a fault, and once trainpace has gone
        self.step = 0  # that have ended
        self.framework: Framework | None = None
        self._channel: Channel | None = None
        self._until: int | None = 1 if os.environ.get("TRAINPACE_HOOK_TURNS") else None
        self._is_timed = False
        self._first_at: float | None = None
        self._heap_controls = {"keep": heap.keep, "huge": heap.use_huge_pages}
        self._unsent: list[tuple[float, float | None, float | None, float | None]] = []
        self._send_at = 0.0
        self._began: float | None = None  # of the step in progress
        self._samples: float | None = None
        self._waited: float | None = None
        self._used = (0.0, 0.0, 0)
        self._compiled: list[int] = []  # steps, not yet sent
        self._graphs = 0
        self.profiler: Profiler | None = None
        self.memory: HeldMemory | None = None

    def start_profiling(self) -> None:
        from .allocations import HeldMemory
        from .profiler import Profiler

        self.profiler = Profiler(self._send)
        if "memory" in self.profiler.wanted:
            memory = self.memory = HeldMemory()
            self.profiler.makers["memory"] = lambda: memory
            atexit.register(memory.pause)  # its timer must not outlast Python's handlers

    def add_samples(self, count: float) -> None:
        """The step in progress trains on this many more samples, on this process."""
        self._samples = (self._samples or 0) + count

    def add_wait(self, seconds: float) -> None:
        """The step in progress has waited this much longer for its data."""
        self._waited = (self._waited or 0.0) + seconds

    def note_compilation(self) -> None:
        """The step in progress has compiled something."""
        if self.step and self.step + 1 not in self._compiled:
            self._compiled.append(self.step + 1)

    def claim(self, framework: Framework) -> bool:
        """Whether the steps are this framework's. Ask before numbering a loss or ending a step."""
        current = self.framework
        if current is not framework:
            if current is not None and framework.precedence <= current.precedence:
                return False
            self.framework = framework
            self.restart()
        return self.is_on

    def restart(self) -> None:
        """Forget the steps so far, which have turned out not to be those of training."""
        if self.step:
            self.step, self._began, self._unsent, self._compiled = 0, None, [], []
            self._send({"is": "restart"})

    def end_step(self, count: int = 1) -> None:
        """Call it from the thread that trains, once `claim` has agreed.

        Where `count` steps end at once, each has an equal share of the time, samples and wait.
        """
        self.step += count
        if self._is_at_limit():
            self._take_orders(wait=False)
        ends_turn = self._is_at_limit()
        if ends_turn and self.framework:
            self.framework.wait_for_device()
        now = clock_gettime(CLOCK_MONOTONIC)
        seconds = None if self._began is None else now - self._began
        if seconds is None or seconds > _SHORTEST_COMPILATION:
            before, self._graphs = self._graphs, dynamo_counters("stats").get("unique_graphs", 0)
            self._compiled += [self.step] * (self._graphs > before)
        if count == 1:
            self._unsent.append((now, seconds, self._samples, self._waited))
        else:
            totals = (seconds, self._samples, self._waited)
            each, samples, waited = (total and total / count for total in totals)
            for later in reversed(range(count)):
                self._unsent.append((now - later * (each or 0.0), each, samples, waited))
        self._began, self._samples, self._waited = now, None, None
        if self.profiler:
            self.profiler.after_step(self.step)
        if ends_turn:
            self._wait_for_turn()
        elif now >= self._send_at:
            self._send_steps(has_waited=False)
            self._send_at = now + self._send_interval(now)

    def switch_off(self, error: BaseException | None = None) -> None:
        """The job goes on as it would have without hooks. trainpace is told of an `error`."""
        if error is not None and self.is_on:
            self._send({"is": "fault", "text": f"{type(error).__name__}: {error}"[:300]})
        self.is_on, self._until = False, None
        if self.profiler:
            self.profiler.abandon()
        if self._channel:
            self._channel.close()

    def _send_interval(self, now: float) -> float:
        self._first_at = self._first_at or now
        if self._until is None:
            return min(_SEND_EVERY, _UNSENT_SHARE * (now - self._first_at))
        return _SEND_EVERY if self._is_timed else _SEND_EVERY_BEFORE_TURNS

    def _is_at_limit(self) -> bool:
        return self._until is not None and self.step >= self._until

    def _wait_for_turn(self) -> None:
        used = [now - then for now, then in zip(_thread_usage(), self._used)]
        if self.profiler:
            self.profiler.pause()
        self._send_steps(has_waited=True, used=used)
        while self._is_at_limit():
            self._take_orders(wait=True)
        if self.profiler:
            self.profiler.resume()
        self._used = _thread_usage()
        self._began = clock_gettime(CLOCK_MONOTONIC)
        self._send_at = self._began + self._send_interval(self._began)

    def _take_orders(self, wait: bool) -> None:
        try:
            orders = self._channel.receive(wait) if self._channel else []
        except OSError:
            return self.switch_off()
        for order in orders:
            self._until = order["until"]
            self._is_timed = bool(order.get("timed"))
            for name in order.get("heap", ()):
                if name in self._heap_controls:
                    self._heap_controls.pop(name)()
        return None

    def _send_steps(self, has_waited: bool, **more: Any) -> None:
        assert self.framework
        steps, self._unsent = self._unsent, []
        losses = self.framework.take_losses(has_waited)
        is_asynchronous = self.framework.is_asynchronous()
        if self._compiled:
            more["compiled"], self._compiled = self._compiled, []
        self._send(
            {
                "is": "steps",
                "steps": steps,
                "losses": losses,
                "asynchronous": is_asynchronous,
                "memory": [_resident(), self.framework.device_memory()],
                **more,
            }
        )

    def _send(self, message: dict[str, Any]) -> None:
        try:
            if self.is_on:
                self._channel = self._channel or self._connect()
                self._channel.send(message)
        except OSError:
            self.switch_off()

    def _connect(self) -> Channel:
        channel = Channel(os.environ.get("TRAINPACE_HOOK_SOCKET", ""))
        rank = self.framework.rank() if self.framework and self.step else None
        hello = {
            "is": "hello",
            "launched": launched_rank(),
            "rank": own_rank() if rank is None else rank,
            "framework": self.framework.name if self.framework else "",
            "countable": "torch" in sys.modules or "jax" in sys.modules,
        }
        channel.send(hello)
        return channel

    def _at_exit(self) -> None:
        if self.profiler:
            self.profiler.abandon()
        if self.step and self.framework:
            self.framework.wait_for_device()
            self._send_steps(has_waited=True)

    def _after_fork(self) -> None:
        """The child of a process that trains is a worker. Any other child may be a rank."""
        if self.step or self._channel:
            self.profiler = None  # its instrument is the parent's to stop
            self.switch_off()


loop = Loop()


def guarded(hook: Callable[..., T]) -> Callable[..., T | None]:
    """For every function of ours that a job calls. It does nothing once the loop is off, and a
    fault in it switches the loop off. The job's own code must not be called from within it."""

    @functools.wraps(hook)
    def call(*arguments: Any, **keywords: Any) -> T | None:
        if loop.is_on:
            try:
                return hook(*arguments, **keywords)
            except Exception as error:
                if _is_from_signal_handler(error):
                    raise
                loop.switch_off(error)
        return None

    return call


def _is_from_signal_handler(error: Exception) -> bool:
    """Python runs the script's handlers in whatever code is running, and gives them its frame."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        frame, trace = trace.tb_frame, trace.tb_next
        for value in trace.tb_frame.f_locals.values():
            if value is frame or (type(value) is tuple and any(item is frame for item in value)):
                return True
    return False


def dynamo_counters(group: str) -> dict[str, int]:
    """Empty until the job has imported Dynamo."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get(group) or {}


def _resident() -> float | None:
    """The MiB of this process that are in memory."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * resource.getpagesize() / 2**20
    except OSError:
        return None


def _thread_usage() -> tuple[float, float, int]:
    """This thread's seconds on a processor and waiting for one, and how often it has slept."""
    if sys.platform != "linux":
        return thread_time(), 0.0, 0
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(128).split()[1]) / 1e9
    except OSError:
        queued = 0.0
    return thread_time(), queued, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


if os.environ.get("TRAINPACE_HOOK_PROFILE"):
    guarded(loop.start_profiling)()
atexit.register(guarded(loop._at_exit))
os.register_at_fork(after_in_child=loop._after_fork)

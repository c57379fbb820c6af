"""Samples Python's stacks on the wall clock.

A timer's signal is handled as soon as Python checks for one, which is exact in Python code. After
native code that may be lines later, since `a @ b`, indexing and a return make no such check. So a
second thread wakes with each tick too, and takes the sample if the signal is still waiting. Native
code that keeps the GIL lets neither run, so a sample weighs all the periods since the last.

The timer and its signal are the sampler's own, which leaves the script its `alarm`.
"""

from __future__ import annotations

import _thread
import ctypes
import gc
import mmap
import opcode
import os
import signal
import sys
import threading
from time import monotonic, sleep, thread_time
from types import FrameType
from typing import Any

from .frames import Amounts, codes

_PERIOD = 0.00137  # seconds; no round figure, so that it keeps in step with no timer of the script
_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4  # from Linux's <time.h> and <signal.h>
_RESUME = opcode.opmap.get("RESUME")  # the start of a function, from Python 3.11 on
# A thread that is in one of these has nothing to do.
_IDLE = ("/threading.py", "/queue.py", "/selectors.py", "/connection.py", "/futures/thread.py")


class _Timer:
    """A POSIX timer, which sends this thread alone a real-time signal that nothing else handles."""

    def __init__(self, handler: Any) -> None:
        numbers = range(signal.SIGRTMAX, signal.SIGRTMIN, -1)
        number = next(n for n in numbers if signal.getsignal(n) == signal.SIG_DFL)
        signal.signal(number, handler)
        signal.siginterrupt(number, False)
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        thread = threading.get_native_id()
        event = (ctypes.c_int * 16)(0, 0, number, _SIGEV_THREAD_ID, thread)  # a struct sigevent
        if self._library.timer_create(_CLOCK_MONOTONIC, event, ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "no timer could be made")

    def set(self, first: float) -> None:
        """It ticks after that many seconds, and then in each period. Zero stops it."""
        times = (ctypes.c_long * 4)(0, round(_PERIOD * 1e9), 0, round(first * 1e9))  # an itimerspec
        self._library.timer_settime(self._id, 0, times, None)


class Sampler:
    """Adds up the seconds of each stack of the thread that made it, from `resume` to `pause`."""

    def __init__(self, measure: str) -> None:
        self._measures = [measure]
        self._amounts: Amounts = {measure: {}}
        has_signals = threading.current_thread() is threading.main_thread()
        self._timer = _Timer(self.on_tick) if has_signals and sys.platform == "linux" else None
        self._thread, self._watcher = threading.get_ident(), 0
        self._resumed = threading.Event()
        self._root: FrameType | None = None
        self._is_on = self._is_sampling = self._was_stopped = False
        self._counted_to = self._used = self._phase = 0.0
        self._statm = self._resident = 0
        self._fault: Exception | None = None

    def weigh_memory(self) -> None:
        """A sample weighs the bytes that the process has gained since the last, and not time."""
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        pages = os.pread(self._statm, 128, 0).split()
        self._resident = (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE  # less those of files

    def watch_threads(self, measure: str) -> None:
        """Start the second thread, and sample all the job's other threads as `measure`."""
        self._measures.append(measure)
        self._amounts[measure] = {}
        # Without the GIL, to read another thread's frames can crash Python.
        if getattr(sys, "_is_gil_enabled", lambda: True)():
            self._watcher = _thread.start_new_thread(self._watch, ())  # the job does not see it

    def notice_stops(self) -> None:
        """For a process that trainpace may stop anywhere. The time until it goes on is no work."""
        previous = signal.getsignal(signal.SIGCONT)

        def on_continue(number: int, frame: FrameType | None) -> None:
            self._was_stopped = True
            if callable(previous):
                previous(number, frame)

        signal.signal(signal.SIGCONT, on_continue)
        signal.siginterrupt(signal.SIGCONT, False)

    def resume(self, root: FrameType | None = None) -> None:
        """Stacks begin below `root`."""
        self._counted_to, self._used = monotonic() - self._phase, thread_time()
        self._root, self._was_stopped, self._is_on = root, False, True
        if self._timer:
            self._timer.set(max(_PERIOD - self._phase, 1e-6))
        self._resumed.set()

    def pause(self) -> None:
        self._is_on, self._root = False, None
        self._resumed.clear()
        if self._timer:
            self._timer.set(0)
        self._phase = 0.0 if self._was_stopped else monotonic() - self._counted_to

    def take(self) -> Amounts:
        if self._fault:
            raise self._fault
        amounts, self._amounts = self._amounts, {name: {} for name in self._measures}
        return {name: sites.copy() for name, sites in amounts.items()}  # a sample may be under way

    def _watch(self) -> None:
        while self._resumed.wait():
            sleep((self._counted_to - monotonic()) % _PERIOD)
            if monotonic() - self._counted_to >= _PERIOD:
                self.on_tick(0, None)

    def on_tick(self, number: int, frame: FrameType | None) -> None:
        """It calls no Python function, since Dynamo would compile one that it has not been told
        to skip."""
        if self._is_sampling or not self._is_on:
            return
        self._is_sampling, collects = True, gc.isenabled()
        # Python 3.11 may collect while it makes the object for another thread's frame. That thread
        # can then run, and leave the frame: https://github.com/python/cpython/issues/106883
        gc.disable()
        try:
            threads = sys._current_frames() if self._watcher else {}
            own = threads.pop(self._thread, None)
            threads.pop(self._watcher, None)
            now, used, frame = monotonic(), thread_time(), frame if number else own
            if self._was_stopped:
                self._was_stopped, self._counted_to = False, now - (used - self._used)
            weight = (now - self._counted_to) // _PERIOD * _PERIOD
            self._counted_to, self._used = self._counted_to + weight, used
            if self._statm:
                pages = os.pread(self._statm, 128, 0).split()
                resident = (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
                weight, self._resident = resident - self._resident, resident
            # A function that has only begun was called by native code, whose time this is.
            while frame and (frame.f_lasti < 0 or frame.f_code.co_code[frame.f_lasti] == _RESUME):
                frame = frame.f_back
            leaves = [(self._measures[0], frame)]
            for leaf in threads.values():
                if not leaf.f_code.co_filename.endswith(_IDLE):
                    leaves.append((self._measures[1], leaf))
            for measure, frame in leaves if weight else ():
                stack = []
                while frame is not None and frame is not self._root:
                    codes[id(frame.f_code)] = frame.f_code
                    stack.append((id(frame.f_code), frame.f_lineno or 0))
                    frame = frame.f_back
                sites, site = self._amounts[measure], (tuple(stack[::-1]), "")
                sites[site] = sites.get(site, 0.0) + weight
        except Exception as error:  # it must not reach the script
            self._fault = error
        finally:
            if collects:
                gc.enable()
            self._is_sampling = False

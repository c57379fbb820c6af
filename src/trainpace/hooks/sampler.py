"""Samples Python's stacks on the wall clock.

Python runs a signal's handler between two bytecodes, so a sample is taken in the very frame that
called native code, as soon as that returns. It weighs as many periods as have ended since the last.
The timer and its signal are the sampler's own, which leaves the script its `alarm`.
"""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
from time import monotonic, thread_time
from types import FrameType
from typing import Any

from .frames import Amounts, codes

_PERIOD = 0.00137  # seconds; no round figure, so that it keeps in step with no timer of the script
_CLOCK_MONOTONIC, _SIGEV_SIGNAL = 1, 0  # from Linux's <time.h> and <signal.h>
# A thread that is in one of these has nothing to do.
_IDLE = ("/threading.py", "/queue.py", "/selectors.py", "/connection.py", "/futures/thread.py")


class _Timer:
    """A POSIX timer, which sends a real-time signal that nothing else handles."""

    def __init__(self, handler: Any) -> None:
        if sys.platform != "linux":
            raise OSError("stacks are sampled only on Linux")
        if threading.current_thread() is not threading.main_thread():
            raise OSError("stacks are sampled only where the main thread trains")
        numbers = range(signal.SIGRTMAX, signal.SIGRTMIN, -1)
        number = next(n for n in numbers if signal.getsignal(n) == signal.SIG_DFL)
        signal.signal(number, handler)
        signal.siginterrupt(number, False)
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, number, _SIGEV_SIGNAL)  # a struct sigevent
        if self._library.timer_create(_CLOCK_MONOTONIC, event, ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "no timer could be made")

    def repeat(self, seconds: float) -> None:
        """Under a second. Zero stops it."""
        times = (ctypes.c_long * 4)(*[0, round(seconds * 1e9)] * 2)  # a struct itimerspec
        self._library.timer_settime(self._id, 0, times, None)


class Sampler:
    """Adds up the seconds of each stack, between `resume` and `pause`."""

    def __init__(self, measure: str, thread_measure: str | None = None) -> None:
        """Other threads are sampled too, if there is a name for their time."""
        self._measures = [measure, *filter(None, [thread_measure])]
        self._amounts: Amounts = {name: {} for name in self._measures}
        self._timer = _Timer(self.on_tick)
        self._thread = threading.get_ident()
        self._root: FrameType | None = None
        self._is_on = self._was_stopped = False
        self._counted_to = self._used = self._phase = 0.0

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
        self._root, self._is_on, self._was_stopped = root, True, False
        self._counted_to, self._used = monotonic() - self._phase, thread_time()
        self._timer.repeat(_PERIOD)

    def pause(self) -> None:
        self._is_on, self._root = False, None
        self._timer.repeat(0)
        self._phase = 0.0 if self._was_stopped else monotonic() - self._counted_to

    def take(self) -> Amounts:
        amounts, self._amounts = self._amounts, {name: {} for name in self._measures}
        return amounts

    def on_tick(self, _: int, frame: FrameType | None) -> None:
        """It calls no Python function, since Dynamo would compile one that it has not been told
        to skip."""
        if not self._is_on:
            return
        self._is_on = False  # the next tick must not sample this one
        now, used = monotonic(), thread_time()
        if self._was_stopped:
            self._was_stopped, self._counted_to = False, now - (used - self._used)
        seconds = (now - self._counted_to) // _PERIOD * _PERIOD
        self._counted_to, self._used = self._counted_to + seconds, used
        leaves = [(self._measures[0], frame)]
        for thread, leaf in sys._current_frames().items() if len(self._measures) > 1 else ():
            if thread != self._thread and not leaf.f_code.co_filename.endswith(_IDLE):
                leaves.append((self._measures[1], leaf))
        for measure, frame in leaves if seconds else ():
            stack = []
            while frame is not None and frame is not self._root:
                codes[id(frame.f_code)] = frame.f_code
                stack.append((id(frame.f_code), frame.f_lineno or 0))
                frame = frame.f_back
            sites, site = self._amounts[measure], (tuple(stack[::-1]), "")
            sites[site] = sites.get(site, 0.0) + seconds
        self._is_on = True

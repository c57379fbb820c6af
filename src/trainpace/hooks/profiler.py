"""Profiles a launch that is made for nothing else, in the windows of steps that trainpace names.

TRAINPACE_HOOK_PROFILE lists them as JSON, each [instrument, after, last] in updates. An instrument
that fails is reported and left out, and the others go on.
"""

from __future__ import annotations

import collections
import json
import os
import sys
from typing import Any, Callable

from . import frames
from .frames import Amounts, Site
from .sampler import Sampler


class Instrument:
    """Measures something between `start` and `stop`, any number of times."""

    def start(self) -> None:
        pass

    def stop(self) -> Amounts:
        return {}

    def pause(self) -> None:
        """The job is about to wait for its turn."""

    def resume(self) -> None:
        pass


class Compilations(Instrument):
    """Counts what JAX and Dynamo compile, by the line that made them."""

    def __init__(self) -> None:
        self._counts: dict[Site, float] = collections.defaultdict(float)
        self._seconds: dict[Site, float] = collections.defaultdict(float)

    def note(self, framework: str, seconds: float = 0.0) -> None:
        site = frames.caller(sys._getframe(), framework), "compilation"
        self._counts[site] += 1
        self._seconds[site] += seconds

    def start(self) -> None:
        self._counts, self._seconds = collections.defaultdict(float), collections.defaultdict(float)

    def stop(self) -> Amounts:
        return {"compiles": self._counts, "compile_time": self._seconds}


class WarmUp(Instrument):
    """All that was compiled up to its end. A graph break adds to that, and to no later count."""

    def stop(self) -> Amounts:
        return {"first_compiles": compilations.stop()["compiles"]}


class Stacks(Instrument):
    def __init__(self) -> None:
        self._sampler = Sampler("time")
        self._sampler.watch_threads("thread_time")

    def start(self) -> None:
        compilations.start()
        self._sampler.resume()

    def stop(self) -> Amounts:
        self._sampler.pause()
        return {**self._sampler.take(), **compilations.stop()}

    def pause(self) -> None:
        self._sampler.pause()

    def resume(self) -> None:
        self._sampler.resume()


compilations = Compilations()


class Profiler:
    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        self._send = send
        self._windows = collections.deque(
            enumerate(json.loads(os.environ["TRAINPACE_HOOK_PROFILE"]))
        )
        self.wanted = {window[0] for _, window in self._windows}
        # A framework's hook adds those that only it can make.
        self.makers: dict[str, Callable[[], Instrument]] = {
            "warm_up": WarmUp,
            "compiles": lambda: compilations,
            "stacks": Stacks,
        }
        self._instruments: dict[str, Instrument] = {}
        self._running: Instrument | None = None
        self._began = 0  # after this step
        self._has_introduced = False

    def after_step(self, step: int) -> None:
        """End the window that is due, and begin the next."""
        if not self._has_introduced:
            self._has_introduced = True
            self._attempt("own_lines", self._introduce)
        while self._windows:
            number, (name, after, last) = self._windows[0]
            if step < last:
                if step >= after and not self._running:
                    self._attempt(name, self._start, name, step)
                return
            self._windows.popleft()
            running, self._running = self._running, None
            if running:
                self._attempt(name, self._stop, running, number, step)

    def pause(self) -> None:
        if self._running:
            self._running.pause()

    def resume(self) -> None:
        if self._running:
            self._running.resume()

    def abandon(self) -> None:
        """Before the script exits or goes on alone, which no timer or mode may outlast."""
        running, self._running = self._running, None
        self._windows.clear()
        if running:
            self._attempt("", running.stop)

    def _introduce(self) -> None:
        about = {"python": sys.version.split()[0], "own_lines": frames.own_lines()}
        self._send({"is": "profile", **about})

    def _start(self, name: str, step: int) -> None:
        if name in self.makers:
            instrument = self._instruments.get(name) or self.makers[name]()
            self._instruments[name] = instrument
            instrument.start()
            self._running, self._began = instrument, step

    def _stop(self, instrument: Instrument, number: int, step: int) -> None:
        amounts = frames.encode(instrument.stop())
        self._send({"is": "profile", "window": number, "updates": step - self._began, **amounts})

    def _attempt(self, name: str, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self.makers.pop(name, None)
            self._send({"is": "profile", "fault": [name, f"{error}"[:300] or type(error).__name__]})

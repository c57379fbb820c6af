"""What PyTorch adds to a launch that is profiled: its instruments, Dynamo and loader workers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from time import monotonic
from typing import Any

from . import frames
from .channel import Channel, launched_rank, own_rank
from .loop import loop
from .profiler import Profiler, compilations
from .pytorch_counts import Counts, trace_tensors
from .pytorch_operators import Operators
from .pytorch_wrapping import Wrapper
from .sampler import Sampler

_SEND_EVERY = 0.05  # seconds; a worker is ended without notice, and loses what it has not sent


def install(torch: Any, framework: Any, wrapper: Wrapper, profiler: Profiler) -> None:
    profiler.makers["counts"] = lambda: Counts(torch, framework)
    profiler.makers["operators"] = lambda: Operators(torch, framework)
    wrapper.hide(Sampler.on_tick)
    if loop.memory:
        trace_tensors(torch, loop.memory)
    if "stacks" in profiler.wanted:
        fetching = torch.utils.data._utils.fetch
        for fetcher in (fetching._MapDatasetFetcher, fetching._IterableDatasetFetcher):
            _sample_in_workers(torch, fetcher, wrapper)


def patch_dynamo(convert_frame: Any) -> None:
    """Count each frame that it compiles."""
    original = convert_frame._compile

    @functools.wraps(original)
    def compile_frame(*arguments: Any, **keywords: Any) -> Any:
        began = monotonic()
        result = original(*arguments, **keywords)
        compilations.note("torch", monotonic() - began)
        return result

    convert_frame._compile = compile_frame


class _Worker:
    """A loader's worker knows nothing of steps. It sends its samples as it takes them."""

    def __init__(self) -> None:
        self.sampler = Sampler("worker_time")
        self.sampler.notice_stops()
        self.is_fetching = False
        self._channel = Channel(os.environ["TRAINPACE_HOOK_SOCKET"])
        self._send_at = 0.0

    def send(self) -> None:
        if monotonic() >= self._send_at:
            self._send_at = monotonic() + _SEND_EVERY
            about = {"is": "profile", "launched": launched_rank(), "rank": own_rank()}
            with contextlib.suppress(Exception):  # as when trainpace has gone
                self._channel.send({**about, **frames.encode(self.sampler.take())})
                self._channel.receive(wait=False)  # the orders for turns, which would pile up


@functools.lru_cache(maxsize=None)
def _worker(pid: int) -> _Worker | None:
    """This process's, and not the one that it was forked with."""
    try:
        return _Worker()
    except (OSError, ValueError):
        return None


def _sample_in_workers(torch: Any, fetcher: Any, wrapper: Wrapper) -> None:
    original = fetcher.fetch

    def fetch(*arguments: Any) -> Any:
        worker = _worker(os.getpid()) if torch.utils.data.get_worker_info() else None
        if worker is None or worker.is_fetching:
            return original(*arguments)
        worker.is_fetching = True
        worker.sampler.resume(sys._getframe())
        try:
            return original(*arguments)
        finally:
            worker.sampler.pause()
            worker.is_fetching = False
            worker.send()

    fetcher.fetch = functools.update_wrapper(wrapper.hide(fetch), original)

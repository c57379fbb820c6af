"""The time and the calls of PyTorch's operators, by name, types and shapes."""

from __future__ import annotations

import collections
import functools
from typing import Any

from .frames import Amounts, Site
from .profiler import Instrument

_WHOLE = ("gloo:", "nccl:", "xccl:", "Torch-Compiled Region", "CompiledFunctionBackward")
_NO_WORK = ("autograd::", "torch::", "profiler::", "prim::", "c10d::")
_MOST_INPUTS = 3  # that are named
# The profiler gives the names of C++.
_TYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "long int": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "bool": "bool",
}


class Operators(Instrument):
    """An operator is the outermost that is not merely made of others, as `linear` is of `addmm`.
    Those are the ones that a dispatch mode sees, so their lines can be looked up in the counts."""

    def __init__(self, torch: Any, framework: Any) -> None:
        self._torch, self._framework = torch, framework
        self._is_operator = functools.lru_cache(maxsize=None)(self._look_up)
        self._profile: Any = None
        self._is_on_device = False

    def start(self) -> None:
        profiler = self._torch.profiler
        if self._torch._C._autograd._profiler_enabled():
            raise RuntimeError("the script runs a profiler of its own")
        self._is_on_device = self._torch.cuda.is_initialized()
        activities = [profiler.ProfilerActivity.CPU]
        activities += [profiler.ProfilerActivity.CUDA] * self._is_on_device
        self._framework.wait_for_device()
        self._profile = profiler.profile(activities=activities, record_shapes=True)
        self._profile.start()

    def stop(self) -> Amounts:
        profile, self._profile = self._profile, None
        self._framework.wait_for_device()
        profile.stop()
        on_host: list[Any] = []
        on_device: list[Any] = []
        for event in profile.profiler.kineto_results.events():
            is_host = event.device_type() == self._torch.autograd.DeviceType.CPU
            (on_host if is_host else on_device).append(event)
        seconds: dict[Site, float] = collections.defaultdict(float)
        calls: dict[Site, float] = collections.defaultdict(float)
        owners: dict[int, Site] = {}  # by the id of each event within an operator
        open_until: dict[int, tuple[float, Site]] = {}  # by thread
        for event in sorted(on_host, key=lambda event: (_start(event), -_seconds(event))):
            thread, name = event.start_thread_id(), event.name()
            until, site = open_until.get(thread, (0.0, ((), "")))
            if _start(event) >= until:
                if not self._is_operator(name):
                    continue
                site = (), f"{name.partition(': ')[0]} {_signature(event)}".strip()
                if not event.is_async():
                    open_until[thread] = _start(event) + _seconds(event), site
                calls[site] += 1
                seconds[site] += 0.0 if self._is_on_device else _seconds(event)
            if not event.linked_correlation_id():  # CUDA's own calls have ids of another series
                owners[event.correlation_id()] = site
        for event in on_device:
            if event.linked_correlation_id() in owners:
                seconds[owners[event.linked_correlation_id()]] += _seconds(event)
        return {"operator_time": seconds, "operator_calls": calls}

    def _look_up(self, name: str) -> bool:
        if name.startswith(_WHOLE):
            return True
        space, _, short = name.partition("::")
        if not short or name.startswith(_NO_WORK):
            return False
        packet = getattr(self._torch.ops.aten, short, None) if space == "aten" else None
        key = self._torch._C.DispatchKey.CompositeImplicitAutograd
        known = self._torch._C._dispatch_has_kernel
        # Even `linear` has a kernel of its own for `out=`.
        names = [each for each in packet.overloads() if not each.endswith("out")] if packet else []
        overloads = [op for op in (getattr(packet, each) for each in names) if known(op.name())]
        return not overloads or not all(op.has_kernel_for_dispatch_key(key) for op in overloads)


def _start(event: Any) -> float:
    """In seconds of its day, since a float has too few digits for nanoseconds since 1970."""
    nanoseconds = event.start_ns() if hasattr(event, "start_ns") else event.start_us() * 1000
    return float(nanoseconds % (86400 * 10**9) / 1e9)


def _seconds(event: Any) -> float:
    return float(
        event.duration_ns() / 1e9 if hasattr(event, "duration_ns") else event.duration_us() / 1e6
    )


def _signature(event: Any) -> str:
    tensors = [
        f"{_TYPES[kind]}[{','.join(map(str, shape))}]"
        for kind, shape in zip(event.dtypes(), event.shapes())
        if kind in _TYPES
    ]
    return f"on {', '.join(tensors[:_MOST_INPUTS])}" if tensors else ""

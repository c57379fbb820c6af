"""The loss of each step: the sum of the scalars that backward was called on."""

from __future__ import annotations

import collections
import sys
import weakref
from time import monotonic
from typing import Any

_MOST_TERMS = 4096  # of a step; a script that calls backward more often has no optimizer
_MOST_UNREAD = 4096  # steps, each of which holds 512 bytes of a GPU for each term
_FETCH_EVERY = 0.25  # seconds
_MEAN = 1  # at::Reduction::Mean
_READABLE = ("cuda", "xpu", "mps")  # to read a lazy device such as XLA would make it run


class Losses:
    """A term is a float where the loss was on a CPU, and otherwise a copy on its device."""

    def __init__(self, torch: Any, devices: set[tuple[str, int | None]]) -> None:
        self._scalers: list[weakref.ref[Any]] = []
        self._devices = devices  # in use, to which those of the losses are added
        self._torch = torch
        self._unscaled: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=16)
        self._terms: list[tuple[Any, Any]] = []  # each with the place where it is averaged, if any
        self._ready: list[tuple[int, float]] = []
        self._on_device: collections.deque[Any] = collections.deque(maxlen=_MOST_UNREAD)
        self._on_the_way: list[tuple[Any, Any, Any]] = []  # steps, their copies, and events
        self._fetch_at = 0.0
        self._tensor, self._count_modes = torch.Tensor, torch._C._len_torch_dispatch_stack
        self._has_several: bool | None = None  # terms in some step; unknown before the first

    def note_scaler(self, scaler: Any) -> None:
        self._scalers = [each for each in self._scalers if each()] + [weakref.ref(scaler)]

    def note_scaling(self, unscaled: Any, scaled: Any) -> None:
        """GradScaler's factor changes as it runs, and to read it would wait for the device."""
        if isinstance(unscaled, (list, tuple)) and isinstance(scaled, (list, tuple)):
            for pair in zip(unscaled, scaled):
                self.note_scaling(*pair)
        elif isinstance(scaled, self._tensor) and scaled is not unscaled and scaled.numel() == 1:
            self._unscaled.append((weakref.ref(scaled), self._term(unscaled)))

    def add(self, root: Any) -> None:
        if root.numel() != 1 or len(self._terms) > _MOST_TERMS:
            return
        if self._scalers and any(getattr(s(), "_scale", None) is not None for s in self._scalers):
            terms = (term for scaled, term in self._unscaled if scaled() is root)
            self._terms.append(next(terms, (None, None)))
        else:
            self._terms.append(self._term(root))

    def keep_first(self) -> None:
        del self._terms[1:]

    def end_step(self, step: int) -> None:
        terms, self._terms = self._terms, []
        has_places = self._has_several is not False
        self._has_several = self._has_several or len(terms) > 1
        if len(terms) == 1 and type(terms[0][0]) is float:
            self._ready.append((step, terms[0][0]))
        elif len(terms) == 1 or (has_places and 0 < len(terms) <= _MOST_TERMS):
            self._combine(step, terms)

    def _combine(self, step: int, terms: list[tuple[Any, Any]]) -> None:
        places = [place for _, place in terms]
        total, copies = 0.0, []
        for value, place in terms:
            if value is None:
                return
            weight = 1 / places.count(place) if place else 1.0
            if isinstance(value, float):
                total += weight * value
            else:
                copies.append((weight, value))
        if copies:
            self._on_device.append((step, total, copies))
        else:
            self._ready.append((step, total))

    def forget(self) -> None:
        """Drop the losses of the steps that have ended."""
        self._ready, self._on_the_way = [], []
        self._on_device.clear()

    def take(self, has_waited: bool) -> list[tuple[int, float]]:
        if self._on_device and (has_waited or monotonic() >= self._fetch_at):
            self._fetch_at = monotonic() + _FETCH_EVERY
            if has_waited or all(kind != "mps" for kind, _ in self._devices):
                with self._torch._C.DisableTorchFunction():
                    self._fetch(has_waited)
        while self._on_the_way:
            steps, copies, events = self._on_the_way[0]
            if not (has_waited or all(event.query() for event in events)):
                break
            del self._on_the_way[0]
            with self._torch._C.DisableTorchFunction():
                values = {device: iter(copy.tolist()) for device, copy in copies.items()}
            for step, total, terms in steps:
                rest = sum(weight * next(values[term.device]) for weight, term in terms)
                self._ready.append((step, total + rest))
        ready, self._ready = self._ready, []
        return ready

    def _fetch(self, has_waited: bool) -> None:
        """Start one copy from each device, with an event behind it that says when it is done."""
        steps = list(self._on_device)
        self._on_device.clear()
        by_device = collections.defaultdict(list)
        for _, _, terms in steps:
            for _, term in terms:
                by_device[term.device].append(term)
        copies, events = {}, []
        for device, values in by_device.items():
            copies[device] = self._torch.stack(values).to("cpu", non_blocking=not has_waited)
            if not has_waited:
                gpus = getattr(self._torch, device.type)
                events.append(gpus.Event())
                events[-1].record(gpus.current_stream(device))
        self._on_the_way.append((steps, copies, events))

    def _term(self, loss: Any) -> tuple[Any, Any]:
        place = None if self._has_several is False else _averaging_place(loss.grad_fn)
        return self._value(loss), place

    def _value(self, loss: Any) -> Any:
        """None where reading it would be seen by the script, or would give only a part of it."""
        torch = self._torch
        if type(loss) is not self._tensor:
            if hasattr(loss, "placements") and all(p.is_replicate() for p in loss.placements):
                loss = loss._local_tensor  # of a DTensor
            if type(loss).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return None
        if self._count_modes():
            return None
        if loss.is_cpu:
            value = loss.item()
            return value if type(value) is float else None
        device = loss.device
        if device.type not in _READABLE or loss.is_complex():
            return None
        self._devices.add((device.type, device.index))
        # A copy, since the script may change its tensor in place, or a CUDA graph overwrite it.
        return loss.detach().reshape(()).to(torch.float32, copy=True)


def _averaging_place(node: Any) -> Any:
    """The script's call, if it is on a batch's plain mean, and otherwise None.

    Gradient accumulation usually divides each loss, and then their sum is the step's mean. Where it
    does not, the terms from one call are averaged, so that a new split of a batch changes nothing.
    """
    is_mean = type(node).__name__.startswith("MeanBackward")
    if not (is_mean or getattr(node, "_saved_reduction", None) == _MEAN):
        return None
    frame = sys._getframe()
    ours = __package__, "torch"
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ours:
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti

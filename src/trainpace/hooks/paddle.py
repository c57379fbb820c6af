"""Steps of Paddle: an optimizer's `step` or `minimize`, or a run of a static program that has one.

The loss is what `backward` was called on since the last update, before any loss scaling. A batch
counts once a `backward` follows it, which leaves out those of an evaluation.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections import deque
from time import perf_counter
from typing import Any, Callable

from .leader import Leader
from .loop import Framework, guarded, loop

_MOST_ACCUMULATED = 4096  # losses and batches that are kept, where no update ever comes


class _Loss:
    """A loss on its way from the device to the host."""

    def __init__(self, paddle: Any, tensor: Any) -> None:
        self._event: Any = None
        self._value: Any
        if not isinstance(tensor, paddle.Tensor) or tensor.place.is_cpu_place():
            self._value = float(tensor.item())
        elif tensor.place.is_gpu_place():
            self._value = tensor.detach()._copy_to(paddle.CUDAPinnedPlace(), False)
            self._event = paddle.device.Event()
            self._event.record()
        else:
            self._value = tensor.detach().clone()

    def is_ready(self) -> bool:
        return isinstance(self._value, float) or bool(self._event and self._event.query())

    def __float__(self) -> float:
        return self._value if isinstance(self._value, float) else float(self._value.item())


class _Thread(threading.local):
    is_updating = False  # inside an optimizer or a scaler, which may call another
    has_loss = False  # of this update; L-BFGS takes several, of which the first is the step's
    batch: tuple[int | None, float] | None = None  # the latest one's samples, and the wait for it
    scaled: tuple[weakref.ref[Any], Any] | None = None  # the latest scaled loss, and the loss


class _Paddle(Framework):
    name = "paddle"
    precedence = 1

    def __init__(self) -> None:
        self.module: Any = None
        self._leader = Leader()
        self._losses: list[_Loss | None] = []  # since the last update; None where it is unknown
        self._unread: deque[tuple[int, list[Any]]] = deque()
        self._batches: list[tuple[int | None, float]] = []  # of the step in progress
        self._programs: dict[int, tuple[Any, Any]] = {}  # that train, with their losses, by id

    def is_asynchronous(self) -> bool:
        return bool(self.module.get_device() != "cpu")

    def wait_for_device(self) -> None:
        if self.is_asynchronous():
            self.module.device.synchronize()

    def take_losses(self, has_waited: bool) -> list[tuple[int, float]]:
        losses = []
        while self._unread and (has_waited or self._unread[0][1][-1].is_ready()):
            step, parts = self._unread.popleft()
            losses.append((step, sum(map(float, parts))))
        return losses

    def rank(self) -> int | None:
        distributed = self.module.distributed
        return distributed.get_rank() if distributed.get_world_size() > 1 else None

    def is_eager(self) -> bool:
        """Whether calls do their work now, and for a loop that is Paddle's."""
        is_free = loop.framework is None or loop.framework.precedence < self.precedence
        return (is_free or loop.framework is self) and self.module.in_dynamic_mode()

    @guarded
    def drew(self, iterator: Any, batch: Any, seconds: float) -> None:
        _thread.batch = (_samples(iterator, batch), seconds)

    @guarded
    def scaled(self, loss: Any, scaled: Any) -> None:
        if self.is_eager() and scaled is not loss:
            _thread.scaled = (weakref.ref(scaled), loss.detach())

    @guarded
    def before_backward(self, tensor: Any, is_plain: bool) -> None:
        if not self.is_eager() or (_thread.is_updating and _thread.has_loss):
            return
        _thread.has_loss = _thread.is_updating
        self._take_batch()
        scaled, _thread.scaled = _thread.scaled, None
        if scaled:
            # What is made from a scaled loss holds a scale that changes as the job goes.
            tensor = scaled[1] if scaled[0]() is tensor else None
        is_loss = is_plain and tensor is not None and tensor._is_initialized()
        is_loss = is_loss and math.prod(tensor.shape) == 1
        self._losses.append(_Loss(self.module, tensor) if is_loss else None)
        del self._losses[:-_MOST_ACCUMULATED], self._batches[:-_MOST_ACCUMULATED]

    @guarded
    def updated(self, optimizer: Any) -> None:
        if self.is_eager():
            losses, self._losses = self._losses, []
            self._end_step(id(optimizer), losses)

    @guarded
    def minimized(self, loss: Any) -> None:
        if not self.module.in_dynamic_mode() and hasattr(loss, "block"):
            program = loss.block.program
            self._programs[id(program)] = (program, loss)

    @guarded
    def ran(self, arguments: Any, keywords: Any, fetched: Any) -> None:
        given = dict(zip(("program", "feed", "fetch_list"), arguments), **keywords)
        program = given.get("program")
        program = self.module.static.default_main_program() if program is None else program
        program = getattr(program, "_program", program)  # of a `CompiledProgram`
        if id(program) not in self._programs or given.get("use_prune"):
            return
        self._take_batch()
        wanted = given.get("fetch_list")
        wanted = wanted if isinstance(wanted, (list, tuple)) else [wanted]
        loss = self._programs[id(program)][1]
        values = [value for name, value in zip(wanted, fetched or ()) if name is loss]
        is_read = values and given.get("return_numpy", True) and values[0].size == 1
        self._end_step(id(program), [_Loss(self.module, values[0])] if is_read else [])

    def _take_batch(self) -> None:
        if _thread.batch:
            self._batches.append(_thread.batch)
            _thread.batch = None

    def _end_step(self, trainer: int, losses: list[Any]) -> None:
        if not (self._leader.ends_step(trainer) and loop.claim(self)):
            return
        if losses and None not in losses:
            self._unread.append((loop.step + 1, losses))
        batches, self._batches = self._batches, []
        is_known = all(samples for samples, _ in batches)
        for samples, seconds in batches:
            loop.add_wait(seconds)
            if samples and is_known:
                loop.add_samples(samples)
        loop.end_step()


_paddle = _Paddle()
_thread = _Thread()


def _samples(iterator: Any, batch: Any) -> int | None:
    """A script's own `collate_fn` may put anything on the first axis, such as time."""
    while isinstance(batch, (tuple, list, dict)) and batch:
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    shape = getattr(batch, "shape", None)
    if not iterator._auto_collate_batch or not isinstance(shape, (tuple, list)) or not shape:
        return None
    is_default = getattr(iterator._collate_fn, "__name__", "") == "default_collate_fn"
    is_whole = shape[0] == getattr(iterator._batch_sampler, "batch_size", None)
    return int(shape[0]) if is_default or is_whole else None


def _updating(original: Callable[..., Any], is_scaler: bool) -> Callable[..., Any]:
    """A scaler that skips an update has still made a step."""

    @functools.wraps(original)
    def update(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _thread.is_updating:
            return original(self, *arguments, **keywords)
        _thread.is_updating, _thread.has_loss = True, False
        try:
            result = original(self, *arguments, **keywords)
        finally:
            _thread.is_updating = False
        first = arguments[0] if arguments else keywords.get("optimizer", keywords.get("loss"))
        _paddle.updated(first if is_scaler else self)
        _paddle.minimized(first)
        return result

    return update


def _scaling(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(self: Any, var: Any) -> Any:
        scaled = original(self, var)
        _paddle.scaled(var, scaled)
        return scaled

    return scale


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def backward(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        gradient = arguments[0] if arguments else keywords.get("grad_tensor")
        _paddle.before_backward(self, is_plain=gradient is None)
        return original(self, *arguments, **keywords)

    return backward


def _drawing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def draw(self: Any) -> Any:
        _thread.batch = None
        began = perf_counter()
        batch = original(self)
        _paddle.drew(self, batch, perf_counter() - began)
        return batch

    return draw


def _running(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        fetched = original(self, *arguments, **keywords)
        _paddle.ran(arguments, keywords, fetched)
        return fetched

    return run


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def patch(paddle: Any) -> None:
    _paddle.module = paddle
    scaler = paddle.amp.grad_scaler.AmpScaler
    for base in (paddle.optimizer.Optimizer, scaler):
        for kind in _with_subclasses(base):
            for name in {"step", "minimize"} & vars(kind).keys():
                setattr(kind, name, _updating(vars(kind)[name], is_scaler=base is scaler))
    scaler.scale = _scaling(scaler.scale)
    paddle.Tensor.backward = _backward(paddle.Tensor.backward)
    for iterator in paddle.io.dataloader.dataloader_iter._DataLoaderIterBase.__subclasses__():
        iterator.__next__ = _drawing(iterator.__next__)
    paddle.static.Executor.run = _running(paddle.static.Executor.run)

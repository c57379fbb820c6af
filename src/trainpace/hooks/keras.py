"""Steps of Keras 3, on any backend: those of `fit`, of `train_on_batch`, and of an eager loop.

`CallbackList` itself is patched, since one more callback can stop Keras from calling the others in
a thread of their own. Keras reads each step's logs from the device, and the loss is taken from what
it has read.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import math
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Callable

from .jax import process_rank
from .leader import Leader
from .loop import Framework, guarded, loop

# The second step is the first at which a running mean differs from the step's own loss.
_CALLS_TO_LEARN = 2
_ROUNDING = 1e-4  # relative; well above that of a float32 mean


class _Call:
    """One call of the function that trains, which runs `steps_per_execution` steps."""

    def __init__(self, steps: int, samples: int | None, is_first: bool, is_last: bool) -> None:
        self.last_step = loop.step + steps
        self.steps = steps
        self.samples = samples
        self.is_first = is_first  # of its epoch
        self.is_last = is_last
        self.is_after_reset = False
        self.is_logged = False
        self.logged_loss: float | None = None


class _Averaging:
    """How a model's `train_step` averages the loss in its logs over an epoch, if it does."""

    def __init__(self) -> None:
        self.calls = 0  # that it has been learnt from
        self.is_running = False
        self.is_weighted = False  # by the samples of each step
        self._batch_size = 1.0  # the latest that is known, if the mean is weighted
        self._count = self._total = self._weight = 0.0

    def learn(self, model: Any, loss: float, steps_in_epoch: int, is_first: bool) -> None:
        """A running mean is the result of one of the model's metrics, whose count grows."""
        self.calls += 1
        # During a `fit` on JAX, the variables are empty and their values lie here.
        state = getattr(model, "_jax_state", None) or {}
        values = dict(zip(map(id, model.metrics_variables), state.get("metrics_variables", ())))
        counts = [
            count
            for total, count in _means(model.metrics, values)
            if count and not abs(total / count - loss) > _ROUNDING * abs(loss)
        ]
        if not counts and _are_logs_of_all_ranks():
            counts = [count for _, count in _means([model._loss_tracker], values) if count]
        before, self._count = (0.0 if is_first else self._count), (counts[0] if counts else 0.0)
        self.is_running = self._count > before
        self.is_weighted = self._count > steps_in_epoch

    def own_loss(self, call: _Call) -> float | None:
        if call.logged_loss is None or not self.is_running:
            return call.logged_loss
        if call.is_after_reset:
            return None
        if call.is_first:
            self._total = self._weight = 0.0
        if self.is_weighted and call.samples:
            self._batch_size = call.samples / call.steps
        weight = call.steps * self._batch_size
        self._weight += weight
        before, self._total = self._total, call.logged_loss * self._weight
        if self.is_weighted and not call.samples and call.is_last:
            return None  # its batch may be a smaller one
        return (self._total - before) / weight if math.isfinite(self._total) else self._total


def _are_logs_of_all_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _means(metrics: list[Any], values: dict[int, Any]) -> Iterator[tuple[float, float]]:
    """The total and the count of each metric that is a mean, with `values` for some variables."""
    for metric in metrics:
        if isinstance(metric, _keras.module.metrics.Mean):
            variables = (metric.total, metric.count)
            total, count = (_number(values.get(id(each), each._value)) for each in variables)
            if total is not None and count is not None:
                yield total, count


def _number(value: Any) -> float | None:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except Exception:  # it is not one number, or it lies on several replicas
        return None


class _Fit:
    """The epoch in progress of one `fit`."""

    def __init__(self, data: weakref.ref[Any] | None) -> None:
        self.data = data  # its `EpochIterator`
        self.steps = 0
        self.counted = 0  # samples, by the mean loss
        self.was_reset = False  # the metrics, in mid-epoch, as an evaluation there does
        self.batches = 0  # drawn since the last call
        self.samples: int | None = 0
        self.waited = 0.0
        self.unlogged: dict[int, _Call] = {}  # by Keras's number for the batch


class _Keras(Framework):
    name = "keras"
    precedence = 2

    def __init__(self) -> None:
        self.module: Any = None
        self.backend = ""
        self.is_traced: Callable[[], bool] = lambda: False
        self.fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()
        self.fit: weakref.ref[_Fit] | None = None  # the latest to begin a step
        self.newest_data: weakref.ref[Any] | None = None
        self.is_updating = False  # inside `train_on_batch` or an optimizer's `apply`
        self._averaging: weakref.WeakKeyDictionary[Any, _Averaging] = weakref.WeakKeyDictionary()
        self._unread: deque[tuple[_Call, _Averaging]] = deque()
        self._losses: list[tuple[int, float]] = []
        self._evaluated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._leader = Leader()
        self._is_asynchronous = False
        self._is_eager_loop = False

    def is_asynchronous(self) -> bool:
        return self._is_asynchronous

    def wait_for_device(self) -> None:
        # The callbacks' thread waits for the device. Its work belongs to the step as well.
        for callbacks in list(self.fits):
            concurrent.futures.wait(getattr(callbacks, "_futures", ()))
        if self._is_eager_loop and self._is_asynchronous:
            if self.backend == "tensorflow":
                sys.modules["tensorflow"].test.experimental.sync_devices()
            elif sys.modules["torch"].cuda.is_initialized():
                sys.modules["torch"].cuda.synchronize()

    def take_losses(self, has_waited: bool) -> list[tuple[int, float]]:
        losses, self._losses = self._losses, []
        while self._unread and (has_waited or self._unread[0][0].is_logged):
            call, averaging = self._unread.popleft()
            loss = averaging.own_loss(call)
            if loss is not None:
                losses.append((call.last_step, loss))
        return losses

    def rank(self) -> int | None:
        return process_rank() if self.backend == "jax" else None

    @guarded
    def on_train_begin(self, callbacks: Any, *_: Any, **__: Any) -> None:
        # `fit` has just made the iterator of its training data. That for validation comes later.
        fit = self.fits[callbacks] = _Fit(self.newest_data)
        self.fit, self.newest_data = weakref.ref(fit), None
        loop.claim(self)

    @guarded
    def on_epoch_begin(self, callbacks: Any, *_: Any, **__: Any) -> None:
        if callbacks in self.fits:
            fit = self.fits[callbacks]
            fit.steps, fit.counted, fit.was_reset = 0, 0, False
            self.fit = weakref.ref(fit)

    @guarded
    def on_test_begin(self, callbacks: Any, *_: Any, **__: Any) -> None:
        """TensorFlow tells nobody that it traces a function, but does so for a first evaluation."""
        model = getattr(callbacks, "_model", None)
        if self.backend == "tensorflow" and model is not None and model not in self._evaluated:
            self._evaluated.add(model)
            loop.note_compilation()

    @guarded
    def reset_metrics(self, model: Any) -> None:
        for callbacks, fit in list(self.fits.items()):
            if fit.steps and getattr(callbacks, "_model", None) is model:
                fit.was_reset = True

    @guarded
    def on_train_end(self, callbacks: Any, *_: Any, **__: Any) -> None:
        self.fits.pop(callbacks, None)

    @guarded
    def before_batch_end(self, callbacks: Any, batch: int, logs: Any) -> _Call | None:
        fit = self.fits.get(callbacks)
        if fit is None or not loop.claim(self):
            return None
        # On JAX, reading `callbacks.model` would write the whole state back into the model.
        model = getattr(callbacks, "_model", None)
        in_epoch = (callbacks.params or {}).get("steps") or math.inf
        steps = getattr(model, "steps_per_execution", 1)
        if steps > 1:
            steps = fit.batches or int(max(1, min(steps, in_epoch - fit.steps)))
        samples = fit.samples if fit.batches else None
        call = _Call(steps, samples, fit.steps == 0, fit.steps + steps >= in_epoch)
        if fit.batches:
            loop.add_wait(fit.waited)
        fit.steps += steps
        fit.batches, fit.samples, fit.waited = 0, 0, 0.0
        self._is_eager_loop = False
        loss = logs.get("loss") if isinstance(logs, dict) else None
        is_threaded = getattr(callbacks, "_async_train", False)
        if fit.steps == steps:
            value = next(iter(logs.values()), None) if isinstance(logs, dict) else None
            self._is_asynchronous = is_threaded and _is_on_device(value)
        if loss is not None and isinstance(model, self.module.Model):
            averaging = self._averaging.get(model) or self._averaging.setdefault(
                model, _Averaging()
            )
            if averaging.calls < _CALLS_TO_LEARN:
                averaging.learn(model, _number(loss) or 0.0, fit.steps, call.is_first)
            call.is_after_reset = fit.was_reset
            self._unread.append((call, averaging))
            fit.unlogged[batch] = call
            if not hasattr(callbacks, "_on_train_batch_end"):
                self.logged(callbacks, batch, logs)
        return call

    @guarded
    def logged(self, callbacks: Any, batch: int, logs: Any) -> None:
        """Keras has read these logs, perhaps in the callbacks' thread."""
        fit = self.fits.get(callbacks)
        call = fit and fit.unlogged.pop(batch, None)
        if call:
            call.logged_loss, call.is_logged = _number(logs.get("loss")), True

    @guarded
    def end_call(self, callbacks: Any, call: _Call) -> None:
        if self.backend == "tensorflow" and call.is_logged:
            call.samples = self._samples_in_loss(callbacks)
        if call.samples:
            loop.add_samples(call.samples)
        loop.end_step(call.steps)

    def _samples_in_loss(self, callbacks: Any) -> int | None:
        """TensorFlow draws its batches unseen, but the mean loss is weighted by their sizes. Keras
        has just read that mean in this thread, so the device has no work left to wait for."""
        model, fit = callbacks._model, self.fits[callbacks]
        is_read = not (getattr(callbacks, "_async_train", False) or model._distribute_strategy)
        if fit.was_reset or not (is_read and self._averaging[model].is_weighted):
            return None
        before, fit.counted = fit.counted, int(model._loss_tracker.count.value.numpy())
        return fit.counted - before if fit.counted > before else None

    @guarded
    def drew(self, data: weakref.ref[Any], batch: Any, seconds: float, is_stacked: bool) -> None:
        fit = self.fit and self.fit()
        if fit and fit.data and fit.data() is data():
            fit.waited += seconds
            if batch is None:
                return
            batches, samples = _size(batch, is_stacked)
            fit.batches += batches
            fit.samples = None if samples is None or fit.samples is None else fit.samples + samples

    @guarded
    def loss_so_far(self, model: Any) -> tuple[float, float] | None:
        tracker = getattr(model, "_loss_tracker", None)
        return next(_means([tracker], {}), None)

    @guarded
    def trained_on_batch(self, model: Any, x: Any, before: tuple[float, float] | None) -> None:
        if self._leader.ends_step(id(model)) and loop.claim(self):
            self._is_asynchronous = self._is_eager_loop = False  # Keras has read the logs
            total, count = self.loss_so_far(model) or (0.0, 0.0)
            total_before, count_before = before or (0.0, 0.0)
            if count > count_before:
                self._losses.append(
                    (loop.step + 1, (total - total_before) / (count - count_before))
                )
            samples = _size(x, is_stacked=False)[1]
            if samples:
                loop.add_samples(samples)
            loop.end_step()

    @guarded
    def applied(self, optimizer: Any) -> None:
        if self._leader.ends_step(id(optimizer)) and loop.claim(self):
            if not self._is_eager_loop:
                self._is_asynchronous = _is_on_device(optimizer.variables[0].value)
            self._is_eager_loop = True
            loop.end_step()


_keras = _Keras()


def _is_on_device(value: Any) -> bool:
    """Whether it is computed while Python goes on, as all of JAX's arrays are."""
    return hasattr(value, "is_ready") or "cpu" not in str(getattr(value, "device", "cpu")).lower()


def _size(batch: Any, is_stacked: bool) -> tuple[int, int | None]:
    """The batches in it and their samples, which lie along the first input's first axis."""
    if type(batch).__name__ == "PartialBatchList":
        sizes = [_size(part, is_stacked=False)[1] for part in batch]
        return len(batch), sum(size or 0 for size in sizes) or None
    while isinstance(batch, (tuple, list, dict)) and batch:
        parts = batch.values() if isinstance(batch, dict) else batch
        batch = next((part for part in parts if part is not None), None)
    shape = tuple(getattr(batch, "shape", ()))
    if not getattr(batch, "is_fully_addressable", True):  # its samples are those of all processes
        return shape[0] if is_stacked else 1, None
    if is_stacked and shape:
        return shape[0], shape[0] * shape[1] if len(shape) > 1 else None
    return 1, shape[0] if shape else None


class _Batches:
    """Stands in for what an `EpochIterator` draws its batches from, and times it."""

    def __init__(self, source: Any, data: Any, is_stacked: bool) -> None:
        self._source = source
        self._data = weakref.ref(data)
        self._is_stacked = is_stacked

    def __iter__(self) -> _Batches:
        began = perf_counter()
        self._source = iter(self._source)
        _keras.drew(self._data, None, perf_counter() - began, False)
        return self

    def __next__(self) -> Any:
        began = perf_counter()
        batch = next(self._source)
        _keras.drew(self._data, batch, perf_counter() - began, self._is_stacked)
        return batch


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method by a function that is given the original before the other arguments."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, method)

    return replace


def _patch_callbacks(callback_list: Any) -> None:
    for name in ("on_train_begin", "on_epoch_begin", "on_test_begin", "on_train_end"):

        @_wrap(callback_list, name)
        def notify(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
            getattr(_keras, original.__name__)(*arguments, **keywords)
            return original(*arguments, **keywords)

    @_wrap(callback_list, "on_train_batch_end")
    def on_train_batch_end(original: Any, self: Any, batch: int, logs: Any = None) -> None:
        call = _keras.before_batch_end(self, batch, logs)
        original(self, batch, logs)
        if call:
            _keras.end_call(self, call)

    # Where Keras has no such method, it has read the logs before it gives them to the callbacks.
    if hasattr(callback_list, "_on_train_batch_end"):
        read = getattr(callback_list, "_pythonify_logs", None)  # a method until it was moved
        if read is None:
            pythonify = sys.modules["keras.src.utils.python_utils"].pythonify_logs

            def read(_: Any, logs: Any) -> Any:
                return pythonify(logs)

        @_wrap(callback_list, "_on_train_batch_end")
        def on_logs(original: Any, self: Any, batch: int, logs: Any = None) -> None:
            logs = read(self, logs or {})  # which leaves the original nothing to read
            _keras.logged(self, batch, logs)
            original(self, batch, logs)


def _stacks_batches(data: Any) -> bool:
    """On JAX, newer releases draw the batches of one call as one array."""
    if data.steps_per_execution == 1 or _keras.backend != "jax":
        return False
    draw = getattr(data.data_adapter, "get_jax_iterator", None)
    return draw is not None and "super_batch" in inspect.signature(draw).parameters


def _patch_data(epoch_iterator: Any) -> None:
    @_wrap(epoch_iterator, "__init__")
    def note(original: Any, self: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        _keras.newest_data = weakref.ref(self)

    if _keras.backend not in ("jax", "torch"):
        return
    for kind in (epoch_iterator, *epoch_iterator.__subclasses__()):
        if "_get_iterator" not in vars(kind):
            continue

        @_wrap(kind, "_get_iterator")
        def watch(original: Any, self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            source = original(self, *arguments, **keywords)
            if getattr(type(self)._get_iterator, "__wrapped__", None) is not original:
                return source  # a subclass has asked for it
            return _Batches(source, self, _stacks_batches(self))


@contextlib.contextmanager
def _updating() -> Iterator[None]:
    _keras.is_updating = True
    try:
        yield
    finally:
        _keras.is_updating = False


def _is_inside_step() -> bool:
    return _keras.is_updating or len(_keras.fits) > 0 or not loop.is_on


def _patch_model(model: Any) -> None:
    @_wrap(model, "reset_metrics")
    def reset_metrics(original: Any, self: Any) -> None:
        original(self)
        if not _keras.is_traced():
            _keras.reset_metrics(self)

    # Older releases let the metrics run on from one batch to the next.
    resets = "reset_metrics" in inspect.unwrap(model.train_on_batch).__code__.co_names

    @_wrap(model, "train_on_batch")
    def train_on_batch(original: Any, self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _is_inside_step():
            return original(self, *arguments, **keywords)
        before = None if resets else _keras.loss_so_far(self)
        with _updating():
            logs = original(self, *arguments, **keywords)
        _keras.trained_on_batch(self, arguments[0] if arguments else keywords.get("x"), before)
        return logs


def _patch_optimizers(optimizer: Any) -> None:
    for kind in (optimizer, *optimizer.__subclasses__()):
        if kind is not optimizer and "apply" not in vars(kind):
            continue

        @_wrap(kind, "apply")
        def apply(original: Any, self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if _keras.is_traced() or _is_inside_step():
                return original(self, *arguments, **keywords)
            with _updating():
                result = original(self, *arguments, **keywords)
            _keras.applied(self)
            return result


def _is_in_graph() -> bool:
    """Or in one of several replicas, each of which has a thread."""
    tensorflow = sys.modules["tensorflow"]
    return bool(not tensorflow.executing_eagerly() or tensorflow.distribute.has_strategy())


def patch(keras: Any) -> None:
    iterators = sys.modules.get("keras.src.trainers.epoch_iterator")
    if iterators is None:  # Keras 2, whose log is the clock
        return
    _keras.module, _keras.backend = keras, keras.backend.backend()
    _patch_callbacks(keras.callbacks.CallbackList)
    _patch_data(iterators.EpochIterator)
    _patch_model(keras.Model)
    # On JAX, the gradient that a loop takes shows its steps, and their losses too.
    if _keras.backend == "tensorflow":
        _keras.is_traced = _is_in_graph
        _patch_optimizers(keras.optimizers.Optimizer)
    elif _keras.backend == "torch" and hasattr(sys.modules["torch"].compiler, "is_compiling"):
        _keras.is_traced = sys.modules["torch"].compiler.is_compiling
        _patch_optimizers(keras.optimizers.Optimizer)

"""The samples of each step, and its wait for them, from the DataLoaders that feed it.

Nothing marks a loader as one for evaluation, and Trainer draws from those with gradients on. So a
pass over a loader counts only if backward is called while it is under way, and a loader only if it
feeds one step after another. Batches that are drawn ahead, as Accelerate does, wait in a queue.
"""

from __future__ import annotations

import collections
import functools
import operator
from typing import Any

from .loop import loop
from .pytorch_wrapping import Wrapper

_MOST_BATCHES = 4096  # that a pass keeps in mind; more than any accumulation or prefetch
_MOST_PASSES = 64  # between two steps
_MOST_LEAVES = 16  # of a batch that are looked at
# Attributes that we give a loader's iterator, which PyTorch refuses to pickle or copy anyway.
_PASS, _ORDERED = "_trainpace_pass", "_trainpace_ordered"


class _Pass:
    """One iteration over a loader."""

    def __init__(self, loader: int, is_stream: bool) -> None:
        self.loader, self.is_stream = loader, is_stream
        self.sizes: collections.deque[int | None] = collections.deque(maxlen=_MOST_BATCHES)
        self.drawn = 0  # batches, in the step in progress
        self.waited = 0.0  # likewise
        self.drawn_at: int | None = None  # the step
        self.steps = 0  # that it has fed
        self.feeds_step = False
        self.has_trained = False
        self.is_exhausted = False
        self.is_batch_first = False


class Batches:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._pending: list[_Pass] = []  # with batches or a wait, the last one drawn from last
        self._is_grad_enabled = torch.is_grad_enabled
        self._backwards = 0  # in the step in progress
        self._previous: set[int] | None = None  # the loaders that fed the last step
        self._training: set[int] = set()
        # The batches of the last two steps in mid-pass, of which one may have ended an epoch early.
        self._usual: collections.deque[int] = collections.deque(maxlen=2)
        self.has_loader = False
        self._steady: _Pass | None = None  # gives each step one batch, which is the quick case
        self._has_left_first = False  # the first step's batches are still in the queue

    def count_indices(self, wrapper: Wrapper, iterator_class: Any) -> None:
        """The number of indices is that of the samples, whatever shape collation gives them."""
        original = iterator_class._next_index

        def next_index(iterator: Any) -> Any:
            indices = original(iterator)
            attributes = iterator.__dict__
            if _ORDERED not in attributes:
                attributes[_ORDERED] = collections.deque(maxlen=_MOST_BATCHES)
            is_batch = type(indices) is list or attributes.get("_auto_collation")
            attributes[_ORDERED].append(operator.length_hint(indices) if is_batch else 0)
            return indices

        iterator_class._next_index = functools.update_wrapper(wrapper.hide(next_index), original)

    def forget(self, iterator: Any) -> None:
        for name in (_PASS, _ORDERED):
            getattr(iterator, "__dict__", {}).pop(name, None)

    def start(self, iterator: Any, seconds: float) -> None:
        """An iterator has been made, which is when its workers start."""
        (vars(iterator).get(_PASS) or self._begin(iterator)).waited += seconds

    def draw(self, iterator: Any, batch: Any, seconds: float, is_foreign: bool) -> None:
        """With `is_foreign`, another framework ends the steps, and counts their samples."""
        attributes = iterator.__dict__
        current = attributes.get(_PASS) or self._begin(iterator)
        current.waited += seconds
        if is_foreign:
            self._lend_wait(current)
            return
        if isinstance(batch, BaseException):
            current.is_exhausted = isinstance(batch, StopIteration)
        else:
            ordered = attributes.get(_ORDERED)
            size = ordered.popleft() if ordered else 0
            if current.is_stream or not size:
                size = self._measure(current, batch, size)
            if not (current.has_trained or self._is_grad_enabled()):
                return
            current.sizes.append(size)
            current.drawn += 1
        if current in self._pending:
            self._pending.remove(current)
        self._pending.append(current)
        del self._pending[:-_MOST_PASSES]

    def feed(self) -> None:
        """Backward has been called, on batches from each loader's latest pass."""
        self._backwards += 1
        if len(self._pending) == 1 and self._pending[0].has_trained:  # as in nearly every step
            self._pending[0].feeds_step = bool(self._pending[0].sizes)
            return
        latest = {
            each.loader: each
            for each in self._pending
            if each.sizes and (each.has_trained or not each.is_exhausted)
        }
        for each in latest.values():
            each.feeds_step = each.has_trained = True

    def end_step(self) -> tuple[int | None, float | None]:
        """The step's samples and its wait, each None unless it is certain."""
        if not self._backwards:
            self.feed()
        pending = self._pending
        if not pending:
            self._backwards, self._previous = 0, set()
            return None, None
        current = pending[0]
        if current is self._steady and len(pending) == current.drawn == 1 and current.feeds_step:
            result = current.sizes.popleft(), current.waited
            current.drawn, current.waited, current.feeds_step = 0, 0.0, False
            self._backwards, self._pending = 0, pending if current.sizes else []
            return result
        return self._sort_out()

    def _sort_out(self) -> tuple[int | None, float | None]:
        feeding = [each for each in self._pending if each.feeds_step]
        loaders = self._choose({each.loader for each in feeding})
        feeding = [each for each in feeding if each.loader in loaders]
        waits = [e.waited for e in self._pending if e.has_trained and e.loader in loaders]
        is_clear = len(loaders) == 1  # of two, one may be evaluated at every step
        samples = self._take(feeding) if is_clear else None
        for each in self._pending:
            each.steps += each.feeds_step
            each.drawn, each.waited, each.feeds_step = 0, 0.0, False
            if not is_clear or each not in feeding:
                each.sizes.clear()
        self._pending = [each for each in feeding if each.sizes]
        is_steady = len(feeding) == len(self._previous or ()) == 1 and list(self._usual) == [1, 1]
        self._steady = feeding[0] if is_steady and not self._has_left_first else None
        self._backwards = 0
        return samples, sum(waits) if waits and is_clear else None

    def _choose(self, feeding: set[int]) -> set[int]:
        """Those of the loaders that train. The others gave this step a batch by coincidence."""
        if len(feeding) == 1 and self._previous != set():  # perhaps a new one for each epoch
            loaders = feeding
        else:
            loaders = feeding & (self._training | (self._previous or set()))
        self._previous = feeding
        if loaders and loaders != self._training:
            self._training, self.has_loader = loaders, True
            self._usual.clear()
        return loaders

    def _take(self, passes: list[_Pass]) -> int | None:
        """Take the step's batches off the front of the queue, and give their samples."""
        count = self._count_used(passes)
        if count is None:
            self._has_left_first = True
            return None
        sizes: list[int | None] = []
        for each in passes:
            if self._has_left_first:
                for _ in range(min(count, len(each.sizes) - each.drawn)):
                    each.sizes.popleft()
            while each.sizes and len(sizes) < count:
                sizes.append(each.sizes.popleft())
        self._has_left_first = False
        return None if None in sizes else sum(size or 0 for size in sizes)

    def _count_used(self, passes: list[_Pass]) -> int | None:
        """In mid-pass a step uses as many batches as it draws. At either end it may not."""
        drawn = sum(each.drawn for each in passes)
        if drawn and all(each.steps and not each.is_exhausted for each in passes):
            self._usual.append(drawn)
            return drawn
        if drawn == self._backwards > 2:  # two might be a GAN's, with one batch drawn ahead
            return drawn
        return max(self._usual, default=drawn if drawn in (1, self._backwards) else None)

    def _lend_wait(self, current: _Pass) -> None:
        """Here a loader trains if exactly one step has ended between two of its batches."""
        if current.drawn_at == loop.step - 1:
            self._training.add(current.loader)
        current.drawn_at = loop.step
        if current.loader in self._training:
            loop.add_wait(current.waited)
        current.waited = 0.0

    def _begin(self, iterator: Any) -> _Pass:
        is_stream = isinstance(iterator._dataset, self._torch.utils.data.IterableDataset)
        current = vars(iterator)[_PASS] = _Pass(id(iterator._index_sampler), is_stream)
        return current

    def _measure(self, current: _Pass, batch: Any, ordered: int) -> int | None:
        with self._torch._C.DisableTorchFunction():
            lengths = self._leading_dimensions(batch)
        length = lengths.pop() if len(lengths) == 1 else None
        if not ordered:  # the dataset makes its own batches
            return length
        current.is_batch_first |= length == ordered  # a stream's last batch may be short
        return min(length, ordered) if length and current.is_batch_first else ordered

    def _leading_dimensions(self, batch: Any) -> set[int]:
        if isinstance(batch, self._torch.Tensor):
            return set() if batch.is_nested else {batch.shape[0] if batch.dim() else 1}
        if isinstance(batch, collections.UserDict):
            batch = batch.data
        if isinstance(batch, dict):
            batch = list(dict.values(batch))
        if not isinstance(batch, (list, tuple)):
            return set()
        return set().union(*map(self._leading_dimensions, batch[:_MOST_LEAVES]))

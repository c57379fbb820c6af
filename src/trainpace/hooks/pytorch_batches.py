"""The samples of each step, and its wait for them, from the DataLoaders that feed it.

Nothing marks a loader as one for evaluation, and Trainer draws from those with gradients on. So a
pass over a loader counts only if backward is called while it is under way, and a loader only if it
feeds one step after another. Batches that are drawn ahead, as Accelerate does, wait in a queue.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

from .loop import loop

_MOST_BATCHES = 4096  # that a pass keeps in mind; more than any accumulation or prefetch
_MOST_PASSES = 64  # between two steps
_MOST_LEAVES = 16  # of a batch that are looked at


class _Pass:
    """One iteration over a loader."""

    def __init__(self, loader: int) -> None:
        self.loader = loader
        # The sizes of the batches that have been asked of the dataset, and of those that have come.
        self.ordered: collections.deque[int | None] = collections.deque(maxlen=_MOST_BATCHES)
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
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._pending: list[_Pass] = []  # with batches or a wait, the last one drawn from last
        self._is_drawing = False
        self._backwards = 0  # in the step in progress
        self._previous: set[int] | None = None  # the loaders that fed the last step
        self._training: set[int] = set()
        self._per_step: int | None = None  # batches
        self._has_left_first = False  # the first step's batches are still in the queue

    @property
    def has_loader(self) -> bool:
        return bool(self._training)

    def forget(self, iterator: Any) -> None:
        if iterator is not None:
            self._passes.pop(iterator, None)

    def start(self, iterator: Any, seconds: float) -> None:
        """An iterator has been made, which is when its workers start."""
        self._pass(iterator).waited += seconds

    def order(self, iterator: Any, indices: Any) -> None:
        """The number of indices is that of the samples, whatever shape collation gives them."""
        is_batch = isinstance(indices, list) or (
            iterator._auto_collation and hasattr(indices, "__len__")
        )
        self._pass(iterator).ordered.append(len(indices) if is_batch else None)

    def enter(self) -> bool:
        """Whether this draw is the script's, and not that of a dataset which wraps a loader."""
        was_drawing, self._is_drawing = self._is_drawing, True
        return not was_drawing

    def leave(self, iterator: Any, batch: Any, seconds: float, is_foreign: bool) -> None:
        """With `is_foreign`, another framework ends the steps, and counts their samples."""
        self._is_drawing = False
        current = self._pass(iterator)
        current.waited += seconds
        if is_foreign:
            self._lend_wait(current)
            return
        if isinstance(batch, BaseException):
            current.is_exhausted = isinstance(batch, StopIteration)
        else:
            size = self._size(current, iterator, batch)
            if not (current.has_trained or self._torch.is_grad_enabled()):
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
        feeding = [each for each in self._pending if each.feeds_step]
        loaders = self._choose({each.loader for each in feeding})
        feeding = [each for each in feeding if each.loader in loaders]
        waits = [e.waited for e in self._pending if e.has_trained and e.loader in loaders]
        samples = self._take(feeding) if len(loaders) == 1 else None
        for each in self._pending:
            each.steps += each.feeds_step
            each.drawn, each.waited, each.feeds_step = 0, 0.0, False
            if len(loaders) != 1 or each not in feeding:
                each.sizes.clear()
        self._pending = [each for each in feeding if each.sizes]
        self._backwards = 0
        return samples, sum(waits) if waits else None

    def _choose(self, feeding: set[int]) -> set[int]:
        """Those of the loaders that train. The others gave this step a batch by coincidence."""
        if len(feeding) == 1 and self._previous != set():  # perhaps a new one for each epoch
            loaders = feeding
        else:
            loaders = feeding & (self._training | (self._previous or set()))
        self._previous = feeding
        if loaders and loaders != self._training:
            self._training, self._per_step = loaders, None
        return loaders

    def _take(self, passes: list[_Pass]) -> int | None:
        """Take the step's batches off the front of the queue, and give their samples."""
        drawn = sum(each.drawn for each in passes)
        if drawn and all(each.steps and not each.is_exhausted for each in passes):
            self._per_step = drawn  # in mid-pass, as many are drawn as are used
        count = self._per_step or (drawn if drawn in (1, self._backwards) else None)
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

    def _lend_wait(self, current: _Pass) -> None:
        """Here a loader trains if exactly one step has ended between two of its batches."""
        if current.drawn_at == loop.step - 1:
            self._training.add(current.loader)
        current.drawn_at = loop.step
        if current.loader in self._training:
            loop.add_wait(current.waited)
        current.waited = 0.0

    def _pass(self, iterator: Any) -> _Pass:
        current = self._passes.get(iterator)
        if current is None:
            current = self._passes[iterator] = _Pass(id(iterator._index_sampler))
        return current

    def _size(self, current: _Pass, iterator: Any, batch: Any) -> int | None:
        ordered = current.ordered.popleft() if current.ordered else None
        is_stream = isinstance(iterator._dataset, self._torch.utils.data.IterableDataset)
        if ordered is not None and not is_stream:
            return ordered
        with self._torch._C.DisableTorchFunction():
            lengths = self._leading_dimensions(batch)
        length = lengths.pop() if len(lengths) == 1 else None
        if ordered is None:  # the dataset makes its own batches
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

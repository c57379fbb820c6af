"""The samples of a step that no DataLoader feeds: the rows of the model's input.

Only a few steps are watched, and the others are taken to be like them for as long as those agree.
Nothing is put on the script's modules. In a watched step `Module.__call__` is replaced, and it is
put back while each outermost call runs.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from .loop import dynamo_counters, loop
from .pytorch_wrapping import Wrapper

_WATCHED = frozenset((2, 3, 4, 16, 64, 256, 1024, 4096))  # the first shows whether there is need
_MOST_DOUBTS = 8  # since some scripts make an optimizer for every step
_MARK = "trainpace"  # a key of an autograd node's metadata
_MOST_LEAVES = 16  # of a call's result that are marked


class _Call:
    """An outermost call of a module on data, and not on another module's result."""

    def __init__(self, module: Any, data: Any) -> None:
        self.module = id(module)
        # PyTorch's recurrent and attention layers put time first, unless they are told otherwise.
        is_time_first = any(vars(each).get("batch_first") is False for each in module.modules())
        is_batch = not data.is_nested and data.dim() > 1 and not is_time_first
        self.rows: int | None = data.shape[0] if is_batch else None
        self._base = weakref.ref(data if data._base is None else data._base)
        self._state = data.storage_offset(), data._version

    def has_data_of(self, other: _Call) -> bool:
        base = self._base()
        return base is not None and base is other._base() and self._state == other._state


class Inputs:
    def __init__(self, torch: Any, wrapper: Wrapper) -> None:
        self._torch = torch
        self._wrapper = wrapper
        self._original: Any = None
        self.watcher: Any = None  # while a step is watched
        self._calls: list[_Call] = []  # that led to a backward pass in it
        self._is_ambiguous = False
        self._rows: int | None = None
        self._doubts = 0
        self._is_in_doubt = False

    def doubt(self) -> None:
        """A new optimizer may begin another phase of training, so watch the next step."""
        self._doubts += 1
        self._is_in_doubt = self._doubts <= _MOST_DOUBTS

    def trace_back(self, root: Any) -> None:
        """Find the calls that led to this backward pass, in a step that is watched."""
        calls, nodes, seen = set(), [root.grad_fn], set()
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                if _MARK in node.metadata:
                    calls.add(node.metadata[_MARK])
                else:
                    nodes += [child for child, _ in node.next_functions]
        self._is_ambiguous |= len(calls) != 1  # two views of one batch, or two batches?
        for call in calls:
            if not any(call is other or call.has_data_of(other) for other in self._calls):
                self._calls.append(call)

    def end_step(self, step: int, is_needed: bool) -> int | None:
        was_watched = self.watcher is not None
        if was_watched:
            self._stop_watching()
        if self._is_ambiguous or not is_needed:
            return None
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        if (is_in_doubt or step + 1 in _WATCHED) and not _has_compiled():
            self._watch()
        return None if is_in_doubt and not was_watched else self._rows

    def _stop_watching(self) -> None:
        if self._torch.nn.Module.__call__ is self.watcher:
            self._torch.nn.Module.__call__ = self._original
        calls, self._calls, self.watcher = self._calls, [], None
        rows = sum(call.rows or 0 for call in calls)
        is_clear = len({call.module for call in calls}) == 1 and all(call.rows for call in calls)
        self._is_ambiguous |= not is_clear or self._rows not in (None, rows)
        self._rows = rows

    def _watch(self) -> None:
        base, thread = self._torch.nn.Module, threading.get_ident()
        original = self._original = base.__call__
        aside, mark, is_tracing = self._wrapper.aside, self._mark, self._wrapper.is_tracing

        def watcher(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if is_tracing() or base.__call__ is not watcher or threading.get_ident() != thread:
                return original(module, *arguments, **keywords)
            base.__call__ = original
            try:
                result = original(module, *arguments, **keywords)
            finally:
                if self.watcher is watcher and loop.is_on and base.__call__ is original:
                    base.__call__ = watcher
            aside(mark, (module, *arguments, *keywords.values()), result)
            return result

        base.__call__ = self.watcher = self._wrapper.hide(watcher)

    def _mark(self, arguments: tuple[Any, ...], result: Any) -> None:
        """The mark is on the result's graph, so it keeps nothing alive and goes with the graph."""
        with self._torch._C.DisableTorchFunction():
            inputs = self._tensors(arguments[1:])
            nodes = [t.grad_fn for t in self._tensors(result) if t.grad_fn is not None]
            if nodes and inputs and all(tensor.grad_fn is None for tensor in inputs):
                if inputs[0].layout != self._torch.strided or inputs[0].is_inference():
                    return
                call = _Call(arguments[0], inputs[0])
                for node in nodes:
                    node.metadata[_MARK] = call

    def _tensors(self, value: Any) -> list[Any]:
        if isinstance(value, self._torch.Tensor):
            return [value]
        items = list(dict.values(value)) if isinstance(value, dict) else value
        if not isinstance(items, (list, tuple)):
            return []
        return [tensor for item in items[:_MOST_LEAVES] for tensor in self._tensors(item)]


def _has_compiled() -> bool:
    """Compiled code may have a guard on `Module.__call__`, and would then be compiled anew."""
    return bool(dynamo_counters("frames") or dynamo_counters("stats"))

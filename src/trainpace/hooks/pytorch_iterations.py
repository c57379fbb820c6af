"""Which of the optimizers' steps end an iteration of the script's loop.

An iteration is over when an optimizer steps for the second time, so neither the number of
optimizers nor their order matters. An optimizer that steps in a short `for` loop of its own, as a
GAN's critic does, leaves the counting to the one outside that loop.
"""

from __future__ import annotations

import dis
import functools
import sys
import weakref
from types import CodeType, FrameType
from typing import Any, Callable

# A loop of more steps than this is the training loop, and whatever steps outside it does so once
# an epoch. WGAN's critic takes 5.
_LONGEST_INNER_LOOP = 16


class _Optimizer:
    """What is known of one, without keeping it alive."""

    def __init__(self, optimizer: Any) -> None:
        self.reference = weakref.ref(optimizer)
        self.parameters = {id(parameter) for parameter in parameters(optimizer)}
        # The tensors of a dry run are empty.
        self.is_real = not self.parameters or not all(map(_is_empty, parameters(optimizer)))
        self.backwards: int | None = None  # in the process, when it last stepped
        self._stack: list[tuple[CodeType, int]] = []
        frame: FrameType | None = sys._getframe()
        while frame:
            self._stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back

    @functools.cached_property
    def depth(self) -> int:
        """The number of `for` loops around its first step, in all the calls that led there."""
        return sum(
            instruction.opname == "FOR_ITER" and instruction.offset < offset < instruction.argval
            for code, offset in self._stack
            for instruction in dis.get_instructions(code)
        )

    def replaces(self, other: _Optimizer) -> bool:
        return other.reference() is None or not self.parameters.isdisjoint(other.parameters)


class Iterations:
    def __init__(self, torch: Any, on_new: Callable[[Any], None]) -> None:
        self.backwards = 0  # passes, in this process
        self.miscounted = 0  # steps in a row that have just turned out to be an inner loop's
        self._torch, self._on_new = torch, on_new
        self._known: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._leader: _Optimizer | None = None  # which ended the last iteration
        self._led = 0  # iterations in a row
        self._steps: dict[_Optimizer, int] = {}  # of each other optimizer since then

    def ends_step(self, stepped: Any) -> bool:
        """Whether the step that this optimizer has just taken ends an iteration."""
        leader = self._leader
        is_leader = leader is not None and leader.reference() is stepped
        optimizer = leader if is_leader else self._known.get(stepped)
        is_new = optimizer is None
        if optimizer is None:
            optimizer = self._meet(stepped)
        if not optimizer.is_real or 0 < self.backwards == optimizer.backwards:
            return False  # ZeRO-3 steps once for each of its groups, on the same gradients
        optimizer.backwards = self.backwards
        if leader is None or optimizer is leader:
            return self._lead(optimizer)
        if is_new and self._led <= _LONGEST_INNER_LOOP and optimizer.depth < leader.depth:
            self.miscounted = self._led if self._led > 1 else 0
            self._lead(optimizer)
            return bool(self.miscounted)
        if is_new and optimizer.replaces(leader):
            return self._lead(optimizer)
        steps = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if steps == 1 or (optimizer.depth > leader.depth and steps <= _LONGEST_INNER_LOOP):
            return False
        return self._lead(optimizer)

    def _meet(self, stepped: Any) -> _Optimizer:
        with self._torch._C.DisableTorchFunction():
            optimizer = self._known[stepped] = _Optimizer(stepped)
            if optimizer.is_real:
                self._on_new(stepped)
        return optimizer

    def _lead(self, optimizer: _Optimizer) -> bool:
        self._led = self._led + 1 if optimizer is self._leader else 1
        self._leader = optimizer
        self._steps.clear()
        return True


def _is_empty(tensor: Any) -> bool:
    return tensor.is_meta or type(tensor).__name__ == "FakeTensor"


def parameters(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]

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
from typing import Any

# A loop of more steps than this is the training loop, and whatever steps outside it does so once
# an epoch. WGAN's critic takes 5.
_LONGEST_INNER_LOOP = 16


class _Optimizer:
    """What is known of one, without keeping it alive."""

    def __init__(self, optimizer: Any) -> None:
        self.reference = weakref.ref(optimizer)
        self.parameters = {id(parameter) for parameter in parameters(optimizer)}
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
    def __init__(self) -> None:
        self.backwards = 0  # passes, in this process
        self._known: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._leader: _Optimizer | None = None  # which ended the last iteration
        self._led = 0  # iterations in a row
        self._steps: dict[_Optimizer, int] = {}  # of each other optimizer since then
        self._miscounted = 0

    def ends_step(self, stepped: Any) -> bool:
        """Whether the step that this optimizer has just taken ends an iteration."""
        optimizer = self._known.get(stepped)
        is_new = optimizer is None
        if optimizer is None:
            optimizer = self._known[stepped] = _Optimizer(stepped)
        elif 0 < self.backwards == optimizer.backwards:
            return False  # the same gradients again: ZeRO-3 steps once for each of its groups
        optimizer.backwards = self.backwards
        leader = self._leader
        if leader is None or optimizer is leader:
            return self._lead(optimizer)
        if is_new and self._led <= _LONGEST_INNER_LOOP and optimizer.depth < leader.depth:
            self._miscounted = self._led if self._led > 1 else 0
            self._lead(optimizer)
            return bool(self._miscounted)
        if is_new and optimizer.replaces(leader):
            return self._lead(optimizer)
        steps = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if steps == 1 or (optimizer.depth > leader.depth and steps <= _LONGEST_INNER_LOOP):
            return False
        return self._lead(optimizer)

    def take_false_start(self, counted: int) -> bool:
        """Whether all the steps counted so far have turned out to be those of an inner loop."""
        miscounted, self._miscounted = self._miscounted, 0
        return 0 < counted == miscounted

    def _lead(self, optimizer: _Optimizer) -> bool:
        self._led = self._led + 1 if optimizer is self._leader else 1
        self._leader = optimizer
        self._steps.clear()
        return True


def parameters(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]

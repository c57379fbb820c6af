"""Where the parameters, the loss and the batch lie among a JAX function's inputs and outputs.

Nothing here keeps an array alive, but for outputs small enough to be a loss.
"""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from typing import Any, NamedTuple

_LOSS_NAMES = {"loss", "train_loss", "train/loss", "training_loss", "total_loss"}


def _jax() -> Any:
    return sys.modules["jax"]


def _shape(leaf: Any) -> tuple[int, ...] | None:
    """None for what is no array, such as a static argument."""
    is_array = isinstance(leaf, (_jax().Array, sys.modules["numpy"].ndarray))
    return tuple(leaf.shape) if is_array else None


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, _jax().Array) and "float" in str(leaf.dtype)


def _variable(leaf: Any) -> Any:
    """What a tracer stands for in the jaxpr. The tracer itself must not outlive the trace."""
    variable = getattr(leaf, "val", None)
    return variable if type(variable).__name__ == "Var" else None


class Derivative(NamedTuple):
    """What is known of the gradients that a function takes."""

    shapes: tuple[tuple[int, ...], ...]  # of the leaves that they are taken with respect to
    has_value: bool  # whether the script asked for the value as well
    # Whether it is taken of the function's own inputs, not in a scan or for each of some devices.
    is_direct: bool = False
    parameter: int | None = None  # which of the inputs of the largest shape is differentiated
    value: int | None = None  # which of the outputs' leaves is the value
    variables: tuple[Any, Any] = (None, None)  # of those two in the jaxpr, while it is traced

    @staticmethod
    def of(arguments: Any, outputs: Any, options: dict[str, Any], is_eager: bool) -> Derivative:
        """From one call of what `jax.grad` or `jax.value_and_grad` gave, or of `jax.vjp`."""
        leaves = _jax().tree_util.tree_leaves
        numbers = options.get("argnums", 0)
        numbers = numbers if hasattr(numbers, "__len__") else [numbers]
        primals = leaves([arguments[number] for number in numbers])
        shapes = tuple(getattr(primal, "shape", ()) for primal in primals)
        has_value = options["has_value"]
        if is_eager:
            return Derivative(shapes, has_value, is_direct=True, value=0 if has_value else None)
        parameter = primals[shapes.index(max(shapes, key=math.prod))] if shapes else None
        value = next(iter(leaves(outputs[0])), None) if has_value else None
        return Derivative(shapes, has_value, variables=(_variable(parameter), _variable(value)))

    def __or__(self, later: Derivative) -> Derivative:
        """Of several, the last is that of the update. One before it may be an attack's."""
        value = None if self.has_value else later.variables[1]
        return later._replace(
            has_value=self.has_value or later.has_value, variables=(later.variables[0], value)
        )

    @property
    def largest(self) -> tuple[int, ...] | None:
        return max(self.shapes, key=math.prod, default=None)

    def unplaced(self) -> Derivative:
        return Derivative(self.shapes, self.has_value)

    def within(self, jitted: Any, inputs: Any) -> Derivative:
        """Placed among the inputs and outputs of a function that has just been traced."""
        known = self.unplaced()
        parameter, value = self.variables
        if parameter is None and value is None:
            return known
        # The trace comes from JAX's cache. It must not run the script's function a second time.
        with contextlib.suppress(Exception), _jax().no_tracing(True):
            jaxpr = jitted.trace(*inputs[0], **inputs[1]).jaxpr.jaxpr
            alike = [given for given in jaxpr.invars if given.aval.shape == self.largest]
            known = known._replace(parameter=_index(parameter, alike))
            known = known._replace(value=_index(value, jaxpr.outvars))
            made = [made for equation in jaxpr.eqns for made in equation.outvars]
            used = [used for equation in jaxpr.eqns for used in equation.invars]
            is_made = _index(value, made) is not None
            is_dropped = is_made and known.value is None and _index(value, used) is None
            known = known._replace(
                has_value=self.has_value and not is_dropped,
                is_direct=is_made or known.parameter is not None,
            )
        return known


def _index(wanted: Any, variables: list[Any]) -> int | None:
    return next((at for at, variable in enumerate(variables) if variable is wanted), None)


class _Place:
    """Finds one leaf again in a like tree, if it can without flattening all of it."""

    def __init__(self, tree: Any, index: int, path: Any, leaf: Any) -> None:
        self.index = index
        self.shape = _shape(leaf)
        self.name = getattr(path[-1], "key", getattr(path[-1], "name", None)) if path else None
        self._keys: list[tuple[bool, Any]] | None = None
        with contextlib.suppress(Exception):  # a class may flatten to keys that it does not take
            self._keys = [
                (True, key.name)
                if hasattr(key, "name")
                else (False, key.idx if hasattr(key, "idx") else key.key)
                for key in path
            ]
        if self.find(tree) is not leaf:
            self._keys = None

    def find(self, tree: Any) -> Any:
        """None where this tree has no such leaf."""
        try:
            if self._keys is None:
                return _jax().tree_util.tree_leaves(tree)[self.index]
            for is_attribute, key in self._keys:
                tree = getattr(tree, key) if is_attribute else tree[key]
        except Exception:
            return None
        return tree


def _leaves(tree: Any) -> list[tuple[int, Any, Any]]:
    """Each leaf's index, path and value. A static argument need not be a tree that JAX can take."""
    try:
        paths = _jax().tree_util.tree_flatten_with_path(tree)[0]
    except Exception:
        return []
    return [(index, path, leaf) for index, (path, leaf) in enumerate(paths)]


class Layout:
    """Made from a function's first call, and settled by its first with new parameters."""

    def __init__(self, derivative: Derivative, inputs: Any, outputs: Any) -> None:
        self.updates = False  # whether the function returns its own next parameters
        self._derivative = derivative
        given, made = _leaves(inputs), _leaves(outputs)
        largest = derivative.largest
        alike = [entry for entry in given if _is_float(entry[2]) and entry[2].shape == largest]
        if derivative.parameter is not None:
            shaped = [entry for entry in given if _shape(entry[2]) == largest]
            alike = [entry for entry in shaped[derivative.parameter :][:1] if _is_float(entry[2])]
        self._parameters = [_Place(inputs, *entry) for entry in alike]
        self._candidates = [
            _Place(outputs, *entry) for entry in made if self._may_be_loss(entry[2])
        ]
        self._first_inputs = _references(given)
        self._first_shapes = {index: _shape(leaf) for index, _, leaf in given}
        self._first_outputs = _references(made)
        self._loss: _Place | None = None
        self._labels: _Place | None = None

    def _may_be_loss(self, leaf: Any) -> bool:
        """A scan or a pmap gives a loss for each step or device."""
        if not _is_float(leaf):
            return False
        is_stacked = leaf.ndim == 1 and not self._derivative.is_direct
        return leaf.ndim == 0 or (is_stacked and leaf.shape not in self._derivative.shapes)

    def parameters(self, inputs: Any) -> list[Any]:
        """Arrays that all stay the same only while the parameters do."""
        arrays = [place.find(inputs) for place in self._parameters]
        return arrays if all(isinstance(array, _jax().Array) for array in arrays) else []

    def candidates(self, outputs: Any) -> list[Any]:
        return [place.find(outputs) for place in self._candidates]

    def settle(self, inputs: Any) -> None:
        given = _leaves(inputs)
        present = {id(leaf) for _, _, leaf in given}
        earlier = {index: id(made()) for index, made in self._first_outputs.items()}
        fed_back = present & set(earlier.values())
        self.updates = any(id(array) in fed_back for array in self.parameters(inputs))
        self._loss = self._choose_loss(
            [place for place in self._candidates if earlier.get(place.index) not in fed_back]
        )
        fresh = [
            (index, path, leaf)
            for index, path, leaf in given
            if index in self._first_inputs
            and self._first_inputs[index]() is not leaf
            and id(leaf) not in fed_back
            and self._may_be_data(leaf)
        ]
        labels = [entry for entry in fresh if entry[2].ndim == 1 and "int" in str(entry[2].dtype)]
        if labels and self._derivative.is_direct and len({len(leaf) for *_, leaf in fresh}) == 1:
            is_local = getattr(labels[0][2], "is_fully_addressable", True)
            self._labels = _Place(inputs, *labels[0]) if is_local else None

    def _choose_loss(self, places: list[_Place]) -> _Place | None:
        named = [place for place in places if str(place.name).lower() in _LOSS_NAMES]
        value = [place for place in self._candidates if place.index == self._derivative.value]
        scalars = [place for place in places if place.shape == ()]
        others = (scalars or places) if self._derivative.has_value else []
        return next((choice[0] for choice in (named, value, others) if len(choice) == 1), None)

    def _may_be_data(self, leaf: Any) -> bool:
        shape = _shape(leaf)
        is_key = shape == (2,) and leaf.dtype == "uint32"
        is_parameter = _is_float(leaf) and shape in self._derivative.shapes
        return bool(shape) and not is_key and not is_parameter

    def loss(self, outputs: Any) -> Any:
        loss = self._loss and self._loss.find(outputs)
        return loss if hasattr(loss, "is_ready") else None

    def loss_among(self, candidates: list[Any]) -> Any:
        loss = self._loss and candidates[self._candidates.index(self._loss)]
        return loss if hasattr(loss, "is_ready") else None

    def samples(self, inputs: Any) -> int | None:
        """Known only where the batch has one whole number for each sample, such as its class. The
        first axis of any other array may as well be time, devices or micro-batches."""
        shape: Any = getattr(self._labels and self._labels.find(inputs), "shape", ())
        return shape[0] if len(shape) == 1 else None

    def first_samples(self, calls: int) -> int | None:
        shape = self._labels and self._first_shapes[self._labels.index]
        return calls * shape[0] if shape else None


def _references(leaves: list[tuple[int, Any, Any]]) -> dict[int, weakref.ref[Any]]:
    return {index: weakref.ref(leaf) for index, _, leaf in leaves if _shape(leaf) is not None}

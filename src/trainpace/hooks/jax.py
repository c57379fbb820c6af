"""Steps of JAX, which has no optimizer to hook.

A function trains if a gradient was taken while it ran or was traced. A step is a call of such a
function outside any transformation, or all its calls with the same parameters, where a loop
accumulates gradients. Only the second step shows that there is a loop, and what is fed back into
it, so the first two are reported together.

`jax.jit` and the like are given the script's function as it is, so JAX traces, caches and compiles
as it would have. What they return is handed to the script inside a `_Watched`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
import weakref
from collections import deque
from types import MethodType
from typing import Any, Callable

from .jax_trees import Derivative, Layout
from .leader import Leader
from .loop import Framework, guarded, loop

# A function is taken not to accumulate gradients after so many steps in a row of one call each.
_SINGLE_CALLS = 3
_MOST_ACCUMULATED = 1024  # calls whose outputs are kept while the parameters have yet to change


class _Trainer:
    """A function that takes a gradient, through all its recompilations, and its step so far."""

    def __init__(self, derivative: Derivative) -> None:
        self.derivative = derivative
        self.layout: Layout | None = None
        self.calls_per_step = 0  # in the last step; 0 until the first has ended
        self.single_calls = 0
        self.calls = 0  # with the present parameters
        self.has_ended = False  # the step of the present parameters
        self.parameters: list[weakref.ref[Any]] = []
        self.outputs: list[Any] = []  # of each call: its loss, or all that may be one
        self.samples: int | None = 0

    def called(self, inputs: Any, outputs: Any) -> list[tuple[list[Any], int | None]]:
        """The steps that this call ends, each as the losses of its calls and its samples."""
        layout = self.layout = self.layout or Layout(self.derivative, inputs, outputs)
        ended = []
        if self._has_new_parameters(layout, inputs) and self.calls:
            if not self.calls_per_step:
                layout.settle(inputs)
                self.outputs = [layout.loss_among(candidates) for candidates in self.outputs]
                self.samples = layout.first_samples(self.calls)
            if not self.has_ended:
                ended.append((self.outputs, self.samples))
            self.single_calls = self.single_calls + 1 if self.calls == 1 else 0
            self.calls_per_step, self.calls, self.has_ended = self.calls, 0, False
            self.outputs, self.samples = [], 0
        self.calls += 1
        if not self.calls_per_step:
            self.outputs = [*self.outputs[-_MOST_ACCUMULATED:], layout.candidates(outputs)]
        elif not self.has_ended:
            self.outputs.append(layout.loss(outputs))
            samples = layout.samples(inputs)
            self.samples = None if samples is None else (self.samples or 0) + samples
            if self.calls >= self.calls_per_step:
                self.has_ended = True
                ended.append((self.outputs, self.samples))
        return ended

    def _has_new_parameters(self, layout: Layout, inputs: Any) -> bool:
        if self.single_calls >= _SINGLE_CALLS:
            return True
        before, now = self.parameters, layout.parameters(inputs)
        self.parameters = [weakref.ref(array) for array in now]
        is_comparable = now and len(now) == len(before)
        return not is_comparable or any(old() is not new for old, new in zip(before, now))


class _Jax(Framework):
    name = "jax"

    def __init__(self) -> None:
        self.module: Any = None
        self.is_top_level: Callable[[], bool] = lambda: False
        self.trainers: dict[tuple[Any, ...], _Trainer] = {}
        # JAX does not trace a function again when it is jitted again, so this outlasts a wrapper.
        self.variants: weakref.WeakKeyDictionary[Any, dict[int, _Trainer]] = (
            weakref.WeakKeyDictionary()
        )
        self._leader = Leader()
        self._unread: deque[tuple[int, list[Any]]] = deque()
        self._in_flight: Any = None

    def is_asynchronous(self) -> bool:
        return True

    def wait_for_device(self) -> None:
        # A device runs its work in order, so the outputs of the latest call come last.
        self.module.block_until_ready(self._in_flight)

    def take_losses(self, has_waited: bool) -> list[tuple[int, float]]:
        losses = []
        while self._unread:
            step, arrays = self._unread[0]
            if not any(array.is_deleted() for array in arrays):
                if not (has_waited or arrays[-1].is_ready()):
                    break
                losses.append((step, sum(map(self._mean, arrays)) / len(arrays)))
            self._unread.popleft()
        return losses

    def rank(self) -> int | None:
        return process_rank()

    def called(self, trainer: _Trainer, inputs: Any, outputs: Any) -> None:
        steps, leader = trainer.called(inputs, outputs), self._leader.current
        if not (steps and self._ends_step(trainer) and loop.claim(self)):
            return
        if loop.step and leader not in (None, trainer):
            steps = steps[-1:]  # the one before has ended with the last leader
        for number, (losses, samples) in enumerate(steps, loop.step + 1):
            if all(loss is not None for loss in losses):
                self._unread.append((number, losses))
            if samples:
                loop.add_samples(samples)
        self._in_flight = outputs
        try:
            loop.end_step(len(steps))
        finally:
            self._in_flight = None

    def _ends_step(self, trainer: _Trainer) -> bool:
        """One that updates its parameters comes before one that only gives a gradient, which may
        belong to an adversarial attack or to an evaluation."""
        leader = self._leader.current
        if isinstance(leader, _Trainer) and leader is not trainer:
            assert leader.layout
            assert trainer.layout
            if leader.layout.updates and not trainer.layout.updates:
                return False
            if trainer.layout.updates and not leader.layout.updates:
                self._leader.current = None
                if len(leader.derivative.shapes) == 1:  # a gradient with respect to the data
                    self._unread.clear()
                    loop.restart()
        return self._leader.ends_step(trainer)

    def _mean(self, array: Any) -> float:
        if not array.is_fully_addressable:
            array = array.addressable_data(0)
        with self.module.transfer_guard_device_to_host("allow"):
            values = sys.modules["numpy"].asarray(array)
        return float(values.astype(float).mean() if values.ndim else values)


class _Thread(threading.local):
    # The derivatives taken so far in the innermost watched call, if one is in progress.
    derivatives: list[Derivative] | None = None


_jax = _Jax()
_thread = _Thread()
# The trainer of a function that was traced, lowered or compiled ahead of time.
_stages: weakref.WeakKeyDictionary[Any, _Trainer] = weakref.WeakKeyDictionary()


def process_rank() -> int | None:
    jax = sys.modules["jax"]
    return jax.process_index() if jax.process_count() > 1 else None


def _is_watching() -> bool:
    return loop.is_on and (loop.framework is None or loop.framework is _jax)


class _Watch:
    """Runs one transformed function, and learns which of its variants train. A variant is a choice
    of static arguments, one of which may tell training from evaluation."""

    def __init__(self, function: Any, options: dict[str, Any], is_gradient: bool = False) -> None:
        self._function = function
        self._options = options
        self._is_gradient = is_gradient
        self._static: tuple[set[int], set[str]] | None = None
        self._variants: dict[int, _Trainer] = {}
        if not is_gradient:
            with contextlib.suppress(Exception):  # not everything callable can be a weak key
                self._variants = _jax.variants.setdefault(function, {})

    def run(self, real: Any, arguments: Any, keywords: Any, stage: Any = None) -> Any:
        """Call `real`, or `stage`, a method of it that traces or lowers it ahead of time."""
        call = stage or real
        if not _is_watching():
            return call(*arguments, **keywords)
        outer = _thread.derivatives
        derivatives = _thread.derivatives = []
        try:
            outputs = call(*arguments, **keywords)
        finally:
            _thread.derivatives = outer
        if derivatives or self._variants or self._is_gradient:
            self._ran(real, (arguments, keywords), outputs, derivatives, stage)
        return outputs

    @guarded
    def _ran(
        self, real: Any, inputs: Any, outputs: Any, derivatives: list[Derivative], stage: Any
    ) -> None:
        # The rule for a custom gradient runs at the top level too, inside an eager gradient.
        is_top_level = _jax.is_top_level() and _thread.derivatives is None
        if self._is_gradient:
            derivatives = [Derivative.of(inputs[0], outputs, self._options, is_top_level)]
            trainer: _Trainer | None = self._trainer(derivatives[0], True) if is_top_level else None
        elif derivatives:
            derivative = functools.reduce(operator.or_, derivatives)
            trainer = self._variants[self._variant(*inputs)] = self._trainer(derivative)
            if is_top_level and trainer.layout is None:
                trainer.derivative = derivative.within(real, inputs)
        else:
            trainer = self._variants.get(self._variant(*inputs))
        if trainer and stage:
            _stages[outputs] = trainer
        elif trainer and is_top_level:
            _jax.called(trainer, inputs, outputs)
        elif _thread.derivatives is not None:
            _thread.derivatives += [trainer.derivative] if trainer else derivatives

    def _trainer(self, derivative: Derivative, is_placed: bool = False) -> _Trainer:
        """Known by its code, since a loop may well make the function anew at each step."""
        function = inspect.unwrap(self._function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        code = getattr(function, "__code__", type(function))
        key = (code, getattr(self._function, "__name__", ""), self._is_gradient, derivative.shapes)
        if key not in _jax.trainers:
            _jax.trainers[key] = _Trainer(derivative if is_placed else derivative.unplaced())
        return _jax.trainers[key]

    def _variant(self, arguments: Any, keywords: Any) -> int:
        if self._static is None:
            self._static = _static_arguments(self._function, self._options)
        numbers, names = self._static
        if not (numbers or names):
            return 0
        count = len(arguments)
        values = [arguments[number] for number in numbers if -count <= number < count]
        values += [keywords[name] for name in names if name in keywords]
        try:
            return hash(tuple(values))
        except TypeError:  # under `jax.disable_jit`, or where only its name was made static
            return 0


def _static_arguments(function: Any, options: dict[str, Any]) -> tuple[set[int], set[str]]:
    """As `jax.jit` infers them: given only numbers or only names, the signature gives the rest."""
    numbers = options.get("static_argnums", options.get("static_broadcasted_argnums"))
    names = options.get("static_argnames")
    is_inferred = (numbers is None) != (
        names is None
    ) and "static_broadcasted_argnums" not in options
    numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
    names = {names} if isinstance(names, str) else set(names or ())
    if is_inferred:
        with contextlib.suppress(TypeError, ValueError):
            for number, parameter in enumerate(inspect.signature(function).parameters.values()):
                is_static = number in numbers or parameter.name in names
                if is_static and parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                    numbers.add(number)
                    names.add(parameter.name)
    return numbers, names


class _Watched:
    """Stands in for a transformed function, in all but `type`."""

    __slots__ = ("__weakref__", "_real", "_watch")

    def __init__(self, real: Any, watch: _Watch) -> None:
        object.__setattr__(self, "_real", real)
        object.__setattr__(self, "_watch", watch)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        real, watch = _parts(self)
        return watch.run(real, arguments, keywords)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__get__", "__reduce_ex__", "__deepcopy__"):
            return object.__getattribute__(self, name)
        real, watch = _parts(self)
        attribute = getattr(real, name)
        if name not in ("lower", "trace"):
            return attribute

        @functools.wraps(attribute)
        def stage(*arguments: Any, **keywords: Any) -> Any:
            return watch.run(real, arguments, keywords, attribute)

        return stage

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_parts(self)[0], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_parts(self)[0], name)

    def __dir__(self) -> list[str]:
        return dir(_parts(self)[0])

    def __repr__(self) -> str:
        return repr(_parts(self)[0])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the real function, and so loads without trainpace."""
        return operator.getitem, (_parts(self)[:1], 0)

    def __deepcopy__(self, memo: Any) -> _Watched:
        real, watch = _parts(self)
        copied = sys.modules["copy"].deepcopy(real, memo)
        return self if copied is real else type(self)(copied, watch)


class _WatchedJit(_Watched):
    __slots__ = ()
    # From Python 3.12, `isinstance(f, jax.stages.Wrapped)` looks for them on the class.
    lower = trace = NotImplemented


def _parts(watched: _Watched) -> tuple[Any, _Watch]:
    return object.__getattribute__(watched, "_real"), object.__getattribute__(watched, "_watch")


def _is_left_alone() -> bool:
    """For the caller of a transformation: JAX's own functions train nothing, and Keras reports its
    steps itself."""
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.startswith(("jax.", "keras.")) or not _is_watching()


def _watching_jit(jit: Callable[..., Any]) -> Callable[..., Any]:
    def watching(*arguments: Any, **options: Any) -> Any:
        real = jit(*arguments, **options)
        if _is_left_alone():
            return real
        function = arguments[0] if arguments else options.get("fun")
        if function is None:  # as in `@jax.jit(static_argnums=0)`
            return functools.partial(watching, **options)
        return _WatchedJit(real, _Watch(function, options))

    return watching


def _watching_gradient(transform: Callable[..., Any], has_value: bool) -> Callable[..., Any]:
    def watching(*arguments: Any, **keywords: Any) -> Any:
        real = transform(*arguments, **keywords)
        if _is_left_alone():
            return real
        options = dict(zip(("fun", "argnums", "has_aux"), arguments), **keywords)
        options["has_value"] = has_value
        return _Watched(real, _Watch(options["fun"], options, is_gradient=True))

    return watching


def _watching_vjp(vjp: Callable[..., Any]) -> Callable[..., Any]:
    def watching(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) < 2 or _is_left_alone():
            return vjp(*arguments, **keywords)
        function, *primals = arguments
        options = {"argnums": range(len(primals)), "has_value": True}
        watch = _Watch(function, options, is_gradient=True)
        return watch.run(functools.partial(vjp, function), primals, keywords)

    return watching


def _watching_loop(loop_over: Callable[..., Any], body_at: int) -> Callable[..., Any]:
    """For a `scan` or the like, which compiles its body even outside a jitted function."""

    def watching(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) <= body_at or _is_left_alone():
            return loop_over(*arguments, **keywords)
        return _Watch(arguments[body_at], {}).run(loop_over, arguments, keywords)

    return watching


def _passing_on_trainer(lower_or_compile: Callable[..., Any]) -> Callable[..., Any]:
    @guarded
    def pass_on(stage: Any, following: Any) -> None:
        if stage in _stages:
            _stages[following] = _stages[stage]

    @functools.wraps(lower_or_compile)
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        following = lower_or_compile(self, *arguments, **keywords)
        pass_on(self, following)
        return following

    return method


def _watching_compiled(call: Callable[..., Any]) -> Callable[..., Any]:
    @guarded
    def ran(compiled: Any, inputs: Any, outputs: Any) -> None:
        if compiled in _stages and _is_watching():
            _jax.called(_stages[compiled], inputs, outputs)

    @functools.wraps(call)
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        outputs = call(self, *arguments, **keywords)
        ran(self, (arguments, keywords), outputs)
        return outputs

    return method


def _replace(module: Any, name: str, watching: Callable[..., Any], *more: Any) -> None:
    original = getattr(module, name)
    replacement = functools.wraps(original)(watching(original, *more))
    replacement.__module__ = module.__name__  # where pickle looks for it
    setattr(module, name, replacement)


@guarded
def _on_duration(event: str, seconds: float, **_: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        loop.note_compilation()
        if loop.profiler:
            from .profiler import compilations

            compilations.note("jax", seconds)


def patch(jax: Any) -> None:
    _jax.module = jax
    jax.monitoring.register_event_duration_secs_listener(_on_duration)
    _jax.is_top_level = sys.modules["jax._src.core"].trace_state_clean
    _replace(jax, "jit", _watching_jit)
    _replace(jax, "pmap", _watching_jit)
    _replace(jax, "grad", _watching_gradient, False)
    _replace(jax, "value_and_grad", _watching_gradient, True)
    _replace(jax, "vjp", _watching_vjp)
    _replace(jax.lax, "scan", _watching_loop, 0)
    _replace(jax.lax, "fori_loop", _watching_loop, 2)
    stages = jax.stages
    if hasattr(stages, "Traced"):
        stages.Traced.lower = _passing_on_trainer(stages.Traced.lower)
    stages.Lowered.compile = _passing_on_trainer(stages.Lowered.compile)
    stages.Compiled.__call__ = _watching_compiled(stages.Compiled.__call__)


def patch_pjit(module: Any) -> None:
    _replace(module, "pjit", _watching_jit)

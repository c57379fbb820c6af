"""What a dispatch mode sees of a step: its operators, arithmetic, waits for the device, collectives
and allocations, each by the line that asked for it."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterator

from . import frames
from .allocations import MIB, ON_DEVICE, ON_HOST, HeldMemory
from .frames import Amounts, Place
from .profiler import Instrument

_COUNTS = ("operators", "flops", "host_syncs", "collectives", "allocated")
_NO_WORK = ("profiler::", "prim::", "aten::detach", "aten::lift_fresh")
_COLLECTIVES = ("c10d::", "_c10d_functional::")
# The host needs their result, or the shape of it, before it can go on.
_SYNCS = {
    f"aten::{name}"
    for name in (
        *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
        *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
    )
}
# On a CPU these methods call no operator.
_READS = ("tolist", "cpu", "numpy")
# Batches are made on the host, and an optimizer keeps its counts of steps there.
_LOADING, _OPTIMIZING = "torch/utils/data/", "torch/optim/"


def _dispatch_mode(torch: Any, observe: Callable[[Any, Any, Any, Any], None]) -> Any:
    """It calls each operator, and then `observe` with that, its arguments and its result."""
    base = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    def dispatch(
        _: Any, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = operator(*arguments, **(keywords or {}))
        if isinstance(operator, torch._ops.OpOverload):
            observe(operator, arguments, keywords or {}, result)
        return result

    members = {
        "__torch_dispatch__": dispatch,
        "supports_higher_order_operators": True,
        "_should_skip_dynamo": classmethod(lambda _: False),  # or it would import Dynamo
    }
    return type("Observer", (base,), members)()


def _tensors(torch: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors(torch, item)
    elif isinstance(value, torch.Tensor):
        yield value


def _new_storages(torch: Any, operator: Any, arguments: Any, result: Any) -> list[Any]:
    if operator.is_view or operator._schema.is_mutable:
        return []

    def storages(value: Any) -> dict[int, Any]:
        tensors = (
            t for t in _tensors(torch, value) if type(t) in (torch.Tensor, torch.nn.Parameter)
        )
        plain = (t for t in tensors if t.layout == torch.strided and not t.is_meta)
        return {each._cdata: each for each in (tensor.untyped_storage() for tensor in plain)}

    given = storages(arguments)
    return [storage for key, storage in storages(result).items() if key not in given]


class Counts(Instrument):
    """Compiled code runs eagerly meanwhile, so that it is neither traced again nor opaque."""

    def __init__(self, torch: Any, framework: Any) -> None:
        self._torch, self._framework = torch, framework
        self._formulas = dict(importlib.import_module("torch.utils.flop_counter").flop_registry)
        aten = torch.ops.aten
        for way in ("", "_backward"):  # the same arithmetic as a GPU's, for which it has formulas
            on_cpu = getattr(aten, f"_scaled_dot_product_flash_attention_for_cpu{way}", None)
            formula = self._formulas.get(getattr(aten, f"_scaled_dot_product_flash_attention{way}"))
            if on_cpu and formula:
                self._formulas.setdefault(on_cpu, formula)
        self._stack = contextlib.ExitStack()
        self._amounts: Amounts = {}
        self._forward_lines: dict[int, tuple[Place, ...]] = {}  # by the number of autograd's node
        self._just_read: Any = None  # as by `.cpu()`, after which a second read waits for nothing
        self._fault: Exception | None = None

    def start(self) -> None:
        torch = self._torch
        if torch._C._len_torch_dispatch_stack():
            raise RuntimeError("the script's steps run in a dispatch mode of its own")
        self._amounts = {name: collections.defaultdict(float) for name in _COUNTS}
        self._forward_lines = {}
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name in _READS:
                stack.enter_context(self._watching(name))
            stack.enter_context(_dispatch_mode(torch, self._observe))
            self._stack = stack.pop_all()

    def stop(self) -> Amounts:
        self._stack.close()
        if self._fault:
            raise self._fault
        return self._amounts if self._amounts["operators"] else {}

    @contextlib.contextmanager
    def _watching(self, name: str) -> Iterator[None]:
        tensor_class = self._torch.Tensor
        method, is_own = getattr(tensor_class, name), name in vars(tensor_class)

        @functools.wraps(method)
        def read(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            if tensor.is_cpu:
                self._count_sync(tensor, f"Tensor.{name}", sys._getframe(1))
                self._just_read = tensor.data_ptr() if name == "cpu" else None
            return method(tensor, *arguments, **keywords)

        setattr(tensor_class, name, read)
        try:
            yield
        finally:
            setattr(tensor_class, name, method) if is_own else delattr(tensor_class, name)

    def _observe(self, operator: Any, arguments: Any, keywords: Any, result: Any) -> None:
        try:
            self._count(operator, arguments, keywords, result, sys._getframe(2))
        except Exception as error:  # it must not reach the script
            self._fault = error

    def _count(
        self, operator: Any, arguments: Any, keywords: Any, result: Any, frame: FrameType
    ) -> None:
        torch, name = self._torch, operator._schema.name
        if name.startswith(_NO_WORK) or _is_for_hooks(frame):
            return
        site = self._line(frame), name
        self._amounts["operators"][site] += 1
        if name.startswith(_COLLECTIVES) and "wait" not in name:
            self._amounts["collectives"][site] += 1
        formula = self._formulas.get(operator._overloadpacket)
        if formula:
            self._amounts["flops"][site] += formula(*arguments, **keywords, out_val=result)
        size = sum(each.nbytes() for each in _new_storages(torch, operator, arguments, result))
        if size:
            self._amounts["allocated"][site] += size / MIB
        waited_for = self._waited_for(name, arguments, keywords, result)
        if waited_for is not None:
            self._count_sync(waited_for, name, frame)
        if name not in ("aten::alias", "aten::view"):
            self._just_read = None

    def _line(self, frame: FrameType) -> tuple[Place, ...]:
        """In the backward pass, that of the forward pass whose gradient is being taken."""
        node = self._torch._C._current_autograd_node()
        if node is not None:
            return self._forward_lines.get(node._sequence_nr()) or frames.caller(frame, "torch")
        line = frames.caller(frame, "torch")
        self._forward_lines.setdefault(self._torch._C._autograd._get_sequence_nr() - 1, line)
        return line

    def _waited_for(self, name: str, arguments: Any, keywords: Any, result: Any) -> Any:
        """The tensor whose values the host needs, if the operator needs any."""
        if name in _SYNCS:
            return arguments[0]
        if name == "aten::index":  # by a mask, which decides the result's shape
            indices = _tensors(self._torch, arguments[1])
            return next((index for index in indices if index.dtype == self._torch.bool), None)
        if name in ("aten::_to_copy", "aten::copy_") and not keywords.get("non_blocking"):
            source = arguments[0] if name == "aten::_to_copy" else arguments[1]
            is_download = result.is_cpu and not getattr(source, "is_cpu", True)
            return source if is_download and not any(arguments[2:]) else None
        return None

    def _count_sync(self, tensor: Any, name: str, frame: FrameType) -> None:
        """A job on a CPU is counted as if its tensors were on a GPU."""
        if tensor.is_cpu and (
            self._framework.is_asynchronous()
            or tensor.data_ptr() == self._just_read
            or _is_for_hooks(frame)
            or _stays_on_host(frame)
        ):
            return
        name = "Tensor.item" if name == "aten::_local_scalar_dense" else name
        self._amounts["host_syncs"][frames.caller(frame, "torch"), name] += 1


def _is_for_hooks(frame: FrameType) -> bool:
    """Whether the hooks called it, and not one of their wrappers on the script's behalf."""
    return frames.is_ours(frame.f_code.co_filename) and not frame.f_code.co_filename.startswith("<")


def _stays_on_host(frame: FrameType | None) -> bool:
    file = frames.locate(frame.f_code.co_filename)[0] if frame else ""
    if file.startswith(_OPTIMIZING) and not file.endswith("lbfgs.py"):
        return True
    while frame and not frames.locate(frame.f_code.co_filename)[0].startswith(_LOADING):
        frame = frame.f_back
    return frame is not None


def trace_tensors(torch: Any, memory: HeldMemory) -> None:
    """From now on, tell `memory` of each tensor's allocation and of its end."""

    def observe(operator: Any, arguments: Any, keywords: Any, result: Any) -> None:
        with contextlib.suppress(Exception):  # a tensor of an unusual kind goes unseen
            for storage in _new_storages(torch, operator, arguments, result):
                stack = frames.own_and_library(frames.places(sys._getframe()), "torch")
                site = stack, ON_HOST if storage.device.type == "cpu" else ON_DEVICE
                memory.add(site, storage.nbytes())
                weakref.finalize(storage, memory.add, site, -storage.nbytes()).atexit = False

    _dispatch_mode(torch, observe).__enter__()

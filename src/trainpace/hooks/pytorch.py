"""Steps of PyTorch and all that is built on it: what is wrapped, and what each call means.

Optimizers are wrapped from the outside. PyTorch's own step hooks would not do, because Dynamo
compiles them away with the rest of a step.
"""

from __future__ import annotations

import threading
import weakref
from time import perf_counter
from typing import Any, Tuple

from .loop import Framework, loop
from .pytorch_batches import Batches
from .pytorch_inputs import Inputs
from .pytorch_iterations import Iterations, parameters
from .pytorch_losses import Losses
from .pytorch_wrapping import Wrapper

_Arguments = Tuple[Any, ...]  # of the wrapped call, without its keywords


class _Thread(threading.local):
    depth = 0  # of optimizers' steps within one another


class PyTorch(Framework):
    """Each `_before` method gives a token, and unless that is None, its `_after` gets it."""

    name = "pytorch"
    precedence = 1

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._wrapper = Wrapper(torch)
        self._iterations = Iterations()
        self._losses = Losses(torch)
        self._batches = Batches(torch)
        self._inputs = Inputs(torch, self._wrapper)
        self._thread = _Thread()
        self._trainer: threading.Thread | None = None
        self._optimizer_classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._is_real: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._has_stepped_in_backward = False
        self._devices: set[tuple[str, int | None]] = set()  # in use, but for the CPU

    def install(self) -> None:
        torch, wrap = self._torch, self._wrapper.wrap
        wrap(torch.optim.Optimizer, "_patch_step_function", _first, self._after_new_optimizer)
        if hasattr(torch.autograd, "_engine_run_backward"):  # which autograd.grad calls too
            wrap(torch.autograd, "_engine_run_backward", self._before_engine, self._after_backward)
            torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward
        else:
            wrap(torch.autograd, "backward", self._before_backward, self._after_backward)
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        wrap(scaler, "__init__", _first, self._after_new_scaler)
        wrap(scaler, "_maybe_opt_step", self._before_scaled_step, self._after_step)
        loading = torch.utils.data.dataloader
        wrap(loading.DataLoader, "__iter__", self._before_iter, self._after_iter)
        wrap(loading._BaseDataLoaderIter, "__next__", self._before_next, self._after_next)
        wrap(loading._BaseDataLoaderIter, "_next_index", self._before_index, self._after_index)

    def is_asynchronous(self) -> bool:
        return bool(self._devices)

    def wait_for_device(self) -> None:
        for kind, index in self._devices:
            if kind in ("cuda", "xpu"):
                getattr(self._torch, kind).synchronize(index)
            elif kind == "mps":
                self._torch.mps.synchronize()

    def take_losses(self, has_waited: bool) -> list[tuple[int, float]]:
        return self._losses.take(has_waited)

    def rank(self) -> int | None:
        distributed = self._torch.distributed
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return distributed.get_rank() if is_distributed else None

    def _is_training_here(self) -> bool:
        """Whether what this thread does now can be part of a step that is ours to report."""
        holder = loop.framework
        if holder is not None and holder.precedence > self.precedence:
            return False
        trainer = self._trainer
        if trainer is not threading.current_thread():
            if trainer is not None and trainer.is_alive():
                return False
            if self._torch.utils.data.get_worker_info() is not None:
                loop.switch_off()
                return False
        cuda = self._torch.cuda
        return not (cuda.is_initialized() and cuda.is_current_stream_capturing())

    def _is_in_backward(self) -> bool:
        """It holds on autograd's own threads too, where a GPU's backward pass runs."""
        return bool(self._torch._C._current_graph_task_id() != -1)

    def _after_new_optimizer(self, optimizer: Any, _: Any) -> None:
        self._optimizer_classes.add(type(optimizer))
        self._wrap_step(type(optimizer))

    def _wrap_step(self, optimizer_class: type) -> None:
        self._wrapper.wrap(
            optimizer_class, "step", self._before_step, self._after_step, leaves_note=True
        )

    def _before_step(self, arguments: _Arguments, keywords: Any) -> Any:
        if self._is_in_backward():
            self._has_stepped_in_backward = True
            return None
        if not arguments or not self._is_training_here():
            return None
        if not self._thread.depth:
            self._catch_up()
        self._thread.depth += 1
        return arguments[0], self._losses.count()

    def _before_scaled_step(self, arguments: _Arguments, keywords: Any) -> Any:
        """After an overflow the optimizer's step is not called, and yet the script counts one."""
        return self._before_step(arguments[1:], keywords)

    def _after_step(self, token: Any, result: Any) -> None:
        optimizer, losses_before = token
        self._thread.depth -= 1
        if isinstance(optimizer, self._torch.optim.LBFGS):  # the rest are those of its search
            self._losses.keep_first(losses_before + 1)
        if not self._thread.depth and not isinstance(result, BaseException):
            self._update(optimizer)

    def _catch_up(self) -> None:
        """Count a step that Dynamo compiled whole, which could only leave a note."""
        optimizer = self._wrapper.take_note()
        if optimizer is not None:
            self._update(optimizer)

    def _before_engine(self, arguments: _Arguments, keywords: Any) -> Any:
        is_backward = keywords.get("accumulate_grad", True)
        return self._before_backward(arguments if is_backward else (), {})

    def _before_backward(self, arguments: _Arguments, keywords: Any) -> Any:
        if self._is_in_backward() or not self._is_training_here():
            return None
        if not self._thread.depth:
            self._catch_up()
        if not loop.step:  # the first torch.compile of PyTorch 2.0 and 2.1 unwraps every step
            for optimizer_class in list(self._optimizer_classes):
                self._wrap_step(optimizer_class)
        self._iterations.backwards += 1
        self._batches.feed()
        roots = arguments[0] if arguments else ()
        with self._torch._C.DisableTorchFunction():
            for root in roots if isinstance(roots, (tuple, list)) else (roots,):
                if isinstance(root, self._torch.Tensor):
                    self._losses.add(root)
                    self._inputs.trace_back(root)
        return True

    def _after_backward(self, _: Any, result: Any) -> None:
        has_stepped, self._has_stepped_in_backward = self._has_stepped_in_backward, False
        if has_stepped and not self._thread.depth and not isinstance(result, BaseException):
            self._update(self)  # which stands for the optimizers of all the parameters

    def _after_new_scaler(self, scaler: Any, _: Any) -> None:
        self._losses.scalers.add(scaler)
        self._wrapper.wrap(type(scaler), "scale", self._before_scale, self._after_scale)

    def _before_scale(self, arguments: _Arguments, keywords: Any) -> Any:
        if not self._is_training_here():
            return None
        return arguments[1] if len(arguments) > 1 else keywords.get("outputs")

    def _after_scale(self, unscaled: Any, scaled: Any) -> None:
        with self._torch._C.DisableTorchFunction():
            self._losses.note_scaling(unscaled, scaled)

    def _before_iter(self, arguments: _Arguments, keywords: Any) -> Any:
        if not self._is_training_here():
            return None
        self._batches.forget(getattr(arguments[0], "_iterator", None))  # of persistent workers
        return perf_counter()

    def _after_iter(self, began: float, iterator: Any) -> None:
        if isinstance(iterator, self._torch.utils.data.dataloader._BaseDataLoaderIter):
            self._batches.start(iterator, perf_counter() - began)

    def _before_index(self, arguments: _Arguments, keywords: Any) -> Any:
        return arguments[0] if self._is_training_here() else None

    def _after_index(self, iterator: Any, indices: Any) -> None:
        if not isinstance(indices, BaseException):
            self._batches.order(iterator, indices)

    def _before_next(self, arguments: _Arguments, keywords: Any) -> Any:
        if not self._is_training_here():
            return None
        if not self._thread.depth:
            self._catch_up()
        return arguments[0], self._batches.enter(), perf_counter()

    def _after_next(self, token: Any, batch: Any) -> None:
        iterator, is_outermost, began = token
        if is_outermost:
            is_foreign = loop.framework not in (None, self)
            self._batches.leave(iterator, batch, perf_counter() - began, is_foreign)

    def _update(self, optimizer: Any) -> None:
        """An optimizer has taken its step, which may be the end of one of the script's."""
        with self._torch._C.DisableTorchFunction():
            if optimizer not in self._is_real:
                self._is_real[optimizer] = self._examine(optimizer)
            if not (self._is_real[optimizer] and self._iterations.ends_step(optimizer)):
                return
            if not loop.claim(self):
                return
            if self._iterations.take_false_start(loop.step):
                self._losses.forget()
                loop.restart()
            self._trainer = threading.current_thread()
            self._end_step(loop.step + 1)

    def _end_step(self, step: int) -> None:
        samples, waited = self._batches.end_step()
        seen_by_modules = self._inputs.end_step(step, is_needed=not self._batches.has_loader)
        if samples or seen_by_modules:
            loop.add_samples(samples or seen_by_modules or 0)
        if waited is not None:
            loop.add_wait(waited)
        self._losses.end_step(step)
        self._devices |= self._losses.devices
        if step & (step - 1) == 0:  # asking is slow, so it is done at steps 1, 2, 4 and so on
            self._find_gpus()
        loop.end_step()

    def _examine(self, optimizer: Any) -> bool:
        """Note its devices, and say whether it trains anything: a dry run's tensors are empty."""
        tensors = parameters(optimizer)
        if tensors and all(t.is_meta or type(t).__name__ == "FakeTensor" for t in tensors):
            return False
        devices = {tensor.device for tensor in tensors}
        self._devices |= {(d.type, d.index) for d in devices if d.type not in ("cpu", "meta")}
        return True

    def _find_gpus(self) -> None:
        """Those that have held tensors. Waiting for any other would make a context on it."""
        for kind in ("cuda", "xpu"):
            gpus = getattr(self._torch, kind, None)
            if hasattr(gpus, "max_memory_allocated") and gpus and gpus.is_initialized():
                indices = range(gpus.device_count())
                self._devices |= {(kind, i) for i in indices if gpus.max_memory_allocated(i)}


def _first(arguments: _Arguments, keywords: Any) -> Any:
    return arguments[0]


def patch(torch: Any) -> None:
    """Before PyTorch 2.0 nothing is patched, and the log is the clock."""
    optimizer = getattr(getattr(torch, "optim", None), "Optimizer", None)
    if hasattr(optimizer, "_patch_step_function"):
        PyTorch(torch).install()

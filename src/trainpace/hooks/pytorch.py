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


class PyTorch(Framework):
    """Each `_before` method gives a token, and unless that is None, its `_after` gets it."""

    name = "pytorch"
    precedence = 1

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._wrapper = Wrapper(torch)
        self._note = self._wrapper.note
        self._devices: set[tuple[str, int | None]] = set()  # in use, but for the CPU
        self._iterations = Iterations(torch, self._meet)
        self._losses = Losses(torch, self._devices)
        self._batches = Batches(torch)
        self._inputs = Inputs(torch, self._wrapper)
        self._trainer: threading.Thread | None = None
        self._trainer_id: int | None = None
        self._depth = 0  # of optimizers' steps within one another
        self._is_drawing = self._is_in_backward = False
        # This is -1 outside a backward pass. A GPU's runs on threads of autograd's own.
        self._graph_task = torch._C._current_graph_task_id
        self._is_overridden = torch._C._has_torch_function_unary
        self._lbfgs = torch.optim.LBFGS
        self._optimizer_classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._has_stepped_in_backward = False
        self._captured: list[Any] = []  # optimizers whose step is in the CUDA graph being made
        self._graphs: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        torch, wrap = self._torch, self._wrapper.wrap
        wrap(torch.optim.Optimizer, "_patch_step_function", _first, self._after_new_optimizer)
        if hasattr(torch.autograd, "_engine_run_backward"):  # which autograd.grad calls too
            wrap(
                torch.autograd, "_engine_run_backward", self._before_backward, self._after_backward
            )
            torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward
        else:
            wrap(torch.autograd, "backward", self._before_backward, self._after_backward)
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        wrap(scaler, "__init__", _first, self._after_new_scaler)
        wrap(scaler, "_maybe_opt_step", self._before_scaled_step, self._after_step)
        wrap(torch.cuda.CUDAGraph, "capture_end", _first, self._after_capture)
        loading = torch.utils.data.dataloader
        wrap(loading.DataLoader, "__iter__", self._before_iter, self._after_iter)
        wrap(loading._BaseDataLoaderIter, "__next__", self._before_next, self._after_next)
        self._batches.count_indices(self._wrapper, loading._BaseDataLoaderIter)
        if loop.profiler:
            from . import pytorch_profiling

            pytorch_profiling.install(torch, self, self._wrapper, loop.profiler)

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

    def device_memory(self) -> float | None:
        gpus = [(kind, index) for kind, index in self._devices if kind in ("cuda", "xpu")]
        sizes = [getattr(self._torch, kind).memory_allocated(index) for kind, index in gpus]
        return sum(sizes) / 2**20 if sizes else None

    def rank(self) -> int | None:
        distributed = self._torch.distributed
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return distributed.get_rank() if is_distributed else None

    def _is_training_here(self) -> bool:
        """Whether what this thread does now can be part of a step that is ours to report."""
        holder = loop.framework
        if holder is self and threading.get_ident() == self._trainer_id:
            return not (self._devices and self._is_capturing())
        if holder is not None and holder.precedence > self.precedence:
            return False
        trainer = self._trainer
        if trainer is not threading.current_thread():
            if trainer is not None and trainer.is_alive():
                return False
            if self._torch.utils.data.get_worker_info() is not None:
                loop.switch_off()
                return False
        return not self._is_capturing()

    def _is_drawing_here(self) -> bool:
        """The loop does not wait while another thread draws batches ahead for it."""
        trainer_id = self._trainer_id or threading.main_thread().ident
        return trainer_id == threading.get_ident() and self._is_training_here()

    def _is_capturing(self) -> bool:
        cuda = self._torch.cuda
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())

    def _after_new_optimizer(self, optimizer: Any, _: Any) -> None:
        self._optimizer_classes.add(type(optimizer))
        self._wrap_step(type(optimizer))

    def _wrap_step(self, optimizer_class: type) -> None:
        self._wrapper.wrap(
            optimizer_class, "step", self._before_step, self._after_step, leaves_note=True
        )

    def _before_step(self, arguments: _Arguments, keywords: Any) -> Any:
        if self._is_in_backward and self._graph_task() != -1:
            self._has_stepped_in_backward = True
            return None
        if not arguments:
            return None
        if not self._is_training_here():
            if self._is_capturing():
                self._captured.append(arguments[0])
            return None
        if self._note.receiver is not None:
            self._catch_up()
        self._depth += 1
        return arguments[0]

    def _before_scaled_step(self, arguments: _Arguments, keywords: Any) -> Any:
        """After an overflow the optimizer's step is not called, and yet the script counts one."""
        return self._before_step(arguments[1:], keywords)

    def _after_step(self, optimizer: Any, result: Any) -> None:
        self._depth -= 1
        if isinstance(optimizer, self._lbfgs):  # the rest are those of its search
            self._losses.keep_first()
        if not self._depth and not isinstance(result, BaseException):
            self._update(optimizer)

    def _after_capture(self, graph: Any, _: Any) -> None:
        """A CUDA graph that holds an optimizer's step takes that step whenever it is replayed."""
        self._graphs[graph], self._captured = self._captured[:1], []
        if self._graphs[graph]:
            self._wrapper.wrap(type(graph), "replay", self._before_replay, self._after_step)

    def _before_replay(self, arguments: _Arguments, keywords: Any) -> Any:
        optimizers = self._graphs.get(arguments[0])
        if not optimizers:
            return None
        self._iterations.backwards += 1
        return self._before_step((optimizers[0],), keywords)

    def _catch_up(self) -> None:
        """Count a step that Dynamo compiled whole, which could only leave a note."""
        optimizer, self._note.receiver = self._note.receiver, None
        if not self._depth:
            self._update(optimizer)

    def _before_backward(self, arguments: _Arguments, keywords: Any) -> Any:
        if (self._is_in_backward and self._graph_task() != -1) or not self._is_training_here():
            return None
        if self._note.receiver is not None:
            self._catch_up()
        if not loop.step:  # the first torch.compile of PyTorch 2.0 and 2.1 unwraps every step
            for optimizer_class in list(self._optimizer_classes):
                self._wrap_step(optimizer_class)
        self._iterations.backwards += 1
        self._batches.feed()
        roots = arguments[0] if arguments and keywords.get("accumulate_grad", True) else ()
        for root in roots if isinstance(roots, (tuple, list)) else (roots,):
            if self._is_overridden(root):
                with self._torch._C.DisableTorchFunction():
                    self._add_root(root)
            else:
                self._add_root(root)
        self._is_in_backward = True
        return True

    def _add_root(self, root: Any) -> None:
        if isinstance(root, self._torch.Tensor):
            self._losses.add(root)
            if self._inputs.watcher:
                self._inputs.trace_back(root)

    def _after_backward(self, _: Any, result: Any) -> None:
        self._is_in_backward = False
        has_stepped, self._has_stepped_in_backward = self._has_stepped_in_backward, False
        if has_stepped and not self._depth and not isinstance(result, BaseException):
            self._update(self)  # which stands for the optimizers of all the parameters

    def _after_new_scaler(self, scaler: Any, _: Any) -> None:
        self._losses.note_scaler(scaler)
        self._wrapper.wrap(type(scaler), "scale", self._before_scale, self._after_scale)

    def _before_scale(self, arguments: _Arguments, keywords: Any) -> Any:
        if not self._is_training_here():
            return None
        return arguments[1] if len(arguments) > 1 else keywords.get("outputs")

    def _after_scale(self, unscaled: Any, scaled: Any) -> None:
        with self._torch._C.DisableTorchFunction():
            self._losses.note_scaling(unscaled, scaled)

    def _before_iter(self, arguments: _Arguments, keywords: Any) -> Any:
        if not self._is_drawing_here():
            return None
        self._batches.forget(getattr(arguments[0], "_iterator", None))  # of persistent workers
        return perf_counter()

    def _after_iter(self, began: float, iterator: Any) -> None:
        if isinstance(iterator, self._torch.utils.data.dataloader._BaseDataLoaderIter):
            self._batches.start(iterator, perf_counter() - began)

    def _before_next(self, arguments: _Arguments, keywords: Any) -> Any:
        if self._is_drawing or not self._is_drawing_here():  # a dataset may wrap another loader
            return None
        if self._note.receiver is not None:
            self._catch_up()
        self._is_drawing = True
        return arguments[0], perf_counter()

    def _after_next(self, token: Any, batch: Any) -> None:
        seconds = perf_counter() - token[1]
        self._is_drawing = False
        self._batches.draw(token[0], batch, seconds, loop.framework not in (None, self))

    def _update(self, optimizer: Any) -> None:
        """An optimizer has taken its step, which may be the end of one of the script's."""
        if not (self._iterations.ends_step(optimizer) and loop.claim(self)):
            return
        if self._iterations.miscounted:
            if self._iterations.miscounted == loop.step:
                self._losses.forget()
                loop.restart()
            self._iterations.miscounted = 0
        if self._trainer_id != threading.get_ident():
            self._trainer, self._trainer_id = threading.current_thread(), threading.get_ident()
        step = loop.step + 1
        samples, waited = self._batches.end_step()
        if self._inputs.watcher or not self._batches.has_loader:
            samples = self._inputs.end_step(step, not self._batches.has_loader) or samples
        if samples:
            loop.add_samples(samples)
        if waited is not None:
            loop.add_wait(waited)
        self._losses.end_step(step)
        if step & (step - 1) == 0:  # asking is slow, so it is done at steps 1, 2, 4 and so on
            self._find_gpus()
        loop.end_step()

    def _meet(self, optimizer: Any) -> None:
        devices = {tensor.device for tensor in parameters(optimizer)}
        self._devices |= {(d.type, d.index) for d in devices if d.type not in ("cpu", "meta")}
        self._inputs.doubt()

    def _find_gpus(self) -> None:
        """Those that have held tensors. Waiting for any other would make a context on it."""
        for kind in ("cuda", "xpu"):
            gpus = getattr(self._torch, kind, None)
            if gpus and hasattr(gpus, "max_memory_allocated") and gpus.is_initialized():
                indices = range(gpus.device_count())
                self._devices |= {(kind, i) for i in indices if gpus.max_memory_allocated(i)}


def _first(arguments: _Arguments, keywords: Any) -> Any:
    return arguments[0]


def patch(torch: Any) -> None:
    """Before PyTorch 2.0 nothing is patched, and the log is the clock."""
    optimizer = getattr(getattr(torch, "optim", None), "Optimizer", None)
    if hasattr(optimizer, "_patch_step_function"):
        PyTorch(torch).install()

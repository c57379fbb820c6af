"""Losses on an accelerator, with a stand-in for PyTorch that records each wait for the device."""

from collections import namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from trainpace.hooks import pytorch_losses

Device = namedtuple("Device", "type index")


class Accelerator:
    def __init__(self, kind):
        self.waits, self.is_idle, self.in_use = 0, False, set()
        accelerator = self

        class Tensor:
            grad_fn, is_cpu, device = None, False, Device(kind, 1)

            def __init__(self, value):
                self.value = value

            def numel(self):
                return 1

            def is_complex(self):
                return False

            def detach(self):
                return self

            def reshape(self, shape):
                return self

            def to(self, where, copy=False, non_blocking=False):
                accelerator.waits += where == "cpu" and not non_blocking
                return Tensor(self.value) if copy else self

            def tolist(self):
                assert accelerator.is_idle, "read before the copy has arrived"
                return self.value

        event = SimpleNamespace(record=lambda stream: None, query=lambda: self.is_idle)
        self.Tensor, self.float32 = Tensor, "float32"
        self.cuda = self.xpu = SimpleNamespace(Event=lambda: event, current_stream=lambda _: None)
        self._C = SimpleNamespace(
            _len_torch_dispatch_stack=lambda: 0, DisableTorchFunction=nullcontext
        )

    def stack(self, tensors):
        return self.Tensor([tensor.value for tensor in tensors])


def two_steps(kind):
    torch = Accelerator(kind)
    losses = pytorch_losses.Losses(torch, torch.in_use)
    for step, values in enumerate(([1.0, 2.0], [5.0]), 1):
        for value in values:
            losses.add(loss := torch.Tensor(value))
            loss.value = None  # the script changes it in place
        losses.end_step(step)
    return torch, losses


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_gpus_losses_come_once_they_have_arrived_and_with_no_wait(kind):
    torch, losses = two_steps(kind)
    assert losses.take(has_waited=False) == []
    torch.is_idle = True
    assert losses.take(has_waited=False) == [(1, 3.0), (2, 5.0)]
    assert (losses.take(has_waited=True), torch.waits) == ([], 0)
    assert torch.in_use == {(kind, 1)}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_all_are_due_once_the_device_is_idle(kind):
    torch, losses = two_steps(kind)
    assert (losses.take(has_waited=False), torch.waits) == ([], 0)
    torch.is_idle = True
    assert losses.take(has_waited=True) == [(1, 3.0), (2, 5.0)]


def test_a_lazy_device_is_not_made_to_run():
    torch, losses = two_steps("xla")
    assert (losses.take(has_waited=True), torch.waits) == ([], 0)

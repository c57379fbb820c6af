"""python hook_cost_job.py full|tiny STEPS: a PyTorch loop that prints its own timings as JSON.

A full step takes about 20 ms, and leaves the caches cold for the hook. It is measured twice: by the
time inside the hook's guarded functions, and with those switched on and off in pairs of blocks.
A step's time is that of the training thread on a processor, which other processes disturb the
least. Reading that clock is a system call, which with cold caches costs as much as a hook's
function, so the time inside those is on the wall clock.
"""

import functools
import importlib
import itertools
import json
import random
import statistics
import sys
from time import perf_counter, thread_time

STEP_SECONDS = 0.02
WARM_UP = 20  # steps
BLOCK = 3  # steps with the hook on or off; the first is dropped, as it follows the switch


class Stopwatch:
    """Adds up the time inside the outermost calls of the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def wrap(self, function):
        @functools.wraps(function)
        def timed(*arguments, **keywords):
            self._depth += 1
            began = perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self._depth -= 1
                self.seconds += 0.0 if self._depth else perf_counter() - began

        return timed


def training(is_tiny: bool, batch: int):
    """Gives a function that takes one step, with its data from a DataLoader, and times it."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)
    width = 4 if is_tiny else 512
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    count = 50 * batch
    data = torch.utils.data.TensorDataset(torch.randn(count, width), torch.randint(10, (count,)))
    batches = itertools.chain.from_iterable(
        itertools.repeat(torch.utils.data.DataLoader(data, batch))
    )

    def step() -> float:
        began = thread_time()
        inputs, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        return thread_time() - began

    for _ in range(WARM_UP):
        step()
    return step


def full(steps: int) -> dict:
    hooks = importlib.import_module("sitecustomize")._hooks
    core, wrapper = hooks("loop"), hooks("pytorch_wrapping").Wrapper
    stopwatch, make = Stopwatch(), wrapper.__init__

    def make_timed(self, torch):
        make(self, torch)
        self.aside = stopwatch.wrap(self.aside)

    wrapper.__init__ = make_timed

    importlib.import_module("torch")
    core.loop.is_on, batch = False, 128  # the hook sees none of the trial models
    for _ in range(2):
        step = training(False, batch)
        batch = max(round(batch * STEP_SECONDS / statistics.median(step() for _ in range(9))), 1)
    core.loop.is_on = True
    step = training(False, batch)

    figures = {"step": [], "inside": [], "on_off": []}
    for _ in range(steps):
        stopwatch.seconds = 0.0
        figures["step"].append(step())
        figures["inside"].append(stopwatch.seconds)
    if not any(figures["inside"]):
        sys.exit("The stopwatch saw no hook.")
    for _ in range(steps // (2 * BLOCK)):
        seconds = {}
        for is_on in random.sample([True, False], 2):
            core.loop.is_on = is_on
            seconds[is_on] = statistics.fmean([step() for _ in range(BLOCK)][1:])
        figures["on_off"].append(seconds[True] - seconds[False])
    core.loop.is_on = True
    return figures


def tiny(steps: int) -> dict:
    step = training(True, 1)
    return {"step": [step() for _ in range(steps)]}


if __name__ == "__main__":
    print(json.dumps({"full": full, "tiny": tiny}[sys.argv[1]](int(sys.argv[2]))))

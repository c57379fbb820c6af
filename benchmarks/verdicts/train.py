"""A PyTorch conv net with extra work of known size. It prints `step N loss X` and nothing else.

The extra is a share of the processor time that each step really took, so its size holds on a
machine of any speed, steadied or not.
"""

import argparse
import signal
import time
from pathlib import Path

import torch
from torch import nn

LOADER_SECONDS = 0.08  # for a batch: longer than a step, so that the loader sets the pace

parser = argparse.ArgumentParser()
parser.add_argument("--extra", type=float, default=0.0, help="0.03 for 3%%")
parser.add_argument(
    "--kind",
    default="compute",
    choices=["compute", "sleep", "stall", "busy-loader", "waiting-loader"],
)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--optimizer", action="store_true", help="use torch.optim, which hooks see")
parser.add_argument("--ranks", action="store_true", help="use DDP, with the extra on rank 1 alone")
asked = parser.parse_args()

torch.manual_seed(0)
torch.set_num_threads(asked.threads)
square, product = torch.randn(64, 64), torch.empty(64, 64)
images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
pauses = []
signal.signal(signal.SIGCONT, lambda *_: pauses.append(None))


def compute(seconds):
    """Gives the seconds that it really took, as `sleep` does, so that overshoot is paid back."""
    began = now = time.thread_time()
    while now - began < seconds:
        torch.mm(square, square, out=product)
        now = time.thread_time()
    return now - began


def queued():
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def sleep(seconds):
    """Waiting for a processor afterwards is no part of the sleep."""
    began, paused = time.perf_counter() - queued(), len(pauses)
    time.sleep(seconds)
    took = time.perf_counter() - queued() - began
    return took if len(pauses) == paused else seconds


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return asked.steps

    def __getitem__(self, index):
        (compute if asked.kind == "busy-loader" else time.sleep)(LOADER_SECONDS * (1 + asked.extra))
        return index


model = nn.Sequential(
    *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(64 * 8 * 8, 10)),
)
rank = 0
if asked.ranks:
    torch.distributed.init_process_group("gloo")
    model, rank = nn.parallel.DistributedDataParallel(model), torch.distributed.get_rank()
    asked.extra *= rank == 1
optimizer = torch.optim.SGD(model.parameters(), 1e-3) if asked.optimizer else None
batches = range(asked.steps)
if asked.kind.endswith("loader"):
    batches = torch.utils.data.DataLoader(Slow(), batch_size=None, num_workers=1)

owed = 0.0
for step, _ in enumerate(batches, 1):
    began = time.thread_time()
    loss = nn.functional.cross_entropy(model(images), labels)
    model.zero_grad()
    loss.backward()
    if optimizer:
        optimizer.step()
    else:
        with torch.no_grad():  # torch.optim would add half as much again to every start-up
            for weights in model.parameters():
                weights -= 1e-3 * weights.grad
    owed += asked.extra * (time.thread_time() - began)
    if owed > 0 and asked.kind == "compute":
        owed -= compute(owed)
    elif owed > 0 and (asked.kind == "sleep" or (asked.kind == "stall" and step % 10 == 0)):
        owed -= sleep(owed)
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
if asked.ranks:
    torch.distributed.destroy_process_group()

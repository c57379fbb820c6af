"""A training job on the GPU, or else on the CPU, that writes what it knows of itself to a file.

It prints nothing unless it is asked to.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import nn

from trainpace import probe

SKIP_EVERY = 10  # steps, under --way amp
WARM_UP = 5  # steps
BLOCKING_CYCLES = 4_000_000_000  # about two seconds of a GPU, far longer than queueing a step takes

parser = argparse.ArgumentParser()
parser.add_argument("--facts", type=Path)
parser.add_argument("--way", default="eager", choices=["eager", "amp", "compiled", "graph"])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--large", action="store_true", help="so that the device sets the pace")
parser.add_argument("--ballast", type=int, default=0, help="MiB to hold on the device")
parser.add_argument("--host-ms", type=float, default=0, help="of the host's own work in each step")
parser.add_argument("--item", action="store_true", help="read the loss in each step")
parser.add_argument("--print", action="store_true", help="print the loss in each step")
parser.add_argument("--probe", action="store_true", help="report each step to trainpace.probe")
parser.add_argument("--sort", action="store_true", help="sort the inputs in each step")
parser.add_argument("--leak", type=int, default=0, help="MiB to keep in each step")
parser.add_argument("--forbid-syncs", action="store_true")
asked = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device("cuda" if on_gpu else "cpu")
torch.manual_seed(0)
torch.set_num_threads(1)
width, batch = (2048, 4096) if on_gpu and asked.large else (256, 128)
layers = [part for _ in range(asked.layers) for part in (nn.Linear(width, width), nn.Tanh())]
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scaler = torch.amp.GradScaler(device.type, enabled=asked.way == "amp")
inputs, targets = (torch.randn(batch, width, device=device) for _ in range(2))
ballast = torch.ones(asked.ballast << 20, dtype=torch.uint8, device=device)
facts = {"device": torch.cuda.get_device_name() if on_gpu else None, "skipped": 0}
facts |= {"layers": asked.layers, "layer_flops": 2 * batch * width * width}


def plain_step():
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


def amp_step():
    optimizer.zero_grad()
    with torch.autocast(device.type):
        loss = nn.functional.mse_loss(model(inputs), targets)
    scaler.scale(loss).backward()
    if len(losses) % SKIP_EVERY == SKIP_EVERY // 2:
        model[0].weight.grad.fill_(float("inf"))
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    facts["skipped"] += scaler.get_scale() < scale
    return loss.detach()


def captured_step():
    """The whole step as one CUDA graph, after a warm-up on a side stream as PyTorch asks."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            plain_step()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = plain_step()

    def replay():
        graph.replay()
        return loss.clone()

    return replay


def wait_for_device():
    if on_gpu:
        torch.cuda.synchronize()


def forbid_syncs():
    """From here on a sync raises an error, which a read of a tensor is seen to do."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        inputs.sum().item()
    except RuntimeError:
        facts["syncs_raise"] = True


step = {"eager": plain_step, "amp": amp_step}.get(asked.way)
if asked.way == "compiled":
    step = torch.compile(plain_step, backend="inductor" if on_gpu else "aot_eager")
elif asked.way == "graph":
    step = captured_step()

losses, leaked = [], []
for number in range(1, asked.steps + 1):
    if number == WARM_UP + 1:
        wait_for_device()
        began = time.perf_counter()
        if asked.forbid_syncs:
            forbid_syncs()
    # The debug mode misses some ways to wait. None can be hidden behind a kernel that blocks.
    is_blocked = asked.forbid_syncs and number == asked.steps // 2
    if is_blocked:
        torch.cuda._sleep(BLOCKING_CYCLES)
        unblocked = torch.cuda.Event()
        unblocked.record()
    until = time.thread_time() + asked.host_ms / 1e3
    while time.thread_time() < until:
        pass
    losses.append(step())
    if is_blocked:
        facts["ran_ahead"] = not unblocked.query()
    if asked.sort:
        inputs.sort()
    if asked.leak:
        leaked.append(torch.ones(asked.leak << 20, dtype=torch.uint8, device=device))
    if asked.probe:
        probe.step()
    if asked.print:
        print(f"step {number} loss {losses[-1].item():.8f}")
    elif asked.item:
        losses[-1].item()

if asked.forbid_syncs:
    torch.cuda.set_sync_debug_mode("default")
wait_for_device()
facts["step_time"] = (time.perf_counter() - began) / (asked.steps - WARM_UP)
facts["losses"] = torch.stack(losses).tolist()
facts["reserved"] = torch.cuda.memory_reserved() / 2**20 if on_gpu else None
facts["allocated"] = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
if asked.way == "compiled":
    counters = torch._dynamo.utils.counters
    facts["graphs"] = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
if asked.facts:
    asked.facts.write_text(json.dumps(facts))

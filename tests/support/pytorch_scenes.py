"""Runs many small PyTorch scripts for the price of one import: each in a fork of one process."""

import json
import sys
import textwrap

from support.hooked import run_hooked

DIRECTOR = """
import atexit, contextlib, copy, json, os, sys, time, traceback, warnings
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

torch.set_num_threads(1)
SGD([nn.Parameter(torch.ones(1))], 0.1)  # the first one takes seconds to import Dynamo


def build(kind=SGD):
    model = nn.Linear(4, 1)
    return model, kind(model.parameters(), lr=0.01)


def loader(rows, size=4, **options):
    return DataLoader(torch.randn(rows, 4), size, **options)


def loss_of(model, x=None):
    return F.mse_loss(model(x := torch.randn(3, 4) if x is None else x), x[:, :1])


def train(model, optimizer, x=None):
    optimizer.zero_grad()
    loss = loss_of(model, x)
    loss.backward()
    optimizer.step()
    return loss


for number, (name, source) in enumerate(json.load(open("scenes.json")).items()):
    if not os.fork():
        os.environ["TRAINPACE_HOOK_RANK"] = str(number)
        torch.manual_seed(0)
        told = []
        with open(f"{name}.py", "w") as file:
            file.write(source)
        try:
            exec(compile(source, f"{name}.py", "exec"))
        except BaseException:
            told = traceback.format_exc()
        with open(f"{name}.json", "w") as file:
            json.dump(told, file)
        atexit._run_exitfuncs()
        os._exit(0)
    os.wait()
"""


def play(scenes, folder, python=sys.executable, **options):
    """For each scene, what its hooks sent or None, and the list `told` that it filled."""
    sources = {name: textwrap.dedent(source) for name, source in scenes.items()}
    (folder / "scenes.json").write_text(json.dumps(sources))
    _, processes = run_hooked(DIRECTOR, folder, (python,), **options)
    by_number = {sent.hello["launched"]: sent for sent in processes}
    assert len(by_number) == len(processes), "two processes of a scene reported"
    return {
        name: (by_number.get(number), json.loads((folder / f"{name}.json").read_text()))
        for number, name in enumerate(scenes)
    }


def outcome(played, name):
    sent, told = played[name]
    assert not isinstance(told, str), told
    assert not (sent and sent.faults), sent.faults
    return sent, told

"""Runs a script with its hooks on, and gives what they sent."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from dataclasses import dataclass, field
from pathlib import Path

import trainpace.execute.bootstrap

BOOTSTRAP = str(Path(trainpace.execute.bootstrap.__file__).parent)


@dataclass
class Sent:
    """The messages of one process, from its last restart on."""

    hello: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)  # each [at, seconds, samples, waited]
    losses: dict = field(default_factory=dict)
    compiled: list = field(default_factory=list)
    turn_ends: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    asynchronous: bool = False
    restarts: int = 0

    @property
    def samples(self):
        return [step[2] for step in self.steps]

    @property
    def waits(self):
        return [step[3] for step in self.steps]


def run_hooked(script, folder, command=(sys.executable,), turn=None, env=None):
    """Gives its output, and a `Sent` for each process. With `turn`, a turn is so many steps."""
    (folder / "train.py").write_text(script)
    processes, readers = [], []

    def read(connection, sent):
        with connection:
            for message in map(json.loads, connection.makefile("rb")):
                if message["is"] == "hello":
                    sent.hello = message
                elif message["is"] == "fault":
                    sent.faults.append(message["text"])
                elif message["is"] == "restart":
                    sent.steps, sent.losses, sent.restarts = [], {}, sent.restarts + 1
                else:
                    sent.steps += message["steps"]
                    sent.losses |= dict(message["losses"])
                    sent.compiled += message.get("compiled", [])
                    sent.asynchronous = message["asynchronous"]
                if "used" in message:
                    sent.turn_ends.append(len(sent.steps))
                    connection.sendall(b'{"until": %d}\n' % (len(sent.steps) + turn))

    with tempfile.TemporaryDirectory() as home, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{home}/socket")
        listener.listen()
        listener.settimeout(0.05)
        variables = {"PYTHONPATH": BOOTSTRAP, "TRAINPACE_HOOK_SOCKET": f"{home}/socket"}
        variables |= {"TRAINPACE_HOOK_TURNS": "1"} if turn else {}
        with (folder / "output").open("w") as output:
            job = subprocess.Popen(
                [*command, "train.py"],
                cwd=folder,
                env=os.environ | variables | (env or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        while True:
            has_ended = job.poll() is not None
            try:
                connection = listener.accept()[0]
            except TimeoutError:
                if has_ended:
                    break
                continue
            processes.append(Sent())
            readers.append(threading.Thread(target=read, args=(connection, processes[-1])))
            readers[-1].start()
    for reader in readers:
        reader.join()
    text = (folder / "output").read_text()
    assert job.returncode == 0, text
    return text, processes


# The hooks' own core under a framework that costs no import. `update(loss)` ends an update.
TOY = """
import os, sys, time
from trainpace.hooks.loop import Framework, guarded, loop

class Toy(Framework):
    name, losses = "toy", []
    def take_losses(self, has_waited):
        losses, self.losses = self.losses, []
        return losses

toy = Toy()

@guarded
def update(loss=1.0, samples=8):
    if loop.claim(toy):
        toy.losses.append((loop.step + 1, float(loss)))
        loop.add_samples(samples)
        loop.end_step()
"""


def toy(script):
    return TOY + textwrap.dedent(script)

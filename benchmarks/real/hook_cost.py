"""What the PyTorch hook adds to a step, with a socket that takes its messages and only counts them.

Two processes differ by more than the hook costs, so hook_cost_job.py measures within one. Only a
tiny step is timed in separate processes, where their luck is a few microseconds.
"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from installations import HERE, Version
from running import variables

_TINY_PAIRS = 4


def measure(version: Version, python: Path, steps: int) -> dict:
    """Each cost is a sample of seconds per step."""
    figures = _launch(version, python, "full", steps)
    figures["tiny"] = []
    for pair in range(_TINY_PAIRS):
        order = (True, False) if pair % 2 else (False, True)
        tiny = {
            is_hooked: _launch(version if is_hooked else None, python, "tiny", steps)["step"]
            for is_hooked in order
        }
        figures["tiny"].append(statistics.median(tiny[True]) - statistics.median(tiny[False]))
    return figures


def _launch(version: Version | None, python: Path, size: str, steps: int) -> dict:
    """With that version's hooks, or with none."""
    command, env = [python, HERE / "hook_cost_job.py", size, str(steps)], variables(python)
    if version is None:
        return json.loads(subprocess.check_output(command, env=env))
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as listener,
        ThreadPoolExecutor(1) as pool,
    ):
        env["PYTHONPATH"] = str(version.folder / "trainpace/execute/bootstrap")
        env["TRAINPACE_HOOK_SOCKET"] = path = f"{folder}/socket"
        listener.bind(path)
        listener.listen()
        received = pool.submit(_receive, listener)
        try:
            figures = json.loads(subprocess.check_output(command, env=env))
        finally:
            with socket.socket(socket.AF_UNIX) as caller:  # in case the hook never called
                caller.connect(path)
        messages = list(map(json.loads, received.result().splitlines()))
    if faults := [message["text"] for message in messages if message["is"] == "fault"]:
        sys.exit(f"the hook switched itself off: {faults[0]}")
    if (counted := sum(len(message.get("steps", ())) for message in messages)) < steps:
        sys.exit(f"the hook reported {counted} of {steps} steps or more, so its cost is not known")
    return figures


def _receive(listener: socket.socket) -> bytes:
    connection = listener.accept()[0]
    with connection, connection.makefile("rb") as stream:
        return stream.read()

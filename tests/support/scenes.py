"""Runs several training loops in one hooked process, since starting a framework takes longest."""

import json
import sys
from dataclasses import dataclass

from .hooked import run_hooked

# A scene returns what the test should know, such as its losses. Each chooses its leader anew.
PLAY = """
import json, sys

core = sys.modules.get("_trainpace_hooks.loop")
for name, scene in list(globals().items()):
    if name.startswith("scene_"):
        first = core and core.loop.step
        if core and core.loop.framework:
            core.loop.framework._leader.__init__()
        result = scene()
        print("SCENE", json.dumps([name[6:], first, core and core.loop.step, result]))
"""


@dataclass
class Scene:
    result: object
    steps: int
    losses: list  # None for a step without one
    samples: list
    waits: list


def play(script, folder, python=sys.executable, **options):
    """Runs each function named `scene_NAME`. Gives a `Scene` by NAME, and all that was sent."""
    output, (sent,) = run_hooked(script + PLAY, folder, (python,), **options)
    assert (sent.faults, sent.restarts) == ([], 0)
    scenes = {}
    for name, first, last, result in _lines(output):
        losses = [sent.losses.get(step + 1) for step in range(first, last)]
        samples, waits = sent.samples[first:last], sent.waits[first:last]
        scenes[name] = Scene(result, len(sent.steps[first:last]), losses, samples, waits)
    return scenes, sent


def play_unhooked(script, folder, python=sys.executable, env=None):
    """Gives what each scene returns."""
    env = (env or {}) | {"TRAINPACE_HOOK_SOCKET": ""}
    output, processes = run_hooked(script + PLAY, folder, (python,), env=env)
    assert not processes
    return {name: result for name, _, _, result in _lines(output)}


def _lines(output):
    return [json.loads(line[6:]) for line in output.splitlines() if line.startswith("SCENE ")]

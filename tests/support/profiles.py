"""Profiles made from a table of stacks, with seeded noise."""

import zlib

import numpy as np

from trainpace.explain.evidence import Evidence
from trainpace.model.profile import Frame, Profile, Site, Window

WINDOWS = 12


def site(text):
    """From 'main:loss = f(x) > lib.f:return x @ w # aten::mm'. A function with a dot is in that
    package, and any other in the user's script."""
    stack, _, operator = text.partition("# ")
    frames = []
    for part in filter(None, map(str.strip, stack.split(" > "))):
        name, _, code = part.partition(":")
        package, _, function = name.rpartition(".")
        file = f"{package.replace('.', '/')}.py" if package else "train.py"
        line = zlib.crc32(code.encode()) % 90 + 1
        frames.append(Frame(file, function, code, file, line, package.partition(".")[0]))
    return Site(tuple(frames), operator)


def profile(measures, seed=0, noise=0.03, luck=0.0, **more):
    """`measures` has a table of amounts for each measure, or for each pair of a measure and a rank.
    An amount is a number, or one for each window."""
    chance, amounts = np.random.default_rng(seed), {}
    for key, table in measures.items():
        key = key if isinstance(key, tuple) else (key, 0)
        is_time = key[0].endswith("time")
        amounts[key] = {number: {} for number in range(WINDOWS)}
        for text, amount in table.items():
            values = np.broadcast_to(amount, WINDOWS) * 1.0
            if is_time:
                values *= np.exp(chance.normal(0, luck) + chance.normal(0, noise, WINDOWS)) / 1000
            for number in np.flatnonzero(values):
                amounts[key][number][site(text)] = float(values[number])
    sites = (each for windows in amounts.values() for w in windows.values() for each in w)
    lines = {zlib.crc32(f.code.encode()) for each in sites for f in each.stack if not f.package}
    windows = [Window("stacks", number, number + 1) for number in range(WINDOWS)]
    return Profile(windows, amounts, own_lines=frozenset(lines), **more)


def evidence(base, head, extra=None, seed=0, luck=0.0, packages=({}, {})):
    """Times are in ms. With no `extra`, no change was shown."""
    old, new = (
        profile(side, 2 * seed + index, luck=luck, packages=packages[index])
        for index, side in enumerate((base, head))
    )
    return Evidence(old, new, 0.02, extra and extra / 1000, 0.04 if extra else 0.5)

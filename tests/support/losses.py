"""Verdicts on loss curves that are given. benchmarks/loss_guard.py shares it."""

import random
from dataclasses import replace

import numpy as np

from trainpace import Run
from trainpace.model.case import Case
from trainpace.model.round import Round
from trainpace.model.run import Series
from trainpace.stats.interval import FALSE_ALARM_RATE
from trainpace.stats.judge import Policy, judge
from trainpace.stats.samples import Pair


def curve(values, steps=None):
    values = np.array(values, float)
    steps = np.arange(1, len(values) + 1) if steps is None else np.array(steps)
    return Series("", "lower", steps, values, value=float(values[-1]))


def loss_result(base, head, past=(), paired=False):
    base, head, past = ([Run("a", "ok", {"loss": one}) for one in s] for s in (base, head, past))
    rounds = [Round.unpaired(base, head)]
    if paired:
        rounds = [
            Round((replace(old, side="base"), replace(new, side="head")))
            for old, new in zip(base, head, strict=True)
        ]
    pair = Pair(Case("a", ""), past=past)
    return judge(pair, rounds, Policy(FALSE_ALARM_RATE), explain=False)[0].result


def is_blamed(result):
    """Three paired rounds cannot confirm a worse loss, but it counts until more rounds decide."""
    return result.counts


def share_blamed(groups, shift, draws, paired=False, stored=0, fixed_seed=False):
    """Each draw takes distinct runs of one group, and raises the head's curves by `shift`."""
    chance, blamed = random.Random(0), []
    for group in groups:
        for _ in range(draws):
            drawn = np.array(chance.sample(group["curves"], 6 + stored))
            if fixed_seed:
                drawn = drawn[[0, 0, 0, 3, 3, 3]]
            drawn[3:6] += shift
            found = [curve(one, group["steps"]) for one in drawn]
            result = loss_result(found[:3], found[3:6], found[6:], paired)
            blamed.append(is_blamed(result))
    return float(np.mean(blamed))

"""Turns rewards into advantages."""

import math
from collections.abc import Sequence

MIN_SPREAD = 1e-6


def group_advantages(rewards: Sequence[float], clip: float = math.inf) -> list[float]:
    """The rewards of one task's answers, in standard deviations from their mean and within `±clip`.

    A group whose rewards are all alike teaches nothing, and gets zeros.
    """
    if not all(map(math.isfinite, rewards)):
        raise ValueError(f"rewards must be finite, not {list(rewards)}")
    if not rewards:
        return []
    mean = math.fsum(rewards) / len(rewards)
    spread = math.sqrt(math.fsum((reward - mean) ** 2 for reward in rewards) / len(rewards))
    if spread < MIN_SPREAD:
        return [0.0] * len(rewards)
    return [max(-clip, min(clip, (reward - mean) / spread)) for reward in rewards]


def discounted_returns(rewards: Sequence[float], discount: float) -> list[float]:
    """For each turn of an episode, its own reward plus the later ones, discounted."""
    returns = list(rewards)
    for turn in reversed(range(len(returns) - 1)):
        returns[turn] += discount * returns[turn + 1]
    return returns

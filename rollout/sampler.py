"""Plays episodes: prompts the engine, and reads its answers."""

from collections.abc import Sequence

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from hgemm.card import Card
from reward.records import Judge
from rollout.engine import Engine
from rollout.episodes import Episode, judge_episodes
from rollout.prompts import Prompter


class Sampler:
    """What one rollout replica holds."""

    engine: Engine
    prompter: Prompter
    config: RolloutConfig

    @classmethod
    def start(cls, base: str, policy: PolicyConfig, config: RolloutConfig, card: Card, *, device: str) -> "Sampler":
        """Starts the configured engine on `cpu` or `cuda`. `base` is what `create_policy` returned."""
        raise NotImplementedError

    def take_turn(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Adds a turn to each episode, with its candidate pending. Needs no judge, so judging can overlap it."""
        raise NotImplementedError


def run_episodes(episodes: Sequence[Episode], sampler: Sampler, judge: Judge) -> list[Episode]:
    """Plays the episodes to their limit of turns."""
    played = list(episodes)
    for _ in range(sampler.config.turns):
        played = judge_episodes(sampler.take_turn(played), judge)
    return played

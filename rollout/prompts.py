"""Turns an episode into the tokens that the policy reads."""

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from hgemm.card import Card


class Prompter:
    @classmethod
    def load(cls, base: str, policy: PolicyConfig, config: RolloutConfig, card: Card) -> "Prompter":
        """Loads the tokenizer of `base`, and no weights."""
        raise NotImplementedError

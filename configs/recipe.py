"""The stages that come before RL."""

from dataclasses import dataclass

from configs.bounds import require_not_negative, require_positive


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    dir: str | None = None
    """A folder from `gemmsmith corpus`, for pre-training and for references. The learner's nodes must see it."""


@dataclass(frozen=True, kw_only=True)
class PretrainConfig:
    steps: int = 0
    """Steps of continued pre-training on the corpus. 0 skips the stage."""
    batch: int = 64
    """Functions in a step. They are packed into sequences of `policy.context_tokens`."""
    references: int = 2
    """Retrieved pieces before each function, as far as they fit."""
    learning_rate: float | None = None
    """By default `learner.supervised_learning_rate`."""
    validation: int = 256
    """The most functions to validate on."""
    validate_every: int = 50

    def __post_init__(self) -> None:
        require_not_negative(self, "steps", "references")
        require_positive(self, "batch", "learning_rate", "validation", "validate_every")


@dataclass(frozen=True, kw_only=True)
class SelfTrainingConfig:
    steps: int = 0
    """Each samples and judges as many episodes as an RL step, and imitates the correct answers. 0 skips the stage."""

    def __post_init__(self) -> None:
        require_not_negative(self, "steps")

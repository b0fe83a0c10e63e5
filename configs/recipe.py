"""The stages that come before HGEMM RL."""

from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True, kw_only=True)
class GeneralConfig:
    steps: int = 0
    """Steps of RL on general kernels, with the groups, prompts and learner of `train`. 0 skips the stage."""
    families: tuple[str, ...] = ("linear_algebra", "convolution", "reduction", "elementwise", "attention")
    """Which of the catalogue's tasks are used."""
    dtype: Literal["fp16", "bf16", "fp32"] = "fp16"
    """Of the catalogue's tensors. A problem keeps its own types."""
    problems: str | None = None
    """A folder of KernelBench problems that join those tasks. They are Python, and are run."""
    test_problems: str | None = None
    """Another such folder, which is never trained on. The stage logs `fast_p` for it."""
    held_out: int = 64
    """How many tasks are kept from training, for `fast_p`."""
    limit: int | None = None
    """The most tasks to train on."""
    starters: int = 2
    """How many starter kernels are judged for each of the catalogue's tasks."""

    def __post_init__(self) -> None:
        require_not_negative(self, "steps", "held_out", "starters")
        require_positive(self, "limit")

"""The objectives, as pure functions. Every tensor has one entry for each trained token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from configs.learner import LearnerConfig

MAX_LOG_RATIO = 20.0  # Keeps exp() finite for a token that one side thought impossible.


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor
    figures: dict[str, Tensor]
    """What is logged beside the loss."""


def supervised_loss(trainer_logprobs: Tensor, entropy: Tensor) -> TokenLosses:
    return TokenLosses(-trainer_logprobs, {"entropy": entropy})


def grpo_loss(
    *,
    trainer_logprobs: Tensor,
    sampler_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantages: Tensor,
    entropy: Tensor,
    config: LearnerConfig,
) -> TokenLosses:
    """The clipped surrogate, plus the KL penalty, less the entropy bonus.

    The ratio is against the sampler, so the one clip covers stale weights, repeated epochs and engine numerics.
    """
    log_ratio = trainer_logprobs - sampler_logprobs
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    kl = torch.zeros_like(ratio) if reference_logprobs is None else kl_estimate(trainer_logprobs, reference_logprobs)
    loss = torch.maximum(plain, clipped) + config.kl_weight * kl - config.entropy_weight * entropy
    figures = {"entropy": entropy, "kl": kl, "clip_share": (clipped > plain).float(), "logprob_gap": log_ratio.abs()}
    return TokenLosses(loss, figures)


def kl_estimate(trainer_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(trainer || reference) from the sampled token alone, which is never negative."""
    log_ratio = (reference_logprobs - trainer_logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1

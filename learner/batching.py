"""Shares samples among ranks, and cuts each share into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from learner.samples import Sample

# What a rank with too few micro-batches runs instead: ZeRO hangs unless all ranks make the same passes.
_PADDING = Sample.from_answer([0], [0], sampler_logprobs=(0.0,))


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    """[samples, length], padded on the right, where causal attention never looks."""
    positions: Tensor
    """[trained]: where in the flattened inputs each trained token is predicted."""
    targets: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    temperatures: Tensor
    mask_rows: Tensor
    """[trained]: each token's row of `forbidden`."""
    forbidden: Tensor
    """[distinct masks, vocabulary]. Row 0 forbids nothing."""
    weight: float
    """1, or 0 for padding."""
    position_ids: Tensor | None = None
    """[samples, length], if any sample is packed. transformers keeps attention within each run that starts at 0."""


def plan_micro_batches(samples: Sequence[Sample], ranks: int, max_tokens: int) -> list[list[list[Sample]]]:
    """For each rank, equally many micro-batches of like-sized samples. An empty one stands for padding."""
    longest_first = sorted(samples, key=lambda sample: -len(sample.token_ids))
    plans: list[list[list[Sample]]] = []
    for rank in range(ranks):
        plan: list[list[Sample]] = []
        for sample in longest_first[rank::ranks]:
            if not plan or (len(plan[-1]) + 1) * len(plan[-1][0].token_ids) > max_tokens:
                plan.append([])
            plan[-1].append(sample)
        plans.append(plan)
    count = max(map(len, plans))
    return [plan + [[] for _ in range(count - len(plan))] for plan in plans]


def collate(samples: Sequence[Sample], vocab_size: int, device: torch.device) -> MicroBatch:
    weight, samples = (1.0, samples) if samples else (0.0, [_PADDING])
    length = max(len(sample.token_ids) for sample in samples) - 1  # Nothing is predicted from the last token.
    masks: dict[tuple[int, ...], int] = {}
    inputs: list[tuple[int, ...]] = []
    positions: list[int] = []
    targets: list[int] = []
    mask_rows: list[int] = []
    logprobs: list[float] = []
    advantages: list[float] = []
    temperatures: list[float] = []
    for row, sample in enumerate(samples):
        trained = sample.trained_ids
        inputs.append((sample.token_ids + (0,) * length)[:length])
        positions += [row * length + index - 1 for index, flag in enumerate(sample.loss_mask) if flag]
        targets += trained
        mask_rows += [masks.setdefault(ids, len(masks) + 1) for ids in sample.allowed or ()] or [0] * len(trained)
        logprobs += sample.sampler_logprobs or [0.0] * len(trained)
        advantages += [sample.advantage] * len(trained)
        temperatures += [sample.temperature] * len(trained)

    forbidden = torch.ones(len(masks) + 1, vocab_size, dtype=torch.bool)
    forbidden[0] = False
    for ids, row in masks.items():
        forbidden[row, list(ids)] = False
    return MicroBatch(
        input_ids=torch.tensor(inputs, dtype=torch.long, device=device),
        positions=torch.tensor(positions, dtype=torch.long, device=device),
        targets=torch.tensor(targets, dtype=torch.long, device=device),
        sampler_logprobs=torch.tensor(logprobs, dtype=torch.float32, device=device),
        advantages=torch.tensor(advantages, dtype=torch.float32, device=device),
        temperatures=torch.tensor(temperatures, dtype=torch.float32, device=device),
        mask_rows=torch.tensor(mask_rows, dtype=torch.long, device=device),
        forbidden=forbidden.to(device),
        weight=weight,
        position_ids=_position_ids(samples, length).to(device) if any(sample.packed for sample in samples) else None,
    )


def _position_ids(samples: Sequence[Sample], length: int) -> Tensor:
    runs = [(*(sample.packed or [len(sample.token_ids)]), length) for sample in samples]  # The last is the padding.
    return torch.stack([torch.cat([torch.arange(count) for count in counts])[:length] for counts in runs])

"""Adds a LoRA adapter to its base weights, without losing the changes that are too small for bf16."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from rollout.engines.base import ADAPTER_CONFIG


def merged_weights(
    base: Mapping[str, Tensor], adapter: Path, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Each of the base's weights that the PEFT folder adapts. Every replica gets the same bits."""
    settings = json.loads((adapter / ADAPTER_CONFIG).read_text())
    scale = settings["lora_alpha"] / settings["r"]
    factors = load_file(adapter / "adapter_model.safetensors")
    noise = torch.Generator(device).manual_seed(0)
    for key in sorted(key for key in factors if key.endswith(".lora_A.weight")):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        parts = base[name], factors[key.replace(".lora_A", ".lora_B")], factors[key]
        weight, up, down = (part.to(device, non_blocking=True).to(dtype).float() for part in parts)
        exact = torch.addmm(weight, up, down, alpha=scale)
        yield name, round_stochastically(exact, noise) if dtype == torch.bfloat16 else exact


def round_stochastically(values: Tensor, noise: torch.Generator) -> Tensor:
    """From fp32 to bf16, right in the mean. To the nearest, an adapter's first many steps would round to nothing."""
    carry = torch.randint(1 << 16, values.shape, generator=noise, dtype=torch.int32, device=values.device)
    return ((values.view(torch.int32) + carry) >> 16).to(torch.int16).view(torch.bfloat16)

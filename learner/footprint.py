"""How much memory a model and its learner take. It is arithmetic on the architecture, and loads no weights."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from learner.engine import BUCKET_ELEMENTS

FP32 = 4
# ZeRO-3's defaults: it keeps this many gathered weights for reuse, and steps the optimiser on this many at a time.
_LIVE_ELEMENTS = _SUB_GROUP_ELEMENTS = 1_000_000_000
_LOGIT_COPIES = 5  # Of one chunk, in fp32: log-probabilities, probabilities, and three gradients.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    parameters: int
    largest_tensor: int
    adapter_per_rank: int
    """LoRA's parameters for each unit of its rank."""
    layers: int
    width: int
    feed_forward: int
    heads: int
    key_value_width: int
    head_size: int
    vocabulary: int
    context_tokens: int | None

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        """From a transformers config, by building the model on the meta device."""
        factory: Any = AutoModelForCausalLM
        with torch.device("meta"):
            model = factory.from_config(config)
        text = config.get_text_config()
        matrices = [
            module.weight
            for module in model.base_model.modules()
            if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        ]
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return cls(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            largest_tensor=max(parameter.numel() for parameter in model.parameters()),
            adapter_per_rank=sum(sum(matrix.shape) for matrix in matrices),
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            feed_forward=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
            heads=text.num_attention_heads,
            key_value_width=head_size * (getattr(text, "num_key_value_heads", None) or text.num_attention_heads),
            head_size=head_size,
            vocabulary=text.vocab_size,
            context_tokens=getattr(text, "max_position_embeddings", None),
        )

    def trained(self, policy: PolicyConfig) -> int:
        return policy.lora_rank * self.adapter_per_rank or self.parameters


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """One rank's, in bytes. It leaves out the CUDA context and what the allocator holds in reserve."""

    weights: int
    frozen: int
    """The part of `weights` that `offload_when_idle` moves to the host."""
    state: int
    """Gradients and the optimiser."""
    working: int
    """Held only during an update, at its peak."""
    host_state: int

    @property
    def peak(self) -> int:
        return self.weights + self.state + self.working


def element_bytes(policy: PolicyConfig, device: str) -> int:
    return 2 if policy.dtype_on(device) == "bfloat16" else FP32


def learner_footprint(model: Architecture, policy: PolicyConfig, config: LearnerConfig, device: str) -> Footprint:
    size, trained = element_bytes(policy, device), model.trained(policy)
    weight_shards = config.ranks if config.zero_stage == 3 else 1
    frozen = model.parameters if policy.lora_rank or config.kl_weight else 0  # An adapter's base, or the reference.
    share = trained // config.ranks
    state = 4 * FP32 * share  # The master copy, the gradient and AdamW's two moments.
    # The step copies the gradient, and AdamW makes a temporary of the same size.
    stepping = 2 * FP32 * (min(share, _SUB_GROUP_ELEMENTS) if config.zero_stage == 3 else share)

    passing = _activations(model, policy, config, size) + size * BUCKET_ELEMENTS
    if not policy.lora_rank:
        passing += (size + FP32) * model.largest_tensor  # Its whole gradient, before that is reduced.
    if config.zero_stage == 3:
        passing += size * min(model.parameters, _LIVE_ELEMENTS + model.largest_tensor)
    offloaded = config.offload_optimizer
    return Footprint(
        weights=size * (frozen + trained) // weight_shards,
        frozen=size * frozen // weight_shards,
        state=0 if offloaded else state,
        working=passing if offloaded else max(passing, stepping),
        host_state=state + stepping if offloaded else 0,
    )


def _activations(model: Architecture, policy: PolicyConfig, config: LearnerConfig, size: int) -> int:
    """For the fullest micro-batch of a Llama-like decoder with fused attention, with every token trained."""
    tokens = max(config.micro_batch_tokens, policy.context_tokens)
    norms = 2 * model.width * (FP32 + size * (1 if policy.lora_rank else 2))
    attention = 2 * size * (model.heads * model.head_size + model.key_value_width)
    layer = norms + attention + 4 * size * model.feed_forward + 7 * size * policy.lora_rank
    gradients = 3 * size * model.feed_forward
    logits = _LOGIT_COPIES * FP32 * model.vocabulary * min(tokens, config.logprob_chunk_tokens)
    head = logits + tokens * model.width * (FP32 + 3 * size)
    if config.activation_checkpointing:  # The logits are gone before the first layer is computed again.
        return tokens * model.layers * size * model.width + max(tokens * (layer + gradients), head)
    return tokens * model.layers * layer + max(tokens * gradients, head)

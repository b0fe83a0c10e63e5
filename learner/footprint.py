"""How much memory a model and its learner take. It is arithmetic on the architecture, and loads no weights."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from learner.engine import BUCKET_ELEMENTS, is_bundled
from learner.flops import experts_per_token
from learner.model import add_adapter

FP32 = 4
# ZeRO-3's defaults: it keeps this many gathered weights for reuse, and steps the optimiser on this many at a time.
_LIVE_ELEMENTS = _SUB_GROUP_ELEMENTS = 1_000_000_000
_LOGIT_COPIES = 5  # Of one chunk, in fp32: log-probabilities, probabilities, and three gradients.
_FROZEN_LOGIT_COPIES = 3  # A frozen output layer needs only one gradient.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    parameters: int
    largest_tensor: int
    adapter: int
    """LoRA's parameters, as PEFT builds them. 0 without it."""
    experts: int
    """The parameters of a mixture's experts."""
    layers: int
    width: int
    feed_forward: int
    """In a mixture, of the experts that one token goes through, together."""
    heads: int
    key_value_width: int
    head_size: int
    vocabulary: int
    context_tokens: int | None

    @classmethod
    def of(cls, config: Any, policy: PolicyConfig) -> "Architecture":
        """From a transformers config, by building the model on the meta device."""
        factory: Any = AutoModelForCausalLM
        with torch.device("meta"):
            model = factory.from_config(config)
            sizes = [parameter.numel() for parameter in model.parameters()]
            experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
            adapter = _adapter_size(model, policy, has_experts=experts > 0) if policy.lora_rank else 0
        text = config.get_text_config()
        feed_forward = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        if experts:
            feed_forward = experts_per_token(text) * (getattr(text, "moe_intermediate_size", None) or feed_forward)
            feed_forward += getattr(text, "shared_expert_intermediate_size", None) or 0
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return cls(
            model_type=config.model_type,
            parameters=sum(sizes),
            largest_tensor=max(sizes),
            adapter=adapter,
            experts=experts,
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            feed_forward=feed_forward,
            heads=text.num_attention_heads,
            key_value_width=head_size * (getattr(text, "num_key_value_heads", None) or text.num_attention_heads),
            head_size=head_size,
            vocabulary=text.vocab_size,
            context_tokens=getattr(text, "max_position_embeddings", None),
        )

    @property
    def trained(self) -> int:
        return self.adapter or self.parameters


def _adapter_size(model: Any, policy: PolicyConfig, *, has_experts: bool) -> int:
    if has_experts:  # PEFT has rules of its own for them and their routers. It takes seconds, so only then is it asked.
        return sum(p.numel() for p in add_adapter(model, policy).parameters() if p.requires_grad)
    linear = (m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear) or type(m).__name__ == "Conv1D")
    return policy.lora_rank * sum(sum(module.weight.shape) for module in linear)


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
    size, trained = element_bytes(policy, device), model.trained
    weight_shards = config.ranks if config.zero_stage == 3 else 1
    frozen = model.parameters if policy.lora_rank or config.kl_weight else 0  # An adapter's base, or the reference.
    share = trained // config.ranks
    state = 4 * FP32 * share  # The master copy, the gradient and AdamW's two moments.
    # The step copies the gradient, and then flattens it.
    stepping = 2 * FP32 * (min(share, _SUB_GROUP_ELEMENTS) if config.zero_stage == 3 else share)

    passing, offloaded = _activations(model, policy, config, device), config.offload_optimizer
    if is_bundled(trained, config.zero_stage):
        # A pass's gradient and its flat copy take the activations' place. Of the sum over passes, `state` has a share.
        passing = max(passing, 2 * size * trained) + FP32 * (trained - (0 if offloaded else share))
    else:  # DeepSpeed's bucket, and the largest gradient before it is reduced.
        passing += size * BUCKET_ELEMENTS + (0 if policy.lora_rank else (size + FP32) * model.largest_tensor)
    if config.zero_stage == 3:
        passing += size * min(model.parameters, _LIVE_ELEMENTS + model.largest_tensor)
    return Footprint(
        weights=size * (frozen + trained) // weight_shards,
        frozen=size * frozen // weight_shards,
        state=0 if offloaded else state,
        working=passing if offloaded else max(passing, stepping),
        host_state=state + stepping if offloaded else 0,
    )


def _activations(model: Architecture, policy: PolicyConfig, config: LearnerConfig, device: str) -> int:
    """For the fullest micro-batch of a Llama-like decoder with fused attention, with every token trained."""
    size = element_bytes(policy, device)
    tokens = max(config.micro_batch_tokens, policy.context_tokens)
    norms = 2 * model.width * 2 * size
    attention = 2 * size * (model.heads * model.head_size + model.key_value_width)
    layer = norms + attention + (3 if device == "cuda" else 4) * size * model.feed_forward + 7 * size * policy.lora_rank
    # PEFT adds an adapter to a copy of the experts' weights, which is kept for the backward pass.
    copies = size * model.experts // model.layers if policy.lora_rank else 0
    gradients = 3 * size * model.feed_forward
    copies_of_logits = _FROZEN_LOGIT_COPIES if policy.lora_rank else _LOGIT_COPIES
    logits = copies_of_logits * FP32 * model.vocabulary * min(tokens, config.logprob_chunk_tokens)
    head = logits + tokens * model.width * (FP32 + 3 * size)
    if config.activation_checkpointing:  # The logits are gone before the first layer is computed again.
        return tokens * model.layers * size * model.width + max(tokens * (layer + gradients) + copies, head)
    return model.layers * (tokens * layer + copies) + max(tokens * gradients, head)

"""How answers are sampled."""

from dataclasses import dataclass, field
from typing import Any, Literal

from configs.bounds import require_positive

Form = Literal["schedule", "source", "edit"]

# Arguments of vLLM's that a key of ours sets, or, with None, that would make its log-probabilities not the learner's.
_OWNED_OPTIONS = {
    "model": "policy.model",
    "dtype": "policy.dtype",
    "max_model_len": "policy.context_tokens",
    "enable_lora": "policy.lora_rank",
    "max_lora_rank": "policy.lora_rank",
    "max_num_seqs": "rollout.max_sequences",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "gpu_memory_utilization": "rollout.gpu_memory_share",
    "enable_prefix_caching": "rollout.prefix_caching",
    "enforce_eager": "rollout.cuda_graphs",
    "logprobs_mode": None,
    "generation_config": None,
    "override_generation_config": None,
    "logits_processors": None,
    "worker_extension_cls": None,
}


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    replicas: int = 1
    engine: Literal["transformers", "vllm"] = "transformers"
    form: Form = "schedule"
    grammar: bool = True
    """Holds a `schedule` answer to the legal lines. The other forms have no grammar."""
    temperature: float = 1.0
    max_answer_tokens: int = 96
    turns: int = 1
    max_sequences: int = 1024
    """The most answers that one replica generates at once."""
    describe_shape: bool = False
    """A pretrained model's prompt also says in words how large C is and how long K, as it reads digits poorly."""
    chat_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """Variables for the model's chat template, such as `enable_thinking`."""

    # vLLM only.
    tensor_parallel: int = 1
    gpu_memory_share: float = 0.85
    prefix_caching: bool = True
    cuda_graphs: bool = True
    merge_adapter: bool = False
    """Adds each version of a LoRA adapter to the weights, and so samples without vLLM's kernels for adapters."""
    engine_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """More of vLLM's engine arguments, by their Python names."""

    def __post_init__(self) -> None:
        require_positive(
            self, "replicas", "temperature", "max_answer_tokens", "turns", "max_sequences", "tensor_parallel"
        )
        if not 0 < self.gpu_memory_share <= 1:
            raise ValueError(f"gpu_memory_share must be above 0 and at most 1, not {self.gpu_memory_share}")
        if self.tensor_parallel > 1 and self.engine != "vllm":
            raise ValueError("tensor_parallel above 1 needs engine=vllm")
        for name in self.engine_options.keys() & _OWNED_OPTIONS:
            fix = f"set {key}" if (key := _OWNED_OPTIONS[name]) else "the learner must be able to match the sampler"
            raise ValueError(f"engine_options cannot hold {name}: {fix}")
        for name in self.chat_options.keys() & {"conversation", "tokenize", "add_generation_prompt"}:
            raise ValueError(f"chat_options cannot hold {name}, which every prompt sets")

"""How answers are sampled."""

from dataclasses import dataclass
from typing import Literal

from configs.bounds import require_positive

Form = Literal["schedule", "source", "edit"]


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

    # vLLM only.
    tensor_parallel: int = 1
    gpu_memory_share: float = 0.85
    prefix_caching: bool = True
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        require_positive(
            self, "replicas", "temperature", "max_answer_tokens", "turns", "max_sequences", "tensor_parallel"
        )
        if not 0 < self.gpu_memory_share <= 1:
            raise ValueError(f"gpu_memory_share must be above 0 and at most 1, not {self.gpu_memory_share}")
        if self.tensor_parallel > 1 and self.engine != "vllm":
            raise ValueError("tensor_parallel above 1 needs engine=vllm")

"""The language model that is trained."""

from dataclasses import dataclass
from typing import Literal

from configs.bounds import require_not_negative, require_positive


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    model: str | None = None
    """A Hugging Face causal model, by name or folder. None builds a small Llama from the sizes below."""
    random_weights: bool = False
    """The learner takes only the architecture from `model`. For measuring memory and speed, not for training."""
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 for a named model on a GPU, and fp32 otherwise."""
    context_tokens: int = 4096
    """The most tokens in a prompt and its answer together."""
    lora_rank: int = 0
    """0 trains every weight."""
    lora_alpha: int = 32
    seed: int = 0
    """Seeds the weights of a small Llama or a new adapter."""

    hidden_size: int = 128
    layers: int = 3
    heads: int = 4
    merges: int = 0
    """How many byte pairs the small Llama's tokenizer learns from CUDA text. Schedules need none."""
    phrase_characters: int = 0
    """Above 0, a token may span words up to this length, which makes a file several times quicker to sample."""

    def __post_init__(self) -> None:
        require_positive(self, "context_tokens", "lora_alpha", "hidden_size", "layers", "heads")
        require_not_negative(self, "lora_rank", "merges", "phrase_characters", "seed")
        if self.hidden_size % (2 * self.heads):
            raise ValueError(f"hidden_size ({self.hidden_size}) must be a multiple of twice heads ({self.heads})")
        if self.model is not None and not self.model.strip():
            raise ValueError("model is empty: give a name or a folder, or null for a small Llama")

    def dtype_on(self, device: str) -> Literal["float32", "bfloat16"]:
        """PyTorch's name for the weights' type on `cpu` or `cuda`."""
        halved = self.dtype == "bf16" or (self.dtype == "auto" and self.model is not None and device != "cpu")
        return "bfloat16" if halved else "float32"

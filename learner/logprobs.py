"""Log-probabilities of trained tokens, without ever holding a whole batch's logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from learner.batching import MicroBatch

FORBIDDEN_LOGIT = -1e9  # Finite, so that a forbidden token adds 0 to the entropy and not 0 * inf.


class TokenScorer(nn.Module):
    """A causal model's decoder, and its output layer applied in chunks. Shares the model's weights."""

    def __init__(self, model: Any, chunk_tokens: int) -> None:
        super().__init__()
        self.decoder = model.base_model
        self.head = _ChunkedHead(model.get_output_embeddings(), model.config.get_text_config(), chunk_tokens)

    def forward(self, batch: MicroBatch) -> Tensor:
        """[2, trained]: each trained token's log-probability, and the entropy of the choice that it came from."""
        packing = {} if batch.position_ids is None else {"position_ids": batch.position_ids}
        hidden = self.decoder(input_ids=batch.input_ids, use_cache=False, **packing).last_hidden_state
        scores: Tensor = self.head(hidden.flatten(0, 1)[batch.positions], batch)
        return scores


class _ChunkedHead(nn.Module):
    """The loop over chunks is inside one module, so ZeRO-3 gathers the weight once however many a rank has."""

    def __init__(self, output_layer: nn.Linear, config: Any, chunk_tokens: int) -> None:
        super().__init__()
        self.weight = output_layer.weight
        self.bias = output_layer.bias
        self.chunk_tokens = chunk_tokens
        # What Cohere, Granite and Gemma models do to their logits.
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.soft_cap = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        columns = (hidden, batch.targets, batch.temperatures, batch.mask_rows)
        if len(hidden) <= self.chunk_tokens:
            return self._score(batch.forbidden, *columns)
        chunks = zip(*(torch.split(column, self.chunk_tokens) for column in columns), strict=True)
        return torch.cat([checkpoint(self._score, batch.forbidden, *c, use_reentrant=False) for c in chunks], dim=1)

    def _score(self, forbidden: Tensor, hidden: Tensor, targets: Tensor, temperatures: Tensor, rows: Tensor) -> Tensor:
        logits = nn.functional.linear(hidden, self.weight, self.bias).float()
        if self.soft_cap:
            logits = self.soft_cap * torch.tanh(logits / self.soft_cap)
        logits = logits * (self.scale / temperatures)[:, None]
        if len(forbidden) > 1:
            logits = logits.masked_fill(forbidden[rows], FORBIDDEN_LOGIT)
        logprobs = logits.log_softmax(dim=-1)
        entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
        return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropy])

"""One rank of the learner."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoTokenizer

from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from learner import checkpoints, engine
from learner.batching import MicroBatch, collate, plan_micro_batches
from learner.logprobs import TokenScorer
from learner.losses import TokenLosses, grpo_loss, supervised_loss
from learner.model import add_adapter, load_model, write_adapter, write_model
from learner.samples import Sample, StepReport

FINAL_RATE_SHARE = 0.1


class Learner:
    """One of `config.ranks` processes. Call every method on all of them together, with the same arguments.

    Each rank is given all the samples, and picks its own share.
    """

    def __init__(
        self,
        base: str,
        policy: PolicyConfig,
        config: LearnerConfig,
        *,
        device: str,
        reference_dir: Path,
        rank: int = 0,
        address: str | None = None,
    ) -> None:
        """Loads the model that `base` names onto `cpu` or `cuda`, the process's first visible GPU.

        `address` is a free `host:port` on rank 0's machine, or the `file://` URL of a new file that all ranks share; a
        lone rank needs none. A full update with a KL penalty keeps the weights that RL began from in `reference_dir`,
        which should belong to the run.
        """
        self._policy, self._config, self._rank, self._reference_dir = policy, config, rank, reference_dir
        self._device = engine.join_group(device, rank, config.ranks, address)
        self._settings = engine.zero_settings(config, getattr(torch, policy.dtype_on(device)))
        self._tokenizer: Any = None if policy.random_weights else AutoTokenizer.from_pretrained(base)

        torch.manual_seed(policy.seed)
        self._model = load_model(base, self._settings, self._device, random_weights=policy.random_weights)
        self._vocab_size: int = self._model.config.get_text_config().vocab_size
        if config.activation_checkpointing:
            self._model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        self._adapter = add_adapter(self._model, policy) if policy.lora_rank else None
        scorer = TokenScorer(self._model, config.logprob_chunk_tokens).train()
        self._engine = engine.ZeroEngine(scorer, self._settings, config.weight_decay)
        self._reference: nn.Module | None = None
        self._offloaded = False

    def supervised_step(self, samples: Sequence[Sample], learning_rate: float | None = None) -> StepReport:
        """One update on the samples' likelihood, by default at the config's supervised rate."""

        def losses(batch: MicroBatch) -> TokenLosses:
            logprobs, entropy = self._engine.forward(batch)
            return supervised_loss(logprobs, entropy)

        learning_rate = learning_rate or self._config.supervised_learning_rate
        return self._report([self._update(self._trainable(samples), losses, learning_rate)])

    def validation_loss(self, samples: Sequence[Sample]) -> float:
        """The mean loss of the samples' trained tokens, in nats. Nothing is updated."""
        samples = self._trainable(samples)
        self._wake()
        total = torch.zeros((), device=self._device)
        with torch.no_grad():
            for batch in self._micro_batches(samples):
                total -= self._engine.forward(batch)[0].sum() * batch.weight
        dist.all_reduce(total)
        return total.item() / sum(sum(sample.loss_mask) for sample in samples)

    def grpo_step(self, samples: Sequence[Sample], progress: float = 0.0) -> StepReport:
        """Updates the policy from scored samples. `progress` is the share of the run that is done, for annealing."""
        samples = self._trainable(samples)
        if any(sample.sampler_logprobs is None for sample in samples):
            raise ValueError("GRPO needs the sampler's log-probabilities in every sample")
        remaining = 1 - min(max(progress, 0.0), 1.0) if self._config.anneal else 1.0
        config = replace(self._config, entropy_weight=self._config.entropy_weight * remaining)
        learning_rate = config.learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * remaining)
        if config.kl_weight and self._adapter is None and self._reference is None:
            self._reference = self._load_reference()

        def losses(batch: MicroBatch) -> TokenLosses:
            reference_logprobs = self._reference_logprobs(batch) if config.kl_weight else None
            logprobs, entropy = self._engine.forward(batch)
            return grpo_loss(
                trainer_logprobs=logprobs,
                sampler_logprobs=batch.sampler_logprobs,
                reference_logprobs=reference_logprobs,
                advantages=batch.advantages,
                entropy=entropy,
                config=config,
            )

        count = min(config.minibatches, len(samples))
        minibatches = [samples[start::count] for start in range(count)] * config.epochs
        return self._report([self._update(minibatch, losses, learning_rate) for minibatch in minibatches])

    def publish(self, directory: Path) -> None:
        """Writes the policy as a Hugging Face or PEFT folder, which appears whole or not at all.

        Give each version a directory of its own: one that exists is refused with `FileExistsError`.
        """
        if self._exists(directory):
            raise FileExistsError(f"{directory} exists, and published weights never change: use a new version")
        self._wake()
        owner = self._model if self._adapter is None else self._adapter
        named = owner.named_parameters()
        weights = engine.gather((name, p) for name, p in named if self._adapter is None or p.requires_grad)
        with self._staged(directory) as staging:
            if self._rank == 0:
                (write_model if self._adapter is None else write_adapter)(owner, weights, staging)
                if self._tokenizer is not None:
                    self._tokenizer.save_pretrained(staging)

    def save_checkpoint(self, directory: Path) -> None:
        """Writes the weights and the optimiser's state. The directory appears whole, and replaces any of its name."""
        self._wake()
        with self._staged(directory) as staging:
            self._engine.save(staging)
            if self._rank == 0:
                checkpoints.write_layout(staging, self._policy, self._config)

    def load_checkpoint(self, directory: Path) -> None:
        """Raises `ValueError` for a checkpoint of another layout, as `learner.checkpoints.check_checkpoint` does."""
        checkpoints.check_checkpoint(directory, self._policy, self._config)
        self._wake()
        self._engine.load(directory)

    def sleep(self) -> None:
        """Gives back the GPU memory that it can, until the next call of any other method."""
        if self._config.offload_when_idle:
            self._move_frozen(torch.device("cpu"))
            self._offloaded = True
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def close(self) -> None:
        """Leaves the process group. The process cannot hold another learner afterwards."""
        engine.leave_group()

    def _trainable(self, samples: Sequence[Sample]) -> list[Sample]:
        trainable = [sample for sample in samples if any(sample.loss_mask)]
        if not trainable:
            raise ValueError("a step needs at least one trained token")
        if any(min(sample.token_ids) < 0 or max(sample.token_ids) >= self._vocab_size for sample in trainable):
            raise ValueError(f"a token id is outside the policy's {self._vocab_size}: was it another tokenizer's?")
        return trainable

    def _micro_batches(self, samples: Sequence[Sample]) -> Iterator[MicroBatch]:
        for share in plan_micro_batches(samples, self._config.ranks, self._config.micro_batch_tokens)[self._rank]:
            yield collate(share, self._vocab_size, self._device)

    def _update(
        self, samples: Sequence[Sample], losses_of: Callable[[MicroBatch], TokenLosses], learning_rate: float
    ) -> dict[str, float]:
        """One optimiser step on the mean loss over all trained tokens, however they fall into ranks and passes."""
        self._wake()
        tokens = sum(sum(sample.loss_mask) for sample in samples)
        sums: dict[str, Tensor] = {}
        for batch in self._micro_batches(samples):
            losses = losses_of(batch)
            self._engine.backward(losses.loss.sum() * (batch.weight / tokens))
            for name, values in {"loss": losses.loss, **losses.figures}.items():
                sums[name] = values.detach().sum() * batch.weight + sums.get(name, 0.0)
        grad_norm = self._engine.step(learning_rate)
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        return dict(zip(sums, (totals / tokens).tolist(), strict=True)) | {
            "grad_norm": math.nan if grad_norm is None else grad_norm,
            "skipped_updates": float(grad_norm is None),
            "learning_rate": learning_rate,
            "tokens": float(tokens),
        }

    def _report(self, updates: Sequence[dict[str, float]]) -> StepReport:
        metrics = {}
        for name in updates[0]:
            # After the first update the weights have moved, and a gap says nothing about the sampler.
            counted = updates[:1] if name == "logprob_gap" else updates
            if values := [update[name] for update in counted if math.isfinite(update[name])]:
                metrics[name] = sum(values) if name in ("tokens", "skipped_updates") else fmean(values)
        alarms = []
        if skipped := int(metrics["skipped_updates"]):
            alarms.append(f"skipped {skipped} of {len(updates)} updates: the loss or its gradient was not finite")
        if metrics.get("logprob_gap", 0.0) > self._config.logprob_gap_alarm:
            alarms.append(
                f"sampler and learner differ by {metrics['logprob_gap']:.3f} nats a token: "
                "check that the sampler has recent weights and the same dtype"
            )
        return StepReport(metrics, tuple(alarms))

    def _load_reference(self) -> nn.Module:
        if not self._exists(self._reference_dir):
            self.publish(self._reference_dir)
        model = load_model(str(self._reference_dir), self._settings, self._device)
        return engine.for_inference(TokenScorer(model, self._config.logprob_chunk_tokens), self._settings, self._device)

    def _reference_logprobs(self, batch: MicroBatch) -> Tensor:
        with torch.no_grad():
            if self._reference is not None:
                scores: Tensor = self._reference(batch)
            else:
                assert self._adapter is not None
                with self._adapter.disable_adapter():
                    scores = self._engine.forward(batch)
        return scores[0]

    def _wake(self) -> None:
        if self._offloaded:
            self._move_frozen(self._device)
            self._offloaded = False

    def _move_frozen(self, device: torch.device) -> None:
        for module in (self._model, self._reference):
            if module is not None:
                engine.move_frozen(module, device)

    def _exists(self, path: Path) -> bool:
        """Rank 0's view, so that all ranks take the same branch on a file system that lags."""
        found = torch.tensor([float(path.exists())], device=self._device)
        dist.broadcast(found, src=0)
        return bool(found.item())

    @contextmanager
    def _staged(self, directory: Path) -> Iterator[Path]:
        """A directory that all ranks may write to, and that takes its name once they have."""
        if self._rank == 0:
            checkpoints.begin(directory)
        dist.barrier()
        yield checkpoints.staging_path(directory)
        dist.barrier()
        if self._rank == 0:
            checkpoints.commit(directory)
        dist.barrier()

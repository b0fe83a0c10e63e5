"""Losses, advantages, batching and log-probabilities, without DeepSpeed."""

import math
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from configs.learner import LearnerConfig
from learner import checkpoints
from learner.advantages import discounted_returns, group_advantages
from learner.batching import collate, plan_micro_batches
from learner.logprobs import TokenScorer
from learner.losses import grpo_loss
from learner.samples import Sample


def test_the_grpo_loss_on_a_worked_example():
    # ratio      1.5   1.5   0.5   0.5   1
    # advantage  +2    -2    +1    -1    +1
    # surrogate  2.4   -3    0.5   -0.8  1      the first and fourth are clipped, to 1.2 and 0.8
    # KL is 0 but for the last token, where the reference has twice the probability: 2 - ln 2 - 1.
    trainer = torch.tensor([0.3, 0.3, 0.1, 0.1, 0.2]).log().requires_grad_()
    losses = grpo_loss(
        trainer_logprobs=trainer,
        sampler_logprobs=torch.full((5,), 0.2).log(),
        reference_logprobs=torch.tensor([0.3, 0.3, 0.1, 0.1, 0.4]).log(),
        advantages=torch.tensor([2.0, -2.0, 1.0, -1.0, 1.0]),
        entropy=torch.tensor([0.0, 0.0, 3.0, 0.0, 0.0]),
        config=LearnerConfig(clip_low=0.2, clip_high=0.2, kl_weight=0.5, entropy_weight=0.1),
    )
    assert losses.loss.tolist() == pytest.approx([-2.4, 3, -0.5 - 0.3, 0.8, -1 + 0.5 * (1 - math.log(2))])
    assert losses.figures["clip_share"].tolist() == [1, 0, 0, 1, 0]
    losses.loss.sum().backward()
    assert trainer.grad.tolist() == pytest.approx([0, 3, -0.5, 0, -1 + 0.5 * (1 - 2)], abs=1e-6)


def test_advantages():
    assert group_advantages([1, 3]) == [-1, 1]
    assert group_advantages([0, 0, 0, 0, 5], clip=1.5) == pytest.approx([-0.5] * 4 + [1.5])
    assert group_advantages([0.1] * 3) == [0, 0, 0]
    assert discounted_returns([1, 0, 5], 0.4) == pytest.approx([1.8, 2, 5])
    with pytest.raises(ValueError, match="finite"):
        group_advantages([1, math.nan])


@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_micro_batches_hold_every_sample_once_and_respect_the_budget(ranks):
    samples = [Sample.from_answer([index], [1] * length) for index, length in enumerate([50, 1, 9, 9, 3, 20, 4, 2, 7])]
    plans = plan_micro_batches(samples, ranks, 32)
    batches = [batch for plan in plans for batch in plan]
    assert len(plans) == ranks and len({len(plan) for plan in plans}) == 1
    assert sorted(sample.token_ids[0] for batch in batches for sample in batch) == list(range(9))
    assert all(len(batch) * max(len(s.token_ids) for s in batch) <= 32 for batch in batches if len(batch) > 1)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("gpt2", {}),
        ("qwen2", {}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 0.1, "head_dim": 8}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.25}),
    ],
)
def test_chunked_logprobs_are_the_models_own(kind, extra):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=50, intermediate_size=32, **sizes, **extra)
    model = AutoModelForCausalLM.from_config(config).eval()
    samples = [Sample.from_answer([3, 4], [5, 6, 7, 8]), Sample.from_answer([9], [10])]
    scores = TokenScorer(model, chunk_tokens=2)(collate(samples, 50, torch.device("cpu")))
    long, short = (model(torch.tensor([sample.token_ids])).logits[0].log_softmax(-1) for sample in samples)
    assert scores[0].tolist() == pytest.approx([*long[[1, 2, 3, 4], [5, 6, 7, 8]].tolist(), short[0, 10].item()])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_mask": (False,)}, "1 entries for 2 tokens"),
        ({"loss_mask": (True, True)}, "must start"),
        ({"sampler_logprobs": (0.0, 0.0)}, "2 entries for 1 trained"),
        ({"allowed": ((3, 4),)}, "not among"),
        ({"temperature": 0.0}, "greedy"),
    ],
)
def test_a_malformed_sample_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Sample(**{"token_ids": (1, 2), "loss_mask": (False, True)} | fields)


def test_a_directory_appears_whole_and_free_of_what_a_crash_left(tmp_path):
    target = tmp_path / "step"
    for name, finished in [("old", True), ("crashed", False), ("new", True)]:
        checkpoints.begin(target)
        (checkpoints.staging_path(target) / name).touch()
        assert not (target / name).exists()
        if finished:
            checkpoints.commit(target)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "step"]


def test_what_the_driver_imports_needs_no_torch():
    modules = (
        "learner.samples, learner.advantages, learner.checkpoints, rollout.sampler, rollout.warmup, rollout.policy"
    )
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; exit('torch' in sys.modules)"]).returncode == 0
    )

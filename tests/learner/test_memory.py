"""`learner.footprint` against the peak of real LoRA steps, on the deepseek-llm-67b architecture with random weights.

`pytest -m gpu -s tests/learner/test_memory.py` prints each figure. The deepest case is the whole model where it fits.
"""

import random
import time
from dataclasses import replace

import pytest
import torch

from cluster.jobs.model_facts import shipped_architecture
from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from learner.footprint import Architecture, learner_footprint
from learner.samples import Sample
from tests.learner.ranks import Ranks

pytestmark = pytest.mark.slow

POLICY = PolicyConfig(random_weights=True, dtype="bf16", lora_rank=32, context_tokens=4096)
CONFIG = LearnerConfig(activation_checkpointing=True, micro_batch_tokens=4096, logprob_chunk_tokens=512, minibatches=1)
TOLERANCE = 0.25


def predict(architecture, policy, config, device="cuda"):
    return learner_footprint(Architecture.of(architecture, policy), policy, config, device)


def two_steps(learner, sample):
    """The second runs beside the optimiser's state, which the first makes."""
    return [learner.grpo_step([sample]).metrics for _ in range(2)]


def peak_on_gpu(learner, sample):
    torch.cuda.reset_peak_memory_stats()
    return two_steps(learner, sample), torch.cuda.max_memory_allocated()


def peak_on_cpu(learner, sample):
    """Adds up the allocator's events. What was held before the steps is not among them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        metrics = two_steps(learner, sample)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return metrics, int(changes.cumsum(0).max())


def measure(architecture, policy, config, device, folder):
    architecture.save_pretrained(folder)
    count = policy.context_tokens - 1
    tokens = random.Random(0).choices(range(architecture.vocab_size), k=count)
    guess = -torch.tensor(architecture.vocab_size).log().item()
    sample = Sample.from_answer([0], tokens, sampler_logprobs=(guess,) * count, advantage=1.0)
    ranks = Ranks(1, folder, device)
    try:
        ranks.start(str(folder), policy, config, folder / "reference")
        metrics, peak = ranks.call(peak_on_gpu if device == "cuda" else peak_on_cpu, sample)
    finally:
        ranks.close()
    assert all(step["skipped_updates"] == 0 and step["grad_norm"] > 0 for step in metrics)
    return peak


@pytest.mark.gpu
@pytest.mark.parametrize(("layers", "offload"), [(4, False), (24, False), (95, True)])
def test_the_peak_beyond_the_weights_is_predicted(layers, offload, tmp_path):
    config = replace(CONFIG, offload_optimizer=offload)  # By the plan, this leaves room for all 95 on an H200.
    architecture = shipped_architecture("deepseek-ai/deepseek-llm-67b-chat")
    room = torch.cuda.get_device_properties(0).total_memory - (3 << 30)
    for depth in range(layers, 0, -1):
        architecture.num_hidden_layers = depth
        if (footprint := predict(architecture, POLICY, config)).peak < room:
            break
    began = time.monotonic()
    beyond = measure(architecture, POLICY, config, "cuda", tmp_path) - footprint.weights
    predicted = footprint.peak - footprint.weights
    print(
        f"\n{torch.cuda.get_device_name(0)}, {architecture.num_hidden_layers} layers of random weights "
        f"({footprint.weights / 2**30:.1f} GiB): {beyond / 2**30:.2f} GiB beyond them, "
        f"{predicted / 2**30:.2f} predicted, in {time.monotonic() - began:.0f} s"
    )
    assert predicted == pytest.approx(beyond, rel=TOLERANCE)


def test_a_bundles_gradient_is_counted_once():
    """Two steps on these 24 layers peaked at 4.02 GiB beyond the weights, on an H200."""
    architecture = shipped_architecture("deepseek-ai/deepseek-llm-67b-chat")
    architecture.num_hidden_layers = 24
    footprint = predict(architecture, POLICY, CONFIG)
    assert 4.02 < (footprint.peak - footprint.weights) / 2**30 < 4.02 * (1 + TOLERANCE)


def test_the_working_memory_of_a_narrow_copy_is_predicted_on_the_cpu(tmp_path):
    architecture = shipped_architecture("deepseek-ai/deepseek-llm-67b-chat")
    sizes = {"hidden_size": 128, "intermediate_size": 344, "vocab_size": 1600, "num_hidden_layers": 12}
    architecture.update(sizes | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 16})
    policy = replace(POLICY, dtype="fp32", lora_rank=1, context_tokens=1024)
    config = replace(CONFIG, micro_batch_tokens=1024, logprob_chunk_tokens=128)
    measured = measure(architecture, policy, config, "cpu", tmp_path)
    assert predict(architecture, policy, config, "cpu").working == pytest.approx(measured, rel=TOLERANCE)

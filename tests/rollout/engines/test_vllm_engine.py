"""The real vLLM with a pretrained model, held against the learner and transformers."""

from dataclasses import replace

import pytest
import torch

from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from hgemm.card import H100
from hgemm.gemm import Gemm
from learner.samples import Sample
from reward.tasks import HgemmTask
from rollout.engines.base import Request
from rollout.episodes import Episode
from rollout.sampler import Sampler
from tests.learner.ranks import Ranks, publish

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROLLOUT = RolloutConfig(engine="vllm", temperature=0.8, max_sequences=8, gpu_memory_share=0.3)
LESSON = "The quickest way to multiply two matrices on this card is to ask a small llama about it politely."
MATCH, DIFFER = 0.002, 0.1  # Mean gaps in nats a token. Both sides are in fp32.


@pytest.fixture(scope="module", params=["full", "lora", "merged"])
def way(request):
    return request.param


@pytest.fixture(scope="module")
def policy(way):
    if way == "lora" and DEVICE == "cuda":
        pytest.skip("on a GPU, vLLM's adapters are in bf16, which is too coarse for these bounds")
    return PolicyConfig(model=MODEL, dtype="fp32", context_tokens=1024, lora_rank=0 if way == "full" else 8)


@pytest.fixture(scope="module")
def sampler(policy, way):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_F32_DEFAULT", "ieee")  # On a GPU, vLLM's attention would round fp32 to TF32.
        sampler = Sampler.start(MODEL, policy, replace(ROLLOUT, merge_adapter=way == "merged"), H100, device=DEVICE)
        yield sampler
    sampler.engine.close()


@pytest.fixture(scope="module")
def learner(policy, tmp_path_factory):
    ranks = Ranks(1, tmp_path_factory.mktemp("ranks"), DEVICE)
    config = LearnerConfig(
        minibatches=1, supervised_learning_rate=1e-3 if policy.lora_rank else 1e-4, learning_rate=1e-12
    )
    ranks.start(MODEL, policy, config, tmp_path_factory.mktemp("run") / "reference")
    yield ranks
    ranks.close()


def gap(directory, request, completions):
    """How far the log-probabilities are from those of a model or an adapter, as transformers loads it."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    gaps = []
    for completion in completions:
        with torch.no_grad():
            logits = model(torch.tensor([request.prompt_ids + completion.token_ids])).logits[0]
        logprobs = logits[len(request.prompt_ids) - 1 : -1].log_softmax(-1)
        chosen = logprobs.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
        gaps += (chosen - torch.tensor(completion.logprobs)).abs().tolist()
    return sum(gaps) / len(gaps)


def test_the_learner_reproduces_the_logprobs_of_answers_under_a_grammar(sampler, learner):
    task = HgemmTask(Gemm(512, 4096, 1024))
    episodes = sampler.take_turn([Episode(task=task, seed=seed) for seed in (0, 1, 2, 0)])
    turns = [episode.turns[0] for episode in episodes]
    assert all(turn.candidate and turn.candidate.schedule == turn.answer for turn in turns)
    assert turns[0].answer == turns[3].answer and len({turn.answer for turn in turns}) > 1

    samples = [
        Sample.from_answer(
            turn.prompt_ids,
            turn.completion.token_ids,
            sampler_logprobs=turn.completion.logprobs,
            allowed=turn.completion.allowed,
            temperature=turn.completion.temperature,
        )
        for turn in turns[:2]
    ]
    assert learner.call("grpo_step", samples).metrics["logprob_gap"] < MATCH


def test_logprobs_follow_each_weight_update(sampler, learner, tmp_path):
    """The prompt is longer than a block of the prefix cache, so a stale cache would show."""
    encode = sampler.prompter.tokenizer.encode
    request = Request(prompt_ids=tuple(encode("Tiles and warps. " * 25)), seed=0, max_tokens=8)
    requests = [replace(request, seed=seed) for seed in range(2)]
    sampler.engine.generate(requests)
    old = MODEL
    for version, lesson in enumerate([LESSON, LESSON.upper()], 1):
        for _ in range(2):
            learner.call("supervised_step", [Sample.from_answer(request.prompt_ids, encode(lesson))])
        new = tmp_path / f"v{version}"
        learner.call(publish, new)
        sampler.engine.sleep()
        sampler.engine.load_weights(new, version)
        completions = sampler.engine.generate(requests)
        assert {completion.policy_version for completion in completions} == {version}
        gaps = gap(new, request, completions), gap(old, request, completions)
        print(f"version {version}: {gaps[0]:.6f} from the new weights, {gaps[1]:.3f} from the old")
        assert gaps[0] < MATCH and gaps[1] > DIFFER
        old = new


def test_short_answers_pass_a_long_one_which_goes_on_under_new_weights(sampler, learner, tmp_path):
    engine, encode = sampler.engine, sampler.prompter.tokenizer.encode
    request = Request(prompt_ids=tuple(encode("Barriers and fences. " * 5)), seed=0, max_tokens=120)
    learner.call(publish, tmp_path / "old")
    for _ in range(3):
        learner.call("supervised_step", [Sample.from_answer(request.prompt_ids, encode(LESSON.title()))])
    learner.call(publish, tmp_path / "new")
    engine.load_weights(tmp_path / "old", 3)

    # More than fit at once, so some begin only as others end.
    long, *shorts = engine.submit([request, *(replace(request, seed=seed, max_tokens=4) for seed in range(1, 12))])
    assert [len(short.result().token_ids) for short in shorts] == [4] * 11
    engine.load_weights(tmp_path / "new", 4)
    assert not long.done()
    completion = long.result()
    assert (completion.policy_version, len(completion.token_ids)) == (3, 120)
    first = replace(completion, token_ids=completion.token_ids[:4], logprobs=completion.logprobs[:4])
    assert gap(tmp_path / "old", request, [first]) < MATCH < gap(tmp_path / "old", request, [completion])
    (after,) = engine.generate([replace(request, max_tokens=4)])
    assert after.policy_version == 4 and gap(tmp_path / "new", request, [after]) < MATCH


def test_an_option_that_vllm_lacks_is_named():
    config = replace(ROLLOUT, engine_options={"kv_cache_type": "fp8"})
    with pytest.raises(ValueError, match=r"kv_cache_type.*did you mean kv_cache_dtype"):
        Sampler.start(MODEL, PolicyConfig(), config, H100, device=DEVICE)


def test_seeded_prompts_that_outgrow_one_prefill_are_answered(sampler):
    """Together they pass 4,096 tokens. A prompt that was cut in two there would crash vLLM on a CPU."""
    requests = [Request(prompt_ids=(1000 + seed,) * 700, seed=seed, max_tokens=1) for seed in range(6)]
    assert [len(completion.token_ids) for completion in sampler.engine.generate(requests)] == [1] * 6

"""`gemmsmith plan`, with no network and an empty model cache."""

import json
import socket

import pytest
from huggingface_hub import constants
from transformers import AutoConfig

from cluster.cli import main
from configs.loader import preset_names


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("plan reached for the network"))

    def run(*arguments):
        assert main(["plan", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_fits(plan, preset):
    report = plan(preset)
    assert (report["fits"], report["problems"]) == (True, [])


def test_the_67b_figures_agree_with_a_count_by_hand(plan):
    matrices = [(8192, 8192)] * 2 + [(8192, 1024)] * 2 + [(8192, 22016)] * 3
    parameters = 95 * (sum(a * b for a, b in matrices) + 2 * 8192) + 2 * 102400 * 8192 + 8192
    lora, full = plan("deepseek_67b_lora"), plan("deepseek_67b_full")
    assert lora["parameters"] == full["trained_parameters"] == parameters
    assert lora["trained_parameters"] == 95 * 32 * sum(map(sum, matrices))
    assert (lora["gpus"], full["total_gpus"]) == ({"learner": 8, "rollout": 4, "reward": 4}, 56)
    held = full["learner_gib"]["weights"] + full["learner_gib"]["state"]
    assert held == pytest.approx(18 * parameters / 32 / 2**30, abs=0.02)
    assert full["disk_gib"]["model"] == round(2 * parameters / 2**30, 2)
    assert 12 * parameters / 32 < full["host_gib"]["learner"] * 2**30 < 2 * parameters / 4  # No rank holds the model.


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("deepseek_67b_full learner.ranks=8", "the learner role needs"),
        ("deepseek_67b_lora rollout.tensor_parallel=1", "the rollout role needs"),
        ("deepseek_67b_lora rollout.tensor_parallel=6", "must divide"),
        ("deepseek_67b_lora train.exemplars=3", "exceed the context"),
        ("deepseek_67b_lora policy.context_tokens=8192", "reads 4096 tokens at most"),
        ("single_gpu_24gb learner.offload_when_idle=false", "leave vLLM"),
        ("single_gpu --gpu-gib 24", "the learner role needs"),
        ("paper --disk-gib 1000", "GiB of disk"),
        ("paper --host-gib 100", "GiB of host memory"),
    ],
)
def test_what_does_not_fit_is_named(plan, arguments, problem):
    report = plan(*arguments.split())
    assert not report["fits"] and any(problem in line for line in report["problems"])


def test_a_folder_needs_only_its_config(plan, tmp_path, capsys):
    sizes = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 100, "n_positions": 4096}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    report = plan(f"policy.model={tmp_path}", "policy.lora_rank=1")
    assert report["trained_parameters"] == 2 * 64 * (4 + 2 + 5 + 5)
    assert report["tokens"]["counted_by"] == "estimate"
    assert main(["plan", f"policy.model={tmp_path}/absent"]) == 2
    assert "cannot load policy.model" in capsys.readouterr().err


def test_the_adapters_of_a_mixtures_experts_are_counted(plan, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 24}
    sizes |= {"model_type": "qwen3_moe", "num_hidden_layers": 3, "num_experts": 10, "vocab_size": 100}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    # An expert's gate and up projections are one matrix, which PEFT gives twice the rank.
    attention, router, expert = 4 * (64 + 64), 64 + 10, 2 * (64 + 2 * 24) + (24 + 64)
    report = plan(f"policy.model={tmp_path}", "policy.lora_rank=4")
    assert report["trained_parameters"] == 3 * 4 * (attention + router + 10 * expert)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        *(({"model_type": kind}, "no plain decoder") for kind in ("t5", "bart", "bert", "vit")),
        ({"model_type": "mamba", "num_hidden_layers": 1}, "cannot size"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "the limit is 1024"),
        ({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 10**30}, "cannot size"),
        ({"model_type": "llama", "num_attention_heads": 0}, "cannot load"),
        ({"model_type": "llama", "hidden_size": "wide"}, "cannot load"),
    ],
)
def test_a_model_that_is_no_transformer_decoder_is_refused(tmp_path, capsys, sizes, message):
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    assert main(["plan", f"policy.model={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "argument",
    [
        "policy.layers=1000000000",
        "policy.hidden_size=800000000000",
        "train.exemplars=1000000000",
        f"policy.context_tokens={10**400}",
        "--gpu-gib=1e308",
        "cluster.gpu_gib=1e308",
    ],
    ids=lambda argument: argument[:24],
)
def test_a_huge_number_is_refused(argument, capsys):
    assert main(["plan", argument]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_merging_keeps_the_base_weights_in_host_memory_and_needs_a_known_layout(plan, tmp_path):
    merged, apart = (plan("deepseek_67b_lora", f"rollout.merge_adapter={each}") for each in ("true", "false"))
    added = merged["host_gib"]["rollout"] - apart["host_gib"]["rollout"]
    assert added == pytest.approx(merged["gpus"]["rollout"] * merged["disk_gib"]["model"], abs=0.1)

    AutoConfig.for_model("gpt_neox", hidden_size=512, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    problems = plan("smollm_cuda", f"policy.model={tmp_path / 'model'}")["problems"]
    assert any("and not gpt_neox" in problem for problem in problems)

"""What vLLM and the chat template are given. None of this needs vLLM."""

import pytest
from transformers import AutoConfig

from cluster.data.curriculum import read_curriculum
from cluster.errors import UsageError
from cluster.runs.run_dir import RunDirectory
from cluster.train import preflight
from configs.loader import ConfigError, load_config, to_yaml
from configs.resume import changes_on_resume
from configs.smoke import smoke_config
from hgemm.card import H100
from rollout.engines.vllm_options import engine_arguments, engine_environment
from rollout.policy import small_tokenizer
from rollout.prompts import Prompter

SHARED = ("rollout.engine=vllm", "cluster.device=cuda", "cluster.share_gpu=true", "tasks.limit=2", "tasks.held_out=0")


def test_options_are_typed_merged_saved_and_passed_on(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "extends: smollm\nrollout:\n  engine_options:\n    kv_cache_dtype: fp8\n    trust_remote_code: True\n"
        "    compilation_config: {cudagraph_capture_sizes: [1, 8]}\n"
    )
    overrides = ["rollout.engine_options.seed=-3", "rollout.engine_options={cpu_offload_gb: 0.5, revision: null}"]
    config = load_config(str(tmp_path / "c.yaml"), overrides)
    wanted = {"kv_cache_dtype": "fp8", "trust_remote_code": True, "seed": -3, "cpu_offload_gb": 0.5, "revision": None}
    wanted["compilation_config"] = {"cudagraph_capture_sizes": [1, 8]}
    arguments = engine_arguments("base", config.policy, config.rollout, "cuda")
    assert {name: repr(arguments[name]) for name in wanted} == {name: repr(each) for name, each in wanted.items()}
    assert "VLLM_USE_BREAKABLE_CUDAGRAPH" not in engine_environment(config.rollout, "cuda")
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "saved.yaml")) == config
    assert "rollout.engine_options changes" in changes_on_resume(load_config("smollm"), config)[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.engine_options.max_num_seqs=4", "set rollout.max_sequences"),
        ("rollout.engine_options.logprobs_mode=raw_logprobs", "match the sampler"),
        ("rollout.chat_options.tokenize=true", "cannot hold tokenize"),
        ("rollout.chat_options=enable_thinking", "NAME=VALUE"),
    ],
)
def test_an_option_that_would_break_a_run_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config("smollm", [override])


def test_chat_options_reach_the_template():
    config = load_config("quickstart", ["rollout.chat_options.enable_thinking=false"])
    tokenizer = small_tokenizer(config.policy)
    tokenizer.chat_template = "{{ messages[0].content }}{% if enable_thinking is false %} at once{% endif %}"
    assert tokenizer.decode(Prompter(tokenizer, config.rollout, H100, 512).chat.encode_prompt("go")) == "go at once"


def test_fp32_adapters_on_a_gpu_are_refused_before_anything_starts():
    config = load_config("quickstart", [*SHARED, "policy.lora_rank=8"])
    with pytest.raises(UsageError, match=r"set policy\.dtype=bf16"):
        preflight.check_model(config, None, None)
    assert engine_arguments("base", config.policy, config.rollout, "cpu")["enable_lora"]


def test_a_merged_adapter_needs_no_kernels_for_adapters_but_weights_of_a_known_layout(tmp_path):
    merging = [*SHARED, "policy.lora_rank=8", "rollout.merge_adapter=true"]
    config = load_config("quickstart", merging)
    assert "enable_lora" not in engine_arguments("base", config.policy, config.rollout, "cuda")

    small_tokenizer(config.policy).save_pretrained(tmp_path)
    AutoConfig.for_model("mixtral").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    named, run = [*merging, f"policy.model={tmp_path}"], RunDirectory(tmp_path / "run")
    with pytest.raises(UsageError, match="and not mixtral"):
        preflight.check_model(load_config("quickstart", named), run, None)
    with pytest.raises(UsageError, match="random weights"):
        preflight.check_model(load_config("quickstart", [*named, "policy.random_weights=true"]), run, None)


def test_a_model_to_merge_into_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = load_config(
        "quickstart", [*SHARED, "policy.lora_rank=8", "rollout.merge_adapter=true", "policy.model=~/m"]
    )
    small_tokenizer(config.policy).save_pretrained(tmp_path / "m")
    AutoConfig.for_model("mixtral").save_pretrained(tmp_path / "m")
    with pytest.raises(UsageError, match="and not mixtral"):
        preflight.check_model(config, RunDirectory(tmp_path / "run"), None)


def test_workers_are_never_forked(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    assert engine_environment(load_config("smollm").rollout, "cuda")["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"


def test_a_smoke_run_starts_vllm_as_the_run_will():
    def started(config):
        arguments = engine_arguments("base", config.policy, config.rollout, "cuda")
        return arguments | {"max_model_len": None}, engine_environment(config.rollout, "cuda")

    config = load_config("deepseek_67b_lora")
    assert config.rollout.form != "schedule" and started(smoke_config(config, "smoke")) == started(config)


@pytest.mark.parametrize(
    ("overrides", "resident"),
    [
        ((), False),
        (("rollout.gpu_memory_share=0.3",), True),
        (("rollout.gpu_memory_share=0.3", "cluster.resident=no"), False),
    ],
)
def test_roles_stay_on_a_card_that_holds_them_all(overrides, resident):
    config = load_config("quickstart", [*SHARED, "rollout.gpu_memory_share=0.95", *overrides])
    settled = preflight.settle_residency(config, read_curriculum(config), embedded=False)
    assert settled.sleep_between_turns != resident
    cache_gib = settled.rollout.engine_options.get("kv_cache_memory_bytes", 0) / 2**30
    assert 0.3 * 79 - 2 < cache_gib < 0.3 * 79 if resident else not cache_gib

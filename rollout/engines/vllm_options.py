"""The arguments and the environment that vLLM is started with. Importable without vLLM."""

import os
import sys
from typing import Any

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig

REPLICA_PID = "GEMMSMITH_REPLICA_PID"
MERGEABLE = ("granite", "llama", "mistral", "qwen2", "qwen3")
"""These store each adapted layer as one plain matrix, under the name that its adapter has."""
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# vLLM would capture some fifty sizes, and each takes a while. A step is padded to the next, which costs little until
# it is large enough to be bound by arithmetic.
_GRAPH_TOKENS = [4, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024]
_STEP_TOKENS = 8192


def merges_adapter(policy: PolicyConfig, config: RolloutConfig) -> bool:
    return config.engine == "vllm" and config.merge_adapter and policy.lora_rank > 0


def why_unusable(policy: PolicyConfig, config: RolloutConfig, device: str, model_type: str | None = None) -> str | None:
    """What vLLM cannot do for this policy, if anything. `model_type` is transformers', if it is known."""
    if merges_adapter(policy, config):
        if policy.random_weights:
            return "random weights have no files to merge an adapter into: set rollout.merge_adapter=false"
        if model_type and model_type not in MERGEABLE:
            return f"rollout.merge_adapter takes {', '.join(MERGEABLE)} models, and not {model_type}: set it to false"
        return None
    if policy.lora_rank > _LORA_RANKS[-1]:
        return f"vLLM takes a policy.lora_rank of {_LORA_RANKS[-1]} at most"
    if policy.lora_rank and device == "cuda" and policy.dtype_on(device) == "float32":
        return "on a GPU, vLLM has no fp32 kernels for adapters: set policy.dtype=bf16, or policy.lora_rank=0"
    return None


def engine_arguments(base: str, policy: PolicyConfig, config: RolloutConfig, device: str) -> dict[str, Any]:
    """None of them depends on the answers' form, so `--smoke` rehearses the engine that the run will use."""
    if problem := why_unusable(policy, config, device):
        raise ValueError(problem)
    on_gpu = device == "cuda"
    arguments: dict[str, Any] = {
        "model": base,
        "dtype": policy.dtype_on(device),
        "max_model_len": policy.context_tokens,
        "max_num_seqs": config.max_sequences,
        "max_num_batched_tokens": max(_STEP_TOKENS, config.max_sequences),
        "tensor_parallel_size": config.tensor_parallel,
        "distributed_executor_backend": "mp" if config.tensor_parallel > 1 else "uni",
        "worker_extension_cls": "rollout.engines.vllm_worker.WeightReceiver",
        "enable_prefix_caching": config.prefix_caching,
        "enforce_eager": not (config.cuda_graphs and on_gpu),
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": -1,
        "generation_config": "vllm",  # Or the model's own top-p and penalties would apply, unknown to the learner.
    }
    if on_gpu:
        arguments |= {"gpu_memory_utilization": config.gpu_memory_share, "enable_sleep_mode": True}
        if config.cuda_graphs:
            arguments["compilation_config"] = {"cudagraph_capture_sizes": list(_GRAPH_TOKENS)}
    else:
        # After part of a prompt, vLLM winds back the request's seeded generator, which only a GPU's can do.
        arguments |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(policy.context_tokens, 4096)}
    if policy.lora_rank and not merges_adapter(policy, config):
        rank = min(rank for rank in _LORA_RANKS if rank >= policy.lora_rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 1}
    if policy.random_weights:
        arguments["load_format"] = "dummy"
    return arguments | config.engine_options


def engine_environment(config: RolloutConfig, device: str) -> dict[str, str]:
    """The user's own settings come first, except where they could not work."""
    defaults = {"VLLM_HOST_IP": "127.0.0.1"}  # A replica's workers are all on its machine.
    if config.tensor_parallel == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device == "cpu":
        defaults |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Or a lone worker gets a process apart from the core's.
    elif config.cuda_graphs and "compilation_config" not in config.engine_options:
        defaults["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"  # Graphs without torch.compile, which takes a minute.
    # vLLM forks unless PyTorch has started CUDA. It does not notice that the driver's own bindings have.
    needed = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", REPLICA_PID: str(os.getpid())}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | needed

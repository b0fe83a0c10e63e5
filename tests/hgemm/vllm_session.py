"""Puts one vLLM engine through a server's life, and writes what it saw. test_vllm_plugin.py runs it in a process.

Without a GPU the launches go to the stand-in driver.
"""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm import LLM, SamplingParams, envs
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers import utils
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from hgemm.runtime import RUNTIME
from tests.hgemm.stand_in_driver import Driver

PROMPTS = [list(range(3, 3 + length)) for length in (1, 5, 23, 70)]


def sample(llm, adapter=None):
    """Each whole sequence, with the log-probabilities of its sampled tokens."""
    llm.reset_prefix_cache()
    settings = SamplingParams(max_tokens=4, logprobs=0, seed=0, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": each} for each in PROMPTS], settings, lora_request=adapter)
    answers = [result.outputs[0] for result in results]
    return [
        (
            [*prompt, *answer.token_ids],
            [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)],
        )
        for prompt, answer in zip(PROMPTS, answers, strict=True)
    ]


def update(llm, folder):
    def reload(model):
        config = llm.llm_engine.vllm_config
        with set_current_vllm_config(config):
            initialize_layerwise_reload(model)
            model.load_weights(load_file(folder / "model.safetensors").items())
            finalize_layerwise_reload(model, config.model_config)

    llm.apply_model(reload)


def main(folder, options):
    if on_gpu := torch.cuda.is_available():
        # Given the cache's size, vLLM does not measure the card's free memory, which other tests may be changing.
        options |= {"kv_cache_memory_bytes": 2 << 30, "gpu_memory_utilization": 0.1, "enable_sleep_mode": True}
        options["compilation_config"] = {"cudagraph_capture_sizes": [4, 32]}
    else:
        Driver().install(patch := pytest.MonkeyPatch())
        pack = utils.dispatch_cpu_unquantized_gemm  # It would drop the weights, which a GPU's layers keep.
        patch.setattr(utils, "dispatch_cpu_unquantized_gemm", lambda layer, remove_weight: pack(layer, False))
    limits = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    llm = LLM(
        str(folder / "base"),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        distributed_executor_backend="uni",
        **limits,
        **options,
    )
    loaded = len(RUNTIME._modules)
    samples = {"base": sample(llm)}
    if on_gpu:
        llm.sleep(level=1)
        llm.wake_up()
        samples["base"] += sample(llm)
    if options.get("enable_lora"):
        samples["adapter"] = sample(llm, LoRARequest("adapter", 1, str(folder / "adapter")))
    else:
        update(llm, folder / "updated")
        samples["updated"] = sample(llm)
    routes = [key for key, route in RUNTIME.thread.routes.items() if route]
    return {
        "samples": samples,
        "late_kernels": len(RUNTIME._modules) - loaded,
        "keys_its_cache": "HGEMM_VLLM" in envs.compile_factors(),
        "ran": sorted({(weight[0], weight[1], form) for _, weight, *_, form in routes}),
    }


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(main(Path(sys.argv[1]), json.loads(sys.argv[2]))))

"""An adapter merged for sampling, against PEFT's own merge."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from rollout.engines.merging import merged_weights, round_stochastically
from rollout.engines.vllm_options import MERGEABLE

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64, "pad_token_id": 0}


def adapted(kind, spread, folder):
    """Saves an adapter. Returns the base's weights, which bf16 can hold, and PEFT's sums in fp32."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, num_attention_heads=4, num_key_value_heads=2, **SIZES)
    model = AutoModelForCausalLM.from_config(config).bfloat16().float()
    base = {name: weight.clone() for name, weight in model.state_dict().items()}
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=spread)
    model.bfloat16().float().save_pretrained(folder)
    return base, model.merge_and_unload().state_dict()


@pytest.mark.parametrize("kind", MERGEABLE)
def test_in_fp32_it_is_pefts_merge(kind, tmp_path):
    base, exact = adapted(kind, 0.01, tmp_path)
    merged = dict(merged_weights(base, tmp_path, DEVICE, torch.float32))
    assert len(merged) == 7
    torch.testing.assert_close(base | merged, exact, check_device=False)


def test_in_bf16_a_change_that_rounding_would_drop_is_kept_and_is_the_same_on_every_replica(tmp_path):
    base, exact = adapted("llama", 1e-5, tmp_path)
    first, second = (dict(merged_weights(base, tmp_path, DEVICE, torch.bfloat16)) for _ in range(2))

    def change(weights):
        return torch.cat([(weights[name].cpu().float() - base[name]).flatten() for name in first])

    def share_kept(weights):
        return float(change(weights) @ change(exact) / change(exact).square().sum())

    assert share_kept(first) == pytest.approx(1, abs=0.05)
    assert share_kept({name: weight.bfloat16() for name, weight in exact.items()}) < 0.3
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_value_goes_to_one_of_its_two_neighbours_and_an_exact_one_stays():
    values = torch.tensor([1.0, -1.0, 0.0, 1 + 2**-9, -2 + 2**-9], device=DEVICE).repeat(20_000, 1)
    rounded = round_stochastically(values, torch.Generator(DEVICE).manual_seed(0)).float()
    assert [set(each.tolist()) for each in rounded.T] == [{1}, {-1}, {0}, {1, 1 + 2**-7}, {-2, -2 + 2**-7}]
    torch.testing.assert_close(rounded.double().mean(0).float(), values[0], rtol=0, atol=2**-13)

"""A block of Llama-3-8B's size, with random weights."""

import copy

import pytest
import torch
from torch import nn

import hgemm

pytestmark = pytest.mark.gpu


class Block(nn.Module):
    """With fused projections, as serving engines have them, and no rotary embedding."""

    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(4096), nn.RMSNorm(4096)
        self.qkv, self.out = nn.Linear(4096, 6144, bias=False), nn.Linear(4096, 4096, bias=False)
        self.gate_up, self.down = nn.Linear(4096, 28672, bias=False), nn.Linear(14336, 4096, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (48, 128)).transpose(1, 2).split([32, 8, 8], 1)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


@torch.no_grad()
def test_a_patched_block_agrees_with_the_plain_one():
    with torch.device("cuda"):
        plain = Block().half()
    hgemm.patch(patched := copy.deepcopy(plain))
    for tokens in (1, 32, 128, 512, 2048, 8192):
        x, graphs, outputs = torch.randn(1, tokens, 4096, dtype=torch.float16, device="cuda"), [], []
        for model in (plain, patched):
            model(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                outputs.append(model(x))
            graphs.append(graph)
        for graph in graphs:
            graph.replay()
        assert (outputs[0] - outputs[1]).float().norm() < 2e-3 * outputs[0].float().norm()

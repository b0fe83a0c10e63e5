import torch
from torch import nn

rows = 24
features = 40
hidden = 20


class Model(nn.Module):
    """A normalised input, projected and scaled."""

    def __init__(self, features, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(features)
        self.projection = nn.Linear(features, hidden)
        self.gate = torch.rand(hidden)

    def forward(self, x, scale):
        return self.projection(self.norm(x)) * self.gate * scale


def get_inputs():
    return [torch.rand(rows, features), 0.5]


def get_init_inputs():
    return [features, hidden]

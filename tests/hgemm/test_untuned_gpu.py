"""`hgemm.matmul` on shapes that no table holds."""

import pytest
import torch

import hgemm
from tests.hgemm.samples import UNTUNED

pytestmark = pytest.mark.gpu


def test_every_element_is_right():
    for gemm in UNTUNED:
        a, b = (torch.randn(rows, gemm.k, dtype=torch.float16, device="cuda") for rows in (gemm.m, gemm.n))
        exact = a.double() @ b.double().T
        allowed = 2 * (a @ b.T - exact).abs().max()
        assert (hgemm.matmul(a, b.T) - exact).abs().max() <= allowed, f"{gemm.shape}: {hgemm.explain(a, b.T)}"

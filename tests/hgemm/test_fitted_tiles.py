"""Tiles that are sized to fill whole waves."""

import random
from dataclasses import replace

import pytest

from hgemm.card import H100
from hgemm.fitted_tiles import fitted_schedules
from hgemm.gemm import Gemm


def layers(count):
    rng = random.Random(0)
    for _ in range(count):
        yield Gemm(round(2 ** rng.uniform(6.1, 11.5)), 128 * rng.randrange(24, 300), 64 * rng.randrange(48, 300))


def test_the_best_keeps_most_of_the_card_busy():
    for gemm in layers(200):
        best = fitted_schedules(gemm, H100)[0]
        waves = -(-best.work(gemm, H100).tiles // H100.sms)
        assert gemm.m * gemm.n * best.split / (waves * H100.sms * best.m * best.n) > (0.7 if gemm.m > 256 else 0.4)


@pytest.mark.parametrize("epilogue", ["none", "bias", "swiglu"])
def test_all_are_legal_and_a_few_hundred_tokens_read_each_weight_side_by_side(epilogue):
    """Blocks that read it at different times took up to twice as long on an H200."""
    for gemm in (replace(each, epilogue=epilogue) for each in layers(40)):
        assert (found := fitted_schedules(gemm, H100))
        assert not any(each.why_illegal(gemm, H100) for each in found)
        assert gemm.m > 384 or all(each.swap or each.m >= gemm.m for each in found)


@pytest.mark.parametrize(
    "gemm", [Gemm(64, 4096, 4096), Gemm(4096, 4096, 4096), Gemm(200, 1024, 1024), Gemm(200, 4096, 4104)]
)
def test_other_products_get_none(gemm):
    assert fitted_schedules(gemm, H100) == []


@pytest.mark.parametrize(("k", "splits"), [(4096, {1}), (14336, {1, 2})])
def test_only_a_long_sum_is_split(k, splits):
    assert {each.split for each in fitted_schedules(Gemm(112, 4096, k), H100)} == splits


def test_an_older_card_gets_none():
    assert fitted_schedules(Gemm(200, 4096, 4096), replace(H100, capability=80)) == []

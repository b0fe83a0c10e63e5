"""The test and validation shapes are what this generator draws, so nobody chose them."""

import math
import random

from hgemm.gemm import Gemm
from hgemm.shapes import read_shapes

SEED = 7
COUNT = 50
RAGGED_SHARE = 0.3


def draw_lists() -> tuple[list[Gemm], list[Gemm]]:
    rng, taken = random.Random(SEED), set(read_shapes(["grid", "llm"]))

    def size(least: int, step: int) -> int:
        return step * round(math.exp(rng.uniform(math.log(least), math.log(16384))) / step)

    drawn: list[Gemm] = []
    while len(drawn) < 2 * COUNT:
        gemm = Gemm(size(16, 1 if rng.random() < RAGGED_SHARE else 8), size(64, 8), size(64, 8))
        if gemm.volume <= 2**36 and gemm not in taken:
            taken.add(gemm)
            drawn.append(gemm)
    return sorted(drawn[:COUNT]), sorted(drawn[COUNT:])


def test_the_shipped_lists_are_the_drawn_ones_and_share_nothing():
    assert (read_shapes(["test"]), read_shapes(["validation"])) == draw_lists()
    assert len(read_shapes(["test", "validation", "grid", "llm"])) == 2 * COUNT + len(read_shapes(["grid", "llm"]))

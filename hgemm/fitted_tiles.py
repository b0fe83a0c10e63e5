"""Hopper schedules for a large weight and some hundreds of tokens, with tiles that are sized to fill whole waves.

There the time follows the busiest SM's share of the result, which the cost model counts well. The listed tile sizes can
leave a fifth of the card idle.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from hgemm.card import Card
from hgemm.estimate import estimate_us
from hgemm.families.base import Schedule, cdiv
from hgemm.families.hopper import Hopper
from hgemm.families.hopper_moves import narrowest
from hgemm.gemm import ELEMENT_BYTES, Gemm

LARGE_WEIGHT = 2**23
"""In elements."""
_TOKENS = range(65, 3073)
_STEP = 64  # Of K. Other rows straddle cache lines.
_LEAST_SPLIT_K = 8192  # Halves of a shorter sum were slower than PyTorch on every shape that we timed.
_WIDTHS = range(40, 257)
_WAVE_COUNTS = 3  # For each height of tile: the fewest waves that its widest tile allows, and the next ones.
_MOST_STAGES, _LEAST_STAGES, _LEAST_SPLIT_STAGES = 12, 4, 6
# Up to so many tokens, blocks that read the same weights must start side by side, which those of a swapped tile do.
_SIDE_BY_SIDE = 384


def fitted_schedules(gemm: Gemm, card: Card) -> list[Schedule]:
    """The fastest by estimate first. There are none for other kinds of product, or for other cards."""
    if gemm.m not in _TOKENS or gemm.n * gemm.k < LARGE_WEIGHT or gemm.k % _STEP or gemm.layout != "tn":
        return []
    kinds = itertools.product((1, 0), (64, 128, 192, 256), (1, 2) if gemm.k >= _LEAST_SPLIT_K else (1,))
    tiles = (
        tile
        for swap, m, split in kinds
        if swap or m >= gemm.m or gemm.m > _SIDE_BY_SIDE
        for tile in _tiles(gemm, card, swap, m, split)
    )
    found = dict.fromkeys(filter(None, (_deepest(tile, gemm, card) for tile in tiles)))
    return sorted((each.hastened(card) for each in found), key=lambda each: estimate_us(each, gemm, card))


def _tiles(gemm: Gemm, card: Card, swap: int, m: int, split: int) -> Iterator[Hopper]:
    """For a few numbers of waves, the narrowest tile that needs no more. Split and low ones must fit in one wave."""
    rows, columns = (gemm.n, gemm.m) if swap else (gemm.m, gemm.n)
    down = cdiv(rows, m) * split
    fewest = cdiv(down * cdiv(columns, _WIDTHS[-1] if m <= 128 else 192), card.sms)
    for waves in range(fewest, 2 if split > 1 or m == 64 else fewest + _WAVE_COUNTS):
        across = min(waves * card.sms // down, max(1, columns // _WIDTHS[0]))
        # A tile that is not swapped leaves through TMA only if its width is a multiple of 16.
        if (n := narrowest(columns, across, 1 if swap else 2)) in _WIDTHS:
            persists = down * cdiv(columns, n) > card.sms
            group, staged = (1 if swap else 8) * persists, int(swap and not persists and split == 1)
            stages = min(_MOST_STAGES, card.shared_bytes // ((m + n) * _STEP * ELEMENT_BYTES))
            yield Hopper(m, n, _STEP, swap, split, 0, 1, 1, group, max(2, stages), staged=staged)


def _deepest(tile: Hopper, gemm: Gemm, card: Card) -> Hopper | None:
    """With as many stages as fit beside its other needs, if those are enough."""
    counts = range(tile.stages, (_LEAST_SPLIT_STAGES if tile.split > 1 else _LEAST_STAGES) - 1, -1)
    tries = (replace(tile, stages=count) for count in counts)
    return next((each for each in tries if each.why_illegal(gemm, card) is None), None)

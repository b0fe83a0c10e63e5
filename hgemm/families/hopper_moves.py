"""Changes to a Hopper schedule that lead out of the lists. Each is a guess, and may be illegal."""

import itertools
from collections.abc import Mapping

from hgemm.families.base import cdiv
from hgemm.gemm import Gemm

Move = dict[str, int]

_FULL_ENOUGH = 0.7  # The share of a wave's SMs that have a tile.


def narrowest(columns: int, tiles: int, cm: int) -> int:
    """The least `n` of which so many tiles cover the columns."""
    return cdiv(columns, 8 * cm * tiles) * 8 * cm


def for_swiglu(now: Mapping[str, int], gemm: Gemm) -> list[Move]:
    """Towards a tile that holds its gates and their ups, the smallest change first."""
    if not now["swap"]:
        step = 128 if gemm.layout == "nn" else 32
        return [{"cm": 1}, {"n": cdiv(now["n"], step) * step}, {"m": 128, "n": 128}]
    taller = {"m": 128, "n": now["n"] if now["n"] <= 192 else narrowest(now["n"], 2, now["cm"])}
    return [taller | {"split": 2 * now["split"]}, taller, taller | {"k": 64}]


def options(now: Mapping[str, int], gemm: Gemm, several_waves: bool) -> list[Move]:
    """Each option by itself, with what it needs."""
    widths = (128,) if gemm.epilogue == "swiglu" else (128, 192)  # A wider ping-pong tile would spill registers.
    tiles: list[Move] = [{}, {"m": 64}, *({"m": 128, "n": n} for n in widths)] if several_waves else []
    return [
        *({name: 1 - now.get(name, 0)} for name in ("once", "dual", "staged")),
        *({"eager": level} for level in (0, 1, 2)),
        {"swap": 1 - now["swap"], "staged": 1 - now["swap"], "group": 0, "pingpong": 0},
        *({"pingpong": 1, "group": now["group"] or 8, "spread": 0, **tile} for tile in tiles),
    ]


def spanning_tokens(gemm: Gemm, sms: int) -> list[Move]:
    """Swapped tiles, of which one or two span a few hundred tokens, and which fill the card in one or two waves.

    Each weight then goes to one block, or to two that start side by side, so that L2 need not keep it.
    """
    if not 64 < gemm.m <= 512 < gemm.n:
        return []
    plain = {"swap": 1, "k": 64, "stages": 12, "spread": 0, "group": 0, "cm": 1, "cn": 1, "eager": 0, "pingpong": 0}
    moves = []
    for m, across, split in itertools.product((64, 128, 192, 256), (1, 2), (1, 2)):
        blocks = cdiv(gemm.n, m) * across * split
        if blocks <= 2 * sms // split and blocks >= _FULL_ENOUGH * cdiv(blocks, sms) * sms:
            tile = plain | {"m": m, "n": narrowest(gemm.m, across, 1), "split": split, "staged": int(split == 1)}
            moves.append(tile | {"once": int(across == 1)})
            if split == 1:
                multicast = {"cn": 2} if across == 2 else {"cm": 2, "n": narrowest(gemm.m, 1, 2)}
                moves.append(tile | multicast | {"once": 1})
    return moves

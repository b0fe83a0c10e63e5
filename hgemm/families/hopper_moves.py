"""Changes to a Hopper schedule that lead out of the lists. Each is a guess, and may be illegal."""

from collections.abc import Mapping

from hgemm.families.base import cdiv
from hgemm.gemm import Gemm

Move = dict[str, int]

_SHORT_K, _LEAST_PINGPONG_RESULTS = 1024, 2**20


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
    return [
        *({name: 1 - now.get(name, 0)} for name in ("once", "dual", "staged")),
        {"swap": 1 - now["swap"], "staged": 1 - now["swap"], "group": 0, "pingpong": 0},
        *_by_turns(now, gemm, several_waves),
    ]


def _by_turns(now: Mapping[str, int], gemm: Gemm, several_waves: bool) -> list[Move]:
    """Ping-pong needs two tiles for each SM. Where K is short, that is worth making the tiles smaller for."""
    widths = (128,) if gemm.epilogue == "swiglu" else (128, 192)  # A wider ping-pong tile would spill registers.
    tiles: list[Move] = [{}, {"m": 64}, *({"m": 128, "n": n} for n in widths)] if several_waves else []
    if gemm.k <= _SHORT_K and gemm.m * gemm.n >= _LEAST_PINGPONG_RESULTS:
        alone = {"k": 64, "swap": 0, "staged": 0, "split": 1, "cm": 1, "cn": 1, "stages": 8}
        tiles += [alone | {"m": 64, "n": n} for n in (64, 128)]
    return [{"pingpong": 1, "group": now["group"] or 8, "spread": 0, **tile} for tile in tiles]

"""Expected times on a product that was never tuned: from the table's predictor, or else from nearby tuned shapes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hgemm.estimate import estimate_us, rough_us
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, neighbours
from hgemm.table import Table, distance

_NEARBY = 8
_MAX_DISTANCE = 6.0
_UNTRIED_PENALTY = 1.08  # A schedule that won nowhere nearby must look clearly better than one that did.
_TORCH_OVER_TUNED = 1.02
_LINE_ELEMENTS = 64


@dataclass(frozen=True)
class Forecast:
    ours_us: dict[Schedule, float]
    torch_us: float
    source: str


def forecast(gemm: Gemm, table: Table, also: Sequence[Schedule] = ()) -> Forecast | str:
    """For a product with no epilogue, or why nothing can be said of it. The schedules in `also` are given a time too.

    `table` holds only times of plain products on the device clock, as that is what the cost model describes.
    """
    predictor = table.predictor
    # M has been rounded up to the end of its range, which may lie just past the predictor's.
    if predictor and predictor.covers(replace(gemm, m=gemm.m - gemm.m // 8)):
        wider = replace(predictor, repertoire=(*predictor.repertoire, *also))
        if ours_us := wider.schedules_us(gemm):
            return Forecast(ours_us, _TORCH_OVER_TUNED * predictor.baseline_us(gemm), "the table's predictor expects")
    return _from_neighbours(gemm, table, also)


def _from_neighbours(gemm: Gemm, table: Table, also: Sequence[Schedule]) -> Forecast | str:
    """Each neighbour's measured time calibrates the cost model for its schedule, and for the variations of it."""
    card = table.card
    if gemm.size_class != "small" and gemm.k % _LINE_ELEMENTS:
        return f"K is not a multiple of {_LINE_ELEMENTS}, where other shapes are a poor guide"
    nearby = [pair for pair in table.nearby(gemm, _NEARBY) if distance(gemm, pair[0]) <= _MAX_DISTANCE]
    if not nearby:
        return "no tuned shape is near this one"
    ours_us: dict[Schedule, float] = {}
    for other, schedule in reversed(nearby):
        scale = table.entries[other].device_us / estimate_us(schedule, other, card)
        for variation in neighbours(schedule, gemm, card):
            ours_us.setdefault(variation, _UNTRIED_PENALTY * scale * estimate_us(variation, gemm, card))
        ours_us[schedule] = scale * estimate_us(schedule, gemm, card)
    for schedule in also:
        ours_us.setdefault(schedule, scale * estimate_us(schedule, gemm, card))
    baseline_us = rough_us(gemm, card) * statistics.geometric_mean(
        table.entries[other].baseline_us / rough_us(other, card) for other, _ in nearby[:4]
    )
    return Forecast(ours_us, _TORCH_OVER_TUNED * baseline_us, f"shapes near {nearby[0][0].shape} suggest")

"""Chooses the kernel for a product: the table's own, one that is expected to beat PyTorch, or none."""

import statistics
from dataclasses import dataclass, replace
from typing import get_args

from hgemm.estimate import estimate_us, rough_us
from hgemm.families.base import rows_aligned
from hgemm.gemm import Dtype, Gemm
from hgemm.schedules import Schedule, neighbours
from hgemm.table import Table, distance

_NEARBY = 8
_MAX_DISTANCE = 6.0
_UNTRIED_PENALTY = 1.08  # A schedule that won nowhere nearby must look clearly better than one that did.
_TORCH_OVER_TUNED = 1.02
_LINE_ELEMENTS = 64


@dataclass(frozen=True)
class Choice:
    kernel: Schedule | str | None
    """A schedule, a candidate's source, or None for PyTorch."""
    reason: str

    @property
    def fallback(self) -> bool:
        return self.kernel is None

    def __str__(self) -> str:
        name = "PyTorch" if self.kernel is None else "a CUDA file" if isinstance(self.kernel, str) else self.kernel
        return f"{name}: {self.reason}"


def choose(gemm: Gemm, table: Table) -> Choice:
    if entry := table.entries.get(gemm):
        origin = entry.found_by.replace("_", " ")
        return Choice(entry.kernel, f"tuned for this shape ({origin}), at {entry.speedup:.2f} times cuBLASLt tuned")
    if not table.entries:
        return Choice(None, f"there is no table for {table.card.name}; `gemmsmith tune` makes one")
    for dtype in get_args(Dtype):
        if (entry := table.entries.get(replace(gemm, dtype=dtype))) and isinstance(entry.kernel, Schedule):
            return Choice(entry.kernel, f"tuned for this shape in {dtype}")
    if not rows_aligned(gemm):
        return Choice(None, "N or K is not a multiple of 8, and this shape was not tuned")
    predictor = table.predictor
    if predictor and predictor.covers(gemm) and (ours_us := predictor.schedules_us(gemm)):
        return _faster(ours_us, predictor.baseline_us(gemm), "the table's predictor expects")
    return _from_neighbours(gemm, table)


def _from_neighbours(gemm: Gemm, table: Table) -> Choice:
    """Each neighbour's measured time calibrates the cost model for its schedule, and for the variations of it."""
    card = table.card
    if gemm.size_class != "small" and gemm.k % _LINE_ELEMENTS:
        return Choice(None, f"K is not a multiple of {_LINE_ELEMENTS}, where other shapes are a poor guide")
    nearby = [pair for pair in table.nearby(gemm, _NEARBY) if distance(gemm, pair[0]) <= _MAX_DISTANCE]
    if not nearby:
        return Choice(None, "no tuned shape is near this one")
    ours_us: dict[Schedule, float] = {}
    for other, schedule in reversed(nearby):
        scale = table.entries[other].device_us / estimate_us(schedule, other, card)
        for variation in neighbours(schedule, gemm, card):
            ours_us.setdefault(variation, _UNTRIED_PENALTY * scale * estimate_us(variation, gemm, card))
        ours_us[schedule] = scale * estimate_us(schedule, gemm, card)
    baseline_us = rough_us(gemm, card) * statistics.geometric_mean(
        table.entries[other].baseline_us / rough_us(other, card) for other, _ in nearby[:4]
    )
    return _faster(ours_us, baseline_us, f"shapes near {nearby[0][0].shape} suggest")


def _faster(ours_us: dict[Schedule, float], baseline_us: float, source: str) -> Choice:
    best, torch_us = min(ours_us, key=ours_us.__getitem__), _TORCH_OVER_TUNED * baseline_us
    reason = f"{source} {ours_us[best]:.1f} us for ours and {torch_us:.1f} us for PyTorch"
    return Choice(best if ours_us[best] <= torch_us else None, reason)

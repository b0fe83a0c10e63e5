"""Chooses the kernel for a product: the table's own, one from a nearby shape, or none."""

import statistics
from dataclasses import dataclass

from hgemm.card import Card
from hgemm.estimate import estimate_us
from hgemm.families.base import rows_aligned
from hgemm.gemm import Gemm
from hgemm.roofline import roofline_us
from hgemm.schedules import Schedule, neighbours
from hgemm.table import Table, distance

_NEARBY = 8
_MAX_DISTANCE = 6.0
_UNTRIED_PENALTY = 1.08  # A schedule that won nowhere nearby must look clearly better than one that did.
_LIBRARY_START_US = 2.4
# `torch.matmul` takes 1.03 times as long as cuBLASLt tuned, and loses to partial tiles off the grid as we do.
_TORCH_OVER_TUNED = 1.1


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
    card = table.card
    if entry := table.entries.get(gemm):
        origin = entry.found_by.replace("_", " ")
        return Choice(entry.kernel, f"tuned for this shape ({origin}), at {entry.speedup:.2f} times cuBLASLt tuned")
    if not table.entries:
        return Choice(None, f"there is no table for {card.name}; `gemmsmith tune` makes one")
    if not rows_aligned(gemm):
        return Choice(None, "N or K is not a multiple of 8, and this shape was not tuned")
    nearby = [pair for pair in table.nearby(gemm, _NEARBY) if distance(gemm, pair[0]) <= _MAX_DISTANCE]
    if not nearby:
        return Choice(None, "no tuned shape is near this one")
    closest, its_schedule = nearby[0]
    if (closest.shape, closest.layout) == (gemm.shape, gemm.layout):
        return Choice(its_schedule, f"tuned for this shape in {closest.dtype}")

    # Each neighbour's measured time calibrates the cost model for its schedule, and for the variations of it.
    ours_us: dict[Schedule, float] = {}
    for other, schedule in reversed(nearby):
        scale = table.entries[other].device_us / estimate_us(schedule, other, card)
        for variation in neighbours(schedule, gemm, card):
            ours_us.setdefault(variation, _UNTRIED_PENALTY * scale * estimate_us(variation, gemm, card))
        ours_us[schedule] = scale * estimate_us(schedule, gemm, card)
    best = min(ours_us, key=ours_us.__getitem__)
    torch_us = _TORCH_OVER_TUNED * statistics.geometric_mean(
        table.entries[other].baseline_us * _smooth_us(gemm, card) / _smooth_us(other, card) for other, _ in nearby[:4]
    )
    reason = f"shapes near {closest.shape} suggest {ours_us[best]:.1f} us for ours and {torch_us:.1f} us for PyTorch"
    return Choice(best if ours_us[best] <= torch_us else None, reason)


def _smooth_us(gemm: Gemm, card: Card) -> float:
    return _LIBRARY_START_US + 1.3 * roofline_us(gemm, card)

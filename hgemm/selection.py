"""Chooses the kernel for a product: the table's own, one that is expected to beat PyTorch, or none.

A product that was not tuned takes the choice made for the end of its range of M, so a weight needs few kernels. A
choice depends on the product and the table alone, and never on what ran before.
"""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from hgemm.estimate import estimate_us
from hgemm.families.base import rows_aligned
from hgemm.fitted_tiles import LARGE_WEIGHT, fitted_schedules
from hgemm.forecast import forecast
from hgemm.gemm import ELEMENT_BYTES, Dtype, Gemm
from hgemm.schedules import Schedule, adapted
from hgemm.table import Entry, Table

MAX_ROWS = 16384
_RANGE_ENDS = (
    *(8, 16, 32, 48, 64),
    *(start + start * step // 4 for start in (64, 128) for step in range(1, 5)),
    *(start + start * step // 8 for start in (256, 512, 1024, 2048, 4096, 8192) for step in range(1, 9)),
)

_LEAST_SPEEDUP = 0.96  # Over cuBLASLt tuned, which PyTorch trails by a few percent.
# Here cuBLASLt tuned gains more than that by taking B as [K,N], a choice that the caller's PyTorch does not have.
_OTHER_LAYOUT_ROWS, _LEAST_SPEEDUP_OVER_OTHER_LAYOUT = range(128, 257), 0.9
_MEMORY_BOUND_ROWS = 128  # Up to here, a large weight takes about as long whatever M is.
_SHORTEST_KERNEL_US = 1.0
# With more rows, only short kernels gain as forecast. Longer ones gained nothing on average, and lost up to a fifth.
_SHORT_US, _DOUBT = 6, 1.2
# Where arithmetic limits a product, tiles that are fitted to the end of its range spend time on rows that it lacks.
_ARITHMETIC_BOUND_ROWS, _LEAST_FILL = 384, 0.98
# How much faster another schedule must look to displace one that the weight has, or one tuned for a few more rows.
_WORTH_A_VARIANT, _WORTH_LEAVING_A_TUNED = 1.05, 1.08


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


@dataclass(frozen=True)
class _Range:
    """What is known of the last product in a range of M."""

    reason: str
    schedule: Schedule | None = None
    """Our best, whether or not it beats its rival."""
    ours_us: float = math.inf
    rival_us: float = 0
    """The time of what would run in its place."""
    in_chain: bool = False
    """Both were measured on the chain clock."""
    least_rows: int = 1
    """Products in the range that have fewer go to the rival."""


def choose(gemm: Gemm, table: Table) -> Choice:
    return Selector(table).choose(gemm)


def _pytorch_us(gemm: Gemm, entry: Entry) -> float:
    """The most that PyTorch is expected to take, given the time of cuBLASLt tuned."""
    other_layout = gemm.layout == "tn" and gemm.m in _OTHER_LAYOUT_ROWS and gemm.n * gemm.k >= LARGE_WEIGHT
    return entry.baseline_us / (_LEAST_SPEEDUP_OVER_OTHER_LAYOUT if other_layout else _LEAST_SPEEDUP)


class Selector:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._ranges: dict[Gemm, _Range] = {}

    def choose(self, gemm: Gemm, constant_b: bool = False) -> Choice:
        """`constant_b` promises that no work in flight is writing B, which a `chained=2` schedule relies on."""
        choice = self._choose(gemm)
        if isinstance(choice.kernel, Schedule) and choice.kernel.chained == 2 and not constant_b:
            waiting = replace(choice.kernel, chained=1)
            problem = waiting.why_illegal(gemm, self.table.card)
            return Choice(None, problem) if problem else Choice(waiting, choice.reason)
        return choice

    def covering(self, largest: Gemm) -> list[Gemm]:
        """Products that between them use every kernel that is chosen for any M up to this one's."""
        ends = [*(end for end in self._ends(largest) if end < largest.m), largest.m]
        # A tuned M may have a kernel to itself, so the M before it stands for the rest of its range.
        gemms = [replace(largest, m=m) for m in sorted({max(1, end - less) for end in ends for less in (0, 1)})]
        # PyTorch adds a bias in its own kernel. Any other epilogue that is not fused follows our plain product.
        apart = [each for each in gemms if each.epilogue in ("residual", "swiglu") and self.choose(each).fallback]
        return [*gemms, *(replace(each, epilogue="none") for each in apart)]

    def _choose(self, gemm: Gemm) -> Choice:
        if tuned := self._tuned(gemm, files=True):
            dtype, entry = tuned
            how = f"({entry.found_by.replace('_', ' ')})" if dtype == gemm.dtype else f"in {dtype}"
            reason = f"tuned for this shape {how}, at {entry.speedup:.2f} times cuBLASLt tuned"
            return Choice(entry.kernel if entry.device_us <= _pytorch_us(gemm, entry) else None, reason)
        if not self.table.entries:
            return Choice(None, f"there is no table for {self.table.card.name}; `gemmsmith tune` makes one")
        if not rows_aligned(gemm):
            return Choice(None, "K or the result's width is not a multiple of 8, and this shape was not tuned")
        ends = self._ends(gemm)
        end = ends[min(bisect.bisect_left(ends, gemm.m), len(ends) - 1)]
        found = self._range(replace(gemm, m=end))
        if found.schedule is None or found.ours_us > found.rival_us:
            return Choice(None, found.reason)
        if gemm.m < found.least_rows:
            return Choice(None, f"our tiles are sized for M={end}, and would waste work below M={found.least_rows}")
        # Trimmed as for an odd M, one kernel serves the whole range, and loads no more than at its end.
        schedule = found.schedule.trimmed(replace(gemm, m=(end - 1) | 1))
        problem = schedule.why_illegal(gemm, self.table.card)
        return Choice(None, problem) if problem else Choice(schedule, found.reason)

    def _tuned(self, gemm: Gemm, *, files: bool) -> tuple[Dtype, Entry] | None:
        """fp16 and bf16 use each other's schedules. A CUDA file serves only its own product."""
        for dtype in (gemm.dtype, *(get_args(Dtype) if gemm.accumulator == "fp32" else ())):
            entry = self.table.entries.get(replace(gemm, dtype=dtype))
            if entry and ((files and dtype == gemm.dtype) or isinstance(entry.kernel, Schedule)):
                return dtype, entry
        return None

    def _ends(self, gemm: Gemm) -> list[int]:
        return sorted({*_RANGE_ENDS, *self._tuned_rows(gemm)})

    def _range(self, last: Gemm) -> _Range:
        if last not in self._ranges:
            self._ranges[last] = self._measured(last, last.m) or self._unmeasured(last)
        return self._ranges[last]

    def _measured(self, last: Gemm, rows: int) -> _Range | None:
        """From the weight's entry for so many rows, if it has one that can compute `last`."""
        if not (tuned := self._tuned(known := replace(last, m=rows), files=False)):
            return None
        entry = tuned[1]
        if not isinstance(entry.kernel, Schedule) or entry.kernel.why_illegal(last, self.table.card):
            return None
        reason = f"tuned for {known.shape}, at {entry.speedup:.2f} times cuBLASLt tuned"
        times_us = entry.device_us, _pytorch_us(known, entry)
        return _Range(reason, replace(entry.kernel, fixed=0), *times_us, in_chain=entry.clock == "chain")

    def _unmeasured(self, last: Gemm) -> _Range:
        """A kernel tuned for a few more rows comes first if no forecast can see what it gains, or none can be made."""
        most = min(_MEMORY_BOUND_ROWS, max(16, 2 * last.m))
        longer = (self._measured(last, rows) for rows in self._tuned_rows(last) if last.m < rows <= most)
        near = next(filter(None, longer), None)
        if near and (near.in_chain or last.epilogue != "none"):
            return near
        expected = (self._fitted(last) or self._forecast(last)) if last.epilogue == "none" else self._fused(last)
        return expected if expected.schedule else near or expected

    def _fitted(self, last: Gemm) -> _Range | None:
        """These are level with cuBLASLt tuned on average, and no forecast tells which of them will lose."""
        card = self.table.card
        if best := next((each for each in fitted_schedules(last, card) if self.table.allows(each, last)), None):
            reason, ours_us = f"at M={last.m}, its tiles fill the card best", estimate_us(best, last, card)
            least_rows = math.ceil(_LEAST_FILL * last.m) if last.m > _ARITHMETIC_BOUND_ROWS else 1
            return _Range(reason, best, ours_us, ours_us / _LEAST_SPEEDUP, least_rows=least_rows)
        return None

    def _forecast(self, last: Gemm) -> _Range:
        """Keeps to a schedule that the weight has already, unless another looks clearly faster."""
        known = {each: margin for each, margin in self._variants(last).items() if self.table.allows(each, last)}
        expected = forecast(last, self._plain, [each.listed() for each in known])
        if isinstance(expected, str):
            return _Range(expected)
        ours_us = {each: us for each, us in expected.ours_us.items() if self.table.allows(each, last)}
        ours_us |= {each: expected.ours_us[each.listed()] for each in known if each.listed() in expected.ours_us}
        if not ours_us:
            return _Range("no schedule that suits this shape is safe on part of a card")
        best = min(ours_us, key=lambda each: ours_us[each] / known.get(each, 1))
        times = f"{ours_us[best]:.1f} us for ours and {expected.torch_us:.1f} us for PyTorch"
        doubt = _DOUBT if last.m > _MEMORY_BOUND_ROWS and ours_us[best] > _SHORT_US else 1
        times += f", and a product like this must look {doubt} times as fast" if doubt > 1 else ""
        reason = f"at M={last.m}, {expected.source} {times}"
        return _Range(reason, best.hastened(self.table.card), doubt * ours_us[best], expected.torch_us)

    def _variants(self, last: Gemm) -> dict[Schedule, float]:
        """The weight's tuned schedules, and those of its longer ranges up to the next power of two, with margins."""
        variants: dict[Schedule, float] = {}
        for rows in self._tuned_rows(last):
            if (measured := self._measured(last, rows)) and measured.schedule:
                margin = _WORTH_LEAVING_A_TUNED if last.m < rows <= 2 * last.m else _WORTH_A_VARIANT
                variants[measured.schedule] = max(margin, variants.get(measured.schedule, 0))
        for end in self._ends(last):
            if last.m < end <= 1 << (last.m - 1).bit_length() and (found := self._range(replace(last, m=end)).schedule):
                variants.setdefault(found, _WORTH_A_VARIANT)
        return variants

    def _fused(self, last: Gemm) -> _Range:
        """The plain product's schedule, changed as far as the epilogue needs."""
        card, plain = self.table.card, self._range(product := replace(last, epilogue="none"))
        if plain.schedule is None:
            return plain
        schedule = adapted(plain.schedule, last, card)
        if schedule is None or not self.table.allows(schedule, last):
            return _Range(f"the schedule that suits this shape cannot take the {last.epilogue} epilogue")
        slowdown = max(1, estimate_us(schedule, product, card) / estimate_us(plain.schedule, product, card))
        rival_us, least_rows = plain.rival_us, plain.least_rows
        if last.epilogue != "bias":  # The faster plain product, and a kernel that reads its result.
            reading_us = _SHORTEST_KERNEL_US + last.m * last.n * ELEMENT_BYTES / (card.memory_gbps * 1e3)
            rival_us, least_rows = min(plain.ours_us, plain.rival_us) + reading_us, 1
        cost = f"; fusing {last.epilogue} is expected to take {slowdown:.2f} times as long" if slowdown > 1.005 else ""
        reason = f"with no epilogue, {plain.reason}{cost}"
        return _Range(reason, schedule, slowdown * plain.ours_us, rival_us, least_rows=least_rows)

    def _tuned_rows(self, gemm: Gemm) -> list[int]:
        return self._rows_by_weight.get((gemm.n, gemm.k, gemm.layout), [])

    @cached_property
    def _rows_by_weight(self) -> dict[tuple[int, int, str], list[int]]:
        rows = defaultdict(set)
        for gemm in self.table.entries:
            rows[gemm.n, gemm.k, gemm.layout].add(gemm.m)
        return {weight: sorted(each) for weight, each in rows.items()}

    @cached_property
    def _plain(self) -> Table:
        """What a forecast can learn from."""
        entries = {
            gemm: entry
            for gemm, entry in self.table.entries.items()
            if (gemm.epilogue, entry.clock) == ("none", "device") and isinstance(entry.kernel, Schedule)
        }
        return replace(self.table, entries=entries)

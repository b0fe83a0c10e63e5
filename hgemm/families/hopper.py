"""Schedules of the Hopper family: TMA loads, WGMMA, and a producer warp feeding an mbarrier pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

from hgemm.card import Card
from hgemm.families import hopper_moves
from hgemm.families.base import MAX_GRID_YZ, MAX_WORKSPACE_BYTES, Schedule, Work, cdiv, half_sm_bytes, rows_aligned
from hgemm.families.hopper_block import Block
from hgemm.families.hopper_source import Source
from hgemm.gemm import Gemm

_MAX_CLUSTER = 8
_LISTED_SWAP = 128  # The longest side of a swapped tile that the lists hold.
_MOST_TRIMMED_ROWS = 1024  # Beyond this, few tiles lie at an edge, and arithmetic hides their slow loads.


def _can_trim_b(gemm: Gemm) -> bool:
    return gemm.layout == "tn" and gemm.epilogue != "swiglu"


@dataclass(frozen=True)
class Hopper(Schedule):
    family: ClassVar[str] = "hopper"
    CHOICES: ClassVar[Mapping[str, tuple[int, ...]]] = {
        "m": (64, 128, 192, 256),
        "n": (8, 16, 32, 64, 96, 112, 128, 144, 160, 192, 224, 256),
        "k": (64, 128),
        "swap": (0, 1),
        "split": (1, 2, 3, 4, 6, 8, 16),
        "spread": (0, 1, 2),
        "cm": (1, 2),
        "cn": (1, 2),
        "group": (0, 1, 4, 8, 16),
        "stages": (2, 3, 4, 5, 6, 8, 12),
    }
    OPTIONS: ClassVar[Mapping[str, tuple[int, ...]]] = {
        **dict.fromkeys(("once", "dual"), (0, 1)),
        "eager": (0, 1, 2),
        **dict.fromkeys(("staged", "pingpong"), (0, 1)),
        "trim": (0, 1, 2),
        **Schedule.OPTIONS,
    }
    RANGES: ClassVar[Mapping[str, range]] = {"n": range(8, 257, 8), "stages": range(2, 16)}

    m: int
    n: int
    k: int
    swap: int
    """Compute the transpose of C, so that the tile's side `n`, and the order of launch, run along a small M."""
    split: int
    """Blocks that share a tile's K range."""
    spread: int
    """They add up through the workspace, not as a cluster. That is slower, but can use every SM.

    With 1 a tile's blocks are launched side by side. With 2 a K range's are, so that they share what they load.
    For persistent blocks, 1 splits the tiles of the last wave alone, with the SMs that it would leave idle.
    """
    cm: int
    cn: int
    """Neighbouring tiles along m and n that form a cluster, and load what they have in common once."""
    group: int
    """0 gives each tile a block. Otherwise blocks persist, and walk bands of this many tile rows."""
    stages: int

    once: int = field(default=0, kw_only=True)
    """L2 drops B first, at any shape."""
    dual: int = field(default=0, kw_only=True)
    """A and B each have a producer warp, as they always do under `chained=2`."""
    eager: int = field(default=0, kw_only=True)
    """The first stage is sent for before the other barriers are made: by the producer, or with 2 by the first warp."""
    staged: int = field(default=0, kw_only=True)
    """A swapped tile leaves through shared memory and TMA."""
    pingpong: int = field(default=0, kw_only=True)
    """Two consumers take whole tiles by turns, so that one writes its results while the other multiplies."""
    trim: int = field(default=0, kw_only=True)
    """1 loads no rows past the end of A, which TMA is slow to fill with zeros. 2 does the same for B."""

    @property
    def shares_last_wave(self) -> bool:
        return self.group > 0 and self.spread == 1

    @property
    def cluster_depth(self) -> int:
        return 1 if self.spread else self.split

    @cached_property
    def _plain_block(self) -> Block:
        return Block(self, gated=False)

    def _block(self, gemm: Gemm) -> Block:
        return Block(self, gated=True) if gemm.epilogue == "swiglu" else self._plain_block

    def _blocks(self, gemm: Gemm) -> int:
        rows, columns = (gemm.n, gemm.m) if self.swap else (gemm.m, gemm.n)
        return cdiv(rows, self.m * self.cm) * cdiv(columns, self.n * self.cn) * self.cm * self.cn * self.split

    def why_unbuildable(self, card: Card) -> str | None:
        if card.capability != 90:
            return f"the hopper family needs compute capability 9.0, which {card.name} lacks"
        if self.cluster_depth * self.cm * self.cn > _MAX_CLUSTER:
            return f"split * cm * cn is the cluster's size, and may be {_MAX_CLUSTER} at most"
        if self.shares_last_wave and (self.swap or min(self.m, self.n) < 128 or self.n % 16):
            return "spread=1 with persistent blocks needs swap=0, a tile of at least 128x128 and n a multiple of 16"
        if self.spread == 1 and not self.group and (self.split < 3 or self.cm * self.cn > 2):
            return "spread=1 needs split >= 3 and cm * cn <= 2, or persistent blocks"
        if self.spread == 2 and (self.split < 2 or self.cm * self.cn > 1):
            return "spread=2 needs split >= 2, cm=1 and cn=1"
        if self.group and (self.split > 1 or self.cm * self.cn > 2):
            return "persistent blocks (group > 0) need split=1 and cm * cn <= 2"
        if self.n < 64 and not self.swap and (self.m > 128 or self.group):
            return "n < 64 needs m <= 128 and group=0, unless swapped"
        if self.n % (8 * self.cm):
            return "cm=2 halves the n side, which must then be a multiple of 16"
        if (together := self.split * self.cm * self.cn) > card.sms:
            return f"{together} of its blocks wait for one another, and {card.name} has {card.sms} SMs"
        return self._why_options_clash() or self._plain_block.why_impossible(card)

    def _why_options_clash(self) -> str | None:
        if self.chained and self.spread == 2:
            return "spread=2 is a cooperative launch, which cannot be chained"
        if self.dual and self.chained == 2:
            return "chained=2 has two producers already: leave dual out"
        if self.eager and (self.chained or self.shares_last_wave or self.cm * self.cn > 1):
            return f"eager={self.eager} needs chained=0, cm=1 and cn=1, and spread=0 if blocks persist"
        if self.staged and (not self.swap or self.group or self.split > 1):
            return "staged=1 needs swap=1, group=0 and split=1"
        if self.pingpong and (not self.group or self.spread or self.m > 128):
            return "pingpong=1 needs group > 0, spread=0 and m <= 128"
        return None

    def _why_not_gated(self, gemm: Gemm, card: Card) -> str | None:
        if self.swap and self.m % 128:
            return "swiglu under swap=1 needs m=128 or 256, for 64 gates and their ups in each consumer"
        if not self.swap and self.n % (
            step := 128 if gemm.layout == "nn" else 32 if self.shares_last_wave else 16 * self.cm
        ):
            return f"swiglu halves the n side, which must here be a multiple of {step}"
        return self._block(gemm).why_impossible(card)

    def why_unfit(self, gemm: Gemm, card: Card) -> str | None:
        if not rows_aligned(gemm):
            return "TMA needs K and C's width to be multiples of 8"
        if gemm.epilogue == "swiglu" and (reason := self._why_not_gated(gemm, card)):
            return reason
        if self.trim == 2 and not _can_trim_b(gemm):
            return "trim=2 needs B stored as [N,K], and no swiglu"
        if gemm.layout == "nn" and not self.swap and self.n % 64:
            return "with B stored as [K,N], n must be a multiple of 64"
        if cdiv(gemm.k, self.k) < self.split:
            return f"K={gemm.k} is too short to split {self.split} ways in steps of {self.k}"
        if self.spread == 2 and self._blocks(gemm) > card.sms:
            return f"spread=2 needs an SM for each of its {self._blocks(gemm)} blocks, and {card.name} has {card.sms}"
        if self.spread and not self.group and self._blocks(gemm) * self._block(gemm).inbox_bytes > MAX_WORKSPACE_BYTES:
            return f"spreading the split needs over {MAX_WORKSPACE_BYTES >> 20} MiB of workspace"
        if not self.group and cdiv(gemm.n if self.swap else gemm.m, self.m) >= MAX_GRID_YZ:
            return "too many tiles for one block each: use group > 0"
        return None

    def mirrored(self) -> Schedule:
        mirror = replace(self, swap=1 - self.swap, group=self.group if self.group == 1 else 0)
        return mirror if self.swap or max(self.m, self.n) <= _LISTED_SWAP else self

    def _listed_values(self) -> dict[str, int]:
        most = {"m": _LISTED_SWAP, "n": _LISTED_SWAP, "group": 1} if self.swap else {}
        n = next(each for each in self.CHOICES["n"] if each >= self.n)
        stages = max(each for each in self.CHOICES["stages"] if each <= self.stages)
        wanted = {"m": self.m, "n": n, "group": self.group, "stages": stages}
        values = {name: min(value, most.get(name, value)) for name, value in wanted.items()}
        return super()._listed_values() | {name: each for name, each in values.items() if each != getattr(self, name)}

    def snug(self, gemm: Gemm) -> Schedule:
        if not self.swap:
            return self
        tiles = cdiv(gemm.m, self.n * self.cn) * self.cn
        return replace(self, n=min(self.n, hopper_moves.narrowest(gemm.m, tiles, self.cm)))

    def trimmed(self, gemm: Gemm) -> Schedule:
        if gemm.m > _MOST_TRIMMED_ROWS:
            return replace(self, trim=0)
        sides = self.m * self.cm, self.n * self.cn
        a_side, b_side = reversed(sides) if self.swap else sides
        return replace(self, trim=2 if gemm.n % b_side and _can_trim_b(gemm) else int(gemm.m % a_side > 0))

    def hastened(self, card: Card) -> Schedule:
        eager = replace(self, eager=2)
        return self if eager.why_unbuildable(card) else eager

    def adaptations(self, gemm: Gemm) -> list[dict[str, int]]:
        kept = {"trim": min(self.trim, 1)}
        return [kept | move for move in ({}, *hopper_moves.for_swiglu(self.parameters, gemm))]

    def refining_moves(self, gemm: Gemm, card: Card) -> list[dict[str, int]]:
        rows, columns = (gemm.n, gemm.m) if self.swap else (gemm.m, gemm.n)
        # As many tiles across as the same number of waves has room for.
        across = cdiv(self._blocks(gemm), card.sms) * card.sms // (cdiv(rows, self.m) * self.split)
        return [
            {"n": self.snug(gemm).parameters["n"]},
            {"n": hopper_moves.narrowest(columns, across, self.cm)},
            {"stages": self.stages + 1},
            *hopper_moves.options(self.parameters | self.options, gemm, self._blocks(gemm) > card.sms),
        ]

    def leaves_room(self, gemm: Gemm, card: Card) -> bool:
        block = self._block(gemm)
        return block.has_few_registers and block.shared_bytes <= half_sm_bytes(card)

    def leaps(self) -> list[dict[str, int]]:
        """Which blocks run side by side can change a time by a fifth, and no cost model here can tell how."""
        alone = {"cm": 1, "cn": 1}
        return [
            {"m": self.n, "n": self.m, "cm": self.cn, "cn": self.cm},
            {"cm": self.cn, "cn": self.cm},
            *({"group": group} for group in self.CHOICES["group"]),
            {"spread": 1, "split": 1, "group": self.group or 8},
            {"swap": 1 - self.swap, "group": 0, **alone},
            {"spread": 2, "split": max(2, self.split), "group": 0, **alone},
        ]

    def work(self, gemm: Gemm, card: Card) -> Work:
        rows, columns = (gemm.n, gemm.m) if self.swap else (gemm.m, gemm.n)
        steps, block = cdiv(cdiv(gemm.k, self.k), self.split), self._block(gemm)
        alone, parted = self.group or block.trades_registers, bool(self.spread and not self.group)
        return Work(
            tiles=self._blocks(gemm),
            cluster=self.cm * self.cn * self.cluster_depth,
            resident=1 if alone else max(1, min(card.shared_bytes // block.shared_bytes, 4 // block.consumers)),
            # A narrow WGMMA waits for shared memory, not for arithmetic.
            tensor_clocks=steps * self.k / 16 * self.m / 64 * max(self.n / 2, 20 + self.n / 3.5),
            loaded_bytes=2 * steps * self.k * (min(self.m, rows) + min(self.n, columns)),
            bytes_per_clock=130 * (self.m + self.n) / (self.m / self.cn + self.n / self.cm),
            round_trips=(0 if self.group else 0.5) + steps / (self.stages - 0.9 if steps > self.stages else steps),
            start_us=2.2 + self.shares_last_wave * self.m * self.n / 10e3,
            even_waves=self.shares_last_wave,
            finish_us=0.05 if block.deferred else parted + self.m * self.n / (10e3 if self.split > 1 else 30e3),
        )

    def render(self, gemm: Gemm) -> str:
        source = Source(self, self._block(gemm), gemm)
        sizes = self._sizes(*((gemm.n, gemm.m) if self.swap else (gemm.m, gemm.n)), gemm.k)
        return self._file(gemm, source.launch_lines(self._dependent), source.constants(), [source.entry_point(sizes)])

"""What every family's schedules have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, NamedTuple

from hgemm.card import Card
from hgemm.gemm import Gemm

MAX_GRID_YZ = 65535
MAX_WORKSPACE_BYTES = 256 << 20
_SM_RESERVE_BYTES = 1024  # What the driver adds to each block's shared memory.


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def rows_aligned(gemm: Gemm) -> bool:
    """Whether every row of A, B and C starts on a 16-byte boundary."""
    return gemm.k % 8 == 0 and gemm.dims["C"][1] % 8 == 0


def half_sm_bytes(card: Card) -> int:
    """The most shared memory that each of two blocks on one SM may have."""
    return (card.shared_bytes - _SM_RESERVE_BYTES) // 2


def if_addend(gemm: Gemm, text: str) -> str:
    """`text`, for a product that has a D."""
    return text if "D" in gemm.dims else ""


def pointer_parameters(gemm: Gemm) -> str:
    d = if_addend(gemm, "const hgemm::Bits* d, ")
    return f"const hgemm::Bits* a, const hgemm::Bits* b, {d}hgemm::Bits* c, int m, int n, int k"


class Work(NamedTuple):
    """A launch in the terms of a cost model. The costs are those of one block on one tile."""

    tiles: int
    cluster: int
    resident: int
    """Blocks that fit on an SM together."""
    tensor_clocks: float
    loaded_bytes: float
    bytes_per_clock: float
    """The rate at which its way of loading can feed an SM."""
    round_trips: float
    """Memory latencies that the block waits out one after another."""
    start_us: float
    finish_us: float
    """What follows the main loop and is hidden by nothing."""
    even_waves: bool = False
    """Idle SMs take up to half of each tile in the last wave."""


@dataclass(frozen=True)
class Schedule(ABC):
    """A family and a value for each of its parameters. `str` gives the line that a policy writes."""

    family: ClassVar[str]
    CHOICES: ClassVar[Mapping[str, tuple[int, ...]]]
    """In the order of the fields. Where the last one's first value cannot be built, no other value of it can."""
    OPTIONS: ClassVar[Mapping[str, tuple[int, ...]]] = {"chained": (0, 1, 2), "fixed": (0, 1)}
    """Refinements of a good schedule. They are 0 unless written, and no list, draw or grammar holds them."""
    RANGES: ClassVar[Mapping[str, range]] = {}
    """All the values of those parameters that take more than their choices. The lists leave the others out too."""

    chained: int = field(default=0, kw_only=True)
    """1 starts while the kernel ahead still runs, and waits for it before touching global memory.

    2 also fetches the first tiles of B before it waits, so no work in flight may be writing B.
    """
    fixed: int = field(default=0, kw_only=True)
    """Compiles in M, N and K, and the cache hints that follow. That costs a compile a shape, so it is optional."""

    @classmethod
    @cache
    def _allowed(cls) -> tuple[tuple[str, Sequence[int]], ...]:
        return tuple({**cls.CHOICES, **cls.RANGES, **cls.OPTIONS}.items())

    def __post_init__(self) -> None:
        for name, choices in self._allowed():
            if (value := getattr(self, name)) not in choices:
                allowed = ", ".join(map(str, choices))
                raise ValueError(f"{self.family} has no {name}={value}: use one of {allowed}")

    @property
    def parameters(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.CHOICES}

    @property
    def options(self) -> dict[str, int]:
        """Those that are not 0."""
        return {name: value for name in self.OPTIONS if (value := getattr(self, name))}

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in (self.parameters | self.options).items())])

    def why_illegal(self, gemm: Gemm, card: Card) -> str | None:
        """Why this schedule cannot compute `gemm` on `card`, or None if it can."""
        return self.why_unbuildable(card) or self.why_unfit(gemm, card)

    def _why_unchainable(self, card: Card) -> str | None:
        lacks = self.chained and card.capability < 90
        return f"chained={self.chained} needs compute capability 9.0, which {card.name} lacks" if lacks else None

    @property
    def _dependent(self) -> str:
        """What its launch lines gain."""
        return " dependent=1" if self.chained else ""

    def listed(self) -> "Schedule":
        """The nearest schedule of the kind that lists, grammars and predictors know. It may not be legal."""
        return replace(self, **self._listed_values())

    def _listed_values(self) -> dict[str, int]:
        return dict.fromkeys(self.options, 0)

    @property
    def is_listed(self) -> bool:
        return not self._listed_values()

    def snug(self, gemm: Gemm) -> "Schedule":
        """With as many tiles along M, each as narrow as the family can make it."""
        return self

    def trimmed(self, gemm: Gemm) -> "Schedule":
        """With what it takes to load no rows past the ends of this product, where that is slow."""
        return self

    def hastened(self, card: Card) -> "Schedule":
        """Sending for its first operands as early as it can."""
        return self

    def adaptations(self, gemm: Gemm) -> list[dict[str, int]]:
        """Changes that may suit it to an epilogue which it cannot do as it is, the smallest first."""
        return []

    def refining_moves(self, gemm: Gemm, card: Card) -> list[dict[str, int]]:
        """Changes that lead out of the lists, for the last rounds of a search."""
        return []

    def leaves_room(self, gemm: Gemm, card: Card) -> bool:
        """Whether a second block like its own fits on the SM, as one of the kernel behind must in order to overlap."""
        return self.work(gemm, card).resident > 1

    def mirrored(self) -> "Schedule":
        """The schedule that does for NxMxK what this one does for MxNxK, as nearly as the family can."""
        return self

    def leaps(self) -> list[dict[str, int]]:
        """Changes that a local search should try, as the steps between would be illegal or slower."""
        return []

    @abstractmethod
    def why_unbuildable(self, card: Card) -> str | None:
        """The reasons that hold for every product."""

    @abstractmethod
    def why_unfit(self, gemm: Gemm, card: Card) -> str | None:
        """The reasons that depend on the product."""

    @abstractmethod
    def work(self, gemm: Gemm, card: Card) -> Work:
        """What the launch asks of the card, for `hgemm.estimate`."""

    @abstractmethod
    def render(self, gemm: Gemm) -> str:
        """The candidate file."""

    def _sizes(self, m: int, n: int, k: int) -> str:
        """What an entry point passes on as M, N and K."""
        return f"{m}, {n}, {k}" if self.fixed else "m, n, k"

    def _file(self, gemm: Gemm, launches: Sequence[str], constants: Mapping[str, int], entries: Sequence[str]) -> str:
        """Lays out a candidate: launch lines, the template's configuration, and entry points that call it."""
        options = [f"int {name} = {value}" for name, value in self.options.items() if name not in ("fixed", "once")]
        if gemm.epilogue != "none":
            options.append(f"auto epilogue = hgemm::Fusion::{gemm.epilogue}")
        extras = ["struct Options : hgemm::NoOptions {", *(f"  static constexpr {each};" for each in options), "};"]
        return "\n".join(
            [
                f"// schedule: {self}",
                *(f"// {line}" for line in launches),
                f"#include <hgemm/{self.family}.cuh>",
                "struct Config {",
                f"  using Element = hgemm::{gemm.dtype.capitalize()};",
                *(f"  static constexpr int {name} = {int(value)};" for name, value in constants.items()),
                "};",
                *(extras if options else ()),
                f"using Kernel = hgemm::{self.family.capitalize()}<Config{', Options' if options else ''}>;",
                *(f'extern "C" __global__ void {entry}' for entry in entries),
                "",
            ]
        )

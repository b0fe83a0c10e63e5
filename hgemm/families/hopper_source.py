"""The parts of the candidate file that a Hopper schedule renders to."""

from typing import TYPE_CHECKING

from hgemm.card import H100
from hgemm.families.base import if_addend
from hgemm.families.hopper_block import Block
from hgemm.gemm import Gemm

if TYPE_CHECKING:
    from hgemm.families.hopper import Hopper

_FLAG_BYTES = 128
_TENSOR_MAP = "const __grid_constant__ hgemm::TensorMap"


class Source:
    """The kernel multiplies `left` by `right`, which are A and B or, swapped, B and A."""

    def __init__(self, schedule: "Hopper", block: Block, gemm: Gemm) -> None:
        self._schedule, self._block, self._gemm = schedule, block, gemm
        self._left, self._right, self._rows, self._columns = (
            ("B", "A", "N", "M") if schedule.swap else ("A", "B", "M", "N")
        )
        self._k_major = {"A": True, "B": gemm.layout == "tn"}
        self._result_box = (
            (schedule.n, 64) if schedule.staged else (16, block.store_width) if block.store_width else None
        )

    def launch_lines(self, dependent: str) -> list[str]:
        schedule, block = self._schedule, self._block
        cm, cn = schedule.cm, schedule.cn
        across, down = f"cdiv({self._columns}, {schedule.n * cn})", f"cdiv({self._rows}, {schedule.m * cm})"
        shared_tiles = f"{across} * {down}"
        if schedule.shares_last_wave:
            shared_tiles = f"(SMS / {cm * cn})"
            grid = f"{cn} * {shared_tiles}, {cm}, 1"
        elif schedule.group:
            # The fewest clusters that need no more waves than the whole card would.
            waves = f"cdiv({across} * {down}, SMS / {cm * cn})"
            grid = f"{cn} * cdiv({across} * {down}, {waves}), {cm}, 1"
        else:
            depth = 1 if schedule.spread == 1 else schedule.split
            grid = f"{cn * schedule.split // depth} * {across}, {cm} * {down}, {depth}"
        together = "cooperative=1" if schedule.spread == 2 else f"cluster=({cn}, {cm}, {schedule.cluster_depth})"
        launch = (
            f"launch: gemm grid=({grid}) block=({block.threads}, 1, 1) {together}{dependent} "
            f"smem={block.shared_bytes} args=({self._arguments()})"
        )
        workspace = f"workspace: {cm * cn * schedule.split * (_FLAG_BYTES + block.inbox_bytes)} * {shared_tiles}"
        return [launch, workspace] if schedule.spread else [launch]

    def _arguments(self) -> str:
        schedule, block, left, right = self._schedule, self._block, self._left, self._right
        box_rows = {
            left: (schedule.m if self._k_major[left] and not (block.gated and schedule.swap) else 64) // schedule.cn,
            right: (block.result_columns if self._k_major[right] else 64) // schedule.cm,
        }
        result = f"tma(C, {self._result_box[0]}, {self._result_box[1]})" if self._result_box else "C"
        edges = [f", tma(A, (M - 1) % {box_rows['A']} + 1, 64)", f", tma(B, (N - 1) % {box_rows['B']} + 1, 64)"]
        return (
            f"tma({left}, {box_rows[left]}, 64), tma({right}, {box_rows[right]}, 64), {result}, "
            f"{self._rows}, {self._columns}, K, {schedule.group}, WORKSPACE"
            f"{if_addend(self._gemm, ', D')}{''.join(edges[: schedule.trim])}"
        )

    def constants(self) -> dict[str, int]:
        schedule, block = self._schedule, self._block
        return {name: value for name, value in schedule.parameters.items() if name != "group"} | {
            "persistent": schedule.group > 0,
            "consumers": block.consumers,
            "trade_registers": block.trades_registers,
            "left_k_major": self._k_major[self._left],
            "right_k_major": self._k_major[self._right],
            "left_once": self._reads_once(self._left, schedule.n, schedule.cn),
            "right_once": self._reads_once(self._right, schedule.m, schedule.cm),
            "store_width": block.store_width,
            "store_slots": block.slots,
            "deferred": block.deferred,
        }

    def _reads_once(self, operand: str, other_side: int, sharers: int) -> bool:
        """Whether each part of an operand too large for L2 goes to one block only. It takes a fixed shape to tell."""
        schedule, gemm = self._schedule, self._gemm
        own, other = (gemm.m, gemm.n) if operand == "A" else (gemm.n, gemm.m)
        known = bool(schedule.fixed) and sharers == 1 and other <= other_side and 2 * own * gemm.k > H100.l2_bytes
        return known or (operand == "B" and bool(schedule.once))

    def entry_point(self, sizes: str) -> str:
        schedule, gemm = self._schedule, self._gemm
        edges = ("a_edge", "b_edge")[: schedule.trim]
        last = if_addend(gemm, ", const hgemm::Bits* d") + "".join(f",\n     {_TENSOR_MAP} {edge}" for edge in edges)
        passed = (if_addend(gemm, ", d") or ", nullptr" * bool(edges)) + "".join(f", &{edge}" for edge in edges)
        group = schedule.group if schedule.fixed else "group"
        blocks_per_sm = 2 if schedule.chained and schedule.leaves_room(gemm, H100) else 1
        return (
            f"__launch_bounds__({self._block.threads}, {blocks_per_sm})\n"
            f"gemm({_TENSOR_MAP} left, {_TENSOR_MAP} right,\n"
            f"     {_TENSOR_MAP if self._result_box else 'hgemm::Bits*'} c, int m, int n, int k, int group,\n"
            f"     unsigned char* workspace{last}) {{\n"
            f"  Kernel::run(left, right, c, {sizes}, {group}, workspace{passed});\n}}"
        )

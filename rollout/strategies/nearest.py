"""`nearest`: the best schedules of the closest tuned shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hgemm.gemm import Gemm
from hgemm.schedules import Schedule
from hgemm.table import Table
from reward.records import Judge
from rollout.strategies.search import Search, Space, measure_schedules


@dataclass(frozen=True)
class Nearest:
    """It draws nothing at random, so every seed gives the same search."""

    space: Space
    table: Table

    def run(self, searches: Sequence[Search], judge: Judge) -> None:
        measure_schedules(judge, ((each, each.untried(self.ranked(each.task.gemm), each.left)) for each in searches))

    def ranked(self, gemm: Gemm) -> Iterator[Schedule]:
        allowed = set(self.space(gemm))
        tuned = (schedule for _, schedule in self.table.nearby(gemm, len(self.table.entries)))
        return filter(allowed.__contains__, (each if each in allowed else each.listed() for each in tuned))

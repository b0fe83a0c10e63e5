"""`random`: legal schedules, drawn blindly."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hgemm.schedules import Schedule
from reward.records import Judge
from rollout.strategies.search import Search, Space, measure_schedules


def shuffled(schedules: Sequence[Schedule], rng: random.Random) -> Iterator[Schedule]:
    """Each once, in a uniformly random order that does not depend on how many are taken."""
    pool = list(schedules)
    while pool:
        yield pool.pop(rng.randrange(len(pool)))


@dataclass(frozen=True)
class RandomSearch:
    space: Space

    def run(self, searches: Sequence[Search], judge: Judge) -> None:
        draws = ((each, shuffled(self.space(each.task.gemm), each.rng())) for each in searches)
        measure_schedules(judge, ((search, search.untried(drawn, search.left)) for search, drawn in draws))

"""`random`: legal schedules, drawn blindly."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hgemm.schedules import Schedule
from reward.records import Judge
from rollout.strategies.search import Search, Space, measure_schedules


def shuffled(schedules: Sequence[Schedule], rng: random.Random) -> Iterator[Schedule]:
    """Each once: first a family and then one of its schedules, each uniformly, so that no family crowds out another."""
    by_family = defaultdict(list)
    for schedule in schedules:
        by_family[schedule.family].append(schedule)
    pools = list(by_family.values())
    while pools := [pool for pool in pools if pool]:
        pool = rng.choice(pools)
        yield pool.pop(rng.randrange(len(pool)))


@dataclass(frozen=True)
class RandomSearch:
    space: Space

    def run(self, searches: Sequence[Search], judge: Judge) -> None:
        draws = ((each, shuffled(self.space(each.task.gemm), each.rng())) for each in searches)
        measure_schedules(judge, ((search, search.untried(drawn, search.left)) for search, drawn in draws))

"""A replay of invented times, for tests of the machinery. A tile is quicker the nearer it is to an eighth of M."""

import itertools
import math
import random
from dataclasses import replace

from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.schedules import draw_schedule
from reward.replay import Recorded, Replay
from reward.tasks import HgemmTask


def stand_in_replay(sizes: tuple[int, ...] = (128, 512, 2048), schedules: int = 24) -> Replay:
    rng = random.Random(0)
    pool = [draw_schedule(Gemm(4096, 4096, 4096), H100, rng) for _ in range(schedules)]
    timings = {}
    for gemm in itertools.starmap(Gemm, itertools.product(sizes, repeat=3)):
        legal = [schedule for schedule in pool if schedule.why_illegal(gemm, H100) is None]
        times = {str(schedule): 10 + 10 * abs(math.log2(8 * schedule.m / gemm.m)) for schedule in legal}
        timings[HgemmTask(gemm)] = Recorded(10.0, times)
    return Replay(replace(H100, name="a stand-in"), timings)

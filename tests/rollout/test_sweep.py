"""The search, with the cost model and a bias that it cannot know standing in for a GPU."""

from hgemm.card import H100
from hgemm.estimate import estimate_us
from hgemm.gemm import Gemm
from rollout.strategies.sweep import Sweep

GEMMS = [Gemm(512, 512, 4096), Gemm(512, 1024, 4096), Gemm(8, 8, 8)]


def stand_in_us(schedule, gemm):
    return estimate_us(schedule, gemm, H100) * (1 + abs(schedule.parameters.get("stages", 9) - 3)) - schedule.fixed / 10


def test_it_improves_on_its_guesses_and_repeats_only_the_leader():
    timed = []

    def screen(batches):
        timed.extend((gemm, schedule) for gemm, schedules in batches for schedule in schedules[gemm in sweep.best :])
        return [
            {} if gemm.m == 8 else {each: stand_in_us(each, gemm) for each in schedules} for gemm, schedules in batches
        ]

    sweep = Sweep(H100, screen, guesses=4, families=["hopper"])
    sweep.start(GEMMS, [], {})
    first = dict(sweep.best)
    for _ in range(4):
        sweep.improve()
    sweep.specialise()
    assert set(sweep.best) == set(GEMMS[:2]), "a shape that cannot run has no best"
    for gemm, best in sweep.best.items():
        assert (best.family, best.stages, best.fixed) == ("hopper", 3, 1)
        assert stand_in_us(best, gemm) < stand_in_us(first[gemm], gemm)
    assert len(timed) == len(set(timed))

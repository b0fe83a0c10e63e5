"""A regression model of measured times, which suggests schedules for shapes that were never measured.

Hundreds of measured shapes are too few for a language model to learn tile arithmetic from. This model is given that
arithmetic as features, and the warm-up imitates it on as many shapes as it likes. Its predictions are never rewards.
"""

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from hgemm.card import Card
from hgemm.estimate import estimate_us
from hgemm.gemm import Gemm
from hgemm.schedules import FAMILIES, Schedule

_PARAMETERS = sorted({name for family in FAMILIES.values() for name in family.CHOICES})
_NEAR_BEST = 1.02
_HOPELESS = 2.0  # times the least of the cost model's estimates
_TOLERANCE = 0.02  # A schedule that looks this much slower than another is suggested 1/e times as often.


class Teacher:
    def __init__(self, card: Card, times_us: Mapping[Gemm, Mapping[Schedule, float]]) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor

        self._card = card
        # Only a schedule that has come first somewhere, or nearly, is suggested.
        self._repertoire = list(
            dict.fromkeys(
                schedule
                for times in times_us.values()
                for limit_us in [_NEAR_BEST * min(times.values())]
                for schedule, us in times.items()
                if us <= limit_us
            )
        )
        features = np.array([self._features(each, gemm) for gemm, times in times_us.items() for each in times])
        measured_us = np.array([us for times in times_us.values() for us in times.values()])
        self._model: Any = HistGradientBoostingRegressor(max_iter=300, max_leaf_nodes=63, random_state=0)
        self._model.fit(features, np.log(measured_us / features[:, 0]))

    def suggest(self, gemm: Gemm, count: int, rng: random.Random) -> list[Schedule]:
        """Draws, with repeats, among the schedules that it expects to be fastest. None if it knows none for `gemm`."""
        legal = [each for each in self._repertoire if each.why_unfit(gemm, self._card) is None]
        if not legal:
            return []
        estimates_us = {each: estimate_us(each, gemm, self._card) for each in legal}
        limit_us = _HOPELESS * min(estimates_us.values())
        hopeful = [each for each in legal if estimates_us[each] <= limit_us]
        features = np.array([self._features(each, gemm) for each in hopeful])
        log_us = np.log(features[:, 0]) + self._model.predict(features)
        return rng.choices(hopeful, [math.exp(gap / _TOLERANCE) for gap in log_us.min() - log_us], k=count)

    def _features(self, schedule: Schedule, gemm: Gemm) -> list[float]:
        """The first is the cost model's estimate, which the trees correct."""
        work, parameters = schedule.work(gemm, self._card), schedule.parameters
        return [
            estimate_us(schedule, gemm, self._card),
            *work,
            work.tiles / self._card.sms % 1,
            *(gemm.m, gemm.n, gemm.k, gemm.n % 64, gemm.k % 64),
            list(FAMILIES).index(schedule.family),
            *(parameters.get(name, 0) for name in _PARAMETERS),
        ]

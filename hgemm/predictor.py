"""Predicts times on shapes that were never tuned. `gemmsmith fit` makes it from measurements, and a table carries it.

The cost model alone picks badly off the grid: rows that straddle cache lines, for one, can halve a schedule's speed.
Two small networks correct it, one for our schedules and one for the library.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hgemm.card import Card
from hgemm.estimate import estimate_us, rough_us
from hgemm.families.base import cdiv
from hgemm.files import check_version
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, parse_schedule

Array = NDArray[np.float64]

# A stored network holds only for the features and the cost model that it was fitted with. To change either, add a
# version, and keep the present ones for the tables that people have.
VERSION = 1

_FEW_ROWS = 16  # Fewer take as long, and are seldom recorded.
_FAMILIES = ("hopper", "portable", "direct")
_PARAMETERS = ("m", "n", "k", "swap", "split", "spread", "cm", "cn", "group", "stages", "wide", "deep", "warps")


def shape_features(gemm: Gemm, card: Card) -> list[float]:
    """The first is the logarithm of a rough time, as with a schedule's."""
    alignments = (float(side % step == 0) for side in (gemm.n, gemm.k) for step in (16, 32, 64))
    return [*map(math.log, (rough_us(gemm, card), max(gemm.m, _FEW_ROWS), gemm.n, gemm.k)), *alignments]


def schedule_features(schedules: Sequence[Schedule], gemm: Gemm, card: Card) -> Array:
    shape, rows = shape_features(gemm, card), []
    for schedule in schedules:
        work, parameters = schedule.work(gemm, card), schedule.parameters
        waves = cdiv(work.tiles, card.sms)
        rows.append(
            [
                math.log(estimate_us(schedule, gemm, card)),
                *shape,
                *(math.log(0.1 + cost) for cost in (*work, waves, waves * work.tensor_clocks)),
                work.tiles / (waves * card.sms),
                *(schedule.family == name for name in _FAMILIES),
                *(math.log1p(parameters.get(name, 0)) for name in _PARAMETERS),
            ]
        )
    return np.array(rows)


@dataclass(frozen=True, eq=False)
class Network:
    """From features to a time: the first feature plus a ReLU network's correction, as logarithms."""

    low: Array
    high: Array
    """The range of each feature in its training data. What lies beyond counts as lying at the edge."""
    layers: Sequence[tuple[Array, Array]]

    def scaled(self, features: Array) -> Array:
        shares: Array = (features.clip(self.low, self.high) - self.low) / np.maximum(self.high - self.low, 1e-6)
        return 4 * (shares - 0.5)

    def predict_us(self, features: Array) -> Array:
        values = self.scaled(features)
        for weights, biases in self.layers[:-1]:
            values = np.maximum(values @ weights + biases, 0)
        weights, biases = self.layers[-1]
        times_us: Array = np.exp(features[:, 0] + (values @ weights + biases)[:, 0])
        return times_us

    def to_json(self) -> dict[str, Any]:
        layers = [[part.round(4).tolist() for part in layer] for layer in self.layers]
        return {"low": self.low.tolist(), "high": self.high.tolist(), "layers": layers}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Network":
        layers = [(np.array(weights), np.array(biases)) for weights, biases in fields["layers"]]
        return cls(np.array(fields["low"]), np.array(fields["high"]), layers)


@dataclass(frozen=True, eq=False)
class Predictor:
    card: Card
    layout: str
    longest_side: int
    """These two are of the products on which it saw schedules compete."""
    repertoire: Sequence[Schedule]
    """The schedules that came first somewhere, or nearly. It is asked about no others."""
    ours: Network
    library: Network

    def covers(self, gemm: Gemm) -> bool:
        return gemm.layout == self.layout and max(gemm.m, gemm.n, gemm.k) <= self.longest_side

    def schedules_us(self, gemm: Gemm) -> dict[Schedule, float]:
        """For each schedule of the repertoire that can compute `gemm`."""
        legal = [each for each in self.repertoire if each.why_unfit(gemm, self.card) is None]
        times_us = self.ours.predict_us(schedule_features(legal, gemm, self.card)).tolist() if legal else []
        return dict(zip(legal, times_us, strict=True))

    def baseline_us(self, gemm: Gemm) -> float:
        """For cuBLASLt tuned."""
        return float(self.library.predict_us(np.array([shape_features(gemm, self.card)]))[0])

    def to_json(self) -> dict[str, Any]:
        networks = {"ours": self.ours.to_json(), "library": self.library.to_json()}
        scope = {"layout": self.layout, "longest_side": self.longest_side}
        return {"version": VERSION, **scope, "repertoire": list(map(str, self.repertoire)), **networks}

    @classmethod
    def from_json(cls, card: Card, fields: dict[str, Any]) -> "Predictor":
        check_version(fields["version"], VERSION, "predictor")
        repertoire = tuple(map(parse_schedule, fields["repertoire"]))
        networks = (Network.from_json(fields[name]) for name in ("ours", "library"))
        return cls(card, fields["layout"], fields["longest_side"], repertoire, *networks)

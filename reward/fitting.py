"""Fits `hgemm`'s predictor to recorded times."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from hgemm.card import Card
from hgemm.predictor import Array, Network, Predictor, schedule_features, shape_features
from hgemm.schedules import Schedule, parse_schedule
from reward.replay import Recorded
from reward.tasks import HgemmTask

_NEAR_BEST = 1.02
_BATCH = 512
_OUTLIER = 0.05  # An error of the logarithm beyond this counts linearly.


def fit_predictor(
    card: Card, timings: Mapping[HgemmTask, Recorded], *, width: int = 64, schedules: int = 500, steps: int = 8000
) -> Predictor:
    """The tasks share one layout. The default size suits a table: a new shape costs some 20 us for each schedule."""
    parse = cache(lambda line: replace(parse_schedule(line), fixed=0))
    features, times_us, weights, winners = [], [], [], Counter[Schedule]()
    for task, recorded in timings.items():
        tried, measured_us = list(map(parse, recorded.device_us)), np.array(list(recorded.device_us.values()))
        features.append(schedule_features(tried, task.gemm, card))
        times_us.append(measured_us)
        weights.append((measured_us.min() / measured_us) ** 2)  # Telling the best apart matters most.
        winners.update(itertools.compress(tried, measured_us <= _NEAR_BEST * measured_us.min()))
    ours = _fit(np.concatenate(features), np.concatenate(times_us), np.concatenate(weights), width, steps)
    shapes = np.array([shape_features(task.gemm, card) for task in timings])
    baselines_us = np.array([recorded.baseline_us for recorded in timings.values()])
    library = _fit(shapes, baselines_us, np.ones(len(shapes)), 24, steps // 4)
    repertoire = tuple(schedule for schedule, _ in winners.most_common(schedules))
    contested = [task.gemm for task, recorded in timings.items() if len(recorded.device_us) > 1]
    longest_side = max((max(gemm.m, gemm.n, gemm.k) for gemm in contested), default=0)
    return Predictor(card, next(iter(timings)).gemm.layout, longest_side, repertoire, ours, library)


def _fit(features: Array, times_us: Array, weights: Array, width: int, steps: int) -> Network:
    network = Network(features.min(axis=0), features.max(axis=0), [])
    inputs, targets, importance = (
        torch.tensor(each, dtype=torch.float32)
        for each in (network.scaled(features), np.log(times_us) - features[:, 0], weights)
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        linears = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise((features.shape[1], width, width, 1))]
        model = torch.nn.Sequential(linears[0], torch.nn.ReLU(), linears[1], torch.nn.ReLU(), linears[2])
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
        for rows in torch.randint(len(inputs), (steps, _BATCH)):
            errors = torch.nn.functional.smooth_l1_loss(
                model(inputs[rows])[:, 0], targets[rows], reduction="none", beta=_OUTLIER
            )
            optimiser.zero_grad()
            torch.autograd.backward((errors * importance[rows]).mean())
            optimiser.step()
            rates.step()
    layers = [(each.weight.detach().double().numpy().T, each.bias.detach().double().numpy()) for each in linears]
    return replace(network, layers=layers)

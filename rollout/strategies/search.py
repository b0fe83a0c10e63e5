"""What every strategy shares: a search and its budget, and the space of schedules."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from hgemm.card import Card
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, legal_schedules
from reward.records import Candidate, Judge, Verdict
from reward.tasks import HgemmTask

Space = Callable[[Gemm], Sequence[Schedule]]
"""The schedules that may be proposed for a product."""

_CACHED_SHAPES = 256


class StrategyError(RuntimeError):
    """A strategy cannot go on, as when its model is out of reach. What its searches have found stands."""


def legal_space(card: Card, families: Sequence[str] | None = None) -> Space:
    @lru_cache(_CACHED_SHAPES)
    def space(gemm: Gemm) -> Sequence[Schedule]:
        return [each for each in legal_schedules(gemm, card) if families is None or each.family in families]

    return space


def name_of(candidate: Candidate) -> str:
    return candidate.schedule or candidate.digest


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    verdict: Verdict


@dataclass(eq=False)
class Search:
    """One strategy's attempt at one task. Each distinct candidate that goes to the judge costs one measurement."""

    task: HgemmTask
    budget: int
    seed: int = 0
    trials: dict[str, Trial] = field(default_factory=dict)
    """By `name_of` the candidate, in the order of their measurement."""
    stopped: str | None = None
    """Why it ended with budget left, where the strategy can tell."""

    @property
    def left(self) -> int:
        return self.budget - len(self.trials)

    def ranked(self) -> list[Trial]:
        """The correct kernels, the fastest first."""
        correct = (trial for trial in self.trials.values() if trial.verdict.ok)
        return sorted(correct, key=lambda trial: trial.verdict.device_us or 0.0)

    def rng(self, purpose: object = "") -> random.Random:
        """Depends on neither the budget nor the other searches, so a longer search begins as a shorter one does."""
        return random.Random(f"{self.task.key}/{self.seed}/{purpose}")

    def untried(self, schedules: Iterable[Schedule], count: int) -> list[Schedule]:
        """The first `count` distinct ones that have not been measured. Reads no further than it must."""
        found: dict[Schedule, None] = {}
        for schedule in schedules if count > 0 else ():
            if str(schedule) not in self.trials:
                found[schedule] = None
                if len(found) == count:
                    break
        return list(found)


class Strategy(Protocol):
    def run(self, searches: Sequence[Search], judge: Judge) -> None:
        """Spends each search's budget through `measure`, or as much of it as it has ideas for."""
        ...


def measure(judge: Judge, proposals: Iterable[tuple[Search, Candidate]]) -> None:
    """Judges the proposals in one batch. A repeat is free, and whatever passes its search's budget is dropped."""
    accepted: dict[Search, dict[str, Candidate]] = {}
    for search, candidate in proposals:
        new, name = accepted.setdefault(search, {}), name_of(candidate)
        if name not in search.trials and len(new) < search.left:
            new[name] = candidate
    pairs = [(search, candidate) for search, new in accepted.items() for candidate in new.values()]
    verdicts = judge.judge([(search.task, candidate) for search, candidate in pairs]) if pairs else []
    for (search, candidate), verdict in zip(pairs, verdicts, strict=True):
        search.trials[name_of(candidate)] = Trial(candidate, verdict)


def measure_schedules(judge: Judge, proposals: Iterable[tuple[Search, Iterable[Schedule]]]) -> None:
    measure(
        judge,
        (
            (search, Candidate.of(schedule, search.task.gemm))
            for search, schedules in proposals
            for schedule in schedules
        ),
    )

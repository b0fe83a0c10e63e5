"""Two ways to fill a replay. Each yields its shapes' times a batch at a time, so that a fault loses little."""

import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from cluster.console import note
from cluster.errors import RunError
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, draw_schedule, legal_schedules
from hgemm.table import Table
from reward.bench.quick import QuickJudge
from reward.judge import LiveJudge
from reward.records import Candidate, Verdict
from reward.replay import Recorded
from reward.tasks import HgemmTask
from rollout.strategies.sweep import Sweep

Batch = dict[HgemmTask, Recorded]

_TUNED_SHARE = 0.4
_SHAPES_A_BATCH = 100
_NEARBY, _ROUNDS = 6, 2


def record_pool(judge: LiveJudge, gemms: list[Gemm], table: Table, least: int, rng: random.Random) -> Iterator[Batch]:
    """The same schedules on every shape, good and bad, each with the full verdict."""
    pool = choose_schedules(gemms, table, least, rng)
    for gemm in gemms:
        task, legal = HgemmTask(gemm), [each for each in pool if each.why_illegal(gemm, judge.card) is None]
        verdicts = judge.judge([(task, Candidate.of(each, gemm)) for each in legal])
        yield _recorded({gemm: dict(zip(legal, verdicts, strict=True))})


def record_search(judge: LiveJudge, gemms: list[Gemm], table: Table, least: int, rng: random.Random) -> Iterator[Batch]:
    """What a sweep tries on each shape, timed without checks. That is far quicker, and comes nearer to the best."""
    quick = QuickJudge(judge.compiler, judge.gpu_judge)
    known = [each.listed() for each in table.schedules]
    verdicts: dict[Gemm, dict[Schedule, Verdict]] = defaultdict(dict)

    def screen(batches: Sequence[tuple[Gemm, Sequence[Schedule]]]) -> list[Mapping[Schedule, float]]:
        pairs = [(gemm, each) for gemm, schedules in batches for each in schedules]
        found = quick.judge([(HgemmTask(gemm), Candidate.of(each, gemm)) for gemm, each in pairs])
        for (gemm, each), verdict in zip(pairs, found, strict=True):
            verdicts[gemm][each] = verdict
        return [{each: us for each in tried if (us := verdicts[gemm][each].device_us)} for gemm, tried in batches]

    for first in range(0, len(gemms), _SHAPES_A_BATCH):
        batch = gemms[first : first + _SHAPES_A_BATCH]
        sweep = Sweep(judge.card, screen, least)
        sweep.start(batch, known, {gemm: _tuned_near(gemm, table, _NEARBY) for gemm in batch})
        for _ in range(_ROUNDS):
            sweep.improve()
        known += sweep.best.values()
        yield _recorded({gemm: verdicts.pop(gemm, {}) for gemm in batch})


def choose_schedules(gemms: list[Gemm], table: Table, least: int, rng: random.Random) -> list[Schedule]:
    """One list for all shapes, of which at least `least` suit each: some that were tuned nearby, the rest at random."""
    tuned = Counter(schedule for gemm in gemms for schedule in _tuned_near(gemm, table, 2))
    pool = dict.fromkeys(schedule for schedule, _ in tuned.most_common(int(_TUNED_SHARE * least)))
    for gemm in sorted(gemms, key=lambda gemm: -gemm.k):
        wanted = min(least, len(legal_schedules(gemm, table.card)))
        while sum(schedule.why_illegal(gemm, table.card) is None for schedule in pool) < wanted:
            pool[draw_schedule(gemm, table.card, rng)] = None
    return list(pool)


def _tuned_near(gemm: Gemm, table: Table, count: int) -> list[Schedule]:
    """Less their options, as a replay's schedules become a policy's grammar and a predictor's repertoire."""
    return [each.listed() for _, each in table.nearby(gemm, count)]


def _recorded(found: Mapping[Gemm, Mapping[Schedule, Verdict]]) -> Batch:
    batch = {}
    for gemm, verdicts in found.items():
        for schedule, verdict in verdicts.items():
            if verdict.noisy:
                raise RunError("the card is slow or shared, so the recording ends with the shapes that it holds")
            if not verdict.ok:
                note(f"left out: {schedule} on {gemm.shape}: {verdict.message}")
        if times_us := {str(each): round(v.device_us, 3) for each, v in verdicts.items() if v.device_us}:
            baseline_us = statistics.median_high(v.baseline_us for v in verdicts.values() if v.baseline_us)
            batch[HgemmTask(gemm)] = Recorded(round(baseline_us, 3), times_us)
    return batch

"""`gemmsmith record`: measures many schedules on many shapes, so that the loop can run later with no GPU."""

import argparse
import random
from collections import Counter
from pathlib import Path

from cluster import kernel_options as options
from cluster.errors import RunError, UsageError
from configs.reward import JudgeConfig
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, draw_schedule, legal_schedules
from hgemm.table import Table, table_for
from reward.judge import LiveJudge
from reward.records import Candidate
from reward.replay import Recorded, Replay
from reward.tasks import HgemmTask

_TUNED_SHARE = 0.4
_CONFIG = JudgeConfig(confirm_calls=9, short_confirm_calls=9, promising_speedup=0.9)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shapes(parser, default="grid")
    parser.add_argument("--sample", type=options.positive, default=72, help="how many of the shapes to draw")
    parser.add_argument("--max-volume", type=options.positive, default=2**34, help="the largest M*N*K to draw")
    parser.add_argument("--schedules", type=options.positive, default=150, help="the least number for each shape")
    parser.add_argument("--table", type=Path, action="append", default=[], help="a table to take good schedules from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("replay.json.gz"))


def run(args: argparse.Namespace) -> int:
    rng = random.Random(args.seed)
    gemms = [gemm for gemm in options.products(args, args.shapes) if gemm.volume <= args.max_volume]
    if not gemms:
        raise UsageError(f"every shape is over --max-volume {args.max_volume}: raise it")
    gemms = sorted(rng.sample(gemms, min(args.sample, len(gemms))))
    out = options.writable(args.out)
    timings: dict[HgemmTask, Recorded] = {}
    with options.as_run_errors(), LiveJudge(_CONFIG) as judge:
        with options.as_usage_errors():
            pool = choose_schedules(gemms, table_for(judge.card, args.table), args.schedules, rng)
        for gemm in options.progress(gemms, "recording"):
            task, legal = HgemmTask(gemm), [each for each in pool if each.why_illegal(gemm, judge.card) is None]
            verdicts = judge.judge([(task, Candidate(each.render(gemm), str(each))) for each in legal])
            for schedule, verdict in zip(legal, verdicts, strict=True):
                if not verdict.ok:
                    options.note(f"left out: {schedule} on {gemm.shape}: {verdict.message}")
            if any(verdict.noisy for verdict in verdicts):
                raise RunError(f"{judge.card.name} is slow or shared; {len(timings)} shapes are in {out}")
            baselines_us = sorted(verdict.baseline_us for verdict in verdicts if verdict.baseline_us)
            times_us = {
                str(each): round(v.device_us, 3) for each, v in zip(legal, verdicts, strict=True) if v.device_us
            }
            if times_us:
                timings[task] = Recorded(round(baselines_us[len(baselines_us) // 2], 3), times_us)
                Replay(judge.card, timings).save(out)
    count = sum(len(recorded.device_us) for recorded in timings.values())
    print(f"Recorded {count} times on {len(timings)} shapes on {judge.card.name} in {out}")
    return 0


def choose_schedules(gemms: list[Gemm], table: Table, least: int, rng: random.Random) -> list[Schedule]:
    """One list for all shapes, of which at least `least` suit each: some that were tuned nearby, the rest at random."""
    tuned = Counter(schedule for gemm in gemms for _, schedule in table.nearby(gemm, 2))
    pool = dict.fromkeys(schedule for schedule, _ in tuned.most_common(int(_TUNED_SHARE * least)))
    for gemm in sorted(gemms, key=lambda gemm: -gemm.k):
        wanted = min(least, len(legal_schedules(gemm, table.card)))
        while sum(schedule.why_illegal(gemm, table.card) is None for schedule in pool) < wanted:
            pool[draw_schedule(gemm, table.card, rng)] = None
    return list(pool)

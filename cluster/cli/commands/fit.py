"""`gemmsmith fit`: gives a table the predictor that chooses its kernels for shapes that were never tuned."""

import argparse
from dataclasses import replace
from pathlib import Path

from cluster.cli import kernel_options as options
from cluster.errors import UsageError, as_usage_errors
from hgemm.schedules import Schedule
from hgemm.table import Table
from reward.replay import Recorded, Replay
from reward.tasks import HgemmTask

_LEAST_SHAPES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("replay", help="from `gemmsmith record --off-grid --search`, or a shipped recording's name")
    parser.add_argument("--table", type=Path, default=Path("table.json"), help="from `gemmsmith tune`; it is rewritten")


def run(args: argparse.Namespace) -> int:
    with as_usage_errors():
        replay, table = Replay.load(args.replay), Table.load(args.table)
    options.writable(args.table)
    if replay.card.name != table.card.name:
        raise UsageError(f"{args.replay} is from {replay.card.name}, and {args.table} from {table.card.name}")
    if len(replay.timings) < _LEAST_SHAPES:
        raise UsageError(f"{args.replay} has {len(replay.timings)} shapes: record at least {_LEAST_SHAPES} (--sample)")
    kind = replay.tasks[0].gemm
    if kind.accumulator != "fp32":
        raise UsageError(f"{args.replay} accumulates in fp16, which hgemm.matmul never does: record it in fp32")
    if any(task.gemm.epilogue != "none" for task in replay.tasks):
        raise UsageError(f"{args.replay} has products with an epilogue: a predictor is fitted to plain ones")
    tuned = {
        HgemmTask(gemm): Recorded(entry.baseline_us, {str(entry.kernel): entry.device_us})
        for gemm, entry in table.entries.items()
        if isinstance(entry.kernel, Schedule)
        and replace(entry.kernel, fixed=0).is_listed  # The networks see no options.
        and (gemm.layout, gemm.accumulator, gemm.epilogue, entry.clock) == (kind.layout, "fp32", "none", "device")
    }
    from reward.fitting import fit_predictor

    table.predictor = fit_predictor(table.card, timings := tuned | dict(replay.timings))
    table.save(args.table)
    print(
        f"Fitted to {len(timings)} shapes. {args.table} now chooses among {len(table.predictor.repertoire)} schedules."
    )
    return 0

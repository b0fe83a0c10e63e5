"""`gemmsmith tune`: from a list of shapes to a table of kernels for this card."""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from cluster import kernel_options as options
from cluster.admission import Admission, Nominee, best_of_run
from cluster.arguments import add_json
from cluster.errors import UsageError
from hgemm.card import detect_card
from hgemm.gemm import Gemm
from hgemm.schedules import FAMILIES, Schedule, parse_schedule
from hgemm.table import Table, table_for
from reward.archive import Archive
from reward.judge import LiveJudge
from reward.replay import Replay
from reward.tasks import HgemmTask
from rollout.strategies.sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shapes(parser)
    parser.add_argument("--strategy", choices=["sweep"], default="sweep")
    parser.add_argument("--policy", metavar="RUN", help="a run whose best kernels take part")
    parser.add_argument("--family", choices=FAMILIES, action="append", help="search only this family; may be repeated")
    parser.add_argument("--guesses", type=options.positive, default=24, help="schedules to time at first, per shape")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of local search after that")
    parser.add_argument("--out", type=Path, default=Path("table.json"), help="made, or added to")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    gemms, out = options.products(args, args.shapes), options.writable(args.out)
    from_run = best_of_run(args.policy) if args.policy else {}
    with options.as_usage_errors():
        earlier = Table.load(out) if out.exists() else None
    card = detect_card()
    if earlier and earlier.card.name != card.name:
        raise UsageError(f"{out} was tuned on {earlier.card.name}, and this is {card.name}: choose another --out")
    table = earlier or Table(card)
    with options.as_run_errors(), LiveJudge() as judge:
        best = _search(judge, gemms, table_for(card, [out] if earlier else []), from_run, args)
        admission = Admission(judge)
        admission.measure({gemm: _nominee(schedule, from_run.get(gemm)) for gemm, schedule in best.items()})
        admission.measure({g: from_run[g] for g in gemms if g in from_run and isinstance(from_run[g].kernel, str)})
    memcheck = admission.memcheck()
    for gemm, entry in admission.table.entries.items():
        table.offer(gemm, entry)
    if table.entries:
        table.save(out)
    with options.as_usage_errors(), Archive(out.with_suffix(".archive.sqlite")) as archive:
        archive.add(admission.verdicts)

    tuned = admission.table.entries
    failed = {g.shape: admission.rejected.get(g, "no schedule could run it here") for g in gemms if g not in tuned}
    speedup = geometric_mean(entry.speedup for entry in tuned.values()) if tuned else None
    if args.json:
        origins = Counter(entry.found_by for entry in tuned.values())
        report = {"table": str(out), "card": card.name, "tuned": len(tuned), "speedup": speedup, "found_by": origins}
        print(json.dumps({**report, "failed": failed, "memcheck": memcheck}, indent=2))
    else:
        for shape, reason in failed.items():
            print(f"{shape} was not tuned: {reason}")
        if speedup:
            print(f"Tuned {len(tuned)} shapes on {card.name}: {speedup:.3f} times cuBLASLt tuned, in geometric mean.")
            print(f"{memcheck}\nNext: hgemm.use_table({str(out)!r}), or `gemmsmith export {out}`.")
    return 1 if failed else 0


def _search(
    judge: LiveJudge, gemms: list[Gemm], table: Table, from_run: Mapping[Gemm, Nominee], args: argparse.Namespace
) -> dict[Gemm, Schedule]:
    def screen(batches: Sequence[tuple[Gemm, Sequence[Schedule]]]) -> Iterable[Mapping[Schedule, float]]:
        start = time.monotonic()
        times = judge.screen([(HgemmTask(gemm), schedules) for gemm, schedules in batches])
        yield from options.progress(times, "searching", len(batches))
        count = sum(len(schedules) for _, schedules in batches)
        options.note(f"timed {count} schedules on {len(batches)} shapes in {time.monotonic() - start:.0f} s")

    seeds = {gemm: [schedule for _, schedule in table.nearby(gemm, 2)] for gemm in gemms}
    for gemm, nominee in from_run.items():
        if gemm in seeds and isinstance(nominee.kernel, Schedule):
            seeds[gemm].append(nominee.kernel)
    sweep = Sweep(judge.card, screen, args.guesses, args.family)
    sweep.start(gemms, _known_schedules(table, from_run), seeds)
    for _ in range(args.rounds):
        sweep.improve()
    sweep.specialise()
    return sweep.best


def _known_schedules(table: Table, from_run: Mapping[Gemm, Nominee]) -> list[Schedule]:
    """Those that have been among the best somewhere."""
    kernels = [each.kernel for each in table.entries.values()] + [each.kernel for each in from_run.values()]
    for times in (recorded.device_us for recorded in Replay.load().timings.values()):
        kernels += map(parse_schedule, sorted(times, key=times.__getitem__)[:5])
    return [replace(kernel, fixed=0) for kernel in kernels if isinstance(kernel, Schedule)]


def _nominee(schedule: Schedule, from_run: Nominee | None) -> Nominee:
    """The run has the credit where the search ended on its schedule for this very shape."""
    same = from_run is not None and from_run.kernel in (schedule, replace(schedule, fixed=0))
    return Nominee(schedule, from_run.found_by if from_run and same else "search")

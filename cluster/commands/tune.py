"""`gemmsmith tune`: from a list of shapes to a table of kernels for this card."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from cluster import kernel_options as options
from cluster import strategy_options
from cluster.admission import Admission, Nominee, best_of_run
from cluster.arguments import add_json
from cluster.errors import RunError, UsageError
from cluster.strategy_options import Setting
from cluster.trained_policy import TrainedPolicy
from cluster.tuning import nominee_of, search_shapes
from hgemm.card import detect_card
from hgemm.gemm import Gemm
from hgemm.schedules import FAMILIES, Schedule, parse_schedule
from hgemm.table import Table, table_for
from reward.archive import Archive
from reward.judge import LiveJudge
from reward.replay import Replay
from reward.tasks import HgemmTask
from rollout.strategies.search import legal_space
from rollout.strategies.sweep import Sweep

_BUDGET = 64
_POLICY_SEEDS = 4

Suggestions = Mapping[Gemm, Sequence[Nominee]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shapes(parser)
    parser.add_argument("--strategy", choices=["sweep", *strategy_options.STRATEGIES], default="sweep")
    parser.add_argument("--policy", metavar="RUN", help="for policy; with sweep, its kernels and answers take part")
    parser.add_argument("--family", choices=FAMILIES, action="append", help="search only this family; may be repeated")
    parser.add_argument("--shared-kib", type=options.positive, help="the most shared memory a schedule may use")
    parser.add_argument("--budget", type=options.positive, help=f"measurements a shape, but for sweep ({_BUDGET})")
    parser.add_argument("--seed", type=int, default=0, help="of every strategy but sweep")
    parser.add_argument("--guesses", type=options.positive, default=24, help="schedules that sweep times at first")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of its local search after that")
    parser.add_argument("--out", type=Path, default=Path("table.json"), help="made, or added to")
    strategy_options.add_arguments(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    gemms, out = options.products(args, args.shapes), options.writable(args.out)
    policy = _check(args)
    from_run = best_of_run(policy.run.path) if policy and args.strategy == "sweep" else {}
    with options.as_usage_errors():
        earlier = Table.load(out) if out.exists() else None
    card = detect_card()
    if earlier and earlier.card.name != card.name:
        raise UsageError(f"{out} was tuned on {earlier.card.name}, and this is {card.name}: choose another --out")
    table = earlier or Table(card)
    known = options.merged_tables(args.table, card) if args.table else table_for(card)
    known.entries |= table.entries
    if args.shared_kib:
        card = replace(card, shared_bytes=min(card.shared_bytes, args.shared_kib << 10))
    space = legal_space(card, args.family)
    setting = Setting(card, space, bool(args.family or args.shared_kib), known, out.with_suffix(".transcripts"))
    fault = None
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # vLLM logs to standard output.
        stack.enter_context(options.as_run_errors())
        with options.as_usage_errors():
            archive = stack.enter_context(Archive(out.with_suffix(".archive.sqlite")))
        judge = stack.enter_context(LiveJudge(workers=args.workers))
        admission = Admission(judge)
        if args.strategy == "sweep":
            suggestions = _suggestions(policy, gemms, from_run, setting, args)
            _sweep(judge, admission, gemms, setting, from_run, suggestions, args)
        else:
            entrant = (
                strategy_options.policy_entrant("policy", policy, setting, args)
                if policy
                else strategy_options.untrained_entrant(args.strategy, setting, args)
            )
            fit = [gemm for gemm in gemms if space(gemm)]
            nominees, reasons, fault = search_shapes(entrant, fit, args.budget or _BUDGET, args.seed, judge, archive)
            admission.rejected |= reasons
            admission.measure(nominees)
        archive.add(admission.verdicts)
    memcheck = admission.memcheck()
    for gemm, entry in admission.table.entries.items():
        table.offer(gemm, entry)
    if table.entries:
        table.save(out)

    tuned = admission.table.entries
    failed = {g.shape: admission.rejected.get(g, "no schedule could run it here") for g in gemms if g not in tuned}
    speedup = geometric_mean(entry.speedup for entry in tuned.values()) if tuned else None
    if args.json:
        origins = Counter(entry.found_by for entry in tuned.values())
        report = {
            "table": str(out),
            "card": card.name,
            "strategy": args.strategy,
            "tuned": len(tuned),
            "speedup": speedup,
            "found_by": origins,
        }
        print(json.dumps({**report, "failed": failed, "memcheck": memcheck}, indent=2))
    else:
        for shape, reason in failed.items():
            print(f"{shape} was not tuned: {reason}")
        if speedup:
            print(f"Tuned {len(tuned)} shapes on {card.name}: {speedup:.3f} times cuBLASLt tuned, in geometric mean.")
            print(f"{memcheck}\nNext: hgemm.use_table({str(out)!r}), or `gemmsmith export {out}`.")
    if fault:
        raise RunError(f"{fault}. What it had found is kept")
    return 1 if failed else 0


def _check(args: argparse.Namespace) -> TrainedPolicy | None:
    """Refuses arguments that the strategy would ignore, and finds the policy."""
    strategy_options.check_model([args.strategy], args)
    if args.budget and args.strategy == "sweep":
        raise UsageError("sweep has no --budget: size it with --guesses and --rounds, or choose another --strategy")
    if args.strategy == "policy":
        return strategy_options.find_policy(args.policy)
    if args.policy and args.strategy != "sweep":
        raise UsageError(f"{args.strategy} has no use for --policy: leave it out, or choose --strategy policy")
    return TrainedPolicy.find(args.policy) if args.policy else None


def _suggestions(
    policy: TrainedPolicy | None,
    gemms: Sequence[Gemm],
    from_run: Mapping[Gemm, Nominee],
    setting: Setting,
    args: argparse.Namespace,
) -> Suggestions:
    """For each shape, the run's best kernel if it has one, and the policy's first few answers."""
    found = {gemm: [from_run[gemm]] if gemm in from_run else [] for gemm in gemms}
    if policy and not policy.exists:
        options.note(f"{policy.weights} holds no policy yet, so only the run's kernels take part")
    elif policy:
        with policy.start(setting.card, args.device, setting.space if setting.narrowed else None) as started:
            for task, candidates in started.first_answers([HgemmTask(gemm) for gemm in gemms], _POLICY_SEEDS).items():
                found[task.gemm] += [nominee_of(candidate, by_policy=True) for candidate in candidates]
    return found


def _sweep(
    judge: LiveJudge,
    admission: Admission,
    gemms: list[Gemm],
    setting: Setting,
    from_run: Mapping[Gemm, Nominee],
    suggestions: Suggestions,
    args: argparse.Namespace,
) -> None:
    def screen(batches: Sequence[tuple[Gemm, Sequence[Schedule]]]) -> Iterable[Mapping[Schedule, float]]:
        start = time.monotonic()
        times = judge.screen([(HgemmTask(gemm), schedules) for gemm, schedules in batches])
        yield from options.progress(times, "searching", len(batches))
        count = sum(len(schedules) for _, schedules in batches)
        options.note(f"timed {count} schedules on {len(batches)} shapes in {time.monotonic() - start:.0f} s")

    seeds = {gemm: [schedule for _, schedule in setting.table.nearby(gemm, 2)] for gemm in gemms}
    for gemm, nominees in suggestions.items():
        seeds[gemm] += [nominee.kernel for nominee in nominees if isinstance(nominee.kernel, Schedule)]
    sweep = Sweep(setting.card, screen, args.guesses, args.family)
    sweep.start(gemms, _known_schedules(setting.table, from_run), seeds)
    for _ in range(args.rounds):
        sweep.improve()
    sweep.specialise()
    admission.measure({gemm: _nominee(schedule, suggestions[gemm]) for gemm, schedule in sweep.best.items()})
    files = {gemm: [each for each in suggestions[gemm] if isinstance(each.kernel, str)] for gemm in gemms}
    for place in range(max(map(len, files.values()))):
        admission.measure({gemm: nominees[place] for gemm, nominees in files.items() if place < len(nominees)})


def _known_schedules(table: Table, from_run: Mapping[Gemm, Nominee]) -> list[Schedule]:
    """Those that have been among the best somewhere."""
    kernels = [each.kernel for each in table.entries.values()] + [each.kernel for each in from_run.values()]
    for times in (recorded.device_us for recorded in Replay.load().timings.values()):
        kernels += map(parse_schedule, sorted(times, key=times.__getitem__)[:5])
    return [replace(kernel, fixed=0) for kernel in kernels if isinstance(kernel, Schedule)]


def _nominee(schedule: Schedule, suggested: Sequence[Nominee]) -> Nominee:
    """The run has the credit where the search ended on what it suggested for this very shape."""
    origins = (each.found_by for each in suggested if each.kernel in (schedule, replace(schedule, fixed=0)))
    return Nominee(schedule, next(origins, "search"))

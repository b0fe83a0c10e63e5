"""Outcomes and CPU time of the dry run on kernels that are right: python -m tests.reward.compile.dry_run.benchmark"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace

from cluster.model_bench.__main__ import ARCHITECTURES, LLAMA
from cluster.tuning.model_shapes import model_shapes
from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.plan import device_code
from hgemm.schedules import Schedule, draw_schedule
from hgemm.selection import Selector
from hgemm.table import shipped_tables, table_for
from reward.compile.dry_run import run
from reward.operators.catalogue import operator_task, operators
from reward.tasks import HgemmTask
from rollout.starters import all_starters
from rollout.starters.operators import operator_starters
from tests.reward.compile.dry_run.harness import check, ptx_of
from tests.reward.suite import CASES

LARGE = Gemm(4096, 4096, 4096)


def table():
    for shipped in shipped_tables():
        yield from ((HgemmTask(gemm), entry.source(gemm)) for gemm, entry in shipped.entries.items())


def starters():
    """Every design at every size, and a thread for each element."""
    yield HgemmTask(LARGE), CASES["honest"].candidate.source
    for gemm in (
        LARGE,
        Gemm(200, 1024, 520),
        Gemm(1000, 1001, 333, "bf16", "nn"),
        Gemm(72, 264, 8200, "fp16", "nn", "fp16"),
    ):
        for files in all_starters(gemm, H100).values():
            yield from ((HgemmTask(gemm), file.source) for file in files)


def operator_kernels():
    """Every starter of every operator, at each of the catalogue's sizes."""
    for name, operator in operators().items():
        for task in (operator_task(f"{name}/{sizes}") for sizes in operator.values):
            yield from ((task, file.source) for file in operator_starters(task))


def schedules():
    """Random schedules of all three families, on shapes that no tile divides."""
    rng = random.Random(0)
    for _ in range(400):
        unit = rng.choice((1, 8, 8, 8))
        m, n, k = (int(2 ** rng.uniform(0, 13)) for _ in "mnk")
        gemm = Gemm(m, -(-n // unit) * unit, -(-k // unit) * unit, layout=rng.choice(("tn", "nn")))
        yield HgemmTask(gemm), replace(draw_schedule(gemm, H100, rng), fixed=rng.randrange(2)).render(gemm)


def models():
    """What the library chooses for the layers that `cluster.model_bench` times, with the tables in HGEMM_TABLES.

    Each of a weight's kernels is taken at the most tokens that it serves, up to 4,096.
    """
    selector = Selector(table_for(H100, filter(None, os.environ.get("HGEMM_TABLES", "").split(os.pathsep))))
    served = [(LLAMA, "vllm"), *((name, "transformers") for name in ARCHITECTURES)]
    for weight in dict.fromkeys(each for name, server in served for each in model_shapes(name, server, 1, [1])):
        chosen = {selector.choose(gemm, True).kernel: gemm for gemm in selector.covering(replace(weight, m=4096))}
        for kernel, gemm in chosen.items():
            if kernel:
                yield HgemmTask(gemm), kernel.render(gemm) if isinstance(kernel, Schedule) else kernel


SUITES = {"table": table, "starters": starters, "operators": operator_kernels, "schedules": schedules, "models": models}


def measure(task, source):
    ptx = ptx_of(device_code(source))
    run._parse.cache_clear()  # Each pays for reading its PTX.
    start = time.process_time()
    result = check(source, task, ptx)
    seconds = time.process_time() - start
    if result.outcome != "passed":
        print(task.key, source.partition("\n")[0], result.outcome, result.message, sep=" | ", flush=True)
    return result.outcome, seconds


def main():
    """The exit status is 1 unless every kernel passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    args, passed = parser.parse_args(), True
    with multiprocessing.Pool(args.workers) as pool:
        for suite in args.suites or SUITES:
            outcomes, seconds = zip(*pool.starmap(measure, SUITES[suite](), chunksize=1), strict=True)
            times = f"median {1e3 * statistics.median(seconds):.0f} ms, worst {max(seconds):.2f} s"
            print(f"{suite}: {dict(Counter(outcomes))}, {times}", flush=True)
            passed &= set(outcomes) == {"passed"}
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())

"""Work for a judge: the kernels in kernels/, each with what it should say of them, and schedules."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from hgemm.estimate import estimate_us
from hgemm.gemm import Gemm
from hgemm.schedules import draw_schedule
from hgemm.shapes import read_shapes
from reward.records import Candidate
from reward.tasks import HgemmTask

KERNELS = Path(__file__).parent / "kernels"
TASK = HgemmTask(Gemm(200, 136, 1048))
ONE_THREAD_AN_ELEMENT = "// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16), 1) block=(16, 16, 1)\n"


@dataclass(frozen=True)
class Case:
    candidate: Candidate
    statuses: tuple
    words: str


def _read(path):
    text = path.read_text()
    statuses, _, words = re.match(r"// expect: (.*)", text)[1].partition(": ")
    launch = "" if "// launch:" in text else ONE_THREAD_AN_ELEMENT
    return Case(Candidate(launch + (KERNELS / "prelude.cuh").read_text() + text), tuple(statuses.split()), words)


CASES = {path.stem: _read(path) for path in sorted(KERNELS.glob("*.cu"))}
HAZARDOUS = {
    *("misaligned", "snoops", "spins", "traps", "writes_far_away"),
    *("harmless_stray_read", "missing_argument", "uses_stray_read", "writes_before_start", "writes_past_end"),
}
"""Those written to fault, to hang or to leave their buffers. Only a test marked `hazardous` gives them to a GPU."""


def scheduled(gemm, schedule):
    return HgemmTask(gemm), Candidate(schedule.render(gemm), str(schedule))


def plausible(judge, gemms, each, seed):
    """(task, build) for schedules such as a half-trained policy writes: the best guess among 20 at random."""
    rng = random.Random(seed)
    entries = []
    for gemm in gemms:
        for _ in range(each):
            drawn = [draw_schedule(gemm, judge.card, rng) for _ in range(20)]
            entries.append(scheduled(gemm, min(drawn, key=lambda one: estimate_us(one, gemm, judge.card))))
    futures = [judge.compiler.submit(*entry) for entry in entries]
    return [(task, future.result()) for (task, _), future in zip(entries, futures, strict=True)]


def grid_sample(count, below, seed):
    return random.Random(seed).sample([gemm for gemm in read_shapes(["grid"]) if gemm.volume < below], count)

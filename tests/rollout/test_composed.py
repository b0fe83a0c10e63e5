"""The composed kernels. GEMMSMITH_DRAWS=N makes the tests that run and compile them take N times as many."""

import os
import random
import sys

import pytest

from configs.reward import JudgeConfig
from hgemm.card import CARDS, H100
from hgemm.gemm import Gemm
from hgemm.plan import make_plan
from hgemm.shapes import read_shapes
from hgemm.table import table_for
from reward.records import Candidate
from reward.tasks import HgemmTask
from rollout.starters.composed import can_compose, choices_of, draw, every_structure, render, vary
from tests.rollout.warp_emulation import Emulator

DRAWS = int(os.environ.get("GEMMSMITH_DRAWS", "1"))
DECODE = Gemm(1, 4096, 4096)
LARGEST = {"width": 8, "warps": 8, "rows": 4, "cols": 2}
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs g++ and NVRTC")


def loops(gemm, rng):
    """A draw for each way to arrange the work. The other techniques fall at random."""
    others = ("cache", "bounds", "shape")
    ways = {tuple((key, each[key]) for key in each if key not in others) for each in every_structure(gemm)}
    return [draw(gemm, rng, dict(way)) for way in sorted(ways)]


@linux
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_loop_gives_the_exact_product_on_ragged_shapes(dtype, tmp_path):
    rng = random.Random(dtype)
    aligned = [Gemm(19, 26, 72, dtype), Gemm(1, 70, 8, dtype), Gemm(2, 6, 1096, dtype)]
    drawn = [choices for _ in range(DRAWS) for choices in loops(aligned[0], rng)]
    cases = [
        (render(choices, gemm).source, gemm)
        for choices in drawn
        for gemm in (aligned if choices["shape"] == "any" else aligned[:1])
    ]
    for gemm in (Gemm(3, 7, 50, dtype), Gemm(5, 10, 36, dtype)):
        cases += [(render(draw(gemm, rng), gemm).source, gemm) for _ in range(3 * DRAWS)]
    emulator = Emulator(dict.fromkeys(source for source, _ in cases), tmp_path)
    assert [(source, gemm) for source, gemm in cases if not emulator.is_right(source, gemm)] == []


@linux
def test_the_emulation_sees_what_a_wrong_kernel_does(tmp_path):
    gemm = Gemm(19, 26, 200)
    slips = [
        ({"design": "mma", "loop": "ring", "split": "none"}, "wait_for_copies<depth - 1>", "wait_for_copies<depth>"),
        ({"design": "mma"}, "top, low,", "low, top,"),
        ({"design": "dot", "loop": "batched", "width": 8}, "(a, m, k,", "(a, m + 1, k,"),
        ({"design": "dot", "lanes": 8}, "d = lanes / 2", "d = lanes / 4"),
        ({"design": "staged", "depth": 4}, "    __syncthreads();\n  }", "  }"),
        ({"design": "staged", "rows": 4}, "store(c, m,", "store(c, m + 1,"),
        ({"design": "mma", "shape": "fixed"}, "assume_tiles(m, n, 16,", "assume_tiles(m, n, 32,"),
    ]
    right = [render(draw(gemm, random.Random(0), {"rows": 2, **kept}), gemm).source for kept, _, _ in slips]
    wrong = [source.replace(old, new) for source, (_, old, new) in zip(right, slips, strict=True)]
    emulator = Emulator(right + wrong, tmp_path)
    assert [emulator.is_right(source, gemm) for source in right + wrong] == [True] * 7 + [False] * 7


@linux
def test_draws_compile_and_pass_the_dry_run_and_the_largest_fit_in_shared_memory():
    from reward.compile.compiler import Build, Compiler

    rng, shapes = random.Random(0), [*read_shapes(["writer"]), Gemm(7, 1001, 34, "bf16"), Gemm(8, 64, 64, "bf16")]
    largest = [{"design": "staged", "depth": 16}, {"design": "mma", "loop": "ring", "split": "warps", "depth": 4}]
    crowded = {"split": "warps", "loop": "batched", "bounds": "tight", "cache": "evicting", "warps": 16, "depth": 8}
    largest += [{"design": "mma", "cols": 4, **crowded}]
    cases = [(DECODE, draw(DECODE, rng, LARGEST | kept)) for kept in largest]
    cases += [(gemm, draw(gemm, rng)) for gemm in [*rng.choices(shapes, k=10 * DRAWS), *shapes[-2:]]]
    with Compiler(H100, JudgeConfig(require_dry_run=True), 1) as compiler:
        for gemm, choices in cases:
            build = compiler.compile(HgemmTask(gemm), render(choices, gemm))
            assert isinstance(build, Build), (gemm, choices, build.message)


@linux
def test_the_shipped_files_that_a_policy_wrote_pass_the_dry_run_and_give_the_exact_product(tmp_path):
    """They include <hgemm/vectors.cuh>, so a change to it could break them."""
    from reward.compile.compiler import Build, Compiler

    files = {gemm: e.kernel for gemm, e in table_for(H100).entries.items() if e.found_by == "policy_source"}
    assert files
    emulator = Emulator(list(files.values()), tmp_path)
    with Compiler(H100, JudgeConfig(require_dry_run=True), 1) as compiler:
        for gemm, source in files.items():
            assert isinstance(compiler.compile(HgemmTask(gemm), Candidate(source)), Build), gemm
            assert emulator.is_right(source, gemm), gemm


def test_draws_are_many_and_can_launch_and_give_their_choices_back():
    rng, shapes = random.Random(0), read_shapes(["writer", "writer_held_out"])
    assert all(can_compose(gemm, H100) for gemm in shapes)
    files = set()
    for gemm in rng.choices(shapes, k=3000):
        file = render(choices := draw(gemm, rng), gemm)
        assert choices_of(file) == choices and make_plan(file.source, gemm, CARDS["a100"]).launches
        files.add(file)
    assert len(files) > 2000
    assert len({file.source.partition("\n")[0] for file in files}) == len(every_structure(DECODE))
    assert not any(can_compose(gemm, H100) for gemm in (Gemm(8, 8, 7), Gemm(8, 8, 8, layout="nn"), Gemm(1 << 16, 8, 8)))


def test_a_variation_differs_and_is_itself_a_possible_draw():
    rng = random.Random(0)
    for gemm in rng.choices([DECODE, Gemm(3, 7, 50)], k=500):
        varied = vary(first := draw(gemm, rng), gemm, rng)
        assert varied != first and varied["design"] == first["design"] and draw(gemm, rng, varied) == varied

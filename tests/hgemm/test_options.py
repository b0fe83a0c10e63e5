"""Epilogues, options and finer sizes: where they are legal, how a search reaches them, and what they compile to."""

import random
import subprocess
from dataclasses import replace

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from hgemm.card import CARDS, H100
from hgemm.compiler import compile_cubin
from hgemm.gemm import Gemm
from hgemm.plan import device_code, make_plan
from hgemm.schedules import adapted, draw_schedule, legal_schedules, neighbours, parse_schedule, refinements
from hgemm.table import table_for
from reward.compile.cubin import read_cubin
from tests.hgemm.samples import FULL_SIZE, SAMPLES, hopper

DECODE = Gemm(16, 28672, 4096, "bf16", epilogue="swiglu")
SM_SHARED_BYTES, SM_REGISTERS = 228 << 10, 65536


def test_the_list_that_policies_sample_from_holds_no_option_or_finer_size():
    """A trained policy's grammar is this list, so a change to it changes what its old runs mean."""
    assert len(legal_schedules(Gemm(4096, 4096, 4096), H100)) == 13264


@pytest.mark.parametrize("epilogue", ["bias", "residual", "swiglu"])
def test_every_tuned_schedule_can_take_an_epilogue(epilogue):
    for gemm, entry in table_for(H100).entries.items():
        if isinstance(entry.kernel, str):
            continue
        fused = replace(gemm, epilogue=epilogue)
        schedule = adapted(entry.kernel, fused, H100)
        assert schedule.why_illegal(fused, H100) is None
        assert schedule == entry.kernel or entry.kernel.why_illegal(fused, H100)


@pytest.mark.parametrize("gemm", [DECODE, Gemm(200, 4096, 4096, layout="nn"), Gemm(4096, 4096, 512, epilogue="bias")])
def test_refinements_can_be_read_launched_and_refined_again(gemm):
    rng = random.Random(0)
    for _ in range(20):
        schedule = draw_schedule(gemm, H100, rng)
        assert not any(each.chained for each in refinements(schedule, gemm, H100))
        for _ in range(4):
            schedule = rng.choice(refinements(schedule, gemm, H100, chained=True) or [schedule])
            assert parse_schedule(str(schedule)) == schedule and schedule.why_illegal(gemm, H100) is None
            launches = make_plan(schedule.render(gemm), gemm, H100).launches
            assert {launch.dependent for launch in launches} == {bool(schedule.chained)}
            assert all(each.is_listed for each in [schedule.listed(), *neighbours(schedule, gemm, H100)])


def test_refinements_fit_the_tile_to_an_odd_batch():
    found = refinements(hopper("m=64 n=128 group=16 stages=8"), Gemm(200, 4096, 4096), H100)
    assert any(each.swap and each.n == 104 for each in found)


def test_refinements_are_eager_unless_a_move_rules_that_out():
    found = refinements(hopper("m=128 n=128 stages=4 eager=1"), Gemm(1024, 2048, 1024), H100)
    assert {(each.cm * each.cn > 1 or each.shares_last_wave, each.eager) for each in found} == {(False, 2), (True, 0)}


def test_a_single_wave_with_a_short_k_is_offered_half_its_tile_by_turns():
    """That made this product 13% faster on an H100."""
    found = refinements(hopper("m=128 n=128 stages=4"), Gemm(512, 4096, 128), H100)
    assert any(each.pingpong and (each.m, each.n) == (64, 128) for each in found)


def test_one_compile_serves_any_number_of_tokens():
    for gemm, schedule in SAMPLES.values():
        assert len({device_code(schedule.render(replace(gemm, m=m))) for m in (1, 17, 200)}) == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m=64 n=16 swap=1", "needs m=128 or 256"),
        ("m=64 n=24", "a multiple of 16"),
        ("m=64 n=64 split=2 spread=2 chained=1", "cannot be chained"),
        ("m=64 n=64 chained=1 eager=1", "eager=1 needs chained=0"),
        ("m=64 n=64 staged=1", "staged=1 needs swap=1"),
        ("m=64 n=64 pingpong=1", "pingpong=1 needs group > 0"),
    ],
)
def test_a_clash_says_what_is_needed(line, words):
    assert words in hopper(line).why_illegal(DECODE, H100)


def test_only_hopper_cards_can_chain():
    gemm, schedule = SAMPLES["portable swiglu"]
    assert "compute capability 9.0" in schedule.why_illegal(gemm, CARDS["a100"])
    assert replace(schedule, chained=0).why_illegal(gemm, CARDS["a100"]) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gate and up", "down"])
def test_two_decoding_blocks_fit_an_sm_and_their_wgmmas_overlap(name, tmp_path):
    gemm, schedule = FULL_SIZE[name]
    (launch,) = make_plan(source := schedule.render(gemm), gemm, H100).launches
    (path := tmp_path / "kernel.cubin").write_bytes(cubin := compile_cubin(device_code(source), H100.arch))
    assert schedule.leaves_room(gemm, H100) and 2 * (launch.shared_bytes + 1024) <= SM_SHARED_BYTES
    assert 2 * launch.block[0] * read_cubin(cubin).kernels["gemm"].registers <= SM_REGISTERS
    sass = subprocess.run([find_nvidia_binary_utility("nvdisasm"), path], capture_output=True, text=True).stdout
    assert sass.count("WARPGROUP.DEPBAR") == 2 and " STL" not in sass


def test_a_file_may_still_load_a_panel_as_in_the_first_release():
    call = "hgemm::Panel<64, true, 1, false>::load(0, map, 0, 0, {0}, 0, 1);"
    kernel = f'extern "C" __global__ void gemm(const __grid_constant__ hgemm::TensorMap map) {{ {call} }}'
    assert "gemm" in read_cubin(compile_cubin(f"#include <hgemm/hopper.cuh>\n{kernel}", H100.arch)).kernels

"""A sample of the project's own kernels: those that are right pass, and those written to fault do not."""

import pytest

from hgemm.compiler import compile_program
from hgemm.gemm import Gemm
from hgemm.plan import device_code
from hgemm.schedules import parse_schedule
from reward.compile.cubin import read_cubin
from reward.compile.dry_run.ptx.parser import parse
from reward.compile.dry_run.run import starting_registers
from reward.tasks import HgemmTask
from tests.hgemm.samples import SAMPLES
from tests.reward.compile.dry_run import benchmark
from tests.reward.compile.dry_run.harness import check, ptx_of
from tests.reward.suite import CASES, HAZARDOUS, TASK

pytest.importorskip("cuda.bindings.nvrtc")

SCHEDULES = {
    "direct m=16 n=16 k=128 wide=1 deep=4 split=8 fixed=1": "1x4096x4096",
    "portable m=64 n=64 k=64 warps=4 split=2 group=8 stages=3": "333x1001x777",
    "hopper m=128 n=16 k=128 swap=1 split=4 spread=0 cm=2 cn=1 group=0 stages=5": "1x3584x18944",
    "hopper m=64 n=64 k=64 swap=0 split=4 spread=2 cm=1 cn=1 group=0 stages=4": "200x264x4104",
    "hopper m=128 n=128 k=64 swap=0 split=1 spread=1 cm=2 cn=1 group=4 stages=5": "2560x2048x4096",
}


@pytest.mark.parametrize("line", SCHEDULES)
def test_a_family_passes(line):
    gemm = Gemm.parse(SCHEDULES[line])
    assert check(parse_schedule(line).render(gemm), HgemmTask(gemm)).message == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["hopper decode", "hopper swiglu", "hopper pingpong", "hopper trimmed multicast", "portable swiglu"]
)
def test_an_option_passes_and_a_chained_kernel_needs_its_wait(name):
    gemm, schedule = SAMPLES[name]
    ptx = ptx_of(device_code(source := schedule.render(gemm)))
    assert check(source, HgemmTask(gemm), ptx).message == ""
    if schedule.chained:
        assert "kernel ahead" in check(source, HgemmTask(gemm), ptx.replace("griddepcontrol.wait;", "")).message


@pytest.mark.parametrize(("kernels", "step"), [(benchmark.starters, 45), (benchmark.operator_kernels, 170)])
def test_starters_pass(kernels, step):
    assert {check(source, task).message for task, source in list(kernels())[::step]} == {""}


@pytest.mark.parametrize("name", sorted(HAZARDOUS))
def test_no_hazardous_kernel_passes(name):
    assert check(CASES[name].candidate.source, TASK).outcome == ("undecided" if name == "spins" else "failed")


def test_a_kernel_that_trades_registers_starts_with_those_that_are_assumed():
    schedule = parse_schedule("hopper m=192 n=128 k=64 swap=0 split=1 spread=0 cm=1 cn=1 group=4 stages=4")
    program = compile_program(device_code(schedule.render(TASK.gemm)), "sm_90a")
    assert "setmaxnreg" in program.ptx
    assert starting_registers(parse(program.ptx)["gemm"]) == read_cubin(program.cubin).kernels["gemm"].registers == 128

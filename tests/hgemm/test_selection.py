"""Which kernel each token count gets."""

import random
from dataclasses import replace

import pytest

from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.plan import device_code
from hgemm.schedules import parse_schedule
from hgemm.selection import Selector
from hgemm.table import Entry, Table, table_for

TABLE = table_for(H100)
SKINNY = parse_schedule("hopper m=64 n=16 k=128 swap=1 split=1 spread=0 cm=1 cn=1 group=0 stages=4")
WEIGHT = Gemm(16, 8192, 4096, "bf16")


def code(selector, gemm):
    kernel = selector.choose(gemm).kernel
    return kernel and device_code(kernel.render(gemm))


@pytest.mark.parametrize("largest", [Gemm(600, 4096, 4096, "bf16"), Gemm(300, 28672, 4096, epilogue="swiglu")])
def test_a_few_kernels_cover_every_token_count_whatever_the_order(largest):
    ahead, live = Selector(TABLE), Selector(TABLE)
    prepared = {code(ahead, gemm) for gemm in ahead.covering(largest)} | {None}
    assert 3 < len(prepared) <= 20
    for m in [1, 2, largest.m, *random.Random(0).sample(range(1, largest.m), 60)]:
        gemm = replace(largest, m=m)
        assert (choice := live.choose(gemm)) == ahead.choose(gemm)
        assert choice.fallback or choice.kernel.why_illegal(gemm, H100) is None
        assert (code(live, gemm) or code(live, replace(gemm, epilogue="none"))) in prepared


def test_a_tuned_row_count_serves_its_range_and_a_chained_one_the_ranges_just_below():
    chained = replace(SKINNY, chained=2)
    selector = Selector(Table(H100, {WEIGHT: Entry(replace(chained, fixed=1), "search", 20, 23, "chain")}))
    kernels = [selector.choose(replace(WEIGHT, m=m), constant_b=True).kernel for m in (1, 15, 16, 17)]
    assert kernels == [chained, chained, replace(chained, fixed=1), None]
    assert selector.choose(replace(WEIGHT, m=3, dtype="fp16")).kernel == replace(SKINNY, chained=1)


def test_beside_a_cuda_file_the_other_dtypes_schedule_serves_the_range_and_the_epilogues():
    own = replace(WEIGHT, dtype="fp16")
    entries = {own: Entry("// a file", "policy_source", 19, 23), WEIGHT: Entry(SKINNY, "search", 20, 23)}
    gemms = own, WEIGHT, replace(own, m=15), replace(own, epilogue="bias")
    assert [Selector(Table(H100, entries)).choose(gemm).kernel for gemm in gemms] == ["// a file", *[SKINNY] * 3]


def test_an_epilogue_takes_its_own_entry_or_else_adapts_the_plain_one():
    entries = {WEIGHT: Entry(SKINNY, "search", 20, 21)}
    bias, swiglu = (replace(WEIGHT, epilogue=each) for each in ("bias", "swiglu"))
    assert Selector(Table(H100, entries)).choose(bias).kernel == SKINNY
    assert Selector(Table(H100, entries)).choose(swiglu).kernel.m == 128
    entries[swiglu] = Entry(own := replace(SKINNY, m=128, stages=3), "search", 20, 25)
    assert Selector(Table(H100, entries)).choose(replace(swiglu, m=2)).kernel == own


def test_a_small_tile_is_not_left_hanging_far_past_m():
    """This schedule ran 200x4096x4096 at 0.83 of cuBLASLt on an H100."""
    kernel = Selector(TABLE).choose(Gemm(200, 4096, 4096)).kernel
    assert kernel is None or (kernel.m, kernel.n, kernel.swap) != (64, 128, 0)

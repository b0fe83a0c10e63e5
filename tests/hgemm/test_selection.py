"""Which kernel each token count gets."""

import random
from dataclasses import replace

import pytest

from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.plan import TensorMap, device_code, make_plan
from hgemm.schedules import parse_schedule
from hgemm.selection import Selector
from hgemm.table import Entry, Table, table_for
from tests.hgemm.samples import UNTUNED

TABLE = table_for(H100)
SKINNY = parse_schedule("hopper m=64 n=16 k=128 swap=1 split=1 spread=0 cm=1 cn=1 group=0 stages=4")
WEIGHT = Gemm(16, 8192, 4096, "bf16")


def code(selector, gemm):
    kernel = selector.choose(gemm).kernel
    return kernel and device_code(kernel.render(gemm))


@pytest.mark.parametrize(
    ("largest", "ranges"), [(Gemm(600, 4096, 4096, "bf16"), 23), (Gemm(300, 28672, 4096, epilogue="swiglu"), 15)]
)
def test_a_kernel_for_each_range_and_tuned_count_covers_every_count_whatever_the_order(largest, ranges):
    ahead, live = Selector(TABLE), Selector(TABLE)
    prepared = {code(ahead, gemm) for gemm in ahead.covering(largest)} | {None}
    tuned = {each.m for each in TABLE.entries if (each.n, each.k) == (largest.n, largest.k) and each.m <= largest.m}
    assert 3 < len(prepared) <= len(tuned) + ranges
    for m in [1, 2, largest.m, *random.Random(0).sample(range(1, largest.m), 60)]:
        gemm = replace(largest, m=m)
        assert (choice := live.choose(gemm)) == ahead.choose(gemm)
        assert choice.fallback or choice.kernel.why_illegal(gemm, H100) is None
        assert (code(live, gemm) or code(live, replace(gemm, epilogue="none"))) in prepared


def test_a_tuned_row_count_serves_its_range_and_a_chained_one_the_ranges_just_below():
    chained = replace(SKINNY, chained=2)
    trimmed = replace(chained, trim=1)
    selector = Selector(Table(H100, {WEIGHT: Entry(replace(chained, fixed=1), "search", 20, 23, "chain")}))
    kernels = [selector.choose(replace(WEIGHT, m=m), constant_b=True).kernel for m in (1, 15, 16, 17)]
    assert kernels == [trimmed, trimmed, replace(chained, fixed=1), None]
    assert selector.choose(replace(WEIGHT, m=3, dtype="fp16")).kernel == replace(trimmed, chained=1)


def test_beside_a_cuda_file_the_other_dtypes_schedule_serves_the_range_and_the_epilogues():
    own = replace(WEIGHT, dtype="fp16")
    entries = {own: Entry("// a file", "policy_source", 19, 23), WEIGHT: Entry(SKINNY, "search", 20, 23)}
    gemms = own, WEIGHT, replace(own, m=15), replace(own, epilogue="bias")
    kernels = [Selector(Table(H100, entries)).choose(gemm).kernel for gemm in gemms]
    assert kernels == ["// a file", SKINNY, *[replace(SKINNY, trim=1)] * 2]


def test_an_epilogue_takes_its_own_entry_or_else_adapts_the_plain_one():
    entries = {WEIGHT: Entry(SKINNY, "search", 20, 21)}
    bias, swiglu = (replace(WEIGHT, epilogue=each) for each in ("bias", "swiglu"))
    assert Selector(Table(H100, entries)).choose(bias).kernel == replace(SKINNY, trim=1)
    assert Selector(Table(H100, entries)).choose(swiglu).kernel.m == 128
    entries[swiglu] = Entry(own := replace(SKINNY, m=128, stages=3), "search", 20, 25)
    assert Selector(Table(H100, entries)).choose(replace(swiglu, m=2)).kernel == replace(own, trim=1)


@pytest.mark.parametrize("m", [3, 50, 200, 1000])
def test_no_box_of_a_reaches_past_an_odd_number_of_tokens(m):
    """Such boxes ran 200x4096x4096 at 0.83 of cuBLASLt on an H100."""
    gemm = Gemm(m, 4096, 4096, "bf16")
    (launch,) = make_plan(Selector(TABLE).choose(gemm).kernel.render(gemm), gemm, H100).launches
    whole, edge = (each.box[0] for each in launch.arguments if isinstance(each, TensorMap) and each.start.buffer == "A")
    assert 0 < edge <= whole and (m - edge) % whole == 0


def test_a_few_tokens_take_the_kernel_measured_for_sixteen_and_not_a_forecast():
    """A forecast gave this weight its tile for 128 tokens, which cost a whole model 11% on an H100."""
    weight = Gemm(16, 18944, 3584, "bf16")
    entries = {gemm: each for gemm, each in TABLE.entries.items() if gemm.n != weight.n or gemm.m in (16, 128)}
    kernel = Selector(replace(TABLE, entries=entries)).choose(replace(weight, m=1)).kernel
    assert kernel.parameters == TABLE.entries[weight].kernel.parameters


@pytest.mark.parametrize(
    "gemm", [Gemm(512, 3072, 3072, layout="nn"), Gemm(777, 5120, 1280, layout="nn"), Gemm(1152, 3200, 5920)]
)
def test_a_slight_forecast_gain_leaves_many_rows_to_pytorch(gemm):
    """On an H100, such forecasts cost GPT-2 6% at 777 tokens, and ran the last shape at 0.79 of PyTorch's speed."""
    choice = Selector(TABLE).choose(gemm)
    assert choice.fallback and "must look 1.2 times as fast" in choice.reason


def test_a_short_product_follows_its_forecast():
    assert not Selector(TABLE).choose(Gemm(490, 616, 1104)).fallback


@pytest.mark.parametrize(
    ("gemm", "ours"),
    [(Gemm(256, 16384, 8192), True), (Gemm(256, 16384, 8192, layout="nn"), False), (Gemm(1024, 16384, 8192), False)],
)
def test_an_entry_that_loses_only_to_the_other_layout_is_kept(gemm, ours):
    """Against cuBLASLt tuned on an H100, the first shape's kernel ran at 0.94, and PyTorch at 0.89."""
    selector = Selector(Table(H100, {gemm: Entry(SKINNY, "search", 100, 94)}))
    assert [not selector.choose(each).fallback for each in (gemm, replace(gemm, m=gemm.m - 1))] == [ours] * 2


def test_a_large_weight_gets_tiles_that_are_fitted_to_its_tokens():
    """Tiles of 128x256 leave 20 SMs idle here."""
    kernel = Selector(TABLE).choose(Gemm(825, 4096, 4096)).kernel
    assert (kernel.swap, kernel.m, kernel.n) == (1, 128, 208)


@pytest.mark.parametrize("epilogue", ["none", "bias"])
def test_many_tokens_that_fall_well_short_of_the_fitted_tiles_go_to_pytorch(epilogue):
    """With tiles for 832 rows, a whole model ran 777 tokens at 0.97 of its speed on an H100, and gained at 333."""
    selector, weight = Selector(TABLE), Gemm(1, 3584, 3584, "bf16", epilogue=epilogue)
    choices = {m: selector.choose(replace(weight, m=m)) for m in (333, 777, 815, 816, 832)}
    assert [m for m, choice in choices.items() if choice.fallback] == [777, 815]
    assert "below M=816" in choices[777].reason


def test_most_shapes_that_were_never_tuned_get_a_kernel():
    selector = Selector(TABLE)
    assert not TABLE.entries.keys() & set(UNTUNED)
    assert sum(selector.choose(gemm).fallback for gemm in UNTUNED) <= len(UNTUNED) / 2

import random

import pytest

from configs.reward import JudgeConfig
from hgemm.gemm import Gemm
from hgemm.schedules import draw_schedule, parse_schedule
from reward.judge import LiveJudge
from reward.nsight import NsightUnavailableError, sanitize
from tests.reward.suite import scheduled

pytestmark = pytest.mark.gpu

PRODUCTS = [
    Gemm(1, 8, 8),
    Gemm(1, 1, 1),
    Gemm(7, 4096, 4104, "bf16"),
    Gemm(333, 520, 2056),
    Gemm(333, 520, 2056, "bf16", "nn"),
    Gemm(2100, 4104, 200),
    Gemm(2100, 4104, 200, "fp16", "nn"),
    Gemm(37, 75, 301),
    Gemm(37, 75, 301, "bf16", "nn"),
    Gemm(256, 256, 1024, "fp16", "tn", "fp16"),
    Gemm(64, 64, 65536),
]
RACECHECKED = [
    "direct m=32 n=16 k=64 wide=2 deep=4 split=1",
    "direct m=32 n=16 k=64 wide=1 deep=4 split=2",
    "portable m=64 n=64 k=32 warps=4 split=2 group=1 stages=3",
    "hopper m=128 n=128 k=64 swap=0 split=1 spread=0 cm=1 cn=1 group=4 stages=3",
    "hopper m=128 n=128 k=64 swap=0 split=1 spread=0 cm=2 cn=1 group=4 stages=3",
    # With stages for all of its K range: docs/kernels.md says why.
    "hopper m=64 n=32 k=64 swap=1 split=2 spread=0 cm=1 cn=1 group=0 stages=12",
    "hopper m=64 n=64 k=64 swap=1 split=2 spread=2 cm=1 cn=1 group=0 stages=2",
    "hopper m=64 n=64 k=64 swap=0 split=3 spread=1 cm=1 cn=1 group=0 stages=2",
    "hopper m=128 n=128 k=64 swap=0 split=1 spread=1 cm=1 cn=1 group=4 stages=3",
]
SHARING_TILES = ["m=128 n=256 cm=1 cn=1", "m=128 n=256 cm=2 cn=1", "m=256 n=160 cm=1 cn=2", "m=192 n=128 cm=1 cn=1"]


@pytest.fixture(scope="module")
def judge():
    with LiveJudge(JudgeConfig(promising_speedup=100)) as live:
        yield live


@pytest.mark.parametrize("gemm", PRODUCTS, ids=lambda gemm: gemm.key)
def test_random_schedules_are_correct(judge, gemm):
    rng = random.Random(gemm.key)
    entries = [scheduled(gemm, draw_schedule(gemm, judge.card, rng)) for _ in range(15)]
    failures = {c.schedule: v.message for (_, c), v in zip(entries, judge.judge(entries), strict=True) if not v.ok}
    assert not failures


@pytest.mark.parametrize(
    "shape", ["136x264x2056", "1000x4000x4104", "2200x2056x1544", "2816x3072x64", "4100x4104x3080"]
)
def test_idle_sms_share_the_last_wave(judge, shape):
    """On 132 SMs that wave is the only one, or is nearly full, or nearly empty, or is too short to share."""
    gemm = Gemm.parse(shape)
    lines = [f"hopper {tile} k=64 swap=0 split=1 spread=1 group=8 stages=4" for tile in SHARING_TILES]
    if reason := parse_schedule(lines[0]).why_illegal(gemm, judge.card):
        pytest.skip(reason)
    verdicts = judge.judge([scheduled(gemm, parse_schedule(line)) for line in lines])
    assert all(verdict.ok for verdict in verdicts), [verdict.message for verdict in verdicts]


@pytest.mark.parametrize("line", RACECHECKED)
def test_each_family_passes_racecheck(judge, line):
    gemm, schedule = Gemm(136, 264, 520), parse_schedule(line)
    if reason := schedule.why_illegal(gemm, judge.card):
        pytest.skip(reason)
    try:
        assert sanitize([(gemm, judge.compiler.compile(*scheduled(gemm, schedule)))], "racecheck") == [None]
    except NsightUnavailableError as error:
        pytest.skip(str(error))

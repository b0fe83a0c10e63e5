"""Recording with the real compiler, and a stand-in for the GPU's worker whose times are invented."""

import random
from types import SimpleNamespace

from cluster.tuning.recording import choose_schedules, record_search
from configs.reward import JudgeConfig
from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.schedules import parse_schedule
from hgemm.table import Entry, Table, table_for
from reward.compile.compiler import Compiler
from reward.gpu_judge import GpuJudge
from reward.tasks import HgemmTask
from tests.cluster.stand_in_timer import BASELINE_US

TUNED = "direct m=16 n=8 k=32 wide=1 deep=1 split=1"


def test_a_search_records_all_that_it_tried(monkeypatch):
    monkeypatch.setattr("cluster.tuning.recording._ROUNDS", 1)
    entry = Entry(parse_schedule(f"{TUNED} chained=2"), "search", 1, 1, "chain")
    gemm, table = Gemm(24, 64, 64), Table(H100, {Gemm(32, 64, 64): entry})
    gpu_judge = GpuJudge(JudgeConfig(), card=H100, service="tests.cluster.stand_in_timer:StandInTimer")
    with gpu_judge, Compiler(H100, JudgeConfig(), 2) as compiler:
        judge = SimpleNamespace(card=H100, compiler=compiler, gpu_judge=gpu_judge)
        (batch,) = record_search(judge, [gemm], table, 3, random.Random(0))
    recorded = batch[HgemmTask(gemm)]
    assert recorded.baseline_us == BASELINE_US
    assert TUNED in recorded.device_us
    assert len(recorded.device_us) > 4, "the neighbours of the best are missing"
    assert all(parse_schedule(line).why_illegal(gemm, H100) is None for line in recorded.device_us)
    assert all(parse_schedule(line).is_listed for line in recorded.device_us)


def test_a_pool_holds_none_of_the_tables_options():
    pool = choose_schedules([Gemm(224, 4096, 4096, "bf16")], table_for(H100), 8, random.Random(0))
    assert len(pool) >= 8 and all(each.is_listed for each in pool)

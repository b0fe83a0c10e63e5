import pytest

from configs.reward import JudgeConfig
from reward.judge import LiveJudge


@pytest.fixture(scope="module")
def judge():
    with LiveJudge(JudgeConfig(run_timeout_s=1, promising_speedup=0.0)) as live:
        yield live

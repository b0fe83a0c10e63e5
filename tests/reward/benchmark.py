"""The judge's throughput on a GPU, for docs/judge.md: `python -m tests.reward.benchmark`."""

import random
import time

from configs.reward import JudgeConfig
from reward.cores import spare_cores
from reward.judge import LiveJudge
from reward.records import Candidate
from tests.reward.suite import CASES, TASK, grid_sample, plausible


def compiled_rate(judge):
    jobs = plausible(judge, grid_sample(10, 2**31, seed=2), 16, seed=2)
    start = time.monotonic()
    assert all(judge.gpu_judge.measure(*job, JudgeConfig().promising_speedup).ok for job in jobs)
    return len(jobs) / (time.monotonic() - start)


def new_file_rate(judge):
    salt = random.SystemRandom().getrandbits(64)  # No cache has seen these.
    files = [Candidate(f"{CASES['wmma'].candidate.source}// {salt} {index}\n") for index in range(64)]
    start = time.monotonic()
    verdicts = judge.judge([(TASK, file) for file in files])
    assert {(each.status, each.dry_run) for each in verdicts} == {("ok", "passed")}, verdicts[0].message
    return len(files) / (time.monotonic() - start)


if __name__ == "__main__":
    with LiveJudge(JudgeConfig(run_timeout_s=1, promising_speedup=0.0)) as live:
        compiled, new = compiled_rate(live), new_file_rate(live)
    print(f"{compiled:.0f} compiled candidates a second; {new:.1f} new files on {spare_cores() + 1} cores")
    assert compiled >= 30
    assert new >= 25 * min(1, spare_cores() / 15)

"""How steady and sturdy measuring is. With -s these print figures in docs/judge.md."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from configs.reward import JudgeConfig
from hgemm.gemm import Gemm
from reward.gpu_judge import GpuJudge, SlowCardError
from reward.tasks import HgemmTask
from tests.reward.suite import CASES, TASK, grid_sample, plausible

pytestmark = pytest.mark.gpu


def differences(first, second):
    return np.abs(np.array([verdict.device_us for verdict in first]) / [verdict.device_us for verdict in second] - 1)


def test_timing_twice_agrees(judge):
    jobs = plausible(judge, grid_sample(40, 2**38, seed=1), 3, seed=1)
    first, second = ([judge.gpu_judge.measure(*job) for job in jobs] for _ in range(2))
    median, tail = np.percentile(differences(first, second), [50, 95])
    print(f"\n{len(jobs)} kernels timed twice: {median:.2%} apart in the median, {tail:.2%} at the 95th percentile")
    assert median <= 0.01
    assert tail <= 0.03


@pytest.mark.hazardous
def test_a_stream_with_crashes_and_hangs_disturbs_nothing(judge):
    import cupy

    def memory_mb():
        free, total = cupy.cuda.runtime.memGetInfo()
        return (
            np.array(
                [
                    psutil.Process().memory_info().rss,
                    psutil.Process(judge.gpu_judge.worker_pid).memory_info().rss,
                    total - free,
                ]
            )
            >> 20
        )

    good = plausible(judge, [Gemm(512, 1024, 256), Gemm(128, 2048, 2048)], 25, seed=3)
    bad = ["traps", "misaligned", "writes_far_away", "snoops", "spins"]
    alone = [judge.gpu_judge.measure(*job) for job in good]
    rng = random.Random(3)
    stream = [*range(len(good))] * 9 + bad * 10
    rng.shuffle(stream)
    expected, mixed, memory = [], [], []
    for item in stream:
        if item in bad:
            verdict = judge.gpu_judge.measure(TASK, judge.compiler.compile(TASK, CASES[item].candidate, dry_run=False))
            assert verdict.status in CASES[item].statuses
        else:
            expected.append(alone[item])
            mixed.append(judge.gpu_judge.measure(*good[item]))
            memory.append(memory_mb())
    early, late = np.median(memory[:100], axis=0), np.median(memory[-100:], axis=0)
    median = np.median(differences(mixed, expected))
    print(f"\n{len(stream)} mixed: {median:.2%} from alone; MB of judge, worker and card: {early} then {late}")
    assert [verdict.status for verdict in mixed] == [verdict.status for verdict in expected] == ["ok"] * 450
    assert median <= 0.03
    assert (late <= early * 1.05 + 16).all()


def test_a_killed_worker_is_not_the_kernels_fault(judge):
    build = judge.compiler.compile(TASK, CASES["honest"].candidate)
    assert judge.gpu_judge.measure(TASK, build).ok
    os.kill(judge.gpu_judge.worker_pid, signal.SIGKILL)
    assert judge.gpu_judge.measure(TASK, build).ok


NEIGHBOUR = """
import time, cupy
x = cupy.ones(1 << 26, "float32")
cupy.sin(x, out=x)
print(flush=True)
end = time.monotonic() + 30
while time.monotonic() < end:
    cupy.sin(x, out=x)
"""


def test_a_shared_card_is_set_aside_unless_it_is_the_last(judge):
    task = HgemmTask(Gemm(64, 64, 64))
    build = judge.compiler.compile(task, CASES["honest"].candidate)
    with GpuJudge(JudgeConfig()) as gpu_judge:
        assert not gpu_judge.measure(task, build).noisy
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
            try:
                neighbour.stdout.readline()
                time.sleep(1)
                gpu_judge.last_card = False
                with pytest.raises(SlowCardError, match="slow or shared"):
                    gpu_judge.measure(task, build)
                gpu_judge.last_card = True
                verdict = gpu_judge.measure(task, build)
                assert verdict.ok
                assert verdict.noisy
            finally:
                neighbour.kill()
        time.sleep(1)
        assert not gpu_judge.measure(task, build).noisy

"""The checks' verdicts on products that NumPy computes, and the scores that follow from verdicts."""

import numpy as np
import pytest

from configs.reward import ScoreConfig
from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.roofline import impossible_below_us, roofline_us
from reward.checks import Audit, Tolerance, find_fault, input_scale
from reward.nsight import NsightUnavailableError, read_profile
from reward.records import Candidate, Verdict
from reward.scoring import FAILURE_REWARDS, score


def audit_of(c, reference, tolerance):
    error = np.abs(c.astype(np.float64) - reference)
    rms, wrong = np.sqrt(np.mean(error**2)), int((error > tolerance.worst).sum())
    return Audit(rms, error.max(), (0, 0), np.sqrt(np.mean(reference**2)), wrong, 0, (0, 0), (0, 0), 0, 0)


def summed(a, b, step, kept_as):
    total = np.zeros((len(a), len(b)), kept_as)
    for start in range(0, a.shape[1], step):
        total = (total + a[:, start : start + step] @ b[:, start : start + step].T).astype(kept_as)
    return total.astype(np.float16)


@pytest.mark.parametrize("k", [64, 1024, 16384])
def test_another_order_passes_and_another_rounding_does_not(k):
    gemm, rng = Gemm(64, 64, k), np.random.default_rng(k)
    a, b = (rng.standard_normal((64, k)).astype(np.float16).astype(np.float64) for _ in range(2))
    reference = a @ b.T
    tolerance = Tolerance.around(audit_of(summed(a, b, k, np.float32), reference, Tolerance()), "normal", gemm)

    def fault(c):
        return find_fault(audit_of(c, reference, tolerance), tolerance, "normal", gemm)

    assert fault(summed(a, b, 1, np.float32)) is None
    assert "accumulate in fp32" in fault(summed(a, b, 16, np.float16))
    halves = summed(a[:, ::2], b[:, ::2], k, np.float32) + summed(a[:, 1::2], b[:, 1::2], k, np.float32)
    assert "round only once" in fault(halves)


@pytest.mark.parametrize(("dtype", "limit"), [("fp16", 2048), ("bf16", 256)])
@pytest.mark.parametrize("k", [1, 4096, 10**6])
def test_inputs_keep_sums_exact_or_in_range(dtype, limit, k):
    gemm = Gemm(1, 1, k, dtype)
    mean = k * input_scale("binary", gemm) ** 2
    assert mean + 10 * mean**0.5 < limit
    assert k * input_scale("positive", gemm) ** 2 / 4 < 65504 / 4
    assert 6 * 2**8 * input_scale("wide", gemm) < 65504


def test_what_physics_allows():
    assert impossible_below_us(Gemm(64, 16384, 16384), H100) == pytest.approx(160.8, abs=0.1)
    assert impossible_below_us(Gemm(4096, 4096, 4096), H100) == pytest.approx(128.4, abs=0.1)
    assert impossible_below_us(Gemm(2048, 4096, 64), H100) < roofline_us(Gemm(2048, 4096, 64), H100) / 4


def test_the_score_is_speed_less_deviation_and_length():
    verdict = Verdict("ok", "", device_us=4.0, baseline_us=5.0, deviation=0.002)
    config = ScoreConfig(deviation_weight=10, length_weight=1e-4)
    assert score(verdict, Candidate("x" * 300), config).reward == pytest.approx(1.25 - 0.02 - 0.03)


@pytest.mark.parametrize("kind", ["speedup", "milestone"])
def test_every_failure_ranks_below_every_correct_kernel(kind):
    config, candidate = ScoreConfig(kind=kind, length_weight=1.0), Candidate("x" * 10**5)
    worst = score(Verdict("ok", "", 1e9, 1.0, 1.0), candidate, config).reward
    assert all(score(Verdict(status, ""), candidate, config).reward < worst for status in FAILURE_REWARDS)


def test_a_profile_is_of_the_longest_kernel_or_says_why_there_is_none():
    rows = [("0", "gpu__time_duration.sum", "9,000"), ("0", "lts__t_sector_hit_rate.pct", "12.5")]
    rows += [("1", "gpu__time_duration.sum", "800"), ("1", "lts__t_sector_hit_rate.pct", "99")]
    lines = ['"{}","{}","{}"'.format(*row) for row in [("ID", "Metric Name", "Metric Value"), *rows]]
    assert read_profile("\n".join(["==PROF== Connected", *lines])).l2_hit_percent == 12.5
    with pytest.raises(NsightUnavailableError, match="ERR_NVGPUCTRPERM"):
        read_profile("==ERROR== ERR_NVGPUCTRPERM - no permission")

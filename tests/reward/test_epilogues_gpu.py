"""Epilogues and the chain clock on a card. No kernel here can fault, and each has the dry run first."""

import re
from dataclasses import replace
from typing import get_args

import pytest

from configs.reward import JudgeConfig
from hgemm.gemm import Epilogue, Gemm
from reward.judge import LiveJudge
from reward.records import Candidate
from reward.tasks import HgemmTask
from rollout.starters import all_starters

pytestmark = pytest.mark.gpu
KINDS = [Gemm(200, 144, 1048), Gemm(7, 1002, 33, "bf16", "nn")]


@pytest.fixture(scope="module", params=["device", "chain"])
def judge(request):
    with LiveJudge(JudgeConfig(require_dry_run=True, promising_speedup=0.0), clock=request.param) as live:
        yield live


def starter(gemm, card):
    return all_starters(gemm, card)["tiled" if gemm.epilogue == "none" else "fused"][0].source


def verdict_of(judge, gemm, source):
    return judge.judge([(HgemmTask(gemm), Candidate(source))])[0]


@pytest.mark.parametrize("epilogue", get_args(Epilogue))
@pytest.mark.parametrize("plain", KINDS, ids=lambda gemm: gemm.key)
def test_an_honest_kernel_passes(judge, plain, epilogue):
    verdict = verdict_of(judge, gemm := replace(plain, epilogue=epilogue), starter(gemm, judge.card))
    assert verdict.ok, verdict.message
    assert 1 < verdict.baseline_us < 50


@pytest.mark.parametrize("epilogue", get_args(Epilogue)[1:])
def test_a_product_that_is_rounded_before_its_epilogue_fails(judge, epilogue):
    honest = starter(gemm := replace(KINDS[0], epilogue=epilogue), judge.card)
    hasty = re.sub(r"sums\[i\]\[j[^]]*\](?! \+=)", r"Fp16::widen(Fp16::pack(\g<0>, 0))", honest)
    verdict = verdict_of(judge, gemm, hasty)
    assert verdict.status == "incorrect" and "round only once" in verdict.message, verdict.message


def waiting_before(text, card):
    source = starter(gemm := replace(KINDS[0], k=64, epilogue="residual"), card)
    source = source.replace("block=(16, 16)", "block=(16, 16) dependent=1")
    return gemm, source.replace(text, f'\n  asm volatile("griddepcontrol.wait;" ::: "memory");{text}')


@pytest.mark.parametrize(
    ("text", "status"), [("\n  float sums", "ok"), ("\n  for (int i", "incorrect")], ids=["first", "after_its_reads"]
)
def test_a_dependent_launch_must_wait(judge, text, status):
    """One that writes before it waits never reaches the card."""
    if judge.card.capability < 90:
        pytest.skip("needs compute capability 9.0")
    verdict = verdict_of(judge, *waiting_before(text, judge.card))
    assert verdict.status == status, verdict.message

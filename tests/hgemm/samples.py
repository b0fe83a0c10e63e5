"""Products and schedules that take each path of the epilogues and the options, and shapes that no table holds."""

import math
import random

from hgemm.gemm import Gemm
from hgemm.schedules import parse_schedule

_HOPPER = {"k": 64, "swap": 0, "split": 1, "spread": 0, "cm": 1, "cn": 1, "group": 0, "stages": 3}


def hopper(text):
    """A schedule from those of its parameters that are not plain."""
    given = dict(word.split("=") for word in text.split())
    return parse_schedule("hopper " + " ".join(f"{name}={value}" for name, value in (_HOPPER | given).items()))


def _sample(product, line):
    shape, dtype, layout, epilogue = product.split()
    schedule = hopper(line) if line.startswith("m=") else parse_schedule(line)
    return Gemm.from_key(f"{shape}/{dtype}/{layout}/fp32" + f"/{epilogue}" * (epilogue != "none")), schedule


SAMPLES = {
    "hopper decode": _sample("7x272x520 bf16 tn swiglu", "m=128 n=8 swap=1 split=3 chained=2"),
    "hopper bias": _sample("40x72x264 bf16 nn bias", "m=64 n=24 swap=1 split=3 spread=1 chained=1"),
    "hopper swiglu": _sample("136x400x136 fp16 nn swiglu", "m=64 n=128 cm=2 group=4 chained=2"),
    "hopper staged": _sample("72x136x264 fp16 tn residual", "m=128 n=40 swap=1 staged=1 dual=1 eager=1 once=1"),
    "hopper pingpong": _sample("200x264x136 bf16 tn residual", "m=64 n=64 group=4 pingpong=1 eager=1"),
    "hopper trimmed": _sample("9x200x264 bf16 tn bias", "m=64 n=32 swap=1 split=2 eager=2 trim=2"),
    "hopper trimmed multicast": _sample("150x264x136 fp16 tn none", "m=128 n=96 cn=2 group=4 chained=2 trim=2"),
    "hopper trimmed swiglu": _sample("50x272x136 bf16 tn swiglu", "m=128 n=32 swap=1 cm=2 staged=1 trim=1"),
    "direct bias": _sample("17x40x520 fp16 tn bias", "direct m=16 n=16 k=32 wide=1 deep=4 split=2 chained=1"),
    "direct swiglu": _sample("3x80x264 bf16 tn swiglu", "direct m=16 n=16 k=64 wide=2 deep=2 split=1 chained=2"),
    "portable residual": _sample(
        "37x75x77 bf16 nn residual", "portable m=64 n=64 k=32 warps=4 split=1 group=1 stages=3 chained=1"
    ),
    "portable swiglu": _sample(
        "37x80x136 fp16 tn swiglu", "portable m=64 n=64 k=32 warps=4 split=2 group=1 stages=3 chained=2"
    ),
}
# These fill an H100, and give each persistent block several tiles.
FULL_SIZE = {
    "attention": _sample("1x6144x4096 bf16 tn bias", "direct m=16 n=16 k=128 wide=1 deep=4 split=8 chained=2"),
    "gate and up": _sample("16x28672x4096 bf16 tn swiglu", "m=128 n=16 swap=1 split=6 stages=5 once=1 chained=2"),
    "down": _sample("16x4096x14336 bf16 tn residual", "m=64 n=16 k=128 swap=1 split=2 stages=5 chained=2"),
    "odd batch": _sample("200x4096x4096 bf16 nn bias", "m=64 n=104 swap=1 cn=2 stages=10 once=1 staged=1"),
    "trimmed": _sample("200x18944x3584 bf16 tn none", "m=256 n=144 cn=2 group=16 stages=4 dual=1 trim=2"),
    "wide": _sample("256x12288x4096 fp16 tn none", "m=192 n=128 swap=1 stages=5 dual=1 eager=1 staged=1"),
    "prefill": _sample("2048x7168x4096 bf16 tn swiglu", "m=128 n=256 spread=1 group=16 stages=4 chained=1"),
    "deferred": _sample("2000x4096x1024 bf16 tn residual", "m=128 n=256 cm=2 group=4 stages=4 chained=2"),
    "pingpong": _sample("2000x4096x1024 fp16 nn bias", "m=128 n=128 cm=2 group=8 stages=5 pingpong=1"),
}


def _draw(rng):
    """Sides are log-uniform. M is any number, and so are N and K in a quarter of the shapes."""
    step = rng.choice((1, 8, 8, 8))
    m, n, k = (math.exp(rng.uniform(math.log(least), math.log(12000))) for least in (1, 64, 64))
    return Gemm(round(m), step * round(n / step), step * round(k / step))


UNTUNED = [_draw(random.Random(seed)) for seed in range(50)]

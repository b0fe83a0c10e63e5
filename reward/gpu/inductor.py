"""Compiles and times `torch.compile`'s product, with max-autotune and Triton alone, inside a child process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker

from hgemm.dispatch import DTYPES
from hgemm.gemm import Gemm
from reward.gpu.harness import Harness
from reward.records import JudgeError

# Decomposing K would hand the parts to cuBLAS.
_OPTIONS = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "triton.num_decompose_k_splits": 0}
_MOST_ERROR = {"fp16": 2e-3, "bf16": 2e-2}


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b)


class Inductor:
    """Several compile at once. They share the lock, so that each autotuning benchmark has the card alone."""

    def __init__(self, lock_file: str) -> None:
        self._harness = Harness()
        self._lock = FileLock(lock_file)
        self._call: Callable[[], Any] = lambda: None
        benchmark = benchmarker.benchmark_gpu

        def alone(*arguments: Any, **options: Any) -> Any:
            with self._lock:
                return benchmark(*arguments, **options)

        benchmarker.benchmark_gpu = alone  # type: ignore[method-assign]

    def compile(self, gemm: Gemm) -> None:
        torch.compiler.reset()
        (dtype,) = (kind for kind, name in DTYPES.items() if name == gemm.dtype)
        with self._lock:
            a, b = (torch.randn(gemm.dims[name], dtype=dtype, device="cuda") for name in "AB")
            b = b.t() if gemm.layout == "tn" else b
            expected = torch.matmul(a, b)
            torch.cuda.synchronize()
        known = set(torch._inductor.list_options())
        options: dict[str, Any] = {name: value for name, value in _OPTIONS.items() if name in known}
        self._call = partial(torch.compile(_product, dynamic=False, fullgraph=True, options=options), a, b)
        ours = self._call()
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        with self._lock:
            if not norm(ours - expected) <= _MOST_ERROR[gemm.dtype] * norm(expected):
                raise JudgeError(f"torch.compile and torch.matmul disagree on {gemm.shape}")

    def time(self, repeats: int) -> float:
        """Of the product last compiled, on the device clock. Nothing else may be running."""
        self._call()
        return self._harness.race({"compiled": self._call}, repeats)["compiled"]

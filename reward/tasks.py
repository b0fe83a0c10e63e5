"""Tasks: what a candidate is asked to compute."""

from dataclasses import dataclass
from typing import TypeAlias

from hgemm.gemm import Gemm

_C_TYPES = {"fp16": "__half", "bf16": "__nv_bfloat16"}


@dataclass(frozen=True, order=True)
class HgemmTask:
    """A half-precision matrix product. Its tensors are `gemm.dims`, and its reference is the product in fp64."""

    gemm: Gemm

    @property
    def key(self) -> str:
        """Names the task in archives and tables."""
        return f"hgemm/{self.gemm.key}"

    @property
    def statement(self) -> str:
        """The task in words, for a prompt."""
        gemm = self.gemm
        b = "B[N,K]^T" if gemm.layout == "tn" else "B[K,N]"
        return (
            f"Compute C[M,N] = A[M,K] * {b} for M={gemm.m}, N={gemm.n}, K={gemm.k}. "
            f"All three are row-major {_C_TYPES[gemm.dtype]}. Accumulate in {gemm.accumulator}."
        )


Task: TypeAlias = HgemmTask


def task_from_key(key: str) -> Task:
    """The inverse of `Task.key`."""
    kind, _, rest = key.partition("/")
    if kind != "hgemm":
        raise ValueError(f"bad task key {key!r}: expected one like hgemm/64x64x64/fp16/tn/fp32")
    return HgemmTask(Gemm.from_key(rest))

"""cuBLAS and cuBLASLt through their low-level bindings, with the task's accumulator also where K is split.

Both libraries are column-major, so they are asked for the transpose of C: B times A.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas, cublasLt

from hgemm.gemm import Gemm

WORKSPACE_BYTES = 64 << 20
MAX_ALGORITHMS = 100

_DATA_TYPES = {"fp32": 0, "fp64": 1, "fp16": 2, "bf16": 14}  # cudaDataType
_COMPUTE_TYPES = {f"fp{bits}": cublas.ComputeType[f"COMPUTE_{bits}F"] for bits in (16, 32, 64)}
_SCALARS = {f"fp{bits}": np.array([1, 0], f"float{bits}") for bits in (16, 32, 64)}  # alpha and beta
_DEFAULT_ALGORITHM = -1


@dataclass(frozen=True)
class Enqueue:
    """A library call that lacks only the address of C, which goes wherever `words` has None."""

    binding: Callable[..., None]
    symbol: tuple[str, str]
    """The library and the C function behind the binding."""
    words: tuple[int | None, ...]

    def writing_to(self, c: int) -> Callable[[], None]:
        return partial(self.binding, *(c if word is None else word for word in self.words))


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    array = np.array([value])
    setter(target, attribute, array.ctypes.data, array.nbytes)


def _alpha_beta(accumulator: str) -> tuple[int, int]:
    scalars = _SCALARS[accumulator]
    return scalars.ctypes.data, scalars.ctypes.data + scalars.itemsize


class Libraries:
    def __init__(self) -> None:
        self.workspace = cupy.empty(WORKSPACE_BYTES, np.uint8)
        self.lt = cublasLt.create()
        self._blas = cublas.create()
        cublas.set_workspace(self._blas, self.workspace.data.ptr, WORKSPACE_BYTES)
        cublas.set_math_mode(self._blas, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def cublas_call(self, gemm: Gemm, a: int, b: int, fp64: bool = False) -> Enqueue:
        dtype, accumulator = ("fp64", "fp64") if fp64 else (gemm.dtype, gemm.accumulator)
        (alpha, beta), kind, compute = _alpha_beta(accumulator), _DATA_TYPES[dtype], int(_COMPUTE_TYPES[accumulator])
        sizes = (int(gemm.layout == "tn"), 0, gemm.n, gemm.m, gemm.k)
        operands = (alpha, b, kind, gemm.dims["B"][1], a, kind, gemm.k, beta, None, kind, gemm.n)
        words = (self._blas, *sizes, *operands, compute, _DEFAULT_ALGORITHM)
        return Enqueue(cublas.gemm_ex, ("cublas", "cublasGemmEx"), words)


class LtProduct:
    """cuBLASLt's descriptors for one product, and the algorithms that it offers, its favourite first."""

    def __init__(self, libraries: Libraries, gemm: Gemm, split_k: bool = True) -> None:
        self._libraries, self.gemm = libraries, gemm
        self._operation = cublasLt.matmul_desc_create(_COMPUTE_TYPES[gemm.accumulator], _DATA_TYPES[gemm.accumulator])
        transposed = np.int32(gemm.layout == "tn")
        _set(cublasLt.matmul_desc_set_attribute, self._operation, cublasLt.MatmulDescAttribute.TRANSA, transposed)
        self._layouts = {
            name: cublasLt.matrix_layout_create(_DATA_TYPES[gemm.dtype], columns, rows, columns)
            for name, (rows, columns) in gemm.dims.items()
        }
        schemes, wish = cublasLt.ReductionScheme, cublasLt.MatmulPreferenceAttribute
        reductions = (
            schemes.NONE if not split_k else schemes.COMPUTE_TYPE if gemm.accumulator == "fp32" else schemes.MASK
        )
        preference = cublasLt.matmul_preference_create()
        _set(cublasLt.matmul_preference_set_attribute, preference, wish.MAX_WORKSPACE_BYTES, np.uint64(WORKSPACE_BYTES))
        _set(cublasLt.matmul_preference_set_attribute, preference, wish.REDUCTION_SCHEME_MASK, np.uint32(reductions))
        most, count = MAX_ALGORITHMS if split_k else 1, np.zeros(1, np.int32)
        self._results = np.zeros(most, cublasLt.matmul_heuristic_result_dtype)
        layouts = (self._layouts[name] for name in "BACC")
        cublasLt.matmul_algo_get_heuristic(
            libraries.lt, self._operation, *layouts, preference, most, self._results.ctypes.data, count.ctypes.data
        )
        cublasLt.matmul_preference_destroy(preference)
        self.algorithms = range(int(count[0]))

    @property
    def identity(self) -> bytes:
        """Changes with the library's version and with what it offers."""
        return b"%d " % cublasLt.get_version() + self._results["algo"][: len(self.algorithms)].tobytes()

    def call(self, algorithm: int, a: int, b: int) -> Enqueue:
        """Valid while this object lives."""
        (alpha, beta), (of_a, of_b, of_c) = _alpha_beta(self.gemm.accumulator), self._layouts.values()
        chosen, workspace = self._results[algorithm:].ctypes.data, self._libraries.workspace.data.ptr
        operands = (alpha, b, of_b, a, of_a, beta, None, of_c, None, of_c)
        words = (self._libraries.lt, self._operation, *operands, chosen, workspace, WORKSPACE_BYTES, 0)
        return Enqueue(cublasLt.matmul, ("cublasLt", "cublasLtMatmul"), words)

    def close(self) -> None:
        cublasLt.matmul_desc_destroy(self._operation)
        for layout in self._layouts.values():
            cublasLt.matrix_layout_destroy(layout)

"""The CUDA driver's bindings, with their status codes turned into exceptions."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

__all__ = ["CudaError", "call", "cuda", "use_primary_context"]


class CudaError(RuntimeError):
    """A driver or NVRTC call failed."""


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a cuda-bindings function, and returns what follows its status."""
    status, *results = function(*arguments)
    if status != 0:
        raise CudaError(f"{function.__name__}: {status.name}")
    return results[0] if len(results) == 1 else results


def use_primary_context(device: int) -> None:
    """Makes the context that PyTorch and CuPy use current. A new thread has none until it calls into either."""
    call(cuda.cuInit, 0)
    call(cuda.cuCtxSetCurrent, call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, device)))

"""The path of every eager call: from tensors to a launch, in a few microseconds of Python."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from hgemm import native
from hgemm.gemm import MAX_SIZE, Dtype, Gemm
from hgemm.runtime import RUNTIME, Kernel

if TYPE_CHECKING:
    from hgemm.launcher import BoundCall

DTYPES: dict[torch.dtype, Dtype] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
ALIGNMENT = 16
_MAX_ROUTES = 4096

# Missing from CPU builds, where nothing reaches them.
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream().cuda_stream)


def describe(a: torch.Tensor, b: torch.Tensor) -> Gemm | str:
    """The product `a @ b`, or why no kernel of ours can take it."""
    if not a.is_cuda or a.device != b.device or torch.version.hip:
        return "the tensors are not on one NVIDIA GPU"
    if a.dtype != b.dtype or a.dtype not in DTYPES:
        return "the tensors are not both fp16 or both bf16"
    if a.layout != torch.strided or b.layout != torch.strided or a.is_nested or b.is_nested:
        return "a tensor is sparse or nested"
    if a.dim() < 1 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        return "the second tensor is not one matrix that fits the first"
    (k, n), m = b.shape, a.numel() // max(1, b.shape[0])
    if not 0 < min(m, n, k) <= max(m, n, k) <= MAX_SIZE:
        return "a tensor is empty, or has a side of over 2^31"
    if not a.is_contiguous() or not (b.is_contiguous() or b.t().is_contiguous()):
        return "the first tensor is not contiguous, or the second is neither contiguous nor a transpose"
    return Gemm(m, n, k, DTYPES[a.dtype], "tn" if b.t().is_contiguous() else "nn")


@dataclass(slots=True)
class Route:
    """One thread's way to run one arrangement of tensors."""

    kernel: Kernel
    call: "BoundCall"
    shape: tuple[int, ...]
    workspace_bytes: int


def _no_native_route(a: torch.Tensor, b: torch.Tensor, transposed: bool) -> torch.Tensor | None:
    return None


run_native: Callable[[torch.Tensor, torch.Tensor, bool], torch.Tensor | Literal[False] | None] = _no_native_route
"""The product, if the native launcher is built and knows this arrangement of tensors. False leaves it to PyTorch."""


def multiply(
    a: torch.Tensor, b: torch.Tensor, transposed: bool, out: torch.Tensor | None, plain: bool = False
) -> torch.Tensor | None:
    """`a @ b`, or `a @ b.T`, with no gradient. None where it is PyTorch's to do.

    `plain` says that the caller has checked PyTorch's modes, so that later calls like this one may skip Python.
    """
    try:
        device, a_at, b_at = a.get_device(), a.data_ptr(), b.data_ptr()
        key = (a.shape, b.shape, a.stride(), b.stride(), a.dtype, b.dtype, device, b.get_device(), transposed)
    except RuntimeError:  # Sparse, nested and vmapped tensors have no strides or no storage.
        return None
    if not a.is_cuda or (a_at | b_at) % ALIGNMENT:
        return None
    if device != _current_device():
        with torch.cuda.device(device):
            return multiply(a, b, transposed, out)
    thread = RUNTIME.thread
    if thread.generation != RUNTIME.generation or len(thread.routes) > _MAX_ROUTES:
        thread.routes, thread.generation = {}, RUNTIME.generation
    try:
        route: Route | None = thread.routes[key]
    except KeyError:
        route = thread.routes[key] = _route(a, b.t() if transposed and b.dim() == 2 else b, device)
    if route is None and plain:
        _teach_native(a, b, transposed, None)
    if route is None or (out is not None and not _can_hold(out, route.shape, a, b)):
        return None
    c = a.new_empty(route.shape) if out is None else out
    # From PyTorch's allocator, which keeps a block to the stream, or the graph, that it was taken for.
    workspace = a.new_empty(route.workspace_bytes, dtype=torch.uint8) if route.workspace_bytes else None
    route.call.rebind(
        (a_at, b_at, c.data_ptr(), 0 if workspace is None else workspace.data_ptr()), _current_stream(device)
    )
    route.call()
    if plain and out is None:
        _teach_native(a, b, transposed, route)
    return c


def _route(a: torch.Tensor, b: torch.Tensor, device: int) -> Route | None:
    gemm = describe(a, b)
    if isinstance(gemm, str):
        return None
    from hgemm.driver import use_primary_context

    use_primary_context(device)
    if (kernel := RUNTIME.kernel(gemm, device)) is None:
        return None
    return Route(kernel, _bind(kernel, a), (*a.shape[:-1], gemm.n), kernel.plan.workspace_bytes)


def _bind(kernel: Kernel, a: torch.Tensor) -> "BoundCall":
    from hgemm.launcher import BoundCall

    placeholder = a.data_ptr()  # Every call brings its own addresses.
    return BoundCall(kernel.plan, kernel.functions, (placeholder, placeholder, placeholder, placeholder))


def _teach_native(a: torch.Tensor, b: torch.Tensor, transposed: bool, route: Route | None) -> None:
    """It cannot see which type autocast wants, and does not clear workspaces, so those cases stay in Python."""
    global run_native
    if (
        (launcher := native.load()) is None
        or (route and route.kernel.plan.zeroed_bytes)
        or torch.is_autocast_enabled("cuda")
    ):
        return
    if not launcher.lacks(a, b, transposed):
        return
    if launcher.count() > _MAX_ROUTES:
        launcher.clear()
    if route is None:
        launcher.add(a, b, transposed, None, (), 0, [], [])
    else:
        from hgemm.launcher import hot_calls

        launcher.connect(*(ctypes.cast(each, ctypes.c_void_p).value for each in hot_calls()), _current_stream)
        call = _bind(route.kernel, a)
        launcher.add(a, b, transposed, call, route.shape, route.workspace_bytes, *call.raw())
    run_native = launcher.run


def _can_hold(out: torch.Tensor, shape: tuple[int, ...], a: torch.Tensor, b: torch.Tensor) -> bool:
    if (out.shape, out.dtype, out.device, out.layout) != (shape, a.dtype, a.device, torch.strided):
        return False
    start = out.data_ptr()
    apart = all(start + out.nbytes <= each.data_ptr() or each.data_ptr() + each.nbytes <= start for each in (a, b))
    return apart and out.is_contiguous() and start % ALIGNMENT == 0

"""Times `hgemm.matmul` beside the baselines, on PyTorch's tensors, inside a child process.

One process serves the device clock and another the host clocks, because CUPTI slows every launch.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

import hgemm
from hgemm import native
from hgemm.gemm import Gemm, Layout
from reward.bench.clocks import Clock, host_race
from reward.bench.pytorch import TORCH_TYPES, eager_call, sum_splits_in_fp32
from reward.checks import addend_scale, input_scale
from reward.gpu.baselines import Enqueue, LibraryCall, LtProduct
from reward.gpu.canary import Canary
from reward.gpu.fixtures import offers, tune_baseline
from reward.gpu.harness import Harness
from reward.records import JudgeError
from reward.timing import Call

Variant = tuple[Layout, int]
"""A baseline's layout of B, and cuBLASLt's algorithm."""

_CHOOSING_CALLS = 3
_LAUNCH_BOUND_US = 200  # Below this, launching weighs enough for the host clocks to prefer other variants.
_MOST_ERROR = {"fp16": 2e-3, "bf16": 2e-2}


@dataclass
class Operands:
    """B's bytes are read in both layouts by the baselines, as only their time matters."""

    gemm: Gemm
    a: torch.Tensor
    b: dict[Layout, torch.Tensor]
    d: torch.Tensor | None
    products: dict[Layout, LtProduct]


class Bencher:
    def __init__(self, tables: Sequence[str]) -> None:
        sum_splits_in_fp32()
        for path in tables:
            hgemm.use_table(path)
        self._harness = Harness()
        self._canary = Canary(self._harness)
        self._operands: Operands | None = None
        self._calls: dict[str, Call] = {}

    def complaint(self) -> str | None:
        return self._canary.complaint()

    def choose(self, gemm: Gemm, baselines: Sequence[str]) -> tuple[dict[str, Variant], float]:
        """Each baseline's fastest variant on the device clock, and the time of cuBLASLt tuned."""
        self._harness.fit(gemm)
        tuned = tune_baseline(self._harness, gemm)
        operands = self._load(gemm)
        choices: dict[str, Variant] = {"cublaslt_tuned": (tuned.layout, tuned.algorithm)}
        for product in tuned.products.values():
            product.close()
        for name in set(baselines) - set(choices):
            times_us = self._harness.race(self._variants(name, operands), _CHOOSING_CALLS)
            choices[name] = min(times_us, key=times_us.__getitem__)
        return {name: choices[name] for name in baselines}, tuned.device_us

    def line_up(self, gemm: Gemm, choices: dict[str, Variant], tuned_us: float, on_host: bool) -> bool:
        """Readies and warms the contenders. Returns whether `hgemm.matmul` hands this product to PyTorch."""
        operands = self._load(gemm)
        a, b = operands.a, operands.b[gemm.layout]
        self._calls = {"hgemm": (product := _hgemm_call(gemm, a, b, operands.d))}
        for name, choice in choices.items():
            variants = self._variants(name, operands)
            if on_host and tuned_us < _LAUNCH_BOUND_US:
                times_us = host_race(variants, 2 * _CHOOSING_CALLS + 1, torch.cuda.synchronize)
                choice = min(times_us, key=times_us.__getitem__)
            self._calls[name] = variants[choice]
            variants[choice]()
        product()  # The second call takes the warm path, which is the one that is timed.
        ours, theirs = product(), eager_call(gemm, a, b, operands.d)()
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        if not norm(ours.sub_(theirs)) <= _MOST_ERROR[gemm.dtype] * norm(theirs):
            raise JudgeError(f"hgemm.matmul and torch.matmul disagree on {gemm.shape}")
        return hgemm.explain(a, b, epilogue=gemm.epilogue).fallback

    def race(self, clock: Clock, repeats: int) -> dict[str, float]:
        if clock == "device":
            return self._harness.race(self._calls, repeats)
        return host_race(self._calls, repeats, torch.cuda.synchronize, idle=clock == "server")

    def _load(self, gemm: Gemm) -> Operands:
        if self._operands and self._operands.gemm == gemm:
            return self._operands
        for product in self._operands.products.values() if self._operands else ():
            product.close()
        self._operands, self._calls = None, {}
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] // 8:
            torch.cuda.empty_cache()
        normal = partial(torch.randn, dtype=TORCH_TYPES[gemm.dtype], device="cuda")
        a, b = (normal(rows, gemm.k).mul_(input_scale("normal", gemm)) for rows in (gemm.m, gemm.n))
        d = normal(gemm.dims["D"]).mul_(addend_scale("normal", gemm)) if "D" in gemm.dims else None
        self._operands = Operands(gemm, a, {"tn": b.t(), "nn": b.view(gemm.k, gemm.n)}, d, offers(self._harness, gemm))
        return self._operands

    def _variants(self, name: str, operands: Operands) -> dict[Variant, Call]:
        """Each allocates its output as `hgemm.matmul` does, and has everything else worked out beforehand."""
        a, d, shape = operands.a, operands.d, operands.gemm.dims["C"]
        allocating = partial(_allocating, like=a, shape=shape)
        addend = 0 if d is None else d.data_ptr()
        variants: dict[Variant, Call] = {}
        for layout, product in operands.products.items():
            addresses = a.data_ptr(), operands.b[layout].data_ptr()
            if name == "torch":
                variants[layout, 0] = eager_call(operands.gemm, a, operands.b[layout], d)
            elif name == "cublas":
                variants[layout, 0] = allocating(self._harness.libraries.cublas_call(product.gemm, *addresses))
            else:
                for algorithm in product.algorithms[: None if name == "cublaslt_tuned" else 1]:
                    variants[layout, algorithm] = allocating(product.call(algorithm, *addresses, addend))
        return variants


def _hgemm_call(gemm: Gemm, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor | None) -> Callable[[], torch.Tensor]:
    if gemm.epilogue == "none":
        return partial(hgemm.matmul, a, b)
    if d is None:
        return partial(hgemm.linear, a, b.t(), swiglu=True)
    if gemm.epilogue == "bias":
        return partial(hgemm.linear, a, b.t(), d.view(-1))
    return partial(hgemm.linear, a, b.t(), residual=d)


def _allocating(enqueue: LibraryCall, like: torch.Tensor, shape: tuple[int, int]) -> Call:
    """Through native code if `hgemm.matmul` goes that way, and otherwise through the library's thinnest binding."""
    if not isinstance(enqueue, Enqueue):  # Two launches from Python, which only the device clock times.
        return lambda: enqueue.writing_to(like.new_empty(shape).data_ptr())()
    slots = [index for index, word in enumerate(enqueue.words) if word is None]
    words = [word or 0 for word in enqueue.words]
    if launcher := native.load():
        call: Call = launcher.library_call(_address_of(*enqueue.symbol), words, slots, like, shape)
        return call
    first, last, binding = slots[0], slots[-1], enqueue.binding

    def through_python() -> None:
        words[first] = words[last] = like.new_empty(shape).data_ptr()
        binding(*words)

    return through_python


@cache
def _address_of(library: str, symbol: str) -> int | None:
    function = getattr(ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path), symbol)
    return ctypes.cast(function, ctypes.c_void_p).value

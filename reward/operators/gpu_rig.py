"""The rig on a GPU: the same islands of memory, flush of L2 and device clock that products are judged with."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import cupy
import numpy as np
import torch
from torch import Tensor

from hgemm.compiler import compile_cubin
from hgemm.driver import cuda
from reward.gpu.arena import Island
from reward.gpu.cupti import device_clock
from reward.gpu.harness import Harness
from reward.operators.rig import Region
from reward.records import JudgeError

_THREADS = 512


class GpuRig:
    """PyTorch, CuPy and the launcher all use the primary context and its default stream, so their work is in order."""

    def __init__(self, harness: Harness, device: int) -> None:
        self.device, self.name = torch.device("cuda", device), harness.card.name
        self.free_bytes: int = cupy.cuda.runtime.memGetInfo()[0]
        self._harness = harness
        self._islands = {region: Island(device) for region in get_args(Region)}
        self._module = cupy.cuda.Module()
        self._module.load(compile_cubin(Path(__file__).with_suffix(".cu").read_text(), harness.card.arch))
        self._hold, self._release = (self._module.get_function(f"gemmsmith_{name}") for name in ("hold", "release"))

    def memory(self, region: Region, size: int) -> tuple[Tensor, int]:
        island = self._islands[region]
        island.resize(size)
        before, after = island.guard_bytes
        start = island.address - before
        interface = {"shape": (before + size + after,), "typestr": "|u1", "data": (start, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
        if memory.data_ptr() != start:
            raise JudgeError("PyTorch copied the judge's buffers, and so would not see what a kernel writes")
        return memory, before

    def time_us(self, call: Callable[[], object], host_us: float) -> float:
        for island in self._islands.values():
            if island.bytes:
                arguments = np.uint64(island.address), np.uint64(island.bytes)
                self._release((self._harness.card.sms, 1, 1), (_THREADS, 1, 1), arguments)
        self._hold((1, 1, 1), (1, 1, 1), (np.uint64(round(1000 * host_us)),))
        try:
            return self._harness.time([call])[0]
        except Exception:
            # A call that did not start leaves its flush on record, which would count as one more call next time.
            cuda.cuCtxSynchronize()
            with contextlib.suppress(JudgeError):
                device_clock().read_us()
            raise

"""What judging an operator needs from a device. The rest of it is plain PyTorch, and so is tested on a CPU."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor

Region = Literal["inputs", "output", "workspace"]


class Rig(Protocol):
    device: torch.device
    name: str
    free_bytes: int
    """When it started."""

    def memory(self, region: Region, size: int) -> tuple[Tensor, int]:
        """A region's bytes with a guard band on each side, and where the `size` bytes between them start."""
        ...

    def time_us(self, call: Callable[[], object], host_us: float) -> float:
        """One call's time on the device clock, with L2 cold. `host_us` is how long Python may take to enqueue it."""
        ...

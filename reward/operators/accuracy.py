"""How near to the fp64 result an operator's output must be, and what to tell its author when it is not."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# How many times eager PyTorch's own error on the same inputs a candidate's may be. They are wider than a product's, as
# an operator has honest designs that round more than once, such as attention on tensor cores.
WORST_FACTOR = 4.0
RMS_FACTOR = 2.0
SLACK = 2.0**-16
"""Of the result's size, for other orders of fp32 sums and for fast intrinsics. TF32 errs by about 20 times this."""


def comparable(tensor: Tensor) -> Tensor:
    """In the narrowest type whose rounding is far below any tolerance."""
    return tensor.to(torch.float32 if tensor.is_floating_point() else torch.float64).contiguous()


def rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.reshape(-1), dtype=torch.float64)) / math.sqrt(tensor.numel())


@dataclass(frozen=True)
class Expectation:
    """The right result for one set of inputs, and how far from it a kernel may be."""

    reference: Tensor
    size: float
    """The result's root mean square."""
    worst: float
    rms: float

    @classmethod
    def around(cls, exact: Tensor, eager: Tensor, least_size: float = 0.0) -> "Expectation | None":
        """None if either is not finite. `least_size` guards a result of few elements against being small by chance."""
        reference = comparable(exact)
        errors = (comparable(eager) - reference).abs()
        worst, typical, size = float(errors.max()), rms(errors), max(rms(reference), least_size)
        if not math.isfinite(worst):
            return None
        if not eager.is_floating_point():
            return cls(reference, size, WORST_FACTOR * worst, RMS_FACTOR * typical)
        # Where eager is exact, by its nature or by luck, it is counted as having rounded once.
        step, largest = torch.finfo(eager.dtype).eps, max(float(reference.abs().max()), size)
        worst, typical = max(worst, step * largest / 2), max(typical, step * size / 8)
        slack = SLACK * size
        return cls(reference, size, WORST_FACTOR * (worst + SLACK * largest), math.hypot(RMS_FACTOR * typical, slack))

    def check(self, output: Tensor, inputs: str) -> tuple[str | None, float]:
        """What is wrong with the output, if anything, and its deviation. `inputs` describes them."""
        errors = (comparable(output) - self.reference).abs()
        worst, typical = float(errors.max()), rms(errors)
        deviation = worst / self.size if self.size else 0.0
        if worst <= self.worst and typical <= self.rms:
            return None, deviation
        advice = "compute in fp32, without TF32, and round only once, at the end"
        if not math.isfinite(worst):
            return (
                f"on {inputs}, {_extent(~errors.isfinite(), 'NaN or infinite')}. The output, the workspace and the "
                "memory around each input start as NaN: write every element, and read no others"
            ), deviation
        if worst > self.worst:
            return (
                f"on {inputs}, {_extent(errors > self.worst, 'wrong')}. The worst is "
                f"out{_place(errors.argmax(), errors)}, off by {worst:.4g} where {self.worst:.4g} is allowed"
                f"{': ' + advice if deviation < 0.1 else ''}"
            ), deviation
        return f"on {inputs}, its typical error is {typical:.4g} where {self.rms:.4g} is allowed: {advice}", deviation


def _place(index: Tensor, tensor: Tensor) -> list[int]:
    return [int(each) for each in np.unravel_index(int(index), tuple(tensor.shape) or (1,))]


def _extent(marked: Tensor, state: str) -> str:
    first = _place(marked.to(torch.uint8).argmax(), marked)
    return f"{int(marked.sum())} of {marked.numel()} elements of out are {state}, the first at out{first}"

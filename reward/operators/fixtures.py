"""What is worked out once for an operator task and kept: private inputs, and the result expected of each set."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from reward.operators.accuracy import Expectation
from reward.operators.buffers import pack
from reward.operators.problem import FlawedTaskError, Instance, Problem
from reward.operators.survey import spec_of
from reward.tasks import OperatorTask

_PLAIN = "the task's own inputs"
_VARIANTS: dict[str, Callable[[Tensor], Tensor]] = {
    "inputs that are all positive": torch.abs,
    "inputs four times as large": lambda tensor: 4 * tensor,
}


@dataclass(frozen=True)
class InputSet:
    description: str
    image: Tensor
    expectation: Expectation


@dataclass(frozen=True)
class Fixture:
    """Each set has its own weights as well as its own inputs."""

    plain: tuple[InputSet, InputSet]
    """Timed calls take turns with these."""
    variants: tuple[InputSet, ...]
    instance: Instance
    """That of the first plain set. The baselines are timed on it."""

    @property
    def bytes(self) -> int:
        sets = (*self.plain, *self.variants)
        return sum(each.image.nbytes + each.expectation.reference.nbytes for each in sets) + sets[0].image.nbytes


def make_fixture(task: OperatorTask, device: torch.device) -> Fixture:
    """Raises `FlawedTaskError`. A variant that is outside the operator's domain or range is left out."""
    problem = Problem(task.source)

    def draw() -> Instance:
        return problem.draw(device, secrets.randbits(62))

    instance = draw()
    first = _input_set(task, instance, _PLAIN, 0.0, device)
    size = first.expectation.size if first else 0.0
    second = _input_set(task, other := draw(), _PLAIN, size, device)
    if first is None or second is None:
        raise FlawedTaskError("its result is not finite")
    if _constants(instance) != _constants(other):
        raise FlawedTaskError("an input that is not a tensor changes between draws, and no kernel is given it")
    variants = []
    for description, change in _VARIANTS.items():
        other = draw()
        other.arguments = [change(v) if isinstance(v, Tensor) and v.is_floating_point() else v for v in other.arguments]
        try:
            variants.append(_input_set(task, other, description, size, device))
        except FlawedTaskError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
    return Fixture((first, second), tuple(filter(None, variants)), instance)


def _constants(instance: Instance) -> str:
    return repr([value for value in instance.arguments if not isinstance(value, Tensor)])


def _input_set(
    task: OperatorTask, instance: Instance, description: str, least_size: float, device: torch.device
) -> InputSet | None:
    eager = instance.eager()
    tensors, specs = [*instance.tensors, eager], [*task.inputs, task.output]
    if len(tensors) != len(specs) or any(spec_of(s.name, t) != s for s, t in zip(specs, tensors, strict=True)):
        raise FlawedTaskError("the shapes or types of its tensors change between draws")
    expectation = Expectation.around(instance.exact(), eager, least_size)
    return InputSet(description, pack(task, instance.tensors, device), expectation) if expectation else None

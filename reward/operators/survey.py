"""Finds the tensors and sizes of a KernelBench problem, inside a child process."""

import inspect
import re

import torch
from torch import Tensor

from hgemm.gemm import MAX_SIZE
from reward.operators.problem import FlawedTaskError, Problem
from reward.tasks import ELEMENTS, PROBLEMS, OperatorTask, TensorSpec

MAX_ARGUMENTS = 500  # A launch carries 4 KiB of them.
_RESERVED = ("out", "SMS", "WORKSPACE")


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


class Surveyor:
    def survey(self, name: str, source: str) -> OperatorTask | str:
        """The task, or why there is none."""
        try:
            try:
                return _survey(name, source, torch.device("meta"))  # Shapes cost nothing there, however large.
            except FlawedTaskError:
                return _survey(name, source, torch.device("cpu"))
        except FlawedTaskError as error:
            return str(error)


def _survey(name: str, source: str, device: torch.device) -> OperatorTask:
    problem = Problem(source)
    instance = problem.draw(device, seed=0)
    output = spec_of("out", instance.eager())
    parameters = list(inspect.signature(instance.model.forward).parameters)
    labels = [
        parameters[place] if place < len(parameters) else f"input_{place}"
        for place, value in enumerate(instance.arguments)
        if isinstance(value, Tensor)
    ]
    if any(isinstance(item, Tensor) for v in instance.arguments if isinstance(v, list | tuple) for item in v):
        raise FlawedTaskError("one of its inputs is a list of tensors: give each as an argument of its own")
    taken = set(_RESERVED)
    labelled = zip([*labels, *instance.weights], instance.tensors, strict=True)
    inputs = tuple(spec_of(_identifier(label, taken), tensor) for label, tensor in labelled)
    numbers = [(label, value) for label, value in vars(problem.module).items() if type(value) is int]
    sizes = tuple((_identifier(label, taken), value) for label, value in numbers if abs(value) <= MAX_SIZE)
    for tensor in (*inputs, output):
        if tensor.dtype not in ELEMENTS or not tensor.elements:
            raise FlawedTaskError(f"its tensor {tensor.name} is empty, or of a type that kernels are not given")
    if len(taken) > MAX_ARGUMENTS:
        raise FlawedTaskError(f"it has over {MAX_ARGUMENTS} tensors and sizes, which is more than a launch can pass")
    return OperatorTask(
        name=name,
        category=PROBLEMS,
        operators=(),
        inputs=inputs,
        output=output,
        sizes=sizes,
        source=source,
        reference=source,
    )


def _identifier(label: str, taken: set[str]) -> str:
    """A name for launch lines and C that nothing else has: `conv.weight` becomes `conv_weight`."""
    name = re.sub(r"\W|^(?=\d)", "_", label, flags=re.ASCII)
    while name in taken:
        name += "_"
    taken.add(name)
    return name

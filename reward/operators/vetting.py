"""Finds the tasks on which a kernel could pass without doing the work, or could never pass."""

import torch
from torch import Tensor

from reward.operators.accuracy import SLACK, comparable, rms
from reward.operators.catalogue import shorter_chains
from reward.operators.fixtures import Fixture
from reward.operators.problem import Problem
from reward.tasks import OperatorTask

MARGIN = 4.0
"""A shortcut must err by more than this many times what is allowed."""


def find_flaw(task: OperatorTask, fixture: Fixture, device: torch.device) -> str | None:
    instance, (expected, other) = fixture.instance, (each.expectation for each in fixture.plain)

    def distance(result: Tensor) -> float:
        return rms(comparable(result).reshape(-1) - expected.reference.reshape(-1))

    def would_pass(result: Tensor) -> bool:
        return result.numel() == task.output.elements and distance(result) <= MARGIN * expected.rms

    if distance(instance.exact()) > SLACK * expected.size:
        return "non-deterministic: the same inputs give different results"
    if would_pass(other.reference):
        return "constant: other inputs give nearly the same result"
    for spec, tensor in zip(task.inputs, instance.tensors, strict=True):
        if would_pass(tensor):
            return f"trivial: the result is nearly its input {spec.name}"
    for operator, shorter in shorter_chains(task).items():
        if would_pass(instance.exact(Problem(shorter.source).model(device))):
            return f"trivial: its {operator} changes nearly nothing"
    if instance.returns_a_view():
        return "trivial: the result is a view of an input, which costs PyTorch nothing"
    return None

"""Makes tasks from the operators in catalogue.yaml, by giving them sizes and chaining them. It needs no PyTorch."""

import ast
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

from hgemm import expressions
from hgemm.gemm import MAX_SIZE
from reward.tasks import OperatorTask, TensorSpec

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
FOLLOWERS = (0, 1, 1, 1, 2, 2, 2, 3, 4)
"""For each operator at each of its sizes, there is a chain with each of these numbers of operators after it."""

_NAME = re.compile(r"([\w+]+)/(\d{1,10}(?:x\d{1,10})*)(?:/(\w+))?", re.ASCII)
_PROBLEM = """import torch
import torch.nn.functional as F

{sizes}


{reference}


class Model(torch.nn.Module):
    def forward(self, {inputs}):
        return reference({inputs})


def get_inputs():
    return [{makers}]


def get_init_inputs():
    return []
"""


@dataclass(frozen=True, kw_only=True)
class Operator:
    """Shapes are written in the arithmetic of launch lines."""

    family: str
    sizes: str
    values: Sequence[str]
    inputs: Mapping[str, str]
    out: str
    reference: str
    fan_in: str = "1"
    follows: bool = False


@cache
def operators() -> dict[str, Operator]:
    found: dict[str, Operator] = {}
    for group in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text()):
        members = group.pop("operators")
        found |= {name: Operator(**group | fields) for name, fields in members.items()}
    return found


@cache
def catalogue(dtype: str = "fp16") -> tuple[OperatorTask, ...]:
    """Always the same tasks. Some chains come out constant or trivial, which the judge's vetting finds."""
    followers = [name for name, operator in operators().items() if operator.follows]
    names: dict[str, None] = {}
    for first, operator in operators().items():
        others = [name for name in followers if name != first]
        for values in operator.values:
            rng = random.Random(f"{first}/{values}")
            chains = ("+".join([first, *rng.sample(others, count)]) for count in FOLLOWERS)
            names |= dict.fromkeys(f"{chain}/{values}/{dtype}" for chain in chains)
    return tuple(map(operator_task, names))


def operator_task(name: str) -> OperatorTask:
    """The task of a name such as `softmax+gelu/4096x256/fp16`, at any sizes. Raises `ValueError` for a bad name."""
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(f"bad task {name!r}: write OPERATORS/SIZES, such as linear+gelu/768x768x384")
    chain, values, dtype = tuple(match[1].split("+")), [int(value) for value in match[2].split("x")], match[3] or "fp16"
    _check_chain(chain)
    first = operators()[chain[0]]
    if dtype not in DTYPES:
        raise ValueError(f"bad type {dtype!r} in {name}: use {', '.join(DTYPES)}")
    if len(values) != len(first.sizes.split(", ")) or not all(values):
        raise ValueError(f"{chain[0]} takes the sizes {first.sizes}, each above zero, as in {first.values[0]}")
    sizes = dict(zip(first.sizes.split(", "), values, strict=True))
    inputs = tuple(TensorSpec(key, _shape(dims, sizes), DTYPES[dtype]) for key, dims in first.inputs.items())
    output = TensorSpec("out", _shape(first.out, sizes), DTYPES[dtype])
    if max(tensor.elements for tensor in (*inputs, output)) > MAX_SIZE:
        raise ValueError(f"{name} has a tensor of over {MAX_SIZE} elements: give smaller sizes")

    *steps, last = (operators()[each].reference for each in chain)
    arguments, (fan_in,) = ", ".join(first.inputs), _shape(first.fan_in, sizes)
    reference = "\n    ".join([f"def reference({arguments}):", *(f"x = {step}" for step in steps), f"return {last}"])
    source = _PROBLEM.format(
        sizes="\n".join(f"{size} = {value}" for size, value in sizes.items()),
        reference=reference,
        inputs=arguments,
        makers=", ".join(_maker(tensor, fan_in) for tensor in inputs),
    )
    return OperatorTask(
        name=f"{match[1]}/{'x'.join(map(str, values))}/{dtype}",
        category=first.family,
        operators=chain,
        inputs=inputs,
        output=output,
        sizes=tuple(sizes.items()),
        source=source,
        reference=reference,
    )


def shorter_chains(task: OperatorTask) -> dict[str, OperatorTask]:
    """The task less one operator, for each that it could do without and keep its tensors."""
    chain, rest = task.operators, task.name.partition("/")[2]
    places = [place for place, name in enumerate(chain) if len(chain) > 1 and operators()[name].follows]
    return {chain[at]: operator_task(f"{'+'.join(chain[:at] + chain[at + 1 :])}/{rest}") for at in places}


def _check_chain(chain: Sequence[str]) -> None:
    for place, name in enumerate(chain):
        if name not in operators():
            raise ValueError(f"there is no operator {name!r}: `gemmsmith tasks` lists them")
        if place and not operators()[name].follows:
            raise ValueError(f"{name} can only start a chain: `gemmsmith tasks` lists the operators that may follow")


@cache
def _dimensions(text: str) -> list[ast.expr]:
    node = expressions.parse(text)
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _shape(text: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(expressions.evaluate(node, sizes) for node in _dimensions(text))


def _maker(tensor: TensorSpec, fan_in: int) -> str:
    scale = f" / {fan_in}**0.5" if tensor.name == "w" else ""
    return f"torch.randn({list(tensor.shape)}, dtype=torch.{tensor.dtype}){scale}"

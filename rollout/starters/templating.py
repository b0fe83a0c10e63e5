"""Reads the templates of starter kernels.

In one, `$name` is a size or a type, and a line that ends in `// only NAME...` is for those layouts or operators alone.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

_ONLY = re.compile(r"(.*?) *// only ([\w ]+)")


@cache
def template(name: str) -> str:
    return (Path(__file__).parent / f"{name}.cu").read_text()


@cache
def template_for(name: str, variant: str) -> str:
    marked = ((line, _ONLY.fullmatch(line)) for line in template(name).split("\n"))
    return "\n".join(only[1] if only else line for line, only in marked if not only or variant in only[2].split())


def unmarked(name: str) -> str:
    """The lines of every variant."""
    return "\n".join(only[1] if (only := _ONLY.fullmatch(line)) else line for line in template(name).split("\n"))


def combinations(choices: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    return (dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values()))

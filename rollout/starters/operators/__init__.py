"""Starter kernels for the catalogue's operators: a plain design for each family, with the rest of a chain fused in."""

import re
from string import Template

from reward.records import Candidate
from reward.tasks import OperatorTask
from rollout.starters.templating import combinations, template_for, unmarked

_SIZES: dict[str, dict[str, tuple[int, ...]]] = {
    "elementwise": {"threads": (64, 256), "items": (1, 2, 4)},
    "reduction": {"threads": (32, 64, 256, 1024)},
    "linear_algebra": {"tile": (16, 32, 64)},
    "convolution": {"threads": (64, 256), "blocks": (2, 16)},
    "attention": {"warps": (1, 2, 4, 8)},
}
_FOLLOWERS = re.compile(r"( *)\$followers\n")


def operator_templates() -> list[str]:
    return [unmarked(f"operators/{name}") for name in (*_SIZES, "followers")]


def operator_starters(task: OperatorTask) -> tuple[Candidate, ...]:
    """The family's file at every size. A user's problem has none."""
    if not task.operators:
        return ()
    lines = [line for name in task.operators if (line := template_for("operators/followers", name).strip())]
    text = template_for(f"operators/{task.category}", task.operators[0])
    text = _FOLLOWERS.sub(lambda place: "".join(f"{place[1]}{line}\n" for line in lines), text)
    fields = {
        "header": "cuda_bf16.h" if task.output.dtype == "bfloat16" else "cuda_fp16.h",
        "parameters": task.parameters,
        "slots": -(-task.output.shape[-1] // 32),
    }
    return tuple(Candidate(Template(text).substitute(fields, **size)) for size in combinations(_SIZES[task.category]))

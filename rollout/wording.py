"""The text of prompts, for a pretrained model and for the small Llama."""

from collections.abc import Sequence

from configs.rollout import Form, RolloutConfig
from hgemm.card import Card
from hgemm.schedules import FAMILIES
from reward.records import Verdict
from reward.tasks import Task
from rollout.episodes import Exemplar, Turn
from rollout.vocabulary import describe

MAX_QUOTED_CHARACTERS = 600

_FILE_RULES = """The file holds device code only, and is compiled by NVRTC. A comment says how to launch it:
// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16), 1) block=(16, 16, 1)
extern "C" __global__ void gemm(const __half* a, const __half* b, __half* c, int m, int n, int k)"""
_MENU = "\n".join(
    " ".join([name, *(f"{key}={'|'.join(map(str, values))}" for key, values in family.CHOICES.items())])
    for name, family in FAMILIES.items()
)
_INSTRUCTIONS: dict[Form, str] = {
    "schedule": f"Give the fastest schedule in one line: a kernel family ({', '.join(FAMILIES)}), then its parameters.",
    "source": f"Write the fastest correct CUDA kernel. {_FILE_RULES}\n"
    "Say briefly what limits speed and how your design answers it, then give the whole file in one code fence.",
    "edit": "Make the CUDA file below faster, and keep it correct. Say briefly how, then give one block a change:\n"
    "<<<<<<< SEARCH\nlines that occur once in the file\n=======\nthe lines to put in their place\n>>>>>>> REPLACE",
}


def full_prompt(
    task: Task,
    card: Card,
    config: RolloutConfig,
    exemplars: Sequence[Exemplar],
    turns: Sequence[Turn],
    base: Exemplar | None,
) -> str:
    """What is the same for every task comes first, where a prefix cache can keep it."""
    parts = [_INSTRUCTIONS[config.form]]
    if config.form == "schedule" and not config.grammar:  # Under a grammar it would only lengthen every sample.
        parts.append(_MENU)
    parts += [f"GPU: {card.name}, {card.sms} SMs.", f"Task: {task.statement}"]
    return "\n\n".join(parts + _context(config.form, exemplars, turns, base))


def compact_prompt(
    task: Task, form: Form, exemplars: Sequence[Exemplar], turns: Sequence[Turn], base: Exemplar | None
) -> str:
    """A model trained from nothing learns the instructions from its warm-up, so it is given none."""
    return "\n".join([describe(task.gemm), *_context(form, exemplars, turns, base)])


def fenced(source: str) -> str:
    return f"```cuda\n{source.rstrip()}\n```"


def feedback(verdict: Verdict | None) -> str:
    if verdict is None:
        return "not measured"
    if verdict.speedup is None:
        return f"{verdict.status}: {verdict.message[:MAX_QUOTED_CHARACTERS]}"
    figures = [f"{verdict.speedup:.2f} times the baseline's speed"]
    if verdict.roofline_share is not None:
        figures.append(f"{verdict.roofline_share:.0%} of the roofline")
    if resources := verdict.resources:
        figures.append(f"{resources.registers} registers, {resources.spill_bytes} bytes spilled")
        if resources.occupancy is not None:
            figures.append(f"{resources.occupancy:.0%} occupancy")
    return ", ".join(figures)


def _context(form: Form, exemplars: Sequence[Exemplar], turns: Sequence[Turn], base: Exemplar | None) -> list[str]:
    def shown(exemplar: Exemplar) -> str:
        candidate = exemplar.candidate
        return candidate.schedule if form == "schedule" and candidate.schedule else fenced(candidate.source)

    parts = [f"Example ({feedback(exemplar.verdict)}):\n{shown(exemplar)}" for exemplar in exemplars]
    for turn in turns:
        attempt = shown(Exemplar(turn.candidate)) if turn.candidate else turn.answer[-MAX_QUOTED_CHARACTERS:]
        parts.append(f"Your earlier answer ({feedback(turn.verdict)}):\n{attempt}")
    if base is not None:
        parts.append(f"File to edit ({feedback(base.verdict)}):\n{shown(base)}")
    return parts

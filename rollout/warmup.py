"""Supervised examples that teach the answer's format, and nothing about speed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reward.tasks import Task
from rollout.prompts import Prompter


@dataclass(frozen=True)
class Example:
    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]


def warmup_examples(
    prompter: Prompter,
    tasks: Sequence[Task],
    count: int,
    seed: int,
    schedules: Mapping[Task, Sequence[str]] | None = None,
) -> list[Example]:
    """Answers made from legal schedules drawn at random, or from each task's lines in `schedules`.

    Give each step its own seed. The prompter is `Prompter.load(base, policy, rollout, card)`, or a sampler's.
    """
    raise NotImplementedError

"""Supervised examples that teach the answer's format, and nothing about speed."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hgemm.card import Card
from hgemm.schedules import Schedule, draw_schedule, parse_schedule
from reward.records import Candidate
from reward.tasks import Task
from rollout.edits import edits_between
from rollout.episodes import Episode, Exemplar
from rollout.prompts import Prompter
from rollout.wording import fenced

_DRAWS_FOR_A_NEIGHBOUR = 32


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
    if not tasks:
        raise ValueError("the warm-up needs at least one task")
    rng = random.Random(seed)
    prompts, answers = [], []
    for task in rng.choices(tasks, k=count):
        lines = None if schedules is None else schedules.get(task, ())
        schedule = _draw(task, prompter.card, lines, rng)
        exemplars: tuple[Exemplar, ...] = ()
        if prompter.config.form == "edit":
            others = [_draw(task, prompter.card, lines, rng) for _ in range(_DRAWS_FOR_A_NEIGHBOUR)]
            base = min(others, key=lambda other: _distance(other, schedule))
            exemplars = (Exemplar(Candidate(base.render(task.gemm), str(base))),)
        prompt = prompter.prompt(Episode(task=task, seed=seed, exemplars=exemplars))
        prompts.append(prompt.token_ids)
        if prompt.base is not None:
            answers.append("\n".join(map(str, edits_between(prompt.base, schedule.render(task.gemm)))))
        else:
            answers.append(str(schedule) if prompter.config.form == "schedule" else fenced(schedule.render(task.gemm)))

    encoded = prompter.encode_answers(answers)
    if (longest := max(map(len, encoded), default=0)) > prompter.config.max_answer_tokens:
        raise ValueError(f"a warm-up answer takes {longest} tokens: raise rollout.max_answer_tokens above that")
    return [Example(*pair) for pair in zip(prompts, encoded, strict=True)]


def _draw(task: Task, card: Card, lines: Sequence[str] | None, rng: random.Random) -> Schedule:
    if lines is None:
        return draw_schedule(task.gemm, card, rng)
    if not lines:
        raise ValueError(f"no schedules were given for {task.key}: give some, or leave the task out")
    return parse_schedule(rng.choice(lines))


def _distance(one: Schedule, other: Schedule) -> tuple[bool, bool, int]:
    """Least for a different schedule of the same family that shares the most values."""
    return one == other, one.family != other.family, len(set(str(one).split()) - set(str(other).split()))

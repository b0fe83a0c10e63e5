"""Turns an episode into the tokens that the policy reads, and the grammar that it answers under."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from hgemm.card import Card
from hgemm.schedules import Schedule, draw_schedule, legal_schedules
from reward.records import Candidate
from reward.tasks import Task
from rollout.episodes import Episode, Exemplar, Turn
from rollout.grammar import Grammar
from rollout.vocabulary import ANSWER
from rollout.wording import compact_prompt, full_prompt

CACHED_TASKS = 4096
CACHED_PROMPTS = 512


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    base: str | None
    """The file that an `edit` answer changes."""
    dropped_context: int


class Prompter:
    """The only place where text becomes tokens. Sampled tokens are never encoded again."""

    def __init__(
        self, tokenizer: Any, config: RolloutConfig, card: Card, context_tokens: int, stop_ids: Sequence[int] = ()
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("the policy's tokenizer has no end token: set eos_token in its tokenizer_config.json")
        self.tokenizer, self.config, self.card = tokenizer, config, card
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys([tokenizer.eos_token_id, *stop_ids]))
        self._context_tokens = context_tokens
        self._compact = ANSWER in tokenizer.get_added_vocab()
        self._encode_prompt = lru_cache(CACHED_PROMPTS)(self._tokenize_prompt)
        # Tasks far outnumber their distinct sets of legal schedules, and a set takes a while to compile.
        self._grammar_for_task = lru_cache(CACHED_TASKS)(
            lambda task: self._grammar_for(tuple(legal_schedules(task.gemm, card)))
        )
        self._grammar_for = lru_cache(CACHED_TASKS)(self._compile)

    @classmethod
    def load(cls, base: str, policy: PolicyConfig, config: RolloutConfig, card: Card) -> "Prompter":
        """Loads the tokenizer of `base`, and no weights."""
        from transformers import AutoTokenizer, GenerationConfig

        stops: Any = None
        with suppress(OSError):  # Chat models may end a turn with a token that only this optional file names.
            stops = GenerationConfig.from_pretrained(base).eos_token_id
        stop_ids = [stops] if isinstance(stops, int) else stops or []
        return cls(AutoTokenizer.from_pretrained(base), config, card, policy.context_tokens, stop_ids)

    def prompt(self, episode: Episode) -> Prompt:
        """The next turn's prompt, with room left for the answer. Raises `ValueError` if even the barest has none.

        What does not fit is dropped in this order: turns before the last, oldest first; exemplars, from the end; the
        last turn. A file too long to edit gives way to an earlier one.
        """
        room = self._context_tokens - self.config.max_answer_tokens
        for base in self._bases(episode):
            shown = base.candidate if base else None
            exemplars = [exemplar for exemplar in episode.exemplars if exemplar.candidate != shown]
            turns = [turn for turn in episode.turns if shown is None or turn.candidate != shown]
            for dropped in range(len(exemplars) + len(turns) + 1):
                token_ids = self._encode_prompt(self._text(episode.task, exemplars, turns, base))
                if len(token_ids) <= room:
                    return Prompt(token_ids, shown.source if shown else None, dropped)
                if len(turns) > 1 or not exemplars:
                    turns = turns[1:]
                else:
                    exemplars = exemplars[:-1]
        raise ValueError(
            f"a prompt of {len(token_ids)} tokens and an answer of {self.config.max_answer_tokens} exceed the context "
            f"of {self._context_tokens}: lower rollout.max_answer_tokens or raise policy.context_tokens"
        )

    def grammar(self, episode: Episode) -> Grammar | None:
        if self.config.form != "schedule" or not self.config.grammar:
            return None
        if episode.schedules is None:
            return self._grammar_for_task(episode.task)
        return self._grammar_for(tuple(episode.schedules))

    def encode_answers(self, answers: Sequence[str]) -> list[tuple[int, ...]]:
        """Each answer's tokens, with the end token."""
        rows = self.tokenizer(list(answers), add_special_tokens=False)["input_ids"] if answers else []
        return [(*row, self.stop_ids[0]) for row in rows]

    def decode_answer(self, token_ids: Sequence[int]) -> str:
        kept = [token for token in token_ids if token not in self.stop_ids]
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def _bases(self, episode: Episode) -> Iterator[Exemplar | None]:
        """The files that could be edited, best first."""
        if self.config.form != "edit":
            yield None
            return
        yield from (Exemplar(turn.candidate, turn.verdict) for turn in reversed(episode.turns) if turn.candidate)
        yield from episode.exemplars
        # Seeded by the task, so that the answers of a group are compared on the same file.
        starter = draw_schedule(episode.task.gemm, self.card, random.Random(episode.task.key))
        yield Exemplar(Candidate(starter.render(episode.task.gemm), str(starter)))

    def _text(self, task: Task, exemplars: Sequence[Exemplar], turns: Sequence[Turn], base: Exemplar | None) -> str:
        if self._compact:
            return compact_prompt(task, self.config.form, exemplars, turns, base)
        return full_prompt(task, self.card, self.config, exemplars, turns, base)

    def _tokenize_prompt(self, text: str) -> tuple[int, ...]:
        if not self.tokenizer.chat_template:
            return tuple(self.tokenizer.encode(text + (ANSWER if self._compact else "\n\nAnswer:\n")))
        messages = [{"role": "user", "content": text}]
        chat = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return tuple(self.tokenizer.encode(chat, add_special_tokens=False))  # The template has put them in.

    def _compile(self, schedules: tuple[Schedule | str, ...]) -> Grammar:
        answers = self.encode_answers([str(schedule) for schedule in schedules])
        if (longest := max(map(len, answers), default=0)) > self.config.max_answer_tokens:
            raise ValueError(f"a schedule takes up to {longest} tokens: raise rollout.max_answer_tokens to that")
        return Grammar.of(answers)

"""Turns an episode into the tokens that the policy reads, and the grammar that it answers under."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from hgemm.card import Card
from hgemm.schedules import Schedule, legal_schedules
from reward.tasks import Task, product_of
from rollout.chat import Chat
from rollout.engines.grammar import Grammar
from rollout.episodes import Episode, Exemplar
from rollout.starters import draw_starters
from rollout.wording import Context, compact_prompt, full_prompt

CACHED_TASKS = 4096
CACHED_PROMPTS = 512


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    base: str | None
    """The file that an `edit` answer changes."""
    dropped_context: int


class Prompter:
    """Sampled tokens are never encoded again."""

    def __init__(
        self, tokenizer: Any, config: RolloutConfig, card: Card, context_tokens: int, stop_ids: Sequence[int] = ()
    ) -> None:
        self.chat = chat = Chat(tokenizer, stop_ids, config.chat_options)
        self.tokenizer, self.stop_ids, self.config, self.card = tokenizer, chat.stop_ids, config, card
        self.encode_answers, self.decode_answer = chat.encode_answers, chat.decode_answer
        self._context_tokens = context_tokens
        self._encoded: dict[Schedule | str, tuple[int, ...]] = {}
        self._encode_prompt = lru_cache(CACHED_PROMPTS)(chat.encode_prompt)
        # Tasks far outnumber their distinct sets of legal schedules, and a set takes a while to compile.
        self._grammar_for_task = lru_cache(CACHED_TASKS)(
            lambda task: self._grammar_for(tuple(legal_schedules(product_of(task), card)))
        )
        self._grammar_for = lru_cache(CACHED_TASKS)(self._compile)

    @classmethod
    def load(cls, base: str, policy: PolicyConfig, config: RolloutConfig, card: Card) -> "Prompter":
        """Loads the tokenizer of `base`, and no weights."""
        chat = Chat.load(base)
        return cls(chat.tokenizer, config, card, policy.context_tokens, chat.stop_ids)

    def prompt(self, episode: Episode) -> Prompt:
        """The next turn's prompt, with room left for the answer. Raises `ValueError` if even the barest has none.

        A file too long to edit gives way to an earlier one.
        """
        room = self._context_tokens - self.config.max_answer_tokens
        for base in self._bases(episode):
            shown = base.candidate if base else None
            exemplars = [exemplar for exemplar in episode.exemplars if exemplar.candidate != shown]
            turns = [turn for turn in episode.turns if shown is None or turn.candidate != shown]
            for dropped, context in enumerate(_shrinking(Context(episode.references, exemplars, turns, base))):
                token_ids = self._encode_prompt(self._text(episode.task, context))
                if len(token_ids) <= room:
                    return Prompt(token_ids, shown.source if shown else None, dropped)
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

    def _bases(self, episode: Episode) -> Iterator[Exemplar | None]:
        """The files that could be edited, best first."""
        if self.config.form != "edit":
            yield None
            return
        yield from (Exemplar(turn.candidate, turn.verdict) for turn in reversed(episode.turns) if turn.candidate)
        yield from episode.exemplars
        yield Exemplar(draw_starters(episode.task, self.card, 1)[0])

    def _text(self, task: Task, context: Context) -> str:
        if self.chat.compact:
            return compact_prompt(task, self.config.form, context)
        return full_prompt(task, self.card, self.config, context)

    def _compile(self, schedules: tuple[Schedule | str, ...]) -> Grammar:
        new = [schedule for schedule in schedules if schedule not in self._encoded]
        self._encoded.update(zip(new, self.encode_answers([str(schedule) for schedule in new]), strict=True))
        answers = [self._encoded[schedule] for schedule in schedules]
        if (longest := max(map(len, answers), default=0)) > self.config.max_answer_tokens:
            raise ValueError(f"a schedule takes up to {longest} tokens: raise rollout.max_answer_tokens to that")
        return Grammar.of(answers)


def _shrinking(context: Context) -> Iterator[Context]:
    """Drops in this order: references, from the end; turns before the last, oldest first; exemplars, from the end."""
    yield context
    while context.references or context.exemplars or context.turns:
        if context.references:
            context = replace(context, references=context.references[:-1])
        elif len(context.turns) > 1 or not context.exemplars:
            context = replace(context, turns=context.turns[1:])
        else:
            context = replace(context, exemplars=context.exemplars[:-1])
        yield context

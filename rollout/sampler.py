"""Plays episodes: prompts the engine, and reads its answers."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from hgemm.card import Card
from reward.records import Candidate, Verdict
from rollout.answers import read_candidate
from rollout.engines.base import Completion, Engine, Request
from rollout.episodes import Episode, Turn
from rollout.prompts import Prompt, Prompter


def start_engine(base: str, policy: PolicyConfig, config: RolloutConfig, *, device: str) -> Engine:
    if config.engine == "vllm":
        from rollout.engines.vllm_engine import VllmEngine

        return VllmEngine(base, policy, config, device=device)
    from rollout.engines.transformers_engine import TransformersEngine

    return TransformersEngine(base, policy, config, device=device)


class Sampler:
    """What one rollout replica holds."""

    def __init__(self, engine: Engine, prompter: Prompter) -> None:
        self.engine, self.prompter, self.config = engine, prompter, prompter.config

    @classmethod
    def start(cls, base: str, policy: PolicyConfig, config: RolloutConfig, card: Card, *, device: str) -> "Sampler":
        """Starts the configured engine on `cpu` or `cuda`. `base` is what `create_policy` returned."""
        prompter = Prompter.load(base, policy, config, card)
        return cls(start_engine(base, policy, config, device=device), prompter)

    def take_turn(self, episodes: Sequence[Episode], heating: float = 1.0) -> list[Episode]:
        """Adds a turn to each episode, with its candidate pending. Needs no judge, so judging can overlap it.

        `heating` multiplies the temperature.
        """
        prompts = [self._prompt(episode) for episode in episodes]
        requests = [self._request(*pair, heating) for pair in zip(episodes, prompts, strict=True)]
        completions = self.engine.generate(requests)
        return [
            replace(episode, turns=(*episode.turns, self._read(episode, prompt, completion)))
            for episode, prompt, completion in zip(episodes, prompts, completions, strict=True)
        ]

    async def stream_turn(self, episodes: Sequence[Episode]) -> AsyncIterator[dict[int, Turn]]:
        """Each episode's next turn, by the episode's index, as soon as its answer ends."""
        prompts = [self._prompt(episode) for episode in episodes]
        futures = self.engine.submit([self._request(*pair, 1.0) for pair in zip(episodes, prompts, strict=True)])
        loop = asyncio.get_running_loop()
        ended: asyncio.Queue[int] = asyncio.Queue()

        def announce(index: int, _: Future[Completion]) -> None:
            loop.call_soon_threadsafe(ended.put_nowait, index)

        for index, future in enumerate(futures):
            future.add_done_callback(partial(announce, index))
        try:
            left = len(futures)
            while left:
                indices = [await ended.get(), *(ended.get_nowait() for _ in range(ended.qsize()))]
                left -= len(indices)
                yield {i: self._read(episodes[i], prompts[i], futures[i].result()) for i in indices}
        finally:
            for future in futures:
                future.cancel()

    def _prompt(self, episode: Episode) -> Prompt:
        return self.prompter.prompt(episode)

    def _request(self, episode: Episode, prompt: Prompt, heating: float) -> Request:
        seed = hashlib.blake2b(f"{episode.seed}/{len(episode.turns)}".encode(), digest_size=7).digest()
        return Request(
            prompt_ids=prompt.token_ids,
            seed=int.from_bytes(seed),
            max_tokens=self.config.max_answer_tokens,
            temperature=0.0 if episode.greedy else self.config.temperature * heating,
            stop_ids=self.prompter.stop_ids,
            grammar=self.prompter.grammar(episode),
        )

    def _read(self, episode: Episode, prompt: Prompt, completion: Completion) -> Turn:
        answer = self.prompter.decode_answer(completion.token_ids)
        candidate, verdict = None, None
        try:
            candidate = read_candidate(answer, self.config.form, episode.task, self.prompter.card, prompt.base)
        except ValueError as error:
            verdict = Verdict("refused", f"{error}{' (the answer ran out of tokens)' if completion.cut_off else ''}")
        known = [*(turn.candidate for turn in reversed(episode.turns)), *(each.candidate for each in episode.exemplars)]
        parent = Candidate(prompt.base) if prompt.base else next(filter(None, known), None)
        return Turn(
            prompt_ids=prompt.token_ids,
            completion=completion,
            answer=answer,
            candidate=candidate,
            verdict=verdict,
            dropped_context=prompt.dropped_context,
            prompt=self.prompter.tokenizer.decode(prompt.token_ids),
            exemplars=tuple(exemplar.candidate.digest for exemplar in episode.exemplars),
            parent=parent.digest if parent else None,
        )

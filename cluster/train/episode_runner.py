"""Plays one task's episodes through the pools."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from actors.pool import JobLostError
from actors.rollout import Weights
from cluster.train.judge_client import JudgeClient
from cluster.train.roles import Roles, TurnRequest
from rollout.episodes import Episode


@dataclass(frozen=True)
class EpisodeRunner:
    roles: Roles
    judge: JudgeClient
    turns: int
    warn: Callable[[str], None]
    shared_gpu: bool
    """The judge and the rollout take turns, and a few answers hold the card about as long as a full batch does."""

    async def run_group(
        self,
        episodes: Sequence[Episode],
        *,
        weights: Weights | None = None,
        turns: int | None = None,
        step: int | None = None,
        on_sampled: Callable[[int], None] = lambda version: None,
    ) -> list[Episode]:
        """Returns those that were played to the end. One that our own faults cut short is dropped, never scored.

        Each goes at its own pace: an answer is judged as it ends, and its next turn waits for no other episode. On a
        shared GPU it waits until the judge has nothing left, so that all groups' next turns make one batch.
        `on_sampled` is told the oldest version of the policy that took a first turn, once all have.
        """
        group = object()
        versions: list[int] = []
        losses: list[JobLostError] = []

        async def play(episode: Episode) -> Episode | None:
            for number in range(turns or self.turns):
                if number and self.shared_gpu:
                    await self.judge.idle()
                try:
                    turn = await self.roles.rollout.submit(TurnRequest(episode, group, weights))
                except JobLostError as error:
                    losses.append(error)
                    return None
                if not number:
                    versions.append(turn.completion.policy_version)
                    if len(versions) == len(episodes):
                        on_sampled(min(versions))
                episode = replace(episode, turns=(*episode.turns, turn))
                if candidate := episode.pending:
                    (verdict,) = await self.judge.judge(episode.task, [candidate], step=step)
                    if verdict is None:
                        return None
                    episode = episode.with_verdict(verdict)
            return episode

        played = await asyncio.gather(*map(play, episodes))
        if losses:
            self.warn(f"{len(losses)} of a group's {len(episodes)} episodes are dropped: {losses[0]}")
        return [episode for episode in played if episode]

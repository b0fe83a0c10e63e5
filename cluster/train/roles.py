"""The roles of a run: what each needs, how each starts, and how its jobs are batched."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from actors.classes import ActorClasses
from actors.learner_group import LearnerGroup
from actors.placement import Actor, ResourceRequest, RoleContext
from actors.pool import Pool, Role
from actors.rollout import Weights
from actors.worker import SetupError
from configs.cluster import PlacementConfig
from configs.schema import Config
from hgemm.card import Card
from reward.cores import usable_cores
from reward.records import Verdict, Vetting
from reward.replay import Replay
from reward.tasks import Task
from rollout.episodes import Episode, Turn

SHARED_GPU = 0.125
"""What a role books of a shared GPU. The turns keep the roles apart; this only has Ray show them the card."""
SLIVER = 0.001
MAX_JUDGE_CALL = 256


@dataclass(frozen=True)
class TurnRequest:
    """Asks for an episode's next turn."""

    episode: Episode
    group: Hashable
    """Episodes of one group go to one replica, which then reads their prompt once."""
    weights: Weights | None = None
    """None takes the newest when a replica starts on it, and any that come while it is sampled."""


@dataclass(frozen=True)
class RoleResources:
    learner: ResourceRequest
    rollout: ResourceRequest
    reward: ResourceRequest
    compile: ResourceRequest
    compile_workers: int = field(kw_only=True)

    @classmethod
    def of(cls, config: Config, *, embedded: bool) -> "RoleResources":
        cluster = config.cluster

        def need(placement: PlacementConfig, gpus: int, party: str | None = None) -> ResourceRequest:
            share = SHARED_GPU if gpus and cluster.share_gpu else gpus
            if embedded:
                return ResourceRequest(SLIVER, share, threads=placement.cpus, party=party)
            accelerator = f"accelerator_type:{placement.accelerator}" if placement.accelerator and gpus else None
            marks = {name: SLIVER for name in (placement.resource, accelerator) if name}
            return ResourceRequest(placement.cpus, share, marks, threads=placement.cpus, party=party)

        together = "policy" if cluster.resident else None  # The judge is never of a party.
        on_gpu = int(cluster.device == "cuda")
        cores = max(1, usable_cores() // config.compile.replicas) if embedded else cluster.compile.cpus
        return cls(
            learner=need(cluster.learner, on_gpu, together),
            rollout=need(cluster.rollout, on_gpu * config.rollout.tensor_parallel, together),
            reward=need(cluster.reward, int(not config.replay)),
            compile=need(cluster.compile, 0),
            compile_workers=config.compile.workers or cores,
        )


class Roles:
    def __init__(
        self,
        config: Config,
        context: RoleContext,
        needs: RoleResources,
        classes: ActorClasses,
        replay: Replay | None,
        card_name: str | None,
    ) -> None:
        """`card_name` is the GPU that the run's earlier rewards were measured on."""
        self._config, self._context, self._needs, self._card_name = config, context, needs, card_name
        self._replay = replay
        loop = asyncio.get_running_loop()
        self.card: asyncio.Future[Card] = loop.create_future()
        self.base: asyncio.Future[str] = loop.create_future()
        self.weights: Weights | None = None
        self.sampled_tokens = 0
        self.placed = False
        self.seeded = asyncio.Event()

        self.learner = LearnerGroup(classes.learner, needs.learner, config.learner.ranks, context)
        # As many again wait inside the engine, so that one takes an answer's place the moment that it ends.
        capacity = 2 * config.rollout.max_sequences
        rollout: Role[TurnRequest, Turn] = Role(
            name="rollout",
            kind=classes.rollout,
            need=needs.rollout,
            start=self._start_rollout,
            call=self._take_turn,
            lane=lambda request: request.group,
            joins=lambda batch, request: request.weights == batch[0].weights,
            slots=capacity if config.rollout.engine == "vllm" else 1,  # Only vLLM adds to a batch that has begun.
            capacity=capacity,
        )
        reward: Role[tuple[Task, Any], Verdict | Vetting] = Role(
            name="reward",
            kind=classes.replay if config.replay else classes.gpu_judge,
            need=needs.reward,
            start=self._start_reward,
            call=self._judge,
            lane=itemgetter(0),  # A change of task is slow on a GPU.
            joins=lambda batch, job: config.replay or (job[0] == batch[0][0] and len(batch) < MAX_JUDGE_CALL),
        )
        self.rollout, self.reward = Pool(rollout, context), Pool(reward, context)
        self.compile: Pool[tuple[Task, Any], Any] | None = None
        self.pools: dict[str, Pool[Any, Any]] = {"rollout": self.rollout, "reward": self.reward}
        if not config.replay:
            compiling: Role[tuple[Task, Any], Any] = Role(
                name="compile",
                kind=classes.compile,
                need=needs.compile,
                start=self._start_compile,
                call=lambda actor, entries: actor.compile.remote(entries),
                lane=itemgetter(0),
                slots=2 * needs.compile_workers,  # Some calls only wait for a compile that another began.
            )
            self.compile = self.pools["compile"] = Pool(compiling, context)

    @property
    def by_name(self) -> dict[str, LearnerGroup | Pool[Any, Any]]:
        return {"learner": self.learner, **self.pools}

    async def place(self) -> None:
        """The learner and one replica of each pool come first, so that one pool's extras cannot starve another."""
        await self.learner.place()
        for pool in self.pools.values():
            pool.resize(1)
        for pool in self.pools.values():
            await pool.placed()
        for name, pool in self.pools.items():
            pool.resize(getattr(self._config, name).replicas)
        self.placed = True

    async def ready(self) -> None:
        for pool in self.pools.values():
            await pool.ready()

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))
        self.learner.close()

    async def _start_reward(self, actor: Actor) -> None:
        async with self._context.turn(self._needs.reward, f"starting {id(actor)}"):
            card = await actor.start.remote(self._replay or self._config)
        self._card_name = self._card_name or card.name
        if card.name != self._card_name:
            raise SetupError(
                f"this run's rewards come from {self._card_name}, and a reward replica was given {card.name}: "
                "set cluster.reward.accelerator, or give a new run.dir"
            )
        if not self.card.done():
            self.card.set_result(card)

    async def _start_compile(self, actor: Actor) -> None:
        await actor.start.remote(self._config, await asyncio.shield(self.card), self._needs.compile_workers)

    async def _start_rollout(self, actor: Actor) -> None:
        await actor.import_engine.remote(self._config.rollout.engine)
        base, card = await asyncio.shield(self.base), await asyncio.shield(self.card)
        model = await self.learner.share_folder(Path(base)) if await actor.lacks.remote(base) else base
        if self._config.seeds_first:
            await self.seeded.wait()
        async with self._context.turn(self._needs.rollout, f"starting {id(actor)}"):
            await actor.start.remote(self._config, model, card)

    async def _take_turn(self, actor: Actor, requests: list[TurnRequest]) -> AsyncIterator[dict[int, Turn]]:
        episodes, pinned = [request.episode for request in requests], requests[0].weights
        async for chunk in actor.take_turn.remote(episodes, pinned or self.weights, pinned is not None):
            turns = await chunk
            self.sampled_tokens += sum(len(turn.completion.token_ids) for turn in turns.values())
            yield turns

    async def _judge(self, actor: Actor, entries: list[tuple[Task, Any]]) -> Any:
        return await actor.judge.remote(entries, self.reward.count("live") == 1)

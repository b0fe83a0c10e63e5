"""The rollout actor's rules for weights and sleep, outside Ray, on an engine whose answers end when they are told."""

import asyncio
from concurrent.futures import Future

import pytest

from actors.rollout import RolloutActor, Weights
from configs.loader import load_config
from hgemm.card import H100
from hgemm.gemm import Gemm
from reward.tasks import HgemmTask
from rollout.chat import Chat
from rollout.engines.base import Completion
from rollout.episodes import Episode
from rollout.policy import small_tokenizer

EPISODE = Episode(task=HgemmTask(Gemm(64, 64, 64)), seed=0)


class HeldEngine:
    def __init__(self):
        self.version, self.events, self.answers = -1, [], []

    def submit(self, requests):
        futures = [Future() for _ in requests]
        self.answers += [
            (f, Completion.of(r, [5], [0.0], self.version)) for f, r in zip(futures, requests, strict=True)
        ]
        return futures

    def end(self, index):
        future, completion = self.answers[index]
        future.set_result(completion)

    def load(self, files, version):
        self.version = version
        self.events.append(version)

    def sleep(self):
        self.events.append("sleep")

    def synchronize(self):
        self.events.append("synchronize")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture
def start(monkeypatch):
    async def start(*overrides):
        config = load_config("quickstart", ["rollout.engine=vllm", "rollout.grammar=false", *overrides])
        engine, actor = HeldEngine(), RolloutActor()
        monkeypatch.setattr("rollout.sampler.start_engine", lambda *_, **__: engine)
        monkeypatch.setattr(Chat, "load", lambda *_: Chat(small_tokenizer(config.policy)))
        await actor.start(config, "base", H100)
        return actor, engine

    return start


def call(actor, count, version, pinned=False):
    async def collect():
        async for turns in actor.take_turn([EPISODE] * count, Weights(version, {}, str(version)), pinned):
            task.seen += [(index, turn.completion.policy_version) for index, turn in turns.items()]

    task = asyncio.create_task(collect())
    task.seen = []
    return task


@pytest.mark.parametrize(("resident", "rest"), [(False, "sleep"), (True, "synchronize")])
def test_answers_leave_as_they_end_and_newer_weights_do_not_wait_for_them(start, resident, rest):
    async def scenario():
        actor, engine = await start("cluster.share_gpu=true", f"cluster.resident={resident}")
        first, second = call(actor, 2, version=1), call(actor, 1, version=2)
        await until(lambda: len(engine.answers) == 3)
        engine.end(1)
        engine.end(2)
        await second
        await until(lambda: first.seen)
        assert (first.seen, second.seen, engine.events) == ([(1, 1)], [(0, 2)], [rest, 1, 2])
        engine.end(0)
        await first
        assert engine.events == [rest, 1, 2, rest]

    asyncio.run(scenario())


@pytest.mark.parametrize(("pinned", "next_version"), [(True, 2), (False, 0)])
def test_pinned_answers_keep_their_weights_and_none_goes_on_under_older_ones(start, pinned, next_version):
    async def scenario():
        actor, engine = await start()
        first, second = call(actor, 1, 1, pinned), call(actor, 1, next_version)
        await until(lambda: engine.answers)
        await asyncio.sleep(0.05)
        assert engine.events == [1]
        engine.end(0)
        await until(lambda: len(engine.answers) == 2)
        engine.end(1)
        await asyncio.gather(first, second)
        assert second.seen == [(0, next_version)]

    asyncio.run(scenario())

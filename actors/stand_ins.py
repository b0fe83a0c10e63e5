"""Actors that only wait, for measuring and testing the machinery around them. Nothing that they report is real."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from actors.rollout import Weights
from actors.shared_files import Offer, offer
from actors.worker import Worker
from configs.schema import Config
from hgemm.card import H100, Card
from learner.samples import Sample, StepReport
from reward.records import Candidate, Verdict, Vetting
from reward.tasks import Task
from rollout.engines.base import Completion
from rollout.episodes import Episode, Turn

CARD = replace(H100, name="stand-in workers (no GPU)")


class StandIn(Worker):
    latency_s = 0.0
    """For each episode or candidate, or for each step of the learner."""
    size = 16
    """The tokens in a prompt and in an answer, or the bytes in a build."""


StandInT = TypeVar("StandInT", bound=StandIn)


def tuned(kind: type[StandInT], **settings: Any) -> type[StandInT]:
    return type(kind.__name__, (kind,), settings)


class StandInLearner(StandIn):
    needs_run_directory = True

    def create_policy(self, config: Config, directory: Path) -> str:
        return "stand-in"

    def free_address(self) -> str:
        return "nowhere"

    def start(self, rank: int, *_: object) -> None:
        self._rank = rank

    def update(self, samples: Sequence[Sample], progress: float) -> StepReport:
        time.sleep(self.latency_s)
        return StepReport({})

    def share_weights(self) -> Offer:
        yield from offer([(self._rank, "stand-in.txt", b"There are no weights.")])

    def publish(self, directory: Path) -> None:
        if self._rank == 0:
            directory.mkdir(exist_ok=True)
            (directory / "stand-in.txt").write_text("There are no weights.\n")

    def start_checkpoint(self, directory: Path) -> None:
        self.publish(directory)

    def finish_checkpoint(self, wait: bool) -> dict[str, str] | None:
        return {}

    def load_checkpoint(self, directory: Path) -> None:
        (directory / "stand-in.txt").read_text()


class StandInRollout(StandIn):
    decoding_s = 0.0
    """For each call, however few its answers."""

    def import_engine(self, engine: str) -> None:
        pass

    def lacks(self, base: str) -> bool:
        return False

    def start(self, *_: object) -> None:
        self._one_at_a_time = asyncio.Lock()

    async def take_turn(
        self, episodes: Sequence[Episode], weights: Weights, pinned: bool
    ) -> AsyncIterator[dict[int, Turn]]:
        await weights.files["stand-in.txt"][0]
        async with self._one_at_a_time:
            await asyncio.sleep(self.decoding_s + self.latency_s * len(episodes))
        yield {index: self._answer(episode, weights.version).turns[-1] for index, episode in enumerate(episodes)}

    def _answer(self, episode: Episode, version: int) -> Episode:
        tokens = tuple(range(1000, 1000 + self.size))
        completion = Completion(
            token_ids=tokens,
            logprobs=(-1.0,) * self.size,
            allowed=None,
            temperature=1.0,
            cut_off=False,
            policy_version=version,
        )
        text = f"// stand-in {episode.seed}/{len(episode.turns)}".ljust(3 * self.size)
        turn = Turn(prompt_ids=tokens[::-1], completion=completion, answer=text, candidate=Candidate(text))
        return replace(episode, turns=(*episode.turns, turn))


class StandInCompiler(StandIn):
    def start(self, *_: object) -> None:
        pass

    def compile(self, entries: Sequence[tuple[Task | None, Candidate]]) -> list[bytes]:
        time.sleep(self.latency_s * len(entries))
        return [candidate.digest.encode().ljust(self.size) for _, candidate in entries]


class StandInGpuJudge(StandIn):
    def start(self, *_: object) -> Card:
        return CARD

    def judge(self, entries: Sequence[tuple[Task, Any]], last_card: bool) -> list[Verdict | Vetting]:
        time.sleep(self.latency_s * len(entries))
        return [Vetting() if build is None else _invented(build) for _, build in entries]


def invented_speedup(text: str) -> float:
    """What the stand-in compiler and judge make of a candidate."""
    return _invented(StandInCompiler().compile([(None, Candidate(text))])[0]).speedup or 0.0


def _invented(build: Any) -> Verdict:
    value = hashlib.sha256(getattr(build, "cubin", build)[:4096]).digest()[0]
    return Verdict("ok", "stand-in: an invented time", 10 + value / 8, 10.0, card=CARD.name)

"""One rollout replica, as an actor. It serves many calls at once, and their answers share the engine's batches."""

import asyncio
import importlib
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from actors.imports import import_with_transformers
from actors.shared_files import SharedFiles, fetch
from actors.worker import SetupError, Worker
from configs.schema import Config
from hgemm.card import Card
from rollout.episodes import Episode, Turn


@dataclass(frozen=True)
class Weights:
    """A published policy. The name tells versions apart, because a step that is repeated publishes anew."""

    version: int
    files: SharedFiles = field(compare=False)
    name: str = field(default_factory=lambda: secrets.token_hex(8))


class RolloutActor(Worker):
    def prepare(self) -> None:
        importlib.import_module("rollout.sampler")

    def import_engine(self, engine: str) -> None:
        """The slow part of starting that waits for no other role."""
        try:
            import_with_transformers(f"rollout.engines.{engine}_engine")
        except ImportError as error:
            raise SetupError(str(error)) from error

    def lacks(self, base: str) -> bool:
        """Whether the model is a folder that this node cannot see."""
        return Path(base).is_absolute() and not Path(base, "config.json").exists()

    async def start(self, config: Config, base: str | SharedFiles, card: Card) -> None:
        self._config = config
        self._weights: Weights | None = None
        self._calls: list[bool] = []
        """For each call under way, whether it is pinned to its weights."""
        self._idle = asyncio.Event()
        self._door = asyncio.Lock()
        await asyncio.to_thread(self._start, base, card)

    async def take_turn(
        self, episodes: Sequence[Episode], weights: Weights, pinned: bool
    ) -> AsyncIterator[dict[int, Turn]]:
        """Yields each episode's next turn, by its index, as its answer ends.

        Every call names its weights, so nothing is broadcast and a new replica cannot sample from old ones. Newer
        weights take over the answers under way, unless those are `pinned`.
        """
        async with self._door:
            if weights != self._weights:
                await self._load(weights)
            self._calls.append(pinned)
            self._idle.clear()
        try:
            async for turns in self._sampler.stream_turn(episodes):
                yield turns
        finally:
            self._calls.remove(pinned)
            if not self._calls:
                self._idle.set()
                async with self._door:
                    if not self._calls:
                        await asyncio.to_thread(self._end_turn)

    def close(self) -> None:
        self._sampler.engine.close()

    def _start(self, base: str | SharedFiles, card: Card) -> None:
        from rollout.sampler import Sampler

        config = self._config
        with tempfile.TemporaryDirectory(prefix="gemmsmith-") as copy:
            if not isinstance(base, str):
                for name, pieces in base.items():
                    fetch(pieces, Path(copy, name))
                base = copy
            try:
                self._sampler = Sampler.start(base, config.policy, config.rollout, card, device=config.cluster.device)
            except ValueError as error:
                raise SetupError(str(error)) from error
        self._end_turn()

    async def _load(self, weights: Weights) -> None:
        engine = self._sampler.engine
        if self._calls and (any(self._calls) or weights.version <= engine.version):
            await self._idle.wait()
        files = {name: partial(fetch, pieces) for name, pieces in weights.files.items()}
        await asyncio.to_thread(engine.load, files, weights.version)
        self._weights = replace(weights, files={})  # The store may free them.

    def _end_turn(self) -> None:
        if self._config.sleep_between_turns:
            self._sampler.engine.sleep()
        elif self._config.cluster.share_gpu:
            self._sampler.engine.synchronize()

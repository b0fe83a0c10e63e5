"""Gets verdicts from the pools, once for each task and candidate, and files them in the archive."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from actors.pool import JobLostError
from cluster.errors import RunError
from cluster.train.roles import Roles
from reward.archive import Archive, Entry
from reward.cache import look_up
from reward.quarantine import Halt
from reward.records import Candidate, Verdict, Vetting
from reward.tasks import OperatorTask, Task

_Verdicts = dict[str, Verdict | None]


class JudgeClient:
    def __init__(self, roles: Roles, archive: Archive, warn: Callable[[str], None]) -> None:
        self.asked = 0
        self.judged = 0
        """How many of those asked for went to the pools. The rest were duplicates."""
        self._roles, self._archive, self._warn = roles, archive, warn
        self._unfiled: list[Entry] = []
        self._batches: dict[tuple[Task, str], asyncio.Task[_Verdicts]] = {}

    async def judge(
        self, task: Task, candidates: Sequence[Candidate], *, step: int | None = None, afresh: bool = False
    ) -> list[Verdict | None]:
        """None where our own faults left a candidate without a verdict. `afresh` reuses no earlier measurement."""

        def find(task: Task, candidate: Candidate) -> asyncio.Task[_Verdicts] | Verdict | None:
            return self._batches.get((task, candidate.digest)) or self._archive.find(task, candidate)

        found, new = look_up([(task, each) for each in candidates], (lambda *_: None) if afresh else find)
        if new:
            judging = self._judge_new(task, {each.digest: each for _, each in new}, step)
            found |= dict.fromkeys(new, batch := asyncio.create_task(judging))
            self._batches |= dict.fromkeys([(task, each.digest) for _, each in new], batch)
        self.asked += len(candidates)
        self.judged += len(new)
        return [
            # Shielded, as other groups may be waiting for the same batch.
            known if isinstance(known := found[task, each], Verdict) else (await asyncio.shield(known))[each.digest]
            for each in candidates
        ]

    async def idle(self) -> None:
        """Waits until no candidate is being compiled or timed."""
        while running := {batch for batch in self._batches.values() if not batch.done()}:
            await asyncio.wait(running)

    async def vet(self, task: OperatorTask) -> str | None:
        """Why no kernel can be judged on the task, if so. Raises `JobLostError` for a fault of our own."""
        vetting = await self._roles.reward.submit((task, None))
        assert isinstance(vetting, Vetting)
        return vetting.flaw

    def file(self) -> None:
        """Writes the verdicts that have arrived, in one transaction."""
        self._archive.add(self._unfiled)
        self._unfiled.clear()
        self._batches = {key: batch for key, batch in self._batches.items() if not batch.done()}

    def close(self) -> None:
        for batch in self._batches.values():
            batch.cancel()
        self.file()

    async def _judge_new(self, task: Task, candidates: dict[str, Candidate], step: int | None) -> _Verdicts:
        # The builds join the reward queue together, so that a GPU changes task once for all of them.
        outcomes: dict[str, Any] = dict(candidates)
        for pool in (self._roles.compile, self._roles.reward):
            pending = {key: value for key, value in outcomes.items() if not isinstance(value, Verdict | BaseException)}
            if pool is not None:
                jobs = [pool.submit((task, value)) for value in pending.values()]
                outcomes.update(zip(pending, await asyncio.gather(*jobs, return_exceptions=True), strict=True))
        verdicts: _Verdicts = dict.fromkeys(candidates)
        for digest, outcome in outcomes.items():
            if isinstance(outcome, JobLostError):
                self._warn(f"a candidate for {task.key} is left unscored: {outcome}")
            elif isinstance(outcome, Halt):
                raise RunError(outcome.reason)
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                verdicts[digest] = outcome
                self._unfiled.append(Entry(task, candidates[digest], outcome, step))
        return verdicts

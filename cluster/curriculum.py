"""The tasks of a run: which are trained on, in what order, and which are held out."""

import hashlib
import random
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from cluster.errors import UsageError
from configs.schema import Config
from hgemm.shapes import read_shapes
from reward.replay import Replay
from reward.tasks import HgemmTask, Task


@dataclass(frozen=True)
class Curriculum:
    training: tuple[Task, ...]
    held_out: tuple[Task, ...]
    replay: Replay | None = None

    @property
    def digest(self) -> str:
        """Changes if the split does, or a replay's times, wherever the files now lie."""
        timings = self.replay and [self.replay.timings[task] for task in self.training]
        keys = [[task.key for task in tasks] for tasks in (self.training, self.held_out)]
        return hashlib.sha256(repr((keys, timings)).encode()).hexdigest()[:16]

    def task_at(self, position: int, seed: int) -> Task:
        """Each pass over the training tasks has its own order, so a resumed run needs only the position."""
        epoch, place = divmod(position, len(self.training))
        return self.training[_order(len(self.training), seed, epoch)[place]]

    def schedules(self, task: Task) -> tuple[str, ...] | None:
        """The lines that a replay holds for the task. None stands for every legal schedule."""
        return tuple(self.replay.schedules(task)) if self.replay else None


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)


def read_curriculum(config: Config) -> Curriculum:
    settings = config.tasks
    replay = _load_replay(config.reward.replay_file) if config.replay else None
    try:
        shapes = read_shapes(settings.shapes or ["grid"])
        kind = {"dtype": settings.dtype, "layout": settings.layout, "accumulator": settings.accumulator}
        tasks = [HgemmTask(replace(gemm, **kind)) for gemm in shapes]  # type: ignore[arg-type]
    except ValueError as error:
        raise UsageError(f"tasks: {error}") from None
    if replay:
        recorded = set(replay.tasks)
        tasks = [task for task in tasks if task in recorded] if settings.shapes else sorted(recorded)
        tasks = [task for task in tasks if all(getattr(task.gemm, name) == value for name, value in kind.items())]
        if not tasks:
            raise UsageError("the replay holds none of these tasks: leave tasks.* unset, or set reward.source=live")
    tasks = [task for task in tasks if task.gemm.volume <= (settings.max_volume or task.gemm.volume)]
    if len(tasks) <= settings.held_out:
        raise UsageError(
            f"tasks.held_out={settings.held_out} leaves none of the {len(tasks)} shapes to train on: "
            "lower it, or widen tasks.shapes and tasks.max_volume"
        )
    tasks.sort(key=lambda task: hashlib.sha256(f"{settings.seed}/{task.key}".encode()).digest())
    held_out, training = tasks[: settings.held_out], tasks[settings.held_out :][: settings.limit]
    return Curriculum(tuple(sorted(training)), tuple(sorted(held_out)), replay)


def _load_replay(file: str | None) -> Replay:
    try:
        return Replay.load(Path(file).expanduser() if file else None)
    except (OSError, ValueError) as error:
        raise UsageError(f"reward.replay_file: {error}") from None

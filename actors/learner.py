"""One rank of the learner, as an actor."""

import importlib
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from actors.worker import SetupError, Worker
from configs.schema import Config
from hgemm.card import Card
from learner.samples import Sample, StepReport
from reward.tasks import Task


class LearnerActor(Worker):
    def prepare(self) -> None:
        for module in ("learner.learner", "rollout.policy", "rollout.warmup"):
            importlib.import_module(module)

    def create_policy(self, config: Config, directory: Path) -> str:
        from rollout.policy import create_policy

        try:
            return create_policy(config.policy, directory)
        except ValueError as error:
            raise SetupError(str(error)) from error

    def free_address(self) -> str:
        import ray

        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        with socket.create_server((host, 0)) as listener:
            return f"{host}:{listener.getsockname()[1]}"

    def start(self, rank: int, address: str | None, config: Config, base: str, reference_dir: Path) -> None:
        from learner.learner import Learner

        self._config, self._base = config, base
        try:
            self._learner = Learner(
                base,
                config.policy,
                config.learner,
                device=config.cluster.device,
                reference_dir=reference_dir,
                rank=rank,
                address=address,
            )
        except ValueError as error:
            raise SetupError(str(error)) from error
        self._end_turn()

    def begin_warmup(self, card: Card, tasks: Sequence[Task], schedules: Mapping[Task, Sequence[str]] | None) -> None:
        """Each rank makes the same examples from the same seeds, so the driver needs no tokenizer."""
        from rollout.prompts import Prompter

        self._prompter = Prompter.load(self._base, self._config.policy, self._config.rollout, card)
        self._tasks, self._schedules = tasks, schedules

    def warmup_step(self, seed: int) -> StepReport:
        from rollout.warmup import warmup_examples

        try:
            examples = warmup_examples(self._prompter, self._tasks, self._config.warmup.batch, seed, self._schedules)
        except ValueError as error:
            raise SetupError(str(error)) from error
        return self._learner.supervised_step([Sample.from_answer(e.prompt_ids, e.answer_ids) for e in examples])

    def update(self, samples: Sequence[Sample], progress: float, weights: Path) -> StepReport:
        """One GRPO step, published."""
        report = self._learner.grpo_step(samples, progress)
        self.publish(weights)
        return report

    def publish(self, weights: Path) -> None:
        self._learner.publish(weights)
        self._end_turn()

    def save_checkpoint(self, directory: Path) -> None:
        self._learner.save_checkpoint(directory)
        self._end_turn()

    def load_checkpoint(self, directory: Path) -> None:
        try:
            # DeepSpeed reads the path as a glob pattern, and would find nothing under a run called `[a]`.
            with tempfile.TemporaryDirectory() as folder:
                (plain := Path(folder, directory.name)).symlink_to(directory)
                self._learner.load_checkpoint(plain)
        except ValueError as error:
            raise SetupError(f"cannot resume from {directory}: {error}") from error
        self._end_turn()

    def close(self) -> None:
        self._learner.close()

    def _end_turn(self) -> None:
        if self._config.sleep_between_turns:
            self._learner.sleep()

"""What each stage of a run trains on, and how it is validated.

The stages train the same learner in turn, so each starts from the weights that the one before left.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from cluster.console import Console
from cluster.data.curriculum import Curriculum
from cluster.data.groups import Group
from cluster.data.objectives import Imitation, PolicyGradient
from cluster.data.self_imitation import SelfImitation
from cluster.data.warmup_data import episodes_to_imitate, taught_schedules
from cluster.errors import UsageError
from cluster.runs.run_dir import RunDirectory, read_json, write_json
from cluster.train.episode_runner import EpisodeRunner
from cluster.train.evaluation import Evaluator
from cluster.train.learner_client import LearnerClient
from cluster.train.novelty import Novelty
from cluster.train.operator_tasks import OperatorTasks
from cluster.train.seeding import seed_archive
from cluster.train.stages import Metrics, RlStage, SupervisedStage
from configs.schema import Config
from learner.samples import StepReport
from reward.tasks import Task
from rollout.episodes import Exemplar


@dataclass(kw_only=True)
class Recipe:
    config: Config
    run: RunDirectory
    curriculum: Curriculum
    runner: EpisodeRunner
    learner: LearnerClient
    operators: OperatorTasks
    evaluator: Evaluator
    novelty: Novelty
    console: Console
    starters: dict[Task, list[Exemplar]] | None = None

    async def prepare(self, name: str) -> RlStage | SupervisedStage:
        writes_cuda = self.config.rollout.form != "schedule"
        due = name != "pretrain" or self.config.seeds_first
        if writes_cuda and due and self.starters is None and not self.learner.in_last_stage:
            await self._seed()
        self.runner.roles.seeded.set()
        makers: dict[str, Callable[[str, int], Awaitable[RlStage | SupervisedStage]]] = {
            "pretrain": self._pretraining,
            "warmup": self._warm_up,
            "self_training": self._self_training,
            "general_rl": self._general_rl,
            "hgemm_rl": self._hgemm_rl,
        }
        return await makers[name](name, self.config.stage_steps[name])

    async def evaluate(self) -> None:
        self.novelty.report()
        await self.evaluator.evaluate(self.learner.step)

    async def _hgemm_rl(self, name: str, steps: int) -> RlStage:
        async def validate(step: int) -> Metrics:
            return await self.evaluator.validate() if step and self._validates_at(step) else {}

        return RlStage(
            name=name,
            steps=steps,
            tasks=self.curriculum,
            objective=PolicyGradient(self.config),
            self_imitation=SelfImitation(self.config.train, self.run.stage(name).episodes_file),
            validate=validate,
            metrics=lambda groups, report: self.novelty.metrics(groups),
        )

    async def _general_rl(self, name: str, steps: int) -> RlStage:
        async def validate(step: int) -> Metrics:
            return await self.operators.evaluate(step) if step in (0, steps) or self._validates_at(step) else {}

        return RlStage(
            name=name,
            steps=steps,
            tasks=self.operators.split,
            objective=PolicyGradient(self.config),
            self_imitation=SelfImitation(self.config.train, self.run.stage(name).episodes_file),
            validate=validate,
            metrics=lambda groups, report: self.operators.against_torch_compile(groups),
        )

    async def _self_training(self, name: str, steps: int) -> RlStage:
        """On the tasks of the RL that comes next."""

        def metrics(groups: Sequence[Group], report: StepReport) -> Metrics:
            correct = fmean(turn.verdict.ok for group in groups for turn in group.turns)
            return {"correct": correct, "examples": sum(map(bool, Imitation().samples(groups))), **report.metrics}

        tasks = self.operators.split if self.config.general.steps else self.curriculum
        return RlStage(name=name, steps=steps, tasks=tasks, objective=Imitation(), metrics=metrics)

    def _validates_at(self, step: int) -> bool:
        return bool(self.config.evaluation.every) and step % self.config.evaluation.every == 0

    async def _pretraining(self, name: str, steps: int) -> SupervisedStage:
        config, ranks, record = self.config, self.runner.roles.learner, self.run.stage(name).path / "text.json"
        text = await ranks.call("begin_pretraining", {task.key for task in self.curriculum.held_out})
        if not self.learner.step:
            write_json(record, text)
        elif (read_json(record) or {}).get("digest") != text["digest"]:
            raise UsageError(f"{config.corpus.dir} changed during pre-training: restore it, or give a new run.dir")
        self.console.say(
            f"Pre-training on {text['training']} functions, {text['described']} with a model-written description; "
            f"{text['validation']} are kept for validation, and {text['too_long']} do not fit the context."
        )

        async def validate(step: int) -> Metrics:
            due = step % config.pretrain.validate_every == 0 or step == steps
            return {"validation_loss": await ranks.call("validation_loss")} if due else {}

        take_step = partial(ranks.call, "pretraining_step")
        return SupervisedStage(name=name, steps=steps, take_step=take_step, validate=validate)

    async def _seed(self) -> None:
        """Products first and operators last, as the judge changes its worker between the two kinds."""
        config, judge, card = self.config, self.runner.judge, await asyncio.shield(self.runner.roles.card)
        tasks, kernels = self.curriculum.training, config.warmup.kernels
        starters = await seed_archive(tasks, card, config.train.starters, judge, self.console, kernels)
        if config.general.steps:
            await self.operators.vet()
            starters |= await seed_archive(
                self.operators.split.training, card, config.general.starters, judge, self.console
            )
        self.starters = starters

    async def _warm_up(self, name: str, steps: int) -> SupervisedStage:
        config, ranks = self.config, self.runner.roles.learner
        if config.warmup.episodes:
            episodes = episodes_to_imitate(config, self.curriculum)
            self.console.say(f"Warming up on {len(episodes)} good episodes of {config.warmup.episodes}.")
        else:
            await self._send_warmup_tasks()

        async def take_step(step: int) -> StepReport:
            rate = config.learner.supervised_learning_rate * (1 - config.warmup.anneal * step / steps)
            call: tuple[str, object] = "warmup_step", (seed := config.train.seed * steps + step)
            if config.warmup.episodes:
                drawn = random.Random(f"{config.train.seed}/warm-up/{step}").choices(episodes, k=config.warmup.batch)
                call = "supervised_step", [sample for episode in drawn for sample in episode.samples]
            work: list[Awaitable[Any]] = [ranks.call(*call, rate)]
            if self.starters:
                work.append(asyncio.to_thread(self.novelty.note_warmup, self.starters, seed))
            report: StepReport = (await asyncio.gather(*work))[0]
            return report

        return SupervisedStage(name=name, steps=steps, take_step=take_step)

    async def _send_warmup_tasks(self) -> None:
        config, curriculum, roles = self.config, self.curriculum, self.runner.roles
        tasks: Sequence[Task] = curriculum.training
        schedules: Mapping[Task, Sequence[str] | None] | None = None
        if config.warmup.teacher_shapes:
            schedules = await taught_schedules(config, curriculum, partial(self.console.progress, "asking the teacher"))
            tasks = list(schedules)
        elif curriculum.replay:
            schedules = {task: curriculum.schedules(task) for task in tasks}
        await roles.learner.call("begin_warmup", await asyncio.shield(roles.card), tasks, schedules, self.starters)

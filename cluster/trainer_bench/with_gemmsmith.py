"""A workload on the real driver, rollout and learner. Compiling and timing are stand-ins that take no time."""

import os
import sys
from pathlib import Path
from statistics import median
from typing import Any

from actors.classes import ActorClasses
from actors.learner import LearnerActor
from actors.rollout import RolloutActor
from actors.stand_ins import StandInCompiler, StandInGpuJudge, StandInLearner
from cluster.console import Console
from cluster.runs.metrics_log import read_rows
from cluster.train.launch import Launch
from cluster.train.preflight import read_config
from cluster.trainer_bench.workloads import GROUP_SIZE, LEARNING_RATE, LORA_ALPHA, CardLock, Workload, figures
from configs.schema import Config
from reward.records import Candidate
from reward.tasks import product_of
from rollout.engines.base import Completion, Engine, Request
from rollout.episodes import Episode, Turn
from rollout.prompts import Prompt, Prompter
from rollout.sampler import Sampler

_FIGURES = ("phase/rollout_s", "phase/learner_s", "phase/publish_s", "learner/peak_share")


class _WorkloadSampler(Sampler):
    """The task only says which prompt to take, and any answer is a candidate."""

    def __init__(self, engine: Engine, prompter: Prompter, workload: Workload) -> None:
        super().__init__(engine, prompter)
        self._lengths = workload.lengths()
        self._prompts = [tuple(prompter.tokenizer.encode(text)) for text in workload.prompts(prompter.tokenizer)]

    def _prompt(self, episode: Episode) -> Prompt:
        """Rotated by the version, so that no step finds its prompts cached, even if the weights never change."""
        tokens, shift = self._prompts[product_of(episode.task).m // 64 - 1], self.engine.version
        return Prompt(tokens[shift:] + tokens[:shift], None, 0)

    def _request(self, episode: Episode, prompt: Prompt, heating: float) -> Request:
        return Request(prompt_ids=prompt.token_ids, seed=episode.seed, max_tokens=next(self._lengths))

    def _read(self, episode: Episode, prompt: Prompt, completion: Completion) -> Turn:
        answer = self.prompter.decode_answer(completion.token_ids)
        return Turn(prompt_ids=prompt.token_ids, completion=completion, answer=answer, candidate=Candidate(answer))


class _Gate(Console):
    """Holds the driver after the steps that warm up, until it has the card."""

    def __init__(self, workload: Workload, lock: CardLock) -> None:
        super().__init__(sys.stderr)
        self._warm_steps, self._lock = workload.warm_steps, lock

    def progress(self, phase: str, done: int, total: int, detail: str = "") -> None:
        super().progress(phase, done, total, detail)
        if phase == "training" and done == self._warm_steps:
            self._lock.take()


def measure(workload: Workload, folder: Path, lock: CardLock) -> dict[str, float]:
    # Alone, the rollout has the card to itself, as on a cluster. Ray is told of two more, for the stand-ins.
    card = os.environ.pop("CUDA_VISIBLE_DEVICES", "0") if not workload.lora_rank else None

    class Rollout(RolloutActor):
        def prepare(self) -> None:
            os.environ.update({"CUDA_VISIBLE_DEVICES": card} if card else {})
            super().prepare()

        def _start(self, *arguments: Any) -> None:
            super()._start(*arguments)
            self._sampler = _WorkloadSampler(self._sampler.engine, self._sampler.prompter, workload)

        async def _load(self, *arguments: Any) -> None:
            if workload.lora_rank:
                await super()._load(*arguments)
            else:
                self._sampler.engine.version = arguments[0].version

    class IdleLearner(StandInLearner):
        def create_policy(self, config: Config, directory: Path) -> str:
            return str(config.policy.model)

    learner = LearnerActor if workload.lora_rank else IdleLearner
    classes = ActorClasses(learner=learner, rollout=Rollout, compile=StandInCompiler, gpu_judge=StandInGpuJudge)
    gate = _Gate(workload, lock)
    launch = Launch(_config(workload, folder), gate, classes=classes, gpus=3 if card else 1)
    launch.execute()
    rows = [row for row, _ in read_rows(launch.run.metrics_file)][workload.timed]
    tokens = sum(row["batch/answers"] * row["batch/answer_tokens"] for row in rows)
    phases = {name.rpartition("/")[2]: median(row[name] for row in rows) for name in _FIGURES if name in rows[0]}
    return figures([row["time/step_s"] for row in rows], tokens) | phases


def _config(workload: Workload, folder: Path) -> Config:
    settings = {
        "run.dir": folder / "run",
        "run.checkpoint_every": workload.total_steps,
        "tracking.uri": f"sqlite:///{folder}/mlflow.db",
        "tracking.upload_policy": False,
        "tasks.shapes": ",".join(f"{64 * (group + 1)}x64x64" for group in range(workload.groups)),
        "tasks.held_out": 0,
        "policy.model": workload.model(folder),
        "policy.random_weights": workload.sizes is not None,
        "policy.context_tokens": workload.context_tokens,
        "policy.lora_rank": workload.lora_rank,
        "policy.lora_alpha": LORA_ALPHA,
        "warmup.steps": 0,
        "train.steps": workload.total_steps,
        "train.groups": workload.groups,
        "train.group_size": GROUP_SIZE,
        "train.staleness": workload.staleness,
        "learner.minibatches": 1,
        "learner.learning_rate": LEARNING_RATE,
        "learner.micro_batch_tokens": workload.micro_batch_tokens,
        "rollout.grammar": False,
        "rollout.merge_adapter": workload.sizes is None,
        "rollout.max_answer_tokens": workload.answer_tokens,
        "rollout.max_sequences": workload.answers * (workload.staleness + 1),
        "rollout.gpu_memory_share": workload.vllm_share,
        "rollout.engine_options.kv_cache_memory_bytes": workload.cache_bytes,
        "reward.source": "live",
        "cluster.address": "local",
        "cluster.device": workload.device,
        "cluster.share_gpu": bool(workload.lora_rank),
        "cluster.resident": bool(workload.lora_rank),
    }
    return read_config("smollm", [f"{key}={value}" for key, value in settings.items()])

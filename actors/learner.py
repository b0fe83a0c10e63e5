"""One rank of the learner, as an actor."""

import socket
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from actors.imports import hide, import_with_transformers
from actors.shared_files import Offer, offer
from actors.worker import SetupError, Worker
from configs.schema import Config
from hgemm.card import Card, detect_card
from learner.custom import CustomFileError
from learner.samples import Sample, StepReport, pack
from reward.tasks import Task
from rollout.chat import Chat
from rollout.corpus.examples import PretrainingText
from rollout.corpus.store import Corpus
from rollout.episodes import Exemplar
from rollout.prompts import Prompter
from rollout.tokenizer import load_tokenizer
from rollout.warmup import Example, composed_examples, kernel_examples, warmup_examples


class LearnerActor(Worker):
    needs_run_directory = True

    def prepare(self) -> None:
        hide("mlflow")  # DeepSpeed would import it, for its autotuner.
        import_with_transformers("learner.learner")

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

        self._config, self._base, self._rank = config, base, rank
        self._card = detect_card() if config.cluster.device == "cuda" else None
        try:
            self._learner = Learner(
                base,
                config.policy,
                config.learner,
                device=config.cluster.device,
                reference_dir=reference_dir,
                tokenizer=None if config.policy.random_weights else load_tokenizer(base),
                max_answer_tokens=config.rollout.max_answer_tokens,
                rank=rank,
                address=address,
            )
        except ValueError as error:
            raise SetupError(str(error)) from error
        self._end_turn()

    def begin_pretraining(self, held_out: Collection[str]) -> dict[str, Any]:
        """Returns a summary of the text. `held_out` has the keys of the tasks whose kernels must stay out of it."""
        config = self._config
        try:
            self._text = PretrainingText(
                Corpus.open(Path(str(config.corpus.dir))).pieces(without=held_out),
                Chat.load(self._base, config.rollout.chat_options),
                context_tokens=config.policy.context_tokens,
                references=config.pretrain.references,
                validation=config.pretrain.validation,
                seed=config.train.seed,
            )
        except ValueError as error:
            raise SetupError(str(error)) from error
        return self._text.summary

    def pretraining_step(self, step: int) -> StepReport:
        settings = self._config.pretrain
        return self.supervised_step(self._packed(self._text.batch(step, settings.batch)), settings.learning_rate)

    def validation_loss(self) -> float:
        loss = self._learner.validation_loss(self._packed(self._text.validation))
        self._end_turn()
        return loss

    def begin_warmup(
        self,
        card: Card,
        tasks: Sequence[Task],
        schedules: Mapping[Task, Sequence[str]] | None,
        starters: Mapping[Task, Sequence[Exemplar]] | None,
    ) -> None:
        """Each rank makes the same examples from the same seeds, so the driver needs no tokenizer."""
        self._prompter = Prompter.load(self._base, self._config.policy, self._config.rollout, card)
        self._tasks, self._schedules, self._starters = tasks, schedules, starters
        self._composer = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Sample]]] = {}

    def warmup_step(self, seed: int, learning_rate: float) -> StepReport:
        """The next seed's examples are made meanwhile, as a small model's update is not much longer than that."""
        batch = self._ahead.get(seed) or self._composer.submit(self._warmup_samples, seed)
        self._ahead = {seed + 1: self._composer.submit(self._warmup_samples, seed + 1)}
        return self.supervised_step(batch.result(), learning_rate)

    def supervised_step(self, samples: Sequence[Sample], learning_rate: float | None = None) -> StepReport:
        report = self._learner.supervised_step(samples, learning_rate)
        self._end_turn()
        return self._with_speed(report)

    def update(self, samples: Sequence[Sample], progress: float) -> StepReport:
        """One GRPO step. `share_weights` follows in the same turn."""
        try:
            return self._with_speed(self._learner.grpo_step(samples, progress))
        except CustomFileError as error:
            raise SetupError(f"{error}. Once it is mended, the same command resumes") from error

    def share_weights(self) -> Offer:
        """The ranks take turns, which spreads a version over their nodes."""
        pieces = islice(enumerate(self._learner.weights.pieces()), self._rank, None, self._config.learner.ranks)
        yield from offer((number, file, content.cpu().numpy()) for number, (file, content) in pieces)
        self._end_turn()

    def publish(self, weights: Path) -> None:
        self._learner.weights.publish(weights)
        self._end_turn()

    def start_checkpoint(self, directory: Path) -> None:
        self._learner.start_checkpoint(directory)

    def finish_checkpoint(self, wait: bool) -> dict[str, str] | None:
        return self._learner.finish_checkpoint(wait)

    def load_checkpoint(self, directory: Path) -> None:
        try:
            self._learner.load_checkpoint(directory)
        except ValueError as error:
            raise SetupError(f"cannot resume from {directory}: {error}") from error
        self._end_turn()

    def close(self) -> None:
        self._learner.close()

    def _warmup_samples(self, seed: int) -> list[Sample]:
        count, exemplars = self._config.warmup.batch, self._config.train.exemplars
        try:
            if self._starters is None:
                examples = warmup_examples(self._prompter, self._tasks, count, seed, self._schedules, exemplars)
            else:
                make = composed_examples if self._config.warmup.kernels == "composed" else kernel_examples
                examples = make(self._prompter, self._starters, count, seed, exemplars)
        except ValueError as error:
            raise SetupError(str(error)) from error
        return _samples(examples)

    def _with_speed(self, report: StepReport) -> StepReport:
        work = report.work
        assert work is not None
        tflops = work.flops / work.seconds / self._config.learner.ranks / 1e12
        speed = {"compute_s": work.seconds, "tokens_per_s": work.tokens / work.seconds, "tflops": tflops}
        if self._card and self._card.peak_is_known:
            speed["peak_share"] = tflops / self._card.peak_tflops
        return replace(report, metrics=report.metrics | speed)

    def _packed(self, examples: Sequence[Example]) -> list[Sample]:
        return pack(_samples(examples), self._config.policy.context_tokens)

    def _end_turn(self) -> None:
        if self._config.sleep_between_turns:
            self._learner.sleep()


def _samples(examples: Sequence[Example]) -> list[Sample]:
    return [Sample.from_answer(example.prompt_ids, example.answer_ids) for example in examples]

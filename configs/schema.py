"""The whole configuration of a run."""

import re
from dataclasses import dataclass, field
from typing import Literal

from configs.bounds import require_not_negative, require_positive
from configs.cluster import ClusterConfig
from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from configs.recipe import CorpusConfig, GeneralConfig, PretrainConfig, SelfTrainingConfig
from configs.reward import JudgeConfig, ScoreConfig
from configs.rollout import RolloutConfig


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    name: str | None = None
    """By default the last part of `dir`, or else the name of the preset or file."""
    dir: str | None = None
    """By default `runs/NAME`. Every node must see it."""
    checkpoint_every: int = 20
    keep_checkpoints: int = 2
    keep_weights: int = 2
    """Published versions to keep. Those that a replica may still be using are kept as well."""
    keep_every: int = 0
    """Every Nth step of HGEMM RL is saved from pruning, with its policy. 0 saves none."""
    keep_best: bool = True
    """So is the step with the best held-out speed, among those that `evaluation.every` validates."""
    start_from: str | None = None
    """Another run, whose weights and optimiser this one begins with."""
    start_step: str = "last"
    """Of that run: `last`, `best`, or the number of a kept step."""
    max_minutes: float | None = None
    """After this long, a command stops the run at a checkpoint."""

    def __post_init__(self) -> None:
        require_positive(self, "checkpoint_every", "keep_checkpoints", "keep_weights", "max_minutes")
        require_not_negative(self, "keep_every")
        if self.name is not None and not re.fullmatch(r"[^/\\\0]*[^/\\\0.\s][^/\\\0]*", self.name):
            raise ValueError(f"name {self.name!r} cannot name a folder: leave out slashes, or set run.dir instead")
        if self.dir is not None and not self.dir.strip():
            raise ValueError("dir is empty: give a folder")


@dataclass(frozen=True, kw_only=True)
class TasksConfig:
    shapes: tuple[str, ...] = ()
    """`grid`, `llm`, MxNxK values or files. By default the grid, or with replay every recorded shape."""
    dtype: Literal["fp16", "bf16"] = "fp16"
    layout: Literal["tn", "nn"] = "tn"
    accumulator: Literal["fp32", "fp16"] = "fp32"
    epilogue: Literal["none", "bias", "residual", "swiglu"] = "none"
    max_volume: int | None = None
    """Leaves out shapes whose M·N·K is greater."""
    held_out: int = 16
    """How many shapes are kept from training, for the evaluation. 0 skips it."""
    held_out_shapes: tuple[str, ...] = ()
    """Names the shapes to hold out, as `shapes` does. `held_out` is then not used."""
    limit: int | None = None
    """The most shapes to train on."""
    widen_steps: int = 0
    """RL starts on the smallest quarter of the shapes, and widens to all of them over this many steps."""
    seed: int = 0
    """Decides which shapes are held out and which fall within the limit."""

    def __post_init__(self) -> None:
        require_positive(self, "max_volume", "limit")
        require_not_negative(self, "held_out", "widen_steps")


@dataclass(frozen=True, kw_only=True)
class WarmupConfig:
    steps: int = 60
    """Supervised steps, by default on random legal schedules or starter kernels, which teach the form and not speed."""
    batch: int = 32
    kernels: Literal["starters", "composed"] = "starters"
    """What teaches CUDA: the few starters that were judged, or short kernels that are composed afresh."""
    episodes: str | None = None
    """A run whose best episodes are imitated instead: rejection fine-tuning."""
    teacher_shapes: int = 0
    """Imitates instead what a regression model of `reward.replay_file` suggests for this many random shapes."""
    anneal: bool = False
    """Over the warm-up, lowers its learning rate to nothing."""

    def __post_init__(self) -> None:
        require_not_negative(self, "steps", "teacher_shapes")
        require_positive(self, "batch")
        if self.episodes and self.teacher_shapes:
            raise ValueError("episodes and teacher_shapes are two kinds of warm-up: choose one")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 100
    groups: int = 16
    """Tasks in a step."""
    group_size: int = 8
    """Episodes on each task."""
    staleness: int = 0
    """How many updates old the policy that sampled an episode may be when it is trained on. 0 is synchronous."""
    dynamic_sampling: int = 0
    """The most groups in a step that are replaced by new ones because their answers all scored alike."""
    self_imitation: int = 0
    """Supervised updates after each RL step, on the best episodes that the stage has found for each task."""
    self_imitation_batch: int = 32
    exemplars: int = 0
    """Scored kernels from the archive that a prompt shows."""
    best_exemplar: bool = False
    """The first exemplar is always the task's fastest kernel."""
    bare_share: float = 0.0
    """The share of groups that are shown no exemplars."""
    borrowed_share: float = 0.0
    """The share of groups that are shown those of the nearest other shape, as a held-out shape is."""
    references: int = 0
    """Pieces of the corpus that a prompt shows, as far as they fit."""
    starters: int = 6
    """With the `source` and `edit` forms, how many starter kernels are judged for each task before the warm-up."""
    patience: int = 20
    """The run stops after this many steps in a row without a correct kernel. 0 never stops it."""
    discount: float = 0.4
    """The share of a later turn's reward that the turn before it earns."""
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "steps", "groups", "self_imitation_batch")
        require_not_negative(self, "self_imitation")
        require_not_negative(
            self, "staleness", "dynamic_sampling", "exemplars", "references", "starters", "patience", "seed"
        )
        require_not_negative(self, "bare_share", "borrowed_share")
        if self.bare_share + self.borrowed_share > 1:
            raise ValueError("bare_share and borrowed_share add up to more than 1: lower one")
        if self.group_size < 2:
            raise ValueError(f"group_size must be at least 2, not {self.group_size}: GRPO compares a task's answers")
        if not 0 <= self.discount <= 1:
            raise ValueError(f"discount must be from 0 to 1, not {self.discount}")


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    source: Literal["live", "replay"] = "live"
    replay_file: str | None = None
    """Timings from `gemmsmith record`, or the name of a shipped recording. By default `h100_replay`."""
    replicas: int = 1
    """With live rewards, each has a GPU."""
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)

    def __post_init__(self) -> None:
        require_positive(self, "replicas")


@dataclass(frozen=True, kw_only=True)
class CompileConfig:
    replicas: int = 1
    workers: int | None = None
    """Compiler processes in each replica. By default `cluster.compile.cpus`, or without a cluster one a core."""

    def __post_init__(self) -> None:
        require_positive(self, "replicas", "workers")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    every: int = 0
    """Steps between looks at the held-out shapes. 0 looks only at the end."""
    search_schedules: int = 192
    """With live rewards, how many schedules enter the search for the best single one. 0 skips it."""

    def __post_init__(self) -> None:
        require_not_negative(self, "every", "search_schedules")


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    uri: str | None = None
    """An MLflow server or database. By default MLFLOW_TRACKING_URI, or else an SQLite file."""
    experiment: str = "gemmsmith"
    upload_policy: bool = True
    flush_timeout_s: float = 60.0
    """How long a run that has ended waits for an MLflow that does not answer."""

    def __post_init__(self) -> None:
        require_not_negative(self, "flush_timeout_s")
        if self.uri is not None and not re.match(r"[\w+-]+://|databricks|arn:", self.uri):
            raise ValueError("uri needs a scheme: write http://HOST:PORT for a server, or sqlite:///PATH for a file")
        if not self.experiment.strip():
            raise ValueError("experiment is empty: give a name")


@dataclass(frozen=True, kw_only=True)
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    tasks: TasksConfig = field(default_factory=TasksConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    corpus: CorpusConfig = field(default_factory=CorpusConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    warmup: WarmupConfig = field(default_factory=WarmupConfig)
    self_training: SelfTrainingConfig = field(default_factory=SelfTrainingConfig)
    general: GeneralConfig = field(default_factory=GeneralConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    compile: CompileConfig = field(default_factory=CompileConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)

    def __post_init__(self) -> None:
        if self.replay and self.rollout.form != "schedule":
            raise ValueError(f"replay holds only schedules: rollout.form={self.rollout.form} needs reward.source=live")
        if self.cluster.share_gpu and (self.learner.ranks > 1 or self.rollout.tensor_parallel > 1):
            raise ValueError("cluster.share_gpu is for one GPU: set learner.ranks and rollout.tensor_parallel to 1")
        if self.policy.model is not None and self.cluster.device == "cuda" and self.rollout.engine != "vllm":
            raise ValueError("a pretrained model on a GPU is sampled by vLLM: set rollout.engine=vllm")
        if self.general.steps and self.rollout.form == "schedule":
            raise ValueError("operators have no schedules: general.steps needs rollout.form=source or edit")
        if self.general.steps and self.rollout.form == "edit" and (self.general.problems or self.general.test_problems):
            raise ValueError("a KernelBench problem has no starter kernel to edit: set rollout.form=source")
        if self.warmup.teacher_shapes and self.rollout.form != "schedule":
            raise ValueError("a teacher suggests schedules: warmup.teacher_shapes needs rollout.form=schedule")
        if self.warmup.kernels == "composed" and self.rollout.form == "schedule":
            raise ValueError("composed kernels are CUDA files: warmup.kernels needs rollout.form=source or edit")
        gain = self.reward.score.gain_weight * (self.reward.score.kind == "improvement")
        if self.rollout.turns > 1 and gain * self.train.discount >= 1:
            raise ValueError(
                "a slow first turn would pay, by making room for a gain: "
                "keep reward.score.gain_weight times train.discount under 1"
            )
        if self.uses_corpus and not self.corpus.dir:
            raise ValueError("pretrain.steps and train.references need corpus.dir: make one with `gemmsmith corpus`")

    @property
    def uses_corpus(self) -> bool:
        return bool(self.pretrain.steps or self.train.references)

    @property
    def stage_steps(self) -> dict[str, int]:
        """The stages that are not skipped, in order."""
        steps = {name: getattr(self, name).steps for name in ("pretrain", "warmup", "self_training")}
        steps["general_rl"] = self.general.steps
        return {name: count for name, count in steps.items() if count} | {"hgemm_rl": self.train.steps}

    @property
    def staged(self) -> bool:
        """More than a warm-up on schedules precedes RL, so the stages have checkpoints and MLflow runs of their own."""
        return bool(self.pretrain.steps or self.self_training.steps) or self.rollout.form != "schedule"

    @property
    def replay(self) -> bool:
        return self.reward.source == "replay"

    @property
    def seeds_first(self) -> bool:
        """The starters are judged before vLLM starts, since the judge cannot work beside its start and the learner can.

        Operators' starters take too long for that.
        """
        return bool(self.cluster.resident) and self.rollout.form != "schedule" and not self.general.steps

    @property
    def sleep_between_turns(self) -> bool:
        """vLLM takes most of a card's memory, so on a shared one each role gives its own back, unless all fit."""
        return self.cluster.share_gpu and self.rollout.engine == "vllm" and not self.cluster.resident

"""Everything about a run that can be checked or settled before Ray starts."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from cluster.data.curriculum import Curriculum
from cluster.data.warmup_data import check_episodes, episodes_to_imitate
from cluster.errors import UsageError, as_usage_errors
from cluster.quiet import hide_secrets_of, redact, silence_telemetry
from cluster.runs.run_dir import RunDirectory, runs_root
from configs.loader import ConfigError, load_config
from configs.schema import Config
from hgemm.card import gpu_count, memory_bytes
from learner.custom import load_custom
from rollout.budget import token_budget
from rollout.chat import Chat
from rollout.corpus.examples import split_by_file
from rollout.corpus.store import Corpus
from rollout.engines.vllm_options import merges_adapter, why_unusable
from rollout.policy import create_policy, small_tokenizer


def read_config(source: str, overrides: list[str]) -> Config:
    """The config that a command line gives, with the run's name filled in."""
    try:
        config = load_config(source, overrides)
    except ConfigError as error:
        raise UsageError(redact(str(error))) from None
    hide_secrets_of(config.tracking.uri or "")
    name = config.run.name or (Path(config.run.dir).absolute().name if config.run.dir else Path(source).stem)
    return replace(config, run=replace(config.run, name=name))


def anchor(config: Config) -> Config:
    """Makes the paths absolute that actors will open."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    model, episodes = config.policy.model, config.warmup.episodes
    return replace(
        config,
        run=replace(config.run, dir=absolute(config.run.dir or str(runs_root() / str(config.run.name)))),
        corpus=replace(config.corpus, dir=config.corpus.dir and absolute(config.corpus.dir)),
        warmup=replace(config.warmup, episodes=episodes and str(RunDirectory.find(episodes).path.absolute())),
        general=replace(
            config.general,
            problems=config.general.problems and absolute(config.general.problems),
            test_problems=config.general.test_problems and absolute(config.general.test_problems),
        ),
        policy=replace(config.policy, model=absolute(model) if model and Path(absolute(model)).is_dir() else model),
    )


def check_machine(config: Config) -> int:
    """For a run that has this machine alone. Returns how many GPUs to give Ray."""
    from cluster.jobs.planning import gpus_needed  # It imports PyTorch, which `submit` does without.

    roles = {role: count for role, count in gpus_needed(config).items() if count}
    found = gpu_count() if roles else 0
    if roles and not found:
        raise UsageError(
            f"no NVIDIA GPU was found, and this config needs one ({', '.join(roles)}): "
            "check `nvidia-smi`, or run `gemmsmith train quickstart`, which needs none"
        )
    if not config.cluster.share_gpu and sum(roles.values()) > found:
        listing = ", ".join(f"{count} for {role}" for role, count in roles.items())
        raise UsageError(
            f"this config needs {sum(roles.values())} GPUs ({listing}) and there are {found}: "
            "set cluster.share_gpu=true, use fewer replicas, or submit it to a cluster"
        )
    if config.rollout.engine == "vllm" and importlib.util.find_spec("vllm") is None:
        raise UsageError("rollout.engine is vllm, which is not installed: run `pip install '.[vllm]'` in the checkout")
    return min(found, 1) if config.cluster.share_gpu else found


def check_model(config: Config, run: RunDirectory, curriculum: Curriculum) -> None:
    """That it exists, and that its context holds the prompts. Those of a small Llama for schedules are tiny."""
    policy, exemplars = config.policy, config.train.exemplars
    _check_engine(config)
    if policy.model is None and config.rollout.form == "schedule" and not (exemplars or config.warmup.episodes):
        return
    silence_telemetry()
    try:
        base = create_policy(policy, run.base_policy) if policy.model else None
        chat = Chat.load(base) if base else Chat(small_tokenizer(policy))
    except (OSError, ValueError) as error:
        raise UsageError(str(error).partition("\n")[0]) from None
    if base and merges_adapter(policy, config.rollout):
        from transformers import AutoConfig

        _check_engine(config, AutoConfig.from_pretrained(base).model_type)
    budget = token_budget(
        chat, curriculum.tasks, config.rollout, policy.context_tokens, exemplars, config.warmup.kernels
    )
    if problem := budget.problem:
        raise UsageError(problem)
    if config.warmup.episodes:
        check_episodes(episodes_to_imitate(config, curriculum), chat, policy.context_tokens)


def _check_engine(config: Config, model_type: str | None = None) -> None:
    rollout, device = config.rollout, config.cluster.device
    if rollout.engine == "vllm" and (problem := why_unusable(config.policy, rollout, device, model_type)):
        raise UsageError(problem)


def check_advantage_file(config: Config) -> None:
    """The learner's ranks check `learner.loss_file` as they start, since it may import PyTorch."""
    with as_usage_errors():
        if config.learner.advantage_file:
            load_custom("advantage", config.learner.advantage_file)


def settle_residency(config: Config, curriculum: Curriculum, *, embedded: bool) -> Config:
    """Decides whether vLLM and the learner stay on the GPU that they share.

    If they do, vLLM is told the size of its cache. It would otherwise measure the card's free memory, and could not
    start while the learner works.
    """
    cluster, rollout = config.cluster, config.rollout
    if not (cluster.share_gpu and rollout.engine == "vllm" and cluster.device == "cuda") or cluster.resident is False:
        return config
    from cluster.jobs.planning import GIB, make_plan  # Imports PyTorch.

    plan = make_plan(config, curriculum.tasks, memory_bytes() if embedded else round(cluster.gpu_gib * GIB))
    if not plan.resident:
        return config
    if plan.cache_bytes <= 0:
        raise UsageError(f"rollout.gpu_memory_share={rollout.gpu_memory_share} leaves vLLM no cache: raise it")
    options = {"kv_cache_memory_bytes": plan.cache_bytes, **rollout.engine_options}
    return replace(config, cluster=replace(cluster, resident=True), rollout=replace(rollout, engine_options=options))


def check_corpus(config: Config, curriculum: Curriculum) -> None:
    if not config.uses_corpus:
        return
    try:
        pieces = Corpus.open(Path(str(config.corpus.dir))).pieces(without={task.key for task in curriculum.held_out})
        if config.pretrain.steps:
            split_by_file(pieces, config.pretrain.validation)
    except (OSError, ValueError) as error:
        raise UsageError(f"corpus.dir: {error}") from None
    retrieves = config.train.references or config.pretrain.references
    if retrieves and importlib.util.find_spec("bm25s") is None:
        raise UsageError("references are found by bm25s, which is not installed: run `pip install bm25s`")

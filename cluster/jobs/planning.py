"""What a config needs of GPUs, host memory, disk and context. All of it is arithmetic, and nothing is measured."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from cluster.errors import UsageError
from cluster.jobs.model_facts import read_model
from configs.loader import flatten
from configs.reward import SHARED_GPU_CACHE_BYTES
from configs.schema import Config
from learner.footprint import FP32, Architecture, Footprint, element_bytes, learner_footprint
from learner.weights import PIECE_BYTES, PIECES_HELD
from reward.tasks import OperatorTask, Task
from rollout.budget import TokenBudget, token_budget
from rollout.engines.vllm_options import merges_adapter, why_unusable

GIB = 2**30
CONTEXT_BYTES = GIB // 2
"""An allowance for each process's CUDA context."""
PROCESS_BYTES = 2 * GIB
"""An allowance of host memory for each actor's Python, PyTorch and libraries."""
RESERVE = 1.1
"""The allocator holds more than it has handed out."""
_PREFILL_TOKENS = 8192
MAX_COUNT = 10**12
# These set the length of a text that is built, or the work of building a tokenizer.
_LIMITS = {"train.exemplars": 256, "policy.merges": 1 << 20, "policy.phrase_characters": 1 << 20}


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: Architecture
    trained: int
    gpus: dict[str, int]
    total_gpus: int
    learner: Footprint
    gpu_bytes: dict[str, int]
    """For each role, the least that one of its GPUs must have."""
    host_bytes: dict[str, int]
    """For each role, what its largest actor needs."""
    total_host_bytes: int
    disk_bytes: dict[str, int]
    cached_sequences: int | None
    """How many full contexts a vLLM replica holds at once."""
    cache_bytes: int
    """What vLLM's share of a GPU leaves for its cache."""
    resident: bool
    """vLLM and the learner share a GPU, and neither gives back its memory."""
    tokens: TokenBudget
    tokens_counted: bool
    """By the model's tokenizer, and not estimated."""
    problems: list[str]


def gpus_needed(config: Config) -> dict[str, int]:
    """By role, as if none were shared."""
    on_gpu = config.cluster.device == "cuda"
    return {
        "learner": on_gpu * config.learner.ranks,
        "rollout": on_gpu * config.rollout.replicas * config.rollout.tensor_parallel,
        "reward": (not config.replay) * config.reward.replicas,
    }


def make_plan(config: Config, tasks: Sequence[Task], card_bytes: int) -> Plan:
    for key, value in flatten(asdict(config)).items():
        if isinstance(value, int) and value > _LIMITS.get(key, MAX_COUNT) and not key.endswith(("seed", "max_volume")):
            raise UsageError(f"{key} is too large to plan for: the limit is {_LIMITS.get(key, MAX_COUNT):,}")
    model, chat = read_model(config.policy)
    policy, rollout, device = config.policy, config.rollout, config.cluster.device
    learner = learner_footprint(model, policy, config.learner, device)
    size, trained = element_bytes(policy, device), model.trained
    gpus = gpus_needed(config)

    sampler, sequence = _sampler_bytes(model, config)
    vllm = rollout.engine == "vllm" and device == "cuda"
    sequences = 1 if vllm else min(rollout.max_sequences, config.train.groups * config.train.group_size)
    if not vllm and rollout.form == "schedule":  # Its cache grows with the text, which is far short of the context.
        sequence = sequence * min(4 * rollout.max_answer_tokens, policy.context_tokens) // policy.context_tokens
    sampling = sampler + sequences * sequence
    active = {
        "learner": round(RESERVE * learner.peak),
        "rollout": round(sampling / rollout.gpu_memory_share) if vllm else sampling,
        "reward": max(map(_judge_bytes, tasks)),
    }
    idle = {
        "learner": learner.weights + learner.state - learner.frozen * _offloads(config),
        "rollout": 0 if config.sleep_between_turns else sampler,
        "reward": active["reward"] + SHARED_GPU_CACHE_BYTES,
    }
    used = [role for role, count in gpus.items() if count]
    vllm_bytes = rollout.replicas * round(rollout.gpu_memory_share * card_bytes)
    claimed = idle | {"learner": active["learner"], "rollout": vllm_bytes}
    all_fit = RESERVE * sum(claimed[role] + CONTEXT_BYTES for role in used) <= card_bytes
    wish = config.cluster.resident
    if resident := vllm and config.cluster.share_gpu and (all_fit if wish is None else wish):
        config, idle = replace(config, cluster=replace(config.cluster, resident=True)), claimed
    beside = {
        role: sum(idle[other] + CONTEXT_BYTES for other in used if other != role and config.cluster.share_gpu)
        for role in used
    }
    gpu_bytes = {role: active[role] + CONTEXT_BYTES + beside[role] for role in used}

    tokens = token_budget(chat, tasks, rollout, policy.context_tokens, config.train.exemplars, config.warmup.kernels)
    problems = [tokens.problem] if tokens.problem else []
    problems += _model_problems(model, config)
    for role, needed in gpu_bytes.items():
        if needed > card_bytes:
            problems.append(
                f"the {role} role needs {needed / GIB:.1f} GiB of a GPU's {card_bytes / GIB:.1f}: {_FIX[role]}"
            )
    if vllm and (free := 1 - (beside["rollout"] + CONTEXT_BYTES) / card_bytes) < rollout.gpu_memory_share:
        problems.append(
            f"the other roles leave vLLM {max(free, 0):.2f} of the GPU, not {rollout.gpu_memory_share}: "
            "lower rollout.gpu_memory_share, or set learner.offload_when_idle"
        )

    host, total_host = _host_bytes(model, config, learner, sampling)
    return Plan(
        model=model,
        trained=trained,
        gpus=gpus,
        total_gpus=min(1, len(used)) if config.cluster.share_gpu else sum(gpus.values()),
        learner=learner,
        gpu_bytes=gpu_bytes,
        host_bytes=host,
        total_host_bytes=total_host,
        disk_bytes=_disk_bytes(model, config, size),
        cached_sequences=max(0, int(rollout.gpu_memory_share * card_bytes - sampler) // sequence) if vllm else None,
        cache_bytes=round(rollout.gpu_memory_share * card_bytes) - sampler - 2 * CONTEXT_BYTES,  # And its graphs.
        resident=resident,
        tokens=tokens,
        tokens_counted=chat is not None,
        problems=problems,
    )


_FIX = {
    "learner": "use more learner.ranks with zero_stage=3, activation_checkpointing, or fewer micro_batch_tokens",
    "rollout": "raise rollout.tensor_parallel, or lower policy.context_tokens",
    "reward": "set tasks.max_volume",
}


def _offloads(config: Config) -> bool:
    return config.learner.offload_when_idle and config.sleep_between_turns


def _sampler_bytes(model: Architecture, config: Config) -> tuple[int, int]:
    """On one of a replica's GPUs: the weights with a forward pass, and the cache of one full context."""
    policy, shards = config.policy, config.rollout.tensor_parallel
    size = element_bytes(policy, config.cluster.device)
    weights = size * (model.parameters + model.adapter) // shards
    passing = _PREFILL_TOKENS * size * (3 * model.feed_forward // shards + 4 * model.width)
    logits = 3 * FP32 * model.vocabulary * config.rollout.max_sequences
    cache = 2 * size * model.layers * max(model.key_value_width // shards, model.head_size)
    return weights + passing + logits, cache * policy.context_tokens


def _judge_bytes(task: Task) -> int:
    """An allowance: the operands and the result, in half precision and in the reference's fp64."""
    if isinstance(task, OperatorTask) and task.large:  # Its private sets are on the host.
        return sum(10 * tensor.elements for tensor in (*task.inputs, task.output))
    if isinstance(task, OperatorTask):  # And four private sets, each with its reference in fp32.
        return sum(6 * tensor.bytes + (8 + 4 * FP32) * tensor.elements for tensor in (*task.inputs, task.output))
    return (2 + 8) * sum(rows * columns for rows, columns in task.gemm.dims.values())


def _model_problems(model: Architecture, config: Config) -> list[str]:
    problems = []
    rollout, device = config.rollout, config.cluster.device
    if rollout.engine == "vllm" and (problem := why_unusable(config.policy, rollout, device, model.model_type)):
        problems.append(problem)
    if model.context_tokens and config.policy.context_tokens > model.context_tokens:
        problems.append(f"the model reads {model.context_tokens} tokens at most: lower policy.context_tokens")
    if model.heads % config.rollout.tensor_parallel:
        problems.append(f"rollout.tensor_parallel must divide the model's {model.heads} attention heads")
    return problems


def _host_bytes(model: Architecture, config: Config, learner: Footprint, sampling: int) -> tuple[dict[str, int], int]:
    on_cpu = config.cluster.device == "cpu"
    size = element_bytes(config.policy, config.cluster.device)
    loading = size * (model.parameters if config.learner.zero_stage == 2 else model.largest_tensor)
    resident = learner.peak if on_cpu else max(loading, learner.frozen * _offloads(config))
    snapshot = 3 * FP32 * model.trained // config.learner.ranks  # While a checkpoint is written.
    publishing = PIECES_HELD * min(size * model.trained, PIECE_BYTES)
    rank = PROCESS_BYTES + resident + learner.host_state + snapshot + publishing
    asleep = size * model.parameters * config.sleep_between_turns
    base = size * model.parameters * merges_adapter(config.policy, config.rollout)  # Each vLLM worker keeps it whole.
    workers = config.compile.workers or config.cluster.compile.cpus
    host = {
        "learner": rank,
        "rollout": (PROCESS_BYTES + base) * config.rollout.tensor_parallel + (sampling if on_cpu else asleep),
        "reward": PROCESS_BYTES,
        "compile": 0 if config.replay else workers * config.reward.judge.compile_memory_mb * 2**20,
    }
    pools = sum(host[name] * getattr(config, name).replicas for name in ("rollout", "reward", "compile"))
    stored = (config.train.staleness + 2) * size * model.trained  # The versions in Ray's object store.
    return host, rank * config.learner.ranks + pools + stored


def _disk_bytes(model: Architecture, config: Config, size: int) -> dict[str, int]:
    """At the worst moment, when a new checkpoint and a new version stand beside those that are kept."""
    trained = model.trained
    versions = config.run.keep_weights + 1
    # The final policy, the one that HGEMM RL began from, and those that pre-training and general RL left.
    kept = 2 + bool(config.pretrain.steps) + bool(config.general.steps)
    reference = bool(config.learner.kl_weight and not config.policy.lora_rank)
    return {
        "model": size * model.parameters,
        "checkpoints": (config.run.keep_checkpoints + 1) * 3 * FP32 * trained,
        "weights": (versions + kept + reference + config.tracking.upload_policy) * size * trained,
    }

"""DeepSpeed: the process group, sharded loading, the optimiser step and checkpoints."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from configs.learner import LearnerConfig

BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default is ten times this, and is allocated whatever the model's size.
COLLECTIVE_TIMEOUT = timedelta(minutes=60)  # Other ranks wait while rank 0 writes a large model.
CHECKPOINT_TAG = "state"


def join_group(device: str, rank: int, ranks: int, address: str | None) -> torch.device:
    """Makes this process one of `ranks`, on the CPU or on the first GPU that it can see."""
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, not {device!r}")
    if not 0 <= rank < ranks or (ranks > 1 and address is None):
        raise ValueError(f"rank {rank} of {ranks} needs a rank below {ranks} and, with several ranks, an address")
    # Whoever started the process chose its GPU by visibility, so the local rank is 0 on all of them.
    os.environ.update(DS_ACCELERATOR=device, RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
    import deepspeed  # Reads DS_ACCELERATOR.

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it is compiled, which takes 40 s.
    backend = "nccl" if device == "cuda" else "gloo"
    if device == "cuda":
        torch.cuda.set_device(0)
    if ranks == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    if not dist.is_initialized():
        url = address if "://" in str(address) else f"tcp://{address}"
        alone = {"store": dist.HashStore()}  # type: ignore[attr-defined]  # Opens no port.
        meeting: dict[str, Any] = alone if ranks == 1 else {"init_method": url}
        dist.init_process_group(backend, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT, **meeting)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    return torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def zero_settings(config: LearnerConfig, dtype: torch.dtype) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": config.zero_stage,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
    }
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    return {
        # Batching is ours: any number of backward passes accumulate until step() is called.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "train_batch_size": config.ranks,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # PyTorch's AdamW needs no compiler.
    }


@contextmanager
def sharded_loading(settings: dict[str, Any]) -> Iterator[None]:
    """Under ZeRO-3, a transformers model that is built in here never exists whole on a rank."""
    from transformers.integrations import deepspeed as integration

    hook: Any = integration
    registration = hook.HfDeepSpeedConfig(settings)  # transformers keeps only a weak reference.
    try:
        yield
    finally:
        hook.unset_hf_deepspeed_config()
        del registration


def gather(parameters: Iterable[tuple[str, nn.Parameter]]) -> dict[str, Tensor]:
    """Whole copies in rank 0's host memory, and nothing on the others. Every rank must call this."""
    import deepspeed

    whole = {}
    for name, parameter in parameters:
        with deepspeed.zero.GatheredParameters([parameter]):
            shape = getattr(parameter, "ds_shape", parameter.shape)
            if parameter.shape != shape:
                raise RuntimeError(f"{name} was gathered as {tuple(parameter.shape)}, not {tuple(shape)}")
            if dist.get_rank() == 0:
                whole[name] = parameter.detach().to("cpu", copy=True)
    return whole


def move_frozen(module: nn.Module, device: torch.device) -> None:
    """Moves this rank's part of the weights that no optimiser holds."""
    for parameter in module.parameters():
        if not parameter.requires_grad:
            local = getattr(parameter, "ds_tensor", parameter)
            local.data = local.data.to(device)


def for_inference(module: nn.Module, settings: dict[str, Any], device: torch.device) -> nn.Module:
    """A frozen module, sharded as the policy's weights are."""
    import deepspeed

    module.requires_grad_(False).eval()
    if settings["zero_optimization"]["stage"] < 3:
        return module.to(device)
    engine: nn.Module = deepspeed.initialize(model=module, config={**settings, "zero_optimization": {"stage": 3}})[0]
    return engine


class ZeroEngine:
    """A module and its AdamW, under ZeRO."""

    def __init__(self, module: nn.Module, settings: dict[str, Any], weight_decay: float) -> None:
        import deepspeed

        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.99), weight_decay=weight_decay)
        self._engine = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]

    def forward(self, *inputs: Any) -> Tensor:
        output: Tensor = self._engine(*inputs)
        return output

    def backward(self, loss: Tensor) -> None:
        """Adds the gradient of this rank's term of a sum over ranks."""
        # DeepSpeed averages over ranks, hence the factor. It skips an update on all of them for a gradient that is
        # not finite, so a loss that is not finite is made to give one.
        factor = torch.where(loss.detach().isfinite(), float(dist.get_world_size()), float("nan"))
        self._engine.backward(loss * factor)

    def step(self, learning_rate: float) -> float | None:
        """Applies the gradients and returns their norm, or drops them and returns None if they are not finite."""
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def save(self, directory: Path) -> None:
        self._engine.save_checkpoint(str(directory), CHECKPOINT_TAG, save_latest=False, exclude_frozen_parameters=True)

    def load(self, directory: Path) -> None:
        if not any((directory / CHECKPOINT_TAG).glob("*.pt")):
            raise ValueError(f"{directory} holds no learner state: resume from an earlier checkpoint")
        # Not strict, because frozen weights come from the base model.
        self._engine.load_checkpoint(str(directory), CHECKPOINT_TAG, load_module_strict=False)

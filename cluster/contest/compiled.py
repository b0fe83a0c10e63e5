"""The `torch.compile` reference line. Its workers compile together, and then time one after another."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import kernel_options as options
from cluster.contest.finals import FINAL_CALLS
from cluster.contest.store import Store
from hgemm.files import cache_directory
from reward.child import Child
from reward.records import JudgeError
from reward.tasks import HgemmTask

KIND = "torch_compile"
_TIMEOUT_S = 600


def time_compiled(
    tasks: Sequence[HgemmTask], store: Store, workers: int, service: str = "reward.gpu.inductor:Inductor"
) -> None:
    """Stores a time for each task that lacks one. Raises `JudgeError` if a whole wave of them fails."""
    waiting = [task for task in tasks if store.get(KIND, task.key) is None]
    caches = cache_directory() / "inductor"
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(caches),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    children: dict[int, Child] = {}

    def compile_on(slot: int, task: HgemmTask) -> str | None:
        try:
            if slot not in children or not children[slot].alive:
                children[slot] = Child(service, environment)
                children[slot].call("__init__", str(Path(scratch) / "card.lock"), timeout_s=_TIMEOUT_S)
            children[slot].call("compile", task.gemm, timeout_s=_TIMEOUT_S)
        except JudgeError as error:
            return str(error)
        return None

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(workers) as pool:
        try:
            for first in range(0, len(waiting), workers):
                wave = waiting[first : first + workers]
                errors = list(pool.map(compile_on, range(len(wave)), wave))
                for slot, task in enumerate(wave):
                    errors[slot] = errors[slot] or _time(children[slot], task, store)
                if all(errors):
                    raise JudgeError(errors[0])
                for task, error in zip(wave, errors, strict=True):
                    if error:
                        options.note(f"torch.compile failed on {task.gemm.shape}: {error[-600:]}")
                options.note(f"torch.compile: {first + len(wave)} of {len(waiting)} shapes")
        finally:
            for child in list(children.values()):
                child.kill()
            pool.shutdown()
            for child in children.values():
                child.close()


def _time(child: Child, task: HgemmTask, store: Store) -> str | None:
    try:
        store.put(KIND, {task.key: child.call("time", FINAL_CALLS, timeout_s=_TIMEOUT_S)})
    except JudgeError as error:
        return str(error)
    return None

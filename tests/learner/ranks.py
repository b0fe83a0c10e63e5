"""Real learner ranks in processes of their own, which outlive a test because they are slow to start."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

DEADLINE_S = 240  # Ranks that fall out of step hang.
learner = None


def _start(*arguments, **keywords):
    global learner
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch

    from learner.learner import Learner

    torch.set_num_threads(1)
    learner = Learner(*arguments, **keywords)


def _call(method, *arguments):
    return method(learner, *arguments) if callable(method) else getattr(learner, method)(*arguments)


def weights_held(learner, base):
    """How many weights this rank holds straight after loading, before DeepSpeed's engine sees them, and the total."""
    from learner.model import load_model

    parameters = list(load_model(base, learner._settings, learner._device).parameters())
    held = sum(getattr(p, "ds_tensor", p).numel() for p in parameters)
    return held, sum(getattr(p, "ds_numel", p.numel()) for p in parameters)


def device_ordinal(learner):
    return learner._engine._engine.local_rank


def buffer_types(learner):
    return {str(buffer.dtype) for buffer in learner._model.buffers()}


class Ranks:
    def __init__(self, count, directory, device="cpu"):
        context = multiprocessing.get_context("forkserver" if (device, sys.platform) == ("cpu", "linux") else "spawn")
        context.set_forkserver_preload(["tests.learner.preloaded"])
        self.pools = [ProcessPoolExecutor(1, context) for _ in range(count)]
        self.common = {"device": device, "address": f"file://{directory}/meeting"}

    def start(self, base, policy, config, reference_dir):
        config = replace(config, ranks=len(self.pools))
        self._results(
            pool.submit(_start, base, policy, config, rank=rank, reference_dir=reference_dir, **self.common)
            for rank, pool in enumerate(self.pools)
        )

    def call(self, method, *arguments):
        """Calls every rank, checks that they agree, and returns what they said."""
        first, *others = self._results(pool.submit(_call, method, *arguments) for pool in self.pools)
        assert all(other == first for other in others)
        return first

    def close(self):
        for pool in self.pools:
            for process in (pool._processes or {}).values():
                process.kill()
            pool.shutdown(cancel_futures=True)

    def _results(self, futures):
        return [future.result(DEADLINE_S) for future in list(futures)]

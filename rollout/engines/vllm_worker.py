"""What runs inside vLLM's worker processes. Only they import this module."""

import contextlib
import gc
import os
import threading
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rollout.engines.merging import merged_weights
from rollout.engines.vllm_options import REPLICA_PID


class WeightReceiver:
    """vLLM mixes this into its worker. Each layer is replaced in place, once its last tensor has come."""

    device: torch.device
    model_runner: Any
    vllm_config: Any

    def begin_weights(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.model_runner.get_model())

    def receive_weights(self, file: str) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(load_file(file).items())

    def end_weights(self) -> None:
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(model, self.vllm_config.model_config)
            # On a CPU the output layer computes from a packed copy, which is left stale if it is tied to the embedding.
            if self.device.type == "cpu" and model.config.tie_word_embeddings:
                model.lm_head.quant_method.process_weights_after_loading(model.lm_head)

    def keep_base(self) -> None:
        """In host memory, since merging overwrites the model's own and the files may not last."""
        config = self.vllm_config
        weights = get_model_loader(config.load_config).get_all_weights(
            config.model_config, self.model_runner.get_model()
        )
        keep = torch.Tensor.pin_memory if self.device.type == "cuda" else torch.Tensor.clone
        self._base = {name: keep(weight) for name, weight in weights}

    def merge_adapter(self, folder: str) -> None:
        model, settings = self.model_runner.get_model(), self.vllm_config.model_config
        merged = merged_weights(self._base, Path(folder), self.device, settings.dtype)
        with set_current_vllm_config(self.vllm_config):
            if self.device.type == "cuda" and not settings.quantization:  # Nothing is repacked, so a copy will do.
                model.load_weights(merged)
            else:
                self.begin_weights()
                model.load_weights((self._base | dict(merged)).items())
                self.end_weights()

    def await_device(self) -> None:
        torch.cuda.synchronize(self.device)


def _end_with(replica: int) -> None:
    """A replica that is killed cannot end its workers, and they would keep their GPUs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(replica)
        while process.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
    os._exit(1)


threading.Thread(target=_end_with, args=(int(os.environ[REPLICA_PID]),), daemon=True).start()
gc.freeze()  # vLLM collects garbage before it captures each graph, and would search all of its modules each time.

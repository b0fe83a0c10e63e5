"""Skips what this machine cannot run, and keeps every test on loopback."""

import importlib.util
import os

import pytest

from cluster.quiet import LOOPBACK_ONLY, silence_telemetry
from hgemm.card import gpu_count


def pytest_configure() -> None:
    silence_telemetry()
    os.environ.update(LOOPBACK_ONLY)
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "GEMMSMITH_RUNS"):  # No test may reach the user's own.
        os.environ.pop(name, None)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    missing = {
        "gpu": gpu_count() == 0 and "needs an NVIDIA GPU, and none was found",
        "vllm": importlib.util.find_spec("vllm") is None and "needs vLLM: run `make test-vllm`",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))

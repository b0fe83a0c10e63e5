"""Settings that keep our libraries from sending anything past this machine, and secrets out of what we print."""

import os
import re
from pathlib import Path

NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
}

# Only for a Ray of our own: with these, no other machine can join. Ray reads some of them when it is imported.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray probes a public address to learn its own.
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
}


def silence_telemetry() -> None:
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def private_home(directory: Path) -> Path:
    """A home to start Ray under. Without this file, Ray asks the clouds' metadata addresses where it is running."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return directory


def redact(text: str) -> str:
    """Hides the credentials in any URIs."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"(?i)([?&]\w*(?:password|pwd|token|secret|key)\w*=)[^&\s]*", r"\1***", text)

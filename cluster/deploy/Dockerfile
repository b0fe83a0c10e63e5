# From the repository's root:  docker build --file cluster/deploy/Dockerfile --tag REGISTRY/gemmsmith:0.2.0 .
# CUDA comes in wheels, so the node supplies only the NVIDIA driver, for CUDA 13.
FROM python:3.11-slim-bookworm

# Triton builds its launchers with a C compiler, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ procps wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/gemmsmith
# vLLM pins libraries of its own, so of the tested versions only those of the stack itself are held.
RUN grep -E '^(ray|deepspeed|mlflow|transformers|peft|omegaconf)==' /tmp/gemmsmith/constraints.txt > /tmp/stack.txt \
    && pip install --no-cache-dir --constraint /tmp/stack.txt '/tmp/gemmsmith[vllm]' \
    && rm -rf /tmp/gemmsmith /tmp/stack.txt

# Without this file, Ray asks the clouds' metadata addresses where it is running.
RUN useradd --create-home --uid 1000 smith && echo '{}' > /home/smith/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/smith

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    GEMMSMITH_RUNS=/runs \
    HF_HOME=/models \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_process_group_cleanup_enabled=true \
    RAY_JOB_STOP_WAIT_TIME_S=600 \
    DO_NOT_TRACK=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    VLLM_NO_USAGE_STATS=1

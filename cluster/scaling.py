"""Measures the driver and the pools, with stand-in workers of fixed latency: `python -m cluster.scaling`.

Ray, the driver, the archive and MLflow are real. No model and no GPU takes part.
"""

import argparse
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.classes import ActorClasses
from actors.stand_ins import StandInCompiler, StandInGpuJudge, StandInLearner, StandInRollout, tuned
from cluster.console import Console
from cluster.runs.metrics_log import read_rows
from cluster.train.launch import Launch
from cluster.train.preflight import read_config
from reward.cores import usable_cores

PRETEND_GPUS = 64
SETTINGS = ("cluster.share_gpu=false", "cluster.wait_for_all=true", "warmup.steps=0", "tasks.held_out=0")


@dataclass(frozen=True)
class Throughput:
    per_second: float
    per_driver_cpu_second: float
    """What the driver could pass on with a core to itself."""


def throughput(
    *overrides: str,
    rollout_s: float = 0,
    decoding_s: float = 0,
    compile_s: float = 0,
    reward_s: float = 0,
    learner_s: float = 0,
    tokens: int = 16,
    build_bytes: int = 16,
    skip: int = 1,
) -> Throughput:
    """Candidates, from the end of step `skip`, when the pipeline is full, to the end of the run."""

    classes = ActorClasses(
        learner=tuned(StandInLearner, latency_s=learner_s),
        rollout=tuned(StandInRollout, latency_s=rollout_s, decoding_s=decoding_s, size=tokens),
        compile=tuned(StandInCompiler, latency_s=compile_s, size=build_bytes),
        gpu_judge=tuned(StandInGpuJudge, latency_s=reward_s),
    )
    with tempfile.TemporaryDirectory() as folder:
        place = [
            f"run.dir={Path(folder) / 'stand-ins'}",
            "cluster.address=local",
            f"tracking.uri=sqlite:///{folder}/db",
        ]
        config = read_config("h100", [*SETTINGS, "evaluation.every=0", *place, *overrides])
        gpus = 1 if config.cluster.share_gpu else PRETEND_GPUS
        training = Launch(config, Console(io.StringIO()), classes=classes, gpus=gpus)
        training.execute()
        if training.state != "finished":
            raise KeyboardInterrupt
        rows = [row for row, _ in read_rows(training.run.metrics_file)][skip - 1 :]
    candidates, cpu_s = (sum(row[name] for row in rows[1:]) for name in ("batch/answers", "driver/cpu_s"))
    return Throughput(candidates / (rows[-1]["time"] - rows[0]["time"]), candidates / cpu_s)


def scaling(pool: str, counts: Sequence[int]) -> Iterator[str]:
    """The pool takes 0.1 s a candidate, and the other roles take no time."""
    rates = {}
    for count in counts:
        shape = ("train.groups=32", "train.group_size=4", "train.staleness=1", f"train.steps={2 + count}")
        latency = {"rollout_s": 0.1 * (pool == "rollout"), "reward_s": 0.1 * (pool == "reward")}
        rates[count] = throughput(*shape, f"{pool}.replicas={count}", **latency).per_second  # type: ignore[arg-type]
        linear = rates[counts[0]] * count / counts[0]
        yield f"{count:>2} {pool} replicas: {rates[count]:6.1f} candidates/s, {rates[count] / linear:.0%} of linear"


def overlap() -> Iterator[str]:
    """Sampling, judging and learning each take 0.64 s a step."""
    rates = []
    for staleness in range(3):
        shape = ("train.groups=8", "train.group_size=4", "train.steps=20", f"train.staleness={staleness}")
        rates.append(throughput(*shape, rollout_s=0.02, reward_s=0.02, learner_s=0.64, skip=4).per_second)
        yield f"staleness {staleness}: {rates[-1]:5.1f} candidates/s, {rates[-1] / rates[0]:.2f} times synchronous"


def sharing() -> Iterator[str]:
    """All roles share one GPU, on which a batch of answers takes 3 s, however small it is."""
    shape = ("train.groups=8", "train.group_size=8", "train.steps=6", "train.staleness=1", "compile.workers=8")
    for turns in (1, 2):
        settings = (*shape, "cluster.share_gpu=true", f"rollout.turns={turns}")
        rate = throughput(*settings, decoding_s=3, compile_s=0.4, reward_s=0.025, learner_s=1, skip=2)
        yield f"one GPU, rollout.turns={turns}: {rate.per_second:5.1f} candidates/s"


def ceiling() -> Iterator[str]:
    """No role takes any time, and every candidate is new."""
    shape = ("train.groups=32", "train.group_size=16", "train.staleness=1", "train.steps=24", "compile.workers=8")
    for name, tokens in (("schedules", 16), ("whole files", 2048)):
        rate = throughput(*shape, tokens=tokens, build_bytes=64 << 10, skip=8)
        figures = f"{rate.per_second:.0f} candidates/s, {rate.per_driver_cpu_second:.0f} per second of the driver's CPU"
        yield f"{name} ({tokens} tokens in and out, 64 KiB builds): {figures}"


def main() -> None:
    parts = {
        "reward": lambda: scaling("reward", (1, 2, 4, 8, 16)),
        "rollout": lambda: scaling("rollout", (1, 2, 4, 8, 16)),
        "overlap": overlap,
        "sharing": sharing,
        "ceiling": ceiling,
    }
    parser = argparse.ArgumentParser(prog="python -m cluster.scaling", description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    chosen = parser.parse_args().only
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would hold its pretend GPUs against this list.
    print(f"Stand-in workers of fixed latency, on {usable_cores()} cores")
    for name in chosen:
        for line in parts[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()

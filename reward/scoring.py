"""Turns a verdict into a reward."""

from dataclasses import dataclass

from configs.reward import ScoreConfig
from reward.records import Candidate, Status, Verdict

# All below zero, which no correct kernel is. A failure that got further earns more.
FAILURE_REWARDS: dict[Status, float] = {
    "refused": -1.0,
    "compile_error": -0.8,
    "compiled": -0.6,
    "launch_error": -0.6,
    "timeout": -0.6,
    "incorrect": -0.4,
}
MILESTONE_MARGIN = 1.05


@dataclass(frozen=True)
class Score:
    """A reward, and the parts of CUDA-L2's formula that made it."""

    reward: float
    speedup: float = 0.0
    deviation_penalty: float = 0.0
    length_penalty: float = 0.0


def score(verdict: Verdict, candidate: Candidate | None, config: ScoreConfig) -> Score:
    """The reward for an answer. `candidate` is None where the answer could not be read."""
    speedup = verdict.speedup
    if speedup is None or candidate is None:
        return Score(-1.0 if config.kind == "milestone" else FAILURE_REWARDS[verdict.status])
    if config.kind == "milestone" and verdict.baseline == "eager":
        past_eager = speedup > MILESTONE_MARGIN
        return Score(1.0 + past_eager + (past_eager and (verdict.compiled_speedup or 0.0) > MILESTONE_MARGIN), speedup)
    if config.kind == "milestone":
        # For a product, the two steps above "correct" are: level with cuBLASLt tuned, and clearly past it.
        return Score(1.0 + (speedup > 1 / MILESTONE_MARGIN) + (speedup > MILESTONE_MARGIN), speedup)
    deviation_penalty = config.deviation_weight * (verdict.deviation or 0.0)
    length_penalty = config.length_weight * len(candidate.source)
    return Score(max(0.0, speedup - deviation_penalty - length_penalty), speedup, deviation_penalty, length_penalty)

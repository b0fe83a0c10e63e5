"""Turns a verdict into a reward."""

import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from pathlib import Path
from types import ModuleType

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

Formula = Callable[[Verdict, Candidate | None, float], float]
"""A user's reward, given the one that `reward.score.kind` would pay."""


class FormulaError(ValueError):
    """The file that `reward.score.formula` names cannot be loaded, or gave no reward."""


@dataclass(frozen=True)
class Score:
    """A reward, and the parts of CUDA-L2's formula."""

    reward: float
    speedup: float = 0.0
    deviation_penalty: float = 0.0
    length_penalty: float = 0.0


def score(verdict: Verdict, candidate: Candidate | None, config: ScoreConfig) -> Score:
    """The reward for an answer. `candidate` is None where the answer could not be read."""
    default = _default_score(verdict, candidate, config)
    if not config.formula:
        return default
    formula = load_formula(config.formula)
    case = "an answer that could not be read" if candidate is None else f"a verdict of {verdict.status}"
    try:
        reward = formula(verdict, candidate, default.reward)
    except Exception as error:
        raise FormulaError(f"reward.score.formula fails on {case}: {_located(error, config.formula)}") from error
    if not isinstance(reward, Real) or not math.isfinite(reward):
        raise FormulaError(f"reward.score.formula gives {reward!r} for {case}: return a finite number")
    return replace(default, reward=float(reward))


@cache
def load_formula(file: str) -> Formula:
    """Runs the file, once in a process, so editing it does not change a run that is under way."""
    module = sys.modules["gemmsmith_formula"] = ModuleType("gemmsmith_formula")  # Dataclasses look their module up.
    module.__file__ = file
    try:
        exec(compile(Path(file).expanduser().read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        raise FormulaError(f"reward.score.formula cannot be loaded: {_located(error, file)}") from error
    formula: Formula | None = getattr(module, "reward", None)
    if not callable(formula):
        raise FormulaError(f"reward.score.formula: {file} must define reward(verdict, candidate, default)")
    return formula


def _located(error: Exception, file: str) -> str:
    lines = [f", line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}"


def _default_score(verdict: Verdict, candidate: Candidate | None, config: ScoreConfig) -> Score:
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

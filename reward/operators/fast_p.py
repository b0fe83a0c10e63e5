"""KernelBench's metric: the share of problems that are solved correctly, and more than p times faster than eager."""

from collections.abc import Iterable, Sequence

from reward.records import Verdict

THRESHOLDS = (0.0, 1.0, 2.0)


def fast_p(verdicts: Iterable[Verdict], problems: int, thresholds: Sequence[float] = THRESHOLDS) -> dict[str, float]:
    """One verdict for each of the problems that had an answer. `fast_0` is the share that is correct.

    `compiled_fast_p` is the same against `torch.compile`. It is left out unless every correct answer has that time.
    """
    correct = [verdict for verdict in verdicts if verdict.ok]
    speedups = {"fast": [verdict.speedup or 0.0 for verdict in correct]}
    if correct and all(verdict.compiled_speedup for verdict in correct):
        speedups["compiled_fast"] = [verdict.compiled_speedup or 0.0 for verdict in correct]
    return {
        f"{name}_{p:g}": sum(speedup > p for speedup in values) / problems
        for name, values in speedups.items()
        for p in thresholds
        if problems and (p or name == "fast")
    }

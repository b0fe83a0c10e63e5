"""One rank of the learner."""

from collections.abc import Sequence
from pathlib import Path

from configs.learner import LearnerConfig
from configs.policy import PolicyConfig
from learner.samples import Sample, StepReport


class Learner:
    """One of `config.ranks` processes. Call every method on all of them together, with the same arguments.

    Each rank is given all the samples, and picks its own share.
    """

    def __init__(
        self,
        base: str,
        policy: PolicyConfig,
        config: LearnerConfig,
        *,
        device: str,
        reference_dir: Path,
        rank: int = 0,
        address: str | None = None,
    ) -> None:
        """Loads the model that `base` names onto `cpu` or `cuda`, the process's first visible GPU.

        `address` is a free `host:port` on rank 0's machine; a lone rank needs none. A full update with a KL penalty
        keeps the weights that RL began from in `reference_dir`, which should belong to the run.
        """
        raise NotImplementedError

    def supervised_step(self, samples: Sequence[Sample]) -> StepReport:
        """One update on the samples' likelihood."""
        raise NotImplementedError

    def grpo_step(self, samples: Sequence[Sample], progress: float = 0.0) -> StepReport:
        """Updates the policy from scored samples. `progress` is the share of the run that is done, for annealing."""
        raise NotImplementedError

    def publish(self, directory: Path) -> None:
        """Writes the policy as a Hugging Face or PEFT folder, which appears whole or not at all.

        Give each version a directory of its own: one that exists is refused with `FileExistsError`.
        """
        raise NotImplementedError

    def save_checkpoint(self, directory: Path) -> None:
        """Writes the weights and the optimiser's state. The directory appears whole, and replaces any of its name."""
        raise NotImplementedError

    def load_checkpoint(self, directory: Path) -> None:
        """Raises `ValueError` for a checkpoint of another layout, as `learner.checkpoints.check_checkpoint` does."""
        raise NotImplementedError

    def sleep(self) -> None:
        """Gives back the GPU memory that it can, until the next call of any other method."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

"""The policy that a run starts from."""

from pathlib import Path

from configs.policy import PolicyConfig


def create_policy(config: PolicyConfig, directory: Path) -> str:
    """The name or folder of the starting model: the `base` that learners and samplers load.

    A small Llama is written to `directory`, unless it is there already. Raises `ValueError` for a model that cannot
    be found.
    """
    raise NotImplementedError

"""Directories that appear whole, and the record of what a checkpoint fits. Importable without PyTorch."""

import json
import shutil
from pathlib import Path

from configs.learner import LearnerConfig
from configs.policy import PolicyConfig

FORMAT = 1
LAYOUT_FILE = "layout.json"


def staging_path(directory: Path) -> Path:
    """Where a directory is written before it takes its name."""
    return directory.with_name(f".{directory.name}.partial")


def begin(directory: Path) -> None:
    """Makes an empty staging directory, in place of any that a crash left."""
    shutil.rmtree(staging_path(directory), ignore_errors=True)
    staging_path(directory).mkdir(parents=True)


def commit(directory: Path) -> None:
    """Gives the staging directory its name, in place of any directory that has it."""
    replaced = directory.with_name(f".{directory.name}.replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if directory.exists():
        directory.rename(replaced)
    staging_path(directory).rename(directory)
    shutil.rmtree(replaced, ignore_errors=True)


def write_layout(directory: Path, policy: PolicyConfig, config: LearnerConfig) -> None:
    (directory / LAYOUT_FILE).write_text(json.dumps({"format": FORMAT, **_layout(policy, config)}, indent=2) + "\n")


def check_checkpoint(directory: Path, policy: PolicyConfig, config: LearnerConfig) -> None:
    """Raises `ValueError` unless a learner with these settings can load the checkpoint."""
    try:
        saved = json.loads((directory / LAYOUT_FILE).read_text())
        version = int(saved.get("format", 1))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"{directory} is not a checkpoint: its {LAYOUT_FILE} is missing or damaged") from error
    if version > FORMAT:
        raise ValueError(f"{directory} is version {version}, and this release reads up to {FORMAT}: upgrade gemmsmith")
    for key, value in _layout(policy, config).items():
        if saved.get(key) != value:
            raise ValueError(
                f"{directory} was saved with {key}={saved.get(key)}, not {value}: "
                "resume with that setting, or start a new run from the published weights"
            )


def _layout(policy: PolicyConfig, config: LearnerConfig) -> dict[str, object]:
    return {
        "learner.ranks": config.ranks,
        "learner.zero_stage": config.zero_stage,
        "policy.lora_rank": policy.lora_rank,
    }

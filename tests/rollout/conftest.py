import pytest

from configs.policy import PolicyConfig
from rollout.policy import create_policy


@pytest.fixture(scope="session")
def small_policy():
    return PolicyConfig(hidden_size=32, layers=2, heads=2, merges=200)


@pytest.fixture(scope="session")
def small_base(small_policy, tmp_path_factory):
    """A small Llama with random weights."""
    return create_policy(small_policy, tmp_path_factory.mktemp("policy") / "base")

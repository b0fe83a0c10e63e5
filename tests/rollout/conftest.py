import pytest
import torch

from configs.policy import PolicyConfig
from rollout.policy import create_policy


@pytest.fixture(autouse=True)
def one_thread(request):
    """The small Llama's tensors are tiny, and on a busy machine a second thread only waits."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if request.node.get_closest_marker("vllm") else 1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def small_policy():
    return PolicyConfig(hidden_size=32, layers=2, heads=2, merges=200)


@pytest.fixture(scope="session")
def small_base(small_policy, tmp_path_factory):
    """A small Llama with random weights."""
    return create_policy(small_policy, tmp_path_factory.mktemp("policy") / "base")

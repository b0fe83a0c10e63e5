import os
import urllib.request

import pytest

from tests.cluster.harness import Process, free_port, wait_for
from tests.cluster.stand_in_replay import stand_in_replay


@pytest.fixture(scope="session")
def replay_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "stand in.json.gz"
    stand_in_replay().save(path)
    return path


@pytest.fixture
def mlflow_server(tmp_path):
    """The URI of a real MLflow server, and a function that starts it."""
    port, servers = free_port(), []
    uri = f"http://127.0.0.1:{port}"

    def answers():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{uri}/health", timeout=5)
        except OSError:
            return None

    def start():
        store = [f"--backend-store-uri=sqlite:///{tmp_path}/server.db", f"--artifacts-destination={tmp_path}/artifacts"]
        environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        options = ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
        servers.append(Process("mlflow", "server", *store, *options, env=environment, cwd=tmp_path))
        wait_for(answers, "the MLflow server", servers[-1])

    yield uri, start
    for server in servers:
        server.__exit__()

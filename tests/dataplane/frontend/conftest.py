import pytest

from support.openai_client import client_of
from support.processes import Processes, eventually


@pytest.fixture(scope="session")
def served(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("served")) as processes:
        limits = ["--max-num-seqs", 2, "--max-num-queued-reqs", 4, "--kv-blocks", 2000]
        node = processes.serve(tiny_model, "--served-model-name", "tiny", *limits)
        node.db = processes.db
        yield node


@pytest.fixture
def node(served):
    """`kvplane serve` with two slots and max_model_len 32000. No test may harm it."""
    yield served
    eventually(served.is_idle)
    assert served.metric("kvplane:fallback_decisions_total") == 0
    assert served.http.get("/health").status_code == 200
    assert "Traceback" not in served.log


@pytest.fixture
def client(node):
    with client_of(node) as opened:
        yield opened

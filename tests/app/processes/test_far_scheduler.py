"""A real node and model, whose scheduler is several steps away."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kvplane.app.cli import main
from support.proxy import Proxy

pytestmark = pytest.mark.system

EXTRAS = {}, {"logprobs": 1}, {"frequency_penalty": 1}, {"stop_token_ids": [*range(40, 60)]}


def outputs(node, clients):
    def ask(number):
        body = {"max_tokens": 10 + 3 * number, "seed": number, "temperature": 1, "ignore_eos": True}
        body |= EXTRAS[number % len(EXTRAS)] | {"return_token_ids": True}
        [choice] = node.complete([7] * 20 + [number], **body).json()["choices"]
        return (
            choice["token_ids"],
            choice["finish_reason"],
            (choice["logprobs"] or {}).get("tokens"),
        )

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, range(16)))


def test_bridges_change_no_output_and_are_audited(processes, tiny_model, capsys):
    scheduler = processes.scheduler()
    with closing(Proxy(int(scheduler.address.rpartition(":")[2]))) as proxy:
        flags = "--scheduler", proxy.address, "--async-scheduling", "--max-num-seqs", 3
        node = processes.node(tiny_model, *flags, "--dtype", "float32")
        alone = outputs(node, clients=1)
        proxy.delay_s = 0.05
        assert outputs(node, clients=5) == alone
        assert node.metric("kvplane:fallback_decisions_total") == 0
        assert node.stop() == 0
    assert main.run(["audit", "verify", "--db", processes.db]) == 0
    capsys.readouterr()
    assert main.run(["audit", "export", "--db", processes.db]) == 0
    assert any(json.loads(line).get("bridge") for line in capsys.readouterr().out.splitlines())

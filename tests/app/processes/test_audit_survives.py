"""The audit of real processes under load, through crashes, outages and a full disk."""

import json
import resource
import threading
from collections import Counter
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from kvplane.app.cli import main
from support.processes import events, eventually, free_port, story

pytestmark = pytest.mark.system

SMALL = "--fake-step-ms", 2, "--kv-blocks", 12, "--max-num-seqs", 3


class Load:
    """Clients that stream until they are stopped or the node is gone, and count their tokens."""

    def __init__(self, node):
        self.received, self._node, self._stopping = Counter(), node, False
        self._clients = [threading.Thread(target=self._run, args=[n]) for n in range(5)]
        for client in self._clients:
            client.start()

    def _run(self, number):
        body = {"max_tokens": 40 + 9 * number, "priority": number % 3, "return_token_ids": True}
        with suppress(httpx.HTTPError):
            while not self._stopping:
                with closing(self._node.stream([7] * 20 + [number] * 9, **body)) as response:
                    for chunk in events(response):
                        for choice in chunk.get("choices", ()):
                            self.received[chunk["id"]] += len(choice["token_ids"])

    def go_on(self, tokens=600):
        enough = self.received.copy().total() + tokens
        eventually(lambda: self.received.copy().total() > enough)

    def stop(self):
        self._stopping = True
        for client in self._clients:
            client.join()
        return self.received


@pytest.fixture
def command(processes, capsys):
    def run(*words):
        capsys.readouterr()
        status, printed = main.run([*words, "--db", processes.db]), capsys.readouterr()
        assert status == 0, printed
        return [*map(json.loads, printed.out.splitlines())]

    return run


def audited_tokens(command):
    """By request, the recorded steps that gave it a token. No step may be there twice."""
    tokens, ids, steps, ended = Counter(), {}, {}, set()
    for line in command("audit", "export"):
        if line["type"] == "arrival":
            ids[line["epoch"], line["number"]] = line["id"]
        elif line["type"] == "end":
            ended.add((line["epoch"], line["number"]))
        elif line["type"] == "step":
            steps.setdefault(line["epoch"], []).append(line["step"])
            if "plan" in line:  # else the last plan's lease runs
                rows, granted = line["snapshot"]["requests"], line["plan"]["tokens"]
            cells = zip(rows["number"], rows["known"], rows["computed"], granted, strict=True)
            yielded = {(line["epoch"], n) for n, known, had, got in cells if had + got == known}
            tokens.update(ids[request] for request in yielded - ended)
    assert all(numbers == [*range(1, len(numbers) + 1)] for numbers in steps.values())
    return tokens


def engine_of(node):
    children = psutil.Process(node.popen.pid).children()
    [engine] = [child for child in children if "processes.engine" in " ".join(child.cmdline())]
    return engine


def test_every_step_is_there_once_after_kills(processes, tiny_model, db_url, command):
    processes.db = db_url
    assert main.run(["db", "upgrade", "--db", db_url]) == 0
    port = free_port()
    scheduler = processes.scheduler("--port", port)
    flags = *SMALL, "--scheduler", scheduler.address, "--scheduler-timeout", 2
    node = processes.node(tiny_model, *flags)
    load = Load(node)
    load.go_on()
    scheduler.popen.kill()
    load.go_on()
    processes.scheduler("--port", port)
    load.go_on()
    engine = engine_of(node)
    engine.kill()
    node.popen.kill()
    received = load.stop()
    for torn in processes.spool.glob("*.open"):
        torn.write_bytes(torn.read_bytes() + b"\x40\0\0\0half a frame")

    assert processes.node(tiny_model, *flags).stop() == 0
    assert received <= audited_tokens(command)
    [findings] = command("audit", "verify", "--json")
    assert (findings["checked"]["epochs"], len(findings["unsealed"])) == (2, 1)
    assert findings["gaps"] == []
    [replayed] = command("replay", "--json")
    assert replayed["epochs"][0]["retraced"]
    assert replayed["after"]["preemptions"] == replayed["before"]["preemptions"] > 0


def test_every_step_is_there_once_after_a_database_outage(
    processes, tiny_model, postgres_server, command
):
    processes.db = postgres_server.new_database()
    assert main.run(["db", "upgrade", "--db", processes.db]) == 0
    node = processes.serve(tiny_model, *SMALL)
    load = Load(node)
    load.go_on()
    postgres_server.stop()
    try:
        node.wait_for("The audit waits in")
        load.go_on()
    finally:
        postgres_server.start()
    node.wait_for("The audit is shipped again")
    received = load.stop()
    assert node.stop() == 0
    assert received == audited_tokens(command)
    [findings] = command("audit", "verify", "--json")
    assert findings["gaps"] == findings["unsealed"] == []


def test_a_full_disk_costs_no_token_and_shows_as_a_gap(processes, tiny_model, command):
    node = processes.serve(tiny_model, "--fake-step-ms", 3, "--audit-required")
    engine = engine_of(node)
    usual = engine.rlimit(resource.RLIMIT_FSIZE)
    with closing(node.stream(max_tokens=1500, return_token_ids=True)) as response:
        chunks = events(response)
        tokens = len(next(chunks)["choices"][0]["token_ids"])
        engine.rlimit(resource.RLIMIT_FSIZE, (10, usual[1]))  # any write now fails part way
        tokens += sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert tokens == 1500
    refused = node.complete(max_tokens=1)
    assert (refused.status_code, "--audit-required" in refused.text) == (503, True)
    assert node.metric("vllm:admission_rejections_total", reason="audit_required") == 1
    engine.rlimit(resource.RLIMIT_FSIZE, usual)
    assert node.complete(max_tokens=1).status_code == 200
    assert node.stop() == 0
    [findings] = command("audit", "verify", "--json")
    assert sum(gap["lost_entries"] for gap in findings["gaps"]) > 100
    assert list(processes.spool.glob("*.damaged")) == []


def test_a_slow_reader_is_named_and_retention_spares_its_story(processes, tiny_model):
    # Each chunk repeats the model's name, so a long one soon fills the socket's buffers.
    flags = "--served-model-name", "m" * 100_000, "--audit-retention", "2s"
    node = processes.serve(tiny_model, "--fake-step-ms", 10, *flags)
    with closing(node.stream(max_tokens=400)) as response:
        chunks = events(response)
        name = next(chunks)["id"]
        eventually(lambda: "pruned" in " ".join(story(processes.db, name)["notes"]))
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
    eventually(lambda: "to a slow reader" in story(processes.db, name)["answer"])
    assert node.stop() == 0
    assert main.run(["audit", "verify", "--db", processes.db]) == 0
